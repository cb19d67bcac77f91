"""A function that takes few values, as its steps: f(x) = base + the heights of the stairs below x."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from snn_deploy.passes.spikes_only.levels import midpoints

ElementFunction = Callable[[np.ndarray], np.ndarray]
"""Per-element, in float32. Its constants may give the result more elements than the argument."""

MAX_STAIRS = 256
_FAR = np.float32(2.0**100)
_TINY = np.finfo(np.float32).tiny


class Staircase(NamedTuple):
    """The function rises by `heights[k]` where x > `places[k]`."""

    base: np.ndarray
    places: list[np.ndarray]
    heights: list[np.ndarray]

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(x).all() for x in (self.base, *self.heights))


def on_levels(function: ElementFunction, levels: np.ndarray) -> Staircase:
    """For any function, of an argument that takes only these values."""
    values = np.array([function(np.array(x, np.float32)) for x in levels])
    heights = np.diff(values, axis=0)
    rises = heights.any(axis=tuple(range(1, heights.ndim)))
    return Staircase(values[0], list(midpoints(levels)[rises]), list(heights[rises]))


def by_bisection(function: ElementFunction) -> Staircase | None:
    """For a monotonic function. Each place is the last float32 before a step, so ties fall as they did.

    The search runs over the ranks of the floats, which are their bits read as integers.
    """
    base, top = function(np.array(-_FAR)), function(np.array(_FAR))
    if not (abs(np.array([base, top])) < np.sqrt(_FAR)).all():  # it does not level off
        return None
    far = int(_FAR.view(np.int32))
    start, value, found = np.full(base.shape, -far), base, Staircase(base, [], [])
    while (rising := value != top).any():
        if len(found.places) == MAX_STAIRS:
            return None
        low, high = start, np.full(base.shape, far)
        while (high - low > 1).any():
            same = function(_float(middle := (low + high) // 2)) == value
            low, high = np.where(same, middle, low), np.where(same, high, middle)
        place, following = np.where(rising, _float(low), 0), function(_float(high))
        place = np.where(abs(place) < _TINY, np.where(place < 0, -_TINY, 0), place)  # no denormals
        found.places.append(place)
        found.heights.append(following - value)
        start, value = high, following
    return found


def _float(rank: np.ndarray) -> np.ndarray:
    """The float32 that is this many from zero."""
    return np.copysign(np.abs(rank).astype(np.int32).view(np.float32), rank).astype(np.float32)
