"""The methods of alignment and representation, against each written plainly from its paper."""

from copy import deepcopy

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.distributions import Normal, kl_divergence
from torch.nn import functional as F
from torch.nn.utils import vector_to_parameters

import toys
from fedge import Fleet
from fedge_coordinator.programs.drafts import Draft
from fedge_core.errors import JobError
from fedge_core.learner import Proposal, Tally
from fedge_core.plan import Form
from fedge_learning import rounds
from fedge_learning.choice import settled
from fedge_learning.finch import cluster_means
from fedge_learning.learner import example_batch
from fedge_learning.methods import fpl
from fedge_learning.network import Network
from fedge_learning.source import Source
from fedge_learning.torch_engine import TorchEngine
from reference import BATCH_NORM, EXACT, MLP, TRAINERS, Reference, cohorts, weights

LR = 0.05
ENGINES = pytest.mark.parametrize("engine", [toys.OnnxEngine, lambda: TorchEngine(None)], ids=["onnx", "torch"])
REGRESSION = {"task": "regression", "classes": []}


def job_with(method, settings=None, **sections):
    training = {"method": method, "lr": LR, "clip": 0} | sections.pop("training", {})
    return toys.job(**{"model": MLP, "wire": EXACT, "methods": {method: settings or {}}} | sections, training=training)


def descend(parameters, loss, lr=LR):
    parameters = list(parameters)
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters, retain_graph=True), strict=True):
        parameter.data = parameter.data - lr * gradient


def average(reference, trained):
    shares = reference.shares(trained)
    vector_to_parameters(sum(shares[name] * weights(trained[name]) for name in trained), reference.module.parameters())


def one_step(job, prefix, given=None):
    """A copy of the model, the tensors before a step with the method's own at random, and what the step writes."""
    network = Network(job := settled(job), None)
    routine, random = rounds.device(network, job), torch.Generator().manual_seed(1)
    own = {name: 0.3 * torch.randn(t.shape, generator=random) for name, t in routine.tensors.items() if prefix in name}
    before = network.tensors() | routine.tensors | own | (given or {}) | {"hyper/lr": torch.tensor(LR)}
    before |= example_batch(job, before)
    torch.manual_seed(7)
    after = routine.functions["step"](before)
    torch.manual_seed(7)
    return deepcopy(network.module), before, after


def assert_stepped(after, module, others):
    expected = {"model/" + name: value for name, value in module.named_parameters()} | others
    assert after.keys() - {"local/steps"} == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(after[name], value.detach(), atol=1e-6, err_msg=name)


def leaves(tensors, prefix):
    return {name: value.clone().requires_grad_() for name, value in tensors.items() if name.startswith(prefix)}


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_fedsr_steps_down_the_loss_of_sampled_features_their_norm_and_their_divergence_from_the_labels_reference(task):
    job = job_with("fedsr", {"l2": 0.2, "cmi": 0.1}, data=REGRESSION if task == "regression" else {})
    module, before, after = one_step(job, "fedsr")
    own, y = leaves(before, "shared/"), before["batch/y"]
    slope, offset, mean, spread = (own["shared/fedsr/" + key] for key in ("slope", "offset", "mean", "spread"))
    mean, spread = (t[y] if task == "classification" else t[0] + y[:, None] * t[1] for t in (mean, spread))

    mu = module[:-1](before["batch/x"])
    z = Normal(mu, F.softplus(slope * mu + offset - 3))
    scores = module[-1](z.rsample())
    loss = F.cross_entropy(scores, y) if task == "classification" else F.huber_loss(scores[:, 0], y)
    divergence = kl_divergence(z, Normal(mean, F.softplus(spread + 1)))
    loss = loss + 0.2 * (z.mean**2 + z.variance).sum(1).mean() + 0.1 * divergence.sum(1).mean()
    descend([*module.parameters(), *own.values()], loss)
    assert_stepped(after, module, own)


