from copy import deepcopy

import numpy as np
import onnxruntime
import pytest
from msgspec import json
from msgspec.structs import replace

import toys
from fedge import FedgeError, Fleet
from fedge_agent.work import Failed
from fedge_coordinator.calibration import GIVEN, TEMPLATE
from fedge_coordinator.comparison.ground import prepared
from fedge_coordinator.programs import preparation, quantizing
from fedge_coordinator.store import Store
from fedge_core import tensors
from fedge_core.plan import CALIBRATING
from fedge_export.int8 import STEPS
from sites import TOP, Sites

FLAT = {"d0": "d0", "d1": "d1", "d2": "d2", "unseen": "unseen"}
SETTINGS = {"training": {"rounds": 2}, "wire": {"compression": "none"}}
JOB = toys.job(export={"calibrate": True}, evaluation={"validation": 0.3}, **SETTINGS)

# The head's input lies so far from zero that 256 levels cannot tell its values apart.
SENSITIVE = """
from torch import nn

class Net(nn.Module):
    def __init__(self, convolves=True):
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(2, 16, 5), nn.ReLU()) if convolves else None
        self.head = nn.Linear(16 if convolves else 2, 3)

    def forward(self, x):
        features = (self.body(x) if self.body else x.diff().abs()).mean(2)
        return self.head(features + 1000) - 1000 * self.head.weight.sum(1)
"""

_prepare, _made = preparation.prepare, {}


@pytest.fixture
def make(tmp_path, waves, monkeypatch):
    def once(job, *rest):
        if (key := json.encode(job)) not in _made:
            _made[key] = _prepare(job, *rest)
        return deepcopy(_made[key])

    def make(tree=FLAT):
        made.append(Sites(tmp_path / f"fleet{len(made)}", waves, tree))
        return made[-1]

    made = []
    monkeypatch.setattr(preparation, "prepare", once)
    yield make
    for sites in reversed(made):
        sites.close()


def stored(folder):
    with Store(folder) as store:
        state = store.run().state
        return state, store.blobs(state.number)


def calibration(sites):
    return stored(sites.folder / TOP)[0].calibration


def accuracy(path, data, job, names, split):
    x, y = map(np.concatenate, zip(*(toys.samples(data / name, job, split) for name in names), strict=True))
    return np.mean(onnxruntime.InferenceSession(path).run(None, {"x": x})[0].argmax(1) == y), len(y)


def test_training_devices_score_the_very_model_that_is_exported_and_the_runs_model_stays(make, waves, tmp_path):
    sites, plain = make(), make()
    status = sites.run(JOB)
    assert status.model_sha256 == plain.run(toys.job(evaluation={"validation": 0.3}, **SETTINGS)).model_sha256
    asked = [work for work in sites.works if work.task.plan in CALIBRATING]
    assert {work.device for work in asked} == {"d0", "d1", "d2"}
    assert not any(work.patches for work in asked)

    [candidate] = calibration(sites).candidates
    assert 1 - candidate.float_error == pytest.approx(status.validation["accuracy"])
    path = sites.fleet().export(tmp_path / "model.onnx", int8=True)
    found, samples = accuracy(path, waves, JOB, ["d0", "d1", "d2"], "validation")
    assert (found, samples) == (pytest.approx(1 - candidate.error, abs=1.5 / samples), candidate.samples)

    with pytest.raises(FedgeError, match=r"calibrate = false.*model.weights=run:1"):
        plain.fleet().export(path, int8=True)


def test_behind_a_gateway_the_scales_and_the_scores_are_the_flat_fleets(make):
    sites, flat = make({"site": ["d0", "d1"], "d2": "d2", "unseen": "unseen"}), make()
    assert sites.run(JOB).state == flat.run(JOB).state == sites.fleet("site").status().state == "done"
    ours, theirs = (tensors.load(stored(each.folder / TOP)[1][GIVEN])[STEPS] for each in (sites, flat))
    np.testing.assert_allclose(ours, theirs, rtol=0.2)
    ours, theirs = (calibration(each).candidates[0] for each in (sites, flat))
    assert (ours.devices, ours.samples) == (2, theirs.samples)


def fails(work, outcome):
    return Failed(work.task.serial, "NotImplemented", "NotImplemented")


def hangs(work, outcome):
    return None


@pytest.mark.parametrize("trouble", [fails, hangs, "dies"])
def test_a_device_in_trouble_is_left_out_of_the_calibration(make, trouble):
    def spoil(work, outcome):
        if work.device != "d1" or work.task.plan != "calibrate":
            return outcome
        return sites.kill("d1") if trouble == "dies" else trouble(work, outcome)

    sites = make()
    sites.spoil = spoil
    status = sites.run(JOB)
    assert (status.state, calibration(sites).passed, calibration(sites).devices) == ("done", True, ("d0", "d2"))
    assert not any(device.problem for device in status.devices)
    assert status.seconds < 60


@pytest.mark.parametrize(("trouble", "reason"), [(fails, "d0: NotImplemented"), (hangs, "d0: missed the deadline")])
@pytest.mark.parametrize("plan", ["calibrate", "assess"])
def test_a_run_that_no_device_can_calibrate_is_done_all_the_same(make, tmp_path, trouble, reason, plan):
    sites = make()
    sites.spoil = lambda work, outcome: trouble(work, outcome) if work.task.plan == plan else outcome
    status = sites.run(JOB)
    assert (status.state, status.detail) == ("done", "")
    assert status.seconds < JOB.training.deadline + 60
    with pytest.raises(FedgeError, match=reason):
        sites.fleet().export(tmp_path / "model.onnx", int8=True)
    assert sites.fleet().export(tmp_path / "model.onnx", float16=True).exists()


