"""Round one population at a given scale, and measure its error with the float network's spikes as input."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.sparse import coo_array, csr_array

from snn_deploy import ir
from snn_deploy.integers import QuantisedLayer
from snn_exporters.loihi import fixed
from snn_exporters.loihi.circuit import Host, Kernel, Population, Projection, Role, Signals
from snn_exporters.loihi.engine import Activity, summed
from snn_exporters.loihi.float_engine import FloatProjection
from snn_exporters.loihi.kernels.layout import channels_first, positions_and_channels
from snn_exporters.loihi.kernels.neurons import IntegerNeurons
from snn_exporters.loihi.kernels.projections import IntegerProjection
from snn_exporters.loihi.lowering.projections import used_channels
from snn_exporters.loihi.quantise.scales import (
    ScaleChoice,
    ScaleOptions,
    exponent_for,
)
from snn_exporters.loihi.rounding_errors import Scaling
from snn_exporters.loihi.rows import by_element, by_row, largest_by_row

BIAS_EXPONENT = 6  # the only one that a NetX file can hold


@dataclass(frozen=True, eq=False)
class RoundedPopulation:
    """`exact` is what was rounded. `errors` has one value a row, comparable only within this population."""

    exact: Population
    population: Population
    lif: fixed.Lif
    scaling: Scaling
    errors: np.ndarray
    weight_error: float
    overflows: int

    def summary(self) -> QuantisedLayer:
        threshold = int(self.lif.vth.max()) if self.population.role is Role.NEURON else None
        return QuantisedLayer(self.population.path, threshold, self.weight_error, self.overflows)


@dataclass(frozen=True, eq=False)
class LayerData:
    """What a population gets (`signals`) and should give (`wanted`) in the float run, channels last.

    `means` holds the mean input of each projection, in the model's units.
    """

    shapes: dict[str | Host, ir.Shape]
    signals: Signals
    means: list[np.ndarray]
    wanted: np.ndarray

    @property
    def steps(self) -> range:
        return range(len(self.wanted))


def best_rounding(options: ScaleOptions, choice: ScaleChoice, data: LayerData) -> RoundedPopulation:
    """A row whose weights pass their range has them clipped, or is shrunk as a whole: whichever errs less.

    Shrinking divides a row's weights and bias, and so acts as a higher threshold. A dead neuron never feels
    that, and a saturated one seldom does.
    """
    if options.population.role is not Role.NEURON:
        return _rounded(options, choice, np.ones(1), data)
    for_state = np.maximum(options.demand * choice.scale * (1 - 1e-9), 1)  # so that bias and current fit
    clipped, for_weights = _rounded(options, choice, for_state, data), for_state
    for part, unit, exponent in zip(options.parts, choice.units, choice.exponents, strict=True):
        largest = largest_by_row(options.population, part) * choice.scale / unit / 2.0**exponent
        needed = np.where(largest > fixed.MAX_WEIGHT + 0.5, largest / fixed.MAX_WEIGHT, 1)
        for_weights = np.maximum(for_weights, needed)
    # Rows that pass by little are not worth a second run.
    for_weights = np.where((for_weights > 2 * for_state) & (clipped.errors > 0), for_weights, for_state)
    if (for_weights == for_state).all():
        return clipped
    shrunk = _rounded(options, choice, for_weights, data)
    chosen = np.where(shrunk.errors < clipped.errors, for_weights, for_state)
    for known, shrink in ((clipped, for_state), (shrunk, for_weights)):
        if (chosen == shrink).all():
            return known
    return _rounded(options, choice, chosen, data)


def _rounded(
    options: ScaleOptions, choice: ScaleChoice, shrink: np.ndarray, data: LayerData
) -> RoundedPopulation:
    """`shrink` divides the scale of each row, but not its threshold."""
    population, steps, samples = options.population, data.steps, data.wanted.shape[1]
    shrink = by_element(population, shrink)
    scale = choice.scale / shrink
    weights = _rounded_weights(options, choice, scale, data)
    lif = _lif(options, choice.scale, scale, np.where(population.synapse_decay == 0, weights.correction, 0))
    neurons = IntegerNeurons(lif, population.shape, len(steps))
    activity = Activity.blank(population, len(steps), samples)
    inputs = summed(weights.currents, samples, population.size)
    activity.advance(neurons, inputs, neurons.at_rest(samples), steps)
    return RoundedPopulation(
        exact=population,
        population=replace(population, projections=weights.projections),
        lif=lif,
        scaling=Scaling(
            scale * options.factor, choice.exponents, lif.feedback_exp, shrink, weights.correction
        ),
        errors=_errors(population, activity, data.wanted, choice.scale),
        weight_error=weights.error,
        overflows=activity.wraps + activity.saturations,
    )


@dataclass(frozen=True, eq=False)
class _RoundedProjections:
    """`correction` is the mean current that rounding lost, which the bias or else the clock gives back."""

    projections: tuple[Projection, ...]
    currents: list[np.ndarray]
    correction: np.ndarray
    error: float


def _rounded_weights(
    options: ScaleOptions, choice: ScaleChoice, scale: np.ndarray, data: LayerData
) -> _RoundedProjections:
    population, parts, currents = options.population, list(options.parts), []
    correction, squared_errors, squared_weights = np.zeros(1), 0.0, 0.0
    # The clock comes last: with a synaptic decay it brings the bias, and so must carry the correction.
    for index in sorted(range(len(parts)), key=lambda index: parts[index].source is Host.CLOCK):
        unit, exponent = choice.units[index], choice.exponents[index]
        part = replace(parts[index].scaled(scale / unit / 2.0**exponent), exponent=exponent)
        weights = part.weights.clip(-fixed.MAX_WEIGHT, fixed.MAX_WEIGHT)
        if part.source is Host.CLOCK and [tap.steps for tap in part.taps] == [data.steps]:
            carried = np.where(population.synapse_decay == 0, 0, np.broadcast_to(correction, population.size))
            weights += carried[coo_array(part.synapses).row] / 2.0**exponent
            weights = weights.clip(-fixed.MAX_WEIGHT, fixed.MAX_WEIGHT)
        mantissas, step = np.rint(weights), unit * 2.0**exponent
        squared_errors += _sum_of_squares(mantissas - part.weights) * step**2
        squared_weights += _sum_of_squares(part.weights) * step**2
        parts[index] = _pruned(part.with_weights(mantissas.astype(np.int8)))
        integers = IntegerProjection(parts[index], data.shapes[part.source], population.shape)
        currents.append(integers(data.signals[part.source], data.steps))
        if part.source is not Host.CLOCK and population.role is not Role.LOGIC:
            [wanted] = FloatProjection(part.with_weights(weights)).weighted(
                data.means[index] * np.float32(unit)
            )
            lost = wanted - _mean(population, currents[-1])
            correction = correction + by_element(population, by_row(population, lost, np.mean))
    error = (squared_errors / squared_weights) ** 0.5 if squared_weights else 0.0
    return _RoundedProjections(tuple(parts), currents, correction, float(error))


def _lif(
    options: ScaleOptions, threshold_scale: float, scale: np.ndarray, correction: np.ndarray
) -> fixed.Lif:
    population, unit = options.population, fixed.DECAY_UNIT
    bias = (options.bias * scale + correction) * 2 ** (fixed.STATE_SHIFT - BIAS_EXPONENT)
    threshold = np.rint(options.threshold * threshold_scale)
    if population.inclusive:  # Loihi fires on >
        threshold -= 1
    feedback = options.feedback * scale
    exponent = exponent_for(abs(feedback).max(initial=0))
    return fixed.Lif(
        vth=_integers(threshold, 0, fixed.MAX_THRESHOLD),
        du=_integers(unit - 1 - population.synapse_decay * unit, 0, unit - 1),
        dv=_integers(unit - population.decay * unit, 0, unit - 1),
        bias_mant=_integers(bias, -fixed.MAX_BIAS, fixed.MAX_BIAS),
        bias_exp=BIAS_EXPONENT,
        feedback=np.rint(feedback / 2**exponent).astype(np.int32),
        feedback_exp=exponent,
    )


def _errors(population: Population, activity: Activity, wanted: np.ndarray, scale: float) -> np.ndarray:
    """By row: flipped spikes, or a readout's error over the typical spread of its outputs."""
    if population.role is Role.READOUT:
        # Capped at 1, so that no one output outweighs all the others, however far out it lies.
        found = activity.kernel_voltages / (scale * 2**fixed.STATE_SHIFT)
        missed = np.square(found - wanted).mean(axis=(0, 1))
        spread = np.median(wanted.var(axis=(0, 1))) or np.square(wanted).mean() or 1
        return by_row(population, np.sqrt(np.minimum(channels_first(missed) / spread, 1)), np.mean)
    extra, missing = (
        by_row(population, channels_first(flips.sum(axis=(0, 1), dtype=np.int32)), np.sum)
        for flips in (activity.kernel_spikes > wanted, activity.kernel_spikes < wanted)
    )
    # Flips that all go one way harm later layers more than those that cancel.
    return extra + missing + abs(extra - missing)


def _mean(population: Population, currents: np.ndarray) -> np.ndarray:
    return channels_first(currents.mean(axis=(0, 1)).reshape(positions_and_channels(population.shape)))


def _sum_of_squares(values: np.ndarray) -> float:
    return float(np.vdot(values, values))


def _integers(values: np.ndarray, least: int, largest: int) -> np.ndarray:
    rounded = np.clip(np.rint(values), least, largest).astype(np.int32)
    return rounded[:1] if (rounded == rounded[0]).all() else rounded


def _pruned(part: Projection) -> Projection:
    """Without the weights that rounded to zero, and without any later tap that has no others."""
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
