"""The scales that a population could have: the one that holds every value, and some that clip outliers."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import ceil, floor, inf, log2, sqrt

import numpy as np

from snn_deploy.integers.search import clip_levels
from snn_exporters.loihi import fixed
from snn_exporters.loihi.form import Circuit, Host, Kernel, Population, Projection, Role
from snn_exporters.loihi.quantise.silence import current_limit

HEADROOM = 2  # currents may reach this multiple of those seen in calibration
INPUT_LEVELS = 255
WEIGHT_SPREAD = 6  # the largest of some thousand normal weights is this multiple of their median
STATE_SPREAD = 2


@dataclass(frozen=True)
class Grid:
    """`scale` is the integers for each unit of the model. Each projection has a unit and an exponent."""

    scale: float
    units: tuple[float, ...]
    exponents: tuple[int, ...]


class Scales:
    """Rung 0 clips nothing, and each later one clips more.

    Thresholds that differ are first scaled into the weights, by `factor`. A neuron's bias and current
    keep to their widths at any scale up to 1 / `demand`.
    """

    def __init__(self, circuit: Circuit, population: Population, peaks: np.ndarray) -> None:
        differ = population.threshold.size > 1 and population.shares_threshold
        self.factor = 1 / population.threshold if differ else np.ones(1)
        self.parts = [part.scaled(self.factor) if differ else part for part in population.projections]
        self.population = population
        self.bias, self.feedback = population.bias * self.factor, population.feedback * self.factor
        self.threshold = np.ones(1) if differ else population.threshold
        self._room = current_limit(circuit, population) / HEADROOM
        currents = (peaks * self.factor + abs(self.bias) + abs(self.feedback).sum(axis=0)) / self._room
        self.demand = by_row(population, np.maximum(currents, abs(self.bias) / fixed.MAX_BIAS), np.max)
        self._demands = clip_levels(self.demand, STATE_SPREAD)
        if population.role is Role.READOUT:  # its scale is the output's, so only a bias can give way
            self._demands = [max(demand, currents.max()) for demand in self._demands]
        self._ranges = [clip_levels(part.weights, WEIGHT_SPREAD) for part in self.parts]
        # NetX has no exponents, and takes only what has one projection and no loop.
        self._divides = len(self.parts) > 1 or bool(population.inhibited_steps)

    def input_scale(self, rung: int, peak: float) -> float:
        """8-bit pixels stay exact if the layer has room; else they share its levels with the weights."""
        levels = min(
            (
                self._state_limit(rung) * ranges[rung] * peak / 2.0 ** self._least_exponent(part)
                for part, ranges in zip(self.parts, self._ranges, strict=True)
                if part.source is Host.INPUT and ranges[rung]
            ),
            default=inf,
        )
        share = max(sqrt(levels), levels / fixed.MAX_WEIGHT, 1)
        return min(INPUT_LEVELS / (1.0 if 0.5 < peak <= 1 else peak), share / peak)

    def grid(self, rung: int, input_scale: float) -> Grid:
        units = tuple(input_scale if part.source is Host.INPUT else 1 for part in self.parts)
        if self.population.role is Role.LOGIC:
            return Grid(1, units, (0,) * len(units))
        full = [
            fixed.MAX_WEIGHT * unit / ranges[rung] if ranges[rung] else inf
            for unit, ranges in zip(units, self._ranges, strict=True)
        ]
        # A convolution has no exponent. A matrix may take one, as long as some projection needs none.
        spare = [1 if isinstance(p.synapses, Kernel) else 2**fixed.MAX_WEIGHT_EXPONENT for p in self.parts]
        finest = max((scale for scale in full if scale < inf), default=inf)
        scale = min(self._state_limit(rung), finest, *np.multiply(full, spare))
        power = 2.0 ** floor(log2(scale))
        exact = self._is_whole(power, units)
        scale = power if exact else self._snapped(scale)
        exponents = (
            exponent_for(fixed.MAX_WEIGHT * scale / each, 0 if exact else self._least_exponent(part))
            for part, each in zip(self.parts, full, strict=True)
        )
        return Grid(scale, units, tuple(exponents))

    def _least_exponent(self, part: Projection) -> int:
        sums = not isinstance(part.synapses, Kernel) and part.source is not Host.CLOCK
        return -fixed.MAX_WEIGHT_EXPONENT if self._divides and sums else 0

    def _state_limit(self, rung: int) -> float:
        threshold = 0 if self.population.role is Role.READOUT else self.threshold.max()
        reset = abs(self.feedback).max(initial=0) / (fixed.MAX_WEIGHT * 2**fixed.MAX_WEIGHT_EXPONENT)
        return 1 / (float(max(self._demands[rung], threshold / self._room, reset)) or 1.0)

    def _is_whole(self, scale: float, units: tuple[float, ...]) -> bool:
        own = (self.bias, self.feedback, np.nan_to_num(self.threshold, posinf=0))
        pairs = [(values, 1.0) for values in own] + [
            (p.weights, u) for p, u in zip(self.parts, units, strict=True)
        ]
        return all((np.mod(values * (scale / unit), 1) == 0).all() for values, unit in pairs)

    def _snapped(self, scale: float) -> float:
        """A little less, at which the reset's weight is exact, or else the threshold."""
        value = float(abs(self.feedback).max(initial=0))
        step = 2 ** exponent_for(value * scale)
        value = value or float(self.threshold.max())
        return floor(value * scale / step) * step / value if 1 <= value * scale < inf else scale


def with_outliers_apart(population: Population) -> Population | None:
    """If a matrix has a few far larger weights, the population with those in a projection of their own."""
    parts = []
    for part in population.projections:
        largest, *_, usual = clip_levels(part.weights, 2 * WEIGHT_SPREAD)
        if isinstance(part.synapses, Kernel) or population.role is Role.LOGIC or largest <= 4 * usual:
            parts.append(part)
        else:
            far = abs(part.weights) > usual
            parts += [part.with_weights(part.weights * kept) for kept in (~far, far)]
    return replace(population, projections=tuple(parts)) if len(parts) > len(population.projections) else None


def exponent_for(largest: float, least: int = 0) -> int:
    return ceil(log2(max(largest / (fixed.MAX_WEIGHT + 0.25), 2.0**least)))


def row_count(population: Population) -> int:
    """A row is the neurons that share their weights: a channel under a convolution, else each by itself."""
    convolves = any(isinstance(part.synapses, Kernel) for part in population.projections)
    return population.shape[0] if convolves else population.size


def by_row(population: Population, values: np.ndarray, reduce: Callable[..., np.ndarray]) -> np.ndarray:
    return reduce(np.broadcast_to(values, population.size).reshape(row_count(population), -1), axis=1)


def by_element(population: Population, rows: np.ndarray) -> np.ndarray:
    return rows[:1] if (rows == rows[0]).all() else rows.repeat(population.size // len(rows))
