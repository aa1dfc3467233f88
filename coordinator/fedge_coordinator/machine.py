"""The coordinator's side of the protocol, with no I/O. Events go in, and effects come out, to be carried out in order.

It admits devices, tracks who is online, and gets each of the run's tasks to its device and the answer back. A device
that owes an answer and is quiet gets a Poll. If its Hello shows that it is not at work on the task, the task or the
answer was lost, and sending the task again brings back either.
"""

import logging
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import inf

from msgspec.structs import replace
from nacl.signing import SigningKey

from fedge_coordinator.admission import REPLACED, REVOKED, Admitted, Mismatched, Twinned, Versions, objection
from fedge_coordinator.peer import FIRST_POLL, Peer
from fedge_coordinator.post import Post
from fedge_coordinator.privacy import accounts
from fedge_coordinator.records import Device, Posted
from fedge_coordinator.releases.rollout import Decided, Release, Rollout, RolloutState
from fedge_coordinator.run import Checkpoint
from fedge_coordinator.several.run import AnyRun
from fedge_core.channel import Arrival, Channel
from fedge_core.envelope import KNOCK, CoordinatorEnvelope, Kind, OtherVersion, kind_of, open_join, ticket
from fedge_core.errors import PeerError
from fedge_core.messages import (
    HEARTBEAT,
    AnyMessage,
    Bye,
    Cancel,
    Condition,
    Failure,
    Hello,
    Offer,
    Poll,
    Refusal,
    Reply,
    Result,
    Standing,
    Welcome,
)
from fedge_core.sessions import CoordinatorSession, Unproven
from fedge_core.transfer import Intake

log = logging.getLogger(__name__)

SILENCE = 2.5  # heartbeats after which a device is offline
UNANSWERED = 12.0  # seconds of quiet, beyond what its link explains, after which a device with a task is offline
HELLOS = 200  # a second, at most, from idle devices: a large fleet's heartbeat is slower
BURST, PAUSE = 200, 0.05  # tasks and polls sent at once, and seconds to the next: a broker drops what piles up
GRAIN = 0.25  # seconds between looks at the devices that have tasks, at least


@dataclass(frozen=True, slots=True)
class Send:
    device: str
    frame: bytes


@dataclass(frozen=True)
class Presence:
    device: str
    online: bool
    condition: Condition | None = None  # if it has changed


@dataclass(frozen=True)
class Stood:
    device: str
    standing: Standing


Effect = Send | Admitted | Twinned | Mismatched | Presence | Reply | Checkpoint | Stood | Decided


