"""What is exported: one module from raw samples to the task's answer, and their novelty if `tensors` can tell it."""

from torch import Tensor, nn

from fedge_core.serving import NOVELTY
from fedge_learning.front import INPUT
from fedge_learning.network import MODEL, Named, Network
from fedge_learning.novelty import CENTRES, WHITENING, Gauge
from fedge_learning.passes import watching_head


class Predictor(nn.Module):
    def __init__(self, network: Network, tensors: Named) -> None:
        super().__init__()
        self.module = network.with_values(tensors)
        self._front, self._task, self._head = network.front, network.task, network.head
        self._gauge = Gauge(network) if WHITENING in tensors else None
        self.outputs = [*network.task.names, *[NOVELTY] * bool(self._gauge)]
        held = [name for name in tensors if name.startswith((INPUT, WHITENING, CENTRES))]
        self._held = {f"held{number}": name for number, name in enumerate(held)}
        for buffer, name in self._held.items():
            self.register_buffer(buffer, tensors[name])

        # What `tensors` calls each parameter and buffer. A tied one is there under only one of its names.
        own = self.module.state_dict(keep_vars=True)
        known = {id(value): MODEL + name for name, value in own.items() if MODEL + name in tensors}
        self.names = self._held | {f"module.{name}": known[id(v)] for name, v in own.items() if id(v) in known}

    def forward(self, x: Tensor) -> tuple[Tensor, ...]:
        held = {name: getattr(self, buffer) for buffer, name in self._held.items()}
        with watching_head(self.module, self._head if self._gauge else None) as seen:
            scores = self.module(self._front(held, x))
        answers = self._task.answers(held, scores)
        return (*answers, self._gauge(held, x, seen[-1] if seen else scores)) if self._gauge else answers
