"""Round one population onto a grid, and measure the error with the float network's spikes as its input."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import coo_array, csr_array

from snn_deploy import ir
from snn_deploy.integers import QuantisedLayer
from snn_exporters.loihi import fixed
from snn_exporters.loihi.bounds import Scaling
from snn_exporters.loihi.circuit.projections import used_channels
from snn_exporters.loihi.engine import Activity, Signals, total
from snn_exporters.loihi.floating import FloatWires
from snn_exporters.loihi.form import Host, Kernel, Population, Projection, Role
from snn_exporters.loihi.kernels.layout import channels_first, channels_last
from snn_exporters.loihi.kernels.neurons import IntegerNeurons
from snn_exporters.loihi.kernels.projections import IntegerProjection
from snn_exporters.loihi.quantise.scales import Grid, Scales, by_element, by_row, exponent_for, row_count

BIAS_EXPONENT = 6  # the only one that a NetX file can hold


@dataclass(frozen=True, eq=False)
class Rounded:
    """`exact` is what was rounded. `errors` has one value for each row, in a unit of the population's own."""

    exact: Population
    population: Population
    lif: fixed.Lif
    scaling: Scaling
    errors: np.ndarray
    weight_error: float
    overflows: int

    def summary(self) -> QuantisedLayer:
        threshold = int(self.lif.vth.max()) if self.population.role is Role.NEURON else None
        return QuantisedLayer(self.population.path, threshold, self.weight_error, self.overflows, None, None)


@dataclass(frozen=True, eq=False)
class Bench:
    """What a population gets and should give on the probe, channels last.

    `means` holds the mean input of each projection, in the model's units.
    """

    shapes: dict[str | Host, ir.Shape]
    signals: Signals
    means: list[np.ndarray]
    wanted: np.ndarray


def best_rounding(scales: Scales, grid: Grid, bench: Bench) -> Rounded:
    """A row that passes the range has its weights clipped, or is shrunk as a whole: whichever errs less.

    Shrinking acts as a higher threshold, which a dead neuron never feels and a saturated one seldom does.
    """
    if scales.population.role is not Role.NEURON:
        return _rounded(scales, grid, np.ones(1), bench)
    least = np.maximum(scales.demand * grid.scale * (1 - 1e-9), 1)
    clipped, whole = _rounded(scales, grid, least, bench), least
    for part, unit, exponent in zip(scales.parts, grid.units, grid.exponents, strict=True):
        largest = _largest_by_row(scales.population, part) * grid.scale / unit / 2.0**exponent
        whole = np.maximum(whole, np.where(largest > fixed.MAX_WEIGHT + 0.5, largest / fixed.MAX_WEIGHT, 1))
    # Rows that pass by little are not worth a second run.
    whole = np.where((whole > 2 * least) & (clipped.errors > 0), whole, least)
    if (whole == least).all():
        return clipped
    shrunk = _rounded(scales, grid, whole, bench)
    chosen = np.where(shrunk.errors < clipped.errors, whole, least)
    for known, shrink in ((clipped, least), (shrunk, whole)):
        if (chosen == shrink).all():
            return known
    return _rounded(scales, grid, chosen, bench)


def _rounded(scales: Scales, grid: Grid, shrink: np.ndarray, bench: Bench) -> Rounded:
    population, steps = scales.population, range(len(bench.wanted))
    shrink = by_element(population, shrink)
    scale = grid.scale / shrink
    parts, currents = list(scales.parts), []
    correction, squares = np.zeros(1), np.zeros(2)
    # The clock comes last, since it may carry the correction.
    for index in sorted(range(len(parts)), key=lambda index: parts[index].source is Host.CLOCK):
        part, unit, exponent = parts[index], grid.units[index], grid.exponents[index]
        exact = part.scaled(scale / unit / 2.0**exponent)
        weights = exact.weights.clip(-fixed.MAX_WEIGHT, fixed.MAX_WEIGHT)
        if part.source is Host.CLOCK and [tap.steps for tap in part.taps] == [steps]:
            carried = np.where(population.synapse_decay == 0, 0, correction * np.ones(population.size))
            weights += carried[coo_array(part.synapses).row] / 2.0**exponent
            weights = weights.clip(-fixed.MAX_WEIGHT, fixed.MAX_WEIGHT)
        mantissas = np.rint(weights)
        squares += [
            _square(values) * (unit * 2.0**exponent) ** 2
            for values in (mantissas - exact.weights, exact.weights)
        ]
        parts[index] = _pruned(replace(part.with_weights(mantissas.astype(np.int8)), exponent=exponent))
        wires = IntegerProjection(parts[index], bench.shapes[part.source], population.shape)
        currents.append(wires(bench.signals[part.source], steps))
        if part.source is not Host.CLOCK and population.role is not Role.LOGIC:
            unrounded = FloatWires(replace(part.with_weights(weights), exponent=exponent))
            lost = unrounded.weighted(bench.means[index] * np.float32(unit))[0] - _mean(
                population, currents[-1]
            )
            correction = correction + by_element(population, by_row(population, lost, np.mean))
    lif = _lif(scales, grid.scale, scale, np.where(population.synapse_decay == 0, correction, 0))
    samples = bench.wanted.shape[1]
    neurons, activity = (
        IntegerNeurons(lif, population.shape, len(steps)),
        Activity.blank(population, len(steps), samples),
    )
    activity.advance(neurons, total(currents, samples, population.size), neurons.at_rest(samples), steps)
    return Rounded(
        exact=population,
        population=replace(population, projections=tuple(parts)),
        lif=lif,
        scaling=Scaling(scale * scales.factor, grid.exponents, lif.feedback_exp, shrink, correction),
        errors=_errors(population, activity, bench.wanted, grid.scale),
        weight_error=float(squares[0] / squares[1]) ** 0.5 if squares[1] else 0.0,
        overflows=activity.wraps + activity.saturations,
    )


