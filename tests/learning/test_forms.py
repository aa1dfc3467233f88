"""Runs in which devices are given cut-down forms of the model, against HeteroFL written plainly."""

from hashlib import sha256

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, linear

import toys
from fedge import FedgeError, Fleet
from fedge_agent.onnx_engine import OnnxEngine
from fedge_coordinator.programs.ladder import Ladder
from fedge_coordinator.programs.preparation import prepare
from fedge_coordinator.programs.variants import Variant, Variants
from fedge_core.plan import Form, corner, pack_program
from fedge_core.tensors import generator
from fedge_learning.torch_engine import TorchEngine
from fedge_sim.boards import BOARDS

BOARD_OF = {"d0": "pi-zero-2w", "d1": "pi-5", "d2": "pi-4"}
GROUPS = {"groups": [{"names": [name], "board": board} for name, board in BOARD_OF.items()]}
EXACT = {"compression": "none"}
MLP = {"name": "mlp", "args": {"hidden": [12, 8]}}
FIRST_LAYER = ("model/1.weight", "model/1.bias")
ENGINES = {"onnx": OnnxEngine, "torch": lambda: TorchEngine(None)}


@pytest.fixture
def run_with(tmp_path, waves, monkeypatch):
    """Runs a job in which d0 and d1 are given these forms, whatever their memory."""

    def run(forms, folder="fleet", **sections):
        job = toys.job(simulation=GROUPS, **sections)
        state, blobs = prepare(job, None, tmp_path)
        ladder, by_memory = Ladder(state.job, blobs, tmp_path), {}
        for name, form in forms.items():
            packed = pack_program(program := ladder.program(form))
            by_memory[BOARDS[BOARD_OF[name]].memory << 20] = Variant(sha256(packed).digest(), packed, program, "cut")
        monkeypatch.setattr(Variants, "fitting", lambda self, memory, *_: by_memory.get(memory, self.main))
        status = toys.run(tmp_path / folder, waves, job, ENGINES[job.model.engine])
        assert status.state == "done", status.detail
        assert not any(entry.left_out for entry in Fleet(tmp_path / folder).history())
        return status, toys.model(tmp_path / folder)

    return run


