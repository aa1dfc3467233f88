"""What a cell's text stands for: a number, a unit, a missing value, or one of the job's names."""

import re
from collections.abc import Iterable
from decimal import Decimal

from fedge_core.names import fold

# A folded name that is really a number.
NUMBER = re.compile(r"[+-]?([0-9]+([.,][0-9]*)?|[.,][0-9]+)(e[+-]?[0-9]{1,3})?")
# Folded cells that stand for no value.
MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none", "?", "-"})
# Common units, as they are written.
UNIT = (
    r"(?:[kcmuµμn]?[mgsVAWNTL]|[CFK]|m?l|[hkM]?Pa|m?bar|psi|[kM]?Hz|k?Wh|mAh|dB[Am]?|pp[mb]|[°%]\w{0,2}"
    r"|(?i:lux|lx|[rb]pm|dps|rad|deg(?:rees)? ?[cf]?|celsius|fahrenheit|percent|[mk]?ohms?|volts?|amps?|watts?|grams?"
    r"|(?:centi|milli)?met(?:er|re)s?|in|inch(?:es)?|ft|feet|lbs?|mph|secs?|seconds?))(?:/[\w^²]+)?"
)


def quoted(text: str) -> str:
    """A piece of a file, fit for a one-line message."""
    text = " ".join(text.split())
    return f'"{text}"' if len(text) <= 40 else f'"{text[:40]}..."'


class Names:
    """Finds what a cell stands for. A number matches however it is written."""

    def __init__(self, meanings: Iterable[tuple[str, int]]) -> None:
        self.by_name = {fold(name): index for name, index in meanings}
        self.by_value = {_value(name): index for name, index in self.by_name.items() if NUMBER.fullmatch(name)}

    def find(self, cell: str) -> int | None:
        name = fold(cell)
        if name not in self.by_name and NUMBER.fullmatch(name):
            return self.by_value.get(_value(name))
        return self.by_name.get(name)


def _value(name: str) -> Decimal:
    return Decimal(name.replace(",", "."))
