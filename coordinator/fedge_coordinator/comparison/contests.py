"""A contest is one method on one fold: all its settings on the first seeds, and then the best on the other seeds.

The best is found by `_merit`, which is given only what the training devices reported.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from itertools import chain, product, zip_longest
from math import ceil, inf
from statistics import fmean

from msgspec.structs import replace

from fedge_coordinator.comparison.folds import Folds, fitted
from fedge_coordinator.comparison.grids import Point
from fedge_coordinator.comparison.ground import Ground
from fedge_coordinator.comparison.journal import Journal
from fedge_coordinator.comparison.records import ALONE, BASELINES, POOLED, Design, Result, Row, Trial, error
from fedge_core.errors import FedgeError
from fedge_core.job import Job, Privacy, Simulation, Wire
from fedge_core.job.several import MAIN, Clusters, Teaching
from fedge_learning.choice import settled

FEWEST_POOLED_ROUNDS = 20  # in which the schedule of the rate, and the coordinator's momentum, can do their work
SCORING = 0.5  # of a training pass: what a device's part in the survey and the two scores takes

Results = Mapping[str, Result]  # by a trial's key


@dataclass
class Contest:
    method: str
    fold: str
    device: str
    points: Sequence[Point]
    seeds: Sequence[int]
    tuning: int  # of the seeds, those on which every point is tried
    metric: str
    make: Callable[[Job, int], Trial]
    _made: dict[tuple[int, int], Trial] = field(default_factory=dict)

    def trial(self, point: int, seed: int) -> Trial:
        if (point, seed) not in self._made:
            self._made[point, seed] = self.make(self.points[point].job, seed)
        return self._made[point, seed]

    def choice(self, results: Results) -> int | None:
        """None until every point has been tried. Of equals, the first."""
        if len(self.points) == 1:
            return 0
        keys = [[self.trial(at, seed).key for seed in self.seeds[: self.tuning]] for at in range(len(self.points))]
        if not all(key in results for key in chain(*keys)):
            return None
        reports = [[(results[key].trained, results[key].validation) for key in own] for own in keys]
        return min(range(len(keys)), key=lambda at: _merit(self.metric, reports[at]))

    @property
    def size(self) -> int:
        return len(self.seeds[: self.tuning]) * len(self.points) + len(self.seeds[self.tuning :])

    def wanted(self, results: Results) -> list[Trial]:
        return [self.trial(*entry) for entry in self._entries(self.choice(results))]

    def work_left(self, results: Results) -> float:
        """Until there is a choice, the first point stands in for it."""
        trials = (self.trial(*entry) for entry in self._entries(self.choice(results) or 0))
        return sum(trial.work for trial in trials if trial.key not in results)

    def rows(self, results: Results) -> Iterator[Row]:
        for at, seed in self._entries(choice := self.choice(results)):
            if result := results.get(self.trial(at, seed).key):
                yield Row(self.method, self.fold, self.device, seed, self.points[at].settings, at == choice, result)

    def _entries(self, choice: int | None) -> Iterator[tuple[int, int]]:
        """The point and seed of each trial that is known to be wanted."""
        yield from ((at, seed) for seed in self.seeds[: self.tuning] for at in range(len(self.points)))
        yield from ((choice, seed) for seed in self.seeds[self.tuning :] if choice is not None)


def _merit(metric: str, reports: Sequence[tuple[bool, Mapping[str, float]]]) -> tuple[float, float, float]:
    """Less is better. For each seed: whether training came to its end, and the validation scores."""
    unfinished = sum(not trained for trained, _ in reports)
    if not all(metric in scores for _, scores in reports):
        return unfinished, inf, inf
    return unfinished, fmean(error(metric, s[metric]) for _, s in reports), fmean(s.get("loss", 0) for _, s in reports)


def contests_of(
    job: Job, design: Design, points: Mapping[str, Sequence[Point]], folds: Folds, ground: Ground, journal: Journal
) -> list[Contest]:
    seeds, usual = range(job.seed, job.seed + design.seeds), len(ground.trainers(job))
    trainers = {name: ground.trainers(_holding_out(job, fold)) for name, fold in folds.items()}
    if empty := [name for name in folds if not trainers[name]]:
        raise FedgeError(f'with "{empty[0]}" left out, no device is left to train')
    for (name, own), each in product(trainers.items(), (point.job for point in chain(*points.values()))):
        if each.models and (idle := each.parts.keys() - {each.model_for(*device) for device in own.items()}):
            raise FedgeError(f'with "{name}" left out, no device is left to train the model {min(idle)}')

    def make(kind: str, holdout: Sequence[str], count: int, device: str, base: Job, seed: int) -> Trial:
        made = fitted(replace(_holding_out(base, holdout), seed=seed), count, usual)
        if kind in BASELINES:
            made = _with_one_model(made, device, ground.devices.get(device, device))
            made = _on_one_device(made, device, count, ground.simulated)
        training = (whole := settled(made)).training
        passes = training.rounds * training.epochs * (training.devices_per_round or (1 if device else count))
        scored = count + sum(domain in holdout for domain in ground.devices.values())
        pooled = kind == POOLED
        return Trial(made, pooled, journal.key(made, whole, pooled, ground.context), passes + SCORING * scored)

    def contest(method: str, fold: str, holdout: Sequence[str], count: int, device: str = "") -> Contest:
        maker, own = partial(make, method, holdout, count, device), seeds[: 1 if device else None]
        return Contest(method, fold, device, points[method], own, design.tuning_seeds, design.metric, maker)

    contests = [
        contest(method, name, fold, len(ground.trainers(_holding_out(points[method][0].job, fold))))
        for name, fold in folds.items()
        for method in points
        if method != ALONE
    ]
    if ALONE in points and job.simulation.partition and ground.simulated:  # each fold deals out devices of its own
        for name, fold in folds.items():
            loners = _drawn(trainers[name], {})[: ceil(design.alone / len(folds))]
            contests += [contest(ALONE, name, fold, 1, device) for device in loners]
    elif ALONE in points:
        # A device's own model is the same whatever is held out, so one trial scores it for all the other folds.
        able = {name: domain for own in trainers.values() for name, domain in own.items() if name in ground.devices}
        for device in _drawn(able, folds)[: max(design.alone, min(len(folds), 2))]:
            others = [domain for fold in folds.values() if able[device] not in fold for domain in fold]
            contests.append(contest(ALONE, "", others, 1, device))
    return contests


def _holding_out(job: Job, domains: Sequence[str]) -> Job:
    return replace(job, evaluation=replace(job.evaluation, holdout=tuple(sorted(domains))))


def _with_one_model(job: Job, device: str, domain: str) -> Job:
    """A device that is alone trains its own architecture, and pooled data the main one."""
    part = job.parts[job.model_for(device, domain) if device else MAIN]
    return replace(part, clusters=Clusters(), teaching=Teaching())


def _on_one_device(job: Job, device: str, trainers: int, simulated: bool) -> Job:
    """A baseline, free of the fleet's troubles, and of its privacy.

    A device that is alone trains in every round. Pooled data gets as many passes as the fleet makes over it, or more.
    """
    training, simulation = job.training, job.simulation
    rounds = ceil(training.rounds * (training.devices_per_round or trainers) / trainers)
    training = replace(
        training,
        rounds=max(rounds, min(training.rounds, FEWEST_POOLED_ROUNDS)),
        only=frozenset([device]) if device else training.only,
        schedule="sync",
        selection="turns",
        devices_per_round=None,
        min_devices=None,
        buffer=None,
        deadline=1e6 if simulated else training.deadline,
    )
    keys = "domains", "partition", "devices", "samples", "alpha", "shards", "labels"
    data = {key: getattr(simulation, key) for key in keys}
    return replace(
        job,
        training=training,
        privacy=Privacy(),
        wire=Wire(compression="none" if simulated else "8bit"),
        simulation=Simulation(board="pi-5", slowdown=0.001, link="ethernet", **data),
    )


def _drawn(devices: Mapping[str, str], folds: Folds) -> list[str]:
    """In an arbitrary but fixed order, in which the folds take turns, and within each its domains."""
    fold_of = {domain: name for name, fold in folds.items() for domain in fold}
    tree: dict[str | None, dict[str, list[str]]] = {}
    for device in sorted(devices, key=lambda name: sha256(name.encode()).digest()):
        tree.setdefault(fold_of.get(devices[device]), {}).setdefault(devices[device], []).append(device)
    return _in_turns([_in_turns(list(domains.values())) for domains in tree.values()])


def _in_turns(lists: Sequence[Sequence[str]]) -> list[str]:
    return [name for turn in zip_longest(*lists) for name in turn if name is not None]
