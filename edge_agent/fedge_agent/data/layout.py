"""A text file's separator and header, found from its first lines with no job to name its columns."""

import re
from collections import Counter

from fedge_agent.data.header import FEW_LINES, SEPARATORS, Header, cells_of, is_value, unwrapped, with_units
from fedge_agent.data.names import MISSING, NUMBER, UNIT
from fedge_core.names import fold

LABELS = {"label", "labels", "class", "activity", "target", "outcome"}
OVERFLOWS = {"inf", "ovf"}


def layout_of(head: list[str]) -> tuple[Header, list[str] | None] | None:
    """The header, and the names as it spells them: None if the file has none. None if the file has no rows."""
    head = unwrapped(head)
    whole = head[:-1] if len(head) > 2 and not head[-1].endswith("\n") else head
    lines = [(number, text) for number, text in enumerate(whole, 1) if text.strip(SEPARATORS + "\n")]
    if not lines or (len(lines) == 1 and not re.search(r"(?<!\w)\d", lines[0][1])):
        return None
    separator = max(SEPARATORS, key=lambda separator: _fit(lines, separator))
    rows = [(number, cells_of(text, separator)) for number, text in lines]
    body = rows[len(rows) // 2 :]
    width = Counter(len(cells) for _, cells in body).most_common(1)[0][0]
    body = [(number, cells) for number, cells in body if len(cells) == width]
    columns = [[fold(cells[at]) for _, cells in body] for at in range(width)]
    typed = [at for at, cells in enumerate(columns) if 2 * sum(map(is_value, cells)) > _filled(cells)]
    # Separators at the end of every line make no column.
    used = max(at for at, cells in enumerate(columns) if any(cells)) + 1 if any(map(any, columns)) else width

    def is_row(cells: list[str]) -> bool:
        if len(cells) < used or _counts_up(cells):
            return False
        if typed:
            given = [fold(cells[at]) for at in typed]
            return any(map(is_value, given)) and 2 * sum(map(is_value, given)) >= _filled(given)
        return 2 * sum(fold(cell) in column for cell, column in zip(cells, columns, strict=False)) >= used

    first = next((index for index, (_, cells) in enumerate(rows) if is_row(cells)), len(rows))
    if not any(len(cells) >= used for _, cells in rows[:first]):
        first += first < len(rows) and _are_names(rows[first][1], [cells for _, cells in rows[first + 1 :]], typed)
        first = next((index for index in range(first, len(rows)) if is_row(rows[index][1])), len(rows))
    above = [(number, cells) for number, cells in rows[:first] if len(cells) >= used and 2 * _filled(cells) >= used]
    if not above:
        names = [f"column{at + 1}" for at in range(used)]
        line = rows[min(first, len(rows) - 1)][0] - 1
        while line and not head[line - 1]:
            line -= 1
        return Header(line, separator, names, False), None
    number, spelled = max(
        above, key=lambda line: (len(set(filter(str.strip, line[1]))), not _are_units(line[1]), line[0])
    )
    while len(spelled) > used and not spelled[-1].strip():
        spelled.pop()
    header = with_units(Header(number, separator, list(map(fold, spelled))), head)
    return header, [" ".join(name.split()) for name in spelled]


def _fit(lines: list[tuple[int, str]], separator: str) -> tuple[bool, int]:
    """The right separator cuts most rows alike, and the lines above them too. Of several, the first is taken."""
    widths = [len(cells_of(text, separator)) for _, text in lines]
    width, alike = Counter(widths[len(widths) // 2 :]).most_common(1)[0]
    if width == 1 or 4 * alike <= len(widths):
        return False, -1
    # Decimal commas cut rows alike too, so a comma has to do better than the others by more than a title's line.
    return separator != " ", widths.count(width) - 3 * (separator == ",")


def _are_units(cells: list[str]) -> bool:
    return 2 * sum(bool(re.fullmatch(rf"[(\[].*[)\]]|{UNIT}", cell.strip())) for cell in cells) > _filled(cells)


def _are_names(row: list[str], below: list[list[str]], typed: list[int]) -> bool:
    """Numbers that name columns, as wavelengths do, are in order, and their line is unlike the rows below it."""
    cells = list(map(fold, row))
    places = [at for at, cell in enumerate(cells) if NUMBER.fullmatch(cell)]
    names = _numbers(cells, places)
    if len(names) < 2 or places[-1] - places[0] >= len(places) or not _are_ordered(names):
        return False
    rows = [list(map(fold, other)) for other in below if len(other) > places[-1]]
    for at, cell in enumerate(cells):
        is_word = cell not in MISSING and cell not in OVERFLOWS and cell[0].isalpha()
        if is_word and (at in typed or cell in LABELS) and not any(cell in other for other in rows):
            return True
    numbers = [found for other in rows if len(found := _numbers(other, places)) == len(names)]
    if len(names) < 3 or len(numbers) < FEW_LINES:
        return False
    spans = [(min(column), max(column)) for column in zip(*numbers, strict=True)]
    return (
        not any(2 * low - high <= name <= 2 * high - low for name, (low, high) in zip(names, spans, strict=True))
        or (all(cells[at].isdigit() for at in places) and not any(all(n.is_integer() for n in ns) for ns in numbers))
        or (len(names) >= FEW_LINES and not any(map(_are_ordered, numbers)))
    )


def _numbers(cells: list[str], places: list[int]) -> list[float]:
    return [float(cells[at].replace(",", ".")) for at in places if NUMBER.fullmatch(cells[at])]


def _are_ordered(numbers: list[float]) -> bool:
    return sorted(set(numbers)) in (numbers, numbers[::-1])


def _filled(cells: list[str]) -> int:
    return sum(fold(cell) not in MISSING for cell in cells)


def _counts_up(cells: list[str]) -> bool:
    """pandas names unnamed columns 0, 1, 2 and so on."""
    numbers = [cell.strip() for cell in cells if NUMBER.fullmatch(cell.strip())]
    return len(numbers) > 3 and numbers == list(map(str, range(len(numbers))))
