"""Which sample each element of a tensor belongs to.

A tag keeps the batch axis as a stride in memory, so that no view, such as a transpose, changes it. Until a
model has shown whether the batch is axis 0 or axis 1 of its input, both candidates are followed. A candidate
becomes None where an operation mixes its samples.
"""

from functools import lru_cache
from math import prod
from typing import NamedTuple, TypeVar

from torch import Tensor

CANDIDATES = 2


class BatchStride(NamedTuple):
    """The element at offset i of a storage belongs to sample i // stride % samples."""

    stride: int
    samples: int


class BatchDim(NamedTuple):
    """Index i along `dim` of a tensor belongs to sample i // inner % samples."""

    dim: int
    inner: int
    samples: int

    def at(self, dim: int) -> "BatchDim":
        return BatchDim(dim, self.inner, self.samples)


BatchStrides = tuple[BatchStride | None, ...]
BatchDims = tuple[BatchDim | None, ...]
Candidate = TypeVar("Candidate", BatchStride, BatchDim)
LOST = (None,) * CANDIDATES
WHOLE_BATCH = BatchDim(0, 1, 1)


@lru_cache(maxsize=4096)
def dims_of(shape: tuple[int, ...], strides: tuple[int, ...], candidates: BatchStrides) -> BatchDims:
    def find(batch: BatchStride) -> BatchDim | None:
        for dim, (size, stride) in enumerate(zip(shape, strides, strict=True)):
            if stride and batch.stride % stride == 0 and size % (batch.stride // stride * batch.samples) == 0:
                return BatchDim(dim, batch.stride // stride, batch.samples)
        return None

    return tuple(batch and find(batch) for batch in candidates)


@lru_cache(maxsize=4096)
def strides_of(shape: tuple[int, ...], strides: tuple[int, ...], candidates: BatchDims) -> BatchStrides:
    def find(batch: BatchDim) -> BatchStride | None:
        if not 0 <= batch.dim < len(shape) or strides[batch.dim] <= 0:
            return None
        if shape[batch.dim] % (batch.inner * batch.samples):
            return None
        return BatchStride(strides[batch.dim] * batch.inner, batch.samples)

    return tuple(batch and find(batch) for batch in candidates)


@lru_cache(maxsize=4096)
def shifted(candidates: BatchDims, by: int, start: int = 0) -> BatchDims:
    """After `by` axes are put in before axis `start`."""
    return tuple(batch.at(batch.dim + by) if batch and batch.dim >= start else batch for batch in candidates)


def before(candidates: BatchDims, dim: int) -> BatchDims:
    """After an operation that mixes everything from axis `dim` on."""
    return tuple(batch if batch and batch.dim < dim else None for batch in candidates)


def either(
    first: tuple[Candidate | None, ...], second: tuple[Candidate | None, ...]
) -> tuple[Candidate | None, ...]:
    return first if first == second else tuple(a or b for a, b in zip(first, second, strict=True))


def by_sample(x: Tensor, batch: BatchDim) -> Tensor:
    """`x` as [outer, samples, inner]."""
    if batch.samples == 1:
        return x.reshape(1, 1, -1)
    return x.reshape(-1, batch.samples, batch.inner * prod(x.shape[batch.dim + 1 :]))