def test_fedadg_steps_the_model_the_generator_and_the_discriminator_each_down_its_own_loss():
    module, before, after = one_step(job_with("fedadg", {"weight": 0.7}), "fedadg")
    g, d, y = leaves(before, "shared/fedadg/generator/"), leaves(before, "kept/"), F.one_hot(before["batch/y"]).float()
    (by_noise, by_label, out, out_bias), (hidden, hidden_bias, last, last_bias) = g.values(), d.values()

    def discriminator(projected):
        u = projected + y @ before["shared/fedadg/projection/label"]
        return torch.sigmoid(F.leaky_relu(u @ (torch.eye(32) + hidden) + hidden_bias) @ last + last_bias)

    h = module[:-1](before["batch/x"])
    made = F.leaky_relu(torch.cat([torch.rand(16, 16), y], 1) @ torch.cat([by_noise, by_label])) @ out + out_bias
    own, reference = discriminator(h @ before["shared/fedadg/projection/features"]), discriminator(made)
    losses = [
        (module.parameters(), F.cross_entropy(module[-1](h), y) + 0.7 * ((1 - own) ** 2).mean()),
        (d.values(), -(((1 - own) ** 2).mean() + (reference**2).mean())),
        (g.values(), ((1 - reference) ** 2).mean()),
    ]
    steps = [(p, torch.autograd.grad(loss, p, retain_graph=True)[0]) for group, loss in losses for p in group]
    for parameter, gradient in steps:
        parameter.data = parameter.data - LR * gradient
    assert_stepped(after, module, g | d)


def test_fedadg_shares_its_generator_from_seeds_and_never_its_discriminator():
    network = Network(job := settled(job_with("fedadg")), None)
    routine = rounds.device(network, job)
    sent = {upload.tensor.rpartition("/")[0] for upload in routine.uploads}
    assert sent == {"model", "shared/fedadg/generator"}
    drawn = [value for name, value in routine.tensors.items() if value.any()]
    assert [type(network.draws.piece(value.numpy())).__name__ for value in drawn] == ["Drawn"] * 5


@ENGINES
def test_fediir_draws_the_heads_gradient_to_a_moving_average_of_the_devices(tmp_path, waves, engine):
    job = job_with("fediir", {"penalty": 0.3, "ema": 0.6}, training={"devices_per_round": 2})
    reference = Reference(tmp_path, waves, job)
    toys.run(tmp_path, waves, job, engine)

    def head_gradient(module, x, y):
        parts = torch.autograd.grad(F.cross_entropy(module(x), y), list(module[-1].parameters()), create_graph=True)
        return torch.cat([part.flatten() for part in parts])

    fleet = 0
    for round, cohort in cohorts(tmp_path).items():
        trained = {name: deepcopy(reference.module) for name in cohort}
        for name, module in trained.items():
            for x, y in reference.batches(name, round):
                penalty = ((head_gradient(module, x, y) - fleet) ** 2).sum()
                descend(module.parameters(), F.cross_entropy(module(x), y) + 0.3 * penalty)
        mean = sum(head_gradient(reference.module, *reference.data[name]).detach() for name in cohort) / len(cohort)
        fleet = 0.6 * fleet + 0.4 * mean
        average(reference, trained)
    reference.assert_matches(toys.model(tmp_path))


def test_fediir_penalizes_the_gradient_of_hubers_loss_in_regression():
    module, before, after = one_step(job_with("fediir", {"penalty": 0.5}, data=REGRESSION), "shared/fediir")
    loss = F.huber_loss(module(before["batch/x"])[:, 0], before["batch/y"])
    weight, bias = torch.autograd.grad(loss, list(module[-1].parameters()), create_graph=True)
    gap = torch.cat([bias[:, None], weight], 1) - before["shared/fediir/gradient"]
    descend(module.parameters(), loss + 0.5 * (gap**2).sum())
    assert_stepped(after, module, {})


