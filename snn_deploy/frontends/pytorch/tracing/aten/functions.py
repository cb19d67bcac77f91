"""Element-wise ATen calls that are not linear, in the functions that formulas are written in."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from math import log, pi, sqrt
from typing import Any

import numpy as np

from snn_deploy.frontends.pytorch.tracing.call import AtenCall, Unsupported
from snn_deploy.frontends.pytorch.tracing.labels import constant
from snn_deploy.frontends.pytorch.tracing.program import OpKind, TracedTensor


@dataclass(frozen=True)
class Symbol:
    """A traced tensor with operators, each of which emits an operation. `x("max", 0)` applies a function."""

    call: AtenCall
    operand: TracedTensor

    def __call__(self, function: str, *others: "Symbol | float") -> "Symbol":
        operands = (other.operand if isinstance(other, Symbol) else constant(other) for other in others)
        return Symbol(self.call, self.call.apply(function, self.operand, *operands))

    def __add__(self, other: "Symbol | float") -> "Symbol":
        return self("add", other)

    def __sub__(self, other: "Symbol | float") -> "Symbol":
        return self("sub", other)

    def __mul__(self, other: "Symbol | float") -> "Symbol":
        return self("mul", other)

    def __truediv__(self, other: "Symbol | float") -> "Symbol":
        return self("div", other)

    def __neg__(self) -> "Symbol":
        return self("neg")

    def reciprocal(self) -> "Symbol":
        return Symbol(self.call, constant(1.0)) / self

    def clamped(self, low: "Symbol | float | None", high: "Symbol | float | None") -> "Symbol":
        floored = self if low is None else self("max", low)
        return floored if high is None else floored("min", high)


def _softplus(x: Symbol) -> Symbol:
    return x("max", 0) + ((-x("abs"))("exp") + 1)("log")


def _elu(x: Symbol, alpha: Symbol, scale: Symbol | float, input_scale: Symbol | float) -> Symbol:
    return (x("max", 0) + ((x("min", 0) * input_scale)("exp") - 1) * alpha) * scale


def _gelu(x: Symbol, approximate: str) -> Symbol:
    if approximate == "tanh":
        return x * 0.5 * (((x + x * x * x * 0.044715) * sqrt(2 / pi))("tanh") + 1)
    return x * 0.5 * ((x * sqrt(0.5))("erf") + 1)


def _power(x: Symbol, exponent: Symbol) -> Symbol:
    known = exponent.operand.value
    if known is not None and known.size == 1 and known.item() in (1, 2, 3):
        return reduce(Symbol.__mul__, [x] * int(known.item()))
    return x("pow", exponent)


def _round(x: Symbol, decimals: Symbol | None = None) -> Symbol:
    if decimals is None:
        return x("round")
    places = x.call.arguments["decimals"]
    unit = 10.0 ** abs(places)
    return (x * unit)("round") / unit if places >= 0 else (x / unit)("round") * unit


def _leaky(x: Symbol, slope: Symbol) -> Symbol:
    return x("max", 0) + x("min", 0) * slope


def _asin(x: Symbol) -> Symbol:
    return (x / (-(x * x) + 1)("sqrt"))("atan")


def _atan2(y: Symbol, x: Symbol) -> Symbol:
    half = (y / ((x * x + y * y)("sqrt") + x("abs"))("max", 1e-38))("atan") * 2
    return x("ge", 0)("where", half, y("ge", 0) * (2 * pi) - pi - half)


def _logit(x: Symbol, eps: Symbol | None) -> Symbol:
    x = x if eps is None else x.clamped(eps, -eps + 1)
    return (x / (-x + 1))("log")


def _fake_quantise(x: Symbol, scale: Symbol, zero_point: Symbol, low: Symbol, high: Symbol) -> Symbol:
    return (((x * scale.reciprocal())("round") + zero_point).clamped(low, high) - zero_point) * scale


def _shift_right(x: Symbol, bits: Symbol) -> Symbol:
    """A fixed-point decay is (v * d) >> bits. The product outgrows float32, so v is split in two first."""
    call = x.call
    if bits.operand.value is None:
        raise Unsupported("shifts by a number of bits that depends on the data; multiply instead.")
    unit = Symbol(call, TracedTensor(bits.operand.shape, value=np.asarray(2.0**bits.operand.value)))
    factors = [x.operand]
    for _ in range(2):
        factors = [part for factor in factors for part in _factors(call, factor)]
    varying = [Symbol(call, factor) for factor in factors if factor.holds_data]
    fixed = [Symbol(call, factor) for factor in factors if not factor.holds_data]
    if not varying or not fixed:
        return (x / unit)("floor")
    v, decay = reduce(Symbol.__mul__, varying), reduce(Symbol.__mul__, fixed)
    high = (v / unit)("floor")
    return high * decay + ((v - high * unit) * decay / unit)("floor")


def _shift_left(x: Symbol, bits: Symbol) -> Symbol:
    return x * Symbol(x.call, constant(2.0))("pow", bits)


def _factors(call: AtenCall, x: TracedTensor) -> tuple[TracedTensor, ...]:
    op = call.program.producer(x)
    return op.operands if op and op.holds_data and op.kind is OpKind.PRODUCT and op.shape == x.shape else (x,)


def _primitive(function: str) -> Callable[[Symbol], Symbol]:
    return lambda x: x(function)


_UNARY = "abs floor ceil trunc sign sqrt exp log sigmoid tanh erf sin cos atan"

# Each takes the first arguments of the call, in the order of its schema.
DEFINITIONS: dict[str, Callable[..., Symbol]] = {
    **{name: _primitive(name) for name in _UNARY.split()},
    "sgn": _primitive("sign"),
    "round": _round,
    "frac": lambda x: x - x("trunc"),
    "floor_divide": lambda x, y: (x / y)("floor"),
    "remainder": lambda x, y: x - (x / y)("floor") * y,
    "fmod": lambda x, y: x - (x / y)("trunc") * y,
    "__rshift_": _shift_right,
    "bitwise_right_shift": _shift_right,
    "__lshift_": _shift_left,
    "bitwise_left_shift": _shift_left,
    "fake_quantize_per_tensor_affine_cachemask": _fake_quantise,
    "maximum": lambda x, y: x("max", y),
    "minimum": lambda x, y: x("min", y),
    "fmax": lambda x, y: x("max", y),
    "fmin": lambda x, y: x("min", y),
    "clamp": lambda x, low, high: x.clamped(low, high),
    "hardtanh": lambda x, low, high: x.clamped(low, high),
    "clamp_min": lambda x, low: x("max", low),
    "clamp_max": lambda x, high: x("min", high),
    "relu": lambda x: x("max", 0),
    "leaky_relu": _leaky,
    "_prelu_kernel": _leaky,
    "threshold": lambda x, threshold, value: x("gt", threshold)("where", x, value),
    "hardshrink": lambda x, limit: x("abs")("gt", limit) * x,
    "softshrink": lambda x, limit: x - x.clamped(-limit, limit),
    "hardsigmoid": lambda x: (x + 3).clamped(0, 6) / 6,
    "hardswish": lambda x: x * (x + 3).clamped(0, 6) / 6,
    "elu": _elu,
    "celu": lambda x, alpha: _elu(x, alpha, 1, alpha.reciprocal()),
    "gelu": _gelu,
    "silu": lambda x: x * x("sigmoid"),
    "mish": lambda x: x * _softplus(x)("tanh"),
    "softplus": lambda x, beta, threshold: (
        _softplus(x * beta) / beta
        if np.all(threshold.operand.value >= 16)  # from there on the two branches are one float32
        else (x * beta)("gt", threshold)("where", x, _softplus(x * beta) / beta)
    ),
    "log_sigmoid_forward": lambda x: -_softplus(-x),
    "logit": _logit,
    "pow": _power,
    "reciprocal": Symbol.reciprocal,
    "rsqrt": lambda x: x("sqrt").reciprocal(),
    "addcdiv": lambda x, above, below, value: x + above * value / below,
    "hypot": lambda x, y: (x * x + y * y)("sqrt"),
    "copysign": lambda x, y: y("ge", 0)("where", x("abs"), -x("abs")),
    "exp2": lambda x: (x * log(2))("exp"),
    "expm1": lambda x: x("exp") - 1,
    "log1p": lambda x: (x + 1)("log"),
    "log2": lambda x: x("log") / log(2),
    "log10": lambda x: x("log") / log(10),
    "logaddexp": lambda x, y: y + _softplus(x - y),
    "erfc": lambda x: -x("erf") + 1,
    "tan": lambda x: x("sin") / x("cos"),
    "asin": _asin,
    "acos": lambda x: -_asin(x) + pi / 2,
    "atan2": _atan2,
    "sinh": lambda x: (x("exp") - (-x)("exp")) / 2,
    "cosh": lambda x: (x("exp") + (-x)("exp")) / 2,
    "asinh": lambda x: (x("abs") + (x * x + 1)("sqrt"))("log") * (x * 1e30).clamped(-1, 1),
    "acosh": lambda x: (x + (x * x - 1)("sqrt"))("log"),
    "atanh": lambda x: ((x + 1) / (-x + 1))("log") / 2,
    "isnan": lambda x: -x("eq", x) + 1,
    "nan_to_num": lambda x, nan, high, low: x("eq", x)(
        "where",
        x("eq", np.inf)("where", high or np.inf, x("eq", -np.inf)("where", low or -np.inf, x)),
        nan or 0,
    ),
}


def _translate(definition: Callable[..., Symbol], call: AtenCall) -> TracedTensor:
    def given(name: str) -> Any:
        argument = call.arguments[name]
        return argument if argument is None or isinstance(argument, str) else Symbol(call, call[name])

    count = len(inspect.signature(definition).parameters)
    return definition(*map(given, [name for name in call.arguments if name != "out"][:count])).operand


FUNCTION_CALLS = {name: partial(_translate, definition) for name, definition in DEFINITIONS.items()}
