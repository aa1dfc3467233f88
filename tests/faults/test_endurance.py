"""A thousand rounds on real processes. With -s it prints what it measures.

With FEDGE_LONG=1 the model is the default one and not a tiny one, and the coordinator is started as a user starts it.
"""

import os
import re
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from faults.harness import TRAINERS, as_options
from fedge_agent.shelf import Shelf
from processes import eventually

WARM, ROUNDS = 500, 1000  # the first are for SQLite's log and cache, and for Python's own pools, to fill
KIB = 1024


def size(paths):
    total = 0
    for path in paths:
        with suppress(FileNotFoundError):
            total += path.stat().st_size if path.is_file() else 0
    return total


def measured(processes, folder):
    """The least of several looks, which leaves out what a round holds only for a while."""
    looks = []
    for _ in range(10):
        look = {}
        for name, process in processes.items():
            status = Path(f"/proc/{process.pid}/status").read_text()
            look[name, "memory"] = KIB * int(re.search(r"RssAnon:\s*(\d+)", status)[1])
            look[name, "descriptors"], look[name, "threads"] = process.num_fds(), process.num_threads()
        look["coordinator", "store"] = size([folder / "fleet/fleet.db"])
        look["coordinator", "write-ahead log"] = size([folder / "fleet/fleet.db-wal"])
        look["coordinator", "other files"] = size(p for p in (folder / "fleet").rglob("*") if "fleet.db" not in p.name)
        look["agent", "files"] = size((folder / "d0").rglob("*"))
        looks.append(look)
        time.sleep(0.007)
    return {key: min(look[key] for look in looks) for key in looks[0]}


def test_memory_descriptors_and_disk_stay_bounded_for_a_thousand_rounds(real, tmp_path):
    long = os.environ.get("FEDGE_LONG")
    model = ["model.args={}"] if long else ["model.name=mlp", "model.args={hidden=[8]}", "data.stride=32"]
    options = "--dir=fleet", "--broker", real.broker.url, *as_options([*model, "training.rounds=1000000"])
    started = {"coordinator": (real.start if long else real.fork)("coordinator", "job.toml", *options)}
    started["agent"], _ = (real.agent(name) for name in TRAINERS)

    def reach(round):
        """By the log, since a reader of the store would hold up its checkpoints."""
        for step in range(50, round + 1, 50):
            eventually(lambda step=step: f"round {step}/" in started["coordinator"].output())
        return time.monotonic(), {name: sum(each.cpu_times()[:2]) for name, each in processes.items()}

    processes = {name: psutil.Process(each.pid) for name, each in started.items()}
    [processes["worker"]] = eventually(processes["agent"].children)
    began, used = reach(WARM)
    before = measured(processes, tmp_path)
    ended, spent = reach(ROUNDS)
    after = measured(processes, tmp_path)

    rounds, status = ROUNDS - WARM, real.fleet.status()
    print(f"\n{status.parameters:,} parameters; {1000 * (ended - began) / rounds:.1f} ms a round")
    for name in processes:
        print(f"{name}: {1000 * (spent[name] - used[name]) / rounds:.1f} ms of CPU time a round")
    for key in before:
        print(f"{' '.join(key):30} {before[key]:13,} {after[key]:13,}")

    # A round's record in the history is all that may add up, and SQLite may have its newest pages in memory.
    weights = 4 * status.parameters
    room = {"memory": 1000 * KIB + 8 * weights, "store": 1000 * rounds + 2 * weights}
    room |= {"write-ahead log": 500 * KIB + 8 * weights, "files": 4 * weights + 20 * KIB}
    room["descriptors"] = 3  # on a loaded machine, every look may fall within one write
    grown = {key: after[key] - before[key] for key in before}
    assert {key: growth for key, growth in grown.items() if growth > room.get(key[1], 0)} == {}
    for name, process in started.items():
        assert len(process.output().splitlines()) < real.fleet.status().round + 30, f"{name} logs one line a round"


def test_the_names_of_a_rounds_files_are_not_interned_as_python_3_12_would_keep_them(tmp_path, monkeypatch):
    shelf, interned, intern = Shelf(tmp_path, durable=True), set(), sys.intern
    monkeypatch.setattr(sys, "intern", lambda text: interned.add(text) or intern(text))
    for number in range(100):
        digest = shelf.put(bytes(number))
        assert shelf.get(digest) == bytes(number)
        shelf.keep_only([digest])
    assert len(interned) < 50
