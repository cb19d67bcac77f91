"""Counts for each sample, in a few passes of torch on the model's own device."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from snn_deploy.profiler.live.batch_axis import POOLED, BatchDim, BatchDims, by_sample
from snn_deploy.profiler.live.records import CountRow
from snn_deploy.profiler.live.tags import TaggedTensor

ROWS = max(CountRow) + 1
EXACT = 2**24  # float32 holds every whole number up to here
LONG_ROW = 1024  # from here on, NumPy's count of one row at a time beats torch's sum
ROUNDING = 1e-6  # a straight-through estimator leaves spikes a rounding error away from 1


def for_each_candidate(
    batch_dims: BatchDims, measure: Callable[[BatchDim, np.ndarray], None]
) -> list[np.ndarray | None]:
    """The `counts` of a visit. `measure` fills in [row, sample]."""

    def measured(batch_dim: BatchDim) -> np.ndarray:
        counts = np.zeros((ROWS, batch_dim.samples), np.int64)
        measure(batch_dim, counts)
        return counts

    found = [batch_dim and measured(batch_dim) for batch_dim in batch_dims]
    known = [counts for counts in found if counts is not None]
    return [*found, known[0].sum(1, keepdims=True) if known else measured(POOLED)]


def totals(x: Tensor, batch_dim: BatchDim) -> np.ndarray:
    """The sum of each sample's whole numbers."""
    rows = by_sample(x, batch_dim)
    if x.dtype is torch.bool and x.is_cpu and rows.shape[2] >= LONG_ROW:
        return np.array([[np.count_nonzero(row) for row in each] for each in rows.numpy()]).sum(0)
    if x.dtype is torch.bool and rows.shape[2] < 2**31:
        sums = rows.view(torch.uint8).sum((2, 3), dtype=torch.int32)
    elif x.dtype is torch.float32 and rows.shape[2] < EXACT // 256:
        sums = rows.sum((2, 3))
    else:
        sums = rows.sum((2, 3), dtype=torch.float64)
    return np.rint(sums.cpu().numpy()).sum(0, dtype=np.int64)


def weighed(x: Tensor, batch_dim: BatchDim, fan_out: Tensor) -> np.ndarray:
    """[2, sample]: the sum of `x`, and its sum with each element counted by its fan-out.

    `fan_out` is [elements, 2], ones beside the fan-out of each element of the last axes; or, where that
    differs between the matrices of a batch, it broadcasts to `x`.
    """
    if fan_out.ndim > 2:
        return np.stack([totals(x, batch_dim), totals(x * fan_out, batch_dim)])
    rows = by_sample(x, batch_dim, len(fan_out))
    sums = rows.sum((0, 2), dtype=torch.float32).round_().double() @ fan_out
    return sums.cpu().numpy().T.astype(np.int64)


def nonzero(value: TaggedTensor, x: Tensor) -> Tensor:
    return x if value.tag.binary else x != 0


def grade(value: TaggedTensor, x: Tensor, batch_dim: BatchDim, census: np.ndarray) -> None:
    """Fill in the rest of a census that has its non-zero values. `x` is the value's tensor, in some order."""
    tag = value.tag
    if tag.binary:
        return
    census[CountRow.GRADED] = census[CountRow.NONZERO]
    if tag.made_of_spikes or tag.is_data:
        census[CountRow.GRADED] -= totals(x.float().abs().sub_(1).abs_() <= ROUNDING, batch_dim)
        census[CountRow.NEGATIVE] = 0 if tag.counts_itself else totals(x < 0, batch_dim)


def census(value: TaggedTensor, batch_dim: BatchDim, counts: np.ndarray) -> None:
    counts[CountRow.NONZERO] = totals(nonzero(value, value.held), batch_dim)
    grade(value, value.held, batch_dim, counts)
