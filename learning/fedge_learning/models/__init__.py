"""Builds the module that a job names: a built-in one, or `file.py:Class`."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from hashlib import sha256
from inspect import signature
from pathlib import Path
from types import ModuleType

from torch import nn

from fedge_core.errors import FedgeError, JobError, nearest
from fedge_core.job import Job
from fedge_learning.models.cnn import cnn1d, cnn2d
from fedge_learning.models.mlp import mlp

BUILT_IN: dict[str, Callable[..., nn.Module]] = {"mlp": mlp, "cnn1d": cnn1d, "cnn2d": cnn2d}


@dataclass(frozen=True)
class Source:
    """The user's model file. Its text is stored with a run, so later edits to the file do not change the run."""

    path: Path
    text: bytes

    @classmethod
    def read(cls, path: Path) -> "Source":
        try:
            return cls(path, path.read_bytes())
        except OSError as error:
            raise JobError(f"cannot read the model file {path}: {error.strerror}") from None

    @property
    def sha256(self) -> str:
        return sha256(self.text).hexdigest()

    def run(self) -> ModuleType:
        """Import the text, as if it were a script that may import the files beside it."""
        module = ModuleType(f"fedge_model_{self.sha256[:16]}")
        module.__file__ = str(self.path)
        sys.modules[module.__name__] = module
        if str(self.path.parent) not in sys.path:
            sys.path.append(str(self.path.parent))
        with blamed_on_model(f"{self.path.name} fails when imported", self):
            exec(compile(self.text, self.path, "exec", dont_inherit=True), vars(module))
        return module


@contextmanager
def blamed_on_model(what: str, source: Source | None) -> Iterator[None]:
    """Turn an exception in a model's code into one message, with the line of the user's file that raised it."""
    try:
        yield
    except FedgeError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [
            f" at {source.path.name}, line {frame.lineno}"
            for frame in frames
            if source and frame.filename == str(source.path)
        ]
        raise JobError(f"{what}{''.join(lines[-1:])}: {type(error).__name__}: {error}") from error


def build(job: Job, source: Source | None) -> nn.Module:
    name = job.model.name
    if source:
        names, name = vars(source.run()), name.rpartition(":")[2]
        makers = [key for key, value in names.items() if callable(value) and not key.startswith("_")]
        if not callable(make := names.get(name)):
            raise JobError(f'model.name: {source.path.name} does not define "{name}"; {nearest(name, makers)}')
    elif name in BUILT_IN:
        make = partial(BUILT_IN[name], job.data.sample_shape, len(job.data.classes))
    else:
        raise JobError(f'model.name: "{name}" is neither built in nor "file.py:Class"; {nearest(name, BUILT_IN)}')

    accepted = signature(make).parameters
    if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in accepted.values()):
        for key in sorted(job.model.args.keys() - accepted.keys()):
            hint = nearest(key, accepted) if accepted else "it takes none"
            raise JobError(f'model.args.{key}: "{name}" has no such argument; {hint}')
    with blamed_on_model(f'model "{name}" cannot be built from model.args', source):
        module = make(**job.model.args)
    if not isinstance(module, nn.Module):
        raise JobError(f'model.name: "{name}" gives a {type(module).__name__}, not a torch.nn.Module')
    return module.float()
