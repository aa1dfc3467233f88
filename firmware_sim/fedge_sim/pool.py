"""Pools folders' samples, and deals them out to devices as `simulation.partition` says.

Each folder is split into training and validation first, as a device would split it, and the two are dealt separately.
So no window that validates on one device overlaps a window that trains on any other.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedge_agent.data.samples import Dataset, Integers, Samples, joined
from fedge_agent.data.unlabelled import labelled
from fedge_agent.origins import Source
from fedge_core.errors import JobError
from fedge_core.job import Data, Job
from fedge_core.plan import MIN_SAMPLES
from fedge_core.tensors import generator
from fedge_sim import partitions
from fedge_sim.fleet import Board
from fedge_sim.partitions import Numbers

GATHERED = 1 << 22  # values
BINS = 10  # of equal size, which stand for classes in regression


@dataclass(frozen=True)
class Share:
    """A device's source: for each folder that it has any of, which training and which validation samples."""

    picks: Sequence[tuple[Board, Integers, Integers]]

    def dataset(self, spec: Data, validation: float) -> Dataset:
        wholes = [(board.source.dataset(spec, validation), first, second) for board, first, second in self.picks]
        parts = [replace(w, train=_picked(w.train, a, spec), validation=w.validation.where(b)) for w, a, b in wholes]
        return _together(parts, spec)


@dataclass(frozen=True)
class Pooled:
    """The source of one device that holds all the samples of these, each on the side that it has there."""

    sources: Sequence[Source]

    def dataset(self, spec: Data, validation: float) -> Dataset:
        return _together([source.dataset(spec, validation) for source in self.sources], spec)


def _together(parts: Sequence[Dataset], spec: Data) -> Dataset:
    train, rest = (_gathered([getattr(part, split) for part in parts], spec) for split in ("train", "validation"))
    return Dataset(train, rest, joined([train.where(labelled(train)), rest]), (), parts[0].cache)


