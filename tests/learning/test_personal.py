"""Local layers' step, and the jobs that boards cannot fit."""

import pytest
import torch

import toys
from fedge_core.errors import JobError
from fedge_core.plan import OWN, START, Form
from fedge_learning import rounds
from fedge_learning.choice import settled
from fedge_learning.fitting import ways_of
from fedge_learning.forms import routines_in
from fedge_learning.learner import example_batch, routines
from fedge_learning.network import Network


@pytest.mark.parametrize(
    ("method", "settings", "local"),
    [("fedper", {}, "head"), ("fedper", {"layers": ["conv2"]}, "conv2"), ("fedbn", {}, "norm")],
)
def test_a_step_follows_the_mean_of_the_losses_with_and_without_the_offsets(method, settings, local):
    job = settled(toys.job(training={"method": method}, methods={method: settings}))
    network = Network(job, None)
    routine, model = rounds.device(network, job), network.tensors()
    offsets = {name: 0.1 * torch.randn_like(value) for name, value in routine.tensors.items() if name.startswith(OWN)}
    assert offsets.keys() == {OWN + name for name in network.trained if name.startswith(f"model/{local}")}
    batch = example_batch(job, model)
    found = routine.functions["step"](model | routine.tensors | offsets | batch | {"hyper/lr": torch.tensor(1.0)})

    def gradients(values):
        module = network.with_values(values).train()
        torch.nn.functional.cross_entropy(module(batch["batch/x"]), batch["batch/y"]).backward()
        return {f"model/{name}": weight.grad for name, weight in module.named_parameters()}

    shared, own = gradients(model), gradients({name: v + offsets.get(OWN + name, 0) for name, v in model.items()})
    for name in network.trained:
        torch.testing.assert_close(model[name] - found[name], (shared[name] + own[name]) / 2)
    for name, offset in offsets.items():
        torch.testing.assert_close(offset - found[name], own[name.removeprefix(OWN)])


@pytest.mark.parametrize(
    ("sections", "fitted"),
    [
        ({"personal": {"finetune": True, "layers": ["head"]}}, {"head.weight", "head.bias"}),
        (
            {"training": {"method": "fedbn"}, "model": {"args": {"widths": [4]}}},
            {f"norm1.{name}" for name in ("weight", "bias", "running_mean", "running_var", "num_batches_tracked")},
        ),
    ],
)
def test_only_the_layers_asked_for_are_fitted(sections, fitted):
    job = settled(toys.job(**sections))
    [way] = ways_of(Network(job, None), job)
    assert set(way.fitted) == {f"model/{name}" for name in fitted}


@pytest.mark.parametrize(
    ("after", "agreed", "doubt"), [([40, 40, 40], 96, 0), ([40, 40, 40], 94, 3), ([60, 40, 20], 100, 3)]
)
def test_adapting_is_undone_if_it_changes_sure_answers_or_the_mix(after, agreed, doubt):
    job = settled(toys.job(personal={"adapt": True}))
    [way] = ways_of(network := Network(job, None), job)
    start = {START + name: value for name, value in network.tensors().items()}
    moved = {name: value + 1 for name, value in network.tensors().items()}
    sums = {"local/adapt/votes": [[40.0, 40, 40], after], "local/adapt/sure": [100.0, agreed]}
    sums = {name: torch.tensor(value) for name, value in sums.items()}
    found = way.routine.functions["adapt_conclude"](way.routine.tensors | start | moved | sums)
    assert found.pop("local/doubt") == doubt
    assert all(torch.equal(value, start[START + name] if doubt else moved[name]) for name, value in found.items())


def test_a_small_board_only_scores():
    job = settled(toys.job(personal={"finetune": True, "adapt": True}))
    network = Network(job, None)
    whole, small = (routines_in(form, network, network, job) for form in (Form(), Form(parts=2)))
    for plan in "validate", "test":
        assert small[plan].uploads == whole[plan].uploads
        assert [any(stage.trains for stage in each[plan].stages) for each in (whole, small)] == [True, False]


@pytest.mark.parametrize(
    ("sections", "said"),
    [
        ({"personal": {"layers": ["head"]}}, "goes with personal.finetune"),
        ({"personal": {"finetune": True, "layers": ["haed"]}}, 'no layer "haed"; did you mean "head"'),
        ({"personal": {"finetune": True, "layers": ["relu1"]}}, "no parameter to train"),
        ({"personal": {"finetune": True}, "model": {"engine": "torch"}}, "cannot go with model.engine"),
        ({"training": {"method": "fedper"}, "model": {"engine": "torch"}}, "cannot go with model.engine"),
        ({"training": {"method": "fedbn"}, "model": {"args": {"batch_norm": False}}}, "needs a model with batch norm"),
        ({"personal": {"adapt": True}, "data": {"task": "regression", "classes": []}}, "personal.adapt needs classes"),
    ],
)
def test_what_cannot_work_is_refused(sections, said):
    with pytest.raises(JobError, match=said):
        job = settled(toys.job(**sections))
        routines(Network(job, None), job)
