"""Runs with different architectures, where the devices of each never see one of the classes."""

import numpy as np
import pytest

import toys
from fedge_core.codec import decode_pieces
from fedge_core.errors import JobError
from fedge_core.job_file import changed, load_job
from fedge_core.plan import unpack_program
from fedge_learning.prototypes import COUNTS, SUMS
from sites import TOP

SEEN = {"big0": "slow medium", "big1": "slow medium", "pi0": "medium fast", "pi1": "medium fast"}
TREE = {name: name for name in SEEN} | {"big-unseen": "unseen", "pi-unseen": "unseen"}
JOB = toys.job(models={"small": {"devices": ["pi*"], "args": {"widths": [12]}}}, training={"rounds": 24})


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("waves")
    for seed, name in enumerate(TREE):
        toys.write_waves(folder / name, seed, classes=SEEN.get(name, " ".join(toys.CLASSES)).split())
    toys.write_waves(folder / "big0" / "few", 9, rows=60, classes=["fast"])
    return folder


@pytest.fixture(scope="module")
def taught(fleet_of, data):
    sites = fleet_of(data, TREE)
    sites.outcomes = {}
    sites.spoil = lambda work, outcome: sites.outcomes.setdefault((work.device, work.task.serial), outcome)
    sites.run(JOB)
    return sites


def test_each_architecture_learns_the_class_that_only_the_others_devices_have(fleet_of, data, taught):
    apart = fleet_of(data, TREE).run(changed(JOB, {"teaching.share": 0}))
    assert apart.models[1].holdout["accuracy"] <= 2 / 3
    assert [(model.name, model.holdout["accuracy"] > 0.9) for model in taught.fleet().status().models] == [
        ("main", True),
        ("small", True),
    ]


def test_a_board_is_sent_its_own_architecture_alone(taught):
    sent = [(work.device, unpack_program(work.program).job) for work in taught.works if work.program]
    assert sorted((name, job.model.args["widths"], job.models) for name, job in sent) == [
        (name, [12] if name.startswith("pi") else [8, 16], {}) for name in sorted(TREE)
    ]


def test_no_prototype_comes_from_a_held_out_device_or_from_under_ten_samples(taught):
    probes = [work for work in taught.works if work.task.plan == "probe"]
    assert {work.device for work in probes} == SEEN.keys()
    program = unpack_program(next(work.program for work in taught.works if work.device == "big0"))
    uploads = taught.outcomes["big0", next(work.task.serial for work in probes if work.device == "big0")].uploads
    sent = decode_pieces(uploads, program.plans["probe"].upload_layout(program.layout))
    assert [np.any(sent[name].values, 1).tolist() for name in (COUNTS, SUMS)] == [[True, True, False]] * 2


def test_restarts_do_not_change_what_is_taught(fleet_of, data, taught):
    (sites := fleet_of(data, TREE)).submit(JOB)
    for seen in 32, 35, 50:  # during a sitting, and in later rounds
        sites.run(until=lambda seen=seen: len(sites.works) >= seen)
        sites.start(TOP)
    assert sites.run().model_sha256 == taught.fleet().status().model_sha256


def test_a_device_gets_the_model_that_names_it_most_exactly():
    patterns = {"a": ["pi-*"], "b": ["pi-zero-*"], "c": ["north"], "d": ["pi-zero-7"]}
    job = toys.job(models={name: {"devices": own} for name, own in patterns.items()})
    devices = (
        ("jetson", "south"),
        ("pi-4", "south"),
        ("pi-zero-1", "south"),
        ("pi-zero-1", "north"),
        ("pi-zero-7", "north"),
    )
    assert [job.model_for(*device) for device in devices] == ["main", "a", "b", "c", "d"]


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[models.small]\nname = 'mlp'", "models.small.devices is missing"),
        ("[models.small]\ndevice = ['a']", "did you mean"),
        ("[models]\nname = 'mlp'", "is .model. meant"),
        ("[models.Main]\ndevices = ['a']", "is taken"),
        ("[models.'../up']\ndevices = ['a']", "letters, digits"),
        ("[models.a]\ndevices = ['x']\n[models.b]\ndevices = ['x']", "both models.a and models.b"),
        ("[models.a]\ndevices = ['x']\n[clusters]\ncount = 2", "cannot go with .models."),
        ("[teaching]\nshare = 0.5", "goes with several architectures"),
        ("[clusters]\ncount = 2\n[privacy]\nsecure_aggregation = true", "clusters.count cannot go with privacy.secure"),
        ("[models.a]\ndevices = ['x']\n[privacy]\nepsilon = 8", ".models. cannot go with privacy.epsilon"),
    ],
)
def test_a_job_that_cannot_have_several_models_says_why(tmp_path, text, said):
    (tmp_path / "job.toml").write_text(toys.JOB + text)
    with pytest.raises(JobError, match=said):
        load_job(tmp_path / "job.toml")


def test_sites_that_contradict_each_other_do_not_spoil_each_others_models(fleet_of, tmp_path):
    for seed, name in enumerate(TREE):
        toys.write_waves(tmp_path / name, seed)
        if name.startswith("pi"):
            file = tmp_path / name / "waves.csv"
            file.write_text(file.read_text().replace("slow", "?").replace("fast", "slow").replace("?", "fast"))
    status = fleet_of(tmp_path, TREE).run(changed(JOB, {"teaching.share": 1}))
    assert min(model.holdout["accuracy"] for model in status.models) > 0.95
