"""How far each integer may lie from the float circuit's value, by the step sizes alone."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from snn_deploy.integers import Rounding
from snn_exporters.loihi import fixed
from snn_exporters.loihi.floating import FloatWires, Signals
from snn_exporters.loihi.form import Host, Population, Projection, Role

SLACK = 1e-3  # of a step: the scales are applied in float32


@dataclass(frozen=True, eq=False)
class Scaling:
    """What the quantiser chose for one population. Arrays have one value, or one for each element.

    `scale` is the integers for each unit of the model. A neuron that did not fit has had its scale divided
    by `shrink`, but for its threshold. `correction`, in integers, was added to the bias.
    """

    scale: np.ndarray
    exponents: tuple[int, ...]
    feedback_exponent: int
    shrink: np.ndarray
    correction: np.ndarray


def parameter_roundings(name: str, exact: Population, lif: fixed.Lif, scaling: Scaling) -> Iterator[Rounding]:
    scale, unit, half = scaling.scale, fixed.DECAY_UNIT, 0.5 + SLACK

    def rounding(quantity: str, *values: np.ndarray | float) -> Rounding:
        return Rounding(name, quantity, *np.broadcast_arrays(*values))

    bias = lif.bias_mant * 2.0 ** (lif.bias_exp - fixed.STATE_SHIFT)
    clipped = np.maximum(abs(exact.bias) * scale - fixed.MAX_BIAS, 0)
    corrected = np.where(exact.synapse_decay == 0, abs(scaling.correction), 0)
    yield rounding("bias", bias / scale, exact.bias, (half + corrected + clipped) / scale)
    if exact.feedback.size:
        step = 2.0**scaling.feedback_exponent
        yield rounding(
            "reset", lif.feedback * 2.0**lif.feedback_exp / scale, exact.feedback, half * step / scale
        )
    least = np.where(exact.decay * unit < 0.5, 1, half)  # a decay of 0 becomes one step
    yield rounding("decay", 1 - lif.dv / unit, exact.decay, least / unit)
    most = np.where((1 - exact.synapse_decay) * unit < 0.5, 1, half)  # and this one cannot be 1
    yield rounding("synaptic decay", 1 - (lif.du + 1) / unit, exact.synapse_decay, most / unit)
    if exact.role is not Role.READOUT:
        error = half / scale + (scaling.shrink - 1) * (1 + 1e-6) * exact.threshold
        yield rounding("threshold", (lif.vth + exact.inclusive) / scale, exact.threshold, error)


def current_rounding(
    name: str,
    exact: Population,
    rounded: Population,
    scaling: Scaling,
    signals: Signals,
    input_scale: float,
    steps: range,
) -> Rounding:
    """The input in `signals` is the payloads. Sums are taken before they wrap or lose low bits."""
    shape = (len(steps), signals[Host.CLOCK].shape[1], exact.size)
    found, wanted, error = (np.zeros(shape, np.float32) for _ in range(3))
    for part in rounded.projections:
        found += FloatWires(part)(signals[part.source], steps)
    for part, exponent in zip(exact.projections, scaling.exponents, strict=True):
        given = signals[part.source]
        scaled = part.scaled(scaling.scale / (input_scale if part.source is Host.INPUT else 1))
        wanted += FloatWires(scaled)(given, steps)
        error += FloatWires(_weight_errors(scaled, 2.0**exponent))(abs(given), steps)
    error += np.where(exact.synapse_decay == 0, 0, 2 * abs(scaling.correction))  # the clock brings it
    scale = scaling.scale.astype(np.float32)
    return Rounding(name, "current", found / scale, wanted / scale, error / scale)


def _weight_errors(scaled: Projection, step: float) -> Projection:
    """A weight moves by half a step, by itself if that is less, or by what is clipped off."""
    size = abs(scaled.weights)
    moved = np.maximum(np.minimum(size, step / 2), size - fixed.MAX_WEIGHT * step)
    return scaled.with_weights(moved + size * (SLACK / fixed.MAX_WEIGHT))
