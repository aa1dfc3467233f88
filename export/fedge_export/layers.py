"""Which layer of the user's model is running, for error messages."""

import bisect
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

OUTSIDE = "the code around the model"


class Layers:
    def __init__(self) -> None:
        self._thread = threading.get_ident()
        self._paths: dict[nn.Module, str] = {}
        self._running = [OUTSIDE]
        # Autograd numbers its nodes as the forward pass makes them, which ties a backward operator to its layer.
        self._since = [(-1, OUTSIDE)]

    @contextmanager
    def watching(self) -> Iterator[None]:
        with register_module_forward_pre_hook(self._enter), register_module_forward_hook(self._leave):
            yield

    def current(self) -> str:
        node = torch._C._current_autograd_node()
        if node is None:
            return self._running[-1]
        place = bisect.bisect_right(self._since, node._sequence_nr(), key=lambda entry: entry[0])
        return f"the gradient of {self._since[place - 1][1]}"

    def _enter(self, module: nn.Module, inputs: Any) -> None:
        if threading.get_ident() == self._thread:
            if len(self._running) == 1:
                self._paths = {child: path for path, child in module.named_modules()}
            path, kind = self._paths.get(module), type(module).__name__
            self._running.append(f'layer "{path}" ({kind})' if path else f"the forward method of {kind}")
            self._mark()

    def _leave(self, module: nn.Module, inputs: Any, output: Any) -> None:
        if threading.get_ident() == self._thread:
            self._running.pop()
            self._mark()

    def _mark(self) -> None:
        self._since.append((torch._C._autograd._get_sequence_nr(), self._running[-1]))
