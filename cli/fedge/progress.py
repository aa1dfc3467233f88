"""Shows work as it goes: a live bar on a terminal, and a plain line for each phase or trial when piped."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    ProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Column

from fedge import display, scores, standings
from fedge_coordinator.comparison import records
from fedge_coordinator.records import Entry, RunState, Watcher
from fedge_coordinator.releases import fitness

log = logging.getLogger(__name__)


def _bar(*middle: ProgressColumn) -> Progress:
    """It is disabled wherever the cursor cannot be moved back."""
    console, words = Console(stderr=True), Column(no_wrap=True, overflow="ellipsis", ratio=1)
    text = TextColumn("{task.description}", markup=False, table_column=words)
    live = sys.stderr.isatty() and console.is_interactive
    columns = BarColumn(20), MofNCompleteColumn(), *middle, text
    return Progress(*columns, console=console, transient=True, expand=True, refresh_per_second=4, disable=not live)


@contextmanager
def following() -> Iterator[records.Follower]:
    """A comparison. Held-out scores wait for its end, so that they do not tempt anyone to stop it."""
    bar = _bar(TimeElapsedColumn())
    task = bar.add_task("", visible=False)

    def follow(progress: records.Progress) -> None:
        left = f"about {display.duration(progress.seconds_left)} left" if progress.seconds_left else ""
        bar.update(task, total=progress.total, completed=progress.done, description=left, visible=True)
        if (row := progress.row) and (bar.disable or row.result.reason):
            log.info("%d/%d %s%s", progress.done, progress.total, standings.trial(row), left and f"; {left}")

    with bar:
        yield follow


@contextmanager
def watching() -> Iterator[Watcher]:
    bar = _bar(TimeRemainingColumn())
    task = bar.add_task("", visible=False)
    number, detail = 0, ""

    def watch(state: RunState, entries: list[Entry]) -> None:
        nonlocal number, detail
        if state.number != number:
            number = state.number
            log.info(_settings(state), extra=_fields("start", state))
            bar.reset(task, total=state.job.training.rounds, completed=state.round)
        # What follows a colon is a count or a list, which changes with each device that arrives.
        if state.detail and state.detail.partition(":")[0] != detail.partition(":")[0] and not state.finished:
            log.info(state.detail)
        detail = state.detail
        for entry in entries:
            if entry.kind != "survey" and (bar.disable or entry.kind != "train"):
                log.info(_line(entry, state), extra=_fields(entry.kind, state, **_figures(entry)))
        bar.update(task, completed=state.round, description=state.detail or _brief(state), visible=not state.finished)
        if state.finished:
            number = 0
            if outcome := fitness.outcome(state):
                log.info(outcome)
            end = f"failed: {state.detail}" if state.detail else "is done"
            log.info("run %d %s", state.number, end, extra=_fields(state.state, state))

    with bar:
        yield watch


def _fields(event: str, state: RunState, **more: object) -> dict[str, object]:
    """For a log in JSON."""
    return {"fields": {"event": event, "run": state.number, "round": state.round, **more}}


def _figures(entry: Entry) -> dict[str, object]:
    scored = {"validation": entry.validation, "holdout": entry.holdout}
    return {
        "counted": len(entry.counted),
        "left_out": len(entry.left_out),
        **{name: getattr(entry, name) for name in ("round", "seconds", "bytes_up", "bytes_down")},
        **{name: {"round": score.round, **score.metrics} for name, score in scored.items() if score},
    }


def _settings(state: RunState) -> str:
    job, training = state.job, state.job.training
    parts = state.models.values() if job.models else [state]
    models = ", ".join(f"{one.job.model.title} ({one.parameters:,} parameters)" for one in parts)
    models += f" in {job.clusters.count} clusters" * (job.clusters.count > 1)
    return (
        f'run {state.number}, "{job.name}": {models}, '
        f"{training.method or 'default'} method, {training.rounds} rounds of {training.devices_per_round or 'all'} "
        f"devices, {training.schedule} schedule, compression {job.wire.compression}"
    )


def _brief(state: RunState) -> str:
    validation = f"validation {scores.headline(state.validation.metrics, 1)}, " if state.validation else ""
    return validation + display.size(state.bytes_up + state.bytes_down)


def _line(entry: Entry, state: RunState) -> str:
    parts = [f"{len(entry.counted)} {'updates' if entry.kind == 'train' else 'devices scored'}"]
    for name, score in ("validation", entry.validation), ("held out", entry.holdout):
        if score and score.metrics:
            before = " before it" if score.round != entry.round else ""
            parts.append(f"{name} {scores.headline(score.metrics, 1)}{before}")
    parts.append(f"{display.size(entry.bytes_up + entry.bytes_down)} so far")
    return f"round {entry.round}/{state.job.training.rounds}: {', '.join(parts)}"
