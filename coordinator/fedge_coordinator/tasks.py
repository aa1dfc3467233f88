"""The message that tells a device of its assignment."""

from msgspec.structs import replace

from fedge_coordinator.privacy import accounts, bounds, budget
from fedge_coordinator.records import RunState
from fedge_coordinator.scheduling.assignments import Assignment
from fedge_core.learner import Learner
from fedge_core.messages import Hello, Task


def bare(state: RunState, name: str, assignment: Assignment, hello: Hello, program: bytes) -> Task:
    """For a device that has the model, and no plan to run, as in the later steps of a masked sum."""
    return Task(
        serial=assignment.serial,
        instead_of=hello.serial if hello.serial > assignment.serial else None,
        run=state.number,
        series=state.series,
        round=assignment.round,
        plan=assignment.plan,
        seed=0,
        hyper={},
        counted=state.members[name].counted,
        program=program,
        base=state.model,
        model=state.model,
        charge=budget.of_task(state, name),
    )


def full(state: RunState, name: str, assignment: Assignment, hello: Hello, program: bytes, learner: Learner) -> Task:
    """With what it takes to run the plan."""
    trains = assignment.plan == "train"
    return replace(
        bare(state, name, assignment, hello, program),
        seed=state.job.seed,
        hyper=learner.hyper(assignment.round) if trains else {},
        allowance=assignment.slot.allowance,
        bound=bounds.of_round(state, learner, assignment.round) if trains else None,
        budget=accounts.budget_for(state, name, assignment.plan),
    )
