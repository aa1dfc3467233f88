"""Fleets with gateways, against the same devices enrolled directly."""

import random
import shutil
from itertools import pairwise

import numpy as np
import pytest
from msgspec.structs import replace

import toys
from fedge_agent.work import Failed
from fedge_coordinator.scheduling.pacing import MIN_WORK
from fedge_core.codec import encode_pieces
from fedge_core.messages import Allowance, Condition
from fedge_core.pieces import Whole
from fedge_core.plan import unpack_program
from fedge_gateway import service
from sites import TOP, Sites

TREE = {"a": ["a0", "a1", "a2"], "b": ["b0", "b1"], "solo": "solo", "unseen": ["h0", "h1"]}
FLAT = {name: name for name in ("a0", "a1", "a2", "b0", "b1", "solo")} | {"h0": "unseen", "h1": "unseen"}
EXACT = {"wire": {"compression": "none"}}
# State on devices and gateways that must stay in step, and sites that sit rounds out.
STATEFUL = {
    "model": {"name": "mlp", "args": {"hidden": [400]}},
    "training": {"method": "scaffold", "devices_per_round": 2, "rounds": 3},
}
PACED = {"schedule": "paced", "rounds": 6}


@pytest.fixture
def make(tmp_path, data, tmp_path_factory):
    made, graphs = [], tmp_path_factory.getbasetemp() / "site graphs"
    graphs.mkdir(exist_ok=True)

    def make(tree=TREE, data=data):
        made.append(Sites(tmp_path / f"fleet{len(made)}", data, tree))
        (made[-1].folder / TOP / "graphs").symlink_to(graphs)
        return made[-1]

    yield make
    for sites in reversed(made):
        sites.close()


def assert_alike(sites, flat):
    ours, theirs = toys.model(sites.folder / TOP), toys.model(flat.folder / TOP)
    for name, value in theirs.items():
        if value.dtype.kind == "f":
            np.testing.assert_allclose(ours[name], value, rtol=2e-4, atol=2e-5, err_msg=name)


def in_round(work, device, round):
    return (work.device, work.task.plan, work.task.round) == (device, "train", round)


@pytest.mark.parametrize("method", [None, "scaffold", "ridge", "fediir", "feddyn+moon+wsm"])
def test_without_compression_the_model_and_its_scores_are_the_flat_fleets(make, method):
    job, sites, flat = toys.job(training={"method": method}, **EXACT), make(), make(FLAT)
    ours, theirs = sites.run(job), flat.run(job)
    assert ours.state == "done"
    assert_alike(sites, flat)
    assert (ours.holdout, ours.validation) == tuple(
        pytest.approx(v, rel=1e-3) for v in (theirs.holdout, theirs.validation)
    )
    assert ours.holdout_samples == theirs.holdout_samples == 3 * (36 + 49)
    samples = {device.name: device.samples for device in (*ours.devices, *theirs.devices)}
    assert samples["a"] == samples["a0"] + samples["a1"] + samples["a2"]


def test_a_gateways_folder_shows_its_devices(make):
    sites = make()
    sites.run(toys.job())
    site, unseen = sites.fleet("a").status(), sites.fleet("unseen").status()
    assert (site.state, site.round, site.parameters) == ("done", 4, sites.fleet().status().parameters)
    assert [(d.name, d.updates, d.holdout) for d in site.devices] == [(name, 4, False) for name in TREE["a"]]
    assert [(d.name, d.updates, d.holdout) for d in unseen.devices] == [(name, 0, True) for name in TREE["unseen"]]
    assert {work.task.plan for work in sites.works if work.device in TREE["unseen"]} == {"test"}


def test_lost_frames_and_killed_gateways_do_not_change_the_model(make):
    job, calm, rough, chance, kills = toys.job(**STATEFUL), make(), make(), random.Random(0), []

    def kill():
        for name in "a", "b", "unseen":
            if rough.nodes[name]._agent.working and chance.random() < 0.3:
                kills.append(rough.start(name))
        rough.later(chance.uniform(0, 4), kill)

    rough.link = lambda *_: [chance.uniform(0, 1) for _ in range(chance.choice([0, 1, 1, 1, 1, 1, 1, 1, 1, 2]))]
    rough.later(5, kill)
    ours, theirs = rough.run(job), calm.run(job)
    assert len(kills) > 3
    assert (ours.state, ours.model_sha256, ours.holdout) == ("done", theirs.model_sha256, theirs.holdout)