def at_angles(*degrees):
    return np.array([[np.cos(angle), np.sin(angle)] for angle in np.radians(degrees)])


def test_finch_joins_first_neighbours_and_then_their_clusters():
    points = at_angles(0, 100, 2, 20, 5, 21, 101, 120, 122) * np.arange(1, 10)[:, None]
    fine, coarse = ([0, 2, 4], [1, 6], [3, 5], [7, 8]), ([0, 2, 3, 4, 5], [1, 6, 7, 8])
    for most, groups in (9, fine), (4, fine), (3, coarse), (1, [range(9)]):
        np.testing.assert_allclose(cluster_means(points, most), [points[list(group)].mean(0) for group in groups])
    np.testing.assert_array_equal(cluster_means(points[:1], 3), points[:1])
    np.testing.assert_array_equal(cluster_means(np.zeros((5, 2)), 3), np.zeros((1, 2)))


def test_fpl_counts_each_cluster_once_keeps_what_no_device_sent_and_ignores_narrower_models():
    points = at_angles(0, 1, 3, 6, 80, 81)
    sums, counts = np.zeros((16, 2, 2)), np.zeros((16, 2, 2))
    sums[:6, 0], counts[:6, 0] = points, 1
    sums[6, :, 0], counts[6, :, 0] = 99, 1
    totals = {"local/bank/fpl/" + key: t for key, t in {"sums": sums, "counts": counts, "offers": np.array(7)}.items()}
    model = {fpl.UNBIASED: np.ones((2, 2)), fpl.OFFSETS: np.zeros((2, 3, 2)), fpl.PRESENT: np.array([[1, 1, 1]] * 2)}
    proposal = fpl.server(toys.job(), fpl.Settings(), Tally(totals, (), model, {}, 7), Proposal())

    clusters = np.array([points[:4].mean(0), points[4:].mean(0)])
    unbiased = 1 + proposal.changes[fpl.UNBIASED]
    np.testing.assert_allclose(unbiased, [clusters.mean(0), [1, 1]])
    np.testing.assert_allclose(unbiased[0] + proposal.changes[fpl.OFFSETS][0, :2], clusters)
    assert proposal.values[fpl.PRESENT].tolist() == [[1, 1, 0], [1, 1, 1]]


def fpl_loss(z, y, prototypes, temperature):
    total = 0
    for features, label in zip(z, y.tolist(), strict=True):
        if label in prototypes:
            alike = {
                k: (F.cosine_similarity(features[None], c) / temperature).exp().sum() for k, c in prototypes.items()
            }
            total += -torch.log(alike[label] / sum(alike.values())) + F.mse_loss(features, prototypes[label].mean(0))
    return total / len(y)


def test_fpl_contrasts_features_with_the_clusters_that_exist_and_spares_a_class_that_has_none():
    present, offsets = torch.tensor([[1.0, 1, 0], [0, 0, 0], [1, 1, 1]]), torch.arange(108.0).sin().view(3, 3, 12)
    offsets[0, 1], offsets[2, 2] = -offsets[0, 0], -offsets[2, :2].sum(0)
    module, before, after = one_step(
        job_with("fpl", {"weight": 1}), fpl.UNBIASED, {fpl.PRESENT: present, fpl.OFFSETS: offsets}
    )
    prototypes = {k: (before[fpl.UNBIASED][k] + offsets[k, :count]).double() for k, count in ((0, 2), (2, 3))}
    z, y = module[:-1](before["batch/x"]), before["batch/y"]
    descend(module.parameters(), F.cross_entropy(module[-1](z), y) + fpl_loss(z.double(), y, prototypes, 0.02))
    assert_stepped(after, module, {})