@pytest.mark.parametrize("plan", ["calibrate", "assess"])
def test_a_coordinator_that_restarts_cut_off_goes_on_with_the_calibration(make, plan):
    sites, calm = make(), make()
    sites.run(JOB, until=lambda: any(work.task.plan == plan for work in sites.works))
    back = sites.now + 100
    sites.link = lambda *_: [0.01] * (sites.now > back)
    sites.start(TOP)
    sites.run(), calm.run(JOB)
    assert calibration(sites).candidates == calibration(calm).candidates != ()


def sensitive(folder, waves, **args):
    (folder / "net.py").write_text(SENSITIVE)
    model, training = {"name": f"{folder / 'net.py'}:Net", "args": args}, {"method": "fedavgm", "lr": 0.05, "rounds": 6}
    toys.run(folder / "fleet", waves, job := toys.job(model=model, training=training, export={"calibrate": True}))
    return job


def test_a_sensitive_layer_is_found_and_left_in_float(tmp_path, waves):
    job = sensitive(tmp_path, waves)
    found = stored(tmp_path / "fleet")[0].calibration
    whole, mixed = found.candidates
    assert whole.error > whole.float_error + 0.2
    assert [found.layers[layer] for layer in mixed.in_float] == ["head"]
    path = Fleet(tmp_path / "fleet").export(tmp_path / "model.onnx", int8=True)
    assert accuracy(path, waves, job, ["d0", "d1", "d2"], found.over)[0] >= 1 - mixed.float_error - 0.01
    assert "left in float32: `head`" in (tmp_path / "model.card.md").read_text()


def test_a_model_that_loses_too_much_in_any_case_is_refused_with_the_figures(tmp_path, waves):
    job = sensitive(tmp_path, waves, convolves=False)
    [candidate] = stored(tmp_path / "fleet")[0].calibration.candidates
    figures = f"accuracy {1 - candidate.error:.2%} against {1 - candidate.float_error:.2%}"
    with pytest.raises(FedgeError, match=f"more than export.tolerance(?s:.*){figures}(?s:.*)weights=run:1"):
        Fleet(tmp_path / "fleet").export(tmp_path / "model.onnx", int8=True)
    assert not list(tmp_path.glob("model.*"))

    # The refusal's remedy. The card still tells of the run that trained the model, and of what that run shared.
    with Store(tmp_path / "fleet") as store, store.transaction():
        (first := store.run(1).state).samples_shared = True
        store.save_run(first, {}, members=())
    model, training = replace(job.model, weights="run:1"), replace(job.training, rounds=0)
    again = replace(job, model=model, training=training, export=replace(job.export, tolerance=100))
    toys.run(tmp_path / "fleet", waves, again)
    Fleet(tmp_path / "fleet").export(tmp_path / "model.onnx", int8=True)
    page = (tmp_path / "model.card.md").read_text()
    assert "| run 1: 6 rounds on 3 devices, method `fedavgm`; then run 2: no rounds |" in page
    assert "data of single samples" in page


def test_a_model_that_torch_cannot_export_is_trained_all_the_same(tmp_path, waves):
    text = toys.OWN_MODEL.replace("        return", "        assert not torch.compiler.is_exporting()\n        return")
    (tmp_path / "net.py").write_text(text)
    job = toys.job(model={"name": f"{tmp_path / 'net.py'}:Net", "args": {}}, export={"calibrate": True}, **SETTINGS)
    assert toys.run(tmp_path / "fleet", waves, job).state == "done"
    with pytest.raises(FedgeError, match="cannot be exported in int8: torch cannot export"):
        Fleet(tmp_path / "fleet").export(tmp_path / "model.onnx", int8=True)


def test_a_comparisons_trials_are_not_calibrated(tmp_path):
    assert not [name for name in prepared(tmp_path, JOB)[1] if name.startswith("calibration/")]


@pytest.mark.usefixtures("own_graphs")
def test_a_model_is_traced_for_export_once_and_again_if_it_changes_or_its_entry_is_wrong(tmp_path, monkeypatch):
    def template(**training):
        job = toys.job(export={"calibrate": True}, model=model, training=training)
        return _prepare(job, None, tmp_path / "graphs")[1][TEMPLATE]

    traces, trace = [], quantizing.template_of
    monkeypatch.setattr(quantizing, "template_of", lambda *given: traces.append(1) or trace(*given))
    model = {"name": f"{tmp_path / 'net.py'}:Net", "args": {}, "engine": "torch"}
    (tmp_path / "net.py").write_text(
        "from torch import nn\nfrom part import Act\n"
        "def Net(): return nn.Sequential(nn.AdaptiveAvgPool1d(1), nn.Flatten(), Act(), nn.Linear(2, 3))"
    )
    (tmp_path / "part.py").write_text("from torch.nn import ReLU as Act")
    first = template()
    assert (template(rounds=7, lr=0.5), len(traces)) == (first, 1)

    (tmp_path / "part.py").write_text("from torch.nn import Tanh as Act")
    second = template()
    assert (b"Tanh" in first, b"Tanh" in second, len(traces)) == (False, True, 2)

    [entry] = (path for path in (tmp_path / "graphs").iterdir() if path.read_bytes() == second)
    entry.write_bytes(first)
    assert (template(), len(traces)) == (second, 3)