def test_a_gateway_that_is_killed_mid_round_gets_its_devices_answers_again(make):
    sites = make()
    sites.run(toys.job(), until=lambda: any(in_round(work, "a2", 2) for work in sites.works))
    sites.later(0.3, sites.start, "a")  # a0 has answered by then, and a2 has not
    assert sites.run().state == "done"
    assert sum(in_round(work, "a0", 2) for work in sites.works) == 1
    assert sites.trained("a")[1].counted == ("a0", "a1", "a2")


@pytest.mark.parametrize("loser", ["a0", "a"])
def test_scaffold_starts_afresh_when_a_gateway_or_its_device_has_lost_its_state(make, loser):
    sites, job = make({"a": ["a0", "a1"], "unseen": ["h0"]}), toys.job(training={"method": "scaffold"}, **EXACT)
    sites.run(job, until=lambda: any(in_round(work, "a0", 4) for work in sites.works))
    (sites.folder / f"{loser}.state/progress.msgpack").unlink()
    sites.start(loser)
    assert sites.run().state == "done"
    controls = [value for name, value in toys.model(sites.folder / TOP).items() if "control" in name]
    assert controls
    assert not any(value.any() for value in controls)


def test_devices_roll_back_when_their_gateways_update_does_not_count(make):
    """SCAFFOLD's devices keep state, so one that went on from an update that was lost would move the model."""
    job, sites, flat = toys.job(training={"method": "scaffold", "deadline": 200}, **EXACT), make(), make(FLAT)
    for fleet, cut in (sites, ["a"]), (flat, TREE["a"]):

        def link(sender, receiver, _, fleet=fleet, cut=cut):
            run = fleet.nodes[TOP].machine.run
            return [] if sender in cut and receiver == TOP and run and run.state.phase.round == 2 else [0.01]

        fleet.link, fleet.graph_seconds["solo"] = link, 4.0  # so slow that the others are back by the last round
        fleet.run(job)
    assert sites.trained("a")[1].counted == ("a0", "a1", "a2")
    assert sites.trained()[1].left_out == {"a": "missed the deadline"}
    assert ["a" in entry.counted for entry in sites.trained()] == ["a0" in entry.counted for entry in flat.trained()]
    assert "a" in sites.trained()[-1].counted
    assert sites.fleet("a").status().devices[0].updates == sites.fleet().status().devices[0].updates < 4
    assert_alike(sites, flat)


@pytest.mark.parametrize("fault", ["nan", "garbage", "few samples"])
def test_a_bad_update_is_refused_and_rolled_back_and_the_rest_count(make, fault):
    job, sites, flat = toys.job(training={"method": "scaffold", "rounds": 3}, **EXACT), make(), make(FLAT)

    def spoil(work, done):
        if not in_round(work, "a1", 2):
            return done
        if fault == "few samples":
            return replace(done, result=replace(done.result, samples={"train": 9}))
        program = unpack_program(next(work.program for work in sites.works))
        layout = program.plans["train"].upload_layout(program.layout)
        pieces = {
            name: Whole(np.full(spec.shape, np.nan if "float" in spec.dtype else 0)) for name, spec in layout.items()
        }
        return replace(done, uploads=encode_pieces(pieces, layout) if fault == "nan" else done.uploads[:-9])

    sites.spoil = flat.spoil = spoil
    sites.run(job), flat.run(job)
    second = sites.trained("a")[1]
    assert (second.counted, list(second.left_out), sites.trained()[1].left_out) == (("a0", "a2"), ["a1"], {})
    assert "its update was refused" in second.left_out["a1"]
    assert_alike(sites, flat)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(("training", "longest"), [({"deadline": 100}, 100), (PACED, 5)])