@ENGINES
def test_fpl_trains_towards_the_last_rounds_prototypes(tmp_path, waves, engine, monkeypatch):
    monkeypatch.setattr(fpl, "BANK", fpl.Bank("fpl", slots=1000, writers=8, public=False))  # so that none collide
    job = job_with("fpl", {"temperature": 0.5, "weight": 0.8}, training={"rounds": 3})
    reference = Reference(tmp_path, waves, job)
    toys.run(tmp_path, waves, job, engine)

    prototypes = {}
    for round in 1, 2, 3:
        trained, means = {name: deepcopy(reference.module) for name in TRAINERS}, []
        for name, module in trained.items():
            for x, y in reference.batches(name, round):
                z = module[:-1](x)
                descend(module.parameters(), F.cross_entropy(module[-1](z), y) + 0.8 * fpl_loss(z, y, prototypes, 0.5))
            x, y = reference.data[name]
            means.append(torch.stack([module[:-1](x[y == label]).mean(0).detach() for label in range(3)]))
        prototypes = dict(enumerate(torch.stack(means).mean(0)[:, None]))  # three points always make one cluster
        average(reference, trained)
    reference.assert_matches(toys.model(tmp_path))


def test_fpl_sends_no_prototype_of_fewer_than_ten_samples(tmp_path):
    for name in "d0", "d1", "unseen":
        (tmp_path / "data" / name).mkdir(parents=True)
        x, y = np.random.default_rng(0).normal(size=(49, 1, 8)).astype("f"), np.repeat([0, 1, 2], [30, 9, 10])
        np.savez(tmp_path / "data" / name / "samples.npz", x=x, y=y)
    data = {"kind": "arrays", "shape": [1, 8], "channels": [], "window": None, "stride": None}
    job = job_with("fpl", data=data, training={"rounds": 2, "epochs": 2}, evaluation={"validation": 0}, wire={})
    assert toys.run(tmp_path / "fleet", tmp_path / "data", job).state == "done"
    model = toys.model(tmp_path / "fleet")
    assert model[fpl.PRESENT].any(1).tolist() == model[fpl.UNBIASED].any(1).tolist() == [True, False, True]


class BatchInstanceNorm(nn.BatchNorm1d):
    def __init__(self, channels):
        super().__init__(channels)
        self.rho = nn.Parameter(torch.ones(channels))

    def forward(self, x):
        by_batch, rho = F.batch_norm(x, self.running_mean, self.running_var, training=self.training), self.rho[:, None]
        return (rho * by_batch + (1 - rho) * F.instance_norm(x)) * self.weight[:, None] + self.bias[:, None]


@ENGINES
def test_bin_gives_a_built_in_model_gates_that_learn_faster_and_stay_in_range(tmp_path, waves, engine):
    reference = Reference(tmp_path, waves, toys.job(model=BATCH_NORM))
    job = job_with("bin", {"gate_lr": 30}, model={"args": {"widths": [6]}})
    toys.run(tmp_path, waves, job, engine)

    reference.module.norm1, clipped = BatchInstanceNorm(6), False
    for round in range(1, 5):
        trained = {name: deepcopy(reference.module) for name in TRAINERS}
        for name, module in trained.items():
            rho = module.norm1.rho
            sgd = torch.optim.SGD([{"params": [p], "lr": LR * (30 if p is rho else 1)} for p in module.parameters()])
            for x, y in reference.batches(name, round):
                sgd.zero_grad()
                F.cross_entropy(module(x), y).backward()
                sgd.step()
                clipped |= bool((rho > 1).any())
                rho.data.clamp_(0, 1)
        average(reference, trained)
        for key in "norm1.running_mean", "norm1.running_var":
            mean = sum(share * trained[name].get_buffer(key) for name, share in reference.shares(TRAINERS).items())
            reference.module.get_buffer(key).copy_(mean)
    model = toys.model(tmp_path)
    assert clipped and reference.module.norm1.rho.min() < 0.9
    reference.module.norm1.num_batches_tracked += int(model["model/norm1.num_batches_tracked"])
    reference.assert_matches(model | {"model/norm1.rho": 1 - model["model/norm1.instance_share"]})

    if engine is toys.OnnxEngine:
        session = onnxruntime.InferenceSession(Fleet(tmp_path).export(tmp_path / "model.onnx"))
        [found] = session.run(None, {"x": toys.samples(waves / "d0", job, "train")[0]})
        np.testing.assert_allclose(
            found, reference.module.eval()(reference.data["d0"][0]).softmax(1).detach(), atol=1e-3
        )


