"""Where a layer's values lie in memory, and values that are only sums of what lies there."""

from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil, prod
from typing import NamedTuple, Self

import numpy as np

from snn_deploy import ir

MOST_SPIKES_A_WORD = 32
NOWHERE = -1  # the place of an element that is zero


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


@dataclass(frozen=True)
class Order:
    """How a layer walks through a shape: row by row, and in each row channel by channel.

    The axes before `split` make the rows and the others the channels, or the other way round if `swapped`.
    """

    shape: ir.Shape
    split: int
    swapped: bool = False

    @classmethod
    def of_map(cls, shape: ir.Shape) -> Self:
        """(C, H, W): a row is one position."""
        return cls(shape, 1, swapped=True)

    @classmethod
    def of_vectors(cls, shape: ir.Shape) -> Self:
        return cls(shape, max(len(shape) - 1, 0))

    @property
    def channels(self) -> int:
        return prod(self.shape[: self.split] if self.swapped else self.shape[self.split :])

    @property
    def rows(self) -> int:
        return prod(self.shape) // self.channels

    @property
    def as_the_model(self) -> Self:
        return replace(self, swapped=False)

    def grid(self, values: np.ndarray) -> np.ndarray:
        """[rows, channels], of values that broadcast to the shape."""
        table = np.broadcast_to(values, self.shape).reshape(prod(self.shape[: self.split]), -1)
        return table.T if self.swapped else table

    def shaped(self, grids: np.ndarray) -> np.ndarray:
        """From [..., rows, channels] to [..., *shape]."""
        return (grids.swapaxes(-1, -2) if self.swapped else grids).reshape(*grids.shape[:-2], *self.shape)


@dataclass(eq=False, kw_only=True)
class Frame:
    """The values that one layer writes in each of `steps`. With several `slots` it is a delay line.

    Spikes are `packed` into words, and each row begins a word. Any other value has a word of its own. A place
    counts values from the start of a slot. Step `steps.start` goes to slot 0, and the slots form a ring.
    """

    path: str
    order: Order
    bounds: ir.Bounds
    steps: range
    packed: bool
    slots: int = 1

    @property
    def values_a_word(self) -> int:
        return min(MOST_SPIKES_A_WORD, 1 << (self.order.channels - 1).bit_length()) if self.packed else 1

    @property
    def words_a_row(self) -> int:
        return ceil(self.order.channels / self.values_a_word)

    @property
    def words(self) -> int:
        """Of one slot."""
        return self.order.rows * self.words_a_row

    @cached_property
    def places(self) -> np.ndarray:
        rows, channels = np.indices((self.order.rows, self.order.channels))
        return self.order.shaped(rows * self.words_a_row * self.values_a_word + channels)


class PastFrame(NamedTuple):
    """A frame as it was `age` steps ago, or as it stays if that is None. Outside `steps` it reads zero."""

    frame: Frame
    age: int | None
    steps: range


class Term(NamedTuple):
    """Each element is the value at one of `places` in the source, or zero. A value is a sum of terms."""

    source: PastFrame
    places: np.ndarray

    def during(self, steps: range) -> "Term":
        return Term(self.source._replace(steps=overlap(self.source.steps, steps)), self.places)

    def delayed(self, by: int) -> "Term":
        frame, age, steps = self.source
        later = range(steps.start + by, steps.stop + by)
        return Term(PastFrame(frame, None if age is None else age + by, later), self.places)

    def picked(self, index: np.ndarray) -> "Term":
        """The elements at a flat `index`. One that is out of range gives zero."""
        within = (index >= 0) & (index < self.places.size)
        return Term(self.source, np.where(within, self.places.ravel()[np.where(within, index, 0)], NOWHERE))

    def masked(self, kept: np.ndarray) -> "Term":
        return Term(self.source, np.where(kept, self.places, NOWHERE))

    @property
    def is_zero(self) -> bool:
        return not self.source.steps or bool((self.places == NOWHERE).all())
