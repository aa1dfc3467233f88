"""The coordinator and its agents, wired together on the virtual clock, over links that the tests spoil."""

import random
import shutil

import pytest

import toys
from fedge import FedgeError, Fleet

# Wide enough that an uncompressed model travels in chunks, and with state on the devices that must stay in step.
STATEFUL = {
    "model": {"name": "mlp", "args": {"hidden": [400]}},
    "training": {"method": "scaffold", "devices_per_round": 2},
}


class Crash(Exception):
    pass


def trained(folder):
    return [entry for entry in Fleet(folder).history() if entry.kind == "train"]


def switch(device, rounds, delays):
    """Options for a run in which one device's frames are treated so during some rounds."""
    now = {"on": False}

    def watcher(state, _):
        now["on"] = state.phase.kind == "train" and state.phase.round in rounds

    return {"watcher": watcher, "link": lambda name, _: delays if now["on"] and name == device else [0.01]}


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory, waves):
    return toys.run(tmp_path_factory.mktemp("fleet"), waves, toys.job(**STATEFUL))


@pytest.mark.parametrize("seed", range(4))
def test_lost_doubled_and_reordered_frames_do_not_change_the_model(tmp_path, waves, undisturbed, seed):
    chance = random.Random(seed)

    def link(*_):
        return [chance.uniform(0, 4) for _ in range(chance.choice([0, 1, 1, 1, 1, 2]))]

    status = toys.run(tmp_path, waves, toys.job(**STATEFUL), link=link)
    assert (status.model_sha256, status.holdout) == (undisturbed.model_sha256, undisturbed.holdout)


def test_frames_replayed_rounds_later_do_not_change_the_model(tmp_path, waves, undisturbed):
    status = toys.run(tmp_path, waves, toys.job(**STATEFUL), link=lambda *_: [0.01, 0.15, 0.4])
    assert status.model_sha256 == undisturbed.model_sha256


def test_a_run_that_is_cut_off_again_and_again_resumes_to_the_same_model(tmp_path, waves, undisturbed):
    chance, crashes = random.Random(0), 0

    def link(*_):
        if chance.random() < 0.03:
            raise Crash
        return [chance.uniform(0, 0.3)]

    while True:
        try:
            status = toys.run(tmp_path, waves, toys.job(**STATEFUL), link=link)
            break
        except Crash:
            crashes += 1
    assert crashes > 3
    assert (status.run, status.model_sha256) == (1, undisturbed.model_sha256)
    assert [entry.round for entry in trained(tmp_path)] == [1, 2, 3, 4]


def test_a_stopped_run_resumes_to_the_same_model_after_another_has_run(tmp_path, waves, undisturbed):
    fleet = Fleet(tmp_path)
    stopped = toys.run(
        tmp_path, waves, toys.job(**STATEFUL), watcher=lambda state, _: state.round == 2 and fleet.stop()
    )
    assert (stopped.state, stopped.stopped, stopped.round) == ("failed", True, 2)
    assert toys.run(tmp_path, waves, toys.job()).run == 2
    resumed = toys.run(tmp_path, waves, toys.job(**STATEFUL))
    assert (resumed.run, resumed.model_sha256, fleet.status().run) == (1, undisturbed.model_sha256, 1)


def test_another_seed_gives_another_model(tmp_path, waves, undisturbed):
    assert toys.run(tmp_path, waves, toys.job(seed=1, **STATEFUL)).model_sha256 != undisturbed.model_sha256


def test_sync_waits_for_a_silent_device_until_the_deadline_and_records_it(tmp_path, waves):
    job = toys.job(training={"deadline": 200})
    assert toys.run(tmp_path, waves, job, **switch("d1", {2}, [])).state == "done"
    first, second, third, _ = trained(tmp_path)
    assert (second.counted, second.left_out) == (("d0", "d2"), {"d1": "missed the deadline"})
    assert 200 <= round(second.seconds - first.seconds, 6) <= 202
    assert third.seconds - second.seconds < 2


def test_paced_goes_on_without_a_silent_device(tmp_path, waves):
    toys.run(tmp_path, waves, toys.job(training={"schedule": "paced"}), **switch("d1", {2}, []))
    assert trained(tmp_path)[1].counted == ("d0", "d2")
    assert trained(tmp_path)[1].seconds < 10


