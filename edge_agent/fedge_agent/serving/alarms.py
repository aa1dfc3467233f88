"""Debounces a detector's answers into alarms, each with one start and one end."""

from collections import deque
from collections.abc import Iterable

from fedge_agent.prediction import Prediction
from fedge_core.job.alarms import Alarms


class Debouncer:
    """Of one stream of inputs. An alarm outlasts a change of release, and so of the settings."""

    def __init__(self) -> None:
        self._on = False
        self._inputs = 0
        self._recent: deque[int] = deque()  # the numbers of the latest anomalous inputs

    def mark(self, found: Iterable[Prediction], settings: Alarms) -> None:
        """Those of any other task are left as they are."""
        for prediction in found:
            if prediction.anomalous is None:
                continue
            self._inputs, recent = self._inputs + 1, self._recent
            if prediction.anomalous:
                recent.append(self._inputs)
                while recent[0] <= self._inputs - settings.span:
                    recent.popleft()
            if self._on:
                self._on = self._inputs - recent[-1] < settings.end
                prediction.alarm = "on" if self._on else "end"
                if not self._on:
                    recent.clear()
            elif prediction.anomalous and len(recent) >= settings.start:
                self._on, prediction.alarm = True, "start"
