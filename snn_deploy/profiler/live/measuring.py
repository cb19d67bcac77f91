"""Counts the values of a tensor for each sample, on the model's own device."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor

from snn_deploy.engine.kernels.census import Census, compiled_census, torch_census
from snn_deploy.profiler.live.batch_axis import WHOLE_BATCH, BatchDim, BatchDims, by_sample
from snn_deploy.profiler.live.records import Measurement
from snn_deploy.profiler.live.tags import TaggedTensor

NONZERO, REACHED, WEIGHTED, GRADED, NEGATIVE = map(
    Census._fields.index, ("nonzero", "reached", "weighted", "graded", "negative")
)
LONG_ROW = 1024  # from here on, NumPy counts booleans fastest one row at a time
ROUNDING = 1e-6  # how far from 1 a straight-through estimator may leave a spike

Arrangement = Callable[[Tensor], Tensor]


def for_each_candidate(batch_dims: BatchDims, measure: Callable[[BatchDim], np.ndarray]) -> Measurement:
    """`measure` gives [input, field, sample]."""
    found = tuple([batch and measure(batch) for batch in batch_dims])
    for counts in found:
        if counts is not None:
            return Measurement(found, counts)
    return Measurement(found, measure(WHOLE_BATCH))


def nothing(batch: BatchDim) -> np.ndarray:
    return np.zeros((1, len(Census._fields), batch.samples), np.int64)


def firings(x: Tensor, batch: BatchDim) -> np.ndarray:
    """For the output of neurons."""
    if x.dtype is not torch.bool or not x.is_cpu:
        return _census(x, batch, None)[None]
    rows, counts = by_sample(x, batch).numpy(), nothing(batch)
    if rows.shape[2] < LONG_ROW:
        fired = rows.sum((0, 2))
    else:
        fired = np.array([[np.count_nonzero(row) for row in each] for each in rows]).sum(0)
    counts[0, NONZERO] = counts[0, WEIGHTED] = fired
    return counts


def layer_input(
    value: TaggedTensor,
    batch: BatchDim,
    fan_out: Tensor | None = None,
    arranged: Arrangement = lambda x: x,
) -> np.ndarray:
    """For the input of a layer. `weighted` counts each addend of spikes, and each non-zero analog value.

    `fan_out` is int32 for the elements of the last axes of the `arranged` input, flattened. If it has more
    than one axis, it broadcasts to that input instead.
    """
    spikes, binary, x = value.tag.spikes, value.tag.binary, value.held
    if value.tag.lineage.inexact and not binary:
        rounded = x.round()
        x = rounded if value.tag.whole else torch.where((x - rounded).abs() <= ROUNDING, rounded, x)
    counts = _census(arranged(x), batch, fan_out)
    if binary:
        counts[GRADED] = 0
    if binary or spikes is None:
        counts[WEIGHTED] = counts[REACHED]
    elif fan_out is not None and spikes.is_sum and not spikes.counts_itself:
        counts[WEIGHTED] = _census(arranged(value.addends().round()), batch, fan_out)[WEIGHTED]
    return counts[None]


def spike_input(values: Tensor, addends: Tensor, batch: BatchDim, fan_out: Tensor) -> np.ndarray:
    """The same for spikes whose `addends` are known."""
    counts = _census(values, batch, fan_out)
    counts[WEIGHTED] = _census(addends, batch, fan_out)[WEIGHTED]
    return counts[None]


def sums(x: Tensor, batch: BatchDim) -> np.ndarray:
    """The sum of each sample's whole numbers."""
    return by_sample(x, batch).cpu().sum((0, 2), dtype=torch.float64).round().long().numpy()


def _census(x: Tensor, batch: BatchDim, fan_out: Tensor | None) -> np.ndarray:
    """[field, sample], from one pass over `x`."""
    if fan_out is not None and fan_out.ndim > 1:
        counts = _census(x, batch, None)
        counts[REACHED] = sums((x != 0) * fan_out, batch)
        counts[WEIGHTED] = sums(x.abs().float() * fan_out, batch)
        return counts
    rows = by_sample(x.detach().float(), batch)
    if fan_out is None:
        fan_out = _ones(rows.shape[2], x.device)
    elif len(fan_out) < rows.shape[2]:
        fan_out = fan_out.repeat(rows.shape[2] // len(fan_out))
    census = compiled_census if x.is_cpu else torch_census
    return np.array(census(rows, fan_out)).sum(1)


@lru_cache(maxsize=16)
def _ones(size: int, device: torch.device) -> Tensor:
    return torch.ones(size, dtype=torch.int32, device=device)
