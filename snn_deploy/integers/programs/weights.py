"""Rounds weights to integers, with a step for each output channel."""

from dataclasses import dataclass

import numpy as np

from snn_deploy import ir
from snn_deploy.integers.search import row_steps
from snn_deploy.program.nodes import Synapses
from snn_deploy.program.widths import largest_in

MOST_CLIPPED = 1 / 8  # the share of a channel's weights that may be clipped
LEAST_GAIN = 4.5  # clipping must make the step this many times finer: over two bits


@dataclass(frozen=True)
class RoundedWeights:
    """A weight is its integer times its channel's step, and is off by at most its entry in `errors`.

    `clipped` counts those that did not fit. The two sums of squares are over the whole layer.
    """

    integers: np.ndarray
    steps: np.ndarray
    errors: np.ndarray
    clipped: int
    squared_error: float
    squared_size: float


def rounded_weights(node: Synapses, activity: np.ndarray | None, bits: int) -> RoundedWeights:
    """With the `activity` of each input channel, a large weight from a silent input may be clipped."""
    rows = node.weight.reshape(len(node.weight), -1).astype(np.float64)
    most = largest_in(bits)
    steps = _unclipped_steps(rows, most)
    if activity is not None:
        finer = row_steps(rows, _by_weight(node, activity), most)[:, None]
        # Clipping is wrong on data that calibration did not see, so it is only for a few gross outliers.
        outliers = (np.abs(rows) > (most + 0.5) * finer).sum(axis=1, keepdims=True)
        few = outliers <= max(MOST_CLIPPED * rows.shape[1], 1)
        steps = np.where(few & (LEAST_GAIN * finer < steps), finer, steps)
    integers = np.clip(np.rint(rows / steps), -most, most)
    beyond = np.abs(rows) - most * steps
    errors = np.maximum(np.minimum(np.abs(rows), steps / 2), beyond)
    return RoundedWeights(
        integers=integers.astype(np.min_scalar_type(-most)).reshape(node.weight.shape),
        steps=steps[:, 0],
        errors=errors.reshape(node.weight.shape),
        clipped=int((beyond > steps / 2).sum()),
        squared_error=float(np.square(integers * steps - rows).sum()),
        squared_size=float(np.square(rows).sum()),
    )


def _unclipped_steps(rows: np.ndarray, most: int) -> np.ndarray:
    """The step that fits each row's largest weight, or the next power of two if that keeps the row exact."""
    largest = np.abs(rows).max(axis=1, keepdims=True)
    steps = np.where(largest > 0, largest, largest.max() or 1.0) / most
    powers = 2 ** np.ceil(np.log2(steps))
    return np.where((rows % powers == 0).all(axis=1, keepdims=True), powers, steps)


def _by_weight(node: Synapses, activity: np.ndarray) -> np.ndarray:
    """The activity of the input that each weight reads."""
    if not isinstance(node, ir.Conv):
        return activity
    by_group = activity.reshape(node.groups, -1).repeat(node.weight[0, 0].size, axis=1)
    return by_group.repeat(len(node.weight) // node.groups, axis=0)
