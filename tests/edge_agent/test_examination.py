"""What a board makes of one release."""

from math import sqrt

import numpy as np
import onnx
import pytest
from msgspec import msgpack
from msgspec.structs import replace
from nacl.signing import SigningKey

from fedge_agent.data.folder import Files
from fedge_agent.examination import examine
from fedge_agent.examiner import judged
from fedge_agent.releases import Held
from fedge_agent.serving.server import Shadow
from fedge_agent.shelf import Shelf
from fedge_agent.updater import Examine, Updater
from fedge_core import verdict
from fedge_core.errors import PeerError
from fedge_core.job import Data
from fedge_core.messages import Order, Parcel
from fedge_core.release import Aim, Bounds, Evidence, Gap, Report, identity, signed
from fedge_core.release_check import check_release
from rollouts import TABLE, linear, release_of, threshold, write_table

KEY = bytes(32)
AIM = Aim(1, 1, KEY, Bounds())


@pytest.fixture
def board(tmp_path):
    shelf = Shelf(tmp_path / "shelf", durable=False)

    def held(model, data=TABLE, unseen=True, **changes):
        manifest, _ = release_of(model, data)
        shelf.put(model)
        return Held(signed(msgpack.encode(replace(manifest, **changes)), KEY), unseen)

    def report(new, old=None, canary=True):
        return examine(Examine(AIM, new, old, canary), shelf, Files(tmp_path / "data")).report

    report.held, report.data = held, write_table(tmp_path / "data")
    return report


def test_both_releases_are_scored_on_the_same_samples(board):
    [found] = (report := board(board.held(threshold(0.2)), board.held(threshold(0.1)))).evidence
    # 20 of the 400 differ; the floor adds one more.
    noise = sqrt(0.05 * 0.95 / 400 + 1 / 400**2)
    assert (found.kind, found.samples, report.verdict) == ("served", 400, "worse")
    assert (found.gap.new, found.gap.old, found.gap.noise) == pytest.approx((0.1, 0.05, noise))


def test_a_board_that_trained_scores_only_what_it_held_back(board):
    assert board(board.held(threshold(0), unseen=False)).evidence[0].samples == 80
    assert (
        board(board.held(threshold(0)), board.held(threshold(1), unseen=False, validation=0.1)).evidence[0].samples
        == 40
    )
    [found] = board(board.held(threshold(0), unseen=False, validation=0.0)).evidence
    assert (found.samples, found.trained) == (400, True)


def test_noise_on_few_samples_is_not_harm_and_not_a_pass(board):
    write_table(board.data, 40)
    report = board(board.held(threshold(0.1)), board.held(threshold(0)))
    assert report.verdict == "sound"
    assert "worse over all canaries: accuracy 95.0% against 100.0%" in verdict.doubt(report.evidence, Bounds()).reason


def test_losing_a_rare_class_is_harm_although_accuracy_holds(board):
    write_table(board.data, 2000, border=0.98)
    report = board(board.held(threshold(5)), board.held(threshold(0.98)))
    assert report.evidence[0].gap.new == pytest.approx(0.01)
    assert (report.verdict, report.reason) == ("worse", "balanced accuracy 50.0% against 100.0% on 2,000 samples")


def test_classes_are_matched_by_name(board):
    other = replace(TABLE, classes=("odd", "High", "low"))
    [found] = board(board.held(linear([[0, 1, -1]], [-9, 0, 0]), other), board.held(threshold(0.1))).evidence
    assert (found.kind, found.gap.new, found.gap.old) == ("served", 0, pytest.approx(0.05))


def test_other_inputs_are_compared_if_the_board_has_them_and_refused_if_not(board):
    old, wider = board.held(threshold(0)), linear([[0, 0], [-1, 1]], [0.8, -0.8])
    report = board(board.held(wider, replace(TABLE, channels=("x", "twin"))), old)
    assert (report.verdict, report.reason) == ("worse", "accuracy 60.0% against 100.0% on 400 samples")
    report = board(board.held(threshold(0), replace(TABLE, channels=("pressure",))), old, canary=False)
    assert report.verdict == "failed" and "does not fit this board's data" in report.reason


