"""Secure aggregation: its CPU time against Flower's SecAgg+, and its bytes and accuracy on HAPT.

    python benchmarks/masks.py cpu [--devices 100] [--weights 1000000] [--dropouts 0,10] [--out FILE]
    python benchmarks/masks.py hapt --data FOLDER [--seeds 3] [--out FILE]

CPU time is that of one round on one thread, from each device's float32 update to the mean: clipping and rounding, keys,
shares, masks and unmasking. Each side runs its own code for both ends in one process, and neither is charged for
training, transport or disk. Flower gets fedge's degree and threshold, and its defaults otherwise. Dropouts leave after
dealing their shares, which is the dearest time. Error is the distance from the exact mean over that mean's length; in a
run, fedge's devices carry it into their next update.

HAPT is simulated, and its bytes are those of every frame that devices send in the whole run, calibration included.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from time import process_time

import numpy as np
from nacl.public import PrivateKey

import environments
import loopback
import report
from fedge import load_job
from fedge_agent import masking
from fedge_agent.pledges import Masks
from fedge_agent.uploads import let_out
from fedge_coordinator.masking.circle import Circle, drawn
from fedge_core.codings import weight_codings
from fedge_core.job import Data, Job, Privacy, Wire
from fedge_core.masking.contents import Contents
from fedge_core.masking.graph import graph_of
from fedge_core.messages import Task
from fedge_core.plan import Plan, Program, Spec, Upload
from report import Row

NAME, MASKED = "model/weights", "privacy.secure_aggregation=true"


def update(device: int, weights: int) -> np.ndarray:
    return np.random.default_rng(device).standard_normal(weights, np.float32) / np.float32(weights**0.5)


def ours(devices: int, weights: int, dropouts: int, compression: str) -> Row:
    data, privacy = Data(kind="arrays", shape=(1,), classes=(0, 1)), Privacy(secure_aggregation=True)
    job = Job(name="masks", data=data, wire=Wire(compression=compression), privacy=privacy)
    plan = Plan((), (Upload(NAME, weight_codings(job, weights)[0], "mean", "update", "train"),))
    program = Program(job, None, (), {NAME: Spec((weights,), "float32")}, {"train": plan}, {}, {})
    keys, model = [PrivateKey.generate() for _ in range(devices)], {NAME: np.zeros(weights, np.float32)}
    masks, seconds, sent, bound = [Masks()] * devices, Counter(), Counter(), 1.01

    began, contents = process_time(), Contents(program, "train", devices, 1, bound)
    circle = Circle(
        drawn({str(number): bytes(key.public_key) for number, key in enumerate(keys)}, 3), contents.sections
    )
    for step in "keys", "input", "shares":
        for number in range(0 if step == "keys" else dropouts, devices):
            terms, attached = circle.question(str(number))
            start = process_time()
            values = {NAME: update(number, weights)} if step == "keys" else {}
            middle = process_time()
            if step == "keys":
                task = Task(1, None, 1, 1, 1, "train", 0, {}, 0, bytes(32), None, bytes(32), masking=terms)
                own = Contents(program, "train", devices, 1, bound)
                plain, _ = let_out(program, plan, values, {"train": 1000}, model, {}, None, bound=bound, contents=own)
                masks[number], answer = masking.deal(masks[number], task, plain, bytes(keys[number]))
            else:
                masks[number], answer = masking.answer(masks[number], terms, attached)
            seconds[number] += process_time() - middle
            seconds["training"] += middle - start
            sent[number] += len(answer)
            circle.take(str(number), answer)
        if step != "shares":
            circle.go_on()
    mean = contents.decode(circle.open(), model).totals[NAME]
    server = process_time() - began - seconds.total()

    exact = sum(update(number, weights) for number in range(dropouts, devices)) / (devices - dropouts)
    found = {"device": statistics.mean(seconds[number] for number in range(dropouts, devices)), "server": server}
    return found | {"bytes": sent[devices - 1], "error": float(np.linalg.norm(mean - exact) / np.linalg.norm(exact))}


def flowers(devices: int, weights: int, dropouts: int) -> Row:
    python, graph = environments.python_of("flower"), graph_of(devices)
    script = environments.ROOT / "benchmarks" / "flower_side" / "masks.py"
    with tempfile.TemporaryDirectory() as home:
        command = [python, script, *map(str, (devices, weights, graph.degree + 1, graph.threshold, dropouts))]
        return json.loads(
            subprocess.check_output(command, env=os.environ | loopback.flower_variables(python, Path(home)))
        )


def cpu_rows(devices: int, weights: int, dropouts: int) -> list[Row]:
    found = {
        "fedge": ours(devices, weights, dropouts, "auto"),
        "fedge, uncompressed": ours(devices, weights, dropouts, "none"),
        "Flower, SecAgg+": (peer := flowers(devices, weights, dropouts)),
    }
    return [
        {"contender": name, "dropouts": dropouts, "device_seconds": each["device"], "server_seconds": each["server"]}
        | {f"{side}_times_less": peer[side] / each[side] for side in ("device", "server")}
        | {"bytes_up_each": each["bytes"], "error": each["error"]}
        for name, each in found.items()
    ]


def hapt_rows(folder: Path, data: Path, seeds: int) -> list[Row]:
    import torch  # which the other table has no use for

    import workload

    torch.set_num_threads(1)
    rows = []
    for name, settings in {"masked": [MASKED], "plain": []}.items():
        found = []
        for seed in range(seeds):
            fleet = workload.new_fleet(folder / f"{name}{seed}")
            status = fleet.simulate(load_job(workload.JOB, [*settings, f"seed={seed}"]), data, processes=1)
            float32 = 4 * status.parameters * sum(map(len, workload.cohorts_of(fleet)))
            found.append(
                (100 * status.holdout["accuracy"], status.bytes_up, status.bytes_down, float32 / status.bytes_up)
            )
            print(name, seed, found[-1], file=sys.stderr)
        accuracy, up, down, ratio = map(statistics.mean, zip(*found, strict=True))
        rows.append({"run": name, "holdout_percent": accuracy, "bytes_up": up, "bytes_down": down})
        rows[-1] |= {"times_less_than_float32_up": ratio, "seeds": found}
    return rows


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("table", choices=("cpu", "hapt"))
    parser.add_argument("--data", type=Path, help="what examples/hapt prepares")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--devices", type=int, default=100)
    parser.add_argument("--weights", type=int, default=10**6)
    parser.add_argument("--dropouts", default="0,10")
    arguments = parser.parse_args()
    if arguments.table == "cpu":
        loopback.isolate("flower")
        counts = map(int, arguments.dropouts.split(","))
        rows = [row for count in counts for row in cpu_rows(arguments.devices, arguments.weights, count)]
    elif not arguments.data:
        parser.error("hapt needs --data")
    else:
        with tempfile.TemporaryDirectory() as folder:
            rows = hapt_rows(Path(folder), arguments.data, arguments.seeds)
    report.write(f"masks-{arguments.table}", rows, arguments.out, peer=environments.FLOWER)


if __name__ == "__main__":
    main()
