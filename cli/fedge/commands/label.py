"""The commands that label, from the coordinator, what sensors have recorded."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from click import argument, option
from msgspec import json

from fedge import display
from fedge.api import Fleet
from fedge.commands import FLEET, JSON, PATH, WAITING, app, print_lines
from fedge_coordinator.labelling import Labelled
from fedge_coordinator.spans import read_spans
from fedge_core.errors import FedgeError, listed


@app.command()
@argument("device", required=False)
@argument("name", required=False)
@FLEET
@option("--from", "start", metavar="TIME", help='Such as "2026-03-31 14:05": local time here, unless it has a zone.')
@option("--to", "stop", metavar="TIME")
@option("--spans", type=PATH, metavar="FILE", help='A CSV file with columns "device", "from", "to" and "label".')
@option("--clear", is_flag=True, help="Take the span's labels off, in place of giving it NAME.")
@option("--trust-clock", is_flag=True, help="Also label samples from when nothing kept the board's clock right.")
@WAITING
def label(
    device: str | None,
    name: str | None,
    fleet: Fleet,
    start: str | None,
    stop: str | None,
    spans: Path | None,
    clear: bool,
    trust_clock: bool,
    wait: float,
) -> None:
    """Give the label NAME to what DEVICE's sensor recorded between two times.

    A device that is away gets it when it is back.
    """
    if spans and not (name or start or stop or clear):
        labelled = fleet.label(read_spans(spans, device), trust_clock=trust_clock, wait=wait)
    elif device and start and stop and bool(name and name.strip()) != clear and not spans:
        labelled = fleet.label([(device, start, stop, name or "")], trust_clock=trust_clock, wait=wait)
    else:
        raise FedgeError("give either DEVICE --from TIME --to TIME NAME, or --spans FILE")
    print_lines(_table(labelled))
    if waiting := sorted({span.device for span in labelled if span.samples is None}):
        print(f"queued for {listed(waiting)}; `fedge labels` shows what comes of it")
    if failed := [span for span in labelled if span.problem]:
        raise FedgeError(f"{len(failed)} of {len(labelled)} spans need a look; {failed[0].device}: {failed[0].problem}")


@app.command()
@FLEET
@JSON
def labels(fleet: Fleet, as_json: bool) -> None:
    """List the spans that have been labelled from here, and what came of each."""
    print_lines([json.encode(fleet.labels()).decode()] if as_json else _table(fleet.labels()))


def _table(labelled: Sequence[Labelled]) -> list[str]:
    rows = (
        (
            span.device,
            *(datetime.fromtimestamp(time).astimezone().isoformat(" ", "seconds") for time in (span.start, span.stop)),
            span.label,
            "queued" if span.samples is None else f"{span.samples:,}",
            span.problem,
        )
        for span in labelled
    )
    return display.table(("device", "from", "to", "label", "samples", "problem"), rows)
