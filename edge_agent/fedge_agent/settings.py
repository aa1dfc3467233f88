"""What the board's owner has chosen: the engine, the limits, consent, privacy, and where predictions go.

They are remembered until changed.
"""

import os
import re
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import DecodeError, Meta, Struct, ValidationError, convert, json
from msgspec.structs import asdict

from fedge_agent.serving.destination import STDOUT, Destination
from fedge_core.disk import write_atomically
from fedge_core.errors import FedgeError

FILE = "settings.json"
MEMORY_SHARE = 0.75  # of the board's memory, for the worker
# Degrees Celsius. A Raspberry Pi throttles itself from 80, and a PC's processor is built to run at up to 100.
SAFE_TEMPERATURE = 95 if os.uname().machine == "x86_64" else 80

WITH_EPSILON = "delta", "clip", "updates", "answer_after"

_PREFIXES = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}
_EXPECTED = {
    "engine": "onnx or torch",
    "model": "a file, or off",
    "method": "a file, or off",
    "device": "a name such as cpu or cuda",
    "threads": "a number from 1 to 1024",
    "memory_mib": "128 MiB or more, such as 300 or 2GB, or auto",
    "nice": "a number from 0 to 19",
    "hours": "spans of local time such as 22:00-06:00,12:00-13:30, or off",
    "max_temperature": "whole degrees Celsius from 30 to 120, or off",
    "min_battery": "a whole percentage from 0 to 100, or off",
    "daily_bytes": "a size of 100kB or more, such as 50MB, or off",
    "remember": "a size from 10kB to 1GB, such as 4MB, or off",
    "share_samples": "on or off",
    "require_secure_aggregation": "on or off",
    "epsilon": "a number from 0.01 to 1000, or off",
    "delta": "a number from 1e-12 to 0.01",
    "clip": "a number from 1e-6 to 1e6",
    "updates": "a whole number from 1 to a million",
    "answer_after": "seconds from 1 to 86400",
    "predictions": "stdout, off, or a broker's URL",
    "unknown": "mark or answer",
}


class Settings(Struct, frozen=True, kw_only=True, omit_defaults=True, forbid_unknown_fields=True):
    engine: Literal["onnx", "torch"] = "onnx"
    model: str | None = None
    method: str | None = None
    device: Annotated[str, Meta(min_length=1, max_length=64)] = "cpu"
    threads: Annotated[int, Meta(ge=1, le=1024)] = 1
    memory_mib: Annotated[int, Meta(ge=128, le=2**30)] | None = None
    nice: Annotated[int, Meta(ge=0, le=19)] = 10
    hours: Annotated[str, Meta(max_length=500)] | None = None
    max_temperature: Annotated[int, Meta(ge=30, le=120)] | None = SAFE_TEMPERATURE
    min_battery: Annotated[int, Meta(ge=0, le=100)] | None = 20
    daily_bytes: Annotated[int, Meta(ge=100_000, le=2**60)] | None = None
    remember: Annotated[int, Meta(ge=10_000, le=2**30)] | None = None  # bytes of samples that outlast their recordings
    share_samples: bool = False  # consent to uploads that belong to single samples
    require_secure_aggregation: bool = False
    epsilon: Annotated[float, Meta(ge=0.01, le=1000)] | None = None  # for the board's life; the next four go with it
    delta: Annotated[float, Meta(ge=1e-12, le=0.01)] = 1e-6
    clip: Annotated[float, Meta(ge=1e-6, le=1e6)] = 1.0
    updates: Annotated[int, Meta(ge=1, le=10**6)] = 20  # over which the budget is spread
    answer_after: Annotated[float, Meta(ge=1, le=86400)] = 30.0  # seconds
    predictions: str | None = STDOUT  # or a broker's URL, which may hold a password
    unknown: Literal["mark", "answer"] = "mark"

    def __post_init__(self) -> None:
        if self.hours is not None:
            _spans(self.hours)

    @property
    def discreet(self) -> bool:
        """Whether nothing that depends on the data may leave, but through a mask or with noise."""
        return self.require_secure_aggregation or self.epsilon is not None

    def memory(self, board: int) -> int:
        """The worker's cap in bytes, on a board that has this many."""
        return min(board, self.memory_mib << 20) if self.memory_mib else int(MEMORY_SHARE * board)

    def within_hours(self, local: datetime) -> bool:
        minute = 60 * local.hour + local.minute
        return not self.hours or any((minute - start) % 1440 < length for start, length in _spans(self.hours))


