"""A method in the user's own file: how it is found and kept, and what is said about its mistakes."""

import shutil
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
from torch.nn.utils import vector_to_parameters

import toys
from fedge import FedgeError, Fleet, load_job
from fedge_agent.runner import Runner
from fedge_coordinator.store import Store
from fedge_coordinator.submission import submit
from fedge_core.job.own_method import entries
from fedge_core.packing import expand
from fedge_core.plan import unpack_program
from fedge_learning.choice import settled
from fedge_learning.torch_engine import TorchEngine
from reference import EXACT, MLP, TRAINERS, Reference, weights
from sites import TOP, Sites

EXAMPLE = Path(__file__).resolve().parents[2] / "examples/method/fedcm.py"
HEAD = "from dataclasses import replace\nimport torch\nfrom fedge.methods import *\n"  # so a body starts on line 4


def job_with(folder, body, **sections):
    (folder / "mine.py").write_text(HEAD + body)
    return toys.job(**{"model": MLP, "training": {"method": f"default+{folder}/mine.py:M"}} | sections)


def hooks(arguments):
    return f'def device(network, job, settings):\n    return Hooks({arguments})\nM = Method("m", Section, device)'


def coordinator(kind, expression):
    return f'def hook(job, settings, given, more=None):\n    return {expression}\nM = Method("m", Section, {kind}=hook)'


@pytest.mark.parametrize("engine", ["onnx", "torch"])
def test_the_example_follows_fedcms_algorithm(tmp_path, waves, engine):
    training = {"method": f"{EXAMPLE}:FEDCM", "lr": 0.05}
    job = toys.job(model=MLP | {"engine": engine}, training=training, methods={"fedcm": {"momentum": 0.7}}, wire=EXACT)
    reference = Reference(tmp_path / "start", waves, job)
    Fleet(tmp_path / "fleet").simulate(job, waves, processes=1)

    direction = 0
    for round in range(1, 5):
        start, change, steps = weights(reference.module), 0, 0
        for name, share in reference.shares(TRAINERS).items():
            module = deepcopy(reference.module)
            for gradient in reference.gradients(module, name, round):
                vector_to_parameters(weights(module) - 0.05 * (0.3 * gradient + 0.7 * direction), module.parameters())
                steps += share
            change = change + share * (weights(module) - start)
        direction = -change / (0.05 * steps)
        vector_to_parameters(start + change, reference.module.parameters())
    reference.assert_matches(toys.model(tmp_path / "fleet"))


def test_a_file_is_found_from_the_jobs_folder_or_for_set_from_the_current_one(tmp_path, monkeypatch):
    folder = tmp_path / "c++ jobs"
    folder.mkdir()
    monkeypatch.chdir(tmp_path)
    for place in folder / "my+own one.py", tmp_path / "other.py":
        shutil.copy(EXAMPLE, place)
    (folder / "job.toml").write_text(toys.JOB.replace("rounds", 'method = "default + my+own one.py:FEDCM+swa"\nrounds'))
    job = load_job(folder / "job.toml")
    assert entries(job.training.method) == ["default", f"{folder}/my+own one.py:FEDCM", "swa"]
    assert {"fedcm", "swa"} <= set(settled(job).training.method.split("+")) - {"fedavgm"}
    other = load_job(folder / "job.toml", ["training.method=swa+other.py:FEDCM"])
    assert other.training.method == f"swa+{tmp_path}/other.py:FEDCM"
    with pytest.raises(FedgeError, match=r"cannot read .*/c\+\+ jobs/absent.py: No such file"):
        settled(load_job(folder / "job.toml", [f"training.method=swa+{folder}/absent.py:M"]))
    with pytest.raises(FedgeError, match=r'variable as well as the file, as in "other\.py:METHOD"'):
        settled(load_job(folder / "job.toml", ["training.method=other.py"]))


def test_a_run_keeps_the_file_and_sends_devices_neither_it_nor_its_path(tmp_path, waves):
    def job(name):
        return toys.job(model=MLP, training={"method": f"default+{tmp_path / name}:FEDCM"})

    for name in "one.py", "moved.py":
        shutil.copy(EXAMPLE, tmp_path / name)
    with Sites(tmp_path, waves, {name: name for name in (*TRAINERS, "unseen")}) as sites:
        sites.run(job("one.py"), until=lambda: any(work.task.round == 2 for work in sites.works))
        (tmp_path / "one.py").unlink()
        sites.start(TOP)
        assert sites.run().state == "done"
    Fleet(tmp_path / TOP).export(tmp_path / "model.onnx")

    with Store(tmp_path / TOP) as store:
        packed = store.blobs(1)["program"]
        assert submit(store, job("moved.py")) == 1
        (tmp_path / "moved.py").write_text(EXAMPLE.read_text() + "# edited")
        assert submit(store, job("moved.py")) == 2
    sent = expand(packed, 1 << 24)
    assert b"def correct" not in sent
    assert str(tmp_path).encode() not in sent
    for copies, message in ([], "in one.py; copy it .* --method"), ([b"other"], "their SHA-256 differ"):
        with pytest.raises(FedgeError, match=message):
            TorchEngine(None, methods=copies).load(unpack_program(packed))


