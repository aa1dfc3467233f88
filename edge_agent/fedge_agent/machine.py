"""The device's side of the protocol, with no I/O. Events go in, and effects come out, to be carried out in order.

    not joined   sends Join until it gets a Welcome or a Refusal
    idle         sends Hello on connecting, when polled, and as a heartbeat; a Task starts work
                 (until its first Welcome it sends Join too, to learn whether its place has gone to another board)
    working      as idle; a later Task or a Cancel stops the work; its outcome is saved, then sent
    resting      as either, but a Task is answered with a Failure
    aside        told that another board has its key, it says nothing more; were it to exit, it would be started again

A Request is attended to beside any of this, one at a time. A Part of a backbone is saved, and answered with a Hello.
Orders and Parcels, which are about releases, go to its `Updater`, and are answered with a Standing.

An update's effect on the device's own memory stays pending until the next Task says whether that update counted.
Under secure aggregation an outcome is never sent: `masking.py` answers that task and the two that follow it.
"""

import logging
from collections.abc import Sequence
from hashlib import sha256
from math import inf
from random import Random

from msgspec.structs import replace

from fedge_agent import discretion, masking
from fedge_agent.effects import Abort, Attend, Effect, Joined, Refused, Save, Send, Start
from fedge_agent.mismatch import Mismatch
from fedge_agent.nap import FIRST_JOIN_WAIT, MAX_JOIN_WAIT, Ahead, Nap
from fedge_agent.state import Identity, Memory, Progress, Weights
from fedge_agent.updater import Examined, Step, Updater
from fedge_agent.work import Failed, Outcome, Work
from fedge_core.backbone import PART
from fedge_core.channel import Channel
from fedge_core.envelope import KNOCK, DeviceEnvelope, OtherVersion, ticket
from fedge_core.errors import PeerError
from fedge_core.messages import (
    MAX_TEXT,
    AnyMessage,
    Bye,
    Cancel,
    Condition,
    Failure,
    Hello,
    Offer,
    Order,
    Parcel,
    Part,
    Patches,
    Poll,
    Refusal,
    Reply,
    Request,
    Task,
    Welcome,
)
from fedge_core.packing import PACKAGING
from fedge_core.release import Site
from fedge_core.requests import CountNew, Describe, Finding
from fedge_core.sessions import REPEAT, DeviceSession, Unproven
from fedge_core.transfer import Intake

__all__ = ["Abort", "Agent", "Attend", "Effect", "Joined", "Nap", "Refused", "Save", "Send", "Start"]

log = logging.getLogger(__name__)

MAX_TASK, COPIES = 1 << 30, 3  # bytes; and of a task, on its way to the worker
MOST_AHEAD = 1000  # patches
LONGEST_TRIP = 4.0  # seconds there and back within which the coordinator's time is worth having
REMEMBERED_RUNS = 3  # so that a run that was stopped for another can be resumed with its device state


