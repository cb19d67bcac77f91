"""Rounds weights to int8, with a step for each output channel."""

from dataclasses import dataclass

import numpy as np

from snn_deploy import ir
from snn_exporters.c.program import Synapses

MAX_WEIGHT = 127
MOST_CLIPPED = 1 / 8  # of a channel's weights
CLEARLY_BETTER = 16  # in squared error: two bits


@dataclass(frozen=True)
class Weights:
    """`errors` is the most that each weight can be off by. `clipped` of them are beyond their range."""

    integers: np.ndarray
    steps: np.ndarray
    errors: np.ndarray
    clipped: int
    squared_error: float
    squared_size: float


def rounded_weights(node: Synapses, activity: np.ndarray | None) -> Weights:
    """`activity` is the power of each input channel. It lets an outlier from a silent input be clipped."""
    rows = node.weight.reshape(len(node.weight), -1).astype(np.float64)
    power = _by_weight(node, activity)
    sizes = -np.sort(-np.abs(rows), axis=1)
    steps = _steps(rows, sizes[:, :1])
    error, rank = _squared_error(rows, steps, power), 1
    while rank < rows.shape[1] and rank <= max(MOST_CLIPPED * rows.shape[1], 1):
        limit = sizes[:, rank, None]
        finer = np.where(limit > 0, limit / MAX_WEIGHT, steps)
        other = _squared_error(rows, finer, power)
        better = (CLEARLY_BETTER * other < error) & (CLEARLY_BETTER * finer**2 < steps**2)
        steps, error, rank = np.where(better, finer, steps), np.where(better, other, error), 2 * rank
    beyond = np.abs(rows) - MAX_WEIGHT * steps
    errors = np.maximum(np.minimum(np.abs(rows), steps / 2), beyond)
    return Weights(
        integers=_integers(rows, steps).astype(np.int8).reshape(node.weight.shape),
        steps=steps[:, 0],
        errors=errors.reshape(node.weight.shape),
        clipped=int((beyond > steps / 2).sum()),
        squared_error=float(_squared_error(rows, steps, np.ones(1)).sum()),
        squared_size=float(np.square(rows).sum()),
    )


def _steps(rows: np.ndarray, largest: np.ndarray) -> np.ndarray:
    """A power of two where that keeps a row exact."""
    steps = np.where(largest > 0, largest, largest.max() or 1.0) / MAX_WEIGHT
    powers = 2 ** np.ceil(np.log2(steps))
    return np.where((rows % powers == 0).all(axis=1, keepdims=True), powers, steps)


def _integers(rows: np.ndarray, steps: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(rows / steps), -MAX_WEIGHT, MAX_WEIGHT)


def _squared_error(rows: np.ndarray, steps: np.ndarray, power: np.ndarray) -> np.ndarray:
    return (np.square(_integers(rows, steps) * steps - rows) * power).sum(axis=1, keepdims=True)


def _by_weight(node: Synapses, activity: np.ndarray | None) -> np.ndarray:
    if activity is None:
        return np.ones(1)
    if not isinstance(node, ir.Conv):
        return activity
    by_group = activity.reshape(node.groups, -1).repeat(node.weight[0, 0].size, axis=1)
    return by_group.repeat(len(node.weight) // node.groups, axis=0)
