"""The coordinator's side of the protocol, with no I/O. Events go in, and effects come out, to be carried out in order.

It admits devices, tracks who is online, and gets each of the run's tasks to its device and the answer back. A device
that owes an answer and is quiet gets a Poll. If its Hello shows that it is not at work on the task, the task or the
answer was lost, and sending the task again brings back either.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hmac import compare_digest

from msgspec.structs import replace
from nacl.signing import SigningKey

from fedge_coordinator.records import Device
from fedge_coordinator.run import Checkpoint, Run
from fedge_core.channel import Arrival, Channel
from fedge_core.envelope import CoordinatorEnvelope, Kind, kind_of, open_join, ticket
from fedge_core.errors import PeerError
from fedge_core.messages import HEARTBEAT, AnyMessage, Bye, Cancel, Failure, Hello, Poll, Refusal, Result, Welcome

log = logging.getLogger(__name__)

SILENCE = 2.5 * HEARTBEAT  # seconds after which a device is offline
FIRST_POLL = 3.0  # seconds of quiet before the first poll for a task; it doubles up to a heartbeat
SWEEP = 5.0  # seconds between looks for silent devices
REVOKED = "it has been revoked; get a new token with `fedge enroll`"


@dataclass(frozen=True)
class Send:
    device: str
    frame: bytes


@dataclass(frozen=True)
class Admitted:
    device: Device


@dataclass(frozen=True)
class Presence:
    device: str
    online: bool


Effect = Send | Admitted | Presence | Checkpoint


@dataclass
class Peer:
    """What is known of a joined device while the coordinator is up."""

    channel: Channel
    heard: float
    hello: Hello | None = None  # its latest, kept up to date by its results
    poll_at: float = 0.0
    poll_wait: float = FIRST_POLL


class Coordinator:
    def __init__(self, key: bytes) -> None:
        self.run: Run | None = None
        self.online: set[str] = set()
        self._signer = SigningKey(key)
        self._devices: dict[str, Device] = {}
        self._peers: dict[str, Peer] = {}
        self._asked: set[str] = set()  # devices that were given the open phase's task, and have not answered
        self._serial = 0  # of that phase
        self._next_sweep = 0.0
        self._effects: list[Effect] = []

    def enrolled(self, devices: Mapping[str, Device], now: float) -> list[Effect]:
        """The fleet's devices, as the store now has them."""
        for name, device in devices.items():
            if (known := self._devices.get(name)) == device:
                continue
            if known:
                if device.revoked and name in self._peers:
                    self._send(name, Refusal(device.ticket, REVOKED))
                self._set_online(name, False)
                self._peers.pop(name, None)
            if device.revoked and self.run:
                self.run.expel(name)
            self._devices[name] = device
            if device.key:
                self._peers[name] = Peer(self._channel(name, device.key), now)
        return self._settle(now)

    def connected(self, now: float) -> list[Effect]:
        """Anything may have been lost, so ask everyone where they stand."""
        for name, peer in self._peers.items():
            peer.heard = now
            self._send(name, Poll())
        return self._settle(now)

    def start(self, run: Run | None, now: float) -> list[Effect]:
        """Take up this run, or none, in place of the current one."""
        self.run = run
        if run:
            for name, device in self._devices.items():
                if device.revoked:
                    run.expel(name)
                elif name in self.online and (hello := self._peers[name].hello):
                    run.heard(device, hello.boot, now)
        return self._settle(now)

    def tick(self, now: float) -> list[Effect]:
        for name in self._asked & self._peers.keys():
            peer = self._peers[name]
            self._emit(name, peer.channel.tick(now))
            if now >= peer.poll_at:
                peer.poll_wait = min(HEARTBEAT, 2 * peer.poll_wait)
                peer.poll_at = now + peer.poll_wait
                self._send(name, Poll())
        if now >= self._next_sweep:
            self._next_sweep = now + SWEEP
            for name, peer in self._peers.items():
                if now - peer.heard > SILENCE:
                    self._lose(name)
        return self._settle(now)

    def receive(self, name: str, frame: bytes, now: float) -> list[Effect]:
        try:
            if kind_of(frame) is Kind.JOIN:
                self._join(name, frame, now)
            elif peer := self._peers.get(name):
                arrival = peer.channel.receive(frame, now, self.run.limit(name) if self.run else 0)
                if self._devices[name].revoked:
                    self._send(name, Refusal(self._devices[name].ticket, REVOKED))
                else:
                    self._count(up=len(frame))
                    self._hear(name, peer, arrival, now)
        except PeerError as error:
            log.debug("ignored, from %r: %s", name, error)
        return self._settle(now)

    def _channel(self, name: str, key: bytes) -> Channel:
        return Channel(CoordinatorEnvelope(self._signer, name, key))

    def _join(self, name: str, frame: bytes, now: float) -> None:
        join = open_join(self._signer, frame)
        device, shown, channel = self._devices.get(name), ticket(join.secret), self._channel(name, join.key)
        answer: AnyMessage = Welcome(shown)
        if not device or not compare_digest(device.ticket, shown):
            answer = Refusal(shown, "its token has been replaced by a newer one, or was never issued here")
        elif device.revoked:
            answer = Refusal(shown, REVOKED)
        elif device.key is None:
            device = self._devices[name] = replace(device, key=join.key)
            self._peers[name] = Peer(channel, now)
            self._effects.append(Admitted(device))
        elif device.key != join.key:
            answer = Refusal(shown, "its token is spent, as another agent has joined with it; a token works only once")
        self._emit(name, [channel.frame(answer)])

    def _hear(self, name: str, peer: Peer, arrival: Arrival, now: float) -> None:
        peer.heard, peer.poll_at = now, now + peer.poll_wait
        self._emit(name, arrival.replies)
        run, message = self.run, arrival.message
        if isinstance(message, Hello):
            peer.hello = message
        if isinstance(message, Bye):
            if peer.hello and peer.hello.boot == message.boot:
                self._lose(name)
            return
        if not peer.hello:
            self._send(name, Poll())
            return
        self._set_online(name, True)
        if run:
            run.heard(self._devices[name], peer.hello.boot, now)

        match message:
            case Hello(serial=serial, working=working) if not (working and run and run.expects(name, serial)):
                if run and name in run.waiting:
                    self._assign(run, name, now)
                elif working:
                    self._send(name, Cancel(serial))
            case Result(serial) if run and run.expects(name, serial) and len(arrival.attached) == 1:
                program, model = run.held()
                peer.hello = replace(peer.hello, program=program, model=model, serial=serial)
                run.accept(name, message, arrival.attached[0])
                self._release(name)
            case Failure(serial) if run and run.expects(name, serial):
                run.fail(name, message)
                self._release(name)

    def _settle(self, now: float) -> list[Effect]:
        """Let the run move on, withdraw the tasks that it no longer waits for, and hand out its new ones."""
        run = self.run
        if run and (checkpoint := run.advance(now, self._devices, self.online)):
            self._effects.append(checkpoint)
        if run and run.state.finished:
            run = self.run = None
        serial = run.state.phase.serial if run and run.state.phase.cohort else 0
        if serial != self._serial or (run and len(self._asked) != len(run.waiting)):
            for name in self._asked - run.waiting if run and serial == self._serial else set(self._asked):
                if name in self.online:
                    self._send(name, Cancel(self._serial))
                self._release(name)
            if run and serial != self._serial:
                self._asked = set(run.waiting)
                for name in sorted(self._asked & self.online):
                    self._peers[name].poll_wait = FIRST_POLL
                    self._assign(run, name, now)
            self._serial = serial
        effects, self._effects = self._effects, []
        return effects

    def _assign(self, run: Run, name: str, now: float) -> None:
        peer = self._peers[name]
        assert peer.hello
        peer.poll_at = now + peer.poll_wait
        self._send(name, *run.task(name, peer.hello))

    def _release(self, name: str) -> None:
        self._asked.discard(name)
        if peer := self._peers.get(name):
            peer.channel.drop_transfers()

    def _lose(self, name: str) -> None:
        self._set_online(name, False)
        if self.run:
            self.run.lost(name)

    def _set_online(self, name: str, online: bool) -> None:
        if online != (name in self.online):
            self.online ^= {name}
            self._effects.append(Presence(name, online))

    def _send(self, name: str, message: AnyMessage, attached: Sequence[bytes] = ()) -> None:
        self._emit(name, [self._peers[name].channel.frame(message, attached)])

    def _emit(self, name: str, frames: Sequence[bytes]) -> None:
        self._count(down=sum(map(len, frames)))
        self._effects += [Send(name, frame) for frame in frames]

    def _count(self, up: int = 0, down: int = 0) -> None:
        if self.run:
            self.run.state.bytes_up += up
            self.run.state.bytes_down += down
