"""Times a step of DP-SGD on fedge's agent against Opacus, on one thread. It needs `pip install opacus`.

    python benchmarks/private_step.py [--seconds 3] [--out FILE]

A step takes 256 samples, clips each one's gradient, adds noise to the sum, and applies it. The samples go through
in batches, whose size sets the memory that it takes. The figure is the median CPU time. Opacus is credited with the
fastest of its modes. Its noise comes from torch's seeded generator, and fedge's from the operating system's.
"""

import warnings
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import numpy as np
import opacus
import torch
from torch.utils.data import DataLoader, TensorDataset

import report
from fedge import parse_job
from fedge_agent.data.samples import Samples
from fedge_agent.onnx_engine import OnnxEngine
from fedge_agent.private import Spending
from fedge_coordinator.programs.drafts import Draft
from fedge_core.account import CLIPPED_SUM, NOISY_MEAN, Account, Budget
from fedge_core.job import Job
from fedge_core.plan import Form
from fedge_learning.choice import settled
from fedge_learning.network import Network
from step import Step, keep_freed_memory, median_times

LOT, CLASSES, LR = 256, 10, 1e-4
MODELS = {
    "summary": ((6, 128), {}),
    "cnn1d": ((6, 128), {"widths": [32, 48, 64, 96]}),
    "cnn2d": ((1, 28, 28), {"widths": [16, 32, 64]}),
    "mlp": ((784,), {"hidden": [200, 200]}),
}


def fedge_step(job: Job, network: Network, x: torch.Tensor, y: torch.Tensor) -> Step:
    with TemporaryDirectory() as cache:
        program = Draft(network, job, None, Form()).program(Path(cache))
    engine, noise = OnnxEngine(), np.random.default_rng(0)
    engine.load(program)
    state = {name: np.zeros(spec.shape, spec.dtype) for name, spec in program.layout.items()}
    state |= {name: value.numpy() for name, value in network.tensors().items()}
    state |= {"hyper/lr": np.array(LR, np.float32), "hyper/clip": np.array(1, np.float32)}
    budget = Budget(1, Account(0, LOT, 0.0, multiplier=1.0, planned=10**9))
    work = SimpleNamespace(task=SimpleNamespace(budget=budget), account=None)
    spending = Spending(job, work, Samples([x.numpy()], np.arange(LOT), y.numpy()))

    def gather(batch: dict) -> np.ndarray:
        return engine.run("gather", state | batch, noise)[CLIPPED_SUM]

    means = spending.steps(gather, len(state[CLIPPED_SUM]), 10**9)
    return lambda: state.update(engine.run("apply", state | {NOISY_MEAN: next(means)}, noise))


def opacus_step(module: torch.nn.Module, x: torch.Tensor, y: torch.Tensor, mode: str, batch: int) -> Step:
    module, loss = deepcopy(module).train(), torch.nn.CrossEntropyLoss()
    module, optimizer, *more = opacus.PrivacyEngine().make_private(
        module=module,
        optimizer=torch.optim.SGD(module.parameters(), LR),
        criterion=loss,
        data_loader=DataLoader(TensorDataset(x, y), LOT),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        grad_sample_mode=mode,
    )
    loss = more[0] if mode == "ghost" else loss

    def step() -> None:
        for start in range(0, LOT, batch):
            optimizer.signal_skip_step(start + batch < LOT)
            loss(module(x[start : start + batch]), y[start : start + batch]).backward()
            optimizer.step()
            optimizer.zero_grad()

    return step


def measure(name: str, batch: int, seconds: float) -> dict:
    shape, args = MODELS[name]
    table = {
        "name": name,
        "data": {"kind": "arrays", "shape": shape, "classes": [*range(CLASSES)]},
        "model": {"name": name, "args": args},
        "training": {"batch_size": batch},
        "privacy": {"epsilon": 8, "unit": "sample"},
    }
    job = settled(parse_job(table))
    network, x, y = Network(job, None), torch.randn(LOT, *shape), torch.randint(CLASSES, (LOT,))
    modes = {mode: opacus_step(network.module, x, y, mode, batch) for mode in ("hooks", "ew", "ghost")}
    trials = median_times(modes, seconds / 10)
    fastest = min(trials, key=trials.get)
    times = median_times({"opacus": modes[fastest], "fedge": fedge_step(job, network, x, y)}, seconds)
    return {
        "model": name,
        "parameters": sum(parameter.numel() for parameter in network.module.parameters()),
        "batch": batch,
        "opacus_mode": fastest,
        "opacus_modes_ms": trials,
        "opacus_ms": times["opacus"],
        "fedge_ms": times["fedge"],
        "speedup": times["opacus"] / times["fedge"],
    }


def main() -> None:
    parser = report.parser(__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="of timing for each side of each row")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    keep_freed_memory()
    warnings.simplefilter("ignore")
    rows = [measure(name, batch, arguments.seconds) for name in MODELS for batch in (32, LOT)]
    report.write("private_step", rows, arguments.out, opacus=opacus.__version__)


if __name__ == "__main__":
    main()