def test_a_run_that_starts_from_a_bin_run_keeps_its_gates_or_is_refused(tmp_path, waves):
    toys.run(tmp_path, waves, job_with("bin", model={}, training={"rounds": 1}))
    toys.run(tmp_path, waves, job_with("bin", model={"weights": "run:1"}, training={"rounds": 0}))
    first, second = (toys.model(tmp_path, number)["model/norm1.instance_share"] for number in (1, 2))
    assert first.any() and np.array_equal(first, second)
    with pytest.raises(JobError, match='run 1 needs "bin"'):
        toys.run(tmp_path, waves, job_with("fedavg", model={"weights": "run:1"}))


def own_model(tmp_path, text, method):
    (path := tmp_path / "net.py").write_text(text)
    job = settled(job_with(method, model={"name": f"{path}:Net", "args": {}}))
    return job, Network(job, Source.read(path))


def test_bin_starts_as_the_users_own_model_and_reads_a_stray_gate_as_its_limit(tmp_path):
    (_, plain), (job, mixed) = (own_model(tmp_path, toys.OWN_MODEL, method) for method in ("fedavg", "bin"))
    assert mixed.tensors().keys() - plain.tensors().keys() == {"model/body.1.instance_share"}
    x = example_batch(job, plain.tensors())["batch/x"]

    def scores(share):
        return mixed(mixed.tensors() | {"model/body.1.instance_share": torch.full((8,), share)}, x, train=False)[0]

    for share in 0.0, -0.5:
        torch.testing.assert_close(scores(share), plain(plain.tensors(), x, train=False)[0])
    torch.testing.assert_close(scores(1.5), scores(1.0))
    assert not torch.allclose(scores(1.0), scores(0.0), atol=1e-3)


FLAT_NORM = toys.OWN_MODEL.replace("nn.BatchNorm1d(width)", "nn.AdaptiveAvgPool1d(1), nn.BatchNorm1d(width)")
FROZEN = toys.OWN_MODEL.replace("nn.Dropout(0.1))", "nn.Dropout(0.1)).requires_grad_(False)")
HEADLESS = toys.OWN_MODEL.replace(".mean(2))", ".mean(2)).tanh()")


@pytest.mark.parametrize(
    ("method", "text", "words"),
    [
        ("bin", FLAT_NORM, "needs a model with a BatchNorm1d"),
        ("bin", FROZEN, "needs a model with a BatchNorm1d"),
        *((method, FROZEN, "trains only its last layer") for method in ("fedadg", "fpl")),
        *((method, HEADLESS, "whose last layer is") for method in ("fedsr", "fediir", "fedadg", "fpl")),
    ],
    ids=lambda value: value[:6].strip(),
)
def test_a_model_that_a_method_could_not_change_is_refused(tmp_path, method, text, words):
    job, network = own_model(tmp_path, text, method)
    with pytest.raises(JobError, match=f'"{method}" .*{words}'):
        rounds.device(network, job)


def test_bin_does_not_overrule_a_job_that_wants_no_batch_norm_and_fpl_needs_classes():
    job = settled(job_with("bin", model={"args": {"batch_norm": False}}))
    with pytest.raises(JobError, match="batch_norm = false"):
        Draft(Network(job, None), job, None, Form())
    with pytest.raises(JobError, match='"fpl" needs classes'):
        settled(job_with("fpl", data=REGRESSION))
