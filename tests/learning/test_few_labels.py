"""Consistency training and pretraining, against their papers' equations and through the protocol."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, normalize

import toys
from fedge_core.errors import JobError
from fedge_core.learner import Proposal, Tally
from fedge_learning import rounds, views
from fedge_learning.choice import methods_of, settled
from fedge_learning.methods import consistency, pretrain
from fedge_learning.network import Network
from fedge_learning.step import backward
from fedge_sim.scarcity import stretches

STILL = {"randomize": dict.fromkeys(("speed", "gain", "channel_gain", "tilt", "noise"), 0)}


def test_contrast_is_the_cross_entropy_of_finding_the_other_view():
    features = torch.randn(8, 5, generator=torch.Generator().manual_seed(0)) + 3
    z = normalize(features - features.mean(0))
    expected = cross_entropy((z @ z.T / 0.3).fill_diagonal_(-torch.inf), torch.arange(8).roll(4))
    assert pretrain.contrast(features, 0.3).item() == pytest.approx(expected.item(), rel=1e-5)


def test_a_device_learns_the_global_models_answers_that_pass_their_classes_threshold():
    job = settled(toys.job(training={"method": "randomize+consistency"}, methods=STILL))
    network, random = Network(job, None), torch.Generator().manual_seed(0)
    teacher, u = Network(toys.job(seed=1), None), 5 * torch.randn(64, 2, 1, generator=random).repeat(1, 1, 16)
    teacher.module.head.bias.data -= teacher.module(u).detach().mean(0)  # so that it gives every class
    confidence, labels = teacher.module(u).softmax(1).detach().max(1)
    usual = torch.stack([confidence[labels == label].mean() for label in range(3)]).nan_to_num()
    sure = confidence > 0.9 * usual[labels]
    assert 0 < sure.sum() < 64
    assert not torch.equal(sure, confidence > 0.9 * confidence.mean())

    hooks = consistency.device(network, job, methods_of(job)[-1][1])
    tensors = network.tensors() | hooks.after.tensors | {"start/" + name: v for name, v in teacher.tensors().items()}
    tensors |= {"batch/x": u[:4], "batch/y": torch.zeros(4).long(), "batch/mask": torch.zeros(4), "batch/u": u}
    tensors["batch/unmet"] = torch.ones(64)
    tensors |= {"hyper/consistency/weight": torch.tensor(2.0), "hyper/consistency/relative": torch.tensor(0.9)}
    gradients, written = backward(network, tensors | {consistency.CONFIDENCE: usual}, [hooks])
    (2 * cross_entropy(network.module(u)[sure], labels[sure], reduction="sum") / 64).backward()
    for name, parameter in network.module.named_parameters():
        torch.testing.assert_close(gradients["model/" + name], parameter.grad, atol=1e-5, rtol=1e-4)

    counts = labels.bincount(minlength=3)
    shares = hooks.after.functions["confidence"](written)[consistency.SHARES]
    torch.testing.assert_close(shares, torch.stack([counts, counts * usual]) * (counts >= 10) / 64)

    few = tensors | {consistency.CONFIDENCE: usual, "batch/unmet": (torch.arange(64) < 9).float()}
    assert not hooks.after.functions["confidence"](backward(network, few, [hooks])[1])[consistency.SHARES].any()


def test_a_classes_confidence_is_averaged_over_rounds_and_kept_while_none_reports_it():
    shares = np.array([[0.5, 0.1, 0], [0.4, 0.06, 0]])
    tally = Tally({consistency.SHARES: shares}, (), {consistency.CONFIDENCE: np.float32([0.6, 0, 0.9])}, {}, 1)
    found = consistency.server(toys.job(), consistency.Settings(), tally, Proposal()).values
    np.testing.assert_allclose(found[consistency.CONFIDENCE], [0.7, 0.6, 0.9], rtol=1e-6)


def test_consistency_takes_over_when_pretraining_ends():
    job = settled(
        toys.job(training={"method": "pretrain+consistency", "rounds": 9}, methods={"pretrain": {"share": 0.3}})
    )
    steps = [stage for stage in rounds.device(Network(job, None), job).stages if stage.trains]
    assert [(stage.first_round, stage.last_round, stage.paired) for stage in steps] == [(0, 3, True), (4, None, True)]


def test_erasing_flattens_one_patch_of_an_image():
    x = torch.rand(50, 3, 20, 20)
    changed = (views.erased(x, 0.5) != x)[:, 0]
    assert torch.equal(changed, changed.any(2)[:, :, None] & changed.any(1)[:, None])
    assert (changed.sum((1, 2)).min() >= 25, changed.sum((1, 2)).max()) == (True, 100)


def test_the_one_switch_gives_the_recipe_and_a_method_sets_the_switch():
    assert settled(toys.job(data={"unlabelled": True})).training.method.endswith("+consistency")
    assert settled(toys.job(training={"method": "pretrain"})).data.unlabelled
    with pytest.raises(JobError, match='"fedavg" learns only from labels; add "pretrain" or "consistency"'):
        settled(toys.job(data={"unlabelled": True}, training={"method": "fedavg"}))


def test_under_privacy_the_threshold_is_fixed_and_nothing_but_the_update_leaves():
    job = settled(toys.job(data={"unlabelled": True}, privacy={"epsilon": 8.0}))
    assert not any("consistency" in upload.tensor for upload in rounds.device(Network(job, None), job).uploads)


def test_a_simulated_owner_labels_one_stretch_of_each_class():
    labels = np.tile(np.repeat([0, -1, 1, 2], [50, 70, 30, 20]), 2)
    kept = stretches(labels, 0.1, np.random.default_rng(0))
    for label, count in {0: 10, 1: 6, 2: 4}.items():
        assert np.diff(np.flatnonzero(kept[labels == label])).tolist() == [1] * (count - 1)
    assert kept.sum() == 20
