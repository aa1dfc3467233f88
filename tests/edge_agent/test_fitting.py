"""Boards that fit releases for themselves: one run, its two releases, and what each kind of board makes of them."""

import re
import shutil
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest
from click.testing import CliRunner
from msgspec import msgpack
from msgspec.structs import replace

import toys
from fedge import FedgeError, display
from fedge.main import app
from fedge_agent import demands, examiner, fitting
from fedge_agent.data.folder import Files
from fedge_agent.examination import _learnt, examine
from fedge_agent.releases import Held, Own
from fedge_agent.settings import Settings
from fedge_agent.updater import Examine, Updater
from fedge_agent.work import WorkerSettings
from fedge_coordinator.releases import deploying
from fedge_coordinator.store import Store
from fedge_core import tensors
from fedge_core.fitting import Kit
from fedge_core.plan import OWN, unpack_program
from fedge_core.release import Aim, Bounds, Evidence, Gap, KitLabel, signed
from fedge_core.runtime import open_session
from rollouts import Boards
from sites import TOP

JOB = toys.job(
    training={"method": "fedavgm+fedper", "rounds": 10, "lr": 0.1},
    personal={"finetune": True, "adapt": True, "steps": 150},
    export={"calibrate": True, "tolerance": 100},
    evaluation={"holdout": ["away"]},
)
TREE = {"d0": "d0", "d1": "d1", "d2": "d2", "swapped": "away", "faint": "away"}


def write(folder, seed, rows=400, *, classes=toys.CLASSES, labels=None, gain=1.0):
    """`labels` renames the classes. Under a `gain`, the sensor is that much louder."""
    toys.write_waves(folder, seed, rows, classes)
    header, *lines = (line.split(",") for line in (folder / "waves.csv").read_text().splitlines())
    lines = [[gain * float(a), 1000 + gain * (float(b) - 1000), (labels or {}).get(y, y)] for a, b, y in lines]
    (folder / "waves.csv").write_text("".join(",".join(map(str, line)) + "\n" for line in (header, *lines)))
    return folder


SWAPPED, BLIND = {"slow": "fast", "fast": "slow"}, dict.fromkeys(toys.CLASSES, "")


def accuracy(model, folder):
    x, y = toys.samples(folder, JOB, "all")
    return (open_session(model).run(None, {"x": x})[0].argmax(1) == y).mean()


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """Release 1 is in float32 and release 2 in int8. Both have been deployed."""
    folder = tmp_path_factory.mktemp("fitting")
    data = toys.write_fleet(folder / "data")
    write(data / "swapped", 7, labels=SWAPPED)
    write(data / "faint", 8, gain=0.11)
    with Boards(folder, data, TREE) as boards:
        boards.trained, boards.rollouts, boards.files = boards.run(JOB), [], []
        for precision in "float32", "int8":
            with Store(folder / TOP) as store:
                deploying.deploy_run(store, None, precision, Bounds(), ["swapped", "d2"])
            boards.rollouts.append(boards.settle())
            boards.files.append((folder / "swapped.state/model.onnx").read_bytes())
        holdings = boards.releases("swapped").holdings()
        boards.held = {"float32": replace(holdings.previous, own=None), "int8": replace(holdings.serving, own=None)}
        yield boards


@pytest.fixture
def board(fleet, tmp_path):
    """Examines a release on other data, and gives what it made of it, and the file that it would serve."""
    shutil.copytree(fleet.releases("swapped").shelf.folder, tmp_path / "releases")
    shelf = type(fleet.releases("swapped").shelf)(tmp_path / "releases", durable=False)

    def fit(data, held=fleet.held["float32"], **options):
        found = examine(Examine(Aim(1, 1, held.digest, None), held, None, False), shelf, Files(data), **options)
        assert found.report.verdict == "sound"
        return found.own, shelf.get(replace(held, own=found.own).model)

    fit.shelf, fit.plain = shelf, shelf.get(fleet.held["float32"].model)
    return fit


def test_a_run_scores_own_models_beside_the_global_one(fleet):
    status = fleet.trained
    assert min(status.validation["accuracy"], status.validation["personal_accuracy"]) > 0.9
    scores = {
        entry.round: entry.holdout.metrics
        for entry in fleet.fleet().history()
        if entry.holdout and entry.holdout.metrics
    }
    assert "adapted_accuracy" not in scores[0]
    assert scores[10]["adapted_accuracy"] > scores[10]["accuracy"] + 0.01
    said = [line.split()[0] for line in display.summary(status)]
    assert said[1:5] == ["validation", "personal", "held", "adapted"]


