"""Fits a release's tensors to this board's data, with the kit that came with it. It runs in an examination."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from heapq import nsmallest
from typing import Any
from zlib import crc32

import numpy as np
from msgspec.structs import replace

from fedge_agent import overtime, scoring
from fedge_agent.data.samples import Dataset, Samples
from fedge_agent.onnx_engine import OnnxEngine
from fedge_agent.origins import Source
from fedge_agent.releases import Held, Own
from fedge_agent.shelf import Shelf, shelved
from fedge_agent.stages import Stages
from fedge_agent.stopwatch import RealStopwatch
from fedge_agent.work import Work
from fedge_core import tensors
from fedge_core.errors import DataError, FedgeError, PeerError
from fedge_core.fitting import ANSWER, DOUBT, SLOT, FitPlan, Kit
from fedge_core.job import Evaluation
from fedge_core.messages import Allowance, Task
from fedge_core.packing import decode
from fedge_core.plan import KEPT, MIN_SAMPLES, Plan
from fedge_core.release import Evidence, Fitted, Manifest
from fedge_core.release_check import check_release
from fedge_core.runtime import open_session
from fedge_core.tensors import Tensors

MARKS = 256  # samples that stand for all those of a fit, to tell later how many are new
AGAIN = 0.25  # of new samples, at which a plan that fits only once tries again after a refusal
TRAINING = 0.4  # of the rollout's timeout, after which training stops with what it has
AT_ONCE = 64  # samples
WORDS = {"train": "samples to fit on", "validation": "validation samples", "all": "labelled samples"}


@dataclass(frozen=True)
class Bench:
    """Where a fit is made."""

    shelf: Shelf
    source: Source
    threads: int
    timeout: float  # the rollout's, in seconds
    learnt: Callable[[int], bytes | None]  # the tensors that the board has kept from the run of a series


def fitted(held: Held, bench: Bench) -> Own:
    """What the board makes of a release; or what it had made of it, unless enough of its data is new."""
    manifest, before = held.manifest, held.own or Own()
    assert manifest.kit
    kit = decode(shelved(bench.shelf, manifest.kit.digest), Kit)
    manifest = replace(manifest, validation=manifest.validation or Evaluation().validation)
    plan, data = _chosen(kit, manifest, bench.source)
    used = max((getattr(data, stage.over) for stage in plan.stages if stage.over), key=len)
    marks = _marks(used)
    if before.model and (not plan.again or before.plan in (each.name for each in kit.plans[: kit.plans.index(plan)])):
        return before  # a lesser plan does not undo a better one's work, as when a store has dropped its labels
    if plan.name == before.plan and _new_share(marks, before.marks) < (plan.again or AGAIN):
        return before

    overtime.allow(bench.timeout)
    model, remembered = shelved(bench.shelf, manifest.model), before.kept and bench.shelf.get(before.kept)
    values = _run(kit, plan, model, data, bench, remembered or bench.learnt(kit.series))
    kept = {name: value for name, value in values.items() if name.startswith(KEPT)}
    own = Own(plan=plan.name, marks=marks, kept=bench.shelf.put(tensors.dump(kept)) if kept else None)
    if doubt := int(values.get(DOUBT, 0)):
        return replace(own, fitted=Fitted(note=plan.doubts[doubt - 1]))
    content = _baked(kit, plan, model, values)
    ours = scoring.Predictor(content, manifest, False, bench.threads)
    answers = ours(manifest.reference.inputs(manifest.data.sample_shape))
    if not all(np.isfinite(answer).all() for answer in answers.values()):
        raise FedgeError("its own model's answers are not finite")
    found = Fitted(plan.name, samples=len(used))
    if plan.checked:
        evidence = scoring.evidence(ours, scoring.Predictor(model, manifest, False, bench.threads), bench.source)
        if _is_worse(evidence):
            note = "its own model is worse on its validation data"
            return replace(own, fitted=Fitted(note=note, samples=len(used), evidence=evidence))
        found = replace(found, evidence=evidence)
    return replace(own, fitted=found, model=bench.shelf.put(content))


class Unfit(FedgeError):
    """The board lacks the data. The message quotes none."""


def _chosen(kit: Kit, manifest: Manifest, source: Source) -> tuple[FitPlan, Dataset]:
    lacks = []
    for plan in kit.plans:
        try:
            spec = replace(manifest.data, unlabelled=plan.unlabelled)
            data = source.dataset(spec, manifest.validation)
        except DataError as error:
            lacks.append(error.public)
            continue
        least = {split: max(count, MIN_SAMPLES) for split, count in plan.least.items()}
        if not (short := [split for split, count in least.items() if len(getattr(data, split)) < count]):
            return plan, data
        lacks.append(f"it has fewer than {least[short[0]]} {WORDS[short[0]]}")
    raise Unfit(lacks[-1])


def _marks(samples: Samples) -> tuple[int, ...]:
    """The smallest checksums of the samples, which are a fair draw of them wherever they lie in a file or a store."""
    batches = (samples.take(np.arange(at, min(at + AT_ONCE, len(samples)))) for at in range(0, len(samples), AT_ONCE))
    sums = (crc32(y.tobytes(), crc32(x.tobytes())) for batch in batches for x, y in zip(*batch, strict=True))
    return tuple(nsmallest(MARKS, sums))


def _new_share(marks: tuple[int, ...], before: tuple[int, ...]) -> float:
    comparable, known = [mark for mark in marks if len(before) < MARKS or mark <= before[-1]], set(before)
    return sum(mark not in known for mark in comparable) / len(comparable) if comparable else 1.0


class _Engine(OnnxEngine):
    """Gives graphs the release's own answers too."""

    def __init__(self, kit: Kit, model: bytes, threads: int) -> None:
        super().__init__(threads)
        self.load(kit.program)
        self._answers = [*kit.program.tensors(ANSWER)]
        self._release = open_session(model, threads) if self._answers else None

    def run(self, graph: str, tensors: Mapping[str, Any], noise: np.random.Generator) -> dict[str, Any]:
        if self._release and "batch/x" in tensors:
            outputs = [name.removeprefix(ANSWER) for name in self._answers]
            found = self._release.run(outputs, {self._release.get_inputs()[0].name: tensors["batch/x"]})
            tensors.update(zip(self._answers, found, strict=True))  # type: ignore[attr-defined]
        return super().run(graph, tensors, noise)


