"""Puts a fleet's state into words and tables."""

from collections.abc import Callable, Iterable, Sequence
from math import ceil

from fedge import rollouts, scores
from fedge_coordinator.continual.record import ContinualStatus
from fedge_coordinator.releases.rollout_status import RolloutStatus
from fedge_coordinator.remarks import remarks
from fedge_coordinator.status import DeviceStatus, Status
from fedge_core.errors import counted, listed

MOST_ROWS = 50


def size(count: float) -> str:
    for unit in "B", "kB", "MB":
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.2f} GB"


def duration(seconds: float) -> str:
    unit, length = ("s", 1) if seconds < 100 else ("min", 60) if seconds < 6000 else ("h", 3600)
    return f"{seconds / length:,.1f} {unit}"


def epsilon(spent: float) -> str:
    """Rounded up, so that it is never understated."""
    return f"{ceil(round(1000 * spent, 6)) / 1000:g}"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> list[str]:
    cells = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def state(status: Status) -> str:
    return "stopped" if status.stopped else status.state


def summary(status: Status) -> list[str]:
    if status.run is None:
        return [f"{status.state}: {status.detail}"]
    lines = [
        f'run {status.run}, "{status.job}"{" (simulated)" if status.simulated else ""}: {state(status)}, '
        f"round {status.round} of {status.rounds}{f'; {status.detail}' if status.detail else ''}"
    ]
    lines += scores.summary(status)
    if status.secure_aggregation:
        lines.append("privacy     secure aggregation: the coordinator sees only sums")
    if status.epsilon is not None:
        lines.append(
            f"privacy     epsilon {epsilon(status.epsilon)} of {status.epsilon_budget:g} spent, "
            f"at delta {status.delta:g}, for each {status.privacy_unit}"
        )
    if status.round and (idle := status.untrained):
        trained = status.trainers - len(idle)
        lines.append(f"trained on  {trained:,} of {status.trainers:,} devices; not on {listed(idle)}")
    if status.holdout_missing:
        lines.append(f"not scored  {listed(status.holdout_missing)}")
    if status.seconds:
        lines.append(f"time        {duration(status.seconds)}{' on the simulated boards and links' * status.simulated}")
    traffic = f"traffic     {size(status.bytes_up)} up, {size(status.bytes_down)} down"
    if status.bytes_float32 > 2 * (total := status.bytes_up + status.bytes_down):
        traffic += f"; {status.bytes_float32 / total:.0f} times less than float32's {size(status.bytes_float32)}"
    if status.models:
        return [*lines, traffic, *_models(status)]
    lines += [traffic, f"model       {status.parameters:,} parameters, sha256 {status.model_sha256}"]
    return lines + (_continual(status.continual) if status.continual else [])


def _continual(found: ContinualStatus) -> list[str]:
    more = found.verdict, found.run and f"its model is run {found.run}'s", found.deploy
    return [f'standing    "{found.job}": {found.detail}', *(f"            {line}" for line in more if line)]


def _models(status: Status) -> Iterable[str]:
    rows = (
        (
            model.name,
            f"{model.architecture}, {model.parameters:,} parameters",
            counted(model.devices, "device"),
            f"validation {scores.headline(model.validation)}" * bool(model.validation),
            f"held out {scores.headline(model.holdout)} on {model.held_out:,}" * bool(model.holdout),
        )
        for model in status.models
    )
    return (f"model       {line}" for line in table(next(rows), rows))


def details(status: Status) -> list[str]:
    """The summary, with the run's notes and its devices."""
    shown = status.devices
    columns: dict[str, Callable[[DeviceStatus], object]] = {
        "device": lambda device: device.name,
        "domain": lambda device: device.domain,
        "role": lambda device: "held out" if device.holdout else "trains" if device.trains else "none",
        "model": lambda device: device.model,
        "state": lambda device: "simulated" if status.simulated and device.state != "revoked" else device.state,
        "samples": lambda device: device.samples,
        "updates": lambda device: device.updates,
        "step": lambda device: device.step_seconds and f"{1000 * device.step_seconds:,.1f} ms",
        "link": lambda device: device.link_bytes_per_second and f"{size(device.link_bytes_per_second)}/s",
        "release": lambda device: (
            f"{device.release}/{device.release_model}" if device.release_model else device.release
        ),
        "board": _board,
    }
    cells = {name: [cell(device) or "" for device in shown] for name, cell in columns.items()}
    cells = {name: column for name, column in cells.items() if any(column)}
    lines = [*summary(status), *(f"note        {note}" for note in status.notes)]
    if status.rollout:
        lines += _rollout(status.rollout, status.coordinator)
    if shown:
        lines += ["", *table(list(cells), zip(*cells.values(), strict=True))]
    if hidden := status.enrolled - len(shown):
        lines.append(f"and {hidden:,} more, which --json lists")
    if said := [f"{device.name}: {remark}" for device in shown for remark in remarks(device)]:
        lines += ["", *said]
    return lines


def _rollout(found: RolloutStatus, attended: bool) -> list[str]:
    lines = [f"rollout     {rollouts.headline(found)}"]
    if not attended and (found.state == "canary" or found.away):
        lines[0] += "; it goes on when a coordinator runs"
    if found.size and found.run:
        lines.append(f"release     {found.release} is run {found.run} in {found.precision}, {size(found.size)}")
    for one in found.models:
        lines.append(f"            model {one.name}, {size(one.size)}, is on {counted(one.boards, 'board')}")
    if found.state in ("canary", "stopped"):
        lines += [f"            {line}" for line in list(rollouts.verdicts(found))[:MOST_ROWS]]
    if len(found.boards) > 1:
        each = (f"{count:,} on {f'release {number}' if number else 'none'}" for number, count in found.boards.items())
        lines.append(f"boards      {', '.join(each)}")
    return lines


def _board(device: DeviceStatus) -> str:
    parts = (
        device.cores and counted(device.cores, "core"),
        device.accelerator,
        device.memory and f"{device.memory >> 20:,} MiB",
        device.temperature is not None and f"{device.temperature} °C",
        device.battery is not None and f"battery {device.battery}%",
        device.bytes_left is not None and f"{size(device.bytes_left)} left today",
    )
    return ", ".join(part for part in parts if part)


def runs(statuses: Iterable[Status]) -> list[str]:
    rows = (
        (
            run.run,
            run.job,
            state(run),
            f"{run.round}/{run.rounds}",
            scores.headline(run.validation),
            scores.headline(run.holdout),
            size(run.bytes_up + run.bytes_down),
        )
        for run in statuses
    )
    return table(("run", "job", "state", "round", "validation", "held out", "traffic"), rows)
