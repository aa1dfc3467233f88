"""The owner's demands for privacy, outside of tasks, which are `warden.py`'s.

No accident lifts a demand or refunds its budget, and no other message says what a task may not.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from fedge_agent import discretion
from fedge_agent.lifetime import Lifetime
from fedge_agent.settings import FILE, Settings, changed, remember, remembered
from fedge_agent.state import IDENTITY, StateFolder
from fedge_agent.updater import Examine, Step
from fedge_core.errors import FedgeError
from fedge_core.messages import Condition, Request
from fedge_core.requests import CountNew, Describe, Finding


def chosen(folder: Path, options: Mapping[str, Any]) -> Settings:
    if Lifetime(folder).path.exists() and not (folder / FILE).exists() and options.get("epsilon") is None:
        raise FedgeError(
            f"{folder / FILE} is missing, and this board has had a privacy budget; "
            "give the agent its settings again, with --epsilon or --epsilon off"
        )
    if (folder / IDENTITY).exists() and not (folder / FILE).exists() and set(options.values()) <= {None}:
        raise FedgeError(
            f"{folder / FILE} is missing, and with it this board's limits and demands for privacy; "
            "give the agent all its options again, or --threads 1 if it had none"
        )
    return changed(remembered(folder), options)


def adopt(state: StateFolder, settings: Settings) -> None:
    """A new demand also covers an answer that was saved before it, which could be asked for again."""
    before = remembered(state.path)
    if settings.discreet and _demanded(settings) != _demanded(before):
        state.forget_answer()
    if settings.epsilon and not before.epsilon:
        Lifetime(state.path).begin()
    remember(state.path, settings)


def screened(condition: Condition, settings: Settings) -> Condition:
    """A forged release could fail on some inputs, and a forged graph could work harder on some data."""
    if settings.epsilon:
        return replace(condition, temperature=None, battery=None, counts={}, serving=None)
    return discretion.condition(condition) if settings.discreet else condition


def objection(request: Request, settings: Settings) -> Finding | None:
    if settings.discreet and isinstance(request.asks, Describe):
        return Finding("its owner lets no description of its data leave it; run `fedge init` on the board")
    if settings.discreet and isinstance(request.asks, CountNew):
        return Finding("its owner lets no count of its samples leave it")
    if settings.epsilon and request.asks:
        return Finding("its owner's --epsilon keeps secret when it has recorded; use `fedge record` on the board")
    return None


def unscored(step: Step, settings: Settings) -> Step:
    """A release is still checked, but not on the board's data: even which one it then serves would tell of that.

    Nor is it fitted before it has been reported on, since the time that this takes would tell too.
    """
    if settings.discreet and isinstance(step, Examine):
        return replace(step, aim=replace(step.aim, bounds=None), excuse="" if step.again else "it has yet to fit it")
    return step


def _demanded(settings: Settings) -> tuple[bool, bool]:
    return settings.require_secure_aggregation, settings.epsilon is not None