def test_a_deadline_that_nobody_can_meet_still_lets_the_run_finish(tmp_path, waves):
    job = toys.job(training={"deadline": 0.001, "rounds": 2})
    assert toys.run(tmp_path, waves, job).state == "done"


def test_held_out_data_changes_nothing_but_its_own_score(tmp_path, waves):
    shutil.copytree(waves, tmp_path / "data")
    before = toys.run(tmp_path / "fleet", tmp_path / "data", toys.job(evaluation={"every": 1}))
    toys.write_waves(tmp_path / "data" / "unseen", 99, 900, ["fast"])
    after = toys.run(tmp_path / "fleet", tmp_path / "data", toys.job(evaluation={"every": 1}))
    assert (after.run, after.model_sha256, after.validation) == (2, before.model_sha256, before.validation)
    assert (before.holdout_samples, after.holdout_samples) == (3 * 36, 111)
    assert [entry.round for entry in Fleet(tmp_path / "fleet").history() if entry.holdout] == [0, 1, 2, 3, 4]


def test_a_domain_of_several_devices_is_held_out_and_scored_as_one(tmp_path, waves):
    job = toys.job(simulation={"domains": {"plant": ["d0", "d1"]}}, evaluation={"holdout": ["plant", "unseen"]})
    status = toys.run(tmp_path, waves, job)
    assert {entry.counted for entry in trained(tmp_path)} == {("d2",)}
    plant, unseen = (status.holdout_domains[name]["accuracy"] for name in ("plant", "unseen"))
    assert status.holdout["accuracy"] == pytest.approx((plant * 3 * (36 + 49) + unseen * 3 * 36) / (3 * 121))


def test_a_held_out_device_that_never_answers_is_named_beside_the_score(tmp_path, waves):
    job = toys.job(evaluation={"holdout": ["d0", "unseen"]}, training={"deadline": 50})
    status = toys.run(tmp_path, waves, job, link=lambda name, _: [] if name == "d0" else [0.01])
    assert (status.state, status.holdout_missing, list(status.holdout_domains)) == ("done", ("d0",), ["unseen"])


def test_the_byte_counts_are_the_lengths_of_the_frames(tmp_path, waves):
    sizes = []
    status = toys.run(tmp_path, waves, toys.job(**STATEFUL), link=lambda _, frame: sizes.append(len(frame)) or [0.01])
    joins = 4 * 110  # a request to join is not yet a member's traffic
    assert status.bytes_up + status.bytes_down == pytest.approx(sum(sizes), abs=joins)


def test_a_device_without_usable_data_is_named_once_and_the_rest_carry_on(tmp_path, waves, caplog):
    shutil.copytree(waves, tmp_path / "data")
    toys.write_waves(tmp_path / "data" / "tiny", 0, rows=20)
    status = toys.run(tmp_path / "fleet", tmp_path / "data", toys.job(training={"min_devices": 4}))
    problem = "the data gives 3 usable samples, and a device needs at least 10"
    assert (status.state, {d.name: d.problem for d in status.devices if d.problem}) == ("done", {"tiny": problem})
    assert caplog.text.count(problem) == 1


def test_scores_of_fewer_than_ten_samples_stay_on_the_device(tmp_path, waves):
    status = toys.run(tmp_path, waves, toys.job(evaluation={"validation": 0.05}))
    assert [
        len(toys.samples(waves / name, toys.job(evaluation={"validation": 0.05}), "validation")[1]) >= 10
        for name in ("d0", "d1", "d2")
    ] == [False, False, True]
    assert status.state == "done"
    assert Fleet(tmp_path).history()[-1].validation.samples == 12


def test_a_run_in_which_no_device_has_the_columns_fails_with_the_cause(tmp_path, waves):
    status = toys.run(tmp_path, waves, toys.job(data={"channels": ["a", "c"]}))
    assert status.state == "failed"
    assert "no device can train" in status.detail
    assert '"c"' in status.detail


