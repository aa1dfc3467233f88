"""Runs a function on real tensors and follows it, operator by operator, with graph values.

The tracer sits below autograd, so it sees the backward pass as ordinary operators. Each is lowered by its rule, or
else replaced by torch's decomposition into simpler ones. A tensor that depends on no input has no value: torch has
just computed it, and it enters the graph as a constant.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._decomp import decomposition_table

from fedge_core.plan import OUTPUT
from fedge_export import lower_conv, lower_norm, lower_pointwise, lower_pool, lower_reduce, lower_resample, lower_shape  # noqa: F401
from fedge_export.builder import DType, Wire, graph_input
from fedge_export.layers import Layers
from fedge_export.noise import Interceptor, Noise
from fedge_export.plain import READS_VALUES, plain_kernels
from fedge_export.reorder import PoolFirst
from fedge_export.rules import RULES, Result, Unsupported
from fedge_export.value import Value, constant

Function = Callable[[Mapping[str, Tensor]], dict[str, Tensor]]

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd  # operators that torch itself defines by others
# These look at a tensor's shape and type only.
FACTORIES = {"empty_like", "zeros_like", "ones_like", "full_like", "new_empty", "new_empty_strided", "new_zeros",
             "new_ones", "new_full", "zero", "is_same_size"}  # fmt: skip
DTYPES: dict[torch.dtype, DType] = {
    getattr(torch, name): np.dtype(name) for name in ("float32", "float64", "int64", "int32", "uint8", "bool")
}


def trace(fn: Function, examples: Mapping[str, Tensor]) -> dict[str, Wire]:
    """The graph of `fn`, as its named outputs. Raises Unsupported with a whole sentence."""
    layers = Layers()
    tracer = _Tracer(layers)
    inputs = {name: tensor.detach().clone() for name, tensor in examples.items()}
    try:
        for name, tensor in inputs.items():
            tracer.add_input(name, tensor)
        with layers.watching(), PoolFirst(), plain_kernels(tracer.is_traced), tracer, Noise(0, tracer.add_input):
            outputs = fn(inputs)
        return {OUTPUT + name: tracer.value(tensor).dense() for name, tensor in outputs.items()}
    except Unsupported as problem:
        raise Unsupported(f"{tracer.failed_in or layers.current()} {problem}") from None


@dataclass
class _View:
    """How a tensor was cut from its base, and its value when the base last had the value `seen`."""

    func: Any
    base: Tensor
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    slot: int
    seen: Value | None = None
    value: Value | None = None


class _Tracer(Interceptor):
    def __init__(self, layers: Layers) -> None:
        super().__init__()
        self._layers = layers
        self.failed_in = ""
        # Tensors hash by identity, and being keys keeps them alive.
        self._values: dict[Tensor, Value] = {}
        self._views: dict[Tensor, _View] = {}

    def add_input(self, name: str, tensor: Tensor) -> None:
        self._values[tensor] = Value.of(graph_input(name, tensor.shape, _dtype(tensor)))

    def is_traced(self, tensor: Tensor) -> bool:
        while tensor in self._views:
            tensor = self._views[tensor].base
        return tensor in self._values

    def value(self, tensor: Tensor) -> Value:
        if not self.is_traced(tensor) or not tensor.numel():
            with torch._C._DisableTorchDispatch():
                dtype = _dtype(tensor)
                return constant(tensor.clone().numpy(force=True).astype(dtype, copy=False))
        view = self._views.get(tensor)
        if view is None:
            return self._values[tensor]
        if (base := self.value(view.base)) is not view.seen or view.value is None:
            lowered = self._apply_rule(view.func, tensor, (view.base, *view.args), view.kwargs)
            if lowered is NotImplemented:
                raise Unsupported(f"uses the operator {view.func}, which the compiler does not know")
            view.seen, view.value = base, _conform(_as_list(lowered)[view.slot], tensor)
        return view.value

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        try:
            return self._run(func, args, kwargs or {})
        except Unsupported:
            self.failed_in = self._layers.current()  # Autograd forgets its place once the error has passed through.
            raise

    def _run(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), COMPOSITE):
            with self:
                return func._op_dk(COMPOSITE, *args, **kwargs)
        if func._schema.is_mutable:
            return self._mutate(func, args, kwargs)
        if func.is_view:
            result = func(*args, **kwargs)
            for slot, tensor in enumerate(_as_list(result)):
                if tensor is not args[0]:
                    self._views[tensor] = _View(func, args[0], args[1:], kwargs, slot)
            return result
        # A graph cannot raise, so assertions hold only while tracing.
        if name in FACTORIES or name == "_assert_async" or not self._takes_traced(args, kwargs):
            result = func(*args, **kwargs)
            return result.zero_() if "empty" in name else result  # Stale memory would make the graph's bytes vary.
        if torch.Tag.data_dependent_output in func.tags:
            raise Unsupported(READS_VALUES)
        if name == "native_batch_norm":
            return self._batch_norm(*args)
        result = func(*args, **kwargs)
        tensors = _as_list(result)
        lowered = self._apply_rule(func, _tensors(tensors)[0], args, kwargs) if _tensors(tensors) else NotImplemented
        if lowered is NotImplemented:
            parts = _as_list(self._decompose(func, args, kwargs))
            lowered = [None if part is None else self.value(part) for part in parts]
        for tensor, value in zip(tensors, _as_list(lowered), strict=True):
            if tensor is not None and value is not None and tensor.numel():
                self._values[tensor] = _conform(value, tensor)
        return result

    def _takes_traced(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return any(map(self.is_traced, _tensors([args, list(kwargs.values())])))

    def _apply_rule(self, func: Any, result: Tensor, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        rule = RULES.get(func.__name__) or RULES.get(func.overloadpacket.__name__)
        if rule is None or func.namespace not in ("aten", "prims"):
            return NotImplemented
        out = Result(tuple(result.shape), _dtype(result))
        return rule(out, *self._lift(args), **{key: self._lift(value) for key, value in kwargs.items()})

    def _lift(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return [self._lift(item) for item in argument]
        return self.value(argument) if isinstance(argument, Tensor) else argument

    def _decompose(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        if torch.Tag.dynamic_output_shape in func.tags:
            raise Unsupported(f"uses {func.overloadpacket}, so a shape depends on the data")
        unknown = Unsupported(f"uses the operator {func.overloadpacket}, which the compiler does not know")
        if func not in decomposition_table:
            raise unknown
        try:
            with self:
                return decomposition_table[func](*args, **kwargs)
        except Unsupported:
            raise unknown from None

    def _batch_norm(self, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *settings: Any) -> Any:
        """The one operator that changes its arguments without declaring it."""
        if mean is None:
            return self._run(torch.ops.aten._native_batch_norm_legit.no_stats, (x, weight, bias, *settings), {})
        functional = torch.ops.aten._native_batch_norm_legit_functional.default
        *result, new_mean, new_variance = self._run(functional, (x, weight, bias, mean, variance, *settings), {})
        self._assign(mean, new_mean)
        self._assign(variance, new_variance)
        return tuple(result)

    def _mutate(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run `x.op_(...)` or `op(..., out=x)` as `op(...)`, and assign the result to x."""
        inputs = {key: value for key, value in kwargs.items() if key != "out"}
        pure = _pure_form(func)
        if not self._takes_traced(args, kwargs):
            return func(*args, **kwargs)
        if pure is None:
            raise Unsupported(f"changes a tensor in place with {func.overloadpacket}")
        target = kwargs.get("out", args[0])
        if torch.Tag.inplace_view in func.tags:
            # The tensor changes shape, so what it has been so far lives on under an alias.
            before = target.detach()
            for view in self._views.values():
                view.base = before if view.base is target else view.base
            if target in self._views:
                self._views[before] = self._views[target]
            else:
                self._values[before] = self._values.pop(target)
            self._views[target] = _View(pure, before, args[1:], kwargs, 0)
            return func(*args, **kwargs)
        for old, new in zip(_as_list(target), _as_list(self._run(pure, args, inputs)), strict=True):
            self._assign(old, new)
        return target if func._schema.returns else None

    def _assign(self, target: Tensor, source: Tensor) -> None:
        self._store(target, self.value(source).to(_dtype(target)))
        target.copy_(source)

    def _store(self, tensor: Tensor, value: Value) -> None:
        """Give a tensor a new value. For a view that means its base, from which every other view then follows."""
        view = self._views.get(tensor)
        if view is None:
            self._values[tensor] = value
        else:
            name = view.func.overloadpacket.__name__
            self._store(view.base, lower_shape.write_back(name, self.value(view.base), value, view.slot, *view.args))


def _pure_form(func: Any) -> Any:
    """The operator that takes the same arguments and changes none of them."""

    def signature(op: Any) -> list[tuple[str, str]]:
        return [(argument.name, str(argument.type)) for argument in op._schema.arguments if not argument.is_out]

    packet = getattr(torch.ops.aten, func.overloadpacket.__name__.removesuffix("_"), None)
    forms = [getattr(packet, name) for name in packet.overloads()] if packet else []
    return next((op for op in forms if not op._schema.is_mutable and signature(op) == signature(func)), None)


def _conform(value: Value, tensor: Tensor) -> Value:
    return value.reshape(*tensor.shape).to(_dtype(tensor))


def _dtype(tensor: Tensor) -> DType:
    if tensor.dtype not in DTYPES or tensor.layout != torch.strided:
        raise Unsupported(f"uses tensors of type {tensor.layout if tensor.dtype in DTYPES else tensor.dtype}")
    return DTYPES[tensor.dtype]


def _as_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, list | tuple) else [result]


def _tensors(nested: Any) -> list[Tensor]:
    if isinstance(nested, list | tuple):
        return [tensor for item in nested for tensor in _tensors(item)]
    return [nested] if isinstance(nested, Tensor) else []
