"""The device's side of a rollout, with no I/O.

It has at most one goal: the release to serve and, once that is settled, the one to try. For a goal it asks for the
manifest, then for each part, and then has the release examined. It switches only to a release that it was told to
serve, and only by one `Commit`. A release that it holds, and that needs no scoring, is switched to at once.
With no goal, it can have the release that it serves fitted again.
"""

import logging
from dataclasses import dataclass
from hashlib import sha256

from msgspec import Struct
from msgspec.structs import replace

from fedge_agent.releases import Held, Holdings, Own
from fedge_core.errors import PeerError
from fedge_core.messages import Condition, Order, Parcel, Standing
from fedge_core.packing import PACKAGING
from fedge_core.release import MAX_MANIFEST, PART, Aim, Fitted, Manifest, Report, Site, identity, verified
from fedge_core.verdict import summary

log = logging.getLogger(__name__)

SPARE = 32_000  # bytes of the day's that a download leaves, or a manifest is taken to need
NO_BYTES = "it has too few bytes left for today"


@dataclass(frozen=True)
class Keep:
    part: bytes


@dataclass(frozen=True)
class Commit:
    holdings: Holdings
    tidy: bool  # whether nothing is being examined


class Examine(Struct, frozen=True):
    """To be answered through `Updater.examined`."""

    aim: Aim
    held: Held
    serving: Held | None
    canary: bool
    again: bool = False  # the release is served already, and is only to be fitted again if there is new data
    excuse: str = ""  # why it is not to be fitted this time


@dataclass(frozen=True)
class Dismiss:
    """The examination is no longer wanted."""


class Examined(Struct, frozen=True):
    report: Report
    whole: bool  # whether the release passed its checks, whatever its score
    own: Own | None = None


Step = Keep | Commit | Examine | Dismiss


