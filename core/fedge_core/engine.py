"""What runs a program's graphs on a device: ONNX Runtime, or torch on the functions that they were compiled from."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from fedge_core.plan import Program
from fedge_core.tensors import Array


class Engine(Protocol):
    def load(self, program: Program) -> None:
        """Get ready for this program in place of the last, or raise a `FedgeError` that says why not."""

    def run(self, graph: str, tensors: Mapping[str, Any], noise: np.random.Generator) -> dict[str, Any]:
        """The tensors that the graph rewrites. They may be of the engine's own type, which it also takes as input."""

    def fetch(self, tensor: Any) -> Array:
        """A tensor that `run` gave or took, as a NumPy array."""
