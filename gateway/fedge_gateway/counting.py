"""A site's count of new samples, for a standing job: the gateway asks its devices, and adds their answers up."""

from fedge_coordinator.continual.census import Census
from fedge_coordinator.machine import Coordinator
from fedge_core.messages import MAX_SAMPLES, MAX_TEXT, Request
from fedge_core.requests import CountNew, Finding

PATIENCE = 120.0  # seconds, after which a device that is still counting is left out


class Counting:
    def __init__(self, request: Request, census: Census, machine: Coordinator, now: float) -> None:
        assert isinstance(request.asks, CountNew)
        self.request, self._census, self._online, self._end = request, census, machine.online, now + PATIENCE
        census.forget()
        census.ask([name for name, hello in machine.online.items() if not hello.condition.resting], request.asks.data)

    def finding(self, now: float) -> Finding | None:
        census = self._census
        census.collect()
        if census.awaits(self._online) and now < self._end:
            return None
        total = min(census.total(self._online) or 0, MAX_SAMPLES)
        return Finding(census.trouble(self._online)[:MAX_TEXT], new_samples=total)
