"""Has a comparison's trials run, as many at once as the ground takes, and keeps each as it ends."""

import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import AbstractContextManager
from functools import partial
from itertools import islice
from pathlib import Path
from time import monotonic

from msgspec import json

from fedge_coordinator.comparison import sheet, standings
from fedge_coordinator.comparison.contests import Contest, contests_of
from fedge_coordinator.comparison.folds import folds_of, set_aside
from fedge_coordinator.comparison.grids import MAX_BUDGET, points_of
from fedge_coordinator.comparison.ground import Ground
from fedge_coordinator.comparison.journal import Journal
from fedge_coordinator.comparison.records import (
    BASELINES,
    Comparison,
    Design,
    Follower,
    Progress,
    Result,
    Row,
    Trial,
)
from fedge_core.disk import try_lock, write_atomically
from fedge_core.errors import FedgeError, JobError, counted, listed, nearest
from fedge_core.job import Job
from fedge_core.tasks import TASKS
from fedge_learning.tasks import own as own_task

log = logging.getLogger(__name__)

MAX_SEEDS, MAX_TRIALS = 1000, 20_000
REST = 50  # times as long as writing the table took, before it is written again
SPENT = (
    "privacy.epsilon holds for each trial alone. It does not cover this table, the baselines, or a method or setting "
    "that is chosen by it"
)

# Given the domains that are set aside.
Opener = Callable[[Sequence[str]], AbstractContextManager[Ground]]


def compare(
    folder: Path, job: Job, design: Design, opener: Opener, again: bool, follower: Follower | None, *, live: bool
) -> Comparison:
    _check(job, design)
    points, aside = points_of(job, design), set_aside(job, design)
    budget = max(map(len, points.values()))
    if any(point.job.privacy.secure_aggregation for own in points.values() for point in own):
        raise JobError(
            "privacy.secure_aggregation cannot go with a comparison: it scores each domain alone, and its folds' sums "
            "differ by one domain; compare in simulation without it, on --data that needs no hiding"
        )
    private = any(point.job.privacy.epsilon for own in points.values() for point in own)
    if private and live:
        raise JobError(
            "privacy.epsilon cannot go with a comparison on a real fleet: each of its trials would spend the whole "
            "budget again; compare in simulation, with --data that needs no hiding"
        )
    if budget > 1 and not job.evaluation.validation:
        raise JobError("evaluation.validation is 0, so there is nothing to choose settings by; raise it, or --budget 1")
    (work := folder / sheet.WORK).mkdir(mode=0o700, parents=True, exist_ok=True)
    if not (lock := try_lock(work / sheet.LOCK)):
        raise FedgeError(f"a comparison is already running in {folder}")
    with lock, opener(aside) as ground:
        notes = [f"{name} takes no part: {why}" for name, why in ground.left_out.items()]
        if names := sorted(ground.unlabelled):
            notes.append(f"too few labels on {listed(names)}: only methods that need none train there, and none scores")
        notes += [SPENT] * private
        for note in notes[: standings.MOST_NOTES]:
            log.warning(note)
        folds = folds_of(job, design, list(ground.devices.values()))
        if (size := len(folds) * len(points) * (budget * design.tuning_seeds + design.seeds)) > MAX_TRIALS:
            raise FedgeError(f"that is about {size:,} trials, and the limit is {MAX_TRIALS:,}; take fewer folds")
        if aside:
            log.info("evaluation.holdout takes no part (%s); --folds holdout scores it", listed(aside))
        journal = Journal(folder, work / "trials")
        contests = contests_of(job, design, points, folds, ground, journal)
        schedule, save = _Schedule(contests, journal, again), partial(sheet.save, folder, job.data.task, design.metric)
        try:
            schedule.run(ground, follower or (lambda _: None), save)
        finally:
            if rows := schedule.rows():
                save(rows)
        found = standings.summed_up(job, design, folds, rows, ground.simulated, notes)
        write_atomically(folder / sheet.JSON, json.encode(found), private=False)
    return found


