"""Serves the agent's release on its live source. It needs no broker, no coordinator and no worker.

recorder --blocks--> lane --windows--> the model's process --> lane --predictions--> outlet
"""

import logging
import sqlite3
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from threading import Lock
from time import monotonic

from fedge_agent.origins import is_live, shown
from fedge_agent.prediction import Prediction
from fedge_agent.sensing.blocks import Block
from fedge_agent.sensing.conforming import latest_names, signals
from fedge_agent.sensing.store import Store
from fedge_agent.sensing.tap import Tap
from fedge_agent.serving.alarms import Debouncer
from fedge_agent.serving.answers import encoded, given_out
from fedge_agent.serving.cutting import cutter_for
from fedge_agent.serving.drift import Spells
from fedge_agent.serving.hosted import Served
from fedge_agent.serving.lane import Lane, Setting
from fedge_agent.serving.outlets import Outlet, outlet_for
from fedge_agent.serving.shadow import Shadow, Shadowing
from fedge_agent.settings import Settings
from fedge_agent.supervisor import DYING
from fedge_core.job import Data
from fedge_core.messages import MAX_TEXT
from fedge_core.serving import Serving

__all__ = ["Served", "Server", "Shadow"]

log = logging.getLogger(__name__)


class Server:
    """No call waits for a model. Give `tap` to the recorder's keeper. With no release it starts nothing."""

    def __init__(self, device: str, origin: str, folder: Path, settings: Settings, memory: int) -> None:
        self.live = is_live(origin)
        self.served: Served | None = None
        self.tap = Tap(self._feed)
        self._origin, self._folder, self._predictions = origin, folder, settings.predictions
        processor = settings.device if settings.engine == "onnx" else "cpu"
        self._setting, self._unknown = Setting(device, shown(origin), memory, processor), settings.unknown
        self._lane: Lane | None = None
        self._outlet: Outlet | None = None
        self._shadowing: Shadowing | None = None
        self._spells, self._alarms, self._feeding = Spells(), Debouncer(), Lock()
        self._next = 1  # sample's number
        self._announced: int | None = None

    def switch(self, served: Served | None) -> None:
        if self.live and served != self.served:
            self.served = served
            if served and self._predictions and not self._outlet:
                self._outlet = outlet_for(self._predictions)
            self._settle()

    def shadow(self, candidate: Served, windows: int, seconds: float, report: Callable[[Shadow], None]) -> None:
        self.shadow_off()
        if not self.live:
            report(Shadow(0, failure="the device has no live source"))
            return

        def ended(shadow: Shadow) -> None:
            self._settle()
            report(shadow)

        with self._feeding:
            self._shadowing = Shadowing(self._main_lane(), candidate, windows, seconds, ended)
        self._settle()

    def shadow_off(self) -> None:
        if self._shadowing and self._shadowing.drop():
            self._settle()

    def standing(self) -> Serving | None:
        if not (self.served and (lane := self._lane) and (outlet := self._outlet)):
            return None
        trouble = (lane.trouble or lane.misfit or outlet.trouble)[:MAX_TEXT]
        return Serving(release := lane.release, trouble, lane.missed + outlet.dropped, self._spells.of(release))

    def close(self) -> None:
        self.shadow_off()
        if self._lane:
            self._lane.close(DYING)
        if self._outlet:
            self._outlet.close()

    def _settle(self) -> None:
        """With predictions off, the release runs only while a candidate is compared with it."""
        with self._feeding:
            shadowed = bool(self._shadowing and not self._shadowing.over)
            running = self.served if self._predictions or shadowed else None
            if running or self._lane:
                self._main_lane().switch(running)
            self.tap.turn(bool(running) or shadowed)

    def _main_lane(self) -> Lane:
        if not self._lane:
            cutter = cutter_for(self._origin, partial(_stored_names, self._folder))
            self._lane = Lane(cutter, self._setting, self._answered, self._failed)
        return self._lane

    def _feed(self, block: Block) -> None:
        with self._feeding:
            first, self._next = self._next, self._next + block.count
            if self._lane:
                self._lane.feed(first, block)
            if self._shadowing and not self._shadowing.over:
                self._shadowing.lane.feed(first, block)

    def _answered(self, spec: Data, found: list[Prediction], seconds: float) -> None:
        self._alarms.mark(found, spec.alarms)
        if self._outlet:
            self._outlet.put(map(encoded, given_out(spec, found, self._unknown)))
            if self._announced != (release := found[0].release):
                self._announced = release
                log.info("serving release %d", release)
        self._spells.add(found, monotonic())
        if (shadowing := self._shadowing) and not shadowing.over:
            shadowing.answered_before(spec, found, seconds)

    def _failed(self, served: Served, reason: str) -> None:
        self._announced = None
        log.error("release %d cannot answer: %s", served.release, reason)


def _stored_names(folder: Path, width: int) -> tuple[str, ...]:
    """A sketch prints its header once, perhaps before this agent started. Training falls back on the same names."""
    with suppress(sqlite3.DatabaseError, OSError), Store(folder) as store:
        return latest_names(signal for signal, _ in signals(store.streams()).values()).get(width, ())
    return ()
