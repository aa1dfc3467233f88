"""A thread that takes a live source's blocks to one model, and keeps that model running.

Windows are cut here and not in the model's process, and each goes to exactly one model. So neither a new release nor a
crash moves them. A new release loads while the old one answers, and takes over between two blocks.
"""

import logging
from collections import deque
from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass
from threading import Condition, Lock, Thread
from time import monotonic, time

from fedge_agent.prediction import Prediction
from fedge_agent.sensing.blocks import Block
from fedge_agent.sensing.clock import uptime
from fedge_agent.serving.answers import predictions
from fedge_agent.serving.cutting import Cutter, Frames, Inputs, cuts_alike
from fedge_agent.serving.hosted import Hosted, Served
from fedge_core.errors import DataError, FedgeError
from fedge_core.job import Data

log = logging.getLogger(__name__)

BACKLOG_BYTES = 4 << 20  # that may wait, as while a model loads
BLOCK_BYTES = 500  # that a block takes beside its samples
BATCH_VALUES = 1 << 16

# Seconds.
LATE_WINDOW, LATE_FRAME = 10.0, 1.0  # after which an input is passed over, if a newer block is waiting
FIRST_WAIT, LONGEST_WAIT = 0.5, 60.0  # before a model that failed again is started again
LOOK, IDLE = 0.02, 1.0  # between looks at a model that is loading, and otherwise


@dataclass(frozen=True)
class Setting:
    """What all of an agent's lanes share."""

    device: str
    source: str  # safe to show
    memory: int  # bytes for a model's process
    processor: str  # as for --device


