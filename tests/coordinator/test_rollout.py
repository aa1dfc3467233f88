"""Rollouts from end to end, on a virtual clock."""

import random
import shutil
from itertools import count

import pytest
from msgspec.structs import replace

import toys
from fedge import FedgeError
from fedge_agent.updater import Commit, Keep
from fedge_coordinator import enrolment
from fedge_coordinator.store import Store
from fedge_core.release import PART
from rollouts import Boards, linear, threshold, write_table
from sites import TOP

NAMES = "abcdef"
GOOD, BETTER, BEST, BAD = threshold(0.1), threshold(0.02), threshold(0.0), threshold(0.8)
LARGE = threshold(0.02, ballast=3 * PART)


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)


@pytest.fixture
def boards(tmp_path):
    for name in NAMES:
        write_table(tmp_path / "data" / name)
    with Boards(tmp_path, tmp_path / "data", {name: name for name in NAMES}) as made:
        yield made


def everyone(number):
    return dict.fromkeys(NAMES, number)


def test_a_release_goes_to_canaries_and_only_then_to_everyone(boards):
    found = boards.deploy(GOOD)
    assert (found.state, found.switched, found.boards, boards.serving()) == ("done", 6, {1: 6}, everyone(1))
    assert [canary.verdict for canary in found.canaries] == ["sound"] * 3
    assert "by chance on 240 samples" in found.detail  # a fifth of three boards' rows
    # Each board scores it once: the canaries first.
    assert sorted(boards.examined[:3]) == [(canary.name, 1) for canary in found.canaries]
    assert sorted(boards.examined) == [(name, 1) for name in NAMES]
    assert [device.release for device in boards.fleet().status().devices] == [1] * 6
    assert (boards.folder / "a.state/model.onnx").read_bytes() == GOOD


def test_a_worse_release_is_stopped_and_never_served(boards):
    boards.deploy(GOOD)
    found = boards.deploy(BAD, ["b"])
    assert (found.state, found.release, found.serving) == ("stopped", 2, 1)
    assert found.detail.startswith("b got worse: accuracy")
    boards.wait(200)
    assert {number for _, number in boards.switches} == {0, 1}
    assert [name for name, number in boards.examined if number == 2] == ["b"]
    assert boards.deploy(BETTER).boards == {3: 6}


def test_a_first_release_must_beat_chance(boards):
    found = boards.deploy(threshold(5))  # always "low"
    assert (found.state, boards.serving()) == ("stopped", everyone(0))
    assert "not shown to be better than chance" in found.detail
    assert len(found.canaries) == 6


def test_a_board_that_would_get_worse_keeps_its_release_until_told_to_bear_it(boards):
    write_table(boards.data / "f", border=0.8)
    boards.deploy(BAD, ["f"])
    write_table(boards.data / "a")
    found = boards.deploy(BEST, ["a"])
    assert (found.state, found.refused, boards.serving()) == ("done", 1, everyone(2) | {"f": 1})
    assert boards.fleet().status().devices[-1].release_note.startswith("refused release 2: accuracy")
    boards.start("f")
    boards.wait(100)
    assert boards.examined.count(("f", 2)) == 1
    assert boards.deploy(BEST, tolerance=0.9).boards == {2: 6}


@pytest.mark.parametrize("trouble", ["off", "hung", "unlabelled", "few", "resting"])
def test_no_evidence_is_never_a_pass(boards, trouble):
    boards.deploy(GOOD)
    if trouble == "off":
        boards.kill("a")
    elif trouble == "hung":
        boards.mute.add("a")
    elif trouble == "resting":
        boards.report("a", resting="its battery is low")
    else:
        write_table(boards.data / "a", 20, labelled=trouble == "few")
    found = boards.deploy(BETTER, ["a"], timeout=100)
    assert (found.state, boards.serving()) == ("stopped", everyone(1))
    said = {"unlabelled": "a has no evidence", "few": "20 samples between them", "resting": "as its battery is low"}
    assert said.get(trouble, "a did not report within 100 s") in found.detail


def test_the_default_group_grows_until_it_has_evidence_and_spares_held_out_boards(boards):
    for name in "abcd":
        write_table(boards.data / name, labelled=False)
    found = boards.deploy(GOOD, taught="abcd", holdout=["f"])
    assert [canary.name for canary in found.canaries][3:] and "f" not in [canary.name for canary in found.canaries]
    assert "on 400 samples" in found.detail  # all of e's, which it was not trained on
    assert boards.serving() == everyone(1)


