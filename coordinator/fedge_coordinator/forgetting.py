"""Keeps a method's state on the devices in step with its state on the coordinator.

SCAFFOLD's and FedDyn's coordinators hold a sum over what the devices keep. When a board is replaced, or the coordinator
goes back to a backup, the two no longer agree, and every later round would be biased by the gap. No device's share of
the sum is known here, so the remedy is for both sides to start from zero.
"""

import logging

from fedge_coordinator.records import Device, Member, RunState
from fedge_coordinator.scheduling.assignments import Assignments

log = logging.getLogger(__name__)


def note_board(state: RunState, member: Member, device: Device) -> None:
    """A board keeps its key when it takes a new token."""
    if (board := (device.key or b"")[:8]) != member.board:
        state.upset |= bool(member.updates)
        member.board, member.link, member.speed = board, None, None


def settle(state: RunState, forget: bool, assignments: Assignments) -> set[str]:
    """At the end of a round of training. Returns the members that have changed."""
    state.upset = False
    if not forget:
        return set()
    log.info("the method's state starts afresh after round %d, as a device's was lost or out of step", state.round)
    for name in list(assignments.held):  # their updates would come from the old state
        assignments.end(name)
    for member in state.members.values():
        member.counted = 0
    return set(state.members)
