"""Keeps torch off its fused kernels while a function is traced or checked: their insides cannot be seen."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.grad_mode import _force_original_view_tracking
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from fedge_export.rules import Unsupported

READS_VALUES = "reads a tensor's values into Python (as `if`, `.item()` and `.numpy()` do)"


@contextmanager
def plain_kernels(is_traced: Callable[[Tensor], bool] = lambda _: False) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        # On a busy machine, threads that wait for each other at every small operator make a run many times slower.
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
        # View tracking makes autograd replay views as they were written, and not as strides into memory.
        with sdpa_kernel(SDPBackend.MATH), _force_original_view_tracking(True), _Calls(is_traced):
            yield


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """torch's own reads the range of the labels, even when it is given the number of classes."""
    return (input.unsqueeze(-1) == torch.arange(num_classes if num_classes > 0 else int(input.max()) + 1)).long()


def _lstm(*args: Any) -> Any:
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return torch.lstm(*args)


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / torch.norm_except_dim(v, 2, dim))


def _bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = torch.einsum("...i,oij,...j->...o", input1, weight, input2)
    return product if bias is None else product + bias


REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    torch.nn.functional.one_hot: _one_hot,
    torch.lstm: _lstm,
    torch._weight_norm: _weight_norm,
    torch.bilinear: _bilinear,
}


class _Calls(TorchFunctionMode):
    """Handles the few calls that must be caught before they become ATen operators."""

    def __init__(self, is_traced: Callable[[Tensor], bool]) -> None:
        super().__init__()
        self._is_traced = is_traced

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.tolist, Tensor.__array__) and self._is_traced(args[0]):
            raise Unsupported(READS_VALUES)
        if func is Tensor.__bool__ and sys._getframe(1).f_code.co_name == "_detect_is_causal_mask":
            return False  # nn.Transformer inspects its mask only to pick a faster kernel.
        return REPLACEMENTS.get(func, func)(*args, **(kwargs or {}))
