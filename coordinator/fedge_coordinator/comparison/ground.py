"""Where trials run, and what is read from a run when it has ended."""

from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from fedge_coordinator.comparison.records import Result, Scored, Trial
from fedge_coordinator.records import RunState, Score
from fedge_coordinator.store import Store
from fedge_coordinator.submission import earlier_run, imported
from fedge_core.errors import listed
from fedge_core.job import Export, Job


class Ground(Protocol):
    """A fleet, real or simulated, without the domains that are set aside."""

    simulated: bool
    slots: int  # trials that can run at once
    devices: Mapping[str, str]  # those whose data can be used, and their domains
    unlabelled: Mapping[str, str]  # likewise, those with too few labels: they train only where a method needs none
    left_out: Mapping[str, str]  # the others, and why
    context: bytes  # changes when the devices or their data do

    def trainers(self, job: Job) -> Mapping[str, str]:
        """The devices that would train, and their domains."""

    def check(self, trials: Sequence[Trial]) -> None:
        """Compile them, and raise a `FedgeError` if any could not even start."""

    def start(self, trial: Trial) -> Future[Result]: ...

    def require_same_data(self) -> None:
        """Raise a `FedgeError` if the data is known to have changed since `context` was made."""


def prepared(folder: Path, job: Job) -> tuple[RunState, dict[str, bytes]]:
    """What a trial's run starts with. `folder` has the compiled graphs, and any run that the job starts from."""
    from fedge_coordinator.programs.preparation import prepare  # loads torch

    job = replace(job, export=Export(calibrate=False))
    return prepare(job, earlier_run(folder, job), folder / "graphs")


def result_of(store: Store, number: int, job: Job, wall_seconds: float, expected: Collection[str]) -> Result:
    """`expected` are the devices without whose scores the trial is not done."""
    state, history = store.run(number).state, store.history(number)
    scores = [entry for entry in history if entry.kind == "score"]
    final = scores[-1] if scores and scores[-1].round == state.job.training.rounds else None
    holdout = final.holdout if final else None
    missing = [name for name in (holdout.missing if holdout else ()) if name in expected]
    reason = state.detail or (f"no score came from {listed(missing)}" if missing else "")
    problems = (f"{name} was left out: {member.problem}" for name, member in state.members.items() if member.problem)
    return Result(
        state="diverged" if "diverged" in reason else "failed" if reason else "done",
        reason=reason,
        trained=bool(final),
        validation=final.validation.metrics if final and final.validation else {},
        holdout=holdout.metrics if holdout else {},
        domains=_by_domain(scores[0].holdout if scores else None) | _by_domain(holdout),
        parameters=state.parameters,
        bytes_up=state.bytes_up,
        bytes_down=state.bytes_down,
        seconds=round(state.seconds, 3),
        wall_seconds=round(wall_seconds, 3),
        model_sha256=state.model.hex(),
        notes=(*state.notes, *problems),
        imports=imported(store, number, job),
    )


def _by_domain(score: Score | None) -> dict[str, Scored]:
    if not score:
        return {}
    return {
        domain: Scored(metrics, score.sizes[domain], score.confusions[domain])
        for domain, metrics in score.domains.items()
        if metrics
    }
