"""Which sample each element of a tensor belongs to.

That is kept as a stride in the tensor's memory, so that no view changes it. Until a model has shown which
axis of its input is the batch, two candidates are followed.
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
Found = TypeVar("Found", BatchStride, BatchDim)
LOST = (None,) * CANDIDATES
POOLED = BatchDim(0, 1, 1)  # the whole batch as one


@lru_cache(maxsize=4096)
def dims_of(shape: tuple[int, ...], strides: tuple[int, ...], batch_strides: BatchStrides) -> BatchDims:
    def find(axis: BatchStride) -> BatchDim | None:
        for dim, (size, stride) in enumerate(zip(shape, strides, strict=True)):
            if stride and axis.stride % stride == 0 and size % (axis.stride // stride * axis.samples) == 0:
                return BatchDim(dim, axis.stride // stride, axis.samples)
        return None

    return tuple(axis and find(axis) for axis in batch_strides)


@lru_cache(maxsize=4096)
def strides_of(shape: tuple[int, ...], strides: tuple[int, ...], batch_dims: BatchDims) -> BatchStrides:
    def fits(batch_dim: BatchDim) -> bool:
        inside = 0 <= batch_dim.dim < len(shape)
        return (
            inside
            and strides[batch_dim.dim] > 0
            and shape[batch_dim.dim] % (batch_dim.inner * batch_dim.samples) == 0
        )

    return tuple(
        BatchStride(strides[p.dim] * p.inner, p.samples) if p and fits(p) else None for p in batch_dims
    )


@lru_cache(maxsize=4096)
def shifted(batch_dims: BatchDims, by: int, start: int = 0) -> BatchDims:
    """After `by` axes are put in before axis `start`."""
    return tuple(
        batch_dim.at(batch_dim.dim + by) if batch_dim and batch_dim.dim >= start else batch_dim
        for batch_dim in batch_dims
    )


def before(batch_dims: BatchDims, dim: int) -> BatchDims:
    """After an operation that mixes everything from axis `dim` on."""
    return tuple(batch_dim if batch_dim and batch_dim.dim < dim else None for batch_dim in batch_dims)


def either(first: tuple[Found | None, ...], second: tuple[Found | None, ...]) -> tuple[Found | None, ...]:
    return first if first == second else tuple(a or b for a, b in zip(first, second, strict=True))


def by_sample(x: Tensor, batch_dim: BatchDim, width: int = 1) -> Tensor:
    """`x` as [outer, samples, inner, width]."""
    inner = (
        batch_dim.inner * prod(x.shape[batch_dim.dim + 1 :]) // width
        if batch_dim.samples > 1
        else x.numel() // width
    )
    return x.reshape(-1, batch_dim.samples, inner, width)
