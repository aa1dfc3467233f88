"""Runs a program with torch, by calling the very functions that its graphs were compiled from.

It is for a board's GPU, and for models that cannot be compiled. The coordinator sends no code: a model or method that
is not built in comes from a file that the board's owner supplies, and must be the same file as the job's.
"""

from collections.abc import Iterator, Mapping, Sequence
from hashlib import sha256
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn.modules.batchnorm import _NormBase

from fedge_core import thrift
from fedge_core.errors import FedgeError, JobError
from fedge_core.job import Job
from fedge_core.plan import Plan, Program
from fedge_core.tensors import Array
from fedge_learning.forms import routines_in, trained_part
from fedge_learning.network import Function, Network
from fedge_learning.routine import Routine
from fedge_learning.source import Source, importing


class TorchEngine:
    def __init__(self, source: Source | None, device: str = "cpu", methods: Sequence[bytes] = ()) -> None:
        self._methods = {sha256(text).hexdigest(): text for text in methods}
        self._source = source
        self._device = torch.device(device)
        self._functions: dict[str, Function] = {}

    def load(self, program: Program) -> None:
        program = replace(program, job=self._with_methods(program.job))
        source, file = self._source, program.job.model.file
        if program.source and not source:
            raise FedgeError(f"the job's model is in {file}; copy that file to the board and name it with --model")
        if program.source and source and source.sha256 != program.source:
            raise FedgeError(f"the board's {source.path.name} is not the job's {file}: their SHA-256 differ")
        thrift.adapt(program.needs["torch"].ample, 2 * (torch.get_num_threads() - 1))
        source = source if program.source else None
        with importing(source):
            network = Network(program.job, source)
            network.require(program.behaviour)
            trained = trained_part(network, program.job, source, program.form)
        for module in {network.module, trained.module}:
            module.to(self._device)
            for layer in module.modules() if self._device.type == "cpu" else ():
                if isinstance(layer, _NormBase):
                    layer.register_forward_hook(_contiguous_gradient)
        plans = routines_in(program.form, network, trained, program.job)
        # The owner's consent goes by the uploads' labels, and here they can be checked.
        if {name: _outline(plan) for name, plan in program.plans.items()} != {n: _outline(r) for n, r in plans.items()}:
            raise FedgeError("the job's plans are not those that this board makes of it; is fedge the same version?")
        self._functions = sum(plans.values(), Routine()).functions

    def run(self, graph: str, tensors: Mapping[str, Any], noise: np.random.Generator) -> dict[str, Any]:
        torch.default_generator.manual_seed(seed := int(noise.integers(2**63)))
        if self._device.type == "cuda":
            torch.cuda.manual_seed(seed)
        try:
            with torch.no_grad():
                return self._functions[graph](_AsTorch(tensors, self._device))
        except JobError as error:  # its text would go to the coordinator, and a user's hook may quote data
            raise error.__cause__ or error from None

    def fetch(self, tensor: Any) -> Array:
        return np.asarray(tensor.cpu() if isinstance(tensor, Tensor) else tensor)

    def _with_methods(self, job: Job) -> Job:
        if ".py" in (job.training.method or ""):  # a run's job has only names there, and a file would be run
            raise FedgeError("the job names a file on this board as a method; only the board's owner can, by --method")
        for own in job.own_methods:
            if not self._methods:
                raise FedgeError(f"the job's method is in {own.file}; copy it to the board and name it with --method")
            if own.sha256 not in self._methods:
                raise FedgeError(f"the board's --method is not the job's {own.file}: their SHA-256 differ")
        return replace(job, own_methods=tuple(replace(own, text=self._methods[own.sha256]) for own in job.own_methods))


def _outline(plan: Plan | Routine) -> object:
    return plan.stages, [(upload.tensor, upload.privacy, upload.over) for upload in plan.uploads]


def _contiguous_gradient(layer: object, inputs: object, output: Tensor) -> None:
    """On the CPU, torch 2.13 gets batch norm's gradient wrong for one sample whose incoming one is channels-last."""
    if output.requires_grad and output.is_contiguous():
        output.register_hook(Tensor.contiguous)


class _AsTorch(Mapping[str, Tensor]):
    """Copies an array to the device only if the function reads it."""

    def __init__(self, tensors: Mapping[str, Any], device: torch.device) -> None:
        self._tensors, self._device = tensors, device

    def __getitem__(self, name: str) -> Tensor:
        value = self._tensors[name]
        return value if isinstance(value, Tensor) else torch.tensor(value, device=self._device)

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)