def _run(kit: Kit, plan: FitPlan, model: bytes, data: Dataset, bench: Bench, carried: bytes | None) -> Tensors:
    """The global tensors after the plan, its kept ones, and its doubt."""
    program, own = kit.program, kit.program.tensors(KEPT)
    given = tensors.load(kit.values)
    for name, place in kit.within.items():
        spec = program.layout[name]
        given[name] = np.frombuffer(model, spec.dtype, spec.size, place).reshape(spec.shape).copy()
    found = tensors.load(carried) if carried else {}
    given |= {name: found[name] for name, spec in own.items() if name in found and found[name].shape == spec.shape}
    allowance, none = Allowance(milliseconds=round(1000 * TRAINING * bench.timeout)), bytes(32)
    task = Task(0, None, 0, kit.series, 0, "train", program.job.seed, {}, 0, none, None, none, allowance)
    stages = Stages(_Engine(kit, model, bench.threads), Work("", task, b"", [], None), program, given, RealStopwatch())
    stages.run(Plan(plan.stages, ()), data, None)
    return {name: stages.fetch(name) for name in (*given, *own, *program.tensors(DOUBT))}


def _baked(kit: Kit, plan: FitPlan, model: bytes, values: Tensors) -> bytes:
    check_release(kit.baker)
    baker, content = open_session(kit.baker), bytearray(model)
    feed = {given.name: values[given.name] for given in baker.get_inputs()}
    if not all(np.isfinite(value).all() for value in feed.values()):
        raise FedgeError("the numbers blew up")
    made = baker.run([f"{SLOT}{number}" for number in range(len(kit.slots))], feed)
    for place, value in zip(kit.slots, made, strict=True):
        if not 0 <= place <= len(model) - value.nbytes:
            raise PeerError("the release's kit does not match its model")
        content[place : place + value.nbytes] = value.tobytes()
    # One more entry of metadata: ModelProto's field 14, with a key and a value.
    entry = b"\x0a\x0cfedge.fitted\x12%c%b" % (len(name := plan.name.encode()[:64]), name)
    check_release(whole := b"%b\x72%c%b" % (bytes(content), len(entry), entry))
    return whole


def _is_worse(found: Evidence) -> bool:
    """A class that is rare here may not pay for the others either."""
    balanced = found.balanced and found.balanced.new - found.balanced.old > found.balanced.noise
    return found.trained or found.gap.new > found.gap.old or bool(balanced)
