"""What devices do in a phase, as torch functions and the stages that run them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import structs
from torch import Tensor

from fedge_core.codings import Coding, Exact
from fedge_core.plan import Split, Stage, Upload
from fedge_learning.network import Function, Named


@dataclass(frozen=True)
class Routine:
    """A plan before it is compiled. Adding two runs one after the other.

    A program has one graph for each name. So plans share a function only as one object, and adding them up checks that.
    """

    functions: dict[str, Function] = field(default_factory=dict)
    tensors: dict[str, Tensor] = field(default_factory=dict)  # beyond the model's own, with their first values
    stages: tuple[Stage, ...] = ()
    uploads: tuple[Upload, ...] = ()
    downlink: dict[str, Coding] = field(default_factory=dict)

    def __add__(self, later: "Routine") -> "Routine":
        for name, function in later.functions.items():
            if self.functions.get(name, function) is not function:
                raise ValueError(f'two functions are named "{name}"')
        return Routine(
            self.functions | later.functions,
            self.tensors | later.tensors,
            self.stages + later.stages,
            self.uploads + later.uploads,
            self.downlink | later.downlink,
        )

    def staged(self, **changes: Any) -> "Routine":
        """With these fields of each stage changed."""
        return replace(self, stages=tuple(structs.replace(stage, **changes) for stage in self.stages))

    @property
    def unsent(self) -> "Routine":
        """With nothing of it leaving the device."""
        return replace(self, uploads=())

    def sending(self, names: Iterable[str], over: Split = "train") -> "Routine":
        """With these tensors uploaded too, exactly, to be added up over the devices."""
        return self + Routine(uploads=tuple(Upload(name, Exact(), "sum", "aggregate", over) for name in names))

    def over(self, split: Split) -> "Routine":
        """The same functions, folded over another split."""
        stages = tuple(structs.replace(stage, over=stage.over and split) for stage in self.stages)
        return replace(self, stages=stages, uploads=tuple(structs.replace(each, over=split) for each in self.uploads))


def once(name: str, function: Function, tensors: Named | None = None) -> Routine:
    return Routine({name: function}, dict(tensors or {}), (Stage(name),))


def summed(name: str, function: Function, sums: dict[str, Tensor], over: Split) -> Routine:
    """One pass over a split that adds up what `function` gives for each batch, and uploads the sums."""

    def fold(tensors: Named) -> dict[str, Tensor]:
        return {key: tensors[key] + value.to(sums[key].dtype) for key, value in function(tensors).items()}

    return Routine({name: fold}, sums, (Stage(name, over),)).sending(sums, over)