def trained(layers, hidden, frozen, x, y, order):
    """An epoch of SGD on the first `hidden` units of each layer. Gives the parameters that it changed."""
    sizes = [32, *hidden, 3]
    cut = [(w[: sizes[n + 1], : sizes[n]].clone(), b[: sizes[n + 1]].clone()) for n, (w, b) in enumerate(layers)]
    moving = {
        (n, k): value.requires_grad_() for n, layer in enumerate(cut) for k, value in enumerate(layer) if n >= frozen
    }
    for batch in np.resize(order, (-(-len(y) // 16), 16)):
        h = x[batch].flatten(1)
        for n, (w, b) in enumerate(cut):
            h = linear((h.relu() if n else h) * (layers[n][0].shape[1] / w.shape[1]) ** 0.5, w, b)
        gradients = torch.autograd.grad(cross_entropy(h, y[batch]), list(moving.values()))
        for value, gradient in zip(moving.values(), gradients, strict=True):
            value.data -= 0.1 * gradient
    return moving


@pytest.mark.parametrize("engine", ENGINES)
def test_each_element_is_the_mean_over_the_devices_that_trained_it(run_with, waves, engine):
    """Diao et al. (2021), with devices weighted by their samples, and the root of their scaler."""
    _, start = run_with({}, "start", model=MLP, training={"rounds": 0})
    forms = {"d0": Form(narrower={"hidden": [3, 2]}), "d1": Form(parts=2, frozen=FIRST_LAYER)}
    training = {"method": "fedavg", "rounds": 3}
    _, model = run_with(forms, model=MLP | {"engine": engine}, training=training, wire=EXACT)

    names = [(f"model/{n}.weight", f"model/{n}.bias") for n in (1, 3, 5)]
    layers = [[torch.tensor(start[name]) for name in pair] for pair in names]
    raw = {name: toys.samples(waves / name, toys.job(), "train") for name in BOARD_OF}
    pooled = np.concatenate([x for x, _ in raw.values()]).astype(float)
    mean, std = pooled.mean((0, 2))[:, None], pooled.std((0, 2))[:, None]
    for round in 1, 2, 3:
        sums, counts = ([[torch.zeros_like(value) for value in layer] for layer in layers] for _ in range(2))
        for name, hidden, frozen in ("d0", (3, 2), 0), ("d1", (12, 8), 1), ("d2", (12, 8), 0):
            x, y = torch.tensor((raw[name][0] - mean) / std).float(), torch.tensor(raw[name][1])
            order = generator("order", 0, name, round).permutation(len(y))
            for (n, k), value in trained(layers, hidden, frozen, x, y, order).items():
                sums[n][k][corner(value.shape)] += len(y) * value.detach()
                counts[n][k][corner(value.shape)] += len(y)
        layers = [[sums[n][k] / counts[n][k] for k in range(2)] for n in range(3)]
    for pair, layer in zip(names, layers, strict=True):
        for name, expected in zip(pair, layer, strict=True):
            np.testing.assert_allclose(model[name], expected, atol=2e-4, err_msg=name)


@pytest.mark.parametrize("training", [{"optimizer": "adamw"}, {"method": "scaffold"}, {"method": "ridge"}], ids=str)
def test_smaller_batches_give_the_same_model(run_with, training):
    sections = {"model": MLP, "training": training | {"rounds": 2}, "wire": EXACT}
    (whole, expected), (cut, found) = run_with({}, "whole", **sections), run_with({"d0": Form(parts=4)}, **sections)
    assert cut.holdout == pytest.approx(whole.holdout, abs=1e-3)
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, atol=1e-3, err_msg=name)


@pytest.mark.parametrize(
    ("training", "compression", "batch_norm"),
    [
        ({"method": "scaffold"}, "auto", False),
        ({"method": "feddyn+moon+fedsam+fedprox+wsm"}, "auto", True),
        ({"schedule": "paced"}, "auto", True),
        ({"schedule": "async"}, "4bit", False),
        ({"schedule": "async", "method": "fedsr+fediir+fedadg+fpl+bin"}, "auto", True),
    ],
    ids=str,
)
def test_a_mixed_fleet_learns(run_with, training, compression, batch_norm):
    first = (
        "model/conv1.weight",
        *(("model/norm1.weight", "model/norm1.bias") if batch_norm else ("model/conv1.bias",)),
    )
    status, _ = run_with(
        {"d0": Form(parts=2, narrower={"widths": [4, 8]}), "d1": Form(frozen=first)},
        model={"args": {"widths": [8, 16], "batch_norm": batch_norm}},
        training=training | {"rounds": 12},
        wire={"compression": compression},
    )
    assert status.holdout["accuracy"] > 0.9
    assert all(device.updates for device in status.devices if not device.holdout)


SHUFFLED = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, width=8, depth=1):
        super().__init__()
        self.a, self.b = nn.Conv1d(2, width, 3), nn.Conv1d(2, width, 5)
        self.head = nn.Sequential(*(nn.Linear(2 * width, 2 * width) for _ in range(depth)), nn.Linear(2 * width, 3))

    def forward(self, x):
        return self.head(torch.cat([self.a(x).relu().mean(2), self.b(x).relu().mean(2)], 1))
"""


@pytest.mark.parametrize(
    ("narrower", "words"),
    [
        ({"width": 4}, "not the same features"),
        ({"width": 16}, "no corner"),
        ({"width": 8}, "no tensor gets smaller"),
        ({"depth": 0}, "change widths, and not layers"),
        ({"widht": 4}, 'no such argument; did you mean "width"'),
    ],
    ids=str,
)
def test_a_narrower_model_that_is_no_part_of_the_whole_is_refused_at_once(tmp_path, narrower, words):
    (tmp_path / "net.py").write_text(SHUFFLED)
    job = toys.job(model={"name": f"{tmp_path}/net.py:Net", "args": {}, "narrower": [narrower]})
    with pytest.raises(FedgeError, match=f"model.narrower, entry 1: .*{words}"):
        prepare(job, None, tmp_path)
