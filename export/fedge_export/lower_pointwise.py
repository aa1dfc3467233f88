"""Arithmetic, comparisons and activations."""

import math
from typing import Any

import numpy as np

from fedge_export.builder import DType
from fedge_export.ops import compare, positive, where
from fedge_export.rules import RULES, Result, Rule, lowers
from fedge_export.value import BOOL, FLOAT, INT, Value, as_value, pointwise

Operand = Value | float

UNARY = {
    "abs": "Abs", "neg": "Neg", "sign": "Sign", "sgn": "Sign", "exp": "Exp", "log": "Log", "sqrt": "Sqrt",
    "reciprocal": "Reciprocal", "sin": "Sin", "cos": "Cos", "tan": "Tan", "asin": "Asin", "acos": "Acos",
    "atan": "Atan", "sinh": "Sinh", "cosh": "Cosh", "tanh": "Tanh", "erf": "Erf", "sigmoid": "Sigmoid",
    "asinh": "Asinh", "acosh": "Acosh", "atanh": "Atanh",
    "floor": "Floor", "ceil": "Ceil", "round.default": "Round", "logical_not": "Not",
}  # fmt: skip
COMPARISONS = {"eq": "Equal", "lt": "Less", "le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}
LOGIC = {"and": "And", "or": "Or", "xor": "Xor"}


def _unary(op: str) -> Rule:
    return lambda out, x: x.to(out.dtype).map(op)


def _common_type(x: Value, other: Operand) -> DType:
    """The type in which torch compares: a number, or a tensor with no axes, widens only across kinds."""
    if not isinstance(other, Value):
        return FLOAT if isinstance(other, float) and x.dtype.kind != "f" else INT if x.dtype == BOOL else x.dtype
    floats = [value.dtype for value in (x, other) if value.dtype.kind == "f"]
    if len(floats) == 2 and bool(x.rank) != bool(other.rank):
        return x.dtype if x.rank else other.dtype
    return np.result_type(*floats) if floats else INT


def _comparison(op: str) -> Rule:
    return lambda out, x, other: compare(op, x.to(_common_type(x, other)), other)


def _logic(op: str) -> Rule:
    return lambda out, a, b: pointwise(op, a.to(BOOL), as_value(b, BOOL)) if out.dtype == BOOL else NotImplemented


RULES.update({name: _unary(op) for name, op in UNARY.items()})
RULES.update({name: _comparison(op) for name, op in COMPARISONS.items()})
RULES.update({f"{kind}_{name}": _logic(op) for name, op in LOGIC.items() for kind in ("logical", "bitwise")})


def _numbers(out: Result, *operands: Operand) -> list[Value]:
    """The operands in the result's type. ONNX has no arithmetic on booleans, so those count as integers."""
    return [as_value(operand, INT if out.dtype == BOOL else out.dtype) for operand in operands]


@lowers("ne")
def not_equal(out: Result, x: Value, other: Operand) -> Any:
    return RULES["eq"](out, x, other).map("Not")


@lowers("bitwise_not")
def invert(out: Result, x: Value) -> Value:
    return x.map("Not") if x.dtype == BOOL else -1 - x


@lowers("isnan")
def is_nan(out: Result, x: Value) -> Value:
    return compare("Equal", x, x).map("Not")


@lowers("add")
def add(out: Result, a: Operand, b: Operand, alpha: float = 1) -> Value:
    a, b = _numbers(out, a, b)
    return a + b * alpha


@lowers("sub")
def subtract(out: Result, a: Operand, b: Operand, alpha: float = 1) -> Value:
    a, b = _numbers(out, a, b)
    return a - b * alpha


@lowers("rsub")
def subtract_from(out: Result, a: Operand, b: Operand, alpha: float = 1) -> Value:
    return subtract(out, b, a, alpha)


@lowers("mul")
def multiply(out: Result, a: Operand, b: Operand) -> Value:
    a, b = _numbers(out, a, b)
    return a * b


@lowers("div")
def divide(out: Result, a: Operand, b: Operand, rounding_mode: str | None = None) -> Value:
    a, b = _numbers(out, a, b)
    if rounding_mode is None:
        return a / b
    if out.dtype.kind != "f":
        return (a - remainder(out, a, b)) / b if rounding_mode == "floor" else a / b
    return (a / b).map("Floor") if rounding_mode == "floor" else truncate(out, a / b)


@lowers("floor_divide")
def floor_divide(out: Result, a: Operand, b: Operand) -> Value:
    return divide(out, a, b, "floor")


@lowers("remainder")
def remainder(out: Result, a: Operand, b: Operand) -> Value:
    a, b = _numbers(out, a, b)
    return a - (a / b).map("Floor") * b if out.dtype.kind == "f" else pointwise("Mod", a, b)


@lowers("fmod")
def truncated_remainder(out: Result, a: Operand, b: Operand) -> Value:
    return pointwise("Mod", *_numbers(out, a, b), fmod=1)


@lowers("trunc")
def truncate(out: Result, x: Value) -> Value:
    return x.map("Abs").map("Floor") * x.map("Sign")


@lowers("pow")
def power(out: Result, base: Operand, exponent: Operand) -> Value:
    base, exponent = _numbers(out, base, exponent)
    if not exponent.rank:
        if exponent.uniform == 1:
            return base
        if exponent.uniform == 2:
            return base * base
        if exponent.uniform == 0.5:
            return base.map("Sqrt")
    return pointwise("Pow", base, exponent)


@lowers("rsqrt")
def inverse_root(out: Result, x: Value) -> Value:
    return 1 / x.to(out.dtype).map("Sqrt")


@lowers("log1p")
def log_one_plus(out: Result, x: Value) -> Value:
    # The second term restores what rounding 1 + x lost (Goldberg 1991, theorem 4, to first order).
    x = x.to(out.dtype)
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return rounded.map("Log") + where(compare("Less", x.map("Abs"), 0.5), lost, as_value(0, x.dtype))


@lowers("expm1")
def exp_minus_one(out: Result, x: Value) -> Value:
    x = x.to(out.dtype)
    return where(compare("Less", x.map("Abs"), 0.01), x * (x * (x / 6 + 0.5) + 1), x.map("Exp") - 1)


@lowers("log2")
def binary_log(out: Result, x: Value) -> Value:
    return x.to(out.dtype).map("Log") / math.log(2)


@lowers("log10")
def decimal_log(out: Result, x: Value) -> Value:
    return x.to(out.dtype).map("Log") / math.log(10)


@lowers("hypot")
def hypotenuse(out: Result, a: Value, b: Value) -> Value:
    a, b = _numbers(out, a, b)
    return (a * a + b * b).map("Sqrt")


@lowers("atan2")
def angle(out: Result, y: Value, x: Value) -> Value:
    y, x, zero, half_turn = _numbers(out, y, x, 0, math.pi)
    principal = where(compare("Equal", y, 0), zero, (y / x).map("Atan"))
    below, behind = (compare("Less", 1 / side, 0) for side in (y, x))  # The reciprocal shows the sign of a zero.
    return principal + where(behind, where(below, zero - half_turn, half_turn), zero)


@lowers("maximum", "clamp_min")
def maximum(out: Result, a: Operand, b: Operand) -> Value:
    return pointwise("Max", *_numbers(out, a, b))


@lowers("minimum", "clamp_max")
def minimum(out: Result, a: Operand, b: Operand) -> Value:
    return pointwise("Min", *_numbers(out, a, b))


@lowers("clamp")
def clamp(out: Result, x: Value, low: Operand | None = None, high: Operand | None = None) -> Value:
    x = x if low is None else maximum(out, x, low)
    return x if high is None else minimum(out, x, high)


@lowers("where")
def choose(out: Result, condition: Value, yes: Operand, no: Operand) -> Value:
    return where(condition, *_numbers(out, yes, no))


@lowers("masked_fill")
def masked_fill(out: Result, x: Value, mask: Value, fill: Operand) -> Value:
    return choose(out, mask, fill, x)


@lowers("hardtanh")
def hardtanh(out: Result, x: Value, low: float = -1, high: float = 1) -> Value:
    return pointwise("Clip", *_numbers(out, x, low, high))


@lowers("hardtanh_backward")
def hardtanh_backward(out: Result, grad: Value, x: Value, low: float, high: float) -> Value:
    bounds = np.array([low, high], x.dtype)
    inside = hardtanh(out, x, *np.nextafter(bounds, bounds[::-1]))
    return compare("Equal", x, inside).to(x.dtype) * grad


@lowers("threshold_backward")
def threshold_backward(out: Result, grad: Value, x: Value, threshold: float) -> Value:
    return positive(x - threshold) * grad


@lowers("relu")
def relu(out: Result, x: Value) -> Value:
    return x.map("Relu") if x.dtype.kind == "f" else maximum(out, x, 0)


@lowers("leaky_relu")
def leaky_relu(out: Result, x: Value, slope: float = 0.01) -> Value:
    return x.map("LeakyRelu", alpha=float(slope))


@lowers("leaky_relu_backward")
def leaky_relu_backward(out: Result, grad: Value, x: Value, slope: float, is_result: bool) -> Value:
    return (positive(x) * (1 - slope) + slope) * grad


@lowers("softshrink_backward", "hardshrink_backward")
def shrink_backward(out: Result, grad: Value, x: Value, threshold: float) -> Value:
    return positive(x.map("Abs") - threshold) * grad


@lowers("sigmoid_backward")
def sigmoid_backward(out: Result, grad: Value, y: Value) -> Value:
    return y * (1 - y) * grad


@lowers("tanh_backward")
def tanh_backward(out: Result, grad: Value, y: Value) -> Value:
    return (1 - y * y) * grad
