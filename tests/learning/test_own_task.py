"""A loss, metrics and answers of the user's own, from the model file to the exported model."""

import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch

import fedge
import toys
from fedge import scores
from fedge_core.errors import JobError
from fedge_learning.choice import settled
from fedge_learning.learner import JobLearner, example_batch, routines
from fedge_learning.network import Network
from fedge_learning.recipe import ANY_LOSS
from fedge_learning.routine import Routine
from fedge_learning.source import Source
from fedge_learning.tasks import own

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/task/net.py"
JOB = """
[data]
kind = "table"
task = "regression"
channels = ["x"]
label = "y"
[model]
name = "net.py:Net"
args = { inputs = 2 }
task = "Quantiles"
[training]
rounds = 15
[evaluation]
holdout = ["c"]
[export]
tolerance = 5
"""
NET = "import torch\ndef Net(): return torch.nn.Linear(2, 2)\n"


def rows(site):
    """The noise is even, and grows with x: four values in five lie within 8x of the line."""
    random = np.random.default_rng(ord(site))
    x = random.uniform(0, 10, 1500).round(3)
    return x, (500 + 20 * x + 10 * x * random.uniform(-1, 1, 1500)).round(3)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    for site in "abc":
        (folder / "data" / site).mkdir(parents=True)
        np.savetxt(folder / "data" / site / "t.csv", np.stack(rows(site), 1), "%.3f", ",", header="x,y", comments="")
    shutil.copy(EXAMPLE, folder)
    (folder / "job.toml").write_text(JOB)
    fleet = fedge.Fleet(folder / "fleet")
    status = fleet.simulate(folder / "job.toml", folder / "data", processes=1)
    assert status.state == "done", status.detail
    return folder, fleet, status


@pytest.mark.parametrize("int8", [False, True])
def test_the_exported_range_is_what_the_loss_asks_for(run, int8):
    folder, fleet, _ = run
    session = onnxruntime.InferenceSession(fleet.export(folder / "range.onnx", int8=int8))
    low, high = session.run(["low", "high"], {"x": np.float32([[2], [8]])})
    assert [*low, *high] == pytest.approx([540 - 16, 660 - 64, 540 + 16, 660 + 64], abs=8)
    assert "`low`, `[batch]`" in (folder / "range.card.md").read_text()


def test_its_metrics_are_those_of_the_predictions(run):
    folder, fleet, status = run
    found, (_, y) = list(fedge.predict(fleet.export(folder / "model.onnx"), folder / "data/c")), rows("c")
    low, high = (np.array([each.outputs[name] for each in found]) for name in ("low", "high"))
    assert status.holdout["coverage"] == pytest.approx(np.mean((low <= y) & (y <= high)), abs=1e-3)
    assert status.holdout["width"] == pytest.approx(np.mean(high - low), rel=1e-4)
    assert status.holdout["mae"] == pytest.approx(np.mean(np.abs([each.value for each in found] - y)), rel=1e-4)
    assert f"width {status.holdout['width']:.4g}" in scores.metrics(status.holdout)


def test_a_comparison_ranks_by_it(run):
    folder, _, status = run
    options = {"methods": ["default"], "folds": "holdout", "seeds": 1, "baselines": (), "processes": 1}
    found = fedge.Fleet(folder / "compared").compare(folder / "job.toml", folder / "data", metric="width", **options)
    assert found.standings["default"].mean == pytest.approx(status.holdout["width"], rel=0.1)
    with pytest.raises(fedge.FedgeError, match='has no "widht"; did you mean "width"'):
        fedge.Fleet(folder / "compared").compare(folder / "job.toml", folder / "data", metric="widht", **options)


def task_with(body, **training):
    data, model = {"kind": "table", "channels": ["x"], "classes": ["a", "b"]}, {"name": "net.py:Net", "task": "Own"}
    job = settled(fedge.parse_job({"name": "job", "data": data, "model": model, "training": training}))
    return Network(job, Source(Path("net.py"), f"{NET}class Own:\n    {body}\n".encode())).task


