"""Users' own models and starting weights."""

import re
import sys
from importlib.util import module_from_spec, spec_from_file_location

import numpy as np
import onnxruntime
import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save_file

import toys
from fedge import FedgeError, Fleet
from fedge_coordinator.programs.preparation import prepare
from fedge_core.job import Wire
from fedge_learning.models import build
from fedge_learning.source import Source
from fedge_learning.torch_engine import TorchEngine


@pytest.fixture
def own(tmp_path):
    """Makes a job for a model file with the given text."""

    def make(text=toys.OWN_MODEL, name="Net", training=None, data=None, **model):
        (tmp_path / "net.py").write_text(text)
        model = {"name": f"{tmp_path / 'net.py'}:{name}", "args": {}} | model
        return toys.job(model=model, training=training or {}, data=data or {})

    return make


def with_line(line):
    return toys.OWN_MODEL.replace("        return self.head(", f"        {line}\n        return self.head(")


BRANCHING = with_line("x = -x if x.sum() > 1e9 else x")


def module_of(job):
    return build(job, Source.read(toys.Path(job.model.file)))


def test_an_own_model_takes_its_arguments_and_exports_after_its_file_is_gone(own, tmp_path, waves):
    status = Fleet(tmp_path / "fleet").simulate(own(args={"width": 5}, training={"rounds": 20}), waves)
    assert status.parameters == 2 * 5 * 3 + 5 + 2 * 5 + 5 * 3 + 3
    (tmp_path / "net.py").unlink()
    session = onnxruntime.InferenceSession(Fleet(tmp_path / "fleet").export(tmp_path / "model.onnx"))
    x, y = toys.samples(waves / "unseen", toys.job(), "all")
    assert np.mean(session.run(None, {"x": x})[0].argmax(1) == y) == status.holdout["accuracy"] > 0.8


def test_a_model_that_cannot_be_compiled_points_to_the_torch_engine_which_trains_it(own, tmp_path, waves):
    fleet = Fleet(tmp_path / "fleet")
    with pytest.raises(FedgeError, match=r"model\.engine"):
        fleet.simulate(own(BRANCHING), waves)
    assert fleet.simulate(own(BRANCHING, engine="torch", training={"rounds": 20}), waves).holdout["accuracy"] > 0.8
    refused = toys.run(tmp_path / "other", waves, own(BRANCHING, engine="torch"))
    assert (refused.state, "--engine torch" in refused.detail) == ("failed", True)


def test_the_torch_engine_runs_only_the_boards_own_copy_of_the_very_same_file(own, tmp_path, waves):
    edited = Source(tmp_path / "net.py", toys.OWN_MODEL.encode() + b"# edited")
    for source, message in (None, "name it with --model"), (edited, "their SHA-256 differ"):
        assert message in toys.run(tmp_path / "fleet", waves, own(), lambda s=source: TorchEngine(s)).detail


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"name": "Nett"}, 'net.py does not define "Nett"; did you mean "Net"?'),
        ({"args": {"widht": 3}}, 'model.args.widht: "Net" has no such argument; did you mean "width"?'),
        ({"args": {"classes": 4}}, "shape [batch, 3], but for a batch of 4 it returns shape [4, 4]"),
        ({"args": {"width": "wide"}}, "cannot be built from model.args at net.py, line 8"),
        ({"text": "\nimport missing_package"}, "fails when imported at net.py, line 2: ModuleNotFoundError"),
        ({"text": "class Net(:"}, "SyntaxError"),
        ({"text": toys.OWN_MODEL.replace("Conv1d(2", "Conv1d(5")}, "fails on a batch of shape [4, 2, 16] at net.py"),
        ({"text": toys.OWN_MODEL.replace(".mean(2)", ".mean(2).squeeze()")}, "for a batch of 1 it returns shape [3]"),
        (
            {"text": with_line("self.head.weight.data = self.head.weight.data.renorm(2, 0, 9)")},
            "overwrites its parameter head.weight",
        ),
        (
            {"text": with_line('self.seen = getattr(self, "seen", 0) + self.training; x = x + self.seen')},
            "not in its state dict",
        ),
        ({"weights": "absent.pt"}, "model.weights: cannot read absent.pt"),
        ({"weights": "run:4"}, "there is no run 4"),
        ({"training": {"method": "scafold"}}, 'did you mean "scaffold"?'),
    ],
)
def test_a_mistake_in_a_model_is_named(own, tmp_path, change, message):
    with pytest.raises(FedgeError, match=re.escape(message)):
        Fleet(tmp_path / "fleet").submit(own(**change))


