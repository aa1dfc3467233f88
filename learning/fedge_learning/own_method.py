"""Loads a method from the user's file, and guards each call into it, so that a mistake is one message with its line."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import lru_cache, partial
from math import isfinite
from pathlib import Path
from typing import Any

import numpy as np
import torch
from msgspec import msgpack, structs
from torch import Tensor, nn

from fedge_core.errors import CompileError, JobError, nearest
from fedge_core.job import Job, Section, Training
from fedge_core.job.own_method import OwnMethod
from fedge_core.job_file import parse_section
from fedge_core.learner import Proposal, Tally
from fedge_core.plan import KEPT, LOCAL, Plan
from fedge_core.tensors import Tensors
from fedge_learning.method import GRADIENT, Hooks, Method
from fedge_learning.network import Named, Network
from fedge_learning.routine import Routine
from fedge_learning.source import Source, blamed_on_model, place_of

SHARED = "shared/"
# What each hook must return, in words and as a test.
TENSOR = "a tensor", lambda value: isinstance(value, Tensor)
TENSORS = "a dict of tensors", lambda value: isinstance(value, Mapping) and all(map(TENSOR[1], value.values()))
RETURNS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "device": ("Hooks", lambda value: isinstance(value, Hooks)),
    "server": ("a Proposal", lambda value: isinstance(value, Proposal)),
    "hyper": ("a dict of finite numbers", lambda value: _are_numbers(value, -np.inf)),
    "weigh": ("a dict of finite numbers, none negative", lambda value: _are_numbers(value, 0)),
    "model": ("a torch.nn.Module", lambda value: isinstance(value, nn.Module)),
    "obstacle": ("text or None", lambda value: isinstance(value, str | None)),
    "penalty": ("a tensor with one value", lambda value: isinstance(value, Tensor) and value.numel() == 1),
    **dict.fromkeys(("augment", "into", "out_of", "adjust"), TENSOR),
    **dict.fromkeys(("gradients", "correct", "constrain", "functions"), TENSORS),
}


@lru_cache(maxsize=32)
def loaded(own: OwnMethod) -> Method[Any]:
    source = Source(Path(own.file), own.text)
    names, where = vars(source.run()), f"training.method: {own.variable} in {source.path.name}"
    if own.variable not in names:
        methods = [name for name, value in names.items() if isinstance(value, Method)]
        hint = nearest(own.variable, methods) if methods else "it has no fedge.methods.Method"
        raise JobError(f'training.method: {source.path.name} does not define "{own.variable}"; {hint}')
    if not isinstance(method := names[own.variable], Method):
        raise JobError(f"{where} must be a fedge.methods.Method, not {type(method).__name__}")
    if not isinstance(method.name, str) or not re.fullmatch(r"[A-Za-z]\w*", method.name):
        raise JobError(f"{where} needs a name of letters, digits and underscores, not {method.name!r}")
    if not (isinstance(method.settings, type) and issubclass(method.settings, Section)):
        raise JobError(f"{where} needs fedge.methods.Section, or a subclass of it, as its settings")
    try:
        parse_section({**method.defaults, **method.fixed}, Training, "training.")
    except (JobError, TypeError) as error:
        raise JobError(f"{where} has a mistake in its defaults or fixed: {error}") from None
    guard = _Guard(method, source)
    guarded = guard.hooks_of(method)
    for name, checked in ("device", guard.device), ("server", guard.server):
        if name in guarded:
            guarded[name] = partial(checked, guarded[name])
    return replace(method, **guarded)


def rehearse(job: Job, routine: Routine, examples: Named) -> None:
    """Run each function once, for the mistakes that show only outside the hook that made them."""
    what = "training with " + " and ".join(Path(own.file).name for own in job.own_methods)
    for function in routine.functions.values():
        with blamed_on_model(f"{what} fails", None), torch.no_grad():
            written = function({name: value.clone() for name, value in examples.items()})
        for name, value in written.items():
            if name not in examples:
                raise JobError(f'{what} writes "{name}", which no Routine declares among its tensors')
            if (value.shape, value.dtype) != ((declared := examples[name]).shape, declared.dtype):
                raise JobError(
                    f'{what} writes {value.dtype} {list(value.shape)} to "{name}", '
                    f"which is {declared.dtype} {list(declared.shape)}"
                )


@dataclass(frozen=True)
class _Guard:
    method: Method[Any]
    source: Source

    def hooks_of(self, record: Method[Any] | Hooks) -> dict[str, Any]:
        given = {field.name: getattr(record, field.name) for field in fields(record) if field.name in RETURNS}
        return {
            kind: self._each(kind, hook) if kind in ("into", "out_of") else partial(self._call, kind, hook)
            for kind, hook in given.items()
            if hook
        }

    def device(self, call: Callable[..., Hooks], network: Network, job: Job, settings: Section) -> Hooks:
        hooks, wrong = call(network, job, settings), partial(self._wrong, "device", self.method.device)
        if hooks.gradients and GRADIENT not in self.method.roles:
            raise wrong("has a gradients hook, so the Method needs roles=(GRADIENT,)")
        with blamed_on_model(str(wrong("returns malformed Hooks")), None):
            routine = hooks.before + hooks.after
            msgpack.decode(msgpack.encode(Plan(routine.stages, routine.uploads)), type=Plan)
            declared = routine.tensors | hooks.weights
            for name, value in declared.items():
                if not name.startswith((SHARED, KEPT, LOCAL)) or not isinstance(value, Tensor):
                    raise wrong(f'declares "{name}", which must be a tensor under {SHARED}, {KEPT} or {LOCAL}')
                if not name.startswith(SHARED) and value.any():
                    raise wrong(f'gives "{name}" values, but whatever is not under {SHARED} starts as zeros')
            for name in *(upload.tensor for upload in routine.uploads), *routine.downlink:
                if name not in routine.tensors:
                    raise wrong(f'sends "{name}", which it does not declare among a Routine\'s tensors')
            for stage in routine.stages:
                if stage.graph not in routine.functions:
                    raise wrong(f'has a stage "{stage.graph}", which is not among a Routine\'s functions')
            functions = self._each("functions", routine.functions)
            before, after = (self._own(each, functions) for each in (hooks.before, hooks.after))
            return replace(hooks, **self.hooks_of(hooks), before=before, after=after)

    def server(
        self, call: Callable[..., Proposal], job: Job, settings: Section, tally: Tally, proposal: Proposal
    ) -> Proposal:
        proposal = call(job, settings, replace(tally, model=_read_only(tally.model)), proposal)
        wrong = partial(self._wrong, "server", self.method.server)
        with blamed_on_model(str(wrong("returns a malformed Proposal")), None):
            changes, values, memory = map(_arrays, (proposal.changes, proposal.values, proposal.memory))
        for name, value in (*changes.items(), *values.items()):
            if name not in tally.model:
                raise wrong(f'proposes "{name}", which is not a global tensor; {nearest(name, tally.model)}')
            if value.shape != (shape := tally.model[name].shape):
                raise wrong(f'proposes shape {list(value.shape)} for "{name}", which has shape {list(shape)}')
        return replace(proposal, changes=changes, values=values, memory=memory)

    def _own(self, routine: Routine, guarded: Mapping[str, Any]) -> Routine:
        """With its functions under names that no other method's can have."""
        prefix = f"{self.method.name}."
        functions = {prefix + name: guarded[name] for name in routine.functions}
        stages = (structs.replace(s, graph=prefix + s.graph, then=s.then and prefix + s.then) for s in routine.stages)
        return replace(routine, functions=functions, stages=tuple(stages))

    def _each(self, kind: str, hooks: Mapping[str, Any]) -> dict[str, Any]:
        return {name: partial(self._call, kind, hook) for name, hook in hooks.items()}

    def _call(self, kind: str, hook: Any, *given: Any) -> Any:
        try:
            with blamed_on_model(f'method "{self.method.name}" fails in its {kind} hook', self.source):
                result = hook(*given)
        except CompileError as error:
            raise JobError(
                f'method "{self.method.name}" cannot be compiled{place_of(error, self.source)}: it {error}. '
                'To run it as it is, set `model.engine = "torch"`, and start agents with `--engine torch --method FILE`'
            ) from None
        wanted, fits = RETURNS[kind]
        if not fits(result):
            found = f"shape {list(result.shape)}" if isinstance(result, Tensor) else f"this {type(result).__name__}"
            raise self._wrong(kind, hook, f"must return {wanted}, not {'None' if result is None else found}")
        return {name: float(value) for name, value in result.items()} if kind in ("hyper", "weigh") else result

    def _wrong(self, kind: str, hook: Any, problem: str) -> JobError:
        code = getattr(hook, "__code__", None)
        line = f", line {code.co_firstlineno}" if code and code.co_filename == str(self.source.path) else ""
        return JobError(f'method "{self.method.name}": its {kind} hook ({self.source.path.name}{line}) {problem}')


def _are_numbers(values: Any, least: float) -> bool:
    try:
        return all(isinstance(name, str) and isfinite(value) and value >= least for name, value in values.items())
    except (AttributeError, TypeError, ValueError):
        return False


def _arrays(values: Mapping[str, Any]) -> Tensors:
    arrays = {name: np.asarray(value) for name, value in values.items()}
    if odd := [name for name, array in arrays.items() if array.dtype.kind not in "biuf" or not isinstance(name, str)]:
        raise TypeError(f"{odd[0]!r} must be text that names an array of numbers")
    return arrays


def _read_only(tensors: Tensors) -> Tensors:
    return {name: np.broadcast_to(value, value.shape) for name, value in tensors.items()}
