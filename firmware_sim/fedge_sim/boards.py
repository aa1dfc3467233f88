"""How fast a kind of board is, and the virtual time that a task takes on it. docs/agent.md derives the numbers."""

import sys
from pathlib import Path
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct, convert, json
from msgspec.structs import asdict, replace

from fedge_core.codings import Exact
from fedge_core.disk import write_atomically
from fedge_core.errors import FedgeError, nearest
from fedge_core.job.section import Count
from fedge_core.messages import Condition, Word
from fedge_core.plan import GLOBAL, Plan, Program
from fedge_sim.costs import Cost, cost_of, graph_cost

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Rate = Annotated[float, Meta(ge=1e-6, le=1e9)]

HEADING = "# A board profile from `fedge doctor`, for a job's simulation.board.\n"
CODING = 0.75  # of a weight's or a tensor's time: quantizing, coding and keeping its residual. The rest is patching.


class BoardProfile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: Word
    measured: bool = False  # by `fedge doctor`; otherwise an estimate
    memory: Count  # MiB that the worker may take
    cores: Annotated[int, Meta(ge=1, le=4096)] = 1  # that it trains on, at the speeds below
    accelerator: Word = ""
    gflops: Rate  # in matrix products, counting multiplications and additions
    small_gbs: Rate  # GB/s that operators read and write, on tensors of 6 KiB,
    middling_gbs: Rate  # of 512 KiB,
    large_gbs: Rate  # and of 4 MiB
    operator_us: Rate  # to start one operator
    load_us: Rate  # to check and load one
    call_us: Rate  # of Python around each run of a graph
    task_ms: Rate  # for any task, beside its graphs: chiefly saving
    tensor_us: Rate  # that each of the model's tensors adds to that
    weight_ns: Rate  # and each weight

    def slower(self, times: float) -> "BoardProfile":
        speeds = {name: getattr(self, name) / times for name in ("gflops", "small_gbs", "middling_gbs", "large_gbs")}
        spans = "operator_us", "load_us", "call_us", "task_ms", "tensor_us", "weight_ns"
        return replace(self, **speeds, **{name: getattr(self, name) * times for name in spans})

    def condition(self) -> Condition:
        return Condition(memory=self.memory << 20, cores=self.cores, accelerator=self.accelerator)

    def seconds(self, cost: Cost) -> float:
        """For one run of a graph."""
        streaming = cost.small / self.small_gbs + cost.middling / self.middling_gbs + cost.large / self.large_gbs
        return 1e-9 * (cost.flops / self.gflops + streaming) + 1e-6 * (cost.operators * self.operator_us + self.call_us)

    def toml(self) -> str:
        """As `load_profile` reads it. For these types, JSON's values are TOML's."""
        return "".join(f"{key} = {json.encode(value).decode()}\n" for key, value in asdict(self).items())


class _Core(NamedTuple):
    """What a kind of core is taken to do in one cycle."""

    flops: int  # at its peak, in float32
    cached: float  # bytes
    branching: float  # work in ordinary code, beside that of the 4 GHz server core that `_estimate` starts from


A53, A57, A72, A76, A78 = _Core(8, 2, 0.2), _Core(8, 3, 0.35), _Core(8, 3, 0.4), _Core(16, 6, 0.6), _Core(16, 6, 0.7)


def _estimate(name: str, memory: int, core: _Core, ghz: float, memory_gbs: float) -> BoardProfile:
    slower = 4 / (ghz * core.branching)
    return BoardProfile(
        name=name,
        memory=memory,
        gflops=0.7 * ghz * core.flops,
        small_gbs=ghz * core.cached,
        middling_gbs=min(memory_gbs, ghz * core.cached),
        large_gbs=min(memory_gbs, ghz * core.cached),
        operator_us=0.4 * slower,
        load_us=100 * slower,
        call_us=60 * slower,
        task_ms=1 * slower + 30,  # and four waits for an SD card
        tensor_us=180 * slower,
        weight_ns=40 * slower + 200,  # and four bytes to that card, at 20 MB/s
    )


BOARDS = {
    board.name: board
    for board in (
        _estimate("pi-zero-2w", 320, A53, 1.0, memory_gbs=2.6),
        _estimate("pi-4", 2800, A72, 1.8, memory_gbs=5.1),
        _estimate("pi-5", 6000, A76, 2.4, memory_gbs=9.0),
        _estimate("jetson-nano", 2900, A57, 1.43, memory_gbs=7.4),
        _estimate("jetson-orin", 5600, A78, 1.5, memory_gbs=12.0),
    )
}


def load_profile(name: str | Path) -> BoardProfile:
    """A built-in board, or a file such as `fedge doctor` writes."""
    if name in BOARDS:
        return BOARDS[str(name)]
    path = Path(name)
    if not path.suffix and not path.exists():
        raise FedgeError(f'there is no board "{name}"; {nearest(str(name), BOARDS)}')
    try:
        return convert(tomllib.loads(path.read_text("utf-8-sig")), BoardProfile)
    except OSError as error:
        raise FedgeError(f"cannot read the board profile {path}: {error.strerror}") from None
    except ValueError as error:
        raise FedgeError(f"{path} is not a board profile such as `fedge doctor` writes: {error}") from None


def check_profile_path(path: Path) -> None:
    """Before the measuring, so that a mistake costs no time, and no file."""
    if not path.parent.is_dir():
        raise FedgeError(f"there is no folder {path.parent} to write the profile in")
    if path.exists() and not (path.is_file() and path.read_bytes().startswith(HEADING.encode())):
        raise FedgeError(f"{path} is there, and is not from `fedge doctor`; give -o another name")


def save_profile(profile: BoardProfile, path: Path) -> None:
    write_atomically(path, (HEADING + profile.toml()).encode(), private=False)


class VirtualStopwatch:
    """The `Stopwatch` of one task on a simulated board. It depends on nothing but the profile and what was run."""

    def __init__(self, profile: BoardProfile, loading: bool = False) -> None:
        """`loading` if the task brings its program. The time to load all of its graphs is then spent on this task."""
        self._profile, self._loading = profile, loading
        self._seconds = 0.0
        self._each: dict[str, float] = {}

    def ran(self, program: Program, graph: str) -> None:
        if self._loading:
            operators = sum(cost_of(program, name).operators for name in program.graphs)
            self._seconds, self._loading = 1e-6 * operators * self._profile.load_us, False
        if graph not in self._each:
            self._each[graph] = self._profile.seconds(cost_of(program, graph))
        self._seconds += self._each[graph]

    def met(self, program: Program, images: int) -> None:
        """A board works out features at its first task, whatever the cache that simulated boards share may hold."""
        if self._loading and program.backbone:
            self._seconds += images * self._profile.seconds(graph_cost(program.backbone.graph))

    def coded(self, program: Program, plan: Plan) -> None:
        layout = plan.upload_layout(program.layout)
        coded = [layout[upload.tensor].size for upload in plan.uploads if not isinstance(upload.coding, Exact)]
        patched = [spec.size for spec in program.tensors(GLOBAL).values()]
        board = self._profile
        for share, sizes in (CODING, coded), (1 - CODING, patched):
            self._seconds += share * (1e-6 * len(sizes) * board.tensor_us + 1e-9 * sum(sizes) * board.weight_ns)
        self._seconds += 1e-3 * board.task_ms

    def seconds(self) -> float:
        return self._seconds
