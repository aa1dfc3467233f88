"""Has a release examined: in a process of its own and then, on a board with no labels, in shadow."""

import logging
import shutil
import subprocess
from collections.abc import Callable
from contextlib import suppress
from math import inf, sqrt
from pathlib import Path
from subprocess import PIPE
from threading import Thread
from time import monotonic

from msgspec import DecodeError, json, msgpack
from msgspec.structs import replace

from fedge_agent import overtime
from fedge_agent.releases import SCRATCH, Held, Releases
from fedge_agent.serving.server import Served, Server, Shadow
from fedge_agent.spawning import spawn, worker_environment
from fedge_agent.updater import Commit, Dismiss, Examine, Examined, Keep, Step, Updater
from fedge_agent.work import WorkerSettings
from fedge_core import verdict
from fedge_core.messages import MAX_TEXT
from fedge_core.plan import MIN_SAMPLES
from fedge_core.release import Bounds, Evidence, Gap, Report
from fedge_core.tasks import TASKS

log = logging.getLogger(__name__)

SHADOWED = 100  # windows
FITTING = 30.0  # seconds to see a release answer the live source once
LONGEST = 3600.0  # seconds, after which an examination is taken to hang
DIED = "fitting it took more memory or time than the board allows"
# Between looks for enough new data to fit the release again: seconds, which double, and times the length of the last.
FIRST_LOOK, RAREST_LOOK, REST = 10.0, 900.0, 20