def test_a_run_that_blows_up_fails_and_says_what_to_change(tmp_path, waves):
    status = toys.run(tmp_path, waves, toys.job(model=STATEFUL["model"], training={"lr": 1e9}))
    assert (status.state, status.round) == ("failed", 0)
    assert "diverged in round 1; lower training.lr" in status.detail


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"evaluation": {"holdout": ["unsen"]}}, 'no domain "unsen" in the data; did you mean "unseen"'),
        ({"training": {"min_devices": 9}}, "the data has 3 training devices, and training.min_devices is 9"),
        ({"simulation": {"domains": {"a": ["d0"], "b": ["d0"]}}}, '"d0" is in both a and b'),
    ],
)
def test_a_simulation_that_could_never_start_is_refused(tmp_path, waves, change, message):
    with pytest.raises(FedgeError, match=message):
        Fleet(tmp_path).simulate(toys.job(**change), waves)


@pytest.mark.parametrize("training", [{"schedule": "paced"}, {"schedule": "sync", "deadline": 200}])
def test_a_run_pauses_while_most_of_its_devices_are_cut_off(tmp_path, waves, training):
    cut = {"frames": 0}

    def watcher(state, entries):
        if entries and state.round == 1:
            cut["frames"] = 40  # some minutes of polls and heartbeats

    def link(name, _):
        if name in ("d1", "d2") and cut["frames"]:
            cut["frames"] -= 1
            return []
        return [0.01]

    toys.run(tmp_path, waves, toys.job(training=training | {"rounds": 8}), link=link, watcher=watcher)
    assert [entry.counted for entry in trained(tmp_path)].count(("d0",)) == 1


def test_a_restored_backup_goes_on_with_devices_that_are_ahead_of_it(tmp_path, waves, undisturbed):
    toys.run(tmp_path, waves, toys.job(training={"rounds": 1}))
    backup = (tmp_path / "fleet.db").read_bytes()
    toys.run(tmp_path, waves, toys.job(training={"rounds": 9}))
    (tmp_path / "fleet.db").write_bytes(backup)
    status = toys.run(tmp_path, waves, toys.job(**STATEFUL))
    assert (status.run, status.model_sha256) == (2, undisturbed.model_sha256)


def test_a_run_with_no_held_out_score_has_not_succeeded(tmp_path, waves):
    shutil.copytree(waves, tmp_path / "data")
    (tmp_path / "data" / "unseen" / "waves.csv").unlink()
    status = toys.run(tmp_path / "fleet", tmp_path / "data", toys.job())
    assert (status.state, status.round) == ("failed", 4)
    assert "no held-out domain could be scored; unseen: " in status.detail


@pytest.mark.parametrize("method", [None, "fedavg"])
def test_a_glitch_in_one_row_swamps_neither_normalization_nor_training(tmp_path, method):
    job = toys.job(training={"rounds": 10, "method": method})
    for seed, name in enumerate(("d0", "d1", "unseen")):
        toys.write_waves(tmp_path / "data" / name, seed, rows=1000)
    toys.run(tmp_path / "clean", tmp_path / "data", job)
    lines = (file := tmp_path / "data" / "d0" / "waves.csv").read_text().splitlines()
    lines[100] = "65535,1000,slow"
    file.write_text("\n".join([*lines, ""]))
    status = toys.run(tmp_path / "glitch", tmp_path / "data", job)
    clean, glitch = (toys.model(tmp_path / name)["input/std"] for name in ("clean", "glitch"))
    assert glitch == pytest.approx(clean, rel=0.01)
    assert (status.holdout["accuracy"] > 0.9, status.notes[0][:21]) == (True, "a few values of a lie")


def test_only_the_named_devices_train_and_the_rest_change_nothing(tmp_path, waves):
    status = toys.run(tmp_path / "named", waves, toys.job(training={"only": ["d1"]}))
    for name in "d1", "unseen":
        shutil.copytree(waves / name, tmp_path / "data" / name)
    assert status.model_sha256 == toys.run(tmp_path / "alone", tmp_path / "data", toys.job()).model_sha256
    assert (status.state, status.trainers, status.untrained) == ("done", 1, [])
    assert [device.name for device in status.devices if device.trains] == ["d1"]
