"""Which sample each element of a tensor belongs to.

That is kept as a stride in the tensor's memory, so that no view changes it. Until a model has shown which
axis of its input is the batch, two candidates are followed.
"""

from functools import lru_cache
from math import prod
from typing import NamedTuple, TypeVar

from torch import Tensor

CANDIDATES = 2


class Axis(NamedTuple):
    """The element at offset i of a storage belongs to sample i // stride % samples."""

    stride: int
    samples: int


class Place(NamedTuple):
    """Index i along `dim` of a tensor belongs to sample i // inner % samples."""

    dim: int
    inner: int
    samples: int

    def at(self, dim: int) -> "Place":
        return Place(dim, self.inner, self.samples)


Axes = tuple[Axis | None, ...]
Places = tuple[Place | None, ...]
Found = TypeVar("Found", Axis, Place)
LOST = (None,) * CANDIDATES
POOLED = Place(0, 1, 1)  # the whole batch as one


@lru_cache(maxsize=4096)
def places_in(shape: tuple[int, ...], strides: tuple[int, ...], axes: Axes) -> Places:
    def find(axis: Axis) -> Place | None:
        for dim, (size, stride) in enumerate(zip(shape, strides, strict=True)):
            if stride and axis.stride % stride == 0 and size % (axis.stride // stride * axis.samples) == 0:
                return Place(dim, axis.stride // stride, axis.samples)
        return None

    return tuple(axis and find(axis) for axis in axes)


@lru_cache(maxsize=4096)
def axes_of(shape: tuple[int, ...], strides: tuple[int, ...], places: Places) -> Axes:
    def fits(place: Place) -> bool:
        inside = 0 <= place.dim < len(shape)
        return inside and strides[place.dim] > 0 and shape[place.dim] % (place.inner * place.samples) == 0

    return tuple(Axis(strides[p.dim] * p.inner, p.samples) if p and fits(p) else None for p in places)


@lru_cache(maxsize=4096)
def shifted(places: Places, by: int, start: int = 0) -> Places:
    """After `by` axes are put in before axis `start`."""
    return tuple(place.at(place.dim + by) if place and place.dim >= start else place for place in places)


def before(places: Places, dim: int) -> Places:
    """After an operation that mixes everything from axis `dim` on."""
    return tuple(place if place and place.dim < dim else None for place in places)


def either(first: tuple[Found | None, ...], second: tuple[Found | None, ...]) -> tuple[Found | None, ...]:
    return first if first == second else tuple(a or b for a, b in zip(first, second, strict=True))


def by_sample(x: Tensor, place: Place, width: int = 1) -> Tensor:
    """`x` as [outer, samples, inner, width]."""
    inner = place.inner * prod(x.shape[place.dim + 1 :]) // width if place.samples > 1 else x.numel() // width
    return x.reshape(-1, place.samples, inner, width)
