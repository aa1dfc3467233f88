"""All that the page shows of a fleet and one of its runs, read in one transaction."""

from collections import Counter
from pathlib import Path
from typing import Any

from msgspec import DecodeError, Struct, json
from msgspec.structs import replace

from fedge_coordinator.comparison import sheet
from fedge_coordinator.comparison.records import BASELINES, Comparison
from fedge_coordinator.dashboard.course import Course, Curves, Span
from fedge_coordinator.dashboard.devices import Row, rows
from fedge_coordinator.dashboard.measures import Measure, measures_of
from fedge_coordinator.dashboard.reader import Reader
from fedge_coordinator.database import FILE
from fedge_coordinator.records import Confusion, RunState, Score, confusion_of_all
from fedge_coordinator.status import Status, status
from fedge_core.errors import FedgeError
from fedge_core.tasks import TASKS

MOST_RUNS = 200
MOST_CELLS = 20_000  # of the domains' own confusion matrices together; past it only their sum is shown
KEPT = 4  # runs whose histories are held


class RunView(Struct, frozen=True):
    settings: list[str]
    metrics: tuple[str, ...]  # the headline first
    measures: dict[str, Measure]
    baseline: str  # as in the table of tasks
    trivial: str
    classes: tuple[str, ...]
    holdout: tuple[str, ...]  # the domains that the job names
    sizes: dict[str, int]
    confusion: Confusion  # of all those together
    confusions: dict[str, Confusion]
    curves: Curves
    timeline: list[Span]
    last_round: Span | None


class FleetView(Struct, frozen=True, tag="fleet"):
    status: Status  # without its lists of devices
    devices: list[Row]
    run: RunView | None
    runs: list[tuple[int, str]]
    compared: bool  # whether the folder holds a comparison


class ComparisonView(Struct, frozen=True, tag="comparison"):
    comparison: Comparison  # without its trials
    baselines: tuple[str, ...]
    choices: dict[str, list[dict[str, Any]]]  # the settings that validation chose, for each method
    failures: list[tuple[str, str, int]]  # method, reason and trials
    runs: list[tuple[int, str]]
    measure: Measure


class Viewer:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._courses: dict[int, Course] = {}

    def default(self) -> FleetView | ComparisonView:
        """The latest run or, in a folder that has only been compared in, the comparison."""
        return self.comparison() if self._compared and not self._titles() else self.fleet(None)

    def fleet(self, number: int | None) -> FleetView:
        if number is None and not (self.folder / FILE).exists():
            return FleetView(Status(detail="no job has been submitted"), [], None, [], self._compared)
        with Reader(self.folder) as reader, reader.transaction(writes=False):
            found, runs = status(reader, number), reader.titles(MOST_RUNS)
            state = reader.run(found.run).state if found.run else None
            run = _run(state, self._course(reader, state.number)) if state else None
        devices = rows(found, state.members if state else {})
        return FleetView(replace(found, devices=[], untrained=[]), devices, run, runs, self._compared)

    def comparison(self) -> ComparisonView:
        if not self._compared:
            raise FedgeError(f"there is no finished comparison in {self.folder}; `fedge compare` makes one")
        try:
            found = json.decode((self.folder / sheet.JSON).read_bytes(), type=Comparison)
        except DecodeError as error:
            raise FedgeError(f"{self.folder / sheet.JSON} is damaged ({error}); run `fedge compare` again") from None
        choices: dict[str, list[dict[str, Any]]] = {}
        for row in found.rows:
            if row.chosen and row.settings and row.settings not in choices.setdefault(row.method, []):
                choices[row.method].append(row.settings)
        failures = Counter((row.method, row.result.reason) for row in found.rows if row.result.reason)
        failed = [(*key, count) for key, count in failures.most_common(10)]
        return ComparisonView(
            replace(found, rows=[]), BASELINES, choices, failed, self._titles(), Measure.of(found.metric)
        )

    @property
    def _compared(self) -> bool:
        return (self.folder / sheet.JSON).exists()

    def _titles(self) -> list[tuple[int, str]]:
        if not (self.folder / FILE).exists():
            return []
        with Reader(self.folder) as reader:
            return reader.titles(MOST_RUNS)

    def _course(self, reader: Reader, number: int) -> Course:
        course = self._courses[number] = self._courses.pop(number, Course(number))
        if len(self._courses) > KEPT:
            del self._courses[next(iter(self._courses))]
        course.catch_up(reader)
        return course


def _run(state: RunState, course: Course) -> RunView:
    job, holdout, kind = state.job, state.holdout or Score(0, {}, 0), TASKS[state.job.data.task]
    training, measures = job.training, measures_of(state)
    settings = [
        *(() if state.models else (job.model.title, f"{state.parameters:,} parameters")),
        f"{training.method or 'default'} method",
        f"{training.devices_per_round or 'all'} devices a round",
        f"{training.schedule} schedule",
    ]
    return RunView(
        settings=settings,
        metrics=tuple(measures),
        measures=measures,
        baseline=kind.baseline,
        trivial=kind.trivial,
        classes=tuple(map(str, job.data.classes)),
        holdout=tuple(job.evaluation.holdout),
        sizes=holdout.sizes,
        confusion=confusion_of_all(holdout.confusions.values()),
        confusions=holdout.confusions if sum(map(len, holdout.confusions.values())) <= MOST_CELLS else {},
        curves=course.curves(),
        timeline=list(course.spans),
        last_round=course.last_round,
    )
