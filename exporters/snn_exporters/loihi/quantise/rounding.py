"""Choose a population's scale, and round it into Loihi's widths."""

from dataclasses import dataclass, replace
from math import ceil, floor, inf, log2

import numpy as np
from scipy.sparse import csr_array

from snn_exporters.loihi import fixed
from snn_exporters.loihi.bounds import Scaling
from snn_exporters.loihi.form import Host, Kernel, Population, Projection, Role

HEADROOM = 2  # currents may reach this multiple of those seen in calibration
BIAS_EXPONENT = 6  # the only one that a NetX file can hold


@dataclass(frozen=True)
class Rounded:
    population: Population
    lif: fixed.Lif
    scale: float
    weight_error: float
    scaling: Scaling


class Rounder:
    """Scales are integers for each unit of the model. `input_reach` bounds the input, in its own units."""

    def __init__(self, population: Population, peaks: np.ndarray, steps: int, input_reach: float) -> None:
        self._steps, self._input_reach = steps, input_reach
        self._factor = factor = _threshold_factor(population)
        self._peak = float(((peaks + abs(population.bias)) * factor).max())
        self._population = population if factor.size == 1 else _rescaled(population, factor)

    def input_levels(self, input_peak: float) -> float:
        """The product of the numbers of levels that the input and its weights can have."""
        parts = [part for part in self._population.projections if part.source is Host.INPUT]
        largest = max(map(_largest, parts), default=0)
        return self._state_limit() * largest * input_peak if largest else inf

    def rounded(self, input_scale: float) -> Rounded:
        population = self._population
        units = [input_scale if part.source is Host.INPUT else 1 for part in population.projections]
        scale = 1.0 if population.role is Role.LOGIC else self._scale(units)
        parts, error, total = [], 0.0, 0.0
        for part, unit in zip(population.projections, units, strict=True):
            exact = part.weights * (scale / unit)
            exponent = ceil(log2(max(_largest(part) * scale / unit / (fixed.MAX_WEIGHT + 0.25), 1)))
            mantissas = np.rint(exact / 2**exponent)
            error += float(np.square(mantissas * 2**exponent - exact).sum()) * unit**2
            total += float(np.square(exact).sum()) * unit**2
            parts.append(replace(_with_weights(part, mantissas.astype(np.int8)), exponent=exponent))
        population = replace(population, projections=tuple(parts))
        lif = self._lif(population, scale, input_scale)
        scaling = Scaling(scale * self._factor, tuple(p.exponent for p in parts), np.ones(1), np.zeros(1))
        return Rounded(population, lif, scale, (error / total) ** 0.5 if total else 0.0, scaling)

    def _scale(self, units: list[float]) -> float:
        population = self._population
        parts = [(part, unit) for part, unit in zip(population.projections, units, strict=True)]
        full = {part: fixed.MAX_WEIGHT * unit / _largest(part) for part, unit in parts if _largest(part)}
        # A convolution has no exponent. A matrix may take one, as long as some projection needs none.
        spare = 2**fixed.MAX_WEIGHT_EXPONENT
        limits = [scale if isinstance(p.synapses, Kernel) else scale * spare for p, scale in full.items()]
        scale = min(self._state_limit(), max(full.values(), default=inf), *limits)
        power = 2.0 ** floor(log2(scale))
        values = [population.bias, np.nan_to_num(population.threshold, posinf=0)]
        if all(_whole(v * power) for v in values) and all(_whole(p.weights * (power / u)) for p, u in parts):
            return power
        threshold = float(population.threshold.max())
        return floor(threshold * scale) / threshold if 1 <= threshold * scale < inf else scale

    def _state_limit(self) -> float:
        population = self._population
        threshold = 0 if population.role is Role.READOUT else population.threshold.max()
        shares = [
            max(self._peak, threshold) * HEADROOM / fixed.MAX_CURRENT,
            abs(population.bias).max() / (fixed.MAX_BIAS * 2 ** (BIAS_EXPONENT - fixed.STATE_SHIFT)),
        ]
        if population.hush:
            # Whatever the data, the inhibition must outweigh the input without making the current wrap.
            excitation, inhibition = self._extremes(population, self._input_reach)
            pulses = _geometric(population, population.hush)
            shares.append(
                HEADROOM
                * ((excitation + abs(population.bias).max()) * pulses + inhibition)
                / fixed.MAX_CURRENT
            )
        return 1 / float(max(shares)) if max(shares) else 1.0

    def _extremes(self, population: Population, input_reach: float) -> tuple[float, float]:
        """The largest positive and negative currents that any input can cause."""
        sums = np.zeros(2)
        for part in population.projections:
            if part.source is not Host.INPUT:
                sums += part.largest_sums()
            elif population.synapse_decay.any():  # else it is over when the sample is
                sums += sum(part.largest_sums()) * input_reach
        excitation, inhibition = sums * _geometric(population, 4 * self._steps)
        return excitation, inhibition

    def _lif(self, population: Population, scale: float, input_scale: float) -> fixed.Lif:
        unit = fixed.DECAY_UNIT
        # Loihi fires on >, so for >= the threshold goes one lower.
        vth = np.rint(population.threshold * scale) - population.inclusive
        bias = np.rint(population.bias * scale * 2 ** (fixed.STATE_SHIFT - BIAS_EXPONENT))
        excitation = self._extremes(population, self._input_reach * input_scale)[0] if population.hush else 0
        return fixed.Lif(
            vth=_integers(vth, fixed.MAX_THRESHOLD),
            du=_integers(unit - 1 - population.synapse_decay * unit, unit - 1),
            dv=_integers(unit - population.decay * unit, unit - 1),
            bias_mant=bias.astype(np.int32),
            bias_exp=BIAS_EXPONENT,
            inhibition=ceil(excitation + abs(population.bias).max() * scale + 1) if population.hush else 0,
        )


def _integers(values: np.ndarray, largest: int) -> np.ndarray:
    rounded = np.clip(np.rint(values), 0, largest).astype(np.int32)
    return rounded[:1] if (rounded == rounded[0]).all() else rounded


def _whole(values: np.ndarray) -> bool:
    return bool((values == np.rint(values)).all())


def _geometric(population: Population, steps: int) -> float:
    """What a constant input of 1 builds up in the current."""
    kept = np.rint(population.synapse_decay.max() * fixed.DECAY_UNIT) / fixed.DECAY_UNIT
    return float((kept ** np.arange(steps)).sum())


def _largest(projection: Projection) -> float:
    return float(abs(projection.weights).max(initial=0))


def _with_weights(projection: Projection, weights: np.ndarray) -> Projection:
    synapses = projection.synapses
    if isinstance(synapses, Kernel):
        return replace(projection, synapses=replace(synapses, weight=weights))
    matrix = csr_array((weights, synapses.indices, synapses.indptr), shape=synapses.shape, copy=True)
    matrix.eliminate_zeros()
    return replace(projection, synapses=matrix)


def _threshold_factor(population: Population) -> np.ndarray:
    if population.threshold.size == 1 or not population.shares_threshold:
        return np.ones(1)
    return 1 / population.threshold


def _rescaled(population: Population, factor: np.ndarray) -> Population:
    parts = []
    for part in population.projections:
        if isinstance(part.synapses, Kernel):
            factors = factor.reshape(population.shape)[:, None, :1, :1]
        else:
            factors = factor.repeat(np.diff(part.synapses.indptr))
        parts.append(_with_weights(part, (part.weights * factors).astype(np.float32)))
    return replace(population, projections=tuple(parts), bias=population.bias * factor, threshold=np.ones(1))
