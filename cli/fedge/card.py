"""The model card: a Markdown page that goes with an exported file."""

import platform
from collections.abc import Iterator, Mapping
from hashlib import sha256
from pathlib import Path
from statistics import median
from time import thread_time

import numpy as np
from msgspec import json

from fedge import display, scores
from fedge.markup import span, table
from fedge.usage import USAGE
from fedge_coordinator.records import RunState, Stint
from fedge_coordinator.releases import fitness
from fedge_core.job import Data
from fedge_core.runtime import Session, open_session
from fedge_core.serving import NOVELTY
from fedge_core.tasks import TASKS, figure

CALLS, SECONDS = 200, 0.3  # for timing the model, whichever comes first


def path_of(model: Path) -> Path:
    return model.with_name(model.name.removesuffix(".onnx") + ".card.md")


def card(state: RunState, content: bytes, name: str) -> str:
    """`name` is the file's."""
    session = open_session(content)
    data = json.decode(session.get_modelmeta().custom_metadata_map["fedge.data"], type=Data)
    batch = session.get_inputs()[0].shape[0]
    shape = (batch if isinstance(batch, int) else 1, *data.sample_shape)
    sections = {
        f"# {span(state.job.name)}": table(("", ""), _facts(state, session, content, name, shape)),
        "## Input": _input(session, data),
        "## Output": _output(session, data),
        "## Results": _results(state, session.get_modelmeta().custom_metadata_map["fedge.precision"]),
        "## Running it": _code(data, name, shape),
    }
    return "\n".join(f"{heading}\n\n" + "\n".join(lines) + "\n" for heading, lines in sections.items())


def _facts(
    state: RunState, session: Session, content: bytes, name: str, shape: tuple[int, ...]
) -> Iterator[tuple[str, str]]:
    job, metadata = state.job, session.get_modelmeta().custom_metadata_map
    precision = metadata["fedge.precision"]
    if precision == "float16" and not state.computes_in_float16:
        precision += " weights; the arithmetic is in float32, as its values may not fit float16"
    if backbone := metadata.get("fedge.backbone"):
        precision += f"; the frozen backbone, {span(backbone)}, has 8-bit weights and works in float32"
    yield "file", f"{span(name)}, SHA-256 `{sha256(content).hexdigest()}`"
    yield "size", display.size(len(content))
    yield "precision", precision
    where = f"one thread of the {platform.machine()} machine that exported it; a board will differ"
    yield "latency", f"{1000 * _latency(session, shape):.3g} ms for a batch of {shape[0]}, on {where}"
    yield "model", f"{span(job.model.title)}, {state.parameters:,} parameters"
    yield "training", "; then ".join(map(_stint, state.stints))
    yield "`model_sha256`", f"`{state.model.hex()}`"
    yield "privacy spent", _privacy(state)


def _privacy(state: RunState) -> str:
    privacy = state.job.privacy
    masked = f"secure aggregation, in sums of at least {privacy.min_crowd} devices" * privacy.secure_aggregation
    masked += " in its last run" * bool(masked and state.earlier)
    if privacy.epsilon:
        hidden = "all the data of one training device" if privacy.per_device else "one training sample"
        noised = f"epsilon {display.epsilon(state.epsilon or 0)} at delta {privacy.delta:g}, for {hidden}"
        return f"{noised}; {masked}" if masked else noised
    if masked:
        return f"{masked}; no differential privacy"
    shared = ", and data of single samples with their owners' consent" * any(s.samples_shared for s in state.stints)
    return f"none applied: no differential privacy. Devices sent updates and sums{shared}"


def _stint(stint: Stint) -> str:
    if not stint.rounds:
        return f"run {stint.run}: no rounds"
    method = " + ".join(span(entry.rpartition(":")[2]) for entry in stint.method.split("+"))
    return f"run {stint.run}: {stint.rounds} rounds on {stint.devices:,} devices, method {method}"


def _latency(session: Session, shape: tuple[int, ...]) -> float:
    feed, times = {"x": np.zeros(shape, np.float32)}, list[float]()
    session.run(None, feed)
    while len(times) < CALLS and sum(times) < SECONDS:
        start = thread_time()
        session.run(None, feed)
        times.append(thread_time() - start)
    return median(times)