def test_rollback_needs_no_download_and_no_scoring(boards):
    boards.deploy(threshold(0.1, ballast=PART))
    boards.deploy(LARGE)
    boards.report("a", resting="it is cooling down")
    boards.received.clear()
    examined, began = len(boards.examined), boards.now
    found = boards.roll_back()
    assert (found.rollback, found.release, boards.serving()) == (True, 1, everyone(1))
    assert boards.now - began <= 2
    assert max(boards.received[name] for name in NAMES) < 500
    assert len(boards.examined) == examined


def test_rollback_walks_back_through_what_was_served(boards, caplog):
    caplog.set_level("INFO")
    with pytest.raises(FedgeError, match="nothing to roll back"):
        boards.roll_back()
    for model in GOOD, BAD, BETTER, BEST:
        boards.deploy(model)
    with pytest.raises(FedgeError, match=r"release 2 is not among those to go back to \(3, 1\)"):
        boards.roll_back(2)
    assert [boards.roll_back().boards for _ in range(2)] == [{3: 6}, {1: 6}]
    with pytest.raises(FedgeError, match="release 1 is the first"):
        boards.roll_back()
    assert (boards.roll_back(0).boards, boards.serving()) == ({0: 6}, everyone(0))
    assert not (boards.folder / "a.state/model.onnx").is_symlink()
    logged = [line.removeprefix("rolling back to ") for line in caplog.messages if line.startswith("rolling back")]
    assert logged == ["release 3", "release 1", "no release"]


def test_rollback_during_a_trial_only_ends_it(boards):
    boards.deploy(GOOD)
    boards.deploy(BETTER)
    boards.mute.add("a")
    boards.deploy(BEST, ["a"], wait=False)
    assert boards.wait(20).state == "canary"
    with pytest.raises(FedgeError, match="still with its canaries"):
        boards.deploy(BAD)
    assert (boards.roll_back().state, boards.serving()) == ("stopped", everyone(2))


def test_boards_that_were_off_or_are_new_or_replaced_catch_up(boards):
    boards.kill("a")
    boards.wait(100)
    boards.deploy(GOOD)
    found = boards.deploy(BETTER)
    assert (found.switched, found.away, boards.serving()["a"]) == (5, 1, 0)
    boards.start("a")
    write_table(boards.data / "g")
    boards.enrol("g", TOP)
    with Store(boards.folder / TOP) as store:
        enrolment.revoke(store, "b")
    shutil.rmtree(boards.folder / "b.state")
    boards.enrol("b", TOP)
    assert (boards.wait(10).boards, boards.serving()) == ({2: 7}, everyone(2) | {"g": 2})
    assert ("a", 1) not in boards.examined


def test_a_power_cut_at_any_step_leaves_a_whole_release_serving(boards):
    boards.deploy(GOOD)
    kept, steps = [], count()

    def cut(name, step):
        if name == "a" and isinstance(step, Keep | Commit) and next(steps) % 2:
            boards.kill("a")
            seen.append(boards.serving()["a"])
            boards.later(1, boards.start, "a")
        elif name == "a" and isinstance(step, Keep):
            kept.append(step)

    seen, boards.before_step = [], cut
    boards.deploy(LARGE, ["b"])
    boards.before_step = lambda *_: None
    boards.wait(10)
    assert len(seen) >= 4 and seen == sorted(seen) and {*seen} <= {1, 2}
    assert len(kept) == 4  # no part was fetched and kept twice
    assert boards.serving() == everyone(2)
    assert len([*(boards.folder / "a.state/releases").iterdir()]) == 2


def test_a_damaged_model_is_fetched_again(boards):
    boards.deploy(GOOD)
    (boards.folder / "a.state/model.onnx").resolve().write_bytes(BAD)
    assert boards.serving()["a"] == 0
    boards.start("a")
    boards.wait(10)
    assert (boards.folder / "a.state/model.onnx").read_bytes() == GOOD


def test_replayed_messages_change_nothing(boards):
    tape = []
    boards.link = lambda *sent: tape.append(sent) or [0.01]
    boards.deploy(GOOD)
    boards.deploy(BETTER)
    boards.roll_back()
    boards.deploy(BEST)
    boards.start("a")
    boards.switches.clear()
    for sent in [*tape, *reversed(tape)]:
        boards._deliver(*sent)
        boards.wait(0.001) if sent[1] == "a" else None
    assert {number for _, number in boards.switches} <= {3}
    assert (boards.wait(100).boards, boards.serving()) == ({3: 6}, everyone(3))


