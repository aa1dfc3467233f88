"""What was set aside, by count and first place. Notes may go to the coordinator, so they quote no data."""

from collections import Counter

from fedge_agent.data.sources import Source


class Notes:
    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()
        self._first: dict[tuple[str, str], str] = {}

    def add(self, count: int, unit: str, reason: str, source: Source, line: int | None = None) -> None:
        self._counts[unit, reason] += count
        self._first.setdefault((unit, reason), source.name if line is None else f"{source.name}, line {line}")

    def explain(self, cause: str) -> str:
        """The cause of an error, followed by what was left out on the way to it."""
        return "; ".join([cause, *self.sentences()])

    def sentences(self) -> tuple[str, ...]:
        return tuple(
            f"left out 1 {unit} {reason} ({self._first[unit, reason]})"
            if count == 1
            else f"left out {count} {unit}s {reason} (first: {self._first[unit, reason]})"
            for (unit, reason), count in self._counts.items()
        )