def test_a_dead_or_frozen_device_does_not_make_its_site_miss_the_round(make, frozen, training, longest):
    sites = make({name: TREE[name] for name in ("a", "solo", "unseen")})

    def spoil(work, outcome):
        if not in_round(work, "a1", 3):
            return outcome
        return None if frozen else sites.kill("a1")

    sites.spoil = spoil
    assert sites.run(toys.job(training=training)).state == "done"
    second, third, *_ = top = sites.trained()[1:]
    assert third.seconds - second.seconds < longest
    assert not any("a" in entry.left_out for entry in top)
    assert all("a" in one.counted + other.counted for one, other in pairwise(top))
    assert next(entry.counted for entry in sites.trained("a") if entry.round == 3) == ("a0", "a2")
    assert sites.fleet("a").status().devices[1].lapse.startswith("round 3: ")


def test_a_slow_device_behind_a_gateway_counts_late_and_does_not_hold_up_its_site(make, monkeypatch):
    monkeypatch.setattr("fedge_coordinator.scheduling.pacing.LATE_SHARE", 1 / 4)  # as at a site of ten
    sites = make({"a": ["a0", "a1", "a2", "b0"], "unseen": ["h0"]})
    sites.graph_seconds["a2"] = 0.3
    status = sites.run(toys.job(training=PACED | {"rounds": 20}))
    entries = sites.trained("a")
    assert sum("a2" in entry.late for entry in entries) >= 2
    assert sum("a0" in entry.counted for entry in entries) >= 18
    full = 0.3 * (14 + 3)  # its steps and its validation
    assert entries[-1].seconds - entries[0].seconds < 19 * full / 3
    assert status.holdout["accuracy"] > 0.9


@pytest.mark.parametrize("allowance", [Allowance(0.5), Allowance(2.0), Allowance(1.0, 150), Allowance(1.0, None, 900)])
def test_the_allowance_is_passed_on_and_the_effort_is_what_the_devices_did(make, monkeypatch, allowance):
    sites, efforts, answers = make({"a": TREE["a"], "unseen": ["h0"]}), {}, []
    start, finish = service.Gateway._start, service.Gateway._finish

    def allowed(gateway, work, now):
        start(gateway, replace(work, task=replace(work.task, allowance=allowance)), now)

    def spoil(work, done):
        if work.task.plan == "train":
            efforts[work.device] = done.result.samples["train"], done.result.effort
        return done

    monkeypatch.setattr(service.Gateway, "_start", allowed)
    monkeypatch.setattr(service.Gateway, "_finish", lambda *call: (answers.append(call[1]), finish(*call)))
    sites.spoil = spoil
    sites.run(toys.job(training={"rounds": 1}, model=STATEFUL["model"]))
    [done] = [done for done in answers if done.result.effort.steps]
    effort, samples = done.result.effort, sum(count for count, _ in efforts.values())
    assert done.result.samples["train"] == samples
    assert effort.work == pytest.approx(
        sum(count * max(each.work, MIN_WORK) for count, each in efforts.values()) / samples
    )
    assert 0 < effort.training < max(each.total for _, each in efforts.values()) < effort.total
    if allowance.milliseconds:
        assert max(each.total for _, each in efforts.values()) <= 150
    else:
        assert effort.work == pytest.approx(allowance.work, rel=0.1)
    assert (len(done.uploads) < 1500) == bool(allowance.size)


def test_scores_of_fewer_than_ten_samples_stay_on_their_devices_though_the_site_has_more(make):
    job, sites, flat = toys.job(training={"rounds": 1}, evaluation={"validation": 0.05}), make(), make(FLAT)
    sites.run(job), flat.run(job)
    own = [len(toys.samples(sites.data / name, job, "validation")[1]) for name in FLAT if name[0] != "h"]
    assert sum(count for count in own[:2]) >= 10 > max(own[:2])
    expected = sum(count for count in own if count >= 10)
    assert sites.fleet().history()[-1].validation.samples == flat.fleet().history()[-1].validation.samples == expected


