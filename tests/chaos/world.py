"""Plays one schedule on a virtual clock, and tells the invariants of all that happens."""

import os
import random
from collections import Counter
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from heapq import heappop, heappush
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from chaos import arithmetic, budgets, masks, oracle, releases, sizes
from chaos.nodes import Board, Coordinator
from chaos.wire import short
from fedge_coordinator import enrolment
from fedge_coordinator.records import Entry, RunState
from fedge_coordinator.releases import deploying
from fedge_coordinator.store import Store
from fedge_core.channel import Channel
from fedge_core.errors import FedgeError
from fedge_core.release import Bounds
from rollouts import put_out

IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
INVARIANTS = (
    *oracle.ALL,
    arithmetic.ModelFollowsFromTheUpdates,
    sizes.StateIsBounded,
    masks.SumsAreExact,
    masks.EachStepIsTakenOnce,
    budgets.EpsilonOnlyRises,
    budgets.DevicesAreChargedBeforeTheyAreAsked,
    releases.BoardsServeWhatHasPassed,
)


@dataclass(frozen=True)
class Stored:
    """A run, as another process finds it on the disk."""

    kind: str
    state: RunState
    blobs: dict[str, bytes]
    history: list[Entry]


class World:
    def __init__(self, schedule, stock, trace=None):
        """`trace` is a list, to add a line to for each event."""
        self.schedule, self.stock, self.trace = schedule, stock, trace
        self.now, self.events = 0.0, 0
        self.boards: dict[str, Board] = {}
        self.runs: dict[int, Stored] = {}  # as of their last checkpoints
        self.messages = {}  # what each frame holds, or offers
        self.struck = Counter()  # the faults that have happened
        self.spoiled = set()  # uploads
        self.revoked = {}  # devices, and since when
        self._queue, self._order, self._closed = [], count(), 0

    def play(self):
        """Raises `oracle.Broken`, or whatever the product does."""
        with ExitStack() as stack:
            self.stack = stack
            self.folder = Path(stack.enter_context(TemporaryDirectory(prefix="fedge-chaos-", dir=IN_MEMORY)))
            self._take_hold(stack)
            self.store = stack.enter_context(Store(self.folder / "fleet", create=True, durable=False))
            self.coordinator = Coordinator(self, "coordinator")
            stack.callback(self.coordinator.kill, 0)
            self.invariants = [invariant(self) for invariant in INVARIANTS]
            self._set_up()
            checks = [each.after_event for each in self.invariants if hasattr(each, "after_event")]
            while self.outstanding():
                self.now, _, event, values = heappop(self._queue)
                self.events += 1
                event(*values)
                for check in checks:
                    check()
            self.tell("ended")
        self.tell("afterwards")
        return self

    def _take_hold(self, stack):
        """Of the system's randomness and date, so that a seed decides everything; and of what goes into each frame."""
        dice, framed = random.Random(self.schedule.seed), Channel.frame

        def frame(channel, message, attached=()):
            self.messages[made := framed(channel, message, attached)] = message
            return made

        for owner, name, value in (os, "urandom", dice.randbytes), (random, "_urandom", dice.randbytes):
            stack.enter_context(patch.object(owner, name, value))
        stack.enter_context(patch.object(deploying, "time", lambda: 1e9 + self.now))
        stack.enter_context(patch.object(Channel, "frame", frame))

    def _set_up(self):
        schedule, store = self.schedule, self.store
        for token in enrolment.enroll_many(store, dict.fromkeys(schedule.slowness)):
            board = self.boards[token.device] = Board(self, token)
            self.after(schedule.late.get(board.name, 0), board.start)
        for place, kind in enumerate(schedule.runs):
            prepared = self.stock.prepared(kind)
            state = prepared.state(1 << 31 | place, schedule.training, self.boards)
            number = store.add_run(bytes([place]), state, prepared.blobs)
            self.runs[number] = Stored(kind, state, prepared.blobs, [])
        self.coordinator.start()
        self._arm()

    def _arm(self):
        for fault in self.schedule.faults:
            if fault.after == self._closed:
                self.after(fault.at, self._strike, fault)
        self._closed += 1

    def outstanding(self):
        """What has yet to come about before the schedule is over."""
        for run in self.runs.values():
            if not run.state.finished:
                return f"run {run.state.number} is {run.state.state}: {run.state.detail}"
        if self.stormy:
            return "the storm goes on" if any(fault.kind == "deploy" for fault in self.schedule.faults) else ""
        if absent := self.boards.keys() - self.store.online() - self.revoked.keys():
            return f"{min(absent)} is not online"
        return releases.outstanding(self)

    @property
    def stormy(self):
        return self.now < self.schedule.storm

    def within_storm(self, seconds):
        return max(0.0, min(seconds, self.schedule.storm - self.now))

    def after(self, seconds, event, *values):
        heappush(self._queue, (self.now + seconds, next(self._order), event, values))

    def note(self, who, what):
        if self.trace is not None:
            self.trace.append(f"{self.now:8.2f}  {who:<12} {what}")

    def tell(self, what, *values):
        for invariant in self.invariants:
            if hear := getattr(invariant, what, None):
                hear(*values)

    def checkpointed(self, number):
        store, before = self.store, self.runs[number]
        history = store.history(number)
        blobs = store.blobs(number) if len(history) != len(before.history) else before.blobs
        after = self.runs[number] = Stored(before.kind, store.run(number).state, blobs, history)
        state, entries = after.state, history[len(before.history) :]
        if self.trace is not None:
            for entry in entries:
                told = f"counted {', '.join(entry.counted)}; late {entry.late}; left out {entry.left_out}"
                self.note("coordinator", f"STORES {entry.kind} {entry.round}: {told}; model {short(entry.model)}")
            phase = f"{state.phase.kind} {state.phase.round}, serial {state.phase.serial}, {list(state.phase.cohort)}"
            self.note("coordinator", f"STORES run {number} {state.state}: {phase} {state.detail}")
        self.tell("checkpointed", before, after)
        for entry in entries:
            self._arm()
            if entry.kind == "train":
                self.tell("trained", before, after, entry)

    # The faults.

    def _strike(self, fault):
        if not self.stormy:
            return
        self.note("FAULT", f"{fault.kind} ({fault.device}, {fault.seconds} s)")
        self.struck[fault.kind] += 1
        getattr(self, fault.kind)(self.boards[fault.device], self.within_storm(fault.seconds))

    def partition(self, node, seconds):
        """A short one may pass without the connection being lost, so that neither end knows."""
        node.cuts += 1
        self.after(seconds, self._heal, node, seconds > 15 or node.random.random() < 0.5)

    def mute(self, board, seconds):
        """It hears, and is not heard."""
        board.muted_until = max(board.muted_until, self.now + seconds)

    def broker_outage(self, _, seconds):
        for node in self.coordinator, *self.boards.values():
            node.cuts += 1
            self.after(self.within_storm(seconds + node.random.uniform(0, 3)), self._heal, node, True)

    def _heal(self, node, noticed):
        node.cuts -= 1
        self.note(node.name, "is connected again" if noticed else "can be reached again")
        if noticed:
            node.connect()

    def kill_coordinator(self, _, seconds):
        self.coordinator.kill(seconds)

    def kill_coordinator_before_commit(self, _, seconds):
        self.coordinator.fuse = "before", seconds

    def kill_coordinator_after_commit(self, _, seconds):
        self.coordinator.fuse = "after", seconds

    def kill_agent(self, board, seconds):
        board.kill(seconds)

    def kill_agent_before_commit(self, board, seconds):
        board.fuse = "before", seconds

    def kill_agent_after_commit(self, board, seconds):
        board.fuse = "after", seconds

    def restart_agent(self, board, seconds):
        board.leave(seconds)

    def kill_worker(self, board, _):
        board.deaths = max(board.deaths, 1)

    def kill_worker_twice(self, board, _):
        board.deaths = 2

    def spoil_update(self, board, _):
        board.spoils = "malformed"

    def blow_up(self, board, _):
        board.spoils = "not finite"

    def rest(self, board, seconds):
        def change(by):
            board.rests += by
            board.report()

        change(1)
        self.after(seconds, change, -1)

    def lose_model(self, board, seconds):
        progress = board.folder.progress()
        self._lose(board, seconds, [board.random.choice([progress.model, progress.program])])

    def lose_memory(self, board, seconds):
        memories = board.folder.progress().memories.values()
        self._lose(board, seconds, [blob for memory in memories for blob in (memory.settled, memory.pending)])
        self.tell("forgot", board.name)

    def lose_progress(self, board, seconds):
        board.kill(seconds)
        (board.folder.path / "progress.msgpack").write_bytes(b"")
        self.tell("forgot", board.name)

    def _lose(self, board, seconds, blobs):
        board.kill(seconds)
        for blob in filter(None, blobs):
            (board.folder.shelf.folder / blob.hex()).write_bytes(b"")

    def revoke(self, board, _):
        enrolment.revoke(self.store, board.name)
        self.revoked.setdefault(board.name, self.now)
        self.coordinator.call("tick")

    def stop_run(self, _, seconds):
        """And submit it again. Any other run has its turn meanwhile."""

        def change(stopped):
            self.store.set_stopped(number, stopped)
            self.coordinator.call("tick")

        if queue := self.store.queue():
            number = queue[0]
            change(True)
            self.after(seconds, change, False)

    def deploy(self, board, _):
        with suppress(FedgeError):  # another is with its canaries
            put_out(self.store, releases.release(board.random.randrange(3)), self.boards, Bounds())
        self.coordinator.call("tick")

    def roll_back(self, *_):
        with suppress(FedgeError):  # there is none to go back to
            deploying.roll_back(self.store)
        self.coordinator.call("tick")