def heartbeat_for(devices: int) -> int:
    return HEARTBEAT << (devices // (HEARTBEAT * HELLOS)).bit_length()


class Coordinator:
    def __init__(self, key: bytes, intake: Intake | None = None) -> None:
        self.run: AnyRun | None = None
        self.online: dict[str, Hello] = {}
        self.post = Post()
        self._signer, self._intake = SigningKey(key), intake
        self._devices: dict[str, Device] = {}
        self.rollout = Rollout(self._devices, self.online)
        self._peers: dict[str, Peer] = {}
        self._versions = Versions()
        self._asked: dict[str, int] = {}  # devices that hold a task, and its serial
        self._unsent: dict[str, None] = {}  # those of them that have yet to be sent it, in order
        self._unpolled = deque[str]()
        self._room, self._next_burst = BURST, 0.0
        self._next_look, self._next_sweep = inf, 0.0
        self._effects: list[Effect] = []

    @property
    def devices(self) -> Mapping[str, Device]:
        return self._devices

    @property
    def wake_at(self) -> float:
        """Before this time a tick does nothing."""
        burst = self._next_burst if self._unsent or self._unpolled or (self.run and self.run.head_starts) else inf
        rollout = min(self.rollout.next_look, max(self.rollout.next_order, 0.0 if self._room else self._next_burst))
        return min(burst, rollout, self._next_look, self._next_sweep, self.run.wake_at if self.run else inf)

    def enrolled(self, devices: Mapping[str, Device], now: float) -> list[Effect]:
        """Devices that are new in the store, or have changed there."""
        for name, device in devices.items():
            if (known := self._devices.get(name)) == device:
                continue
            if device.revoked and self.run:
                self.run.expel(name)
            if known:
                peer = self._peers.get(name)
                if peer and peer.session.other and (device.revoked or device.ticket != known.ticket):
                    self._send(name, Refusal(known.ticket, REVOKED if device.revoked else REPLACED))
                self._lose(name)
                self._peers.pop(name, None)
                self.rollout.forget(name)
                self._versions.forget(name)
            self._devices[name] = device
            if device.key:
                self._peers[name] = self._peer(name, device.key, now)
        return self._settle(now)

    def posted(self, requests: Iterable[Posted], now: float) -> list[Effect]:
        """All that have had no reply, oldest first. One is sent in answer to a Hello, so that is asked for."""
        self._unpolled += [name for name in self.post.hold(requests) if name in self.online]
        return self._settle(now)

    def roll_out(self, state: RolloutState | None, releases: Mapping[bytes, Release], now: float) -> list[Effect]:
        """The rollout as it is in the store, with the releases that it names."""
        self.rollout.take_up(state, releases, now)
        return self._settle(now)

    def connected(self, now: float) -> list[Effect]:
        """Anything may have been lost, so ask everyone where they stand."""
        for peer in self._peers.values():
            peer.heard = now
        self._unpolled = deque(self._peers)
        return self._settle(now)

    def start(self, run: AnyRun | None, now: float) -> list[Effect]:
        """Take up this run, or none, in place of the current one."""
        self._drop_run()
        self.run = run
        if run:
            for name, device in self._devices.items():
                if device.revoked:
                    run.expel(name)
                elif hello := self.online.get(name):
                    run.heard(device, hello)
        return self._settle(now)

    def tick(self, now: float) -> list[Effect]:
        if decided := self.rollout.decide(now):
            self._effects.append(decided)
        if now >= self._next_look:
            looks = [self._chase(name, now) for name in self._asked if name in self._peers and name not in self._unsent]
            self._next_look = max(now + GRAIN, min(looks, default=inf))
        if now >= self._next_sweep:
            usual = self._heartbeat
            self._next_sweep = now + usual / 6
            for name, peer in self._peers.items():
                if now - peer.heard > SILENCE * (peer.hello.heartbeat if peer.hello else usual):
                    self._lose(name)
        return self._settle(now)

    def receive(self, name: str, frame: bytes, now: float) -> list[Effect]:
        try:
            if kind_of(frame) is Kind.JOIN:
                self._join(name, frame, now)
            elif peer := self._peers.get(name):
                self._take(name, peer, frame, now)
            elif name in self._devices:  # it joined after the backup that we were restored from, or has been replaced
                self._emit(name, [KNOCK])
        except OtherVersion:
            if device := self._devices.get(name):
                notices, news = self._versions.answer(device, frame)
                self._emit(name, notices, counted=False)
                self._effects += news
        except PeerError as error:
            log.debug("ignored, from %r: %s", name, error)
        return self._settle(now)

    @property
    def _heartbeat(self) -> int:
        return heartbeat_for(len(self._devices))

    def _peer(self, name: str, key: bytes, now: float) -> Peer:
        session = CoordinatorSession()
        return Peer(Channel(CoordinatorEnvelope(self._signer, name, key, session), self._intake), session, now)

    def _join(self, name: str, frame: bytes, now: float) -> None:
        join, device = open_join(self._signer, frame), self._devices.get(name)
        peer = self._peers[name] if device and device.key == join.key else self._peer(name, join.key, now)
        shown, reason = ticket(join.secret), objection(device, join, self.post.epoch + now)
        # First, since an unusable key raises here.
        answer = peer.frame_for(join.boot, Refusal(shown, reason) if reason else Welcome(shown, self._heartbeat))
        if device and not reason and not device.key:
            device = self._devices[device.name] = replace(device, key=join.key)
            self._peers[device.name] = peer
            self._effects.append(Admitted(device))
        self._emit(name, [answer])

    def _take(self, name: str, peer: Peer, frame: bytes, now: float) -> None:
        device = self._devices[name]
        try:
            arrival = peer.channel.receive(frame, now, self.run.limit(name) if self.run else 0)
        except Unproven as error:
            self._count(up=0 if device.revoked else len(frame))
            self._emit(name, peer.challenge(device, error.sender, self._heartbeat, now))
            return
        if device.revoked:
            self._send(name, Refusal(device.ticket, REVOKED))
            return
        self._versions.forget(name)
        if displaced := peer.take_displaced():  # if it answers, it has a twin
            self._effects += [Twinned(device)] * (displaced in peer.session.twins)
            self._emit(name, peer.challenge(device, displaced, self._heartbeat, now))
        self._count(up=0 if arrival.aside else len(frame))
        if arrival.moved and not arrival.aside and self.run:
            self.run.assignments.note_transfer(name, len(frame) + sum(map(len, arrival.replies)), now)
        elif arrival.replies and not arrival.aside and self.run:
            self.run.assignments.note_offer(name, now)
        self._hear(name, peer, arrival, now)

    def _hear(self, name: str, peer: Peer, arrival: Arrival, now: float) -> None:
        peer.heard, peer.poll_at = now, now + peer.poll_wait
        self._emit(name, arrival.replies, counted=not arrival.aside)
        self._next_look = min(self._next_look, peer.channel.wake_at)
        run, message, before = self.run, arrival.message, peer.hello
        if isinstance(message, Bye):
            peer.leave()
            self._lose(name)
            return
        hello = peer.hello = message if isinstance(message, Hello) else peer.caught_up()
        if not hello or (hello is message and hello.heartbeat != self._heartbeat):
            self._send(name, Poll(self._heartbeat))
        if not hello:
            return
        changed = not before or before.condition != hello.condition
        if changed or name not in self.online:
            self._effects.append(Presence(name, True, hello.condition if changed else None))
        device = self._devices[name]
        self.online[device.name] = hello
        if run:
            run.heard(device, hello)

        peer.polled &= hello is not message
        self.rollout.heard(name, now, hello=hello is message)
        if isinstance(message, Standing) and self.rollout.is_news(name, message):
            self._stand(name, peer, message, now)
        if isinstance(message, Reply) and self.post.settles(name, hello, message):
            self._effects.append(message)
        if isinstance(message, Hello | Reply) and (request := self.post.next_for(name, hello, message.stamp, now)):
            self._send(name, request)

        if run and isinstance(message, Result | Failure):
            accounts.heard(run.state, name, message.account)
        match message:
            case Hello(serial=serial, working=working) if not (working and run and run.expected(name, serial)):
                if run and name in run.assignments.held and name not in self._unsent and now >= peer.crossing:
                    self._assign(run, name, now)
                if working and not (run and name in run.assignments.held):
                    self._send(name, Cancel(serial))
            case Result(serial) if run and (task := run.expected(name, serial)) and len(arrival.attached) == 1:
                held = replace(hello, program=task.program, model=task.model, serial=serial, working=False)
                peer.hello = self.online[name] = held
                peer.crossing = now + FIRST_POLL if peer.polled else 0.0
                self._release(name)
                run.accept(name, message, arrival.attached[0], now)
            case Failure(serial, _, trouble) if run and run.expected(name, serial):
                if trouble != "resting":
                    self._release(name)
                run.fail(name, message)
            case Offer(size=size, serial=serial) if run and run.expected(name, serial):
                self._release(name)
                reason = f"its update was refused: it takes {size} bytes, where the limit is {run.limit(name)}"
                run.fail(name, Failure(serial, reason))

    def _stand(self, name: str, peer: Peer, standing: Standing, now: float) -> None:
        if not standing.wants:
            peer.channel.drop_transfers(aside=True)
        if parcel := self.rollout.told(name, standing, now):
            self._emit(name, [peer.channel.frame(*parcel)], counted=False)
        self._effects.append(Stood(name, standing))

    def _chase(self, name: str, now: float) -> float:
        """See to a device that holds a task. Returns when to do so again."""
        assert self.run
        peer = self._peers[name]
        self._emit(name, peer.channel.tick(now))
        if now >= peer.poll_at:
            peer.poll_wait = min(HEARTBEAT, 2 * peer.poll_wait)
            peer.poll_at, peer.polled = now + peer.poll_wait, True
            self._send(name, Poll(self._heartbeat))
        quiet_since = max(peer.heard, self.run.assignments.held[name].given)
        if now < quiet_since + UNANSWERED:
            return min(peer.poll_at, peer.channel.wake_at, quiet_since + UNANSWERED)
        # Polls thin out over a long task, and one that goes unanswered may just have been lost.
        allowed = min(SILENCE * HEARTBEAT, max(UNANSWERED, 1.5 * peer.poll_wait) + 4 * self.run.transit(name))
        if now >= quiet_since + allowed:
            self._lose(name)
            return min(peer.poll_at, peer.channel.wake_at)
        return min(peer.poll_at, peer.channel.wake_at, quiet_since + allowed)

    def _settle(self, now: float) -> list[Effect]:
        """Let the run move on, withdraw the tasks that it no longer wants, and hand out its new ones."""
        if now >= self._next_burst:
            self._room, self._next_burst = BURST, now + PAUSE
        checkpoint = None
        while run := self.run:
            if checkpoint:  # it refers to the run's own record, which may not move on before that is stored
                self._next_look = now
            elif checkpoint := run.advance(now, self._devices, self.online):
                self._effects.append(checkpoint)
            if run.state.finished:
                self._drop_run()
                break
            if not (changes := run.assignments.changes()) and not (self._unsent and self._room):
                break
            for name in changes:
                self._cancel(name)
                if assignment := run.assignments.held.get(name):
                    self._asked[name], self._unsent[name] = assignment.serial, None
            while self._unsent and self._room:
                del self._unsent[name := next(iter(self._unsent))]
                self._room -= 1
                if peer := self._peers.get(name):
                    peer.poll_wait = FIRST_POLL
                    self._assign(run, name, now)
                self._next_look = min(self._next_look, now + FIRST_POLL)
        while run and run.head_starts and self._room:
            self._room -= 1
            name, message, patches = run.head_starts.pop()
            if name in self.online and name not in self._asked:
                self._send(name, message, patches)
                self._peers[name].ahead = message.model
                self.online[name] = self._peers[name].caught_up() or self.online[name]
        while self._unpolled and self._room:
            self._room -= 1
            if (name := self._unpolled.popleft()) in self._peers:
                self._send(name, Poll(self._heartbeat))
        while self._room and (due := self.rollout.next_for(now)):
            self._room -= 1
            self._emit(due[0], [self._peers[due[0]].channel.frame(due[1])], counted=False)
        effects, self._effects = self._effects, []
        return effects

    def _assign(self, run: AnyRun, name: str, now: float) -> None:
        peer, hello = self._peers[name], self.online.get(name)
        peer.poll_at = now + peer.poll_wait
        self._next_look = min(self._next_look, peer.poll_at)
        if hello and not hello.condition.resting and (task := run.task(name, hello, now)):
            self._send(name, *task)

    def _drop_run(self) -> None:
        self.run = None
        for name in list(self._asked):
            self._cancel(name)

    def _cancel(self, name: str) -> None:
        if name in self._asked and name in self.online and name not in self._unsent:
            self._send(name, Cancel(self._asked[name]))
        self._release(name)

    def _release(self, name: str) -> None:
        self._asked.pop(name, None)
        self._unsent.pop(name, None)
        if peer := self._peers.get(name):
            peer.channel.drop_transfers()
            peer.ahead = None

    def _lose(self, name: str) -> None:
        if self.online.pop(name, None):
            self._effects.append(Presence(name, False))
        if self.run:
            self.run.lost(name)

    def _send(self, name: str, message: AnyMessage, attached: Sequence[bytes] = ()) -> None:
        self._emit(name, [self._peers[name].channel.frame(message, attached)])

    def _emit(self, name: str, frames: Sequence[bytes], *, counted: bool = True) -> None:
        """A release's bytes are no part of a run's."""
        self._count(down=sum(map(len, frames)) if counted else 0)
        self._effects += [Send(name, frame) for frame in frames]

    def _count(self, up: int = 0, down: int = 0) -> None:
        if self.run:
            self.run.state.bytes_up += up
            self.run.state.bytes_down += down
