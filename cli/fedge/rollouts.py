"""Deploys and rolls back, waits for what comes of it, and puts that into words."""

from collections.abc import Callable, Iterator, Sequence
from math import inf, isfinite
from pathlib import Path
from time import monotonic
from typing import Literal

from fedge.waiting import looks
from fedge_coordinator.releases.rollout import RolloutState
from fedge_coordinator.releases.rollout_status import RolloutStatus, rollout_status
from fedge_coordinator.store import Store
from fedge_core.errors import FedgeError, listed
from fedge_core.release import Bounds

HEARING = 5.0  # seconds for boards to be heard, if the coordinator has only just started

Follower = Callable[[RolloutStatus], None]


def bounds_of(tolerance: float, disagreement: float, slowdown: float, timeout: float) -> Bounds:
    """The first two are in percent."""
    ranges = {
        "tolerance": (tolerance, 0),
        "disagreement": (disagreement, 0),
        "slowdown": (slowdown, 1),
        "timeout": (timeout, 1),
    }
    for name, (value, least) in ranges.items():
        if not (isfinite(value) and least <= value <= 1e7):
            raise FedgeError(f"--{name} must be a number from {least} to 10,000,000")
    return Bounds(tolerance / 100, disagreement / 100, float(slowdown), float(timeout))


def deploy(
    folder: Path,
    run: int | None,
    precision: Literal["float32", "int8"],
    canaries: Sequence[str],
    bounds: Bounds,
    wait: bool,
    follower: Follower | None,
) -> RolloutStatus:
    from fedge_coordinator.releases import deploying

    with Store(folder) as store:
        deploying.require_ready(store, detached=not wait)
        deploying.require_free(store, canaries)
        return _followed(store, deploying.deploy_run(store, run, precision, bounds, canaries), wait, follower)


def rollback(folder: Path, to: int | None, wait: bool, follower: Follower | None) -> RolloutStatus:
    from fedge_coordinator.releases import deploying

    with Store(folder) as store:
        deploying.require_ready(store, detached=not wait)
        return _followed(store, deploying.roll_back(store, to), wait, follower)


def _followed(store: Store, ours: RolloutState, wait: bool, follower: Follower | None) -> RolloutStatus:
    start, absent, found = monotonic(), -inf, None
    for news, attended in looks(store, "the rollout"):
        now = monotonic()
        absent = absent if attended else now
        if news or not found:
            found = _status(store, ours, attended=wait or attended)
            if follower:
                follower(found)
        since = absent if found.switched or found.refused else max(start, absent)
        if not wait or (found.over and not (found.state == "done" and found.away and now < since + HEARING)):
            break
    assert found
    return found


def _status(store: Store, ours: RolloutState, *, attended: bool) -> RolloutStatus:
    with store.transaction(writes=False):
        state, found = store.rollout(), rollout_status(store, store.roll(attended), store.standings())
    assert state and found
    # The canaries' verdict takes the next serial, and `fedge rollback` may end their trial with any.
    if state.serial > ours.serial + 1 and (state.stage, state.number) != ("stopped", ours.number):
        raise FedgeError("another `fedge deploy` or `fedge rollback` has taken over; see `fedge status`")
    return found


def headline(found: RolloutStatus) -> str:
    if found.state == "canary":
        names = [canary.name for canary in found.canaries]
        return (
            f"release {found.release} is with the canaries {listed(names)}"
            if names
            else f"release {found.release} waits for its canaries to be chosen"
        )
    if found.state == "stopped":
        kept = f"boards keep release {found.serving}" if found.serving else "no board has switched to it"
        return f"release {found.release} was stopped, and {kept}: {found.detail}"
    counts = {"switching": found.pending, "offline or resting, to catch up": found.away, "refused": found.refused}
    others = "".join(f"; {count:,} {what}" for what, count in counts.items() if count)
    some = f"{found.switched:,} of {found.switched + sum(counts.values()):,} boards"
    what = f"release {found.serving} is on {some}" if found.serving else f"{some} serve nothing"
    return f"{'rolled back: ' * found.rollback}{what}{others}"


def verdicts(found: RolloutStatus) -> Iterator[str]:
    for canary in found.canaries:
        if canary.verdict != "pending" or canary.detail:
            yield f"canary {canary.name}: {canary.verdict}{canary.detail and f'; {canary.detail}'}"
