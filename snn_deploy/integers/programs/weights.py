"""Rounds a layer's weights, with what calibration shows of its inputs."""

from dataclasses import dataclass

import numpy as np
import torch

from snn_deploy import ir
from snn_deploy.integers.grids import TOLERANCE, levels_of
from snn_deploy.integers.search import row_steps
from snn_deploy.program.nodes import Synapses
from snn_deploy.program.widths import Widths, largest_in

MOST_CLIPPED = 1 / 8  # the share of a channel's weights that may be clipped
LEAST_GAIN = 4.5  # by which clipping, or a scale for each input, must lessen the error: over two bits
LEAST_SHARE = 2.0**-40  # of an input whose weights are all zero


@dataclass(frozen=True)
class RoundedWeights:
    """A weight is its integer times its channel's step, and is off by at most its entry in `errors`.

    `clipped` counts the outliers that did not fit. The two sums of squares are over the whole layer.
    """

    integers: np.ndarray
    steps: np.ndarray
    errors: np.ndarray
    clipped: int
    squared_error: float
    squared_size: float


def rounded_weights(
    node: Synapses, activity: np.ndarray | None, widths: Widths, shares: np.ndarray | None = None
) -> RoundedWeights:
    """With the `activity` of each input channel, a large weight from a silent input may be clipped.

    With `shares`, the integers are for inputs that are multiplied by those.
    """
    share = 1.0 if shares is None else by_weight(node, shares)
    rows = _rows(node) / share
    integers, steps, exact = (
        x.numpy() for x in levels_of(torch.tensor(rows), widths.off_grid, widths.weight)
    )
    most, exact, clipped = largest_in(widths.off_grid), exact[:, None], 0
    if activity is not None:
        finer = row_steps(rows, by_weight(node, activity) * share**2, most)[:, None]
        # Clipping is wrong on data that calibration did not see, so it is only for a few gross outliers.
        outliers = (np.abs(rows) > (most + 0.5) * finer).sum(axis=1, keepdims=True)
        clips = ~exact & (outliers <= max(MOST_CLIPPED * rows.shape[1], 1)) & (LEAST_GAIN * finer < steps)
        steps, clipped = np.where(clips, finer, steps), int(outliers[clips].sum())
        integers = np.where(clips, np.clip(np.rint(rows / finer), -most, most), integers)
    sizes = np.abs(rows)
    errors = np.maximum(np.minimum(sizes, steps / 2), sizes - most * steps)
    errors = np.where(exact, TOLERANCE * sizes.max(axis=1, keepdims=True), errors)
    return RoundedWeights(
        integers=integers.astype(np.min_scalar_type(-largest_in(widths.weight))).reshape(node.weight.shape),
        steps=steps[:, 0],
        errors=(errors * share).reshape(node.weight.shape),
        clipped=clipped,
        squared_error=float(np.square(np.where(exact, 0, integers * steps - rows)).sum()),
        squared_size=float(np.square(rows).sum()),
    )


def on_grid(node: Synapses, widths: Widths) -> np.ndarray:
    """For each channel with two weights or more, whether it is exact in integers."""
    rows = _rows(node)
    exact = levels_of(torch.tensor(rows), widths.weight, widths.weight).exact.numpy()
    return np.asarray(exact[np.count_nonzero(rows, axis=1) > 1])


def input_shares(node: Synapses, activity: np.ndarray, widths: Widths) -> np.ndarray | None:
    """Powers of two to take out of each input's weights and multiply the input by, if that gains enough.

    Pascals beside metres have weights of very different sizes, and one step would round the small ones away.
    """
    sizes = np.abs(_rows(node))
    if not sizes.any():
        return None
    groups = node.groups if isinstance(node, ir.Conv) else 1
    # Means of logarithms: one row that happens to have no large weight must not set an input's share.
    logs = np.ma.log2(sizes)
    logs -= logs.mean(axis=1, keepdims=True)
    logs = logs.reshape(groups, len(sizes) // groups, node.weight.shape[1], -1)
    typical = logs.swapaxes(1, 2).reshape(len(activity), -1).mean(axis=1)
    shares = (2 ** np.ma.round(typical - typical.max())).filled(0).clip(min=LEAST_SHARE)

    def errors(share: np.ndarray | float) -> np.ndarray:
        """For each row, in proportion to the root mean square of its sum's."""
        noise = (by_weight(node, activity) * share**2 * (sizes > 0)).sum(axis=1)
        return np.asarray((sizes / share).max(axis=1) * np.sqrt(noise))

    gains = np.ma.log(np.ma.divide(errors(1.0), errors(by_weight(node, shares))))
    is_worth_it = gains.count() and gains.mean() > np.log(LEAST_GAIN)
    return shares if is_worth_it and not on_grid(node, widths).all() else None


def by_weight(node: Synapses, by_input: np.ndarray) -> np.ndarray:
    """For each weight, in rows by output channel, the value of the input channel that it reads."""
    if not isinstance(node, ir.Conv):
        return by_input
    by_group = by_input.reshape(node.groups, -1).repeat(node.weight[0, 0].size, axis=1)
    return by_group.repeat(len(node.weight) // node.groups, axis=0)


def _rows(node: Synapses) -> np.ndarray:
    return node.weight.reshape(len(node.weight), -1).astype(np.float64)
