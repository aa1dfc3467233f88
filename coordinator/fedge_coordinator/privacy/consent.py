"""What the operator is told when a method needs data of single samples, which only a board's owner can allow."""

import logging

from fedge_coordinator.records import Member, RunState
from fedge_core.errors import FedgeError, printable
from fedge_core.messages import Result
from fedge_core.plan import Program

log = logging.getLogger(__name__)

HOW = "a board's owner allows it with `fedge agent --share-samples on`"
NOBODY = f"the method needs data of single samples, and no device shares any; unless one does, the run will fail; {HOW}"


def heard(state: RunState, name: str, result: Result) -> None:
    member, withheld = state.members[name], printable(result.withheld)
    state.samples_shared |= result.shares_samples
    if member.withheld != withheld:
        member.withheld = withheld
        for remark in remarks(name, member):
            log.warning("%s: %s", name, remark)


def remarks(name: str, member: Member) -> tuple[str, ...]:
    if not member.withheld:
        return ()
    if member.withheld == name:
        return (f"it trains, but withholds the data of single samples that the method asks for; {HOW}",)
    return (f"behind it, the data of single samples that the method asks for is withheld by {member.withheld}; {HOW}",)


def review(state: RunState, program: Program) -> None:
    """After a phase, says whether the method has had nothing to work with."""
    members = state.members.items()
    # A gateway may have others that consent, which the first round will show.
    willing = any(member.samples and member.withheld != name for name, member in members) and not state.round
    starved = program.plans["train"].needs_consent and not (state.samples_shared or willing)
    if starved and NOBODY not in state.notes:
        log.warning(NOBODY)
    state.notes = tuple(note for note in state.notes if note != NOBODY) + (NOBODY,) * starved


def require_some(state: RunState) -> None:
    """A finished run must not pass for a method that it never applied."""
    if NOBODY in state.notes and state.round:
        state.notes = tuple(note for note in state.notes if note != NOBODY)
        raise FedgeError(
            f'the model is trained, but not as training.method "{state.job.training.method}" says: '
            f"that needs data of single samples, and no device shared any; {HOW}"
        )
