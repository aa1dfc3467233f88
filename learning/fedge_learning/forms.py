"""Training for small boards: with early layers frozen, or on a narrower model (HeteroFL; Diao et al., 2021).

A narrower model's tensors are corners of the whole model's. It is only ever trained: scores are the whole model's.
"""

from copy import copy
from dataclasses import replace as changed
from functools import partial
from inspect import signature
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from fedge_core.errors import JobError
from fedge_core.job import Job
from fedge_core.plan import Form, PlanName, corner
from fedge_learning import rounds
from fedge_learning.learner import example_batch, routines
from fedge_learning.models import BUILT_IN
from fedge_learning.network import MIXING, MODEL, Network, hooked
from fedge_learning.routine import Routine
from fedge_learning.seeding import seeded
from fedge_learning.source import Source

WIDTHS, DIVISORS = ("widths", "hidden"), (2, 4, 8)  # of built-in models
ACROSS_FEATURES = nn.LayerNorm, nn.GroupNorm, nn.RMSNorm
SCALER = 0.5


def routines_in(form: Form, whole: Network, trained: Network, job: Job) -> dict[PlanName, Routine]:
    """`job` has the form's own batch size."""
    if form == Form():
        return routines(whole, job)
    plans = routines(whole, job, training := rounds.device(trained, job, form.parts))
    if not form.narrower:
        return plans
    # A narrower model's running statistics are those of other activations.
    uploads = tuple(upload for upload in training.uploads if upload.tensor not in trained.statistics)
    return plans | {"train": changed(training, uploads=uploads)}


def trained_part(whole: Network, job: Job, source: Source | None, form: Form) -> Network:
    part = copy(whole)
    if form.narrower:
        part = _narrowed(job, source, form.narrower)
        # The scaler: a layer with fewer inputs takes them louder, so that its output is of the same size.
        for name, layer in part.module.named_modules():
            if isinstance(layer, MIXING):
                ratio = whole.module.get_submodule(name).get_parameter("weight").shape[1] / layer.weight.shape[1]
                if ratio > 1:
                    layer.register_forward_pre_hook(partial(_scaled, ratio**SCALER))
    part.trained = [name for name in part.trained if name not in form.frozen]
    return part


def narrowings(job: Job) -> list[dict[str, Any]]:
    """Changes to `model.args`, from the mildest on. A built-in model's have yet to pass `require_corners`."""
    if job.model.narrower or job.model.name not in BUILT_IN:
        return list(job.model.narrower)
    accepted = signature(BUILT_IN[job.model.name]).parameters
    whole = {key: job.model.args.get(key, accepted[key].default) for key in WIDTHS if key in accepted}
    return [
        {
            key: [-(-n // by) for n in size] if isinstance(size, list | tuple) else -(-size // by)
            for key, size in whole.items()
        }
        for by in (DIVISORS if whole else ())
    ]


def require_corners(whole: Network, job: Job, source: Source | None, narrower: dict[str, Any]) -> None:
    """The whole model, with the narrower one's values in its corners and zeros elsewhere, must be the same function."""
    part = _narrowed(job, source, narrower)
    large, small = whole.tensors(), part.tensors()
    if odd := large.keys() ^ small.keys():
        raise JobError(f"only one of the two models has {min(odd).removeprefix(MODEL)}; change widths, and not layers")
    for name, value in small.items():
        if value.ndim != large[name].ndim or any(a > b for a, b in zip(value.shape, large[name].shape, strict=True)):
            shapes = f"{list(value.shape)}, which is no corner of {list(large[name].shape)}"
            raise JobError(f"{name.removeprefix(MODEL)} gets the shape {shapes}")
    if all(value.shape == large[name].shape for name, value in small.items()):
        raise JobError("no tensor gets smaller")

    with seeded(0), torch.no_grad():
        for name, parameter in part.module.named_parameters():
            if parameter.is_floating_point() and not parameter.any():  # it would hide whatever comes before it
                small[MODEL + name] = 0.1 * torch.randn(parameter.shape)
        for name, value in small.items():
            large[name] = torch.zeros_like(large[name])
            large[name][corner(value.shape)] = value
        x = _probe(job, whole)
        # These layers would take the zeros into their means.
        layers = [m for network in (whole, part) for m in network.module.modules() if isinstance(m, ACROSS_FEATURES)]
        with hooked(layer.register_forward_hook(lambda _, inputs, __: inputs[0]) for layer in layers):
            found, expected = whole(large, x, train=False)[0], part(small, x, train=False)[0]
    # Biases can swamp what a deep model makes of its input, so the samples' difference is compared too.
    if not all(
        (a - b).abs().max() <= 0.02 * b.abs().max() + 1e-6 * expected.abs().max()
        for a, b in ((found, expected), (found.diff(dim=0), expected.diff(dim=0)))
    ):
        raise JobError(
            "the corners of the whole model's tensors are not the same features in the narrower model; this comes of "
            "flattening with the channels last, joining narrowed outputs with cat, or recurrent and attention layers"
        )


def layers_in_order(network: Network, job: Job) -> list[list[str]]:
    """The trained parameters from input to output, by layer. Biases and norms go with the weights before them."""
    tensors, reached = network.tensors(), list[str]()
    weights = {name: tensors[name].detach().requires_grad_() for name in network.trained}
    for name, weight in weights.items():
        weight.register_hook(lambda _, name=name: reached.append(name))
    with seeded(0), torch.enable_grad():
        network(tensors, _probe(job, network), train=True, weights=weights)[0].sum().backward()
    modules: dict[str, list[str]] = {}
    for name in reversed(reached):
        modules.setdefault(name.rpartition(".")[0], []).append(name)
    layers: list[list[str]] = []
    for names in modules.values():
        if not layers or any(tensors[name].ndim > 1 for name in names):
            layers.append([])
        layers[-1] += sorted(names)
    return layers


def activation_bytes(network: Network, job: Job, *, train: bool) -> int:
    """What torch holds for each sample of a batch: all that a backward pass needs, and the largest layer's work."""
    tensors, x = network.tensors(), _probe(job, network)
    weights = {name: tensors[name].detach().requires_grad_() for name in network.trained} if train else {}
    saved, largest = dict[int, int](), x.nbytes

    def save(value: Tensor) -> Tensor:
        saved[value.untyped_storage().data_ptr()] = value.untyped_storage().nbytes()
        return value

    def see(layer: nn.Module, inputs: object, output: object) -> None:
        nonlocal largest
        largest = max(largest, output.nbytes if isinstance(output, Tensor) else 0)

    hooks = hooked(layer.register_forward_hook(see) for layer in network.module.modules())
    with hooks, seeded(0), torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(save, lambda value: value):
        network(tensors, x, train=train, weights=weights)
    held = sum(size for place, size in saved.items() if place not in {value.data_ptr() for value in tensors.values()})
    passes = 3 if train and job.data.unlabelled else 1  # at most two views, beside the labelled batch
    return (passes * held + 3 * largest) // len(x)


def _probe(job: Job, network: Network) -> Tensor:
    return example_batch(with_batch(job, 2), network.tensors())["batch/x"]


def with_batch(job: Job, size: int) -> Job:
    return replace(job, training=replace(job.training, batch_size=size))


def _narrowed(job: Job, source: Source | None, narrower: dict[str, Any]) -> Network:
    return Network(replace(job, model=replace(job.model, args=job.model.args | narrower)), source)


def _scaled(factor: float, layer: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return inputs[0] * factor, *inputs[1:]
