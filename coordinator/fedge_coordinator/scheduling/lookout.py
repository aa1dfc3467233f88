"""When a run next looks at its whole fleet, and how long it has been held up by what it saw there."""

from math import inf

NOTICE, RENOTICE = 10.0, 1.0  # seconds between looks for absent devices to name, and while some are named
LOOK = 50e-6  # seconds for each device in the fleet between looks at whether a waiting phase can open


class Lookout:
    def __init__(self) -> None:
        self.news = True  # of any device, since the last look
        self._looked, self._enrolled = -inf, 0
        self._held_up = inf  # since when

    @property
    def next_look(self) -> float:
        """Looking goes through the whole fleet, so a large one is not looked at for every hello."""
        pause = LOOK * self._enrolled
        return self._looked + (pause * (pause > 0.01) if self.news else max(pause, 1.0))

    def next_notice(self, named: bool) -> float:
        """Each new list of the absent is a checkpoint, so there is not one for each that comes back."""
        return self._looked + (RENOTICE if named else NOTICE)

    def looked(self, now: float, enrolled: int) -> None:
        self._looked, self._enrolled, self.news = now, enrolled, False

    def look_at_once(self) -> None:
        self._looked = -inf

    def waited(self, now: float) -> float:
        """Seconds since an obstacle was first met."""
        self._held_up = min(self._held_up, now)
        return now - self._held_up

    def wait_afresh(self) -> None:
        self._held_up = inf

    def wait_no_more(self) -> None:
        self._held_up = -inf