class Updater:
    def __init__(self, coordinator: bytes, holdings: Holdings | None = None, fetched: int = 0) -> None:
        """`fetched` is how many parts of the candidate are on the shelf."""
        self.holdings = holdings or Holdings()
        self.site: Site | None = None  # for a gateway to set
        self.discreet = False  # for the service to set: the owner lets nothing be told of a fit
        self._coordinator, self._fetched = coordinator, fetched
        self._served = self.holdings.report
        self._tried: Report | None = None
        self._trial: Aim | None = None
        self._passed: bytes | None = None  # the release that was sound in a trial beside the one that is served
        self._exam: Examine | None = None
        self._wants: tuple[bytes, int] | None = None
        self._begun: tuple[bytes, int] | None = None  # what it wanted before this event
        self._waits = ""
        self._condition = Condition()
        self._count = 0
        self._steps: list[Step] = []
        self._committed = self.holdings

    @property
    def room(self) -> int:
        """The longest parcel to fetch."""
        if not self._wants:
            return 0
        most, left = PART + PACKAGING if self._wants[1] else MAX_MANIFEST, self._condition.bytes_left
        return most if left is None else min(most, left)

    @property
    def news(self) -> tuple[object, ...]:
        """When this changes, the coordinator is to be told."""
        return self._served, self._tried, self._wants, self._waits, self.site, self._fitted

    def standing(self, boot: int) -> Standing:
        self._count += 1
        serving = self.holdings.serving
        number, digest = (serving.manifest.number, serving.digest) if serving else (0, None)
        found = self._served, self._tried, self._wants, self._waits, self.site, self._fitted
        return Standing(boot, self._count, self.holdings.serial, number, digest, *found)

    def report(self, condition: Condition) -> list[Step]:
        before, self._condition = self._condition, condition
        same = (before.resting, before.bytes_left) == (condition.resting, condition.bytes_left)
        return [] if same and (self._exam or self._wants or self._waits or not self._goal) else self._advance()

    def ordered(self, order: Order) -> list[Step]:
        """An order that is replayed can undo nothing: each part of it counts only if it is later than what is held."""
        holdings = self.holdings
        if order.serial < holdings.serial:
            return []
        if order.trial or order.serial > holdings.serial:
            self._trial = order.trial
        if order.serve and (not holdings.aim or order.serve.serial > holdings.aim.serial):
            holdings, self._served = replace(holdings, aim=order.serve, report=None), None
        self.holdings = replace(holdings, serial=order.serial)
        return self._advance()

    def delivered(self, parcel: Parcel, content: bytes) -> list[Step]:
        if not (goal := self._goal) or self._wants != (parcel.release, parcel.number):
            return []
        try:
            if parcel.number:
                assert self.holdings.candidate
                if sha256(content).digest() != self.holdings.candidate.manifest.parts[parcel.number - 1]:
                    raise PeerError("a part of the release does not match its hash")
                self._steps.append(Keep(content))
                self._fetched += 1
            else:
                verified(content, self._coordinator)
                if identity(content) != goal.release:
                    raise PeerError("the release is not the one that was ordered")
                self.holdings, self._fetched = replace(self.holdings, candidate=Held(content, goal.unseen)), 0
        except PeerError as error:
            self._conclude(goal, Report(goal.serial, "failed", str(error)))
        return self._advance()

    def examined(self, found: Examined) -> list[Step]:
        if not (exam := self._exam) or exam.aim.serial != found.report.serial:
            return []
        self._exam, held = (
            None,
            replace(exam.held, whole=exam.held.whole or found.whole, own=found.own or exam.held.own),
        )
        if exam.again:
            self.holdings = replace(self.holdings, serving=held)
            return self._advance()
        if exam.held == self.holdings.previous:
            self.holdings = replace(self.holdings, previous=held)
        if exam.held == self.holdings.candidate:
            self.holdings = replace(self.holdings, candidate=held if held.whole else None)
        if exam.canary:
            self._passed = held.digest if found.report.verdict == "sound" else None
        elif found.report.verdict == "sound":
            self._switch(held)
        self._conclude(exam.aim, found.report)
        return self._advance()

    def refit(self) -> list[Step]:
        held = self.holdings.serving
        if self._exam or self._goal or self._condition.resting or not (held and held.manifest.kit):
            return []
        aim = Aim(self.holdings.serial, held.manifest.number, held.digest, None)
        self._exam = Examine(aim, held, None, False, again=True)
        return [self._exam]

    @property
    def _fitted(self) -> Fitted | None:
        held = self.holdings.serving
        kit = held.manifest.kit if held and held.own else None
        return held.own.fitted if held and held.own and kit and not (kit.private or self.discreet) else None

    @property
    def _goal(self) -> Aim | None:
        if self.holdings.aim and not self._served:
            return self.holdings.aim
        return self._trial if self._trial and not (self._tried and self._tried.serial == self._trial.serial) else None

    def _advance(self) -> list[Step]:
        self._begun, self._wants, self._waits = self._wants, None, ""
        if self._exam and (self._goal != (None if self._exam.again else self._exam.aim) or self._condition.resting):
            self._exam = None
            self._steps.append(Dismiss())
        begun = self._exam
        while not self._exam and (goal := self._goal) and self._pursue(goal):
            pass
        if self.holdings != self._committed:
            self._committed = self.holdings
            self._steps.append(Commit(self.holdings, tidy=not begun))
        if self._exam and not begun:
            self._steps.append(self._exam)
        steps, self._steps = self._steps, []
        return steps

    def _pursue(self, goal: Aim) -> bool:
        """Returns whether the goal is settled."""
        holdings, canary = self.holdings, goal is not self.holdings.aim
        held = next((held for held in holdings.held() if held.digest == goal.release), None)
        if not goal.release or (held and held == holdings.serving):
            if not canary:
                self._switch(held)
            self._conclude(goal, Report(goal.serial, "sound", "it already serves this release" * canary))
            return True
        if held and held.whole and not canary and (not goal.bounds or self._passed == goal.release):
            evidence = self._tried.evidence if self._tried and self._passed == goal.release else ()
            self._switch(held)
            self._conclude(goal, Report(goal.serial, "sound", "", evidence))
            return True

        left, size = self._condition.bytes_left, _part_size(held.manifest, self._fetched) if held else 0
        wanted = goal.release, self._fetched + 1 if held else 0
        if self._condition.resting:
            self._waits = self._condition.resting
        elif held and (held.whole or self._fetched == len(held.manifest.parts)):
            self._exam = Examine(goal, held, holdings.serving, canary)
        elif left is not None and left < size + SPARE and wanted != self._begun:
            self._waits = NO_BYTES
        else:
            self._wants = wanted
        return False

    def _switch(self, held: Held | None) -> None:
        holdings = self.holdings
        if held != holdings.serving:
            candidate = None if holdings.candidate == held else holdings.candidate
            previous = holdings.serving or (None if holdings.previous == held else holdings.previous)
            self.holdings = replace(holdings, serving=held, previous=previous, candidate=candidate)
            self._passed = None

    def _conclude(self, goal: Aim, report: Report) -> None:
        log.info("%s", _said(goal, report, goal == self.holdings.aim))
        if goal != self.holdings.aim:
            self._tried = report
            return
        self._served = report
        self.holdings = replace(self.holdings, report=None if report.verdict == "failed" else report)


def _part_size(manifest: Manifest, number: int) -> int:
    """At most; counted from 0."""
    for _, size, parts in manifest.files:
        if number < len(parts):
            return min(PART, size - PART * number)
        number -= len(parts)
    return 0


def _said(goal: Aim, report: Report, to_serve: bool) -> str:
    if report.verdict != "sound":
        return f"release {goal.number} is refused: {report.reason}"
    if to_serve:
        return f"release {goal.number} is the one to serve" if goal.number else "no release is to be served"
    return f"release {goal.number} has been tried: {summary(report.evidence) or report.reason}"