def test_a_metric_leaves_out_padding_and_what_is_no_number_and_the_loss_hides_nothing():
    task = task_with("def metrics(self, answers, y): return {'odds': answers['probabilities'][:, 0] / y}")
    batch = {"batch/y": torch.tensor([1, 0, 1, 1]), "batch/mask": torch.tensor([1.0, 1, 1, 0])}
    outputs = torch.tensor([[1.0, 3], [1, 1], [1, 1], [9, 1]]).log()
    found = own.metrics(task, {name: value.numpy() for name, value in task.score(batch, outputs).items()})
    assert [found["odds"], found["loss"]] == pytest.approx([(1 / 4 + 1 / 2) / 2, -np.log(3 / 4 / 2 / 2) / 3])
    assert task.score(batch, outputs * np.nan)[own.OWN + "loss"][0].isnan()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("pass", "has none of outputs, loss"),
        ("def loss(self, outputs, y): return outputs.mean()", r"loss must give a loss for each sample, shape \[3\]"),
        ("def loss(self, outputs, y): return outputs.argmax(1).float()", "loss has no gradient"),
        ("def loss(self, outputs, y): return outputs[9]", "at net.py, line 4: IndexError"),
        ("outputs = 3", r"scores must give one score for each of data.classes, shape \[3, 2\], and gives shape"),
        ("def metrics(self, answers, y): return {'accuracy': y}", '"accuracy", which is built in'),
        ("def metrics(self, answers, y): return {'=A1': y}", "a name is up to 40 of"),
        ("def metrics(self, answers, y): return y", "must give a dictionary"),
        ("def answers(self, outputs, scale): return {'top': outputs.max()}", r'answers\["top"\] must give a row'),
    ],
)
def test_a_faulty_task_is_refused_with_its_fault(body, message):
    with pytest.raises(JobError, match=message):
        task_with(body)


@pytest.mark.parametrize("method", ["ridge", "fediir", "smoothing"])
def test_methods_that_assume_the_built_in_loss_are_refused(method):
    with pytest.raises(JobError, match=f'"{method}" .*model.task'):
        task_with("outputs = 2", method=method)


WIDER = f"""{toys.OWN_MODEL}
class Own:
    outputs = 5
    def scores(self, outputs): return -outputs[:, 2:]
    def loss(self, outputs, y): return nn.functional.cross_entropy(-outputs[:, 2:], y, reduction="none")
"""


def wider(**sections):
    """A classifier of three classes, whose model returns five values."""
    job = settled(toys.job(model={"name": "net.py:Net", "task": "Own", "args": {"classes": 5}}, **sections))
    network = Network(job, Source(Path("net.py"), WIDER.encode()))
    whole = sum(routines(network, job).values(), Routine())
    tensors = network.tensors() | whole.tensors
    tensors |= {f"start/{name}": value for name, value in tensors.items()} | example_batch(job, tensors)
    tensors |= {f"hyper/{name}": torch.tensor(value) for name, value in JobLearner(job, False).hyper(1).items()}
    return job, network, whole.functions, tensors


@pytest.mark.parametrize("method", ANY_LOSS)
def test_every_other_method_works_whatever_the_model_returns(method):
    job, _, functions, tensors = wider(training={"method": method}, data={"optional": ["b"] * (method == "blackout")})
    if job.data.unlabelled:
        tensors["batch/y"][-1] = -1
    with torch.no_grad():
        for function in functions.values():
            assert all(value.shape == tensors[name].shape for name, value in function(tensors).items())


def test_a_board_fine_tunes_by_its_loss_and_cannot_adapt():
    _, network, functions, tensors = wider(personal={"finetune": True, "layers": ["head"], "lr": 0.01})
    found = functions["finetune"](tensors | {"local/finetune/counts": torch.full((3,), 9.0)})
    network.task.losses(tensors, network.module.eval()(tensors["batch/x"])).mean().backward()
    torch.testing.assert_close(
        tensors["model/head.bias"] - found["model/head.bias"], 0.01 * network.module.head.bias.grad
    )
    with pytest.raises(JobError, match=r"personal.adapt relies on the built-in loss"):
        wider(personal={"adapt": True})
