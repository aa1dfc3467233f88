"""What the simulator costs: per core against torch, over several processes, and as the fleet grows.

speed   CPU time for each update, in one process on one thread, with all that the simulator does: coding, encryption,
        the coordinator and both sides' disks. After each of its rounds, a loop in torch trains the same devices with
        the same model, batches, clipping, validation and weighted mean, on tensors that are already cut and
        normalized. "plain" is the model as written, with torch.optim.SGD. "tuned" is the faster of two others: with
        the update written out in torch._foreach calls, and with that and channels-last convolutions.
        The first three rounds are left out.
cores   Wall time of HAPT's rounds after the third, with all 21 devices in each, on links of three kinds.
fleet   MNIST, dealt to more and more devices with 32 samples each; 5 rounds of 100, in one process. Memory is that
        process's peak resident size.
"""

import os
import resource
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic, process_time

import tomllib
import torch
from torch import Tensor, nn

import datasets
import report
from environments import ALLOCATOR
from fedge import Fleet, Job, parse_job
from fedge_learning.choice import settled
from fedge_learning.network import Network
from fedge_sim.fleet import Board
from fedge_sim.simulation import boards_in
from step import over_one_row

WARM_UP = 3  # rounds


def laid_out(name: str, data: Path, scratch: Path, **sections: dict) -> tuple[Job, Path]:
    if name == "hapt":
        table, folder = tomllib.loads(datasets.HAPT_JOB.read_text()), data / "hapt"
    else:
        table, folder = datasets.mnist_fleet(data / "mnist", scratch / "data", iid=True), scratch / "data"
    return parse_job(datasets.merged(table, sections)), folder


class TorchLoop:
    """Federated averaging as one would write it for a single process."""

    def __init__(self, job: Job, boards: Mapping[str, Board], style: str) -> None:
        self._job, self._training, self._boards, self._style = job, settled(job).training, boards, style
        module = Network(job, None).module
        if style == "channels-last":
            module = nn.Sequential(*map(over_one_row, module)).to(memory_format=torch.channels_last)
        self._module, self._weights = module, deepcopy(module.state_dict())
        self._velocity = {name: torch.zeros_like(value) for name, value in self._weights.items()}
        self._optimizer = torch.optim.SGD(module.parameters(), self._training.lr)

    def round(self, cohort: tuple[str, ...]) -> float:
        """Its CPU seconds."""
        samples = [(self._tensors(name, "train"), self._tensors(name, "validation")) for name in cohort]
        began, everyone = process_time(), sum(len(y) for (_, y), _ in samples)
        mean = {name: torch.zeros_like(value) for name, value in self._weights.items()}
        for train, (x, y) in samples:
            self._module.load_state_dict(self._weights)
            with torch.no_grad():
                scores = self._module(self._shaped(x))
                float(nn.functional.cross_entropy(scores, y)), int((scores.argmax(1) == y).sum())
            self._train(*train)
            for name, value in self._module.state_dict().items():
                mean[name].add_(value, alpha=len(train[1]) / everyone)
        for name, value in self._weights.items():
            value += self._velocity[name].mul_(self._training.server_momentum).add_(mean[name] - value)
        return process_time() - began

    def _train(self, x: Tensor, y: Tensor) -> None:
        training, weights = self._training, list(self._module.parameters())
        for batch in torch.randperm(len(y)).split(training.batch_size):
            loss = nn.functional.cross_entropy(self._module(self._shaped(x[batch])), y[batch])
            if self._style == "plain":
                self._optimizer.zero_grad()
                loss.backward()
                nn.utils.clip_grad_norm_(weights, training.clip)
                self._optimizer.step()
                continue
            gradients = torch.autograd.grad(loss, weights)
            with torch.no_grad():
                norm = float(torch.stack(torch._foreach_norm(gradients)).norm())
                torch._foreach_add_(weights, gradients, alpha=-training.lr * min(1.0, training.clip / (norm + 1e-6)))

    def _shaped(self, x: Tensor) -> Tensor:
        return x[:, :, None].contiguous(memory_format=torch.channels_last) if self._style == "channels-last" else x

    def _tensors(self, name: str, split: str) -> tuple[Tensor, Tensor]:
        samples = getattr(self._boards[name].source.dataset(self._job.data, self._job.evaluation.validation), split)
        x, y = datasets.arrays(samples)
        return torch.from_numpy((x - x.mean()) / x.std()), torch.from_numpy(y)