def _lif(scales: Scales, shared: float, scale: np.ndarray, correction: np.ndarray) -> fixed.Lif:
    population, unit = scales.population, fixed.DECAY_UNIT
    bias = (scales.bias * scale + correction) * 2 ** (fixed.STATE_SHIFT - BIAS_EXPONENT)
    feedback = scales.feedback * scale
    exponent = exponent_for(abs(feedback).max(initial=0))
    return fixed.Lif(
        # Loihi fires on >, so for >= the threshold goes one lower.
        vth=_integers(np.rint(scales.threshold * shared) - population.inclusive, 0, fixed.MAX_THRESHOLD),
        du=_integers(unit - 1 - population.synapse_decay * unit, 0, unit - 1),
        dv=_integers(unit - population.decay * unit, 0, unit - 1),
        bias_mant=_integers(bias, -fixed.MAX_BIAS, fixed.MAX_BIAS),
        bias_exp=BIAS_EXPONENT,
        feedback=np.rint(feedback / 2**exponent).astype(np.int32),
        feedback_exp=exponent,
    )


def _errors(population: Population, activity: Activity, wanted: np.ndarray, scale: float) -> np.ndarray:
    if population.role is Role.READOUT:
        # No one output may outweigh all the others, however far out it lies.
        missed = np.square(activity.voltages_last / (scale * 2**fixed.STATE_SHIFT) - wanted).mean(axis=(0, 1))
        spread = np.median(wanted.var(axis=(0, 1))) or np.square(wanted).mean() or 1
        return by_row(population, np.sqrt(np.minimum(channels_first(missed) / spread, 1)), np.mean)
    # Flips that all go one way harm later layers more than those that cancel.
    frames = activity.spikes_last.reshape(-1, population.size), wanted.reshape(-1, population.size)
    extra, missing = (
        by_row(
            population, channels_first(flips.sum(axis=0, dtype=np.int32).reshape(wanted.shape[2:])), np.sum
        )
        for flips in (np.greater(*frames), np.less(*frames))
    )
    return extra + missing + abs(extra - missing)


def _mean(population: Population, currents: np.ndarray) -> np.ndarray:
    last = channels_last(np.empty(population.size, bool), population.shape).shape
    return channels_first(currents.mean(axis=(0, 1)).reshape(last))


def _square(values: np.ndarray) -> float:
    return float(np.vdot(values, values))


def _integers(values: np.ndarray, least: int, largest: int) -> np.ndarray:
    rounded = np.clip(np.rint(values), least, largest).astype(np.int32)
    return rounded[:1] if (rounded == rounded[0]).all() else rounded


def _largest_by_row(population: Population, part: Projection) -> np.ndarray:
    if isinstance(part.synapses, Kernel):
        return abs(part.weights).reshape(row_count(population), -1).max(axis=1)
    return by_row(population, abs(part.synapses).max(axis=1).toarray().ravel(), np.max)


def _pruned(part: Projection) -> Projection:
    """Without the weights that rounded to zero, and without the taps that have no others."""
    synapses = part.synapses
    if not isinstance(synapses, Kernel):
        synapses = synapses.copy()
        synapses.eliminate_zeros()
    if len(part.taps) == 1:
        return replace(part, synapses=synapses)
    tap_of = np.repeat(np.arange(len(part.taps)), [np.asarray(tap.channels).size for tap in part.taps])
    used = np.unique(tap_of[np.append(used_channels(synapses), 0)])
    kept = np.flatnonzero(np.isin(tap_of, used))
    if isinstance(synapses, Kernel):
        shape = (len(kept), *synapses.input_shape[1:])
        synapses = replace(synapses, weight=synapses.weight[:, kept], input_shape=shape)
    else:
        synapses = csr_array(synapses[:, kept])
    return replace(part, synapses=synapses, taps=tuple(part.taps[index] for index in used))
