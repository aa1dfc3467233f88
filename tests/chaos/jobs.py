"""The jobs that schedules draw from, each compiled once, and their devices' data."""

from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

from msgspec import msgpack
from msgspec.structs import replace

import rollouts
import toys
from chaos.workers import Workers
from fedge_agent.data.files import load
from fedge_coordinator.programs.preparation import prepare
from fedge_coordinator.records import RunState
from fedge_core.plan import unpack_program

HELD_OUT = "unseen"


@dataclass(frozen=True)
class Kind:
    """A job, and what may be asked of it."""

    sections: dict = field(default_factory=dict)  # keys that replace those of `BASE`
    share: float = 1.0  # how often it is drawn
    trainers: tuple[int, int] = (2, 4)  # the fewest and the most
    needed: int = 1  # trainers without which it cannot go on
    holds_out: bool = True  # whether it can have a single held-out device
    schedules: tuple[str, ...] = ("sync", "paced", "async")
    samples_cohorts: bool = True  # whether a schedule may set `training.devices_per_round`
    repeatable: bool = True  # the same task gives the same bytes, and the same updates the same model
    in_the_clear: bool = True  # the model can be worked out from each device's upload, as `arithmetic.py` does
    sums_memories: bool = False  # the coordinator keeps a sum of what the devices keep


BASE = {
    "model": {"name": "mlp", "args": {"hidden": []}},
    "training": {"rounds": 3, "batch_size": 32, "lr": 0.05, "lr_decay": "none"},
}
KINDS = {
    "plain": Kind(share=6),
    "long": Kind({"training": {"rounds": 8}, "evaluation": {"every": 4}}, share=0.6),
    "scaffold": Kind({"training": {"method": "scaffold"}}, share=1.5, sums_memories=True),
    # Its model and its updates take 72 kB, which is more than one burst of chunks.
    "wide": Kind({"model": {"args": {"hidden": [500]}}, "wire": {"compression": "none"}}, share=0.6),
    "noised": Kind(
        {"privacy": {"epsilon": 1000}}, share=0.6, schedules=("sync",), repeatable=False, in_the_clear=False
    ),
    "masked": Kind(
        {"privacy": {"secure_aggregation": True}},
        share=0.5,
        trainers=(3, 6),
        needed=3,
        holds_out=False,
        schedules=("sync",),
        samples_cohorts=False,
        in_the_clear=False,
    ),
    "calibrated": Kind({"export": {"calibrate": True}}, share=0.4),
}


class Prepared:
    def __init__(self, kind: Kind, graphs: Path):
        sections = {name: BASE.get(name, {}) | kind.sections.get(name, {}) for name in BASE | kind.sections}
        state, self.blobs = prepare(toys.job(**sections), None, graphs)
        self._state = msgpack.encode(state)

    @cached_property
    def program(self):
        return unpack_program(self.blobs["program"])

    def state(self, series, training, devices):
        """A new run's. `training` holds only keys that devices do not read, so the program stays as it is."""
        state = msgpack.decode(self._state, type=RunState)
        evaluation = replace(state.job.evaluation, holdout=(HELD_OUT,) * (HELD_OUT in devices))
        job = replace(state.job, training=replace(state.job.training, **training), evaluation=evaluation)
        return replace(state, series=series, job=job)


class Samples:
    """A device's `Source`."""

    def __init__(self, folder):
        self._folder, self._loaded = folder, {}

    def dataset(self, spec, validation):
        if (key := (msgpack.encode(spec), validation)) not in self._loaded:
            self._loaded[key] = load(self._folder, spec, validation)
        return self._loaded[key]


def _waves(folder):
    seed = 99 if folder.name == HELD_OUT else int(folder.name[1:])
    toys.write_waves(folder, seed, rows=200 + 60 * (seed % 4))
    return folder


class Stock:
    """What schedules share. None of it affects how one goes."""

    def __init__(self, folder: Path, graphs: Path | None = None):
        (graphs := graphs or folder / "graphs").mkdir(parents=True, exist_ok=True)
        self.prepared = cache(lambda kind: Prepared(KINDS[kind], graphs))
        self.samples = cache(lambda name: Samples(_waves(folder / "data" / name)))
        self.table = Samples(rollouts.write_table(folder / "table"))  # on which boards examine releases
        self.workers = Workers()
        self.undisturbed = {}  # the histories of runs without faults