@pytest.mark.parametrize(
    ("file", "save"),
    [
        ("w.safetensors", save_file),
        ("w.pt", torch.save),
        (
            "w.ckpt",
            lambda state, path: torch.save(
                {"epoch": 3, "state_dict": {"module." + k: v for k, v in state.items()}}, path
            ),
        ),
    ],
)
def test_starting_weights_reach_the_devices_exactly_and_are_scored_as_round_0(own, tmp_path, waves, file, save):
    module = module_of(own()).eval()
    save(module.state_dict(), tmp_path / file)
    job = own(weights=str(tmp_path / file), training={"rounds": 0}, data={"normalize": False})
    status = toys.run(tmp_path / "fleet", waves, job)
    x, y = map(torch.tensor, toys.samples(waves / "unseen", job, "all"))
    assert (status.holdout_round, status.notes) == (0, ())
    assert status.holdout["loss"] == pytest.approx(torch.nn.functional.cross_entropy(module(x), y).item(), rel=1e-4)


def test_tensors_that_do_not_match_are_named(own, tmp_path):
    state = module_of(own(args={"classes": 7})).state_dict()
    state["extra"] = state.pop("body.0.bias")
    torch.save(state, tmp_path / "w.pt")
    fleet = Fleet(tmp_path / "fleet")
    fleet.submit(own(weights=str(tmp_path / "w.pt")))
    shapes, absent, unused = fleet.status().notes
    assert "head.weight (is [7, 8], needs [3, 8]), head.bias" in shapes
    assert absent.endswith("start afresh: body.0.bias")
    assert unused.endswith("ignored: extra")
    assert np.array_equal(toys.model(tmp_path / "fleet")["model/body.0.weight"], state["body.0.weight"])


def test_weights_that_fit_nowhere_or_would_run_code_are_refused(own, tmp_path):
    class Trap:
        def __reduce__(self):
            return toys.Path.touch, (tmp_path / "ran",)

    for content, message in [
        ({"other": torch.ones(2)}, "no tensor fits"),
        ({"head.bias": torch.full((3,), torch.nan)}, "head.bias holds NaN"),
        ({"head.bias": Trap()}, "fedge runs no code"),
    ]:
        torch.save(content, tmp_path / "w.pt")
        with pytest.raises(FedgeError, match=message):
            Fleet(tmp_path / "fleet").submit(own(weights=str(tmp_path / "w.pt")))
    assert not (tmp_path / "ran").exists()


def test_a_run_that_starts_from_another_scores_the_same_in_round_0(tmp_path, waves):
    first = toys.run(tmp_path / "a", waves, toys.job())
    for folder, weights in ("a", "run:1"), ("b", str(tmp_path / "a")):
        second = toys.run(tmp_path / folder, waves, toys.job(model={"weights": weights}, training={"rounds": 0}))
        assert (second.holdout, second.model_sha256) == (first.holdout, first.model_sha256)


