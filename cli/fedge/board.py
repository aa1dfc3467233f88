"""The Python API on a board."""

from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Literal

from fedge_agent.data.own import Reader

if TYPE_CHECKING:
    from fedge_sim.doctor import Examination

Off = Literal["off"]


def run_agent(
    dir: Path | str,
    *,
    join: str | None = None,
    data: Path | str | Reader | None = None,
    broker: str | None = None,
    engine: Literal["onnx", "torch"] | None = None,
    model: Path | str | None = None,
    method: Path | str | None = None,
    device: str | None = None,
    threads: int | None = None,
    memory_mib: int | Literal["auto"] | None = None,
    nice: int | None = None,
    hours: str | None = None,
    max_temperature: int | Off | None = None,
    min_battery: int | Off | None = None,
    daily_bytes: int | str | None = None,
    remember: int | str | None = None,
    share_samples: bool | Literal["on", "off"] | None = None,
    require_secure_aggregation: bool | Literal["on", "off"] | None = None,
    epsilon: float | Off | None = None,
    delta: float | None = None,
    clip: float | None = None,
    updates: int | None = None,
    answer_after: float | None = None,
    predictions: str | None = None,
    unknown: Literal["mark", "answer"] | None = None,
    stop: Event | None = None,
) -> None:
    """Be a device's agent until `stop` is set. What is given is remembered in `dir`, and "off" lifts a limit."""
    options = {name: value for name, value in locals().items() if name not in ("dir", "join", "data", "broker", "stop")}
    from fedge.engines import worker_module
    from fedge_agent import service

    service.run_agent(Path(dir), join, str(data) if data else None, broker, options, worker_module, stop or Event())


def examine_board(
    dir: Path | str | None = None,
    output: Path | str | None = None,
    *,
    engine: Literal["onnx", "torch"] | None = None,
    device: str | None = None,
    broker: str | None = None,
    join: str | None = None,
) -> "Examination":
    """Check and measure this board, as the agent in `dir` would use it. Its profile is written to `output`.

    The other arguments are tried in the place of that agent's own. The token `join` is not spent.
    """
    from fedge.engines import tried
    from fedge_agent.hardware import Hardware
    from fedge_core.tokens import Token
    from fedge_sim.boards import check_profile_path, save_profile
    from fedge_sim.doctor import examine

    if output:
        check_profile_path(Path(output))
    options, token = {"engine": engine, "device": device}, Token.parse(join) if join else None
    found = examine(Path(dir) if dir else None, Hardware(), tried, options, broker, token)
    if output and found.profile:
        save_profile(found.profile, Path(output))
    return found
