"""How integers stand for the model's values."""

from dataclasses import dataclass, field, replace
from math import floor, inf, log2

import numpy as np

from snn_deploy.ir.bounds import Bounds
from snn_exporters.c.fixed.weights import Weights

INT32_MAX = 2**31 - 1
INT16_MAX = 2**15 - 1
LIMIT = 2**29  # states saturate at 30 bits, so that a few of them can be added
HEADROOM = 64  # 32-bit values may reach this multiple of their peak in calibration
NARROW_HEADROOM = 8  # and 16-bit values this


@dataclass(frozen=True)
class Held:
    """The integers `name` are the model's values times `scale`, and lie in [low, high] for every input.

    `whole` values are counts, which have scale 1 and are exact. Only sums of weights have a scale for each
    channel; any other is a single number.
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
    def single_scale(self) -> float:
        assert not isinstance(self.scale, np.ndarray)
        return self.scale

    def with_zero(self, name: str) -> "Held":
        return replace(self, name=name, low=min(self.low, 0), high=max(self.high, 0))


@dataclass(frozen=True)
class Grain:
    """What holding a value costs, in the model's units: rounding by `slack`, and saturation at `reach`."""

    slack: float = 0.0
    reach: float = inf


@dataclass(frozen=True)
class Parameter:
    """The integer constant `name` of `node` should be `exact` times `scale`, to within `error` of exact."""

    node: str
    quantity: str
    name: str
    scale: float
    exact: np.ndarray
    error: np.ndarray | float


@dataclass
class Ledger:
    """All that links an integer program to the float one. The keys are the float program's names."""

    held: dict[str, Held] = field(default_factory=dict)  # nodes, and the values of formulas
    reads: dict[tuple[str, int], Grain] = field(default_factory=dict)  # a node's inputs
    results: dict[str, Grain] = field(default_factory=dict)  # instructions, the input and the output
    weights: dict[str, Weights] = field(default_factory=dict)
    parameters: list[Parameter] = field(default_factory=list)
    head: "Ledger | None" = None


@dataclass(frozen=True)
class Scales:
    """Integers for each unit of the model, at the interface."""

    input: float
    step_output: float
    output: float


def power_scale(peak: float, largest: float) -> float:
    """The greatest power of two that keeps `peak` within `largest`."""
    return 2.0 ** floor(log2(largest / (peak or 1.0)))
