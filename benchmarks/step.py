"""Times fedge's compiled training step against a plain torch training loop, on one thread.

    python benchmarks/step.py [--models cnn1d,gru] [--sizes usual] [--seconds 3] [--out FILE]

A step is the forward pass, cross-entropy, the backward pass and SGD with momentum. Both sides train the same model
on the same data, in alternating bursts, and the figure is the median CPU time of a step. torch is credited with
the fastest of its forms: each of SGD's three implementations, and for images both memory formats.
"""

import argparse
import ctypes
import itertools
import json
import platform
import statistics
import time
from collections.abc import Callable
from copy import deepcopy
from pathlib import Path

import numpy as np
import torch
from rich.console import Console
from rich.table import Table
from torch import Tensor, nn

import step_models
from fedge_core.job import Data, Job, Model, Training
from fedge_core.packing import compress
from fedge_core.runtime import onnxruntime, open_session
from fedge_export.compiler import compile_function
from fedge_learning.network import Function, Network
from fedge_learning.source import Source
from fedge_learning.step import optimizer_state, training_step

LR, MOMENTUM = 0.001, 0.9
BATCHES = 8  # with random labels, so that the loss stays high and gradients never become subnormal
BURST = 0.05  # seconds

Step = Callable[[], None]
Batches = list[tuple[Tensor, Tensor]]


def prepare(size: str, name: str) -> tuple[nn.Module, Function, dict[str, Tensor], Batches]:
    """The model, the step that a job would compile for it, that step's tensors, and data."""
    torch.manual_seed(0)
    shape = step_models.SIZES[size][name].batch
    job = Job(
        name=name,
        data=Data(kind="arrays", shape=shape[1:], classes=tuple(range(step_models.CLASSES))),
        model=Model(name="step_models.py:build", args={"size": size, "name": name}),
        training=Training(batch_size=shape[0], momentum=MOMENTUM),
    )
    network = Network(job, Source.read(Path(step_models.__file__)))
    batches = [(torch.randn(shape), torch.randint(step_models.CLASSES, shape[:1])) for _ in range(BATCHES)]
    tensors = network.tensors() | optimizer_state(network, job.training)
    tensors |= {"batch/x": batches[0][0], "batch/y": batches[0][1]}
    tensors |= {"hyper/lr": torch.tensor(LR), "hyper/momentum": torch.tensor(MOMENTUM)}
    return network.module, training_step(network, job.training), tensors, batches


def compiled_step(graph: bytes, tensors: dict[str, Tensor], batches: Batches) -> Step:
    session = open_session(graph)
    state = {item.name: tensors[item.name].numpy() for item in session.get_inputs()}
    outputs = [item.name for item in session.get_outputs()]
    names = [output.removeprefix("next/") for output in outputs]
    data = itertools.cycle([(x.numpy(), y.numpy()) for x, y in batches])

    def step() -> None:
        state["batch/x"], state["batch/y"] = next(data)
        state.update(zip(names, session.run(outputs, state), strict=True))

    return step


def eager_step(module: nn.Module, batches: Batches, implementation: str, layout: torch.memory_format) -> Step:
    module = deepcopy(module).train().to(memory_format=layout)
    options = {"foreach": False} if implementation == "loop" else {implementation: True}
    optimizer = torch.optim.SGD(module.parameters(), LR, MOMENTUM, **options)
    data = itertools.cycle([(x.contiguous(memory_format=layout), y) for x, y in batches])

    def step() -> None:
        x, y = next(data)
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(x), y).backward()
        optimizer.step()

    return step


def median_times(steps: dict[str, Step], seconds: float) -> dict[str, float]:
    """Milliseconds of CPU time for each kind of step, from about `seconds` of each."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    for step in [*steps.values()] * 3:
        step()
    while min(map(sum, times.values())) < seconds and max(map(sum, times.values())) < 2 * seconds:
        for name, step in steps.items():
            step()  # Refills the caches after the other side's burst.
            end = time.process_time() + BURST
            while (start := time.process_time()) < end:
                step()
                times[name].append(time.process_time() - start)
    return {name: 1000 * statistics.median(samples) for name, samples in times.items()}


def measure(size: str, name: str, seconds: float) -> dict:
    module, function, tensors, batches = prepare(size, name)
    start = time.process_time()
    graph = compile_function(function, tensors)
    compile_seconds = time.process_time() - start

    layouts = [torch.contiguous_format] + [torch.channels_last] * (batches[0][0].dim() == 4)
    forms = {
        f"{implementation}, {str(layout).removeprefix('torch.')}": eager_step(module, batches, implementation, layout)
        for implementation, layout in itertools.product(("loop", "foreach", "fused"), layouts)
    }
    trials = median_times(forms, seconds / 10)
    fastest = min(trials, key=trials.get)
    times = median_times({"torch": forms[fastest], "fedge": compiled_step(graph, tensors, batches)}, seconds)
    return {
        "size": size,
        "model": name,
        "batch": list(batches[0][0].shape),
        "parameters": sum(parameter.numel() for parameter in module.parameters()),
        "torch_form": fastest,
        "torch_forms_ms": trials,
        "torch_ms": times["torch"],
        "fedge_ms": times["fedge"],
        "speedup": times["torch"] / times["fedge"],
        "compile_s": compile_seconds,
        "graph_bytes": len(compress(graph, level=19)),
    }


def keep_freed_memory() -> None:
    """By default glibc may hand torch's buffers back to the kernel after every step, which slows torch by a third."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(trim_threshold, 1 << 30)
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", default=",".join(step_models.SIZES["usual"]))
    parser.add_argument("--sizes", default=",".join(step_models.SIZES))
    parser.add_argument("--seconds", type=float, default=3, help="of timing for each side of each row")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "results" / "step.json")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()

    rows, means = [], {}
    table = Table("size", "model", "batch", "torch ms", "fedge ms", "speedup", "compile s", "graph kB", "torch's form")
    for size in arguments.sizes.split(","):
        found = [measure(size, name, arguments.seconds) for name in arguments.models.split(",")]
        for row in found:
            figures = [row[key] for key in ("torch_ms", "fedge_ms", "speedup", "compile_s")] + [
                row["graph_bytes"] / 1e3
            ]
            table.add_row(size, row["model"], str(row["batch"]), *(f"{x:.2f}" for x in figures), row["torch_form"])
        means[size] = statistics.geometric_mean(row["speedup"] for row in found)
        table.add_row(size, "geometric mean", "", "", "", f"{means[size]:.2f}", end_section=True)
        rows += found
    Console(width=150).print(table)

    versions = {"torch": torch.__version__, "onnxruntime": onnxruntime.__version__, "numpy": np.__version__}
    result = {"machine": platform.machine(), "versions": versions, "geometric_mean": means, "rows": rows}
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(json.dumps(result, indent=2) + "\n")


if __name__ == "__main__":
    main()
