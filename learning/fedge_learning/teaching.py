"""The coordinator's part in teaching one architecture what the devices of the others know.

It makes examples from a model's prototypes. In each round it then trains every other model on them as a device would.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
import torch

from fedge_core.job import Job
from fedge_core.plan import HYPER
from fedge_core.tensors import Tensors, generator
from fedge_learning import prototypes
from fedge_learning.choice import methods_of
from fedge_learning.network import Network, in_torch
from fedge_learning.routine import Routine
from fedge_learning.source import Source, blamed_on_model, importing
from fedge_learning.step import steps

STATELESS = "randomize", "smoothing"  # of the job's methods, those that need no history and no other device
TRIED, AGREED = 12, 0.2  # examples of a class, at most; and the share of them that the model must get right


class JobTeacher:
    """For the model of a settled job."""

    def __init__(self, job: Job, source: Source | None) -> None:
        self._job, self._source = job, source
        with importing(source):
            self._network = network = Network(job, source)
        chosen = [(method.device, settings) for method, settings in methods_of(job) if method.name in STATELESS]
        hooks = [device(network, job, settings) for device, settings in chosen if device]
        around = sum((each.before + each.after for each in hooks), Routine())
        self._routine = around + steps(network, job.training, hooks, 1)

    def examples(self, model: Tensors, devices: Sequence[Tensors], round: int) -> Tensors:
        seed = int(generator("examples", self._job.seed, round).integers(2**63))
        with torch.no_grad(), blamed_on_model("no examples can be made; set teaching.share = 0", self._source):
            return prototypes.examples(self._network, in_torch(model), devices, seed)

    def credible(self, model: Tensors, examples: Tensors, known: Collection[int]) -> Tensors:
        """Less each class that the model knows from its own devices, and yet hardly ever sees in these examples.

        The sites then contradict each other, or the examples are poor.
        """
        values, labels, kept = in_torch(model), examples["y"], np.ones(len(examples["y"]), bool)
        for label in set(known) & set(labels.tolist()):
            own = examples["x"][labels == label]
            with torch.no_grad():
                scores, _ = self._network(values, torch.tensor(own[:: -(-len(own) // TRIED)]), train=False)
            kept[labels == label] = (scores.argmax(1) == label).float().mean().item() >= AGREED
        return {name: rows[kept] for name, rows in examples.items()}

    def lesson(self, model: Tensors, examples: Tensors, hyper: Mapping[str, float], round: int, count: int) -> Tensors:
        """The change in the model's weights over so many steps."""
        random, size = generator("lesson", self._job.seed, round), self._job.training.batch_size
        state = self._routine.tensors | in_torch(model) | {"batch/mask": torch.ones(size)}
        state |= in_torch(hyper, HYPER)
        with torch.no_grad(), torch.random.fork_rng(devices=[]), blamed_on_model("the model fails", self._source):
            torch.default_generator.manual_seed(int(random.integers(2**63)))
            for rows in random.integers(len(examples["y"]), size=(count, size)):
                state |= in_torch({f"batch/{name}": values[rows] for name, values in examples.items()})
                state |= self._routine.functions["step"](state)
        return {name: state[name].detach().numpy() - model[name] for name in self._network.trained}