def test_an_earlier_run_cannot_smuggle_in_a_held_out_domain_or_another_meaning(tmp_path, waves):
    toys.run(tmp_path, waves, toys.job())
    onward = {"weights": "run:1"}
    with pytest.raises(FedgeError, match="run 1 trained on d0, which this job holds out"):
        toys.run(tmp_path, waves, toys.job(model=onward, evaluation={"holdout": ["d0"]}))
    regrouped = {"simulation": {"domains": {"north": ["d1"]}}, "evaluation": {"holdout": ["north"]}}
    with pytest.raises(FedgeError, match="run 1 trained on d1"):
        toys.run(tmp_path, waves, toys.job(model=onward, **regrouped))
    with pytest.raises(FedgeError, match="other channels, or another order"):
        toys.run(tmp_path, waves, toys.job(model=onward, data={"channels": ["b", "a"]}))
    others = {"classes": ["low", "high"], "label_values": {"low": ["calm"], "high": ["wild"]}}
    state, _ = prepare(toys.job(model=onward, data=others), (tmp_path, 1), tmp_path / "graphs")
    assert "its last layer is not used" in state.notes[0]


def test_both_engines_agree_where_torchs_own_batch_norm_gradient_is_wrong(own, tmp_path, waves):
    text = """
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3)), nn.Linear(48, 3)

    def forward(self, x):
        return self.head(self.body(x.reshape(-1, 2, 4, 4)).flatten(2).transpose(1, 2).flatten(1))
"""
    job = own(text, training={"method": "fedavg", "batch_size": 1, "rounds": 1, "lr": 0.001})
    job = replace(job, wire=Wire(compression="none"))
    toys.run(tmp_path / "onnx", waves, job)
    toys.run(tmp_path / "torch", waves, job, lambda: TorchEngine(Source.read(tmp_path / "net.py")))
    compiled, eager = (toys.model(tmp_path / name)["model/body.0.weight"] for name in ("onnx", "torch"))
    np.testing.assert_allclose(eager, compiled, atol=1e-5)


HIDDEN = """
import numpy as np, torch
from torch import nn
from parts.activation import bend

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = torch.randn(32, 32) / 6 + torch.tensor(np.random.rand(32, 32)).float() / 9
        self.body, self.head = nn.Linear(32, 32), nn.Linear(32, 3)

    def forward(self, x):
        return self.head(bend(self.body(x.reshape(len(x), -1) @ self.mix)))

    def train(self, mode=True):
        super().train(mode)
"""


def test_the_export_is_the_trained_model_despite_awkward_code_and_edited_imports(own, tmp_path, waves, monkeypatch):
    fleet, part = Fleet(tmp_path / "fleet"), tmp_path / "parts" / "activation.py"
    part.parent.mkdir()
    (part.parent / "__init__.py").touch()
    part.write_text("from torch import relu as bend")
    for name, file in ("parts", "__init__.py"), ("parts.activation", "activation.py"):  # as the user's script might
        monkeypatch.setitem(sys.modules, name, module_from_spec(spec_from_file_location(name, part.parent / file)))
    status = fleet.simulate(own(HIDDEN), waves)
    part.write_text("from torch import tanh as bend")
    session = onnxruntime.InferenceSession(fleet.export(tmp_path / "model.onnx"))
    x, y = toys.samples(waves / "unseen", toys.job(), "all")
    loss = -np.log(session.run(None, {"x": x})[0][np.arange(len(y)), y]).mean()
    assert loss == pytest.approx(status.holdout["loss"], rel=1e-4)
    edited = fleet.simulate(own(HIDDEN), waves)
    assert (edited.run, edited.model_sha256 != status.model_sha256) == (2, True)


def test_a_model_that_comes_out_differently_each_time_is_not_exported(own, tmp_path, waves):
    text = HIDDEN.replace("np.random.rand(32, 32)", "np.random.default_rng().random((32, 32))")
    fleet = Fleet(tmp_path / "fleet")
    fleet.simulate(own(text.replace("parts.activation import", "torch import relu as")), waves)
    with pytest.raises(FedgeError, match="no longer computes what it did"):
        fleet.export(tmp_path / "model.onnx")