def speed(data: Path, name: str, compression: str, rounds: int) -> report.Row:
    torch.set_num_threads(1)
    with TemporaryDirectory() as scratch:
        sections = {"training": {"rounds": WARM_UP + rounds}, "wire": {"compression": compression}}
        job, folder = laid_out(name, data, Path(scratch), **sections)
        boards, styles = boards_in(folder, job)[0], ["plain", "foreach", *["channels-last"] * (name == "hapt")]
        loops = {style: TorchLoop(job, boards, style) for style in styles}
        seconds, updates, since = defaultdict[str, float](float), 0, 0.0

        def watcher(_, entries) -> None:
            nonlocal updates, since
            for entry in (entry for entry in entries if entry.kind == "train"):
                took = {"fedge": process_time() - since}
                took |= {style: loop.round(entry.counted) for style, loop in loops.items()}
                if entry.round > WARM_UP:
                    updates += len(entry.counted)
                    for who, spent in took.items():
                        seconds[who] += spent
                since = process_time()

        Fleet(Path(scratch, "fleet")).simulate(job, folder, watcher=watcher, processes=1)
    ours, plain, tuned = seconds["fedge"], seconds["plain"], min(seconds[style] for style in styles)
    rates = {"fedge": updates / ours, "plain_torch": updates / plain, "tuned_torch": updates / tuned}
    row = {"job": name, "compression": compression} | {f"{who}_updates_a_second": rate for who, rate in rates.items()}
    return row | {"times_plain": plain / ours, "times_tuned": tuned / ours}


def cores(data: Path, processes: int, rounds: int) -> report.Row:
    with TemporaryDirectory() as scratch:
        training = {"rounds": WARM_UP + rounds, "devices_per_round": 21}
        links = {"link": {"wifi": 1, "lte": 1, "lte-m": 1}}
        job, folder = laid_out("hapt", data, Path(scratch), training=training, simulation=links)
        fleet, ends = Fleet(Path(scratch, "fleet")), []

        def watcher(_, entries) -> None:
            ends.extend((monotonic(), len(entry.counted)) for entry in entries if entry.kind == "train")

        status = fleet.simulate(job, folder, watcher=watcher, processes=processes)
    rate = sum(updates for _, updates in ends[WARM_UP:]) / (ends[-1][0] - ends[WARM_UP - 1][0])
    return {"processes": processes, "updates_a_second": rate, "model": status.model_sha256[:12]}


def fleet(data: Path, devices: int, cohort: int, rounds: int) -> report.Row:
    with TemporaryDirectory() as scratch:
        training = {"rounds": rounds, "devices_per_round": cohort, "min_devices": devices}
        simulation = {"partition": "dirichlet", "devices": devices, "samples": 32}
        job, folder = laid_out("mnist", data, Path(scratch), training=training, simulation=simulation)
        began, marks = process_time(), {}

        def watcher(state, entries) -> None:
            if state.started:
                marks.setdefault("joined", process_time())
            marks.update(((entry.kind, entry.round), process_time()) for entry in entries)

        status = Fleet(Path(scratch, "fleet")).simulate(job, folder, watcher=watcher, processes=1)
        disk = sum(path.stat().st_size for path in Path(scratch, "fleet").glob("*.db"))
    assert status.state == "done", status.detail
    return {
        "devices": devices,
        "cohort": cohort,
        "peak_mib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        "cpu_seconds_to_join": marks["joined"] - began,
        "cpu_seconds_a_round": (marks["train", rounds] - marks["score", 0]) / rounds,
        "cpu_seconds_in_all": process_time() - began,
        "disk_mb": disk / 1e6,
    }


def apart(function: Callable[..., report.Row], *values: object) -> report.Row:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *values).result()


def main() -> None:
    parser = report.parser(__doc__, "a folder that holds hapt/ and mnist/")
    parser.add_argument("--parts", nargs="+", choices=["speed", "cores", "fleet"], default=["speed", "cores", "fleet"])
    parser.add_argument("--rounds", type=int, default=8, help="that are timed for speed and cores")
    parser.add_argument("--devices", type=int, nargs="+", default=[1000, 10_000, 100_000])
    given, rows = parser.parse_args(), []
    os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    if "fleet" in given.parts:
        rows += [apart(fleet, given.data, devices, 100, 5) for devices in given.devices]
    if "cores" in given.parts:
        rows += [apart(cores, given.data, count, given.rounds) for count in sorted({1, 2, os.cpu_count()})]
    if "speed" in given.parts:
        os.environ |= ALLOCATOR
        for name, compression in ("hapt", "auto"), ("hapt", "none"), ("mnist", "auto"), ("mnist", "none"):
            rows.append(apart(speed, given.data, name, compression, given.rounds))
    report.write("simulator", rows, given.out)


if __name__ == "__main__":
    main()
