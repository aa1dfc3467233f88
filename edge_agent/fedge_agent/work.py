"""What the agent asks of its worker, and what it gets back."""

from msgspec import Struct

from fedge_core.account import Account
from fedge_core.messages import Result, Task, Trouble


class Veil(Struct, frozen=True):
    """What the owner's --epsilon makes of a task."""

    clip: float
    deviation: float
    blank: bool  # the data is not to be touched


class Work(Struct, frozen=True):
    device: str
    task: Task
    program: bytes  # empty if it is on the shelf
    patches: list[bytes]
    memory: bytes | None  # the blob to start from
    veil: Veil | None = None
    account: Account | None = None  # under sample-level privacy: what the device knows that it has spent

    @property
    def forgot(self) -> bool:
        """Whether the blob is lost, given that the device's updates leave one."""
        return bool(self.task.counted and not self.memory)


class Done(Struct, frozen=True, tag=True):
    serial: int
    result: Result
    uploads: bytes
    memory: bytes | None  # the blob to go on from, if this update counts


class Failed(Struct, frozen=True, tag=True):
    serial: int
    reason: str  # for the board's owner
    public: str  # for the coordinator: quotes no data
    trouble: Trouble = "error"
    died: bool = False  # the worker did, so a fresh one may do better
    full: bool = False  # the disk is
    account: Account | None = None  # that it failed says something of the data too


Outcome = Done | Failed


class WorkerSettings(Struct, frozen=True):
    module: str  # run with `python -m`
    shelf: str
    data: str
    folder: str  # the agent's
    threads: int
    memory: int  # bytes
    model: str | None = None  # for the torch engine: the owner's copy of the model file
    method: str | None = None  # and of a method's
    device: str = "cpu"
    nice: int = 0
    share_samples: bool = False
    remember: int = 0  # bytes