class Lane:
    """`answered` gets each batch's predictions and the seconds that it took; `failed`, why the model did."""

    def __init__(
        self,
        cutter: Cutter,
        setting: Setting,
        answered: Callable[[Data, list[Prediction], float], None],
        failed: Callable[[Served, str], None],
    ) -> None:
        self.missed = 0  # inputs
        self.trouble = self.misfit = ""  # with the model, and between it and the source
        self._cutter, self._setting, self._answered, self._failed = cutter, setting, answered, failed
        self._blocks, self._bytes = deque[tuple[int, Block]](), 0
        self._news, self._cutting = Condition(), Lock()
        self.wanted: Served | None = None
        self._active: Hosted | None = None
        self._loading: Hosted | None = None
        self._retry, self._wait = 0.0, 0.0
        self._suited = self._closed = False
        self._thread = Thread(target=self._work, name="fedge-lane", daemon=True)
        self._thread.start()

    @property
    def release(self) -> int | None:
        return active.served.release if (active := self._active) and not self.misfit else None

    def switch(self, served: Served | None) -> None:
        with self._news:
            if served != self.wanted:
                self.wanted, self._retry, self._wait, self.trouble = served, 0.0, 0.0, ""
                self._news.notify()

    def feed(self, first: int, block: Block) -> None:
        with self._news:
            self._blocks.append((first, block))
            self._bytes += len(block.data) + BLOCK_BYTES
            while self._bytes > BACKLOG_BYTES and len(self._blocks) > 1:
                self._bytes -= len(self._blocks.popleft()[1].data) + BLOCK_BYTES
                self.missed += isinstance(self._cutter, Frames)  # how many windows it held is not known
            self._news.notify()

    def beside(
        self, answered: Callable[[Data, list[Prediction], float], None], failed: Callable[[Served, str], None]
    ) -> "Lane":
        """A second lane, that starts from the same place in the source."""
        with self._cutting, self._news:
            lane = Lane(deepcopy(self._cutter), self._setting, answered, failed)
            lane._blocks, lane._bytes = self._blocks.copy(), self._bytes
        return lane

    def close(self, wait: float = 0.0) -> None:
        with self._news:
            self._closed = True
            self._news.notify()
        for hosted in filter(None, (self._active, self._loading)):
            hosted.kill()
        if wait:
            self._thread.join(wait)

    def _work(self) -> None:
        try:
            while not self._closed:
                try:
                    self._step()
                except Exception:  # such as no memory for a new process; the next block may go better
                    log.exception("serving has failed, and goes on")
                    with self._news:
                        self._news.wait_for(lambda: self._closed, IDLE)
        finally:
            for hosted in filter(None, (self._active, self._loading)):
                hosted.close()

    def _step(self) -> None:
        self._tend()
        with self._news:
            # Blocks wait for a first model, and while none is answering for one that is on its way.
            if not (self._blocks and (self._active or not self.wanted or (self._suited and not self._loading))):
                if not (self._closed or self._overdue()) and (self._active or not self._loading):
                    self._news.wait(LOOK if self._loading else min(IDLE, self._wait or IDLE))
                return
        with self._cutting:
            with self._news:
                first, block = self._blocks.popleft()
                self._bytes -= len(block.data) + BLOCK_BYTES
            late = uptime() - block.ended > (LATE_FRAME if isinstance(self._cutter, Frames) else LATE_WINDOW)
            skip = (late and bool(self._blocks)) or not self._active
            inputs = self._cut(first, block, skip) if self.wanted else None
        if inputs:
            self._answer(inputs, block)

    def _cut(self, first: int, block: Block, skip: bool) -> Inputs | None:
        if skip and isinstance(self._cutter, Frames):
            self.missed += 1
            return None
        try:
            inputs = self._cutter.push(first, block)
        except DataError as error:
            if self.misfit != error.public and self._active:
                self.misfit = error.public
                self._failed(self._active.served, error.public)
            return None
        if inputs:
            self.misfit = ""
            self.missed += skip * len(inputs[0])
        return None if skip else inputs

    def _answer(self, inputs: Inputs, block: Block) -> None:
        assert self._active
        (rows, x), spec = inputs, self._active.spec
        size, arrived = max(1, BATCH_VALUES // x[0].size), round(block.ended + time() - uptime(), 3)
        for start in range(0, len(rows), size):
            part = rows[start : start + size], x[start : start + size]
            # After a first failure the model is started again at once, and asked again.
            if not (self._ask(part, spec, arrived) or (self._revived() and self._ask(part, spec, arrived))):
                self.missed += len(part[0])

    def _ask(self, inputs: Inputs, spec: Data, arrived: float) -> bool:
        if not (active := self._active) or not cuts_alike(active.spec, spec):
            return False
        (rows, x), setting, began = inputs, self._setting, monotonic()
        try:
            found = predictions(active.spec, setting.source, rows, active.run(x))
        except FedgeError as error:
            self._active = None
            self._give_up(active, str(error))
            return False
        for prediction in found:
            prediction.time, prediction.device, prediction.release = arrived, setting.device, active.served.release
        if active.served == self.wanted:
            self._wait, self.trouble = 0.0, ""
        self._answered(active.spec, found, monotonic() - began)
        return True

    def _revived(self) -> bool:
        while not self._closed and not self._active and (self._loading or self._overdue()):
            self._tend()
        return self._active is not None

    def _overdue(self) -> bool:
        """Whether a model is to be started."""
        running = [hosted.served for hosted in (self._active, self._loading) if hosted]
        return self.wanted is not None and self.wanted not in running and monotonic() >= self._retry

    def _tend(self) -> None:
        wanted = self.wanted
        if self._loading and self._loading.served != wanted:
            self._loading.close()
            self._loading = None
        if self._active and not wanted:
            self._active.close()
            self._active, self.misfit = None, ""
        if wanted and self._overdue():
            self._loading = Hosted(wanted, self._setting.memory, self._setting.processor)
        if not (loading := self._loading):
            return
        try:
            if not loading.ready(0.0 if self._active else LOOK):
                return
            self._cutter.check(loading.spec)
        except FedgeError as error:
            self._loading = None
            self._give_up(loading, str(error))
            return
        with self._cutting:
            self._cutter.suit(loading.spec)
        old, self._active, self._loading, self._suited, self.misfit = self._active, loading, None, True, ""
        if old:
            old.close()

    def _give_up(self, hosted: Hosted, reason: str) -> None:
        hosted.close()
        if hosted.served == self.wanted:
            self._retry = monotonic() + self._wait
            self._wait = min(max(2 * self._wait, FIRST_WAIT), LONGEST_WAIT)
        trouble = f"release {hosted.served.release} fails: {reason}"
        if trouble != self.trouble and not self._closed:
            self.trouble = trouble
            self._failed(hosted.served, reason)
