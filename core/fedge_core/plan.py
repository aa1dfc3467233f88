"""Plans: what the coordinator sends a device in place of code.

A program holds graphs, and plans that say how to run them. Graphs read and write named tensors, and the start of
a name says where the tensor lives:

    model/  input/  shared/    global: the coordinator's, and together "the model". A plan changes only its own copy.
    start/NAME                 the global tensor NAME as it was before the plan changed it
    local/                     zero when a plan starts, and gone when it ends
    kept/                      stays on the device from round to round; zero at first
    batch/x  /y  /mask         the current batch of a fold; the mask is 0 for padding
    batch/u  /unmet            beside it in a paired fold, samples without their labels; 0 for each that is a repeat
    hyper/                     scalars that come with each task
    given/  novelty/           tensors that come with a task
    noise/                     random draws, which the engine supplies

Nothing leaves the device but a plan's uploads.
"""

from collections.abc import Mapping
from math import prod
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Raw, Struct, field, msgpack

from fedge_core.codings import Coding
from fedge_core.errors import PeerError
from fedge_core.job import Data, Job
from fedge_core.packing import compress, decode, expand

GLOBAL = ("model/", "input/", "shared/")
START = "start/"
LOCAL = "local/"
KEPT = "kept/"
OWN = "kept/own/"  # starts the name of a board's own offset to a tensor of the model
HYPER = "hyper/"
PAIRED, UNMET = "batch/u", "batch/unmet"
OUTPUT = "next/"  # an ONNX value has one name, so a graph that rewrites NAME calls its output next/NAME
BACKBONE = "backbone/"  # starts the name of a part of one, among a run's blobs

MAX_PROGRAM = 256 << 20  # bytes, expanded
MAX_OUTLINE = 8 << 20  # of those, all but its graphs. Decoded, they can take 70 times as much.
MAX_GRAPHS = 1000
MIN_SAMPLES = 10  # nothing computed from fewer samples leaves a device

Split = Literal["train", "validation", "all"]
Privacy = Literal["update", "aggregate", "sample"]
Calibrating = Literal["calibrate", "assess", "rank"]  # these have a program of their own, after a run's last score
PlanName = Literal["survey", "train", "validate", "test", "probe", Calibrating]
CALIBRATING: tuple[Calibrating, ...] = get_args(Calibrating)
EngineName = Literal["onnx", "torch"]
Dtype = Literal["float32", "float64", "int64", "int32", "int16", "int8", "uint8", "bool"]


class Spec(Struct, frozen=True, array_like=True):
    shape: Annotated[tuple[Annotated[int, Meta(ge=0, le=2**40)], ...], Meta(max_length=32)]
    dtype: Dtype

    @property
    def size(self) -> int:
        return prod(self.shape)


class Stage(Struct, frozen=True, array_like=True):
    """Run a graph once, or fold it over a split.

    A fold that `trains` makes `training.epochs` shuffled passes and wraps around to fill the last batch of each.
    Any other makes one pass in order, and pads and masks its last batch. Of more than `most` samples, it takes so
    many, evenly spread.

    A training step may come in `parts`: `graph` is run on that many batches, and `then` once.

    Under `data.unlabelled`, "train" also has the samples with no label, whose `batch/y` is -1 or NaN. Training that is
    `paired` makes its passes in `batch/u`, of the size that the layout gives. The ordinary batch goes round the
    labelled samples meanwhile, and is masked out on a device with too few.
    """

    graph: str
    over: Split | None = None
    trains: bool = False
    parts: Annotated[int, Meta(ge=1)] = 1
    then: str | None = None
    most: Annotated[int, Meta(ge=MIN_SAMPLES)] | None = None
    paired: bool = False
    first_round: int = 0  # it is skipped before this one,
    last_round: int | None = None  # and after this one
    steps: Annotated[int, Meta(ge=1)] | None = None  # of training, in place of the job's epochs
    unlabelled: bool | None = None  # in place of the job's `data.unlabelled`


