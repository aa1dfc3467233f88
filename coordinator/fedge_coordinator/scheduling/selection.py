"""Which of the free devices train in a round.

turns      at random, but each once before any is asked again
uniform    at random, afresh in each round
resources  the quickest of a random draw (FedCS: Nishio and Yonetani, 2019)
utility    by how much each has to teach, and how soon (Oort: Lai et al., 2021)

Whichever it is, a domain that has waited too long goes first.
"""

import secrets
from collections.abc import Callable, Sequence
from hashlib import sha256
from heapq import nsmallest
from math import log, sqrt
from statistics import median

from msgspec.structs import replace

from fedge_coordinator.records import Member, Phase, RunState

Forecast = Callable[[str], float | None]  # the seconds that a device would take over a full task, if that is known

STARVED = 4  # times the rounds in which every domain could have had a turn
CANDIDATES = 3  # times the cohort, in FedCS's resource request
PENALTY, CUTOFF = 2, 0.95  # Oort's alpha and c


def select(state: RunState, free: Sequence[str], size: int, forecast: Forecast, ahead: int = 0) -> list[str]:
    """The most wanted first, for the open round or one so many ahead."""
    state = replace(state, phase=Phase("train", state.phase.round + ahead))
    first = _starved(state, free, size)
    taken = set(first)
    rest, size = [name for name in free if name not in taken], size - len(first)
    match state.job.training.selection:
        case "turns":
            return first + nsmallest(size, rest, key=lambda name: _place(state, name))
        case "uniform":
            return first + drawn(state, rest, size)
        case "resources":
            return first + sorted(drawn(state, rest, CANDIDATES * size), key=lambda name: forecast(name) or 0)[:size]
        case "utility":
            return first + _by_utility(state, rest, size, forecast)


def drawn(state: RunState, names: Sequence[str], size: int) -> list[str]:
    return nsmallest(size, names, key=lambda name: _lot(state, name))


def take_turns(state: RunState, names: Sequence[str]) -> None:
    """Note that these devices were chosen for the current round."""
    turns = [_turn(state, state.members[name]) for name in names]
    for name, turn in zip(names, turns, strict=True):
        state.members[name].turn, state.members[name].asked = turn + 1, state.phase.round
    state.turn = max(state.turn, min(turns, default=0))


def _lot(state: RunState, name: str) -> bytes:
    if state.job.privacy.per_device:
        return secrets.token_bytes(32)
    return sha256(f"{state.job.seed + state.cycle}/{state.phase.round}/{name}".encode()).digest()


def _turn(state: RunState, member: Member) -> int:
    """A device that was away makes up one turn, and no more."""
    return max(member.turn, state.turn - 1)


def _place(state: RunState, name: str) -> tuple[int, bytes]:
    return _turn(state, state.members[name]), _lot(state, name)


def _starved(state: RunState, free: Sequence[str], size: int) -> list[str]:
    """A device from each domain that has gone too long without a turn, for up to half the cohort."""
    asked = dict.fromkeys((state.members[name].domain for name in free), 0)
    long_ago = state.phase.round - STARVED * max(1, len(asked) / size)
    if long_ago <= 0:
        return []
    for member in state.members.values():
        if member.asked > asked.get(member.domain, member.asked):
            asked[member.domain] = member.asked
    waiting = [name for name in free if asked[state.members[name].domain] < long_ago]
    chosen: dict[str, str] = {}
    for name in sorted(waiting, key=lambda name: (asked[state.members[name].domain], _place(state, name))):
        chosen.setdefault(state.members[name].domain, name)
    return list(chosen.values())[: (size + 1) // 2]


def _by_utility(state: RunState, names: Sequence[str], size: int, forecast: Forecast) -> list[str]:
    """Oort's algorithm 1. The loss is the mean on a device's validation data, which it sends in any case."""
    members = state.members
    times = {name: seconds for name in names if (seconds := forecast(name))}
    explored = drawn(state, [name for name in names if name not in times], max((size + 1) // 2, size - len(times)))
    if (size := size - len(explored)) <= 0 or not times:
        return explored
    worst, preferred = max(members[name].loss or 0 for name in times) or 1, median(times.values())
    worth = {name: members[name].samples * (members[name].loss or worst) for name in times}
    most, age = max(worth.values()) or 1, 0.1 * log(state.phase.round)
    utility = {
        name: (worth[name] / most + sqrt(age / max(members[name].asked, 1))) * min(1, preferred / seconds) ** PENALTY
        for name, seconds in times.items()
    }
    cutoff = CUTOFF * sorted(utility.values(), reverse=True)[:size][-1]

    def wait(name: str) -> float:
        """The shortest of exponential waits are a draw in proportion to their rates."""
        return -log((int.from_bytes(_lot(state, name), "big") + 1) / 2**256) / max(utility[name], 1e-300)

    return explored + nsmallest(size, [name for name in utility if utility[name] >= cutoff], key=wait)
