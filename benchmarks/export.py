"""Exported models against eager torch: speed at batch 1 on one thread, size, and what calibration costs.

    python benchmarks/export.py --data FOLDER [--dir DIR] [--seconds 3] [--out FILE]

cnn1d is the HAPT job's, as trained. ResNet-18 has its starting weights and is calibrated on noise at 224 px, which
changes neither speed nor size. Torch runs the normalization, the model and the softmax under `inference_mode`, in the
quicker of its two memory formats. The files also work out their novelty, which torch is spared. The sides take turns,
and each time is the median CPU time of a call from Python. Sizes are against the float32 weights alone.
"""

import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import thread_time

import numpy as np
import torch

import report
import step_models
import workload
from fedge import Fleet, load_job, parse_job
from fedge_coordinator.lineage import stored_model
from fedge_coordinator.store import Store
from fedge_core.plan import unpack_program
from fedge_core.runtime import open_session
from fedge_learning.network import Network
from fedge_learning.predictor import Predictor
from fedge_learning.source import Source, importing
from report import Row

TURNS = 10
RESNET = {
    "name": "resnet18",
    "data": {"kind": "arrays", "shape": [3, 224, 224], "classes": list(range(step_models.CLASSES))},
    "model": {"name": f"{step_models.__file__}:resnet18", "engine": "torch"},
    "training": {"rounds": 0, "batch_size": 2, "method": "fedavg"},
    "export": {"tolerance": 100},
}


def resnet_run(folder: Path) -> Fleet:
    if not (data := folder / "noise" / "board").exists():
        data.mkdir(parents=True)
        x = np.random.default_rng(0).standard_normal((10, 3, 224, 224), np.float32)
        np.savez(data / "noise.npz", x=x, y=np.arange(10))
    (fleet := Fleet(folder / "resnet18")).simulate(parse_job(RESNET), data.parent, processes=1)
    return fleet


def medians(calls: dict[str, Callable[[], object]], seconds: float) -> dict[str, float]:
    times = {name: list[float]() for name in calls}
    for _ in range(TURNS):
        for name, call in calls.items():
            call()
            end = thread_time() + seconds / TURNS / len(calls)
            while (start := thread_time()) < end:
                call()
                times[name].append(thread_time() - start)
    return {name: statistics.median(each) for name, each in times.items()}


def rows_of(name: str, fleet: Fleet, seconds: float, held_out: tuple[np.ndarray, np.ndarray] | None) -> list[Row]:
    with Store(fleet.dir) as store:
        state = store.run().state
        blobs = store.blobs(state.number)
    values = {key: torch.tensor(v) for key, v in stored_model(state, unpack_program(blobs["program"]), blobs).items()}
    with importing(source := Source.read(Path(state.job.model.file)) if state.job.model.file else None):
        network = Network(state.job, source)
    x = network.front.examples(values, 1, torch.Generator().manual_seed(1))
    calls = {"torch": partial(Predictor(network, values).eval(), x)}
    if x.ndim == 4:
        last = Predictor(network, values).eval().to(memory_format=torch.channels_last)
        calls["channels last"] = partial(last, x.contiguous(memory_format=torch.channels_last))

    sizes, accuracies = {"torch": 4 * state.parameters}, {}
    for precision in "float32", "float16", "int8":
        options = {"int8": precision == "int8", "float16": precision == "float16"}
        content = fleet.export(fleet.dir / f"{precision}.onnx", **options).read_bytes()
        session, sizes[precision] = open_session(content), len(content)
        calls[precision] = partial(session.run, ["probabilities"], {"x": x.numpy()})
        if held_out:
            accuracies[precision] = float(np.mean(session.run(None, {"x": held_out[0]})[0].argmax(1) == held_out[1]))
    with torch.inference_mode():
        times = medians(calls, seconds)
    times["torch"] = min(times["torch"], times.pop("channels last", np.inf))
    return [
        {
            "model": name,
            "as": side,
            "ms": 1000 * times[side],
            "times_faster": times["torch"] / times[side],
            "bytes": size,
            "times_smaller": sizes["torch"] / size,
            "held_out_accuracy": accuracies.get(side),
        }
        for side, size in sizes.items()
    ]


def main() -> None:
    parser = report.parser(__doc__, workload.DATA)
    parser.add_argument("--dir", type=Path, help="keeps the two runs, so that they are made only once")
    parser.add_argument("--seconds", type=float, default=3, help="of timing, for each model")
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        folder, job = options.dir or Path(scratch), load_job(workload.JOB)
        status = (hapt := Fleet(folder / "hapt")).simulate(job, options.data)
        rows = rows_of("cnn1d", hapt, options.seconds, workload.held_out(options.data))
        rows += rows_of("ResNet-18", resnet_run(folder), options.seconds, None)
        with Store(hapt.dir) as store:
            spent, total = store.run().state.calibration.bytes, status.bytes_up + status.bytes_down
        seconds = status.seconds - hapt.history()[-1].seconds
        rows.append({"calibration_bytes": spent, "of": total, "simulated_seconds": seconds, "out_of": status.seconds})
    report.write("export", rows, options.out)


if __name__ == "__main__":
    main()
