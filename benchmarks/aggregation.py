"""Decoding and aggregating 50 updates of a ResNet-18 (11M parameters): time and peak memory, against Flower.

    python benchmarks/aggregation.py --data FOLDER [--repeats 3] [--out FILE]

A real update is one epoch of clipped SGD on a HAPT subject's windows, folded into 64 by 64 images. fedge's coding
adapts to its input, so Gaussian noise is measured too. A few distinct updates take turns, each read afresh from disk.

Each trial is a fresh process with one thread. It times the work from the serialized tensors to the new mean: reading
them in is left out, as are fedge's envelope and Flower's protobuf, and what each then does with the mean (fedge codes
a patch and stores it). fedge adds each update as it comes; Flower's
interfaces take them all at once. Flower is credited with its fastest aggregation on each path, which is FedAvg's.
Error is the distance from the exact mean change, over that change's length. In a run, fedge's devices carry what their
coding left out into their next update.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace
from torch import nn

import environments
import fleets
import loopback
import report
import step_models
import workload
from fedge_agent.batches import shuffled
from fedge_agent.uploads import let_out
from fedge_core.job import Data, Job, Model, Training, Wire
from fedge_core.plan import Plan, Program, pack_program
from fedge_core.tensors import Tensors, layout_of
from fedge_learning import rounds
from fedge_learning.choice import settled
from fedge_learning.network import MODEL, Network
from fedge_learning.source import Source
from report import Row

UPDATES, DISTINCT, SAMPLES, SIDE = 50, 5, 300, 64
JOB = settled(
    Job(
        name="aggregation",
        data=Data(kind="arrays", shape=(3, SIDE, SIDE), classes=tuple(range(step_models.CLASSES))),
        model=Model(name="step_models.py:resnet18"),
        training=Training(),
    )
)
FLOAT32 = "fedge, uncompressed"
CODINGS = {fleets.FEDGE: "auto", FLOAT32: "none"}
TRIALS = [
    (fleets.FEDGE, "real", UPDATES),
    (fleets.FEDGE, "noise", UPDATES),
    (FLOAT32, "real", UPDATES),
    (fleets.LEGACY, "real", UPDATES),
    (fleets.MESSAGES, "real", UPDATES),
    (fleets.FEDGE, "real", 10),
    (fleets.FEDGE, "real", 200),
]


def trained(network: Network, start: Tensors, data: Path) -> Iterator[Tensors]:
    """Devices' models after a round."""
    training, random = JOB.training, np.random.default_rng(0)
    for name in workload.typical(data, DISTINCT):
        module = network.with_values({key: torch.tensor(value) for key, value in start.items()}).train()
        optimizer = torch.optim.SGD(module.parameters(), training.lr)
        samples, size = workload.datasets(data)[name].train, training.batch_size
        for batch in islice(shuffled(samples, size, 1, random), -(-len(samples) // size)):
            images = nn.functional.interpolate(torch.tensor(batch["batch/x"]).reshape(-1, 3, 16, 16), SIDE)
            optimizer.zero_grad()
            nn.functional.cross_entropy(module(images), torch.tensor(batch["batch/y"])).backward()
            nn.utils.clip_grad_norm_(module.parameters(), training.clip)
            optimizer.step()
        values = module.state_dict()
        yield {key: values[key.removeprefix(MODEL)].numpy() for key in start}


def prepare(folder: Path, data: Path) -> tuple[Tensors, dict[str, np.ndarray]]:
    """Write each contender's updates. Returns the trained weights at the start, and their exact mean of each kind."""
    torch.manual_seed(0)
    network, random = Network(JOB, Source.read(Path(step_models.__file__))), np.random.default_rng(0)
    start = {name: value.numpy() for name, value in network.tensors().items() if name.startswith(MODEL)}
    weights = {name: start[name] for name in network.trained}
    np.savez(folder / "start.npz", **start)

    def noisy(model: Tensors) -> Tensors:
        noise = {name: random.standard_normal(value.shape, np.float32) for name, value in weights.items()}
        return model | {name: value + 1e-3 * noise[name] for name, value in weights.items()}

    models = {"real": list(trained(network, start, data))}
    models["noise"] = list(map(noisy, models["real"]))
    for number, model in enumerate(models["real"]):
        np.savez(folder / f"flower-real-{number}.npz", **model)
    for kind, compression in {(kind, CODINGS[name]) for name, kind, _ in TRIALS if name in CODINGS}:
        job = replace(JOB, wire=Wire(compression=compression))
        plan = Plan((), rounds.device(network, job).uploads)
        program = Program(
            job=job, source=None, behaviour=(), layout=layout_of(start), plans={"train": plan}, downlink={}, graphs={}
        )
        (folder / f"{compression}-{kind}.program").write_bytes(pack_program(program))
        for number, model in enumerate(models[kind]):
            coded, _ = let_out(program, plan, dict(model), {"train": SAMPLES}, start, {}, np.random.default_rng(number))
            (folder / f"{compression}-{kind}-{number}").write_bytes(coded)
    return weights, {kind: sum(flat(model, weights) for model in some) / DISTINCT for kind, some in models.items()}


def flat(model: Tensors, weights: Tensors) -> np.ndarray:
    return np.concatenate([model[name].ravel() for name in weights], dtype=np.float64)


def trial(folder: Path, name: str, kind: str, updates: int) -> Row:
    if name in CODINGS:
        command = [sys.executable, fleets.HERE / "fedge_side" / "aggregate.py", f"{CODINGS[name]}-{kind}"]
        variables = {"OPENBLAS_NUM_THREADS": "1"}  # as the coordinator limits itself
    else:
        python = environments.python_of("flower")
        command = [python, fleets.FLOWER_SIDE / "aggregate.py", "legacy" if name == fleets.LEGACY else "messages"]
        variables = loopback.flower_variables(python, folder)
    command += map(str, (updates, DISTINCT, SAMPLES))
    found = json.loads(subprocess.check_output(command, cwd=folder, env=os.environ | variables))
    return found | {"peak_mib": int(found.pop("status").split("VmHWM:")[1].split()[0]) / 1024}


def main() -> None:
    parser = report.parser(__doc__, workload.DATA)
    parser.add_argument("--repeats", type=int, default=3, help="trials of each row, whose median is reported")
    arguments = parser.parse_args()
    loopback.isolate("flower")
    torch.set_num_threads(1)

    rows = []
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        weights, exact = prepare(folder, arguments.data)
        os.sync()  # or the disk would still be busy during the first trials
        for name, kind, updates in TRIALS:
            found = [trial(folder, name, kind, updates) for _ in range(arguments.repeats)]
            miss = flat(np.load(folder / "mean.npz"), weights) - exact[kind]
            row = {"contender": name, "input": kind, "updates": updates}
            row |= {key: statistics.median(each[key] for each in found) for key in found[0]}
            row["error"] = float(np.linalg.norm(miss) / np.linalg.norm(exact[kind] - flat(weights, weights)))
            rows.append(row | {"trials": found})
    for row in rows:
        row["time_times_fedge"] = row["seconds"] / rows[0]["seconds"]
        row["memory_times_fedge"] = row["peak_mib"] / rows[0]["peak_mib"]
    parameters = sum(value.size for value in weights.values())
    report.write("aggregation", rows, arguments.out, peer=environments.FLOWER, parameters=parameters)


if __name__ == "__main__":
    main()
