"""Real `fedge` processes, which a test starts and which end with it."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from forks import forks

LIGHT = "agent", "gateway", "predict"


class Processes:
    def __init__(self, folder):
        self.folder = folder
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()
            process.wait()

    def start(self, *arguments, python=None, errors=None):
        """A board's commands start as they would on one, and so does any that is given a `python`."""
        if not python and arguments[0] not in LIGHT:
            return self.fork(*arguments, errors=errors)
        log = self._log()
        with log.open("a") as output, (errors or log).open("a") as error_output:
            command = [python or sys.executable, "-m", "fedge", *map(str, arguments)]
            process = subprocess.Popen(command, cwd=self.folder, stdout=output, stderr=error_output)
        process.output = log.read_text
        self._started.append(process)
        return process

    def fork(self, *arguments, **options):
        """Its memory and its start are not a real one's."""
        self._started.append(forks().start(arguments, self.folder, self._log(), **options))
        return self._started[-1]

    def _log(self):
        return self.folder / f"process{len(self._started)}.log"

    def run(self, *arguments, python=None):
        errors = self._log().with_suffix(".errors")
        process = self.start(*arguments, python=python, errors=errors)
        return subprocess.CompletedProcess(arguments, process.wait(300), process.output(), errors.read_text())

    def ok(self, *arguments, **options):
        done = self.run(*arguments, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def status(self, folder="fleet"):
        return json.loads(self.ok("status", "--dir", folder, "--json"))


def eventually(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


def oldest_python():
    found = filter(None, (shutil.which("python3.10", path=folder) for folder in os.get_exec_path()))
    working = (each for each in found if not subprocess.run([each, "-V"], capture_output=True).returncode)
    return next(working, None) or pytest.skip("needs python3.10")