def remembered(folder: Path) -> Settings:
    path = folder / FILE
    try:
        return json.decode(path.read_bytes(), type=Settings)
    except FileNotFoundError:
        return Settings()
    except (DecodeError, UnicodeDecodeError) as error:
        raise FedgeError(f"{path} cannot be read ({error}); delete it, and give the agent its limits again") from None


def remember(folder: Path, settings: Settings) -> None:
    """The defaults have a file too, so that a lost one is noticed."""
    if settings != remembered(folder) or not (folder / FILE).exists():
        write_atomically(folder / FILE, json.format(json.encode(settings)) + b"\n")


def changed(settings: Settings, given: Mapping[str, Any]) -> Settings:
    """Values may be text, as on the command line. None leaves a setting as it is."""
    values = asdict(settings)
    if given.get("engine") == "onnx":
        values.update(model=None, method=None, device="cpu")
    for name, value in given.items():
        if value is not None:
            try:
                values[name] = getattr(convert({name: _meant(name, value)}, Settings, strict=False), name)
            except ValidationError:
                option = name.removesuffix("_mib").replace("_", "-")
                raise FedgeError(f'--{option} takes {_EXPECTED[name]}, not "{value}"') from None
    if values["engine"] == "onnx" and (values["model"] or values["method"]):
        raise FedgeError("--model and --method are for --engine torch")
    if values["epsilon"] is None and (loose := [name for name in WITH_EPSILON if given.get(name) is not None]):
        raise FedgeError(f"--{loose[0].replace('_', '-')} goes with --epsilon")
    if values["epsilon"] is not None and values["share_samples"]:
        raise FedgeError("--epsilon lets no data of single samples leave; give --share-samples off")
    return Settings(**values)


def _meant(name: str, value: Any) -> Any:
    if name in ("share_samples", "require_secure_aggregation"):  # nothing but a plain yes is consent
        return value if isinstance(value, bool) else {"on": True, "off": False}.get(str(value))
    if value == ("auto" if name == "memory_mib" else "off"):
        return None
    if name == "predictions" and value != STDOUT:
        return Destination.parse(str(value)).url()
    if name in ("model", "method"):
        return str(Path(value).absolute())
    if not isinstance(value, str):
        return value
    size = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?([kmgt]?)(i?)b?", value.lower())
    if size and name in ("daily_bytes", "remember"):
        return round(float(size[1]) * (1024 if size[3] else 1000) ** _PREFIXES[size[2]])
    if size and size[2] and name == "memory_mib":  # which is always sold, and meant, in powers of two
        return round(float(size[1]) * 1024 ** _PREFIXES[size[2]]) >> 20
    return value.removesuffix({"max_temperature": "C", "min_battery": "%"}.get(name, ""))


def _spans(hours: str) -> list[tuple[int, int]]:
    """The minute of the day at which each starts, and its length."""
    spans = []
    for span in hours.split(","):
        if not (times := re.fullmatch(r"\s*(\d\d?)(?::([0-5]\d))?\s*-\s*(\d\d?)(?::([0-5]\d))?\s*", span)):
            raise ValueError(f'"{span}" is not a span of time')
        start, end = (60 * int(times[at]) + int(times[at + 1] or 0) for at in (1, 3))
        if start == end or start >= 1440 or end > 1440:
            raise ValueError(f'"{span}" is empty, or not within a day')
        spans.append((start, (end - start) % 1440 or 1440))
    return spans
