"""Releases with a model for each of two kinds of board, whose borders between the classes differ."""

import pytest

from fedge_coordinator.releases import deploying
from fedge_coordinator.several.audience import Audience
from fedge_coordinator.store import Store
from fedge_core.release import Bounds
from rollouts import Boards, release_of, threshold, write_table
from sites import TOP

BORDERS = {"left": -0.4, "right": 0.4}
KNOWN = {f"{kind}{number}": kind for kind in BORDERS for number in range(4)}
CLUSTERS = Audience(releases={}, otherwise="left", devices=KNOWN, domains={"east": "right"})
ARCHITECTURES = Audience(releases={}, otherwise="left", patterns={"right": ("right*",)})


@pytest.fixture
def boards(tmp_path):
    for name, kind in KNOWN.items():
        write_table(tmp_path / "data" / name, border=BORDERS[kind])
    with Boards(tmp_path, tmp_path / "data", {name: name for name in KNOWN}) as made:
        yield made


def deploy(boards, left, right, audience=CLUSTERS):
    made = {kind: deploying.Made(*release_of(threshold(at)), KNOWN) for kind, at in (("left", left), ("right", right))}
    with Store(boards.folder / TOP) as store:
        deploying.deploy_models(store, made, audience, Bounds())
    return boards.settle()


def join(boards, name, domain=None, **table):
    write_table(boards.data / name, **table)
    boards.enrol(name, TOP, domain)
    boards.wait(10)


def served(boards, name):
    return (boards.folder / f"{name}.state/model.onnx").read_bytes()


@pytest.mark.parametrize("audience", [CLUSTERS, ARCHITECTURES])
def test_each_model_has_its_canaries_and_all_go_back_together(boards, audience):
    found = deploy(boards, -0.3, 0.3, audience)
    assert sorted(KNOWN[canary.name] for canary in found.canaries) == ["left"] * 3 + ["right"] * 3
    assert deploy(boards, -0.4, 0.4, audience).boards == {2: 8}
    assert {name: served(boards, name) for name in KNOWN} == {name: threshold(BORDERS[KNOWN[name]]) for name in KNOWN}
    assert boards.roll_back().boards == {1: 8}
    assert (served(boards, "left0"), served(boards, "right0")) == (threshold(-0.3), threshold(0.3))
    assert {one.name: one.release_model for one in boards.fleet().status().devices} == KNOWN


def test_one_bad_model_stops_them_all(boards):
    deploy(boards, -0.3, 0.3)
    found = deploy(boards, -0.4, -0.5)
    assert (found.state, found.boards, found.detail[:5]) == ("stopped", {1: 8}, "right")


def test_a_model_with_no_board_online_is_not_passed_on_the_others_evidence(boards):
    for number in range(4):
        boards.kill(f"right{number}")
    boards.wait(100)
    found = deploy(boards, -0.4, 0.4)
    assert (found.state, found.detail) == ("stopped", "model right: no board could be a canary within 600 s")


def test_a_new_board_chooses_by_its_labels_or_else_has_its_domains_model_or_the_commonest(boards):
    deploy(boards, -0.4, 0.4)
    join(boards, "labelled", border=0.4)
    join(boards, "odd", "east", border=-0.4)
    join(boards, "blind", "east", labelled=False)
    join(boards, "lone", labelled=False)
    expected = {"labelled": 0.4, "odd": -0.4, "blind": 0.4, "lone": -0.4}
    assert {name: served(boards, name) for name in expected} == {name: threshold(at) for name, at in expected.items()}
    assert [switch for switch in boards.switches if switch[0] == "labelled" and switch[1]] == [("labelled", 1)]


def test_a_new_board_keeps_its_choice_through_a_restart_and_a_rollback(boards):
    deploy(boards, -0.3, 0.3)
    join(boards, "new", border=0.4)
    boards.start(TOP)
    boards.wait(10)
    deploy(boards, -0.4, 0.4)
    assert served(boards, "new") == threshold(0.4)
    examined = len(boards.examined)
    boards.roll_back()
    assert (served(boards, "new"), len(boards.examined)) == (threshold(0.3), examined)