def test_local_layers_stay_on_the_board_and_are_where_its_fit_starts(fleet, board):
    with Store(fleet.folder / TOP) as store:
        series, program = store.run(1).state.series, unpack_program(store.blobs(1)["program"])
    assert set(program.tensors(OWN)) == {f"{OWN}model/head.weight", f"{OWN}model/head.bias"}
    assert not any("kept/" in upload.tensor for plan in program.plans.values() for upload in plan.uploads)
    learnt = _learnt(fleet.folder / "d2.state", series)
    assert np.abs(tensors.load(learnt)[f"{OWN}model/head.weight"]).max() > 0.01
    with_them, _ = board(fleet.data / "d2", learnt={series: learnt}.get)
    assert with_them.model != board(fleet.data / "d2")[0].model
    assert tensors.load(board.shelf.get(with_them.kept)).keys() == program.tensors(OWN).keys()


@pytest.mark.parametrize("release", [0, 1])
def test_a_board_serves_its_own_model_in_either_precision(fleet, tmp_path, release):
    later, held = write(tmp_path, 99, labels=SWAPPED), [*fleet.held.values()][release]
    plain, own = fleet.releases("swapped").shelf.get(held.model), fleet.files[release]
    assert accuracy(plain, later) < 0.4 < 0.9 < accuracy(own, later)
    assert 0 < len(own) - len(plain) < 40
    assert open_session(own).get_modelmeta().custom_metadata_map["fedge.fitted"] == "fine-tuned"


def test_a_canary_judges_its_own_model_on_what_it_did_not_fit_on(fleet):
    first, second = ({each.name: each.detail for each in rollout.canaries} for rollout in fleet.rollouts)
    held_back = len(toys.samples(fleet.data / "swapped", JOB, "validation")[1])
    assert re.match(rf"accuracy (100|9\d).\d% against 33.3% by chance on {held_back} samples", first["swapped"])
    assert re.match(rf"accuracy (100|9\d).\d% against (100|9\d).\d% on {held_back} samples", second["swapped"])


def test_status_says_what_each_board_serves(fleet):
    status = fleet.fleet().status()
    [found] = (device.fitted for device in status.devices if device.name == "swapped")
    assert found.way == "fine-tuned" and found.error < 0.1 < 0.6 < found.global_error
    assert any("serves its own model (fine-tuned on " in line for line in display.details(status))


def test_save_writes_the_file_that_is_served(fleet, tmp_path):
    def save(folder, output):
        return CliRunner().invoke(app, ["save", f"--dir={folder}", f"--output={output}"], catch_exceptions=False)

    state = fleet.folder / "swapped.state"
    assert "serves its own model" in save(state, tmp_path / "own.onnx").stdout
    assert (tmp_path / "own.onnx").read_bytes() == (state / "model.onnx").read_bytes()
    for folder, output, said in (fleet.folder / TOP, "x", "fedge export"), (state, state / "model.onnx", "link"):
        with pytest.raises(FedgeError, match=said):
            save(folder, tmp_path / output)


def test_a_class_that_a_board_lacks_is_not_forgotten(fleet, board, tmp_path):
    own, model = board(write(tmp_path / "two", 5, classes=["slow", "medium"]))
    assert own.fitted.way == "fine-tuned"
    assert accuracy(model, write(tmp_path / "third", 6, classes=["fast"])) > 0.9


def test_a_model_that_is_worse_on_validation_is_not_served(board, tmp_path):
    """The last 15% of each class is as the fleet has it, and the rest is not."""
    (write(tmp_path / "data", 5, 680, labels=SWAPPED) / "waves.csv").rename(tmp_path / "data/earlier.csv")
    own, model = board(write(tmp_path / "data", 6, 120))
    assert (own.fitted.note, model) == ("its own model is worse on its validation data", board.plain)


@pytest.mark.parametrize(("balanced", "worse"), [(Gap(0.3, 0.2, 0.05), True), (Gap(0.3, 0.2, 0.15), False)])
def test_a_rare_class_does_not_pay_for_the_others(balanced, worse):
    assert fitting._is_worse(Evidence("served", 100, Gap(0.05, 0.1, 0.01), balanced)) == worse


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_board_with_no_labels_adapts_to_its_sensor(fleet, board, tmp_path, precision):
    own, model = board(write(tmp_path / "blind", 5, labels=BLIND, gain=0.11), fleet.held[precision])
    later = write(tmp_path / "later", 6, gain=0.11)
    assert own.fitted.way == "adapted"
    assert accuracy(model, later) > max(0.95, accuracy(board.plain, later) + 0.02)


def test_adapting_leaves_usual_input_known(board, tmp_path):
    own, model = board(write(tmp_path / "blind", 5, labels=BLIND))
    x, _ = toys.samples(write(tmp_path / "later", 6), JOB, "all")
    before, after = (open_session(each).run(["novelty"], {"x": x})[0].mean() for each in (board.plain, model))
    assert (own.fitted.way, after) == ("adapted", pytest.approx(before, rel=0.25))


