"""A torch module seen as a pure function of named tensors, with the job's front end before it."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy, deepcopy
from functools import partial
from math import prod

import torch
from torch import Tensor, nn
from torch.func import functional_call
from torch.utils.hooks import RemovableHandle

from fedge_core.errors import JobError
from fedge_core.job import Job
from fedge_core.pieces import Drawn
from fedge_core.tensors import Array, Tensors
from fedge_learning.front import INPUT, front_of
from fedge_learning.models import build
from fedge_learning.seeding import seeded
from fedge_learning.source import Source, blamed_on_model
from fedge_learning.tasks import own, task_of

Named = Mapping[str, Tensor]
Function = Callable[[Named], dict[str, Tensor]]

MODEL = "model/"
MIXING = nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d  # the layers that mix channels


def in_torch(values: Mapping[str, Array | float], prefix: str = "") -> dict[str, Tensor]:
    return {prefix + name: torch.tensor(value) for name, value in values.items()}


def in_numpy(tensors: Named) -> Tensors:
    return {name: value.numpy() for name, value in tensors.items()}


@contextmanager
def hooked(handles: Iterable[RemovableHandle]) -> Iterator[None]:
    """Takes these hooks off again."""
    with ExitStack() as stack:
        for handle in handles:
            stack.enter_context(handle)
        yield


class Network:
    def __init__(self, job: Job, source: Source | None) -> None:
        self.shape = job.data.sample_shape
        self.front, self.task = front_of(job), own.changed(task_of(job.data), job, source)
        self.paired = job.data.unlabelled  # a step's labelled batch may be masked out
        self.statistics: list[str] = []
        name = job.model.settled(job.data).title
        with seeded(job.seed) as self.draws:
            self.module = _built(job, source)
            probe = torch.randn(min(job.training.batch_size, 4), *self.front.shape)
            # The exported model has to take a single sample too.
            for batch in probe, probe[:1]:
                with blamed_on_model(f'model "{name}" fails on a batch of shape {list(batch.shape)}', source):
                    self.head = self._find_head(batch)
            with blamed_on_model(f'model "{name}" fails to train on a batch of shape {list(probe.shape)}', source):
                self.trained, self.statistics = self._find_what_training_changes(probe)
        if self.statistics and job.privacy.epsilon:
            raise JobError(
                f'privacy.epsilon cannot be met: model "{name}" keeps {self.statistics[0].removeprefix(MODEL)}, '
                "a statistic of the data that no noise covers; use torch.nn.GroupNorm in place of batch norm"
            )

    def behaviour(self) -> tuple[float, ...]:
        """Some scores for made-up weights and samples. They tell whether a model built again is the same function."""
        values = self.tensors()
        for number, (name, value) in enumerate(values.items()):
            if value.is_floating_point() and value.numel() and not name.startswith(INPUT):
                reach = (3 / value[0].numel()) ** 0.5 if value.ndim > 1 else 0
                values[name] = _made_up(value.shape, number, *((-reach, reach) if reach else (0.5, 1)))
            elif not name.startswith(INPUT) and not value.ndim:
                values[name] = torch.ones_like(value)  # a counter
        with torch.no_grad(), seeded(0):
            scores, _ = self(values, _made_up((2, *self.shape), len(values), -2, 2), train=False)
        return tuple(scores.flatten(1)[:, :4].flatten().tolist())

    def require(self, behaviour: tuple[float, ...]) -> None:
        if not _same(self.behaviour(), behaviour):
            raise JobError(
                "the model no longer computes what it did when the job was submitted; "
                "a package or file that it uses has changed, or it draws random numbers from a generator of its own"
            )

    def tensors(self) -> dict[str, Tensor]:
        """The model's tensors as the module now holds them. A tied parameter appears once."""
        saved = self.module.state_dict().keys()
        held = [*self.module.named_parameters(), *self.module.named_buffers()]
        tensors = {MODEL + name: value.detach() for name, value in held if name in saved}
        return tensors | self.front.tensors() | self.task.tensors()

    def __call__(
        self, tensors: Named, x: Tensor, *, train: bool, weights: Named | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The scores for raw samples, and the running statistics after that call. `weights` override `tensors`."""
        values = {name: tensors[name] for name in tensors if name.startswith(MODEL)} | dict(weights or {})
        values |= {name: values[name].clone() for name in self.statistics}
        state = {name.removeprefix(MODEL): value for name, value in values.items()}
        self.module.train(train)
        scores = functional_call(self.module, state, (self.front(tensors, x),))
        return scores, {name: state[name.removeprefix(MODEL)].detach() for name in self.statistics}

    def with_values(self, tensors: Named) -> nn.Module:
        """A copy of the module that holds `tensors`, ready for inference."""
        module = deepcopy(self.module)
        module.eval()  # not chained, since an override of `train` may return nothing
        for name, value in module.state_dict().items():
            if MODEL + name in tensors:
                value.copy_(tensors[MODEL + name])
        return module

    def _find_head(self, probe: Tensor) -> str | None:
        """The name of the linear layer whose output is the scores, if there is one."""
        outputs: dict[nn.Module, Tensor] = {}
        linear: dict[nn.Module, str] = {m: name for name, m in self.module.named_modules() if isinstance(m, nn.Linear)}
        hooks = [layer.register_forward_hook(lambda layer, _, out: outputs.update({layer: out})) for layer in linear]
        self.module.eval()
        with torch.no_grad(), hooked(hooks):
            scores = self.module(probe)
        if not isinstance(scores, Tensor) or scores.shape != (len(probe), *self.task.shape):
            found = f"shape {list(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
            raise JobError(
                f"the model must return {self.task.wanted}, shape [batch, {', '.join(map(str, self.task.shape))}], "
                f"but for a batch of {len(probe)} it returns {found}"
            )
        return next((linear[layer] for layer, output in outputs.items() if output is scores), None)

    def _find_what_training_changes(self, probe: Tensor) -> tuple[list[str], list[str]]:
        """The parameters that get a gradient, and the buffers that a forward pass rewrites."""
        trial = copy(self)
        module = trial.module = deepcopy(self.module)
        module.train()
        stamps = {name: (value.data_ptr(), value._version) for name, value in module.named_parameters()}
        loss = module(probe).sum()
        for name, value in module.named_parameters():
            if stamps.get(name) != (value.data_ptr(), value._version):
                raise JobError(
                    f"the model's forward pass overwrites its parameter {name}; "
                    "compute the changed weight in a variable of its own, or use torch.nn.utils.parametrize"
                )
        if loss.requires_grad:
            loss.backward()
        if not _same(trial.behaviour(), self.behaviour()):
            raise JobError(
                "training changes something in the model that is not in its state dict, so it could be neither "
                "averaged nor exported; keep it in a buffer, without persistent=False"
            )
        before, parameters = self.tensors(), module.named_parameters()
        trained = [MODEL + name for name, value in parameters if value.grad is not None and value.numel()]
        buffers = {MODEL + name: value for name, value in module.named_buffers() if MODEL + name in before}
        return trained, [name for name, value in buffers.items() if not torch.equal(value, before[name])]


def _built(job: Job, source: Source | None) -> nn.Module:
    from fedge_learning.choice import methods_of  # not at the top, as methods are written in terms of `Network`

    make: Callable[[Job], nn.Module] = partial(build, source=source)
    for method, settings in methods_of(job):
        make = partial(method.model, make, settings) if method.model else make
    return make(job)


def _same(found: Sequence[float], expected: Sequence[float]) -> bool:
    wanted = torch.tensor(expected)
    return torch.allclose(torch.tensor(found), wanted, 0, 1e-3 * wanted.nan_to_num().abs().max().item(), equal_nan=True)


def _made_up(shape: Sequence[int], seed: int, low: float, high: float) -> Tensor:
    return torch.from_numpy(Drawn("uniform", low, high, seed).values(prod(shape))).reshape(tuple(shape))
