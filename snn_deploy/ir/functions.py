"""The per-element functions that formulas are written in. A target that takes formulas has a rule for each.

All work on float32. A comparison gives 0 or 1, so AND is `mul`, OR is `max` and NOT is 1 - x.
"""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

import numpy as np
import torch
from torch import Tensor

from snn_deploy.ir.bounds import ANY, BINARY, Bounds


@dataclass(frozen=True)
class Function:
    """`text` prints a call. One that `jumps` is piecewise constant, so rounding can change it by a step."""

    operands: int
    text: str
    evaluate: Callable[..., Tensor]
    bounds: Callable[..., Bounds] = lambda *_: ANY
    jumps: bool = False


def _comparison(sign: str, compare: Callable[[Tensor, Tensor], Tensor]) -> Function:
    return Function(2, f"({{}} {sign} {{}})", lambda a, b: compare(a, b).to(a.dtype), lambda *_: BINARY, True)


def _rounding(name: str) -> Function:
    rounded = getattr(np, name)
    return Function(
        1,
        f"{name}({{}})",
        getattr(torch, name),
        lambda x: Bounds(float(rounded(x.low)), float(rounded(x.high)), True),
        jumps=True,
    )


def _smooth(name: str, low: float = -inf, high: float = inf) -> Function:
    return Function(1, f"{name}({{}})", getattr(torch, name), lambda _: Bounds(low, high))


def _extreme(pick: Callable[[float, float], float]) -> Callable[[Bounds, Bounds], Bounds]:
    return lambda a, b: Bounds(pick(a.low, b.low), pick(a.high, b.high), a.whole and b.whole)


COMPARISONS = ("gt", "ge", "eq")

FUNCTIONS: dict[str, Function] = {
    "add": Function(2, "({} + {})", torch.add, Bounds.plus),
    "sub": Function(2, "({} - {})", torch.sub, lambda a, b: a.plus(b.negated())),
    "mul": Function(2, "({} * {})", torch.mul, Bounds.times),
    "div": Function(2, "({} / {})", torch.div),
    "neg": Function(1, "-{}", torch.neg, Bounds.negated),
    "abs": Function(1, "abs({})", torch.abs, lambda x: Bounds(0, max(-x.low, x.high), x.whole)),
    "min": Function(2, "min({}, {})", torch.minimum, _extreme(min)),
    "max": Function(2, "max({}, {})", torch.maximum, _extreme(max)),
    # The first operand is 0 or 1, and picks the second where it is 1.
    "where": Function(
        3, "where({}, {}, {})", lambda c, a, b: a.where(c != 0, b), lambda _, a, b: a.either(b)
    ),
    "gt": _comparison(">", torch.gt),
    "ge": _comparison(">=", torch.ge),
    "eq": _comparison("==", torch.eq),
    "floor": _rounding("floor"),
    "ceil": _rounding("ceil"),
    "trunc": _rounding("trunc"),
    "round": _rounding("round"),  # halves go to the even side
    "sign": _rounding("sign"),
    "pow": Function(2, "pow({}, {})", torch.pow),
    "sqrt": _smooth("sqrt", 0),
    "exp": _smooth("exp", 0),
    "log": _smooth("log"),
    "sigmoid": _smooth("sigmoid", 0, 1),
    "tanh": _smooth("tanh", -1, 1),
    "erf": _smooth("erf", -1, 1),
    "sin": _smooth("sin", -1, 1),
    "cos": _smooth("cos", -1, 1),
    "atan": _smooth("atan"),
}
