"""A run's history as a table: a row for each finished phase."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from fedge_coordinator.dashboard.measures import measures_of
from fedge_coordinator.dashboard.reader import Reader
from fedge_coordinator.records import Entry
from fedge_coordinator.sheets import as_csv
from fedge_core.errors import listed
from fedge_core.tasks import metric

MOST_NAMED = 20
HEAD = "round", "phase", "seconds", "bytes_up", "bytes_down", "counted", "late", "cut", "left_out"


def history_csv(folder: Path, number: int | None) -> str:
    with Reader(folder) as reader, reader.transaction(writes=False):
        state = reader.run(number).state
        headline, *_ = metrics = tuple(measures_of(state))
        scores = (f"{split}_{name}" for split in ("validation", "holdout") for name in ("round", *metrics))
        header = *HEAD, *scores, "worst_domain", f"worst_{headline}", "model_sha256", "left_out_why"
        return as_csv([header, *([*_cells(entry, metrics)] for entry in reader.entries(state.number))])


def _cells(entry: Entry, metrics: Sequence[str]) -> Iterator[str | float]:
    yield from (entry.round, entry.kind, round(entry.seconds, 3), entry.bytes_up, entry.bytes_down)
    yield from map(len, (entry.counted, entry.late, entry.cut, entry.left_out))
    for score in entry.validation, entry.holdout:
        found = {"round": score.round, **score.metrics} if score and score.metrics else {}
        yield from (found.get(name, "") for name in ("round", *metrics))
    domains = entry.holdout.domains if entry.holdout else {}
    headlines = {domain: each[metrics[0]] for domain, each in domains.items() if metrics[0] in each}
    yield from max(headlines.items(), key=lambda item: metric(metrics[0]).error(item[1]), default=("", ""))
    yield entry.model.hex()
    yield listed([f"{name} ({reason})" for name, reason in entry.left_out.items()], MOST_NAMED)
