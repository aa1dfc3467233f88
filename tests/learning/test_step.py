"""Compiled steps, as the agent runs them, against the training loop that anyone would write in torch."""

from copy import deepcopy

import numpy as np
import pytest
import torch

import toys
from fedge_agent.onnx_engine import OnnxEngine
from fedge_coordinator.programs.preparation import prepare
from fedge_core import tensors
from fedge_core.plan import GLOBAL, LOCAL, unpack_program
from fedge_learning.learner import JobLearner
from fedge_learning.models import build
from fedge_learning.network import Network
from fedge_learning.torch_engine import TorchEngine

SERIES = {"channels": list("abcdef"), "window": 64}
IMAGES = {"kind": "arrays", "shape": [3, 18, 14], "channels": [], "window": None, "stride": None}
SGD = {"method": "fedavgm", "clip": 5.0, "lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}
CASES = {
    "mlp": ("mlp", {}, SERIES, SGD),
    "mlp, plain sgd": ("mlp", {}, IMAGES, {"method": "fedavg"}),
    "mlp, adamw": ("mlp", {"hidden": [16]}, SERIES, {"optimizer": "adamw", "lr": 0.01, "weight_decay": 0.1}),
    "cnn1d": ("cnn1d", {}, SERIES, SGD),
    "cnn1d, batch norm": ("cnn1d", {"batch_norm": True}, SERIES, SGD),
    "cnn1d, long window": ("cnn1d", {"widths": [8, 8]}, SERIES | {"window": 700}, SGD),
    "cnn2d": ("cnn2d", {}, IMAGES, SGD),
    "cnn2d, batch norm": ("cnn2d", {"batch_norm": True}, IMAGES, SGD),
    "cnn2d, level": ("cnn2d", {"level": True}, IMAGES, SGD),
    "cnn2d on a series": ("cnn2d", {"widths": [4, 4, 4, 4]}, SERIES, SGD),
}


@pytest.mark.parametrize("case", CASES)
def test_five_steps_match_a_plain_torch_loop_on_both_engines(case, tmp_path):
    name, args, data, training = CASES[case]
    job = toys.job(model={"name": name, "args": args}, data=data, training=training | {"batch_size": 8})
    state, blobs = prepare(job, None, tmp_path)
    program, settings = unpack_program(blobs["program"]), state.job.training
    start = tensors.from_bytes(blobs["model"], program.tensors(GLOBAL))
    random = np.random.default_rng(0)
    batches = [(random.standard_normal((8, *job.data.sample_shape), "f"), random.integers(3, size=8)) for _ in range(5)]

    module = build(job, None)
    module.load_state_dict({key: torch.tensor(start["model/" + key]) for key in module.state_dict()})
    before = deepcopy(module.state_dict())
    if settings.optimizer == "adamw":
        optimizer = torch.optim.AdamW(module.parameters(), settings.lr, weight_decay=settings.weight_decay)
    else:
        optimizer = torch.optim.SGD(module.parameters(), settings.lr, settings.momentum, 0, settings.weight_decay)
    for x, y in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(torch.tensor(x)), torch.tensor(y)).backward()
        if settings.clip:
            torch.nn.utils.clip_grad_norm_(module.parameters(), settings.clip)
        optimizer.step()

    for engine in OnnxEngine(), TorchEngine(None):
        engine.load(program)
        held = tensors.zeros(program.tensors(LOCAL)) | start
        held |= {"hyper/" + key: np.array(value, "f") for key, value in JobLearner(state.job, True).hyper(1).items()}
        for x, y in batches:
            held |= engine.run("step", held | {"batch/x": x, "batch/y": y}, random)
        for key, expected in module.state_dict().items():
            found, moved = engine.fetch(held["model/" + key]), (expected - before[key]).double().norm().item()
            assert found.dtype == expected.numpy().dtype
            assert moved > 0
            assert np.linalg.norm(found - expected.numpy()) < 0.002 * moved, key


@pytest.mark.parametrize("channels", [1, 6, 16])
@pytest.mark.parametrize("window", [1, 3, 128, 2048])
def test_cnn1d_takes_any_window_and_stays_under_100k_parameters(channels, window):
    job = toys.job(model={"args": {}}, data={"channels": [f"c{i}" for i in range(channels)], "window": window})
    assert sum(weight.numel() for weight in Network(job, None).module.parameters()) < 100_000
