"""Domain randomization (Tobin et al., 2017): train on samples as other sensors, mountings and wearers would give them.

Some samples stay as they are. Where classes differ in the very thing that is randomized, such as two speeds of a fan,
those still outnumber the other class's strays, so the model learns the difference.
"""

from typing import Annotated, Literal, cast

import torch
from msgspec import Meta
from msgspec.structs import asdict
from torch import Tensor

from fedge_core.job import Job, Section
from fedge_core.job.section import Fraction
from fedge_learning import distortions
from fedge_learning.front import LIMIT, MEAN, STD
from fedge_learning.method import Hooks, Method, State
from fedge_learning.network import Network

Kind = Literal["motion", "vibration", "sound", "images"]
Reach = Annotated[float, Meta(ge=0, le=1)]

FASTEST_MOTION = 200  # samples a second
SMALLEST_IMAGE = 16  # pixels a side, for an array to be taken as one
# Speed also moves resonances, which often tell the class of a vibration or a sound.
USUAL: dict[Kind, dict[str, float]] = {
    "motion": {"rotation": 14, "speed": 0.2, "gain": 0.3, "channel_gain": 0.3, "tilt": 0, "noise": 0},
    "vibration": {"rotation": 14, "speed": 0.02, "gain": 0.3, "channel_gain": 0.2, "tilt": 0.3, "noise": 0.3},
    "sound": {"rotation": 0, "speed": 0.02, "gain": 0.7, "channel_gain": 0, "tilt": 0.6, "noise": 0.3},
    "images": {"zoom": 0.15, "shift": 0.07, "light": 0.2, "colour": 0.2, "flip": False},
}


class Settings(Section, frozen=True):
    """What is left as None takes the kind's usual value."""

    kind: Kind | None = None
    untouched: Fraction = 0.25
    rotation: Annotated[float, Meta(ge=0, le=180)] | None = None
    speed: Reach | None = None
    gain: Annotated[float, Meta(ge=0, le=5)] | None = None
    channel_gain: Reach | None = None
    tilt: Reach | None = None
    noise: Annotated[float, Meta(ge=0, le=5)] | None = None
    zoom: Reach | None = None
    shift: Reach | None = None
    light: Reach | None = None
    colour: Reach | None = None
    flip: bool | None = None


def kind_of(job: Job) -> Kind | None:
    """What the samples are said or seem to be; None if nothing is known to leave their meaning as it is."""
    data, shape = job.data, job.data.sample_shape
    if said := job.methods.get("randomize", {}).get("kind"):
        return cast(Kind, said)
    if len(shape) == 3:
        return "images" if data.kind == "images" or (shape[0] in (1, 3) and min(shape[1:]) >= SMALLEST_IMAGE) else None
    if data.kind != "timeseries":
        return None
    if distortions.triples(data.channels):
        return "motion" if (data.rate or 0) <= FASTEST_MOTION else "vibration"
    return "sound" if job.model.mel_bands else "vibration"


def settle(job: Job, settings: Settings) -> Settings:
    kind = kind_of(job)
    given = {key: value for key, value in asdict(settings).items() if value is not None}
    return Settings(**USUAL[kind] | given | {"kind": kind}) if kind else settings  # type: ignore[arg-type]


def obstacle(job: Job) -> str | None:
    settings, shape = job.methods["randomize"], job.data.sample_shape
    if len(shape) not in (2, 3):
        return "needs signals or images"
    if not (kind := settings["kind"]):
        return f"cannot tell what arrays of shape {list(shape)} hold; set methods.randomize.kind"
    if len(shape) != 2 + (kind == "images"):
        return f'cannot take samples of shape {list(shape)} as "{kind}"'
    asked = settings["rotation"] not in (None, 0, USUAL[kind].get("rotation"))
    if asked and kind != "images" and not distortions.triples(job.data.channels):
        return "finds nothing for methods.randomize.rotation to turn, such as channels named acc_x, acc_y and acc_z"
    odd = [key for key, value in settings.items() if value and key not in (*USUAL[kind], "kind", "untouched")]
    return f'has no use for methods.randomize.{odd[0]} on "{kind}"' if odd else None


def device(network: Network, job: Job, settings: Settings) -> Hooks:
    axes, reach = distortions.triples(job.data.channels), asdict(settings)

    def augment(tensors: State, x: Tensor) -> Tensor:
        changed, view = network.front.filled(tensors, x), None
        mean, std = (tensors[MEAN], tensors[STD]) if job.data.normalize else _own_scale(changed)
        if job.data.normalize and not job.model.mel_bands:
            # The model sees a glitch clipped. Unclipped, it would be spread over all of the sample.
            changed = changed.maximum(mean - tensors[LIMIT] * std).minimum(mean + tensors[LIMIT] * std)
        if settings.kind == "images":
            if reach["zoom"] or reach["shift"] or reach["flip"]:
                view = distortions.view_of(x, reach["zoom"], reach["shift"], reach["flip"])
                changed = distortions.reframed(changed, view)
            changed = distortions.relit(changed, reach["light"], reach["colour"], std)
        else:
            changed = distortions.hastened(changed, reach["speed"])
            changed = distortions.amplified(changed, *(reach[key] for key in ("gain", "channel_gain", "tilt", "noise")))
            changed = distortions.turned(changed, axes, reach["rotation"], mean, std)
        if network.front.optional:  # a turn would have spread NaN over its triple
            changed = changed.masked_fill(network.front.absent(x), torch.nan)
        untouched = torch.rand(len(x), device=x.device) < settings.untouched
        if view and isinstance(network.task, distortions.Spatial):
            labels = tensors["batch/y"]
            tensors["batch/y"] = _either(untouched, labels, network.task.reframed(labels, view))
        return _either(untouched, x, changed)

    return Hooks(augment=augment)


def _either(first: Tensor, one: Tensor, other: Tensor) -> Tensor:
    return torch.where(first.view(-1, *[1] * (one.ndim - 1)), one, other)


def _own_scale(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's mean and deviation over the batch, for a job that keeps none of the fleet's."""
    others = [0, *range(2, x.ndim)]
    mean = x.mean(others, keepdim=True)
    return mean[0], ((x - mean) ** 2).mean(others, keepdim=True)[0].sqrt()


RANDOMIZE = Method(
    "randomize",
    Settings,
    device,
    settle=settle,
    grid={"methods.randomize.untouched": (0.25, 0.0, 0.5)},
    obstacle=obstacle,
)
