"""Pools before a ReLU that the model applies first.

The result is the same, and so is the gradient, but the ReLU and its gradient then pass over a fraction of the
elements. The ReLU that the model asked for drops out of the graph unless something else reads it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

RELUS = (functional.relu, torch.relu, Tensor.relu)
POOLS = (functional.max_pool1d, functional.max_pool2d, functional.max_pool3d)


class PoolFirst(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        # For each ReLU's output: its input, and both version counters, which tell of later changes in place.
        self._inputs: dict[Tensor, tuple[Tensor, tuple[int, int]]] = {}

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in POOLS and args and args[0] in self._inputs:
            source, versions = self._inputs[args[0]]
            if versions == (source._version, args[0]._version) and source.requires_grad == args[0].requires_grad:
                return func(source, *args[1:], **kwargs).relu()
        result = func(*args, **kwargs)
        if func in RELUS and args and result is not args[0] and not (result.is_inference() or args[0].is_inference()):
            self._inputs[result] = args[0], (args[0]._version, result._version)
        return result
