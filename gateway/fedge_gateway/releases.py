"""A gateway's part in a rollout. It fetches a release once, signs it for its own boards, and has them do the rest.

Upstream it is a board whose examination, as a canary, is a rollout that ends with the site's own canaries.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from fedge_agent.releases import Holdings, Releases, assemble
from fedge_agent.shelf import shelved
from fedge_agent.updater import Examine, Examined
from fedge_coordinator.releases.deploying import next_serial
from fedge_coordinator.releases.rollout import RolloutState
from fedge_coordinator.releases.rollout_status import rollout_status
from fedge_coordinator.store import Store
from fedge_core import release
from fedge_core.errors import FedgeError
from fedge_core.messages import MAX_TEXT, Standing
from fedge_core.release import MOST_CANARIES, Report, Site
from fedge_gateway.allowance import SHARE


def begin(exam: Examine, store: Store, releases: Releases) -> Examined | None:
    """None while the site's canaries are at work."""
    try:
        if not (held := exam.held).whole:
            assemble(releases.shelf, held.manifest)
            signed = release.signed(held.release[release.SIGNATURE :], store.get("key"))
            parts = [shelved(releases.shelf, part) for part in held.manifest.parts]
            store.add_release(exam.aim.number, [signed, *parts], () if held.unseen else None)
    except FedgeError as error:
        return Examined(Report(exam.aim.serial, "failed", str(error)), False)
    if not exam.canary:  # each board checks it for itself
        return Examined(Report(exam.aim.serial, "sound"), True)
    with store.transaction():
        before = _state(store)
        if (serials := (_relayed(before)[0], exam.aim.serial)) != before.relayed:
            trial = replace(exam.aim, serial=next_serial(store))
            bounds = trial.bounds and replace(trial.bounds, timeout=SHARE * trial.bounds.timeout)
            store.set_rollout(
                RolloutState(
                    serial=trial.serial,
                    stage="canary",
                    number=trial.number,
                    serve=before.serve,
                    earlier=before.earlier,
                    trial=replace(trial, bounds=bounds),
                    relayed=serials,
                )
            )
    return None


def outcome(exam: Examine, state: RolloutState | None) -> Examined | None:
    if not state or state.trial or _relayed(state)[1] != exam.aim.serial:
        return None
    verdicts = {report.verdict for report in state.reports.values()}
    evidence = tuple(each for report in state.reports.values() for each in report.evidence)[:MOST_CANARIES]
    if state.stage == "passed" or (verdicts == {"sound"} and len(state.reports) == len(state.canaries)):
        return Examined(Report(exam.aim.serial, "sound", state.detail[:MAX_TEXT], evidence), True)
    return Examined(
        Report(exam.aim.serial, "worse" if "worse" in verdicts else "failed", state.detail[:MAX_TEXT]), True
    )


def dismiss(store: Store) -> None:
    with store.transaction():
        if (state := _state(store)).trial:
            detail, relayed = "the coordinator ended it", (_relayed(state)[0], 0)
            store.set_rollout(
                replace(state, serial=state.serial + 1, stage="stopped", trial=None, detail=detail, relayed=relayed)
            )


def follow(holdings: Holdings, store: Store) -> None:
    """Has the site serve what the gateway was told to, once the gateway holds it."""
    aim, held = holdings.aim, holdings.serving
    with store.transaction():
        before = _state(store)
        if not aim or aim.release != (held and held.digest) or aim.serial == _relayed(before)[0]:
            return
        serve = replace(aim, serial=next_serial(store))
        store.set_rollout(
            RolloutState(
                serial=serve.serial,
                stage="passed" if serve.bounds else "rollback",
                number=serve.number,
                serve=serve,
                earlier=(holdings.previous.manifest.number,) if holdings.previous else (),
                relayed=(aim.serial, 0),
            )
        )


def site_of(store: Store, online: Mapping[str, object], standings: Mapping[str, Standing]) -> Site:
    """`online` and `standings` are fresher than the store's."""
    roll = [(name, domain, "online" if name in online else state) for name, domain, state in store.roll(False)]
    if not (found := rollout_status(store, roll, store.standings() | dict(standings))):
        return Site(0, {0: sum(state != "revoked" and state != "enrolled" for *_, state in roll)})
    reason = next((f"{name}: {reason}" for name, reason in found.reasons.items()), "")
    return Site(
        _relayed(_state(store))[0],
        dict(list(found.boards.items())[-64:]),
        found.pending,
        found.refused,
        reason[:MAX_TEXT],
    )


def _state(store: Store) -> RolloutState:
    return store.rollout() or RolloutState()


def _relayed(state: RolloutState) -> tuple[int, int]:
    return state.relayed or (0, 0)
