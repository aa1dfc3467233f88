"""A job's program in one form, first as torch functions and then compiled."""

from functools import cached_property
from pathlib import Path

from msgspec import json
from msgspec.structs import replace
from torch import Tensor

from fedge_coordinator.programs import footprint
from fedge_core.job import Evaluation, Job, Simulation
from fedge_core.plan import GLOBAL, HYPER, Backbone, Form, Needs, Plan, Program
from fedge_core.tensors import layout_of
from fedge_export.compiler import compile_function
from fedge_learning.forms import activation_bytes, routines_in, trained_part, with_batch
from fedge_learning.learner import JobLearner, examples_for, routines
from fedge_learning.network import Named, Network, in_numpy, in_torch
from fedge_learning.own_method import rehearse
from fedge_learning.routine import Routine
from fedge_learning.source import Source


class Draft:
    def __init__(
        self, network: Network, job: Job, source: Source | None, form: Form, backbone: Backbone | None = None
    ) -> None:
        self.job = job = with_batch(job, -(-job.training.batch_size // form.parts))
        self._network, self._source, self._form = network, source, form
        self._backbone = backbone
        self._trained = trained_part(network, job, source, form)
        self._plans = routines_in(form, network, self._trained, job)
        # Every form has the same global tensors, so that all devices take the same patches.
        self._whole = sum(routines(network, job).values(), Routine())
        shared = {name: value for name, value in self._whole.tensors.items() if name.startswith(GLOBAL)}
        own = sum(self._plans.values(), Routine()).tensors
        self._values = network.tensors() | shared | {name: value for name, value in own.items() if name not in shared}
        seen = self._trained.tensors() | own
        self._corners = {name: value for name, value in seen.items() if value.shape != self._values[name].shape}

    @cached_property
    def outline(self) -> Program:
        """The program without its graphs or its needs."""
        job, corners = self.job, layout_of(in_numpy(self._corners))
        # Devices learn neither the coordinator's paths nor each other's names.
        backbone = folder.name if (folder := job.model.backbone_folder) else job.model.backbone
        told = replace(
            job,
            model=replace(job.model, name=Path(job.model.name).name, weights=None, backbone=backbone),
            training=replace(job.training, only=frozenset()),
            evaluation=Evaluation(validation=job.evaluation.validation),
            simulation=Simulation(),
            own_methods=tuple(own.told() for own in job.own_methods),
        )
        return Program(
            job=told,
            source=self._source.sha256 if self._source else None,
            behaviour=self._network.behaviour(),
            layout=layout_of(in_numpy(self._values)),
            plans={
                name: Plan(routine.stages, routine.uploads, corners if name == "train" else {})
                for name, routine in self._plans.items()
            },
            downlink=self._whole.downlink,
            graphs={},
            form=self._form,
            backbone=self._backbone,
        )

    @cached_property
    def activations(self) -> footprint.Activations:
        return footprint.Activations(
            activation_bytes(self._trained, self.job, train=True),
            activation_bytes(self._network, self.job, train=False),
        )

    def program(self, cache: Path, values: Named | None = None) -> Program:
        """The graphs are checked on `values`, where these are given."""
        if self.job.own_methods:
            rehearse(self.job, self._plans["train"], self._examples({**self._values, **self._corners}))
        needs: Needs = {"torch": footprint.under_torch(self.outline, self.activations, self.job.training.batch_size)}
        if self.job.model.engine == "torch":
            return replace(self.outline, needs=needs)
        job, graphs = self.job, dict[str, bytes]()
        # Graphs also depend on which hyperparameters there are, as examples tell.
        shaping: tuple[object, ...] = job.methods, job.training.optimizer, self.outline.job.own_methods
        if any(stage.steps for plan in self._plans.values() for stage in plan.stages):  # whose graphs hold their rates
            shaping += job.personal, job.training.lr, job.training.momentum
        for plan, routine in self._plans.items():
            examples = self._examples({**self._values, **(values or {}), **(self._corners if plan == "train" else {})})
            key = json.encode([job.model.name, job.model.args, self.outline.source, shaping, self._form]).decode()
            for name, function in routine.functions.items():
                if name not in graphs:
                    graphs[name] = compile_function(function, examples, cache=cache, key=name + key)
        program = replace(self.outline, graphs=graphs)
        return replace(program, needs=needs | {"onnx": footprint.under_onnx(program)})

    def _examples(self, values: dict[str, Tensor]) -> dict[str, Tensor]:
        return examples_for(self.job, values) | in_torch(JobLearner(self.job, False).hyper(1), HYPER)
