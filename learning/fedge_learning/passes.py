"""A forward pass that also shows its features: the input of the model's last layer."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor, nn

from fedge_core.errors import JobError
from fedge_learning.network import Named, Network, hooked


@dataclass(frozen=True)
class Pass:
    x: Tensor  # the raw samples, as augmented
    features: Tensor  # before any hook on the last layer; the scores, if the model has no such layer
    scores: Tensor
    statistics: dict[str, Tensor]  # running ones, after this batch


@contextmanager
def watching_head(module: nn.Module, head: str | None) -> Iterator[list[Tensor]]:
    """Gathers the inputs of the layer of that name, if there is one."""
    seen: list[Tensor] = []
    layers = [] if head is None else [module.get_submodule(head)]
    with hooked(one.register_forward_pre_hook(lambda _, given: seen.append(given[0]), prepend=True) for one in layers):
        yield seen


def forward(network: Network, tensors: Named, x: Tensor, *, train: bool) -> Pass:
    with watching_head(network.module, network.head) as seen:
        scores, statistics = network(tensors, x, train=train)
    return Pass(x, seen[-1] if seen else scores, scores, statistics)


def head_of(network: Network, method: str) -> nn.Linear:
    head = network.module.get_submodule(network.head) if network.head is not None else None
    if not isinstance(head, nn.Linear):
        raise JobError(f'training.method "{method}" needs a model whose last layer is a torch.nn.Linear')
    return head