def test_a_device_with_other_units_is_named_and_does_not_swamp_the_normalization(make, data, tmp_path):
    shutil.copytree(data, tmp_path / "data")
    header, *rows = (file := tmp_path / "data" / "a1" / "waves.csv").read_text().splitlines()
    file.write_text("\n".join([header, *(f"{1000 * float(a)},{rest}" for a, rest in (r.split(",", 1) for r in rows))]))
    job, sites, flat = toys.job(training={"rounds": 0}), make(data=tmp_path / "data"), make(FLAT, tmp_path / "data")
    status, _ = sites.run(job), flat.run(job)
    ours, theirs = (toys.model(fleet.folder / TOP)["input/std"] for fleet in (sites, flat))
    assert ours == pytest.approx(theirs, rel=0.01)
    [note] = [*status.notes, *(note for device in status.devices for note in device.notes)]
    assert note.startswith("a1: a: about ") and "times larger" in note


def test_a_held_out_site_says_which_of_its_devices_are_not_in_its_score(make):
    sites = make()
    sites.kill("h1")
    status = sites.run(toys.job(training={"rounds": 1, "deadline": 100}))
    assert (status.state, status.holdout_samples) == ("done", 3 * 36)
    assert status.devices[-1].notes == ("its score leaves out 1 of its 2 devices: h1",)
    assert sites.fleet("unseen").status().holdout_missing == ("h1",)


def test_a_site_whose_devices_cannot_work_says_why_and_is_tried_again_when_one_restarts(make, data, tmp_path):
    shutil.copytree(data, tmp_path / "data")
    for name in TREE["b"]:
        toys.write_waves(tmp_path / "data" / name, 0, rows=20)
    sites = make(data=tmp_path / "data")
    status = sites.run(toys.job(training={"rounds": 8}), until=lambda: any(in_round(w, "a0", 2) for w in sites.works))
    assert status.devices[1].problem.startswith("none of its devices can do the work; b0: the data gives 3 usable")
    toys.write_waves(tmp_path / "data" / "b1", 0)
    sites.start("b1")
    site = sites.run().devices[1]
    assert (site.problem, site.updates > 0) == ("", True)
    assert site.notes[0].startswith("b0 is left out: the data gives 3 usable samples")


def test_a_site_whose_devices_all_blow_up_fails_the_run_with_the_cause(make):
    sites = make({"a": TREE["a"], "unseen": ["h0"]})
    blown = Failed(0, "the numbers blew up", "the numbers blew up", "diverged")
    sites.spoil = lambda work, done: replace(blown, serial=done.serial) if work.task.plan == "train" else done
    assert "diverged in round 1; lower training.lr; a: a0: the numbers" in sites.run(toys.job()).detail


def test_the_coordinator_sees_how_a_site_is_and_waits_for_one_that_rests(make):
    sites = make({"a": TREE["a"], "unseen": ["h0"]})
    for name in TREE["a"]:
        sites.start(name, Condition(resting="its battery is low"))
    assert sites.run(toys.job(), until=lambda: sites.now > 60).devices[0].resting == "its battery is low"
    assert not sites.works
    sites.start("a0", Condition(1 << 20, 4, temperature=50, counts={"labelled": 5}))
    sites.start("a1", Condition(1 << 30, 2, temperature=70, battery=90, counts={"labelled": 7}))
    sites.start("a2", Condition(1 << 32, 1, battery=40))
    sites.run()
    site = sites.run(until=lambda: sites.now > 120).devices[0]
    assert (site.memory, site.cores, site.temperature, site.battery) == (1 << 30, 2, 70, 40)
    assert (site.counts, site.updates) == ({"labelled": 12, "devices": 3}, 4)
    assert site.notes[0].startswith("a0 is left out: its worker may take 1 MiB")


def test_a_site_needs_the_memory_of_one_boards_threads_and_not_of_all_its_boards(make):
    sites = make({"a": TREE["a"], "unseen": ["h0"]})
    for name in TREE["a"]:
        sites.start(name, Condition(512 << 20, 64))  # 64 threads fit, and three times as many would not
    status = sites.run(toys.job())
    assert (status.state, status.devices[0].updates) == ("done", 4)


def test_a_run_that_was_stopped_for_another_resumes_to_the_same_model(make):
    job, calm, sites = toys.job(**STATEFUL), make(), make()
    sites.run(job, until=lambda: any(work.task.round == 2 for work in sites.works))
    sites.fleet().stop()
    assert sites.run(toys.job(training={"rounds": 1})).state == "done"
    assert sites.run(job).model_sha256 == calm.run(job).model_sha256
