"""The functions of a formula as compiled code. The arithmetic and the roundings are exact, as in torch."""

from collections.abc import Callable
from math import factorial, log

from snn_deploy.engine.kernels.code import DOUBLE, FLOAT, INDEX, Value

LARGEST_EXPONENT = 200.0  # beyond it float32 has overflowed, and float64 has not
TERMS = 10  # of the series, which is then right to 1e-11
ROUNDING_SHIFT = 1.5 * 2**52  # adding it leaves the nearest whole number in the low bits


def _power_of_e(x: Value) -> tuple[Value, Value]:
    """In float64, 2^n and e^r - 1, where x = n ln 2 + r. The C library would take one lane at a time."""
    x = x.at_least(-LARGEST_EXPONENT).at_most(LARGEST_EXPONENT).to(DOUBLE)
    shifted = x * (1 / log(2)) + ROUNDING_SHIFT
    rest = x - (shifted - ROUNDING_SHIFT) * log(2)
    series = x.like(1 / factorial(TERMS - 1))
    for power in reversed(range(1, TERMS - 1)):
        series = series.times_plus(rest, x.like(1 / factorial(power)))
    return ((shifted.bits_as(INDEX, x.width) + 1023) << 52).bits_as(DOUBLE, x.width), series * rest


def _exp(x: Value) -> Value:
    scale, rest = _power_of_e(x)
    return scale.times_plus(rest, scale).to(FLOAT)


def _tanh(x: Value) -> Value:
    scale, rest = _power_of_e(x * 2.0)
    less_one = scale.times_plus(rest, scale - 1.0)
    return (less_one / (less_one + 2.0)).to(FLOAT)


def _intrinsic(name: str) -> Callable[..., Value]:
    return lambda x, *others: x.intrinsic(name, *others)


COMPILED: dict[str, Callable[..., Value]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "neg": lambda x: x * -1.0,
    "abs": _intrinsic("fabs"),
    "min": lambda a, b: ((a < b) | a.differs(a)).picks(a, b),  # NaN spreads
    "max": lambda a, b: ((a > b) | a.differs(a)).picks(a, b),
    "where": lambda condition, a, b: condition.differs(0.0).picks(a, b),
    "gt": lambda a, b: (a > b).to(FLOAT),
    "ge": lambda a, b: (a >= b).to(FLOAT),
    "eq": lambda a, b: a.equals(b).to(FLOAT),
    "round": _intrinsic("rint"),
    "sign": lambda x: (x > 0.0).to(FLOAT) - (x < 0.0).to(FLOAT),
    "exp": _exp,
    "sigmoid": lambda x: x.like(1.0) / (_exp(x * -1.0) + 1.0),
    "tanh": _tanh,
    "erf": lambda x: x.from_libm("erff"),
    "atan": lambda x: x.from_libm("atanf"),
    **{name: _intrinsic(name) for name in ("floor", "ceil", "trunc", "pow", "sqrt", "log", "sin", "cos")},
}
