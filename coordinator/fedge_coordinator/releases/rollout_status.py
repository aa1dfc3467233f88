"""How a rollout stands, read from the store whether or not a coordinator is up."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct

from fedge_coordinator.releases.rollout import RolloutState, is_ahead, served_by, tried_by
from fedge_coordinator.store import Store
from fedge_core import verdict
from fedge_core.errors import printable
from fedge_core.messages import Standing
from fedge_core.release import Report, identity, manifest_of

AHEAD = "it has had later orders than this folder knows of, and keeps its release until the next deploy or rollback"

Place = Literal["switched", "pending", "away", "refused"]


class Canary(Struct, frozen=True):
    name: str
    verdict: Literal["pending", "sound", "no evidence", "worse", "failed"]
    detail: str


class ReleasedModel(Struct, frozen=True):
    name: str
    size: int
    sha256: str
    boards: int  # that serve it


class RolloutStatus(Struct, frozen=True, kw_only=True):
    state: Literal["canary", "rolling", "done", "stopped"]
    rollback: bool
    release: int  # that was last deployed, or rolled back to; 0 for none
    run: int | None
    precision: str | None
    size: int | None
    sha256: str | None  # of its file
    detail: str  # why it passed or stopped
    canaries: list[Canary]
    serving: int  # the release that boards are told to serve; the next four count boards, as to that one
    switched: int
    pending: int  # online, and at it
    away: int  # offline or resting: they catch up by themselves
    refused: int
    reasons: dict[str, str]  # of those that refused
    boards: dict[int, int]  # how many serve each release, those behind gateways too
    models: list[ReleasedModel]  # if the release has several; `size` is then their sum, and it has no `sha256`

    @property
    def over(self) -> bool:
        return self.state in ("done", "stopped")


def rollout_status(
    store: Store, roll: Sequence[tuple[str, str, str]], standings: Mapping[str, Standing]
) -> RolloutStatus | None:
    if not (state := store.rollout()):
        return None
    places, boards, reasons = Counter[Place](), Counter[int](), dict[str, str]()
    for name, _, presence in roll:
        if presence in ("revoked", "enrolled"):
            continue
        standing = standings.get(name)
        place, site = _place(standing, state, presence == "online"), standing and standing.site
        count = sum(site.serving.values()) if site else 1
        boards.update(site.serving if site else {standing.number if standing else 0: 1})
        if site and state.serve and place == "switched" and site.serial != state.serve.serial:
            places["pending" if presence == "online" else "away"] += count  # its boards are yet to be told
        elif site and state.serve and place == "switched":
            switched, pending = site.serving.get(state.serve.number, 0), site.pending * (presence == "online")
            places.update(switched=switched, pending=pending, refused=site.refused)
            places["away"] += max(0, count - switched - pending - site.refused)
        elif state.serve:
            places[place] += max(count, 1)
        if standing and (place == "refused" or (place == "switched" and site and site.refused)):
            reasons[name] = remark(standing, state)
    manifest = manifest_of(signed) if (signed := store.releases().get(state.number)) else None
    models = _models(store, state.number, standings)
    online = {name for name, _, presence in roll if presence == "online"} if state.trial else set()
    moving: Literal["rolling", "done"] = "rolling" if places["pending"] else "done"
    return RolloutStatus(
        state=state.stage if state.stage == "canary" or state.stage == "stopped" else moving,
        rollback=state.stage == "rollback",
        release=state.number,
        run=manifest.run if manifest else None,
        precision=manifest.precision if manifest else None,
        size=sum(model.size for model in models) or (manifest.size if manifest else None),
        sha256=manifest.model.hex() if manifest and not models else None,
        detail=state.detail,
        canaries=[_canary(name, standings.get(name), state, name in online) for name in state.canaries],
        serving=state.serve.number if state.serve else 0,
        switched=places["switched"],
        pending=places["pending"],
        away=places["away"],
        refused=places["refused"],
        reasons=reasons,
        boards=dict(sorted((+boards).items())),
        models=models,
    )


def _models(store: Store, number: int, standings: Mapping[str, Standing]) -> list[ReleasedModel]:
    if not (audience := store.audience(number)):
        return []
    manifests = {identity(signed): manifest_of(signed) for signed in store.manifests(number)}
    boards = Counter[bytes | None]()
    for standing in standings.values():
        boards[standing.serving] += standing.site.serving.get(number, 0) if standing.site else 1
    return [
        ReleasedModel(name, manifests[digest].size, manifests[digest].model.hex(), boards[digest])
        for name, digest in audience.releases.items()
    ]


def remark(standing: Standing | None, state: RolloutState | None) -> str:
    """Why a board is not on the release that it should be."""
    if not standing or not state:
        return ""
    if is_ahead(standing, state):
        return AHEAD
    report, number = served_by(standing, state), state.serve.number if state.serve else 0
    if report and report.verdict != "sound":
        return f"refused release {number}: {printable(report.reason)}"
    if standing.site and standing.site.refused:
        return f"{standing.site.refused:,} of its boards did not switch; {printable(standing.site.reason)}"
    return (
        f"waits with release {number}, as {printable(standing.waits)}"
        if standing.waits and number and not report
        else ""
    )


def _place(standing: Standing | None, state: RolloutState, online: bool) -> Place:
    if report := served_by(standing, state):
        return "switched" if report.verdict == "sound" else "refused"
    if standing and is_ahead(standing, state):
        return "refused"
    waits = standing and standing.waits and state.serve and standing.serial >= state.serve.serial
    return "pending" if online and not waits else "away"


def _canary(name: str, standing: Standing | None, state: RolloutState, online: bool) -> Canary:
    report: Report | None = state.reports.get(name) or tried_by(standing, state)
    if not report:
        if not state.trial:
            return Canary(name, "no evidence", "it had not reported")
        return Canary(
            name, "pending", (printable(standing.waits) if standing else "") if online else "it is not online"
        )
    if report.verdict != "sound" or not report.evidence:
        return Canary(name, "no evidence" if report.verdict == "sound" else report.verdict, printable(report.reason))
    slowest = max(report.evidence, key=lambda each: each.milliseconds)
    before = f" against {slowest.milliseconds_before:,.2f}" if slowest.milliseconds_before else ""
    return Canary(name, "sound", f"{verdict.summary(report.evidence)}; {slowest.milliseconds:,.2f} ms{before}")