def _input(session: Session, data: Data) -> list[str]:
    shape, words = session.get_inputs()[0].shape, session.get_modelmeta().custom_metadata_map["input"]
    rate = f" Rows come at {data.rate:g} Hz." if data.rate else ""
    lines = [f"`x`, `[{', '.join(map(str, shape))}]`: {words}.{rate} Normalization is in the graph."]

    def holds(name: str) -> str:
        if name in data.categories:
            return ", ".join(f"{number} for {span(value)}" for number, value in enumerate(data.categories[name]))
        return span(data.units[name]) if name in data.units else ""

    names = data.features if data.kind == "table" else data.channels
    rows = [
        (number, span(name) + " (optional)" * (name not in data.required), holds(name))
        for number, name in enumerate(names)
    ]
    return lines + ["", *table(("index", "column", "unit or values"), rows)] * bool(rows)


def _output(session: Session, data: Data) -> list[str]:
    lines = [*USAGE[data.task].outputs(data)]
    for more in session.get_outputs()[len(TASKS[data.task].answers) :]:
        if more.name != NOVELTY:
            lines += ["", f"{span(more.name)}, `[{', '.join(map(str, more.shape))}]`: from the job's own task."]
    if NOVELTY in (output.name for output in session.get_outputs()):
        lines += ["", "`novelty`, `[batch]`: above 1 for a sample that is unlike the training data."]
    return lines


def _results(state: RunState, precision: str) -> list[str]:
    holdout, validation = state.holdout, state.validation
    if state.job.privacy.epsilon:
        scored = f"Validation, round {validation.round}: {scores.metrics(validation.metrics)}." if validation else ""
        unsaid = "Scores of held-out domains have no noise, so they are left out here; `fedge status` has them."
        return [scored or "It has no validation score that privacy allows.", *["", unsaid] * bool(holdout)]
    rows: list[tuple[str, object, Mapping[str, float]]] = []
    if validation:
        rows.append((f"validation, round {validation.round}", f"{validation.samples:,}", validation.metrics))
    if holdout and holdout.metrics:
        rows.append((f"held out, round {holdout.round}", f"{holdout.samples:,}", holdout.metrics))
        rows += [(span(name), f"{holdout.sizes.get(name, 0):,}", each) for name, each in holdout.domains.items()]
    lines = ["No device scored this model."]
    if rows:
        lines = table(("data", "samples", "in float32"), ((*row, scores.metrics(found)) for *row, found in rows))
    if holdout and holdout.metrics:
        held = "The named domains" if holdout.domains else "Several devices, whose scores are pooled,"
        lines += ["", f"{held} were held out: they took no part in training or calibration."]
        lines += [f"No score came from {', '.join(map(span, holdout.missing))}."] * bool(holdout.missing)
    else:
        lines += ["", "No held-out domain was scored, so nothing here shows how it does at a new site."]
    if precision == "int8":
        chosen, layers = state.calibration.candidates[-1], state.calibration.layers
        apart = f"{chosen.apart:.2%} of their answers differ"
        if not TASKS[state.job.data.task].measure:
            apart = f"Their answers are {figure(chosen.apart)} apart on average"
        left = ", ".join(span(layers[layer]) for layer in chosen.in_float) or "none"
        lines += ["", f"In int8: {fitness.figures(chosen, state.job)}, on {fitness.ground(state)}. {apart}."]
        lines += [f"Of its {len(layers)} layers, those left in float32: {left}."]
    return lines


def _code(data: Data, name: str, shape: tuple[int, ...]) -> list[str]:
    return [
        "```python",
        *(["import json"] if data.classes else []),
        "import numpy as np",
        "import onnxruntime",
        "",
        f'session = onnxruntime.InferenceSession({name!r}, providers=["CPUExecutionProvider"])',
        "metadata = session.get_modelmeta().custom_metadata_map",
        *(['classes = json.loads(metadata["classes"])'] if data.classes else []),
        f"x = np.zeros({shape}, np.float32)  # put your raw samples here",
        *USAGE[data.task].code,
        "```",
    ]
