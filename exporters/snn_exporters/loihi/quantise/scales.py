"""The scales that a population could have: the one that holds every value, and some that clip outliers.

A scale is the number of integer steps in one unit of the model's current.
"""

from dataclasses import dataclass, replace
from math import ceil, floor, inf, log2, sqrt

import numpy as np

from snn_deploy.integers import clip_levels
from snn_exporters.loihi import fixed
from snn_exporters.loihi.circuit import Circuit, Host, Kernel, Population, Projection, Role
from snn_exporters.loihi.quantise.inhibition import current_limit
from snn_exporters.loihi.rows import by_row

HEADROOM = 2  # currents may reach this multiple of those seen in calibration
INPUT_LEVELS = 255
WEIGHT_SPREAD = 6  # the largest of some thousand normal weights is this multiple of their median
STATE_SPREAD = 2  # the same for the rows' peak currents, which vary less
LARGEST_MULTIPLIER = 2**fixed.MAX_WEIGHT_EXPONENT


@dataclass(frozen=True)
class ScaleChoice:
    """For each projection, `units` has the integer that its source sends for 1, and `exponents` its own."""

    scale: float
    units: tuple[float, ...]
    exponents: tuple[int, ...]


class ScaleOptions:
    """Clip level 0 clips nothing, and each later one clips more.

    A LIF process has one threshold, so where they differ each neuron is first multiplied by `factor`, the
    inverse of its own. `parts`, `bias`, `feedback` and `threshold` include that factor. A row's bias and
    current keep to their widths at any scale up to 1 / `demand`.
    """

    def __init__(self, circuit: Circuit, population: Population, peak_currents: np.ndarray) -> None:
        self.population = population
        if population.threshold.size > 1 and population.shares_threshold:
            self.factor, self.threshold = 1 / population.threshold, np.ones(1)
            self.parts = [part.scaled(self.factor) for part in population.projections]
        else:
            self.factor, self.threshold = np.ones(1), population.threshold
            self.parts = list(population.projections)
        self.bias, self.feedback = population.bias * self.factor, population.feedback * self.factor
        self._room = current_limit(circuit, population) / HEADROOM
        currents = (
            peak_currents * self.factor + abs(self.bias) + abs(self.feedback).sum(axis=0)
        ) / self._room
        self.demand = by_row(population, np.maximum(currents, abs(self.bias) / fixed.MAX_BIAS), np.max)
        self._demands = clip_levels(self.demand, STATE_SPREAD)
        if population.role is Role.READOUT:  # its rows cannot be shrunk, so only a bias may be clipped
            self._demands = [max(demand, currents.max()) for demand in self._demands]
        self._weight_ranges = [clip_levels(part.weights, WEIGHT_SPREAD) for part in self.parts]
        # NetX has no exponents, so a population that it could hold gets none below zero.
        self._may_divide = len(self.parts) > 1 or bool(population.inhibited_steps)

    def input_scale(self, level: int, peak: float) -> float:
        """The scale of an analog input, at which 8-bit pixels stay exact if the layer has room for that.

        The room limits the largest input integer times the largest weight integer. Each gets its square
        root, and the input also what the weights cannot use.
        """
        product = min(
            (
                self._largest_scale(level) * ranges[level] * peak / 2.0 ** self._least_exponent(part)
                for part, ranges in zip(self.parts, self._weight_ranges, strict=True)
                if part.source is Host.INPUT and ranges[level]
            ),
            default=inf,
        )
        largest_input = max(sqrt(product), product / fixed.MAX_WEIGHT, 1)
        full_range = 1.0 if 0.5 < peak <= 1 else peak  # such data is probably pixels over 255
        return min(INPUT_LEVELS / full_range, largest_input / peak)

    def choice(self, level: int, input_scale: float) -> ScaleChoice:
        units = tuple(input_scale if part.source is Host.INPUT else 1 for part in self.parts)
        if self.population.role is Role.LOGIC:
            return ScaleChoice(1, units, (0,) * len(units))
        filling = [  # for each projection, the scale at which its weights fill their 8 bits
            fixed.MAX_WEIGHT * unit / ranges[level] if ranges[level] else inf
            for unit, ranges in zip(units, self._weight_ranges, strict=True)
        ]
        # A convolution has no exponent. A matrix may take one, as long as some projection needs none.
        multipliers = [1 if isinstance(part.synapses, Kernel) else LARGEST_MULTIPLIER for part in self.parts]
        finest = max((scale for scale in filling if scale < inf), default=inf)
        scale = min(self._largest_scale(level), finest, *np.multiply(filling, multipliers))
        power = 2.0 ** floor(log2(scale))
        exact = self._needs_no_rounding(power, units)
        scale = power if exact else self._snapped(scale)
        exponents = (
            exponent_for(fixed.MAX_WEIGHT * scale / each, 0 if exact else self._least_exponent(part))
            for part, each in zip(self.parts, filling, strict=True)
        )
        return ScaleChoice(scale, units, tuple(exponents))

    def _least_exponent(self, part: Projection) -> int:
        is_matrix = not isinstance(part.synapses, Kernel) and part.source is not Host.CLOCK
        return -fixed.MAX_WEIGHT_EXPONENT if self._may_divide and is_matrix else 0

    def _largest_scale(self, level: int) -> float:
        """At which the bias, the current, the threshold and the reset's weight all fit."""
        threshold = 0 if self.population.role is Role.READOUT else self.threshold.max()
        reset = abs(self.feedback).max(initial=0) / (fixed.MAX_WEIGHT * LARGEST_MULTIPLIER)
        return 1 / (float(max(self._demands[level], threshold / self._room, reset)) or 1.0)

    def _needs_no_rounding(self, scale: float, units: tuple[float, ...]) -> bool:
        own = (self.bias, self.feedback, np.nan_to_num(self.threshold, posinf=0))
        pairs = [(values, 1.0) for values in own]
        pairs += [(part.weights, unit) for part, unit in zip(self.parts, units, strict=True)]
        return all((np.mod(values * (scale / unit), 1) == 0).all() for values, unit in pairs)

    def _snapped(self, scale: float) -> float:
        """A slightly smaller scale, at which the reset's weight is exact, or else the threshold."""
        reset = float(abs(self.feedback).max(initial=0))
        step, value = 2 ** exponent_for(reset * scale), reset or float(self.threshold.max())
        return floor(value * scale / step) * step / value if 1 <= value * scale < inf else scale


def with_outliers_apart(population: Population) -> Population | None:
    """If a matrix has a few far larger weights, the population with those in a projection of their own."""
    parts = []
    for part in population.projections:
        largest, *_, usual = clip_levels(part.weights, 2 * WEIGHT_SPREAD)
        is_rounded_matrix = not isinstance(part.synapses, Kernel) and population.role is not Role.LOGIC
        if is_rounded_matrix and largest > 4 * usual:
            far = abs(part.weights) > usual
            parts += [part.with_weights(np.where(kept, part.weights, 0)) for kept in (~far, far)]
        else:
            parts.append(part)
    return replace(population, projections=tuple(parts)) if len(parts) > len(population.projections) else None


def exponent_for(largest: float, least: int = 0) -> int:
    """The smallest exponent, from `least` up, at which a weight of `largest` rounds to 8 bits."""
    return ceil(log2(max(largest / (fixed.MAX_WEIGHT + 0.25), 2.0**least)))
