"""A coordinator at work: ties the state machine to the store, and takes up runs as they are submitted.

It leaves the clock and the wire to its caller: `serve.py` for a real fleet, or the simulator.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from math import inf
from time import time

from fedge_coordinator import expiry
from fedge_coordinator.admission import TWIN, Admitted, Mismatched, Twinned
from fedge_coordinator.calibration import CalibratedRun, Finding
from fedge_coordinator.continual.census import Census
from fedge_coordinator.continual.steward import Steward
from fedge_coordinator.machine import Coordinator, Effect, Presence, Send, Stood
from fedge_coordinator.masking.run import MaskedRun
from fedge_coordinator.programs.workshop import variants_of
from fedge_coordinator.records import Device, Entry, RunState, Watcher
from fedge_coordinator.releases.rollout import Decided, Release
from fedge_coordinator.run import Checkpoint
from fedge_coordinator.several.architectures import MixedRun
from fedge_coordinator.several.clusters import ClusteredRun
from fedge_coordinator.several.outfit import Outfit, Teacher
from fedge_coordinator.several.run import AnyRun
from fedge_coordinator.spool import Spool
from fedge_coordinator.store import Store
from fedge_core.errors import listed
from fedge_core.learner import Learner
from fedge_core.messages import Condition, Reply, Standing
from fedge_core.plan import Calibrating

log = logging.getLogger(__name__)

PRESENCE = 0.2  # seconds between writes of who is online
REVIEW = 60.0  # and between looks at which tokens have expired
# Each changed temperature would rewrite a page of the store. With more than so many devices online, changed conditions
# are gathered for this many seconds for each device, which is less than a heartbeat.
MANY, GATHER = 1000, 0.0025


def learner_of(state: RunState) -> Learner:
    from fedge_learning.learner import JobLearner  # loads torch, which nothing else here needs

    return JobLearner(state.job, state.normalizes)


def _teacher(state: RunState, blobs: Mapping[str, bytes]) -> Teacher:
    from fedge_coordinator.several.preparing import teacher_of  # loads torch too

    return teacher_of(state, blobs)


def _judge(state: RunState, finding: Finding) -> Calibrating | None:
    from fedge_coordinator.programs.quantizing import judge  # loads torch too

    return judge(state, finding)


class Service:
    def __init__(self, store: Store, send: Callable[[str, bytes], None], watcher: Watcher | None = None) -> None:
        self._spool = Spool(store.folder / "uploads")
        self.machine = Coordinator(store.get("key"), self._spool)
        self.queue = store.queue()  # the numbers of the runs still to do
        self._store = store
        self._fresh = True
        self._decided = False  # this connection has changed the rollout in the store
        self._edit = 0
        self._written, self._reviewed = 0.0, -inf
        self._send = send
        self._watcher = watcher
        self._presence: list[tuple[str, bool, Condition | None]] = []
        self._shown: set[str] = set()  # as online
        self._conditions: dict[str, Condition] = {}
        self._gathered = 0.0
        self._standings: dict[str, Standing] = {}  # yet to be written
        self._releases: dict[bytes, Release] = {}
        self._admitted: list[Device] = []
        self._unsent: list[Send] = []
        self._batching = False
        self.census = Census(store)
        self._steward = None if store.get("simulated") else Steward(store, self.machine, self.census)

    def is_at(self, number: int) -> bool:
        """Whether that run has yet to end, or the cycle that is waited for in its place."""
        return number in self.queue or bool(self._steward and self._steward.holds(number))

    @contextmanager
    def batch(self, now: float) -> Iterator[None]:
        """The tokens that are spent within it are stored together, and frames are sent after that, when it ends."""
        self._follow_store(now)
        self._batching = True
        try:
            yield
        finally:
            self._batching = False
        self._flush()

    def connected(self, now: float) -> None:
        self._follow_store(now)
        self._carry_out(self.machine.connected(now))

    def receive(self, device: str, frame: bytes, now: float) -> None:
        if not self._batching:
            self._follow_store(now)
        self._carry_out(self.machine.receive(device, frame, now))

    @property
    def problem(self) -> str:
        """For `fedge health`."""
        return ""

    @property
    def wake_at(self) -> float:
        """When to tick next, at the latest. What other commands write is noticed only at a tick or a frame."""
        if self._decided or (self.queue and not self.machine.run):
            return 0.0
        return min(self.machine.wake_at, self._written + PRESENCE if self._presence or self._standings else inf)

    def tick(self, now: float) -> None:
        if now >= self._reviewed + REVIEW:
            self._reviewed = now
            self._fresh |= expiry.review(self._store)
        self._fresh |= bool(self._steward and self._steward.attend(now))
        self._follow_store(now)
        self._carry_out(self.machine.tick(now))
        if now >= self._gathered + GATHER * len(self._shown):
            self._presence += [(name, True, condition) for name, condition in self._conditions.items()]
            self._conditions, self._gathered = {}, now
        if now >= self._written + PRESENCE:
            self._written = now
            self._write_presence()

    def _note_presence(self, name: str, online: bool, condition: Condition | None) -> None:
        if online and condition and name in self._shown and len(self._shown) > MANY:
            self._conditions[name] = condition
            return
        gathered = self._conditions.pop(name, None)
        self._presence.append((name, online, condition or gathered))
        if online:
            self._shown.add(name)
        else:
            self._shown.discard(name)

    def _write_presence(self) -> None:
        if self._presence:
            self._store.set_presence(self._presence)
            self._presence = []
        if self._standings:
            self._store.set_standings(self._standings)
            self._standings = {}

    def _follow_store(self, now: float) -> None:
        """Act on what other commands have written: new devices, new runs, and runs that were stopped."""
        store, machine = self._store, self.machine
        machine.post.epoch = time() - now
        changed, self._fresh = store.changed() or self._fresh, False
        if changed:
            devices, self._edit = store.edited_devices(self._edit)
            self._carry_out(machine.enrolled(devices, now))
            self._carry_out(machine.posted(store.requests(waiting=True), now))
        if changed or self._decided:
            self._follow_rollout(now)
        self._follow_queue(changed, now)

    def _follow_rollout(self, now: float) -> None:
        self._decided = False
        with self._store.transaction(writes=False):
            state = self._store.rollout()
            digests = [aim.release for aim in ((state.serve, state.trial) if state else ()) if aim and aim.release]
            found: dict[bytes, Release] = {}
            for digest in digests:  # which grows by the other models of a release
                if digest not in found and (release := self._releases.get(digest) or self._store.release(digest)):
                    found[digest] = release
                    digests += release.audience.releases.values() if release.audience else ()
        self._releases = found
        if state and state.stage == "rollback" and (known := self.machine.rollout.state) and known.serve != state.serve:
            log.info("rolling back to %s", f"release {state.number}" if state.number else "no release")
        self._carry_out(self.machine.roll_out(state, self._releases, now))

    def _decide(self, decided: Decided) -> None:
        after, self._decided = decided.after, True
        with self._store.transaction():
            if self._store.rollout() != decided.before:
                return
            self._store.set_rollout(after)
            self._write_presence()
        if after.trial:
            log.info("release %d is with the canaries %s", after.number, listed(after.canaries))
        else:
            log.info("release %d has %s: %s", after.number, after.stage, after.detail)

    def _follow_queue(self, changed: bool, now: float) -> None:
        store, machine = self._store, self.machine
        if changed or (self.queue and not machine.run):
            self.queue = store.queue()
            if machine.run and machine.run.state.number not in self.queue:
                log.info("run %d was stopped", machine.run.state.number)
                self._carry_out(machine.start(None, now))
            if self.queue and not machine.run:
                state, blobs = store.run(self.queue[0]).state, store.blobs(self.queue[0])
                run = self._taken_up(state, blobs, now)
                self._watch(state, [])
                self._carry_out(machine.start(run, now))

    def _taken_up(self, state: RunState, blobs: dict[str, bytes], now: float) -> AnyRun:
        serial, simulated = self._store.get("serial"), bool(self._store.get("simulated"))
        variants = partial(variants_of, cache=self._store.folder / "graphs", simulated=simulated)
        if state.models:
            several = MixedRun if state.job.models else ClusteredRun
            return several(state, blobs, Outfit(variants, learner_of, _teacher, _judge, simulated), serial, now)
        kind = MaskedRun if state.job.privacy.secure_aggregation else CalibratedRun
        return kind(state, blobs, variants(state, blobs), learner_of(state), _judge, serial, now)

    def _carry_out(self, effects: Iterable[Effect]) -> None:
        for effect in effects:
            match effect:
                case Send():
                    self._unsent.append(effect)
                case Admitted(admitted):
                    self._admitted.append(admitted)
                case Twinned(flagged):
                    log.warning("%s has a twin: %s", flagged.name, TWIN)
                    self._store.flag(flagged, "twinned", True)
                case Mismatched(flagged, version):
                    self._write_presence()
                    self._store.flag(flagged, "version", version)
                case Presence(device, online, condition):
                    self._note_presence(device, online, condition)
                case Reply(number, _, finding):
                    self._store.settle_request(number, finding)
                case Stood(device, standing):
                    self._standings[device] = standing
                case Decided():
                    self._decide(effect)
                case Checkpoint(state, blobs, entries, members):
                    self._spend_tokens()
                    with self._store.transaction():
                        self._store.save_run(state, blobs, entries, members)
                        self._write_presence()
                    if entries:
                        self._spool.tidy()
                    self._watch(state, entries)
        if not self._batching:
            self._flush()

    def _flush(self) -> None:
        self._spend_tokens()
        unsent, self._unsent = self._unsent, []
        for send in unsent:
            self._send(send.device, send.frame)

    def _spend_tokens(self) -> None:
        if self._admitted:
            self._store.spend_tokens(self._admitted)
            if not self._store.get("simulated"):
                log.info("%s joined", listed([device.name for device in self._admitted]))
            self._admitted = []

    def _watch(self, state: RunState, entries: list[Entry]) -> None:
        if self._watcher:
            self._watcher(state, entries)
