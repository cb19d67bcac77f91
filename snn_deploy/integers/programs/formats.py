"""How integers stand for the model's values, and the record of what quantising did to each value."""

from dataclasses import dataclass, field, replace
from math import floor, inf, log2

import numpy as np

from snn_deploy.integers.programs.weights import RoundedWeights
from snn_deploy.ir.bounds import Bounds
from snn_deploy.program.widths import WORD, Widths, largest_in

WORD_MAX = largest_in(WORD)


@dataclass(frozen=True)
class FixedPoint:
    """The integers `name` are the model's values times `scale`, and lie in [low, high] for every input.

    `whole` values are counts, which have scale 1 and are exact. Only weighted sums, what goes into
    weights and inputs in mixed units can have a scale for each channel; any other scale is a single number.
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

    @property
    def rounding(self) -> "RoundingBound":
        """For an exact value that is put into this format."""
        error = 0.0 if self.whole else 0.5 / self.scale
        return RoundingBound(error, self.magnitude / self.scale - 2 * error)

    def encode(self, values: np.ndarray) -> np.ndarray:
        """From the model's units. What is out of range saturates."""
        return np.rint(values * np.asarray(self.scale, float)).clip(self.low, self.high).astype(np.int64)

    def with_zero(self, name: str) -> "FixedPoint":
        """The format of a node or an argument `name`, which is zero outside its own steps."""
        return replace(self, name=name, low=min(self.low, 0), high=max(self.high, 0))

    def sum_of(self, terms: int) -> "FixedPoint":
        return replace(self, low=terms * self.low, high=terms * self.high)


@dataclass(frozen=True)
class RoundingBound:
    """In the model's units: a value saturates at a size of `limit`, and is off by at most `error` and a
    `relative` share of itself.
    """

    error: float | np.ndarray = 0.0
    limit: float | np.ndarray = inf
    relative: float = 0.0

    def then(self, other: "RoundingBound") -> "RoundingBound":
        """Of two changes of format in turn."""
        return RoundingBound(self.error + other.error, np.minimum(self.limit, other.limit))


@dataclass(frozen=True)
class Approximated:
    """In `node`, the integers `result` must be within `bound` of the exact `function` of their `operands`."""

    node: str
    function: str
    operands: tuple[FixedPoint, ...]
    result: FixedPoint
    bound: RoundingBound


@dataclass(frozen=True)
class RoundedConstant:
    """The integer constant `name` of `node`, divided by `scale`, must be within `error` of `exact`."""

    node: str
    quantity: str
    name: str
    scale: float | np.ndarray
    exact: np.ndarray
    error: np.ndarray | float


@dataclass
class QuantisationRecord:
    """What links an integer program to the float one. The keys are the float program's names."""

    formats: dict[str, FixedPoint] = field(default_factory=dict)  # of nodes, and of the values in formulas
    reads: dict[tuple[str, int], RoundingBound] = field(default_factory=dict)  # by node and input number
    results: dict[str, RoundingBound] = field(default_factory=dict)  # of instructions
    weights: dict[str, RoundedWeights] = field(default_factory=dict)
    constants: list[RoundedConstant] = field(default_factory=list)
    approximated: list[Approximated] = field(default_factory=list)
    bounds: dict[str, Bounds] = field(default_factory=dict)  # by the names in the integer formulas


def headroom(bits: int) -> int:
    """Values of this width may reach this multiple of their peak in calibration: 8 for 16 bits, 64 for 30."""
    return 2 ** (bits // 5)


def power_scale(peak: float, largest: float) -> float:
    """The greatest power of two that keeps `peak` within `largest`."""
    return 2.0 ** floor(log2(largest / (peak or 1.0)))


def scale_for(peak: float, bits: int) -> float:
    return power_scale(peak, 2 ** (bits - 1) / headroom(bits))


def state_format(name: str, scale: float, widths: Widths) -> FixedPoint:
    return FixedPoint(name, scale, *widths.state_range)