ZERO = "torch.zeros(())"
MISTAKES = {
    "def broken(:": r"mine.py fails when imported: SyntaxError: .*line 4",
    "import absent": r"imported at mine.py, line 4: ModuleNotFoundError",
    'N = Method("m", Section)': r'mine.py does not define "M"; choose from N',
    "M = 3": r"M in mine.py must be a fedge.methods.Method, not int",
    'M = Method("swa", Section)': r'defines "swa", which is built in',
    'M = Method("a+b", Section)': r"needs a name of letters",
    'M = Method("m", dict)': r"needs fedge.methods.Section",
    'M = Method("m", Section, defaults={"learning_rate": 1})': r'defaults or fixed: .*did you mean "training.lr"',
    'M = Method("m", Section, lambda *_: None)': r"device hook \(mine.py, line 4\) must return Hooks, not None",
    hooks("penalty=lambda tensors, seen: tensors['kept/x']"): r"penalty hook at mine.py, line 5: KeyError: 'kept/x'",
    hooks("penalty=lambda tensors, seen: seen.scores"): r"line 5\) must return a tensor with one value, not shape",
    hooks("adjust=lambda tensors, s: s * s.sum().item()"): r'"m" cannot be compiled at mine.py, line 5: .*--method',
    hooks("adjust=lambda tensors, s: s[:, :2]"): r"training with mine.py fails: RuntimeError",
    hooks(f"correct=lambda t, g: t.update({{'kept/x': {ZERO}}}) or g"): r'writes "kept/x", which no Routine declares',
    hooks("gradients=lambda tensors, slope: slope({})"): r"needs roles=\(GRADIENT,\)",
    hooks("after=Routine(uploads=(Upload('local/x', Exact(), 'sum', 'aggregate', 'train'),))"): r'4\) sends "local/x"',
    hooks("after=Routine(uploads=(Upload('local/x', Exact(), 'max', 'aggregate', 'train'),))"): r"malformed .*'max'",
    hooks(f"after=Routine(tensors={{'x': {ZERO}}})"): r'declares "x", which must be a tensor under shared/',
    hooks(f"after=Routine(tensors={{'kept/x': {ZERO} + 1}})"): r"starts as zeros",
    hooks("after=Routine(stages=(Stage('step'),))"): r'has a stage "step"',
    hooks("before=Routine({'f': dict}), after=Routine({'f': list})"): r'two functions are named "f"',
    coordinator("hyper", "{'mu': 'x'}"): r"hyper hook \(mine.py, line 4\) must return a dict of finite numbers",
}


@pytest.mark.parametrize("body", MISTAKES, ids=range(len(MISTAKES)))
def test_a_mistake_is_one_message_with_its_place_and_starts_no_run(tmp_path, tmp_path_factory, body):
    with Store(tmp_path / "fleet", create=True) as store:
        (graphs := tmp_path_factory.getbasetemp() / "own graphs").mkdir(exist_ok=True)
        (store.folder / "graphs").symlink_to(graphs)
        with pytest.raises(FedgeError, match=MISTAKES[body]):
            submit(store, job_with(tmp_path, body))
        assert not store.runs()


FAILURES = {
    coordinator("server", "more if given.round < 3 else 1 / 0"): (2, "server hook at mine.py, line 5: ZeroDivision"),
    coordinator("server", "replace(more, changes={'model/x': 0})"): (0, 'proposes "model/x", which is not a global'),
    coordinator("server", "given.model['input/std'].fill(0)"): (
        0,
        "line 5: ValueError: assignment destination",
    ),
    coordinator("hyper", "{'mu': 1 / (given - 3)}"): (2, "hyper hook at mine.py, line 5: ZeroDivisionError"),
    coordinator("weigh", "dict.fromkeys(more, -1)"): (0, "must return a dict of finite numbers, none negative"),
}


@pytest.mark.parametrize("body", FAILURES, ids=range(len(FAILURES)))
def test_a_coordinators_half_that_fails_ends_the_run_with_the_rounds_before_it_kept(tmp_path, waves, body):
    job = job_with(tmp_path, body, model=MLP | {"engine": "torch"})
    status = toys.run(tmp_path / "fleet", waves, job, lambda: TorchEngine(None, methods=[(HEAD + body).encode()]))
    assert (status.state, status.round) == ("failed", FAILURES[body][0])
    assert FAILURES[body][1] in status.detail
    assert all(np.isfinite(value).all() for value in toys.model(tmp_path / "fleet").values())


def test_what_a_hook_says_of_a_boards_data_stays_on_the_board(tmp_path, waves):
    body = hooks("augment=lambda tensors, x: x if tensors['hyper/lr'] > 0.09 else {}[float(x.max())]")
    training = {"method": f"{tmp_path}/mine.py:M", "lr_decay": "cosine"}
    with Sites(tmp_path, waves, {"d0": "d0", "unseen": "unseen"}) as sites:
        sites._runners[False] = Runner(TorchEngine(None, methods=[(HEAD + body).encode()]))
        status = sites.run(job_with(tmp_path, body, model=MLP | {"engine": "torch"}, training=training))
    assert (status.round, status.detail) == (1, "no device can train; d0: KeyError; see the device's own log")