@pytest.mark.parametrize("seed", range(3))
def test_a_rollout_survives_a_bad_broker_and_restarts_of_the_coordinator(boards, seed):
    dice = random.Random(seed)
    boards.link = lambda *_: [dice.uniform(0.01, 0.3) for _ in range(dice.choice([0, 1, 1, 1, 2]))]
    boards.deploy(LARGE, wait=False)
    for _ in range(4):
        boards.wait(dice.uniform(1, 40))
        boards.start(TOP)
    boards.settle()
    boards.wait(400)
    assert boards.serving() == everyone(1)


def test_a_restored_folder_leaves_boards_alone_until_it_is_told_otherwise(boards):
    boards.deploy(GOOD)
    with Store(boards.folder / TOP) as store:
        backup = store.rollout()
        boards.deploy(BETTER)
        store.set_rollout(backup)
    boards.start(TOP)
    found = boards.wait(100)
    assert (found.refused, boards.serving()) == (6, everyone(2))
    assert "later orders" in found.reasons["a"]
    assert boards.deploy(BEST).boards == {3: 6}


def test_a_board_keeps_to_its_bytes_and_says_so(boards):
    boards.report("a", bytes_left=100_000)
    boards.wait(40)
    boards.received.clear()
    found = boards.deploy(LARGE)
    assert "a" not in [canary.name for canary in found.canaries]
    boards.wait(600)
    assert (found.switched, found.away) == (5, 1) and boards.received["a"] < 2000
    assert "too few bytes left" in boards.fleet().status().devices[0].release_note

    def meter(sender, receiver, frame):
        """As its meter does, in the middle of a part too."""
        boards.later(0.02, lambda: boards.report("a", bytes_left=max(0, 170_000 - boards.received["a"])))
        return [0.01]

    boards.link = meter
    for _ in range(3):  # days, each with room for one whole part
        assert boards.serving()["a"] == 0
        boards.received.clear()
        boards.report("a", bytes_left=170_000)
        boards.wait(30)
        assert boards.received["a"] < 150_000
    assert boards.wait(10).boards == {1: 6}


def test_a_rollout_goes_on_beside_a_run_and_leaves_it_as_it_would_be(tmp_path, waves):
    job = toys.job(model={"name": "mlp", "args": {}}, training={"rounds": 8})
    tree = {name: name for name in ("d0", "d1", "d2", "unseen")}
    table = replace(job.data, kind="table", channels=("a",), window=None, stride=None)
    found = []
    for folder in "alone", "beside":
        with Boards(tmp_path / folder, waves, tree) as boards:
            boards.link = lambda *_: [0.05]
            boards.submit(job)
            if folder == "beside":
                with Store(boards.folder / TOP) as store:
                    boards.deploy(linear([[0, 0, 0]], [1, 0, 0], 2 * PART), data=table, wait=False)
                    state = store.rollout()
                    store.set_rollout(replace(state.serving(state.trial), trial=None, stage="passed"))
            found.append(boards.run())
    assert boards.serving() == dict.fromkeys(tree, 1)
    assert found[0].model_sha256 == found[1].model_sha256
    assert found[1].bytes_down == pytest.approx(found[0].bytes_down, abs=2000)
    assert found[1].seconds == pytest.approx(found[0].seconds, rel=0.05)


@pytest.fixture
def sites(tmp_path):
    for name in NAMES:
        write_table(tmp_path / "data" / name)
    with Boards(tmp_path, tmp_path / "data", {"north": ["a", "b", "c"], "south": ["d", "e"], "f": "f"}) as made:
        made.wait(30)
        yield made


def test_a_gateway_fetches_a_release_once_for_its_site(sites):
    sent = []
    sites.link = lambda sender, receiver, frame: (
        sent.append(len(frame) * (sender + receiver == TOP + "north")) or [0.01]
    )
    found = sites.deploy(LARGE)
    assert (found.switched, found.boards, sites.serving()) == (6, {1: 6}, everyone(1))
    assert 3 * PART < sum(sent) < 3.2 * PART
    assert [device.release for device in sites.fleet("north").status().devices] == [1] * 3


def test_canaries_behind_a_gateway_stop_a_release_and_a_site_rolls_back(sites):
    sites.deploy(GOOD)
    found = sites.deploy(BAD, ["north"])
    assert found.state == "stopped" and found.detail.startswith("north got worse: ")
    assert {number for _, number in sites.switches} == {0, 1}
    sites.kill("d")
    sites.wait(100)
    found = sites.deploy(BETTER, ["north"])
    assert (found.switched, found.away, found.boards) == (5, 1, {1: 1, 3: 5})
    sites.start("south")
    sites.start("d")
    assert sites.wait(60).boards == {3: 6}
    assert (sites.roll_back().boards, sites.serving()) == ({1: 6}, everyone(1))
