"""Lists of flat indices, stored as a range where they are one."""

from math import prod

import numpy as np

from snn_deploy.ir import Shape


class Positions:
    """Immutable and hashable. `scattered` is None for the run of `count` indices from `start`."""

    __slots__ = ("_hash", "count", "scattered", "start")

    def __init__(self, start: int, count: int, scattered: np.ndarray | None = None) -> None:
        self.start, self.count, self.scattered = start, count, scattered
        self._hash: int | None = None

    @staticmethod
    def of(indices: np.ndarray) -> "Positions":
        flat = indices.reshape(-1)
        start = int(flat[0]) if flat.size else 0
        spans_a_run = flat.size and flat[-1] - start == flat.size - 1  # quick, and mostly decisive
        if not flat.size or (spans_a_run and (flat[1:] - flat[:-1] == 1).all()):
            return Positions(start, flat.size)
        return Positions(start, flat.size, flat if indices.flags.owndata else flat.copy())

    @staticmethod
    def completed(indices: np.ndarray, mask: np.ndarray, size: int) -> "Positions":
        """`indices` where `mask` is true, and any index below `size` elsewhere.

        A run is chosen if one fits, so that a masked slice of a tensor counts as that tensor.
        """
        first = int(mask.argmax())
        start = int(indices[first]) - first
        fits = 0 <= start <= size - mask.size
        if fits and ((indices - np.arange(mask.size) == start) | ~mask).all():
            return Positions(start, mask.size)
        return Positions.of(np.where(mask, indices, indices[first]))

    def array(self) -> np.ndarray:
        return np.arange(self.start, self.start + self.count) if self.scattered is None else self.scattered

    def bounds(self) -> tuple[int, int]:
        if self.scattered is None:
            return self.start, self.start + self.count - 1
        return int(self.scattered.min()), int(self.scattered.max())

    def moved(self, by: int) -> "Positions":
        return Positions(self.start + by, self.count, None if self.scattered is None else self.scattered + by)

    def take(self, which: "Positions") -> "Positions":
        """self[which]."""
        return which.moved(self.start) if self.scattered is None else Positions.of(which.pick(self.scattered))

    def pick(self, values: np.ndarray) -> np.ndarray:
        """values[self]."""
        return (
            values[self.start : self.start + self.count] if self.scattered is None else values[self.scattered]
        )

    def before_broadcast(self, shape: Shape, broadcast: Shape) -> "Positions":
        """Where these elements of an array of shape `broadcast` are in the one it was broadcast from."""
        if prod(shape) == prod(broadcast):
            return self
        indices, found = self.array(), np.zeros(self.count, np.int64)
        for axis in range(-len(shape), 0):
            if shape[axis] > 1:
                inner, stride = (prod(sizes[axis:]) // sizes[axis] for sizes in (broadcast, shape))
                found += indices // inner % shape[axis] * stride
        return Positions.of(found)

    def __hash__(self) -> int:
        if self._hash is None:
            self._hash = hash((self.start, self.count, self.scattered is None or self.scattered.tobytes()))
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Positions) or (self.start, self.count) != (other.start, other.count):
            return False
        if self.scattered is None or other.scattered is None:
            return self.scattered is other.scattered
        return np.array_equal(self.scattered, other.scattered)
