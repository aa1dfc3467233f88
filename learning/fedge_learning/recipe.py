"""The default recipe: the methods and settings for a job that names none."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from fedge_core.job import Job
from fedge_core.job.model import DETECTOR
from fedge_learning.methods.randomize import kind_of
from fedge_learning.private_recipe import steps_for

STEPS = {"lr": 0.1, "server_momentum": 0.6, "lr_decay": "cosine", "clip": 5.0}
# These read the model's outputs only through the task's loss, if at all.
ANY_LOSS = (
    *("fedavg", "fedavgm", "fedadam", "fedyogi", "fedprox", "scaffold", "feddyn", "equal", "swa", "fedsam", "ga"),
    *("randomize", "blackout", "mixstyle", "moon", "ccst", "feddg", "fedfa", "bin", "fedbn", "fedper"),
    *("fedsr", "fedadg", "fpl", "pretrain", "replay"),
)


@dataclass(frozen=True)
class Recipe:
    methods: tuple[str, ...] = ()
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for `training` keys that the job leaves out
    adamw: Mapping[str, Any] = field(default_factory=dict)  # those that differ under that optimizer


def recipe_for(job: Job) -> Recipe:
    recipe = _usual(job)
    if job.model.task:  # nothing may be added to its loss
        recipe = replace(recipe, methods=tuple(name for name in recipe.methods if name in ANY_LOSS) or ("fedavgm",))
    return replace(recipe, methods=(*recipe.methods, "blackout")) if job.data.optional else recipe


def _usual(job: Job) -> Recipe:
    if job.data.watches:
        return Recipe((DETECTOR,))
    if job.privacy.per_sample:
        return Recipe(("fedavgm",), steps_for(job))
    if job.model.backbone:
        return _for_backbone(job)
    if job.data.task == "segmentation":
        return Recipe(("fedavgm", "randomize"), STEPS | {"server_momentum": 0.7}, {"lr": 0.004})
    if job.data.task == "detection":
        return Recipe(("fedavgm", "randomize"), STEPS, {"lr": 0.009, "server_lr": 0.7, "server_momentum": 0.7})
    # A target may be the very size or speed of a signal. And an MLP has to learn each shifted sample anew.
    if job.data.task == "classification" and (kind := kind_of(job)) and job.model.settled(job.data).name != "mlp":
        bolder = {} if kind == "images" else {"lr": 0.2, "server_momentum": 0.7}
        return Recipe(("fedavgm", "randomize", "smoothing", *["consistency"] * job.data.unlabelled), STEPS | bolder)
    return Recipe(("fedavgm",), STEPS)


def _for_backbone(job: Job) -> Recipe:
    """A linear head has a closed form. The settings are for any other, and for methods that take steps."""
    model = job.model.settled(job.data)
    linear = not model.unfreeze and model.name == "mlp" and not model.args["hidden"]
    steps = STEPS | {"lr": 0.003 if model.unfreeze else 0.03}
    return Recipe(("ridge",) if linear and not job.privacy.epsilon else ("fedavgm",), steps)
