"""Spans of time to label, as people write them and as spreadsheets save them."""

import re
from datetime import datetime, timedelta, timezone
from itertools import islice
from pathlib import Path
from time import time

from fedge_coordinator.sheets import read_sheet
from fedge_core.errors import FedgeError, printable
from fedge_core.requests import MAX_LABEL, Span

When = str | float | datetime

COLUMNS = {"device": "device", "from": "from", "to": "to", "label": "label"}
COLUMNS |= {"start": "from", "end": "to", "stop": "to", "class": "label"}
MOST_SPANS = 100_000
EARLIEST = datetime(2000, 1, 1, tzinfo=timezone.utc).timestamp()
MAX_SKEW = 5.0  # seconds between a board's clock and the coordinator's
WRITTEN = re.compile(
    r"(\d{4})[-/.](\d\d?)[-/.](\d\d?)[t ]+(\d\d?):(\d\d)(?::([0-5]\d(?:[.,]\d+)?))? ?(z|utc|([+-])(\d\d):?(\d\d)?)?"
)
YEAR_LAST = re.compile(r"\s*(\d\d?)([-/.])(\d\d?)\2(\d{4}),?(?=\s)")  # as a spreadsheet saves a date again


def moment(when: When) -> float:
    """In Unix seconds. A time with no zone is this machine's."""
    given = when
    if isinstance(when, str):
        when = float(when.replace(",", ".")) if re.fullmatch(r"\d{10}([.,]\d+)?", when.strip()) else _parsed(when)
    if isinstance(when, datetime):
        if not when.tzinfo and when.replace(fold=0).timestamp() != when.replace(fold=1).timestamp():
            raise FedgeError(f'the clocks changed around "{given}"; add its zone, as in +01:00')
        when = when.timestamp()
    if not EARLIEST <= when <= time() + MAX_SKEW:
        raise FedgeError(f'"{given}" is {"before 2000" if when < EARLIEST else "yet to come"}; check it and its zone')
    return float(when)


def _parsed(text: str) -> datetime:
    try:
        if not (match := WRITTEN.fullmatch(_year_first(text, _day_first(text)).strip().casefold())):
            raise ValueError("write it year first, like 2026-03-31 14:05 or 2026-03-31T14:05:30+02:00")
        year, month, day, hour, minute = map(int, match.groups()[:5])
        if not 1971 < year < 3000:
            raise ValueError("check its year")
        ahead = timedelta(hours=int(match[9] or 0), minutes=int(match[10] or 0)) * (-1 if match[8] == "-" else 1)
        start = datetime(year, month, day, hour, minute, tzinfo=timezone(ahead) if match[7] else None)
        return start + timedelta(seconds=float((match[6] or "0").replace(",", ".")))
    except ValueError as error:
        raise FedgeError(f'"{printable(text[:50])}" is not a time: {error}') from None


def _day_first(text: str) -> bool | None:
    """Of a date with its year last, if it shows."""
    if not (match := YEAR_LAST.match(text)):
        return None
    return True if match[2] == "." or int(match[1]) > 12 else False if int(match[3]) > 12 else None


def _year_first(text: str, day_first: bool | None) -> str:
    if day_first is None or not (match := YEAR_LAST.match(text)):
        return text
    return match.expand(r"\4-\3-\1" if day_first else r"\4-\1-\3") + text[match.end() :]


def span_of(start: When, stop: When, label: str) -> Span:
    span = Span(moment(start), moment(stop), label.strip())
    if span.start >= span.stop:
        raise FedgeError(f'the span must end after it starts, but goes from "{start}" to "{stop}"')
    if len(span.label) > MAX_LABEL or not span.label.isprintable():
        raise FedgeError(f"a label has at most {MAX_LABEL} printable characters")
    return span


def read_spans(path: Path, device: str | None) -> list[tuple[str, float, float, str]]:
    """`device` is for a file with no such column."""
    sheet, spans = read_sheet(path, COLUMNS, ["from", "to", "label"]), list[tuple[str, float, float, str]]()
    if ("device" in sheet.columns) == bool(device):
        raise FedgeError(f'name the device either in a column "device" of {path} or on the command line')
    rows = list(islice(sheet.rows, MOST_SPANS + 1))
    orders = {_day_first(row[end]) for _, row in rows for end in ("from", "to")} - {None}
    day_first = orders.pop() if len(orders) == 1 else None
    for line, row in rows:
        try:
            if not row["label"]:
                raise FedgeError("its label is empty")
            if len(spans) == MOST_SPANS:
                raise FedgeError(f"it is past the limit of {MOST_SPANS:,} spans; give the file in parts")
            span = span_of(_year_first(row["from"], day_first), _year_first(row["to"], day_first), row["label"])
            spans.append((device or row["device"], span.start, span.stop, span.label))
        except FedgeError as error:
            raise FedgeError(f"{path}, line {line}: {error}") from None
    if not spans:
        raise FedgeError(f"{path} lists no span below its header")
    return spans
