"""Runs tasks on the agent's own `Runner`. The same training comes up in many schedules, so each is done once."""

from collections import OrderedDict
from functools import cache, lru_cache

from msgspec import msgpack
from msgspec.structs import replace

from fedge_agent.onnx_engine import OnnxEngine
from fedge_agent.patching import current_model, packed_program
from fedge_agent.runner import Runner
from fedge_agent.shelf import shelved
from fedge_agent.work import Done
from fedge_core.plan import unpack_program
from fedge_sim.boards import BOARDS, VirtualStopwatch

SLOW_BOARD = 30  # times a Raspberry Pi 4's time, so that a task takes a second or two
REMEMBERED = 10_000  # tasks, and as many models


class _Recent(OrderedDict):
    def get(self, key):
        if key in self:
            self.move_to_end(key)
        return super().get(key)

    def keep(self, key, value):
        self[key] = value
        if len(self) > REMEMBERED:
            self.popitem(last=False)


class Workers:
    def __init__(self):
        self._runner = cache(lambda program: Runner(OnnxEngine()))
        self._unpacked = lru_cache(32)(unpack_program)
        self._profile = cache(lambda slowness: BOARDS["pi-4"].slower(SLOW_BOARD * slowness))
        self._patched, self._done = _Recent(), _Recent()

    def run(self, work, shelf, samples, slowness, repeatable):
        """The outcome, and the seconds that it takes."""
        if not repeatable:
            return self._run(work, shelf, samples, slowness)
        # Whatever was done before, the board has to come by its program, model and memory for itself.
        packed, task = packed_program(work, shelf), work.task
        if task.base == task.model:
            shelved(shelf, task.model)
        elif model := self._patched.get(way := (task.base and shelved(shelf, task.base), *work.patches, task.model)):
            shelf.put(model)
        else:
            current_model(work, self._unpacked(packed), shelf)
            self._patched.keep(way, shelved(shelf, task.model))
        if work.memory:
            shelved(shelf, work.memory)
        serial, trains = task.serial, task.plan == "train"
        task = replace(task, serial=0, run=0, series=0, counted=min(task.counted, trains), base=task.model)
        if task.masking:  # a worker goes only by its size
            task = replace(task, masking=replace(task.masking, circle=b"", place=0, neighbours=()))
        work = replace(work, task=task, program=b"", patches=[], memory=work.memory if trains else None)

        if known := self._done.get(key := msgpack.encode((work, slowness))):
            outcome, seconds, memory = known
            if memory:
                shelf.put(memory)
        else:
            outcome, seconds = self._run(work, shelf, samples, slowness)
            if not isinstance(outcome, Done):
                return replace(outcome, serial=serial), seconds
            self._done.keep(key, (outcome, seconds, outcome.memory and shelf.get(outcome.memory)))
        return replace(outcome, serial=serial, result=replace(outcome.result, serial=serial)), seconds

    def _run(self, work, shelf, samples, slowness):
        stopwatch = VirtualStopwatch(self._profile(slowness))
        return self._runner(work.task.program).run(work, shelf, samples, stopwatch), stopwatch.seconds()
