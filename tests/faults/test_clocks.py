"""Clocks that are unset, or jump. libfaketime sets the time of day of each process and its children."""

import itertools
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import trustme

from brokers import HOST, Mosquitto
from faults.harness import TRAINERS, as_options
from faults.one_topic import OneTopic
from fedge_agent.machine import Attend
from fedge_coordinator import service
from fedge_core import timeouts
from fedge_core.messages import Condition
from processes import eventually, oldest_python

YEAR = 365 * 86400
SLEEP = "import select, time\ntime.sleep = lambda seconds: select.select([], [], [], seconds)"


class Clock:
    """`python` runs on it. It starts in the first hour of 1970."""

    def __init__(self, folder):
        if not (library := next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)):
            pytest.skip("needs libfaketime (apt-get install libfaketime)")
        self._file, self.python = folder / "clock", folder / "python"
        # libfaketime shifts a sleep's deadline even on the monotonic clock, so these processes sleep by other means.
        (site := folder / "site").mkdir()
        (site / "sitecustomize.py").write_text(SLEEP)
        self.python.write_text(
            f"#!/bin/sh\nexport LD_PRELOAD={library} FAKETIME_TIMESTAMP_FILE={self._file} FAKETIME_NO_CACHE=1\n"
            "export FAKETIME_DONT_FAKE_MONOTONIC=1 FAKETIME_FORCE_MONOTONIC_FIX=0 NO_FAKE_STAT=1\n"
            f'PYTHONPATH="{site}${{PYTHONPATH:+:$PYTHONPATH}}" exec {sys.executable} "$@"\n'
        )
        self.python.chmod(0o700)
        self.show(1000)

    def show(self, seconds):
        (new := self._file.with_suffix(".new")).write_text(f"{int(seconds - time.time()):+d}")
        new.replace(self._file)


def test_a_fleet_in_1970_whose_clocks_then_jump_about_ends_with_the_same_model(real, mosquitto_program):
    clock, authority, rounds = Clock(real.folder), trustme.CA(), "training.rounds=12"
    year = "import time; time.sleep(0.01); print(time.gmtime().tm_year)"
    assert subprocess.check_output([clock.python, "-c", year], timeout=60) == b"1970\n"
    authority.cert_pem.write_to_path(ca := real.folder / "ca.pem")
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(pem := real.folder / "broker.pem")
    expected = real.undisturbed(rounds)
    with Mosquitto(mosquitto_program, f"certfile {pem}\nkeyfile {pem}") as broker:
        options, agents = ("--dir=fleet", f"--broker=mqtts://{HOST}:{broker.port}?ca={ca}"), []
        for name in TRAINERS:
            token = real.ok("enroll", name, *options, python=clock.python).strip()
            joining = "--join", token, "--data", real.waves / name, "--daily-bytes=10MB"
            agents.append(real.start("agent", "--dir", name, *joining, python=clock.python))
        job = "job.toml", *as_options([rounds])
        coordinator = real.start("coordinator", *job, "--once", *options, python=clock.python)
        real.reach(1)
        times = itertools.cycle([time.time(), 1000, 130 * YEAR, time.time() - YEAR])
        eventually(lambda: clock.show(next(times)) or coordinator.poll() is not None)
        assert [agent.poll() for agent in agents] == [None, None]
        assert broker.log().count("New client connected") == 3
    assert coordinator.wait() == 0, coordinator.output()
    status = real.fleet.status()
    assert (status.model_sha256, [device.updates for device in status.devices]) == (expected, [12, 12])
    assert 0 < status.seconds < 3600


def test_a_coordinator_dates_no_samples_until_its_own_clock_is_set(tmp_path, monkeypatch):
    shown = [1000.0]
    monkeypatch.setattr(service, "time", lambda: shown[0])
    with OneTopic(tmp_path) as topic:
        topic.boot(joined=False).report(Condition(counts={"clock_unset": 1}), 0)
        topic.wait(60)
        shown[0] = 60.0 * YEAR
        topic.wait(60)
    assert [effect.time for effect in topic.effects if isinstance(effect, Attend)] == [60 * YEAR]


# libfaketime hides a step from the kernel's waits. This clock is a day ahead while AHEAD is set.
AHEAD = """
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t clock, timespec *now) noexcept {
    int failed = syscall(SYS_clock_gettime, clock, now);
    if (clock == CLOCK_REALTIME && getenv("AHEAD")) now->tv_sec += 86400;
    return failed;
}
int gettimeofday(timeval *now, void *) noexcept {
    timespec exact;
    clock_gettime(CLOCK_REALTIME, &exact);
    *now = {exact.tv_sec, exact.tv_nsec / 1000};
    return 0;
}
"""
WAITS = """
import concurrent.futures, os, queue, sysconfig, threading, time
from fedge_core.timeouts import mind_the_clock

waits = [
    threading.Thread(target=wait, kwargs={"timeout": 0.05}, daemon=True)
    for wait in (threading.Event().wait, queue.Queue().get, concurrent.futures.Future().result)
]
threading.excepthook = lambda _: None
[wait.start() for wait in waits]
time.sleep(0.3)
assert sysconfig.get_config_var("HAVE_SEM_CLOCKWAIT") or all(wait.is_alive() for wait in waits)
threading.Thread(target=mind_the_clock).start()
while any(wait.is_alive() for wait in waits):
    os.environ["AHEAD"] = ""
    time.sleep(0.6)
    del os.environ["AHEAD"]
    time.sleep(0.6)
"""


def test_on_python_3_10_no_wait_is_drawn_out_by_a_clock_that_is_set_back(tmp_path):
    if not shutil.which("g++"):
        pytest.skip("needs g++")
    library = tmp_path / "ahead.so"
    subprocess.run(["g++", "-shared", "-fPIC", "-xc++", "-o", library, "-"], input=AHEAD, text=True, check=True)
    given = {"LD_PRELOAD": str(library), "AHEAD": "", "PYTHONPATH": str(Path(timeouts.__file__).parents[1])}
    assert subprocess.call([oldest_python(), "-B", "-c", WAITS], env=os.environ | given, timeout=60) == 0