@pytest.mark.parametrize(
    ("site", "said"),
    [
        ({"classes": ["slow"], "rows": 1200}, "some class is rare or missing"),
        ({"classes": ["slow", "fast"], "rows": 600}, "some class is rare or missing"),
        ({"rows": 100}, "fewer than 100 samples"),
    ],
)
def test_adapting_is_off_where_it_would_hurt(board, tmp_path, site, said):
    own, model = board(write(tmp_path / "blind", 5, labels=BLIND, **site))
    assert (own.fitted.way, model) == ("", board.plain)
    assert said in own.fitted.note


def test_it_fits_again_once_enough_is_new_and_keeps_its_model_when_the_labels_go(fleet, board, tmp_path):
    data = write(tmp_path / "data", 5, labels=SWAPPED)
    first, _ = board(data)

    def grown(name, seed, rows, labels=SWAPPED):
        (write(tmp_path / "more", seed, rows, labels=labels) / "waves.csv").rename(data / name)
        return board(data, replace(fleet.held["float32"], own=first))[0]

    assert grown("x.csv", 6, 40) == first
    assert grown("x.csv", 6, 200).fitted.samples > 1.4 * first.fitted.samples
    (data / "x.csv").unlink()
    assert grown("waves.csv", 6, 400, BLIND) == first


@pytest.mark.parametrize("fault", ["graph", "baker", "slot"])
def test_a_kit_is_checked_and_a_board_that_cannot_fit_serves_the_global_model(fleet, board, fault):
    held = fleet.held["float32"]
    kit = msgpack.decode(board.shelf.get(held.manifest.kit.digest), type=Kit)
    graphs = {name: graph.replace(b"\x22\x03Add", b"\x22\x03Bad") for name, graph in kit.program.graphs.items()}
    spoilt = {
        "graph": {"program": replace(kit.program, graphs=graphs)},
        "baker": {"baker": kit.baker.replace(b"Identity", b"Optional")},
        "slot": {"slots": (held.manifest.size, *kit.slots[1:])},
    }
    label = KitLabel(board.shelf.put(content := msgpack.encode(replace(kit, **spoilt[fault]))), len(content))
    own, model = board(fleet.data / "d0", Held(signed(msgpack.encode(replace(held.manifest, kit=label)), bytes(32))))
    assert model == board.plain
    assert ("does not match" if fault == "slot" else "is not allowed") in own.fitted.note


def test_a_process_that_dies_fitting_is_followed_by_one_that_only_checks(fleet, board, tmp_path, monkeypatch):
    reports, held, spawn = SimpleQueue(), fleet.held["float32"], examiner.Examiner._spawned
    settings = WorkerSettings("fedge_agent.worker", "", str(fleet.data / "d0"), str(tmp_path), 1, 400 << 20)

    def dying(self):
        monkeypatch.undo()
        (process := spawn(self)).kill()
        return process

    monkeypatch.setattr(examiner.Examiner, "_spawned", dying)
    real = examiner.Examiner(bytes(32), settings, SimpleNamespace(live=False), reports.put)
    real.take(Examine(aim := Aim(1, 1, held.digest, Bounds()), held, None, True))
    found = reports.get(timeout=180)
    assert (found.report.verdict, found.own.model, found.own.fitted.note) == ("sound", None, examiner.DIED)
    real.take(Examine(replace(aim, bounds=None), replace(held, own=found.own), None, False, again=True))
    assert reports.get(timeout=180).own.fitted.way == "fine-tuned"


def test_under_privacy_a_board_tells_nothing_of_its_fit(fleet):
    holdings = fleet.releases("swapped").holdings()
    held = holdings.serving
    private = replace(held.manifest, kit=replace(held.manifest.kit, private=True))
    private = replace(holdings, serving=replace(held, release=signed(msgpack.encode(private), bytes(32))))
    usual, discreet = Updater(b"", holdings), Updater(b"", holdings)
    discreet.discreet = True
    assert [bool(one.standing(0).fitted) for one in (usual, discreet, Updater(b"", private))] == [True, False, False]
    assert demands.unscored(Examine(holdings.aim, held, None, True), Settings(require_secure_aggregation=True)).excuse


def test_own_models_outlast_restarts_return_on_rollback_and_are_made_again_if_damaged(fleet):
    link = fleet.folder / "swapped.state/model.onnx"
    fleet.start("swapped")
    fleet.examined.clear()
    assert link.read_bytes() == fleet.files[1]
    assert fleet.roll_back().switched == len(TREE)
    assert (link.read_bytes(), fleet.examined) == (fleet.files[0], [])

    link.resolve().write_bytes(b"damaged")
    assert fleet.releases("swapped").holdings().serving.own == Own(
        replace(Own().fitted, note="its own model was damaged"),
        kept=fleet.releases("swapped").holdings().serving.own.kept,
    )
    fleet.start("swapped")
    fleet._act("swapped", fleet.nodes["swapped"]._updater.refit())
    fleet.wait(2)
    assert link.read_bytes() == fleet.files[0]
