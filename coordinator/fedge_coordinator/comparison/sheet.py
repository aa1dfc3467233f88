"""A comparison's files, and its trials as a table."""

from collections.abc import Sequence
from pathlib import Path

from msgspec import json

from fedge_coordinator.comparison.records import Row, error
from fedge_coordinator.sheets import as_csv
from fedge_core.disk import write_atomically
from fedge_core.tasks import TASKS, TaskName

CSV, JSON, PLOT, CONFUSION_PLOT = "compare.csv", "compare.json", "compare.png", "confusion.png"
WORK, LOCK = "compare", "compare.lock"  # the folder of what is kept for resuming, and a file in it


def save(folder: Path, task: TaskName, metric: str, rows: Sequence[Row]) -> None:
    """The other files would be of an earlier comparison. The byte-order mark tells Excel that the table is UTF-8."""
    for name in JSON, PLOT, CONFUSION_PLOT:
        (folder / name).unlink(missing_ok=True)
    write_atomically(folder / CSV, _as_text(rows, task, metric).encode("utf-8-sig"), durable=False, private=False)


def _as_text(rows: Sequence[Row], task: TaskName, metric: str) -> str:
    keys = list(dict.fromkeys(key for row in rows for key in row.settings))
    metrics = dict.fromkeys((*TASKS[task].metrics, metric, "loss"))
    costs = "parameters", "bytes_up", "bytes_down", "seconds", "wall_seconds", "model_sha256"
    header = (
        *("trial", "method", "fold", "device", "seed", *keys, "chosen", "state", "reason"),
        *(f"validation_{name}" for name in metrics),
        *(*metrics, "worst_domain", f"worst_{metric}", *costs),
    )

    def cells(number: int, row: Row) -> list[str | float]:
        result = row.result
        domains = result.domains if result.holdout else {}
        scores = {domain: scored.metrics[metric] for domain, scored in domains.items() if metric in scored.metrics}
        worst = max(scores, key=lambda domain: error(metric, scores[domain]), default="")
        return [
            *(number, row.method, row.fold, row.device, row.seed),
            *(_cell(row.settings.get(key, "")) for key in keys),
            *(_cell(row.chosen), result.state, result.reason),
            *(found.get(name, "") for found in (result.validation, result.holdout) for name in metrics),
            *(worst, scores.get(worst, ""), *(getattr(result, name) for name in costs)),
        ]

    return as_csv([header, *(cells(number, row) for number, row in enumerate(rows, 1))])


def _cell(value: object) -> str | float:
    return (
        value if isinstance(value, str | int | float) and not isinstance(value, bool) else json.encode(value).decode()
    )
