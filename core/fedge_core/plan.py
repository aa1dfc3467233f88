"""Plans: what the coordinator sends a device in place of code.

A program holds graphs, and plans that say how to run them. Graphs read and write named tensors, and the start of
a name says where the tensor lives:

    model/  input/  shared/    global: the coordinator's, and together "the model". A plan changes only its own copy.
    start/NAME                 the global tensor NAME as it was before the plan changed it
    local/                     zero when a plan starts, and gone when it ends
    kept/                      stays on the device from round to round; zero at first
    batch/x  /y  /mask         the current batch of a fold; the mask is 0 for padding
    hyper/                     scalars that come with each task
    noise/                     random draws, which the engine supplies

Nothing leaves the device but a plan's uploads.
"""

from typing import Literal

from msgspec import Struct

from fedge_core.codings import Coding
from fedge_core.job import Job
from fedge_core.tensors import Spec

GLOBAL = ("model/", "input/", "shared/")
START = "start/"
LOCAL = "local/"
KEPT = "kept/"
HYPER = "hyper/"
OUTPUT = "next/"  # an ONNX value has one name, so a graph that rewrites NAME calls its output next/NAME

MIN_SAMPLES = 10  # nothing computed from fewer samples leaves a device

Split = Literal["train", "validation", "all"]
PlanName = Literal["survey", "train", "validate", "test"]


class Stage(Struct, frozen=True, array_like=True):
    """Run a graph once, or fold it over a split.

    A fold that `trains` makes `training.epochs` shuffled passes and wraps around to fill the last batch of each.
    Any other makes one pass in order, and pads and masks its last batch.
    """

    graph: str
    over: Split | None = None
    trains: bool = False


class Upload(Struct, frozen=True, array_like=True):
    """A tensor that leaves the device: a global tensor's change, or any other tensor's value.

    `mean` weighs each device by its samples in `over`. An `update` is lossy and carries its rounding error into the
    device's next one; an `aggregate` is a sum over samples, and is added up at full precision.
    """

    tensor: str
    coding: Coding
    reduce: Literal["mean", "sum"]
    privacy: Literal["update", "aggregate"]
    over: Split


class Plan(Struct, frozen=True, array_like=True):
    stages: tuple[Stage, ...]
    uploads: tuple[Upload, ...]


class Program(Struct, frozen=True):
    """All that a device needs for a run, but the model's values."""

    job: Job  # without what devices have no need to know
    source: str | None  # SHA-256 of the user's model file, which the torch engine must find on the board
    layout: dict[str, Spec]
    plans: dict[PlanName, Plan]
    downlink: dict[str, Coding]  # how the changes to each global tensor are coded
    graphs: dict[str, bytes]  # empty if the job is for the torch engine alone

    def tensors(self, scope: str | tuple[str, ...]) -> dict[str, Spec]:
        return {name: spec for name, spec in self.layout.items() if name.startswith(scope)}