class Upload(Struct, frozen=True, array_like=True):
    """A tensor that leaves the device. The coordinator reduces a global tensor's change, and any other's value.

    `mean` weighs each device by its samples in `over`. An `update` carries its rounding error into the device's next
    one. An `aggregate` is a statistic of the samples, on any scale, and is added up at full precision. So is a
    `sample`, which belongs to a single one: a device withholds it unless the board's owner has consented.
    """

    tensor: str
    coding: Coding
    reduce: Literal["mean", "sum"]
    privacy: Privacy
    over: Split


class Plan(Struct, frozen=True, array_like=True):
    """A plan for a narrower model sees only the `corners` of some global tensors: the first elements on each axis."""

    stages: tuple[Stage, ...]
    uploads: tuple[Upload, ...]
    corners: dict[str, Spec] = field(default_factory=dict)

    @property
    def needs_consent(self) -> bool:
        return any(upload.privacy == "sample" for upload in self.uploads)

    def upload_layout(self, layout: Mapping[str, Spec]) -> dict[str, Spec]:
        return {upload.tensor: self.corners.get(upload.tensor, layout[upload.tensor]) for upload in self.uploads}


class Form(Struct, frozen=True, omit_defaults=True):
    """How a program for a small board trains, if not as its job says."""

    parts: int = 1  # that each of the job's batches is cut into
    frozen: tuple[str, ...] = ()  # parameters
    narrower: dict[str, Any] = field(default_factory=dict)  # changes to `model.args`

    @property
    def partial(self) -> bool:
        """Whether it leaves part of the model untrained."""
        return bool(self.frozen or self.narrower)


class Need(Struct, frozen=True, array_like=True):
    """The bytes that a worker is expected to take at most."""

    training: int
    scoring: int  # if it never trains
    ample: int  # if it keeps freed memory for later, which is faster
    thread: int  # more, for each thread after the first


Needs = dict[EngineName, Need]  # under each engine that can run a program


class Backbone(Struct, frozen=True):
    """What turns a device's images into the samples of its program's job. `backbone.py` tells how it travels."""

    data: Data  # the images
    graph: bytes  # for one of them
    layout: dict[str, Spec]  # of its weights
    parts: tuple[bytes, ...]  # the SHA-256 of each


class Program(Struct, frozen=True):
    """All that a device needs for a run, but the model's values."""

    job: Job  # without what devices have no need to know
    source: str | None  # SHA-256 of the user's model file, which the torch engine must find on the board
    behaviour: tuple[float, ...]  # by which a model that is built again from that file is checked
    layout: dict[str, Spec]
    plans: dict[PlanName, Plan]
    downlink: dict[str, Coding]  # how the changes to each global tensor are coded
    graphs: dict[str, bytes]  # empty if the job is for the torch engine alone
    form: Form = field(default_factory=Form)
    needs: Needs = field(default_factory=dict)
    backbone: Backbone | None = None  # with which `job.data` describes its features

    @property
    def calibrates(self) -> bool:
        return "calibrate" in self.plans

    def tensors(self, scope: str | tuple[str, ...]) -> dict[str, Spec]:
        return {name: spec for name, spec in self.layout.items() if name.startswith(scope)}


def corner(shape: tuple[int, ...]) -> tuple[slice, ...]:
    """The index of that corner in a larger tensor."""
    return tuple(map(slice, shape))


def pack_program(program: Program) -> bytes:
    return compress(msgpack.encode(program), level=19)


class _Bulk(Struct):
    """The graphs of a program and of its backbone, as views."""

    graphs: Annotated[dict[str, Raw], Meta(max_length=MAX_GRAPHS)] = {}
    graph: Raw = Raw()
    backbone: "_Bulk | None" = None

    @property
    def size(self) -> int:
        return sum(map(len, self.graphs.values())) + (len(self.backbone.graph) if self.backbone else 0)


def unpack_program(data: bytes) -> Program:
    content = expand(data, MAX_PROGRAM, held=MAX_OUTLINE)
    if len(content) - decode(content, _Bulk).size > MAX_OUTLINE:
        raise PeerError(f"the program takes over {MAX_OUTLINE >> 20} MiB beside its graphs")
    return decode(content, Program)
