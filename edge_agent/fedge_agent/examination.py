"""Checks, fits and scores a release, in a process of its own whose memory is capped. Training and serving go on.

python -m fedge_agent.examination SETTINGS
"""

import logging
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from msgspec import msgpack
from msgspec.structs import replace

from fedge_agent import fitting, overtime, scoring, worker
from fedge_agent.confinement import cap_memory, private_output
from fedge_agent.continual.source import Keeper, Untrained
from fedge_agent.data.files import fingerprint
from fedge_agent.data.own import Reader
from fedge_agent.failures import OUT_OF_MEMORY, excerpt, lacks_memory, only_kind
from fedge_agent.origins import Source, is_live, source_of
from fedge_agent.releases import FOLDER, SCRATCH, Held, Own, assemble
from fedge_agent.shelf import Shelf, shelved
from fedge_agent.state import StateFolder
from fedge_agent.updater import Examine, Examined
from fedge_agent.work import WorkerSettings
from fedge_core import verdict
from fedge_core.errors import DataError, FedgeError
from fedge_core.messages import MAX_TEXT
from fedge_core.orphans import end_with_parent
from fedge_core.release import Bounds, Fitted, Report
from fedge_core.release_check import check_release
from fedge_core.runtime import use_device

log = logging.getLogger(__name__)


def examine(
    exam: Examine,
    shelf: Shelf,
    source: Source,
    threads: int = 1,
    *,
    live: bool = False,
    learnt: Callable[[int], bytes | None] = lambda series: None,
    stamp: str = "",
) -> Examined:
    """`learnt` gives the tensors that the board has kept from a run. `stamp` changes when its files do."""
    serial, bounds, whole, own = exam.aim.serial, exam.aim.bounds, False, exam.held.own
    if exam.again and own and stamp and own.stamp == stamp:
        return Examined(Report(serial, "sound"), True)
    try:
        overtime.allow(bounds.timeout if bounds else None)
        new, whole = _checked(exam.held, shelf, threads), True
        overtime.allow(None)
        if exam.held.manifest.kit:
            bench = fitting.Bench(shelf, source, threads, (bounds or Bounds()).timeout, learnt)
            own = _own(exam, bench, stamp)
            new = _opened(replace(exam.held, own=own), shelf, threads) or new
        if not bounds:
            return Examined(Report(serial, "sound"), whole, own)
        found = scoring.evidence(new, _opened(exam.serving, shelf, threads) if exam.serving else None, source)
    except scoring.NoEvidence as reason:
        return Examined(Report(serial, "sound", str(reason)[:MAX_TEXT]), whole, own)
    except Exception as error:
        log.error("release %d cannot be used: %s", exam.aim.number, excerpt(error))
        return Examined(Report(serial, "failed", _public(error)[:MAX_TEXT]), whole)
    harm = verdict.harm(found, bounds, verdict.CANARY if exam.canary else verdict.FLEET)
    harm = harm or (verdict.lag(found, new.spec) if live else "")
    return Examined(Report(serial, "worse" if harm else "sound", harm, (found,)), whole, own)


def _own(exam: Examine, bench: fitting.Bench, stamp: str) -> Own:
    """A fit that fails leaves the board with what it had: an earlier fit, or the release as it came."""
    before, number, note = exam.held.own or Own(), exam.aim.number, exam.excuse
    try:
        own = None if note else fitting.fitted(exam.held, bench)
    except fitting.Unfit as reason:
        own, note = None, str(reason)
    except Exception as error:
        log.error("release %d cannot be fitted to this board: %s", number, excerpt(error))
        own, note = None, _public(error)
    finally:
        overtime.allow(None)
    own = own or (before if before.model else Own(Fitted(note=note[:MAX_TEXT]), kept=before.kept))
    return replace(own, stamp=stamp if exam.again or not exam.excuse else "")


def _checked(held: Held, shelf: Shelf, threads: int) -> scoring.Predictor:
    manifest = held.manifest
    assemble(shelf, manifest)
    check_release(model := shelved(shelf, manifest.model))
    predictor, reference = scoring.Predictor(model, manifest, held.unseen, threads), manifest.reference
    answers = reference.sampled(next(iter(predictor(reference.inputs(manifest.data.sample_shape)).values())))
    expected = np.frombuffer(reference.answers, "<f4").reshape(reference.count, -1)
    if answers.shape != expected.shape:
        raise FedgeError("its answers to the reference inputs have the wrong shape")
    if not (gap := np.abs(answers - expected).max()) <= reference.tolerance:
        raise FedgeError(f"its answers to the reference inputs are off by {gap:.3g}, over {reference.tolerance:.3g}")
    return predictor


def _opened(held: Held, shelf: Shelf, threads: int) -> scoring.Predictor | None:
    """A served release that has been damaged must not keep another from taking its place."""
    model, unseen = shelf.get(held.model), held.unseen and held.model == held.manifest.model
    return scoring.Predictor(model, held.manifest, unseen, threads) if model else None


def _learnt(folder: Path, series: int) -> bytes | None:
    state = StateFolder(folder)
    memory = state.progress().memories.get(series)
    return state.shelf.get(blob) if memory and (blob := memory.pending or memory.settled) else None


def _stamp(settings: WorkerSettings) -> str:
    """With the memory cap, so that a fit that was too large is tried again under a higher one."""
    reader = Reader.named(settings.data)
    return f"{settings.memory} {fingerprint(Path(reader or settings.data), reader)}"


def _public(error: Exception) -> str:
    if isinstance(error, DataError):
        return f"it does not fit this board's data: {error.public}"
    if lacks_memory(error):
        return OUT_OF_MEMORY
    return str(error) if isinstance(error, FedgeError) else only_kind(error)


def main() -> None:
    end_with_parent(1)  # which may have been killed before we began
    settings = worker.begin()
    exam, folder = msgpack.decode(sys.stdin.buffer.read(), type=Examine), Path(settings.folder)
    worker.give_way(settings.nice)
    if settings.module == worker.__name__:  # or else the device is torch's
        use_device(settings.device)
    cap_memory(settings.memory)
    overtime.enforce(settings.threads)
    (folder / SCRATCH).mkdir(mode=0o700, exist_ok=True)
    source: Source = source_of(settings.data, folder if (live := is_live(settings.data)) else folder / SCRATCH)
    fits = bool(exam.held.manifest.kit)
    source = Untrained(Keeper(source, folder), fits) if exam.held.manifest.continues else source
    with private_output() as output:
        shelf, stamp = Shelf(folder / FOLDER, True), _stamp(settings) if fits and not live else ""
        found = examine(exam, shelf, source, settings.threads, live=live, learnt=partial(_learnt, folder), stamp=stamp)
        output.write(msgpack.encode(found))


if __name__ == "__main__":
    main()
