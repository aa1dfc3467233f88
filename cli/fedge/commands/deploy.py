"""The commands that put a model on the boards, and take it back."""

import logging
import sys
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic
from typing import Any

from click import IntRange, option
from msgspec import json

from fedge import rollouts
from fedge.api import Fleet
from fedge.commands import FLEET, JSON, RUN, app, print_lines
from fedge_coordinator.releases.rollout_status import RolloutStatus
from fedge_core.errors import FedgeError
from fedge_core.release import Bounds

log = logging.getLogger(__name__)

REFUSED = 3  # the exit status when a release has passed, and some boards will not have it
PAUSE = 2.0  # seconds between lines that only count boards
MOST_REASONS = 10

DETACH = option(
    "--detach", is_flag=True, help="Leave it to the coordinator, now or when it next runs, and do not wait."
)
USUAL = Bounds()
bound = partial(option, type=float, show_default=True)


@app.command()
@FLEET
@RUN
@option("--int8", is_flag=True, help="Send the int8 export.")
@option(
    "--canary",
    "canaries",
    multiple=True,
    metavar="NAME",
    help="A canary; repeat it for more [default: chosen for you].",
)
@bound("--tolerance", default=100 * USUAL.tolerance, metavar="POINTS", help="Of accuracy, that a release may lose.")
@bound(
    "--disagreement", default=100 * USUAL.disagreement, metavar="PERCENT", help="Of answers in shadow, that may differ."
)
@bound(
    "--slowdown", default=USUAL.slowdown, metavar="TIMES", help="The latency in shadow, against the served release's."
)
@bound("--timeout", default=USUAL.timeout, metavar="SECONDS", help="For a canary to report in.")
@DETACH
@JSON
def deploy(fleet: Fleet, run: int | None, canaries: Sequence[str], detach: bool, as_json: bool, **options: Any) -> None:
    """Send a run's model to a few canaries and, if it passes there, to every board.

    The exit status is 1 if the rollout stopped, and 3 if it passed but some boards refused the release.
    """
    _watch(partial(fleet.deploy, run, canaries=canaries, **options), detach, as_json)


@app.command()
@FLEET
@option("--to", type=IntRange(0, 10**9), metavar="N", help="An earlier release's number, or 0 to serve none.")
@DETACH
@JSON
def rollback(fleet: Fleet, to: int | None, detach: bool, as_json: bool) -> None:
    """Have the boards serve the release before.

    While a release is with its canaries, this ends that, and nothing else.
    """
    _watch(partial(fleet.rollback, to), detach, as_json, stop_is_wanted=True)


def _watch(call: Callable[..., RolloutStatus], detach: bool, as_json: bool, *, stop_is_wanted: bool = False) -> None:
    said, last = set[str](), 0.0

    def follow(found: RolloutStatus) -> None:
        nonlocal last
        lines = [*rollouts.verdicts(found)]
        if found.state in ("rolling", "done") and found.detail:
            lines.append(f"release {found.release} has passed: {found.detail}")
        if (found.state == "canary" and found.canaries) or (found.state == "rolling" and monotonic() > last + PAUSE):
            lines, last = [*lines, rollouts.headline(found)], monotonic() * (found.state == "rolling")
        for line in lines:
            if line not in said:
                said.add(line)
                log.info(line)

    try:
        found = call(wait=not detach, follower=None if detach else follow)
    except KeyboardInterrupt:
        sys.exit("interrupted; a rollout that has begun goes on, which `fedge status` shows and `fedge rollback` ends")
    stopped = found.state == "stopped" and not stop_is_wanted
    if as_json or not stopped:
        print_lines([json.encode(found).decode() if as_json else rollouts.headline(found)])
    if stopped:
        raise FedgeError(rollouts.headline(found))
    if found.state != "stopped" and found.refused and not detach:
        for name, reason in list(found.reasons.items())[:MOST_REASONS]:
            log.warning("%s: %s", name, reason)
        sys.exit(REFUSED)