class Agent:
    def __init__(
        self,
        identity: Identity,
        progress: Progress,
        nap: Nap | None = None,
        updater: Updater | None = None,
        intake: Intake | None = None,
    ) -> None:
        self.name = identity.token.device
        self.joined = identity.joined
        self.progress = progress
        self._secret, self._key = identity.token.secret, identity.key
        nap = nap or Nap(DeviceSession())
        self.aside = ""  # why it has been set aside
        self._mismatch: Mismatch | None = None
        self._envelope = DeviceEnvelope(identity.key, self.name, identity.token.coordinator, nap.session)
        self._channel = Channel(self._envelope, intake)
        self._updater = updater or Updater(identity.token.coordinator)
        self._news = self._updater.news  # as last told
        self._work: Work | None = None
        self._retried: Work | None = None
        self._quoted, self._attending = -1, False  # the stamp in the last request, and whether that is in hand
        self._boot = nap.session.own
        self._session, self._welcomed, self._heartbeat, self._next_word, self._join_wait = nap[:5]
        self._condition, self._told, self._told_at, self._ahead = nap[5:]

    def nap(self) -> Nap | None:
        """None during work or a transfer."""
        if self._work or not self._channel.idle:
            return None
        timing = self._heartbeat, self._next_word, self._join_wait
        return Nap(self._session, self._welcomed, *timing, self._condition, self._told, self._told_at, self._ahead)

    def connected(self, now: float) -> list[Effect]:
        self._join_wait = FIRST_JOIN_WAIT
        return self._announce(now)

    def report(self, condition: Condition, now: float, *, keep_work: bool = False) -> list[Effect]:
        """How the board is now. A rest ends any work unless `keep_work`.

        A rest is told at once, as are first labels, and another release that has begun to answer.
        """
        self._condition = condition = discretion.condition(condition) if self._discreet else condition
        effects = self._updated(self._updater.report(condition))
        if condition.resting and not keep_work and (work := self._work):
            effects += [*self._abort(), self._send(Failure(work.task.serial, condition.resting, "resting"), now)]
        first_labels = condition.counts.get("labelled") and not self._told.counts.get("labelled")
        answering, before = (each.serving.release if each.serving else 0 for each in (condition, self._told))
        news = condition.resting != self._told.resting or first_labels or answering not in (None, before)
        return effects + self._announce(now) if self.joined and news else effects

    @property
    def problem(self) -> str:
        """What keeps it from its coordinator's work, if it knows of anything."""
        unjoined = "" if self.joined else "its coordinator has not answered"
        return self.aside or (self._mismatch and self._mismatch.problem) or unjoined

    @property
    def working(self) -> bool:
        return self._work is not None

    @property
    def wake_at(self) -> float:
        """Before this time a tick does nothing."""
        return min(self._next_hello, self._channel.wake_at)

    def tick(self, now: float) -> list[Effect]:
        effects: list[Effect] = [*map(Send, self._channel.tick(now))]
        return effects + self._announce(now) if now >= self._next_hello else effects

    def leaving(self) -> list[Effect]:
        return [Send(self._channel.frame(Bye(self._boot)))] if self.joined else []

    def receive(self, frame: bytes, now: float) -> list[Effect]:
        if self.aside:
            return []
        if frame == KNOCK and self._welcomed:
            self._welcomed = False
            return self._announce(now)
        try:
            arrival = self._channel.receive(frame, now, self._room, self._updater.room)
        except OtherVersion:
            self._mismatch = self._mismatch or Mismatch(self.name, ticket(self._secret))
            return [*map(Send, self._mismatch.answer(frame))]
        except Unproven:  # the coordinator may not know that we have restarted
            return self._announce(now) if self.joined and now >= self._told_at + REPEAT else []
        except PeerError as error:
            log.debug("ignored %s", error)
            return []
        self._mismatch = None
        match arrival.message:
            case Welcome(answered, heartbeat) if answered == ticket(self._secret):
                self._heartbeat = heartbeat
                new, self.joined, self._welcomed = not self.joined, True, True
                return [Joined(), *self._announce(now)] if new else []
            case Refusal(reason=reason, twin=True):
                self.aside = reason
                log.error("%s takes no work until it is restarted: %s", self.name, reason)
                self._channel = Channel(self._envelope)
                return self._abort()
            case Refusal(answered, reason) if answered == ticket(self._secret):
                return [Refused(reason)]
            case Poll(heartbeat):
                self._heartbeat = heartbeat
                return self._announce(now)
            case Task() as task if arrival.attached:
                return self._begin(task, arrival.attached, now)
            case Offer() as offer:
                return self._decline(offer, now)
            case Part() as part if len(arrival.attached) == 1:
                return [*self._keep(part, arrival.attached[0]), *self._announce(now)]
            case Patches(base, model) if not self._work and (earlier := self._leading_to(base)) is not None:
                if sum(map(len, arrival.attached)) <= self._room and len(earlier) < MOST_AHEAD:
                    self._ahead = Ahead(model, (*earlier, *arrival.attached))
            case Request(boot=self._boot, stamp=stamp) as request if stamp > self._quoted and not self._attending:
                trip = now - stamp / 1000
                if isinstance(request.asks, Describe | CountNew) and self._discreet:
                    self._quoted = stamp
                    return self.attended(request, Finding(discretion.UNDESCRIBED), now)
                if trip < LONGEST_TRIP or request.asks:
                    self._quoted, self._attending = stamp, True
                    return [Attend(request, request.time + trip / 2 if trip < LONGEST_TRIP else None)]
            case Order() as order:
                return self._updated(self._updater.ordered(order), asked=True)
            case Parcel() as parcel if len(arrival.attached) == 1:
                return self._updated(self._updater.delivered(parcel, arrival.attached[0]))
            case Cancel(serial) if serial >= self._serial:
                self._channel.drop_transfers()
                return self._abort()
        return [*map(Send, arrival.replies)]

    def work_for(self, task: Task, attached: Sequence[bytes]) -> Work | None:
        """None if the coordinator is wrong about what we hold, or if the task is not for the worker."""
        progress, (program, *patches) = self.progress, attached
        if task.masking and task.masking.step != "keys":
            return None
        if (earlier := self._leading_to(task.base)) is None or not (program or task.program == progress.program):
            return None
        if earlier:
            task, patches = replace(task, base=progress.model), [*earlier, *patches]
        memory = progress.memories.get(task.series, Memory()) if task.counted else Memory()
        start = memory.pending if memory.pending and memory.serial == task.counted else memory.settled
        return Work(self.name, task, program, patches, start, account=progress.accounts.get(task.series))

    def recalled(self, progress: Progress, now: float) -> list[Effect]:
        """The disk holds this, and not what we took it to: a file was damaged, or a `Save` failed."""
        self.progress, self._ahead = progress, None
        return [*self._abort(), *self._announce(now)]

    def attended(self, request: Request, finding: Finding, now: float) -> list[Effect]:
        self._attending = False
        return [self._send(Reply(request.number, max(int(1000 * now), self._quoted + 1), finding), now)]

    def examined(self, found: Examined) -> list[Effect]:
        return self._updated(self._updater.examined(found))

    def survey(self, site: Site) -> list[Effect]:
        """For a gateway: which releases its boards serve."""
        self._updater.site = site
        return self._updated([])

    def finished(self, outcome: Outcome, now: float) -> list[Effect]:
        if not (work := self._work) or work.task.serial != outcome.serial:
            return []
        if isinstance(outcome, Failed) and outcome.died and work is not self._retried:
            self._retried = work
            return [Start(work)]
        task, self._work = work.task, None
        if account := outcome.account if isinstance(outcome, Failed) else outcome.result.account:
            self.progress = self.progress.charged(account)
        charge = [Save(self.progress)] if account else []
        if isinstance(outcome, Failed):
            return [*charge, self._send(Failure(task.serial, outcome.public[:MAX_TEXT], outcome.trouble, account), now)]
        if (left := self._condition.bytes_left) is not None and len(outcome.uploads) > left:
            reason = f"its update takes {len(outcome.uploads)} bytes, and it has {left} left for today"
            return [*charge, self._send(Failure(task.serial, reason, "resting", account), now), *self._announce(now)]

        memories = {key: memory for key, memory in self.progress.memories.items() if key != task.series}
        memories[task.series] = Memory(work.memory, outcome.memory, task.serial)
        recent = dict(list(memories.items())[-REMEMBERED_RUNS:])
        done = replace(self.progress, task=task, program=task.program, model=task.model, memories=recent)
        done, self._ahead = replace(done, result=outcome.result, uploads=outcome.uploads), None
        if task.masking:
            return self._take_step(done, task, outcome.uploads, now)
        self.progress = replace(done, masks=replace(done.masks, pledge=None))
        return [Save(self.progress), self._send(outcome.result, now, [outcome.uploads])]

    def _take_step(self, progress: Progress, task: Task, given: bytes, now: float) -> list[Effect]:
        try:
            self.progress = progress = masking.stepped(progress, task, given, self._key)
        except PeerError as error:
            log.warning("%s does not take part in a masked sum: %s", self.name, error)
            return [self._send(Failure(task.serial, str(error)[:MAX_TEXT]), now)]
        assert progress.result
        return [Save(progress), self._send(progress.result, now, [progress.uploads])]

    @property
    def _discreet(self) -> bool:
        return bool(self._latest and (self._latest.masking or self._latest.budget))

    @property
    def _next_hello(self) -> float:
        """Results do for heartbeats, but carry no condition. So a busy device tells of a changed one during a task:
        between two, its Hello could cross the next Task, which would then be sent twice.
        """
        if not self._work or self._condition == self._told:
            return self._next_word
        halved = 2 * (self._condition.bytes_left or 0) < (self._told.bytes_left or 0)
        return min(self._next_word, self._told_at + (0 if halved else self._heartbeat))

    @property
    def _room(self) -> int:
        """The longest message to fetch. It is held outside the worker, so the owner's memory limit is applied here."""
        ahead, left = sum(map(len, self._ahead.patches)) if self._ahead else 0, self._condition.bytes_left
        return min(self._longest - ahead, MAX_TASK if left is None else left)

    @property
    def _longest(self) -> int:
        return min(MAX_TASK, (self._condition.memory or 0) // COPIES or MAX_TASK)

    @property
    def _latest(self) -> Task | None:
        return self._work.task if self._work else self.progress.task

    @property
    def _serial(self) -> int:
        return self._latest.serial if self._latest else 0

    def _begin(self, task: Task, attached: Sequence[bytes], now: float) -> list[Effect]:
        progress = self.progress
        if latest := self._latest:
            if _essence(task) == _essence(latest):
                if self._work:
                    return []
                if progress.result:
                    return [self._send(progress.result, now, [progress.uploads])]
                if progress.model == task.model:  # the answer was taken back, and is to be made again
                    task, attached = replace(task, base=task.model), attached[:1]
            if task.serial < latest.serial != task.instead_of:
                return []
        if resting := self._condition.resting:
            return [self._send(Failure(task.serial, resting, "resting"), now)]
        if task.masking and task.masking.step != "keys":
            return [*self._abort(), *self._take_step(progress, task, attached[0], now)]
        if not (work := self.work_for(task, attached)):
            return self._announce(now)
        effects = self._abort()
        self._channel.drop_transfers()
        self._work = work
        return [*effects, Start(work)]

    def _decline(self, task: Offer, now: float) -> list[Effect]:
        """One that is too long. If only the day's bytes are short, the coordinator sees that from the next Hello."""
        if task.size > self._longest:
            reason = f"its task takes {task.size} bytes, and its --memory allows {self._longest}"
            return [self._send(Failure(task.serial, reason), now)]
        ahead, self._ahead = self._ahead, None
        return self._announce(now) if ahead else []

    def _updated(self, steps: Sequence[Step], *, asked: bool = False) -> list[Effect]:
        """A Standing does not do for a heartbeat, and comes after the steps that make it true."""
        before, self._news = self._news, self._updater.news
        if not self._updater.room:
            self._channel.drop_transfers(aside=True)
        if not self.joined or (before == self._news and not asked):
            return [*steps]
        return [*steps, Send(self._channel.frame(self._updater.standing(self._boot)))]

    def _keep(self, part: Part, content: bytes) -> list[Effect]:
        weights = self.progress.weights
        held = weights.parts if weights and weights.backbone == part.backbone else ()
        if part.number != len(held) or len(content) > PART + PACKAGING:
            return []
        self.progress = replace(self.progress, weights=Weights(part.backbone, (*held, sha256(content).digest())))
        return [*self._abort(), Save(self.progress, content)]

    def _leading_to(self, base: bytes | None) -> tuple[bytes, ...] | None:
        """The patches that bring the stored model to this one, or None if we lack them."""
        if base in (None, self.progress.model):
            return ()
        return self._ahead.patches if self._ahead and self._ahead.model == base else None

    def _abort(self) -> list[Effect]:
        work, self._work = self._work, None
        return [Abort()] if work else []

    def _announce(self, now: float) -> list[Effect]:
        if self.aside:
            self._next_word = inf
            return []
        effects: list[Effect] = [] if self._welcomed else [Send(self._envelope.seal_join(self._secret))]
        if self.joined:
            held = self.progress.program, self._ahead.model if self._ahead else self.progress.model
            stamp, weights = int(1000 * now), self.progress.weights
            hello = Hello(self._boot, *held, self._serial, self.working, self._heartbeat, self._condition, stamp)
            if self._latest and self._latest.charge:
                hello = replace(hello, charge=self._latest.charge)
            if weights:
                hello = replace(hello, backbone=(weights.backbone, len(weights.parts)))
            self._told, self._told_at = self._condition, now
            return [*effects, self._send(hello, now)]
        # Boards that are switched on together must not keep asking together. Seeded, so that a simulation repeats.
        self._next_word = now + self._join_wait * Random(f"{self.name} {now}").uniform(0.5, 1)
        self._join_wait = min(MAX_JOIN_WAIT, 2 * self._join_wait)
        return effects

    def _send(self, message: AnyMessage, now: float, attached: Sequence[bytes] = ()) -> Send:
        self._next_word = now + self._heartbeat
        return Send(self._channel.frame(message, attached))


def _essence(task: Task) -> tuple[object, ...]:
    """What stays the same when a task is sent again."""
    return task.serial, task.series, task.round, task.plan, task.model, task.program, task.masking, task.charge