def _check(job: Job, design: Design) -> None:
    limits = {"seeds": MAX_SEEDS, "tuning_seeds": design.seeds, "budget": MAX_BUDGET, "alone": MAX_TRIALS}
    for name, most in limits.items():
        if (value := getattr(design, name)) is not None and not 1 <= value <= most:
            raise FedgeError(f"--{name.replace('_', '-')} must be from 1 to {most:,}, and not {value}")
    if job.seed + design.seeds > 2**63:
        raise JobError("seed is too large to count on from")
    if design.metric not in (known := (*TASKS[job.data.task].metrics, *own_task.metrics_of(job))):
        raise FedgeError(f'--metric: {job.data.task} has no "{design.metric}"; {nearest(design.metric, known)}')
    if job.data.watches and not job.data.normal:
        raise JobError("with no labelled anomaly there is nothing to compare by; label some, and set data.normal")
    for name in design.baselines:
        if name not in BASELINES:
            raise FedgeError(f'--baselines: there is no baseline "{name}"; {nearest(name, (*BASELINES, "none"))}')


class _Schedule:
    def __init__(self, contests: Sequence[Contest], journal: Journal, again: bool) -> None:
        self._contests, self._journal, self._again = contests, journal, again
        self._results: dict[str, Result] = {}
        self._owners: dict[str, list[int]] = {}  # of each trial that is wanted: two contests may want the same one
        self._ready: dict[str, Trial] = {}  # those that can start, in the order in which they should
        self._left = [0.0] * len(contests)  # each one's work
        self._done = [0] * len(contests)
        for number in range(len(contests)):
            self._review(number)

    def run(self, ground: Ground, follower: Follower, save: Callable[[list[Row]], None]) -> None:
        total, out = sum(contest.size for contest in self._contests), dict[Future[Result], tuple[Trial, float]]()
        log.info("%s%s", counted(total, "trial"), f", {sum(self._done)} done before" * bool(self._results))
        ground.check(_unlike(self._ready.values()))
        follower(Progress(sum(self._done), total, None, None))
        spent = worked = save_at = 0.0
        while self._ready or out:
            if (began := monotonic()) >= save_at:
                save(self.rows())
                save_at = began + REST * (monotonic() - began)
            for key in list(islice(self._ready, ground.slots - len(out))):
                trial, began = self._ready.pop(key), monotonic()
                out[ground.start(trial)] = trial, began
            for future in wait(out, return_when=FIRST_COMPLETED).done:
                (trial, _), result = out.pop(future), future.result()
                ground.require_same_data()
                row = self._keep(trial, result)
                if result.state == "done":
                    spent, worked = spent + result.wall_seconds, worked + trial.work
                done, seconds = sum(self._done), None
                if worked and done < total:
                    needed = sum(self._left) * spent / worked - sum(monotonic() - since for _, since in out.values())
                    seconds = max(needed, 0) / min(ground.slots, total - done)
                follower(Progress(done, total, seconds, row))

    def rows(self) -> list[Row]:
        return [row for contest in self._contests for row in contest.rows(self._results)]

    def _keep(self, trial: Trial, result: Result) -> Row:
        self._journal.put(trial.key, result)
        self._results[trial.key] = result
        for number in (owners := self._owners[trial.key]):
            self._review(number)
        return next(row for row in self._contests[owners[0]].rows(self._results) if row.result is result)

    def _review(self, number: int) -> None:
        """Find what a contest wants now. Trials that come from the journal may settle its choice, and so add more."""
        contest, results = self._contests[number], self._results
        for _ in "tuning", "the other seeds":
            for trial in contest.wanted(results):
                if trial.key not in self._owners:
                    if not self._again and (result := self._journal.get(trial.key)):
                        results[trial.key] = result
                    else:
                        self._ready[trial.key] = trial
                if number not in (owners := self._owners.setdefault(trial.key, [])):
                    owners.append(number)
        self._left[number], self._done[number] = contest.work_left(results), len(list(contest.rows(results)))


def _unlike(trials: Iterable[Trial]) -> list[Trial]:
    """One of each kind that could fail to start in a way of its own."""
    kinds: dict[bytes, Trial] = {}
    for trial in trials:
        job, training = trial.job, trial.job.training
        shaping = training.method, training.optimizer, training.batch_size, job.data, job.model, job.methods
        # Starting weights may have been trained on a fold's domains, and a partition may not suit every fold.
        fold = job.evaluation.holdout if job.model.weights or job.simulation.partition else ()
        kinds.setdefault(json.encode([shaping, fold]), trial)
    return list(kinds.values())
