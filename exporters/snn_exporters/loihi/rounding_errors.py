"""How far each integer may lie from the float circuit's value, by the step sizes alone."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from snn_deploy.integers import Rounding
from snn_exporters.loihi import fixed
from snn_exporters.loihi.circuit import Host, Population, Projection, Role, Signals
from snn_exporters.loihi.float_engine import FloatProjection

SLACK = 1e-3  # of a step: the scales are applied in float32
FLOAT32_ERROR = 1e-6  # of a value, for the same reason


@dataclass(frozen=True, eq=False)
class Scaling:
    """What the quantiser chose for one population. Arrays have one value, or one for each element.

    `scale` is the integers for each unit of the model. For a neuron that did not fit it includes a division
    by `shrink`, which its threshold did not get. `correction`, in integers, was added to the bias.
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
    least = np.where(exact.decay * unit < 0.5, 1, half)  # v keeps at least 1/4096
    yield rounding("decay", 1 - lif.dv / unit, exact.decay, least / unit)
    most = np.where((1 - exact.synapse_decay) * unit < 0.5, 1, half)  # u loses at least 1/4096
    yield rounding("synaptic decay", 1 - (lif.du + 1) / unit, exact.synapse_decay, most / unit)
    if exact.role is not Role.READOUT:
        error = half / scale + (scaling.shrink - 1) * (1 + FLOAT32_ERROR) * exact.threshold
        threshold = lif.vth + 1 if exact.inclusive else lif.vth
        yield rounding("threshold", threshold / scale, exact.threshold, error)


def current_rounding(
    name: str,
    exact: Population,
    rounded: Population,
    scaling: Scaling,
    signals: Signals,
    input_scale: float,
    steps: range,
) -> Rounding:
    """`signals` has the input as integers. Both sums are taken in float, so neither wraps or loses bits."""
    shape = (len(steps), signals[Host.CLOCK].shape[1], exact.size)
    found, wanted, error = (np.zeros(shape, np.float32) for _ in range(3))
    for part in rounded.projections:
        found += FloatProjection(part)(signals[part.source], steps)
    for part, exponent in zip(exact.projections, scaling.exponents, strict=True):
        given = signals[part.source]
        scaled = part.scaled(scaling.scale / (input_scale if part.source is Host.INPUT else 1))
        wanted += FloatProjection(scaled)(given, steps)
        error += FloatProjection(_weight_errors(scaled, 2.0**exponent))(abs(given), steps)
    error += np.where(exact.synapse_decay == 0, 0, 2 * abs(scaling.correction))  # added by the clock
    scale = scaling.scale.astype(np.float32)
    return Rounding(name, "current", found / scale, wanted / scale, error / scale)


def _weight_errors(scaled: Projection, step: float) -> Projection:
    """A weight moves by half a step, by itself if that is less, or by what is clipped off."""
    size = abs(scaled.weights)
    moved = np.maximum(np.minimum(size, step / 2), size - fixed.MAX_WEIGHT * step)
    return scaled.with_weights(moved + size * (SLACK / fixed.MAX_WEIGHT))