class Examiner:
    """Carries out the `Updater`'s steps. An `Examine` that is not dismissed leads to one `report`, on any thread."""

    def __init__(
        self, coordinator: bytes, settings: WorkerSettings, server: Server, report: Callable[[Examined], None]
    ) -> None:
        self._coordinator, self._settings, self._server, self._report = coordinator, settings, server, report
        self._releases = Releases(Path(settings.folder), coordinator)
        self._process: subprocess.Popen[bytes] | None = None
        self._unwritten = ""  # why a part could not be kept
        self.next_fit = inf  # when to look whether the served release is to be fitted again
        self._wait_for_fit, self._watched = FIRST_LOOK, b""

    def updater(self) -> Updater:
        """From what is on the disk."""
        self._releases.tidy(holdings := self._releases.holdings())
        self._watch(holdings.serving)
        return Updater(self._coordinator, holdings, self._releases.fetched(holdings))

    def take(self, step: Step) -> None:
        """A full disk ends neither serving nor the agent."""
        try:
            self._take(step)
        except OSError as error:
            log.error("a release cannot be kept in %s: %s", self._settings.folder, error.strerror)
            self._unwritten = f"it cannot be written to the board's disk: {error.strerror}"
            if isinstance(step, Examine):
                self._report(
                    Examined(Report(step.aim.serial, "failed", f"it cannot be checked: {error.strerror}"), False)
                )

    def _take(self, step: Step) -> None:
        match step:
            case Keep(part):
                self._releases.shelf.put(part, replaceable=True)
            case Commit(holdings, tidy):
                self._watch(held := holdings.serving)
                try:
                    self._releases.commit(holdings)
                finally:  # a rollback holds until the next start, at which it is ordered again
                    self._server.switch(self._served(held) if held else None)
                if tidy:
                    self._releases.tidy(holdings)
            case Examine() if self._unwritten and not step.held.whole:
                self._report(Examined(Report(step.aim.serial, "failed", self._unwritten), False))
                self._unwritten = ""
            case Examine():
                self._start(step)
            case Dismiss():
                self.dismiss()

    def dismiss(self) -> None:
        process, self._process = self._process, None
        self._server.shadow_off()
        if process:
            process.kill()
            process.wait()
        shutil.rmtree(Path(self._settings.folder, SCRATCH), ignore_errors=True)

    def _watch(self, held: Held | None) -> None:
        if self._watched != (digest := held.digest if held and held.manifest.kit else b""):
            self._watched, self._wait_for_fit = digest, FIRST_LOOK
            self.next_fit = monotonic() + FIRST_LOOK if digest else inf

    def _served(self, held: Held) -> Served:
        return Served(held.manifest.number, str(self._releases.path(held)))

    def _start(self, exam: Examine) -> None:
        if exam.again:
            self._wait_for_fit = min(2 * self._wait_for_fit, RAREST_LOOK)
            self.next_fit = monotonic() + self._wait_for_fit
        else:
            log.info("examining release %d%s", exam.aim.number, ", as a canary" * exam.canary)
        self._process = self._spawned()
        Thread(target=self._wait, args=(self._process, exam), daemon=True).start()

    def _spawned(self) -> subprocess.Popen[bytes]:
        given, environment = json.encode(self._settings).decode(), worker_environment(self._settings.threads)
        folder = self._releases.shelf.folder
        return spawn("fedge_agent.examination", given, cwd=folder, env=environment, stdin=PIPE, stdout=PIPE)

    def _wait(self, process: subprocess.Popen[bytes], exam: Examine) -> None:
        began, ended = monotonic(), False
        try:
            found = msgpack.decode(process.communicate(msgpack.encode(exam), LONGEST)[0], type=Examined)
        except subprocess.TimeoutExpired:
            process.kill()
            found = Examined(Report(exam.aim.serial, "failed", "checking it took over an hour"), False)
        except DecodeError:
            ended = True
            memory = self._settings.memory >> 20
            reason = f"the process that checked it died with status {process.wait()}; it may need over {memory} MiB"
            if process.wait() == overtime.STATUS:
                reason = f"checking it was stopped at {overtime.TIMES} times the rollout's timeout"
            found = Examined(Report(exam.aim.serial, "failed", reason), False)
        if process is not self._process:
            return
        if ended and exam.held.manifest.kit and not exam.excuse:  # it may have been the fit that was too much
            with suppress(OSError):
                self._process = process = self._spawned()
                self._wait(process, replace(exam, excuse=DIED))
                return
        if exam.again:
            self.next_fit = max(self.next_fit, monotonic() + REST * (monotonic() - began))
        shutil.rmtree(Path(self._settings.folder, SCRATCH), ignore_errors=True)
        if found.own and found.own.fitted != (exam.held.own and exam.held.own.fitted):
            log.info("release %d: %s", exam.aim.number, verdict.of_fit(found.own.fitted))
        if not self._shadow(replace(exam, held=replace(exam.held, own=found.own)), found):
            self._report(found)

    def _shadow(self, exam: Examine, found: Examined) -> bool:
        """Where there is nothing to compare, a release is still seen to fit the sensor before it replaces another."""
        bounds, manifest = exam.aim.bounds, exam.held.manifest
        if not (bounds and self._server.live and found.report.verdict == "sound") or found.report.evidence:
            return False
        served = exam.serving and exam.serving.manifest.data
        if not exam.canary and (not served or verdict.same_input(manifest.data, served)):
            return False
        compared = exam.canary and served and served.task == manifest.data.task
        log.info("running release %d in shadow", manifest.number)
        self._server.shadow(
            self._served(exam.held),
            *((SHADOWED, bounds.timeout / 2) if compared else (1, min(FITTING, bounds.timeout / 2))),
            lambda shadow: self._report(replace(found, report=judged(shadow, exam, bounds, found.report))),
        )
        return True


def judged(shadow: Shadow, exam: Examine, bounds: Bounds, unscored: Report) -> Report:
    manifest, count = exam.held.manifest, shadow.compared
    if shadow.failure:
        return Report(unscored.serial, "failed", f"in shadow: {shadow.failure}"[:MAX_TEXT])
    if count < MIN_SAMPLES:
        lack = f"fewer than {MIN_SAMPLES} live samples could be compared" if exam.serving else "it serves no release"
        return replace(unscored, reason=f"{unscored.reason}; and {lack}"[:MAX_TEXT])
    independent = count / verdict.overlap_of(manifest.data)
    if TASKS[manifest.data.task].measure:
        gap, share = shadow.gap, (shadow.gap * count + 0.5) / (count + 1)
        noise = sqrt(share * (1 - share) / independent)
    else:
        gap = min(shadow.gap / (manifest.spread or 1.0), 1e30)
        noise = gap / sqrt(independent)  # as if gaps varied by their own mean
    times = shadow.latency_ms, shadow.latency_before_ms
    found = Evidence("shadow", count, Gap(gap, 0.0, noise), None, manifest.data.task, False, *times)
    harm = verdict.harm(found, bounds, verdict.CANARY) or verdict.lag(found, manifest.data)
    return Report(unscored.serial, "worse" if harm else "sound", harm, (found,))
