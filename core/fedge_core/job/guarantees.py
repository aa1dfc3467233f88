"""What each privacy guarantee needs of the rest of a job: the defaults that it changes, and the choices it refuses.

Defaults are filled in where the job's table has no value, so whatever a row then refuses was chosen explicitly.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

from msgspec import json

from fedge_core.errors import JobError
from fedge_core.job import Job, anomalies
from fedge_core.job.own_method import entries
from fedge_core.job.privacy import Privacy


@dataclass(frozen=True)
class Need:
    """That a key have one of a few values. The first is its default under the guarantee."""

    key: str
    values: tuple[Any, ...]
    why: str


@dataclass(frozen=True)
class Guarantee:
    name: str  # the key that asks for it
    asked: Callable[[Privacy], bool]
    needs: tuple[Need, ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)  # that a job may overrule
    checks: tuple[Callable[[Job], str | None], ...] = ()  # for what one key cannot tell: each gives a reason to refuse


def _crowded(job: Job) -> str | None:
    crowd, training = job.privacy.min_crowd, job.training
    sizes = {"training.devices_per_round": training.devices_per_round, "training.only": len(training.only)}
    few = next((f"{key} gives {size}" for key, size in sizes.items() if size and size < crowd), None)
    return few and f"a sum hides a device among at least {crowd} (privacy.min_crowd), and {few}"


MASKS = Guarantee(
    "privacy.secure_aggregation",
    attrgetter("secure_aggregation"),
    needs=(
        Need("training.schedule", ("sync",), "masks cancel only within a fixed cohort, so no update can count late"),
        Need("training.selection", ("turns", "uniform", "resources"), "it needs to see each device's own loss"),
        Need("aggregation.rule", ("mean",), "a robust rule needs to see each device's update"),
        Need("aggregation.clip", (0,), "the coordinator sees no update's length; devices clip their own"),
        Need("evaluation.every", (None,), "two scores that differ by a device would give its class counts away"),
        Need("model.narrower", ((),), "what only the larger boards train would be in a sum of those few"),
        Need("wire.update_bytes", (None,), "a masked update has a fixed size; see wire.compression and wire.keep"),
    ),
    checks=(_crowded,),
)

DEVICE_NOISE = Guarantee(
    "privacy.epsilon",
    attrgetter("per_device"),
    needs=(
        Need("training.schedule", ("sync",), "a late update, or one that is weighed by its work, has no fixed bound"),
        Need("training.selection", ("turns",), "each device has a budget, which lasts only if all take turns"),
        Need("evaluation.every", (None,), "every score would take from the budget; there is one at the end"),
        Need("aggregation.rule", ("mean",), "the noise is sized for what one device can do to a sum"),
        Need("aggregation.clip", (0,), "the median norm would give data away; devices clip their own updates"),
        Need("aggregation.weight", (0,), "a cap by the median would let one device scale the others' updates"),
        Need("export.calibrate", (False,), "ranges and novelty are measured on the devices' data, without noise"),
    ),
)

# These see the data through each sample's own gradient, or not at all.
BY_SAMPLE = "default fedavg fedavgm fedadam fedyogi fedprox scaffold feddyn equal swa randomize blackout"


def _by_sample(job: Job) -> str | None:
    if job.training.clip == 0:
        return "training.clip is what bounds each sample's gradient, so it cannot be 0"
    for name in entries(job.training.method or "default"):
        if name not in BY_SAMPLE.split():
            return (
                f'training.method "{name}" may mix samples, or use them other than through their clipped gradients; '
                f"those that do not are {', '.join(BY_SAMPLE.split())}"
            )
    return None


SAMPLE_NOISE = Guarantee(
    'privacy.epsilon with privacy.unit = "sample"',
    attrgetter("per_sample"),
    needs=(
        Need("privacy.secure_aggregation", (False,), "the coordinator must hear each device's own account"),
        Need("evaluation.every", (None,), "training devices give no scores; held-out ones give one, at the end"),
        Need("evaluation.validation", (0,), "one more sample would move others between training and validation"),
        Need("training.selection", ("turns", "uniform", "resources"), "it needs to see each device's own loss"),
        Need("export.calibrate", (False,), "ranges and novelty are measured on the devices' data, without noise"),
    ),
    defaults={"training.clip": 1.0},
    checks=(_by_sample,),
)

GUARANTEES = (MASKS, DEVICE_NOISE, SAMPLE_NOISE)
KEYS = {key for each in GUARANTEES for key in (*each.defaults, *(need.key for need in each.needs))}
SINGLED_OUT = "a run with several models goes by each device's own losses or prototypes, with no mask or noise"


def defaults(privacy: Privacy) -> dict[str, Any]:
    """By key, such as "training.schedule". Of two guarantees, the later has its way."""
    asked = [each for each in GUARANTEES if each.asked(privacy)]
    wished = {key: value for each in asked for key, value in each.defaults.items()}
    return wished | {need.key: need.values[0] for each in asked for need in each.needs}


def require(job: Job) -> None:
    """A `JobError` if the job makes a choice that would void a guarantee that it asks for."""
    anomalies.require(job)
    for guarantee in GUARANTEES:
        if not guarantee.asked(job.privacy):
            continue
        if job.has_several:
            asked = "[models]" if job.models else "clusters.count"
            raise JobError(f"{asked} cannot go with {guarantee.name}: {SINGLED_OUT}")
        for need in guarantee.needs:
            if (value := attrgetter(need.key)(job)) not in need.values:
                chosen = f"{need.key} = {json.encode(value).decode()}"
                raise JobError(f"{chosen} cannot go with {guarantee.name}: {need.why}; leave {need.key} out")
        for check in guarantee.checks:
            if reason := check(job):
                raise JobError(f"{guarantee.name} cannot be met: {reason}")
