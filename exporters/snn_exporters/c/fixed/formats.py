"""How integers stand for the model's values, and the record of what quantising did to each value."""

from dataclasses import dataclass, field, replace
from math import floor, inf, log2

import numpy as np

from snn_deploy.ir.bounds import Bounds
from snn_exporters.c.fixed.weights import Int8Weights

INT32_MAX = 2**31 - 1
INT16_MIN, INT16_MAX = -(2**15), 2**15 - 1
STATE_MIN, STATE_MAX = -(2**29), 2**29 - 1  # states saturate at 30 bits, so that a few of them can be added
HEADROOM = 64  # 32-bit values may reach this multiple of their peak in calibration
NARROW_HEADROOM = 8  # and 16-bit values this


@dataclass(frozen=True)
class FixedPoint:
    """The integers `name` are the model's values times `scale`, and lie in [low, high] for every input.

    `whole` values are counts, which have scale 1 and are exact. Only weighted sums have a scale for each
    channel; any other scale is a single number.
    """

    name: str
    scale: float | np.ndarray
    low: int
    high: int
    whole: bool = False

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    @property
    def bounds(self) -> Bounds:
        return Bounds(self.low, self.high, True)

    @property
    def per_channel(self) -> bool:
        return isinstance(self.scale, np.ndarray)

    @property
    def single_scale(self) -> float:
        assert not isinstance(self.scale, np.ndarray)
        return self.scale

    def with_zero(self, name: str) -> "FixedPoint":
        """The format of a node or an argument `name`, which is zero outside its own steps."""
        return replace(self, name=name, low=min(self.low, 0), high=max(self.high, 0))

    def sum_of(self, terms: int) -> "FixedPoint":
        return replace(self, low=terms * self.low, high=terms * self.high)


@dataclass(frozen=True)
class RoundingBound:
    """In the model's units: a value is rounded by at most `error`, and saturates at a size of `limit`."""

    error: float = 0.0
    limit: float = inf


@dataclass(frozen=True)
class RoundedConstant:
    """The integer constant `name` of `node`, divided by `scale`, must be within `error` of `exact`."""

    node: str
    quantity: str
    name: str
    scale: float
    exact: np.ndarray
    error: np.ndarray | float


@dataclass
class QuantisationRecord:
    """What links an integer program to the float one. The keys are the float program's names."""

    formats: dict[str, FixedPoint] = field(default_factory=dict)  # of nodes, and of the values in formulas
    reads: dict[tuple[str, int], RoundingBound] = field(default_factory=dict)  # by node and input number
    results: dict[str, RoundingBound] = field(default_factory=dict)  # of instructions, and of the output
    weights: dict[str, Int8Weights] = field(default_factory=dict)
    constants: list[RoundedConstant] = field(default_factory=list)
    head: "QuantisationRecord | None" = None


@dataclass(frozen=True)
class InterfaceScales:
    """What the model's values are multiplied by in the arguments of the C functions."""

    input: float
    step_output: float
    output: float


def power_scale(peak: float, largest: float) -> float:
    """The greatest power of two that keeps `peak` within `largest`."""
    return 2.0 ** floor(log2(largest / (peak or 1.0)))


def state_scale(peak: float) -> float:
    return power_scale(peak, -STATE_MIN / HEADROOM)


def state_format(name: str, scale: float) -> FixedPoint:
    return FixedPoint(name, scale, STATE_MIN, STATE_MAX)