def _picked(train: Samples, chosen: Integers, spec: Data) -> Samples:
    """Only labelled samples are dealt. Each brings its part of the folder's unlabelled ones, which follow them."""
    if not spec.unlabelled or not len(chosen):
        return train.where(chosen)
    known = len(labelled(train))
    brought = np.isin(np.arange(len(train) - known) * known // max(len(train) - known, 1), chosen)
    return train.where(np.concatenate([chosen, known + np.flatnonzero(brought)]))


def _gathered(parts: Sequence[Samples], spec: Data) -> Samples:
    """Samples that are few are read at once, which is quicker than some from each folder for every batch."""
    samples = joined(parts)
    if not 0 < len(samples) * prod(spec.sample_shape) <= GATHERED:
        return samples
    x, y = samples.take(everything := np.arange(len(samples)))
    return Samples([x], everything, samples.labels, [y] if samples.annotations else ())


class _Hands:
    """Which of the pool's samples each device has, in four bytes a sample."""

    def __init__(self, samples: Numbers, owners: Numbers, devices: int, sizes: Sequence[int]) -> None:
        order = np.lexsort((samples, owners))
        self._samples, self._ends = samples[order], np.searchsorted(owners[order], np.arange(devices + 1))
        self._firsts = np.cumsum([0, *sizes])

    def of(self, device: int) -> dict[int, Integers]:
        """By folder."""
        own = self._samples[self._ends[device] : self._ends[device + 1]].astype(np.int64)
        cuts = np.searchsorted(own, self._firsts)
        return {at: own[cuts[at] : cuts[at + 1]] - self._firsts[at] for at in np.flatnonzero(np.diff(cuts)).tolist()}


@dataclass(frozen=True, slots=True)
class _Seat:
    """A `Share` that is worked out only when it is read, or sent to a worker."""

    deal: "Deal"
    number: int

    def dataset(self, spec: Data, validation: float) -> Dataset:
        return Share(self.deal.picks(self.number)).dataset(spec, validation)

    def __reduce__(self) -> tuple[Any, ...]:
        return Share, (self.deal.picks(self.number),)


def dealt_names(devices: int) -> Iterator[str]:
    digits = len(str(devices - 1))
    return (f"device{number:0{digits}}" for number in range(devices))


class Deal(Mapping[str, Board]):
    """The devices that the pooled folders are dealt to, and the held-out folders as they are."""

    def __init__(self, folders: Mapping[str, Board], job: Job) -> None:
        holdout, simulation = job.evaluation.holdout, job.simulation
        self._held = {name: board for name, board in folders.items() if board.domain in holdout}
        self._pool = [board for board in folders.values() if board.domain not in holdout]
        self.pooled = {*folders.keys() - self._held, *(board.domain for board in self._pool)}  # folders and domains
        if not self._pool:
            raise JobError("simulation.partition: every folder is held out, which leaves nothing to deal out")
        self.notes: list[str] = []
        self._domains: list[str] = []  # by device, if it is not its own
        train, validation = self._labels(job)
        names = list(dict.fromkeys(board.domain for board in self._pool))
        domain_of = np.array([names.index(board.domain) for board in self._pool], np.int32)
        devices, size = simulation.devices or len(names), sum(map(len, train))
        wanted = devices * simulation.samples if simulation.samples else size
        if not size or wanted < devices * max(MIN_SAMPLES, simulation.shards or 0):
            raise JobError(
                f"simulation.devices: {size} training samples are too few for {devices} devices, which need "
                f"{max(MIN_SAMPLES, simulation.shards or 0)} each; lower it, or set simulation.samples to reuse them"
            )

        random = generator("partition", job.seed)
        edges = np.quantile(np.concatenate(train), np.arange(1, BINS) / BINS)

        def drawn(parts: Sequence[NDArray[Any]]) -> tuple[Numbers, NDArray[Any], Numbers, Numbers]:
            """Samples of the pool, with their labels, classes and domains."""
            labels = np.concatenate(parts)
            chosen = np.resize(random.permutation(len(labels)).astype(np.int32), len(labels) * wanted // size)
            classes = (np.digitize(labels, edges) if job.data.task == "regression" else labels).astype(np.int16)
            classes *= not job.data.watches  # no device trains on an anomaly, and any may be dealt one to score
            return chosen, labels[chosen], classes[chosen], np.repeat(domain_of, [*map(len, parts)])[chosen]

        chosen, labels, classes, domains = drawn(train)
        match simulation.partition:
            case "dirichlet":
                owners = partitions.dirichlet(classes, devices, simulation.alpha or 0.5, random)
            case "shards":
                owners = partitions.shards(labels, devices, simulation.shards or 2, random)
            case "quantity":
                owners = partitions.quantity(wanted, devices, simulation.alpha or 0.5, random)
            case "domain":
                owners = partitions.by_domain(domains, self._seat_domains(names, domains, devices), random)
            case _:
                owners = partitions.iid(wanted, devices, random)
        self._train = _Hands(chosen, owners, devices, [*map(len, train)])
        chosen, _, other_classes, other_domains = drawn(validation)
        spread = np.int64(classes.max() + 1 + other_classes.max(initial=0)) * (simulation.partition == "domain")
        owners = partitions.alike(classes + spread * domains, owners, other_classes + spread * other_domains, random)
        self._validation = _Hands(chosen, owners, devices, [*map(len, validation)])

        self._numbers = {name: number for number, name in enumerate(dealt_names(devices))}
        if clash := self._numbers.keys() & {*self._held, *holdout}:
            raise JobError(f'simulation.partition: "{min(clash)}" is held out, and names a new device too; rename it')

    def picks(self, number: int) -> list[tuple[Board, Integers, Integers]]:
        train, validation, none = self._train.of(number), self._validation.of(number), np.zeros(0, np.int64)
        return [(self._pool[at], train.get(at, none), validation.get(at, none)) for at in sorted(train | validation)]

    def __getitem__(self, name: str) -> Board:
        if name in self._held:
            return self._held[name]
        number = self._numbers[name]
        return Board(self._domains[number] if self._domains else name, _Seat(self, number))

    def __iter__(self) -> Iterator[str]:
        yield from self._numbers
        yield from self._held

    def __len__(self) -> int:
        return len(self._numbers) + len(self._held)

    def _labels(self, job: Job) -> tuple[list[NDArray[Any]], list[NDArray[Any]]]:
        train, validation = [], []
        for board in self._pool:
            dataset = board.source.dataset(job.data, job.evaluation.validation)
            train.append(np.array(dataset.train.labels[:])[labelled(dataset.train)])
            if len(dataset.train) and not len(train[-1]):
                self.notes.append(f"{board.domain} has no labels, so none of it is dealt out")
            validation.append(np.array(dataset.validation.labels[:]))
            self.notes += [f"{board.domain}: {note}" for note in dataset.notes]
        return train, validation

    def _seat_domains(self, names: Sequence[str], domains: Numbers, devices: int) -> Numbers:
        if devices < len(names):
            raise JobError(f"simulation.devices is {devices}, and each of the {len(names)} training domains needs one")
        sizes = np.bincount(domains, minlength=len(names))
        counts = partitions.devices_by_domain(sizes, devices)
        for name, size, count in zip(names, sizes, counts.tolist(), strict=True):
            if size < MIN_SAMPLES * count:
                raise JobError(
                    f'simulation.partition: the domain "{name}" has {size} training samples for {count} devices, '
                    f"which need {MIN_SAMPLES} each; lower simulation.devices, or raise simulation.samples"
                )
            self._domains += [name] * count
        return counts
