"""What a rollout and a rollback cost a coordinator, by the size of its fleet.

python benchmarks/rollout.py [BOARDS ...] [--size BYTES]

The coordinator is the real service on a real store. The boards are real state machines in the same process, with no
broker and no disk, and each finds the release sound without running it. Only the coordinator's calls are timed.
"""

import argparse
import secrets
from collections import deque
from hashlib import sha256
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter, process_time

from fedge_agent import machine
from fedge_agent.state import Identity, Progress
from fedge_agent.updater import Examine, Examined
from fedge_coordinator import enrolment
from fedge_coordinator.releases import deploying
from fedge_coordinator.service import Service
from fedge_coordinator.status import status
from fedge_coordinator.store import Store
from fedge_core.job import Data
from fedge_core.release import PART, Bounds, Evidence, Gap, Manifest, Reference, Report

SOUND = (Evidence("served", 400, Gap(0.1, 0.1, 0.01)),)


def release(size):
    model = secrets.token_bytes(size)
    parts = [model[start : start + PART] for start in range(0, size, PART)]
    manifest = Manifest(
        number=0,
        run=1,
        round=1,
        precision="int8",
        model=sha256(model).digest(),
        size=size,
        parts=tuple(sha256(part).digest() for part in parts),
        data=Data(channels=tuple("abcdef"), window=128, classes=tuple(range(12))),
        validation=0.1,
        spread=0.0,
        reference=Reference(4, bytes(4 * 6 * 61 * 4), bytes(4 * 12 * 4), 0.1),
    )
    return manifest, parts


class Fleet:
    def __init__(self, store, own, count):
        self.store, self.now, self.seconds, self.bytes = store, 0.0, 0.0, 0
        self.down, self.up = deque(), deque()
        tokens = enrolment.enroll_many(store, dict.fromkeys(f"board{number}" for number in range(count)))
        self.service = Service(own, lambda *sent: self.down.append(sent))
        identities = (Identity(token=token, key=secrets.token_bytes(32), broker="", data="") for token in tokens)
        self.agents = {identity.token.device: machine.Agent(identity, Progress()) for identity in identities}
        for name, agent in self.agents.items():
            self.act(name, agent.connected(0.0))
        self.play(lambda: len(self.service.machine.online) == count)

    def act(self, name, effects):
        for effect in effects:
            if isinstance(effect, machine.Send):
                self.up.append((name, effect.frame))
            elif isinstance(effect, Examine):
                self.act(
                    name, self.agents[name].examined(Examined(Report(effect.aim.serial, "sound", "", SOUND), True))
                )

    def play(self, until):
        while not until():
            self.now += 0.05
            while True:
                began = process_time()
                with self.service.batch(self.now):
                    while self.up:
                        self.bytes += len(self.up[0][1])
                        self.service.receive(*self.up.popleft(), self.now)
                self.service.tick(self.now)
                self.seconds += process_time() - began
                if not self.down:
                    break
                while self.down:
                    name, frame = self.down.popleft()
                    self.bytes += len(frame)
                    self.act(name, self.agents[name].receive(frame, self.now))

    def reach(self, number):
        """The coordinator's CPU seconds, and each board's bytes, until all serve this release."""
        self.seconds, self.bytes, standings = 0.0, 0, self.service.machine.rollout.standings
        self.play(lambda: sum(standing.number == number for standing in standings.values()) == len(self.agents))
        return f"{self.seconds:.2f} s, {self.bytes / len(self.agents):,.0f} B a board"


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("boards", type=int, nargs="*", default=[100, 1000, 10_000])
    parser.add_argument("--size", type=int, default=60_000)
    options = parser.parse_args()
    for count in options.boards:
        with (
            TemporaryDirectory() as folder,
            Store(Path(folder), create=True) as store,
            Store(Path(folder)) as own,
            own.claim(),
        ):
            fleet = Fleet(store, own, count)
            for number in 1, 2:
                deploying.deploy_models(store, {"": deploying.Made(*release(options.size), ())}, None, Bounds())
                out = fleet.reach(number)
            deploying.roll_back(store)
            back, began = fleet.reach(1), perf_counter()
            status(store, most=50)
            print(f"{count:,} boards: rollout {out}; rollback {back}; status {perf_counter() - began:.2f} s")


if __name__ == "__main__":
    main()