def test_a_regression_is_judged_in_deviations_of_its_target(board):
    data = Data(kind="table", task="regression", channels=("x",), label="twin")
    exact, off = (board.held(linear([[1]], [bias], last="Identity"), data) for bias in (0, 0.1))
    [found] = (report := board(off, exact)).evidence
    assert (report.verdict, found.gap.new) == ("worse", pytest.approx(0.1 * sqrt(3), rel=1e-3))
    assert not verdict.doubt(board(off).evidence, Bounds())
    assert verdict.doubt(board(board.held(linear([[0]], [0], last="Identity"), data)).evidence, Bounds())


def test_a_model_that_misses_its_reference_answers_is_refused(board):
    report = board(board.held(threshold(0), reference=release_of(threshold(0.1))[0].reference))
    assert report.verdict == "failed" and "reference inputs are off" in report.reason


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("fault", ["RandomUniformLike", "Loop", "domain", "external"])
def test_a_graph_is_refused_for_what_it_holds_at_any_depth(fault, nested):
    model = onnx.load_from_string(threshold(0))
    graph = model.graph
    if nested:
        model.graph.node.append(onnx.helper.make_node("Scan", ["x"], ["z"], body=graph, num_scan_inputs=1))
        graph = model.graph.node[-1].attribute[0].g
    check_release(model.SerializeToString())
    if fault == "external":
        onnx.external_data_helper.set_external_data(graph.initializer[0], "identity.json")
    elif fault == "domain":
        graph.node[0].domain = "custom"
    else:
        graph.node[0].op_type = fault
    with pytest.raises(PeerError, match="not allowed"):
        check_release(model.SerializeToString())


@pytest.mark.parametrize(("signer", "part", "reason"), [(b"x" * 32, None, "signature"), (KEY, b"other", "hash")])
def test_a_release_with_another_signature_or_a_wrong_part_is_refused(signer, part, reason):
    release = signed(msgpack.encode(release_of(threshold(0))[0]), signer)
    updater = Updater(bytes(SigningKey(KEY).verify_key))
    updater.ordered(Order(1, replace(AIM, release=identity(release)), None))
    for number, content in enumerate([release, part] if part else [release]):
        updater.delivered(Parcel(identity(release), number), content)
    found = updater.standing(0)
    assert (found.serving, found.wants, found.served.verdict) == (None, None, "failed")
    assert reason in found.served.reason


@pytest.mark.parametrize(
    ("shadow", "expected", "passes"),
    [
        (Shadow(100, 0.04, latency_ms=3, latency_before_ms=1), "sound", True),
        (Shadow(100, 0.4), "worse", False),
        (Shadow(100, 0, latency_ms=30, latency_before_ms=10), "worse", False),
        (Shadow(100, 0, failure="it hung"), "failed", False),
        (Shadow(9, 0), "sound", False),
        (Shadow(20, 0), "sound", False),
    ],
)
def test_a_shadow_is_judged_on_disagreement_and_latency(board, shadow, expected, passes):
    exam = Examine(AIM, board.held(threshold(0)), board.held(threshold(1)), True)
    report = judged(shadow, exam, Bounds(), Report(1, "sound", "nothing is labelled"))
    assert report.verdict == expected
    assert (report.verdict == "sound" and not verdict.doubt(report.evidence, Bounds())) == passes
    assert all(found.samples >= 10 for found in report.evidence)


def test_beating_chance_on_one_canary_does_not_outweigh_a_comparison_on_another():
    found = [Evidence("chance", 2000, Gap(0.2, 0.5, 0.01)), Evidence("served", 50, Gap(0.2, 0.1, 0.06))]
    assert not verdict.doubt(found[:1], Bounds())
    assert not verdict.doubt(found, Bounds()).thin


@pytest.mark.parametrize(("loss", "least", "most"), [(0, 0.85, 1), (0.1, 0, 0.01)])
def test_an_equal_release_nearly_always_passes_and_a_worse_one_hardly_ever(loss, least, most):
    """Three canaries with 80 samples each, where either model alone errs on one in twenty."""
    random, passed = np.random.default_rng(0), 0
    for _ in range(1000):
        drawn = random.choice([1, -1, 0], (3, 80), p=[0.05 + loss, 0.05, 0.9 - loss])
        found = [
            Evidence("served", 80, Gap(np.mean(d > 0), np.mean(d < 0), sqrt((d.var() + 1 / 80) / 80))) for d in drawn
        ]
        passed += not verdict.doubt(found, Bounds()) and not any(
            verdict.harm(e, Bounds(), verdict.CANARY) for e in found
        )
    assert least - 0.05 <= passed / 1000 <= most
