"""Checks a release and scores it, in a process of its own whose memory is capped. Training and serving go on meanwhile.

python -m fedge_agent.examination SETTINGS
"""

import logging
import os
import sys
from pathlib import Path

import numpy as np
from msgspec import msgpack

from fedge_agent import overtime, scoring, worker
from fedge_agent.origins import Source, is_live, source_of
from fedge_agent.releases import FOLDER, SCRATCH, Held, assemble
from fedge_agent.runner import NO_MEMORY, excerpt, shelved
from fedge_agent.shelf import Shelf
from fedge_agent.updater import Examine, Examined
from fedge_agent.work import cap_memory
from fedge_core import verdict
from fedge_core.errors import DataError, FedgeError
from fedge_core.messages import MAX_TEXT
from fedge_core.orphans import end_with_parent
from fedge_core.release import Report
from fedge_core.release_check import check_release
from fedge_core.runtime import use_device

log = logging.getLogger(__name__)


def examine(exam: Examine, shelf: Shelf, source: Source, threads: int = 1, *, live: bool = False) -> Examined:
    serial, bounds, whole = exam.aim.serial, exam.aim.bounds, False
    try:
        overtime.allow(bounds.timeout if bounds else None)
        new, whole = _checked(exam.held, shelf, threads), True
        overtime.allow(None)
        if not bounds:
            return Examined(Report(serial, "sound"), whole)
        found = scoring.evidence(new, _opened(exam.serving, shelf, threads) if exam.serving else None, source)
    except scoring.NoEvidence as reason:
        return Examined(Report(serial, "sound", str(reason)[:MAX_TEXT]), whole)
    except Exception as error:
        log.error("release %d cannot be used: %s", exam.aim.number, excerpt(error))
        return Examined(Report(serial, "failed", _public(error)[:MAX_TEXT]), whole)
    harm = verdict.harm(found, bounds, verdict.CANARY if exam.canary else verdict.FLEET)
    harm = harm or (verdict.lag(found, new.spec) if live else "")
    return Examined(Report(serial, "worse" if harm else "sound", harm, (found,)), whole)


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
    model = shelf.get(held.manifest.model)
    return scoring.Predictor(model, held.manifest, held.unseen, threads) if model else None


def _public(error: Exception) -> str:
    """A library's message could quote data, so only its kind leaves the board."""
    if isinstance(error, DataError):
        return f"it does not fit this board's data: {error.public}"
    if NO_MEMORY.search(f"{type(error).__name__}: {error}"):
        return "it ran out of memory"
    return str(error) if isinstance(error, FedgeError) else f"{type(error).__name__}; see the device's own log"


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
    source = source_of(settings.data, folder if (live := is_live(settings.data)) else folder / SCRATCH)
    # A reader of the owner's may print.
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)
        output.write(msgpack.encode(examine(exam, Shelf(folder / FOLDER, True), source, settings.threads, live=live)))


if __name__ == "__main__":
    main()
