"""The coordinator's side of a rollout, with no I/O.

    canary    the canaries try the release, and nobody switches. One that fails, gets worse or stays silent stops it
    passed    every board is told to serve it, now or whenever it is next heard
    stopped   every board goes on with the release before

Commands and this machine both change the record only in the store, and this machine acts only on what it has read
back from there. So a restart loses nothing but the boards' standings, which it asks for again.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from heapq import heappop, heappush
from math import inf
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from fedge_coordinator.records import Device
from fedge_coordinator.releases import canaries
from fedge_coordinator.several.audience import Audience, Tasting
from fedge_core import verdict
from fedge_core.errors import printable
from fedge_core.messages import Hello, Order, Parcel, Standing
from fedge_core.release import Aim, Bounds, Report

# Seconds.
FIRST_WAIT, LONGEST_WAIT = 3.0, 60.0  # between orders to a board that is not done
RESTING = 900.0  # the same, for one that cannot go on: it speaks when it can, and its bytes may be few
GATHERING = 5.0  # after a start, for boards to be heard before canaries are chosen
LOOK = 1.0  # between looks at the canaries, unless one has spoken

KEPT = 10  # releases that a fleet can roll back to
UNSCORED = "its canaries can run it; to keep to its run's privacy, they did not score it"


class RolloutState(Struct, frozen=True, kw_only=True):
    serial: int = 0  # of the latest decision
    stage: Literal["canary", "passed", "stopped", "rollback"] = "stopped"
    number: int = 0  # of the release that the stage is about
    detail: str = ""
    serve: Aim | None = None
    trial: Aim | None = None
    earlier: tuple[int, ...] = ()  # the releases that were served before, oldest first
    canaries: tuple[str, ...] = ()
    named: bool = False  # the operator chose them
    holdout: tuple[str, ...] = ()  # domains, which are not to influence a choice
    reports: dict[str, Report] = field(default_factory=dict)  # the canaries', once they have decided
    relayed: tuple[int, int] | None = None  # on a gateway: the coordinator's serials for `serve` and `trial`

    def serving(self, aim: Aim) -> "RolloutState":
        before = [self.serve.number] if self.serve and self.serve.number not in (0, aim.number) else []
        earlier = [number for number in (*self.earlier, *before) if number != aim.number]
        return replace(self, serve=aim, earlier=tuple(earlier[-KEPT:]))


@dataclass(frozen=True)
class Release:
    """One that is on its way out."""

    parcels: list[bytes]  # its signed manifest, then its parts
    taught: frozenset[str] | None  # the devices and domains whose data went into it; None for all
    audience: Audience | None = None  # if it stands for several models


@dataclass(frozen=True)
class Decided:
    """To be stored, unless a command has changed the record meanwhile."""

    before: RolloutState
    after: RolloutState


def is_ahead(standing: Standing, state: RolloutState) -> bool:
    """It has had orders that this folder knows nothing of, as after a restored backup. It is left as it is."""
    served = standing.served.serial if standing.served else 0
    return standing.serial > state.serial or served > (state.serve.serial if state.serve else 0)


def served_by(standing: Standing | None, state: RolloutState) -> Report | None:
    report = standing and standing.served
    return report if report and state.serve and report.serial == state.serve.serial else None


def tried_by(standing: Standing | None, state: RolloutState) -> Report | None:
    report = standing and standing.tried
    return report if report and state.trial and report.serial == state.trial.serial else None


class Rollout:
    def __init__(self, devices: Mapping[str, Device], online: Mapping[str, Hello]) -> None:
        self.state: RolloutState | None = None
        self.standings: dict[str, Standing] = {}
        self._devices, self._online = devices, online
        self._releases: Mapping[bytes, Release] = {}
        self._due: dict[str, tuple[float, float]] = {}  # of each board's next order: when, and the wait after that
        self._queue: list[tuple[float, str]] = []
        self._trying: set[str] = set()  # boards that may be at work on a trial
        self._progress: dict[str, float] = {}  # when each canary last got further
        self._tastings: dict[str, Tasting] = {}  # of boards that choose among the models to serve
        self._started, self._began, self.next_look = inf, 0.0, inf

    @property
    def next_order(self) -> float:
        return self._queue[0][0] if self._queue else inf

    def take_up(self, state: RolloutState | None, releases: Mapping[bytes, Release], now: float) -> None:
        before, self.state, self._releases = self.state, state, releases
        self._started = min(self._started, now)
        if not state or state == before:
            return
        if not before or before.trial != state.trial:
            self._progress, self._began = {}, now
        if not before or before.serve != state.serve:
            self._tastings = {}
        self._progress = {name: self._progress.get(name, now) for name in state.canaries if state.trial}
        self.next_look = now if state.trial else inf
        for name in self._online:
            if not self._is_done(name):
                self._order(name, now, FIRST_WAIT)

    def heard(self, name: str, now: float, *, hello: bool = False) -> None:
        """From a board that is online. A Hello may follow a reconnection, in which an order or a parcel was lost."""
        if not self.state:
            return
        if (standing := self.standings.get(name)) and standing.boot != self._online[name].boot:
            self.forget(name)
        if (name not in self._due or (hello and not (standing and standing.waits))) and not self._is_done(name):
            self._order(name, now, FIRST_WAIT)

    def forget(self, name: str) -> None:
        self.standings.pop(name, None)
        self._due.pop(name, None)

    def is_news(self, name: str, standing: Standing) -> bool:
        """Or else it is late, or replayed."""
        known = self.standings.get(name)
        return standing.boot == self._online[name].boot and not (known and standing.count <= known.count)

    def told(self, name: str, standing: Standing, now: float) -> tuple[Parcel, list[bytes]] | None:
        """What to send it."""
        before, self.standings[name] = self.standings.get(name), standing
        if not (state := self.state):
            return None
        moved = not before or (before.wants, before.waits) != (standing.wants, standing.waits)
        if name in self._progress:
            self.next_look = now
            if before and before.wants and (standing.wants or (b"", inf))[1] > before.wants[1]:
                self._progress[name] = now
        if standing.serial >= state.serial and name not in self._progress:
            self._trying.discard(name)
        if self._is_done(name):
            self._due.pop(name, None)
        elif self._tastes_on(name, standing, first=not before):
            self._order(name, now, FIRST_WAIT)
        elif standing.waits and standing.serial >= state.serial:
            self._order(name, now + RESTING, RESTING)
        elif moved or name not in self._due:
            self._order(name, now + FIRST_WAIT, FIRST_WAIT)

        digest, number = standing.wants or (b"", 0)
        release = self._releases.get(digest)
        if not release or number >= len(release.parcels):
            return None
        audience = self._audience(state.serve)
        served = audience.model_of(digest) if audience else state.serve and state.serve.release == digest
        allowed = name in self._progress or served
        return (Parcel(digest, number), [release.parcels[number]]) if allowed else None

    def next_for(self, now: float) -> tuple[str, Order] | None:
        """An order that is due, and its board."""
        while (state := self.state) and self.next_order <= now:
            at, name = heappop(self._queue)
            if name not in self._due or self._due[name][0] < at:
                continue
            due, wait = self._due[name]
            if due > now:
                heappush(self._queue, (due, name))
                continue
            del self._due[name]
            if name in self._online and not self._is_done(name):
                self._order(name, now + wait, min(LONGEST_WAIT, 2 * wait))
                if trial := state.trial if name in self._progress else None:
                    self._trying.add(name)
                return name, self._order_for(name, state, trial)
        return None

    def decide(self, now: float) -> Decided | None:
        if now < self.next_look or not (state := self.state) or not (trial := state.trial):
            return None
        self.next_look = now + LOOK
        after = self._judged(state, trial, trial.bounds or Bounds(), now)
        return Decided(state, after) if after else None

    def _judged(self, state: RolloutState, trial: Aim, bounds: Bounds, now: float) -> RolloutState | None:
        revoked = {name for name in state.canaries if name in self._devices and self._devices[name].revoked}
        standings = {name: self.standings.get(name) for name in state.canaries if name not in revoked}
        reports = {name: found for name, standing in standings.items() if (found := tried_by(standing, state))}

        def stopped(reason: str) -> RolloutState:
            return replace(state, serial=state.serial + 1, stage="stopped", detail=reason, trial=None, reports=reports)

        if revoked and state.named:
            return stopped(f"{min(revoked)} has been revoked")
        for name, report in reports.items():
            if report.verdict != "sound":
                return stopped(
                    f"{name} {'got worse' if report.verdict == 'worse' else 'cannot use it'}: {_why(report)}"
                )
            if state.named and trial.bounds and not report.evidence:
                return stopped(f"{name} has no evidence: {_why(report)}")
        awaited = False
        for name in sorted(standings.keys() - reports.keys()):
            standing = standings[name]
            if standing and standing.serial > state.serial:
                return stopped(f"{name} has had later orders than this folder knows of; deploy again")
            if standing and standing.waits and not state.named:  # it has said why, and another can stand in
                continue
            if now >= self._progress[name] + bounds.timeout:
                cause = printable(standing.waits) if standing and name in self._online else "it is not online"
                return stopped(f"{name} did not report within {bounds.timeout:g} s" + (cause and f", as {cause}"))
            awaited = True
        if awaited or (not state.canaries and self._is_gathering(now)):
            return None

        audience, recruits, findings, short = self._audience(trial), list[str](), list[str](), False
        for model in sorted(audience.releases) if audience else [""]:  # each passes on its own canaries' evidence
            own = {name: report for name, report in reports.items() if self._model_for(name, trial) == model}
            evidence, which = (
                [each for report in own.values() for each in report.evidence],
                model and f"model {model}: ",
            )
            findings.append(which + (verdict.summary(evidence) or UNSCORED))
            if not (trial.bounds or not own) or not (doubt := verdict.doubt(evidence, bounds)):
                continue
            if doubt.thin and not state.named and (more := self._recruits(state, trial, model)):
                recruits += more
            elif not own and now >= self._began + bounds.timeout:
                return stopped(f"{which}no board could be a canary within {bounds.timeout:g} s")
            elif not own:
                short = True
            elif not evidence:
                return stopped(f"{which}{doubt.reason}; {min(own)}: {_why(own[min(own)])}")
            elif not state.relayed:  # a site's evidence is weighed with the rest of the fleet's
                return stopped(which + doubt.reason)
        if recruits or short:
            return replace(state, canaries=(*state.canaries, *recruits)) if recruits else None
        passed = replace(stopped("; ".join(findings)), stage="passed")
        return passed if state.relayed else passed.serving(replace(trial, serial=passed.serial))

    def _is_gathering(self, now: float) -> bool:
        joined = sum(bool(device.key) and not device.revoked for device in self._devices.values())
        return now < self._started + GATHERING and len(self._online) < joined

    def _recruits(self, state: RolloutState, trial: Aim, model: str) -> list[str]:
        audience = self._audience(trial)
        if not (release := self._releases.get(audience.releases[model] if audience else trial.release or b"")):
            return []

        def is_for(name: str) -> bool:
            return not audience or (audience.knows(name) and self._model_for(name, trial) == model)

        boards = ((self._devices[name], hello.condition) for name, hello in self._online.items() if is_for(name))
        size, already = sum(map(len, release.parcels)), [*filter(is_for, state.canaries)]
        return canaries.chosen(boards, already, release.taught or frozenset(), state.holdout, size, trial.serial)

    def _is_done(self, name: str) -> bool:
        if not (state := self.state) or not (standing := self.standings.get(name)):
            return False
        if standing.serial > state.serial:
            return True
        if name in self._progress and not tried_by(standing, state):
            return False
        if name in self._trying and standing.serial < state.serial:
            return False
        if state.serve and not served_by(standing, state) and not is_ahead(standing, state):
            return False
        site = standing.site
        relayed = state.serve and (report := served_by(standing, state)) and report.verdict == "sound"
        return not (site and state.serve and relayed and (site.pending or site.serial < state.serve.serial))

    def _order(self, name: str, at: float, wait: float) -> None:
        """A board that is put off keeps its place in the queue, and is moved on when that comes up."""
        if name not in self._due or at < self._due[name][0]:
            heappush(self._queue, (at, name))
        self._due[name] = at, wait

    def _audience(self, aim: Aim | None) -> Audience | None:
        return release.audience if aim and (release := self._releases.get(aim.release or b"")) else None

    def _model_for(self, name: str, aim: Aim | None) -> str:
        audience = self._audience(aim)
        return audience.model_for(name, self._devices[name].domain) if audience else ""

    def _is_stranger(self, name: str) -> bool:
        """Whether it has yet to be found which of the served models is this board's."""
        audience = self._audience(self.state.serve if self.state else None)
        counts = self._online[name].condition.counts
        return bool(audience and not audience.knows(name)) and ("stored" not in counts or bool(counts.get("labelled")))

    def _tastes_on(self, name: str, standing: Standing, *, first: bool) -> bool:
        tasting = self._tastings.get(name)
        return tasting.heard(standing.tried) if tasting else first and self._is_stranger(name)

    def _order_for(self, name: str, state: RolloutState, trial: Aim | None) -> Order:
        serve, standing, audience = state.serve, self.standings.get(name), self._audience(state.serve)
        model = self._model_for(name, serve)
        if audience and not audience.knows(name) and not standing:  # it may have chosen before we were restarted
            return Order(state.serial, None, None)
        if audience and not audience.knows(name) and standing and (own := audience.model_of(standing.serving)):
            model = own
        elif serve and audience and self._is_stranger(name) and not served_by(standing, state):
            tasting = self._tastings.setdefault(name, Tasting([*audience.releases], model, serve.serial))
            if taste := tasting.trial:
                aim = replace(serve, serial=taste[1], bounds=serve.bounds or Bounds())
                return Order(state.serial, None, self._for(name, aim, taste[0]))
            model = tasting.best
        return Order(state.serial, self._for(name, serve, model), self._for(name, trial, self._model_for(name, trial)))

    def _for(self, name: str, aim: Aim | None, model: str) -> Aim | None:
        if aim and (audience := self._audience(aim)):
            aim = replace(aim, release=audience.releases[model])
        release = aim and self._releases.get(aim.release or b"")
        return (
            replace(aim, unseen=name not in release.taught) if aim and release and release.taught is not None else aim
        )


def _why(report: Report) -> str:
    return printable(report.reason)
