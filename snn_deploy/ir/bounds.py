"""What values can be, for every input: an interval, and whether they are whole numbers."""

from collections.abc import Callable, Mapping
from math import inf
from typing import NamedTuple

import numpy as np

ROUNDS_BEFORE_WIDENING = 8


class Bounds(NamedTuple):
    low: float = -inf
    high: float = inf
    whole: bool = False

    @classmethod
    def of(cls, values: np.ndarray | float) -> "Bounds":
        return cls(float(np.min(values)), float(np.max(values)), bool(np.all(values == np.rint(values))))

    @property
    def binary(self) -> bool:
        return self.whole and self.low >= 0 and self.high <= 1

    def either(self, other: "Bounds") -> "Bounds":
        return Bounds(min(self.low, other.low), max(self.high, other.high), self.whole and other.whole)

    def plus(self, other: "Bounds") -> "Bounds":
        return Bounds(self.low + other.low, self.high + other.high, self.whole and other.whole)

    def negated(self) -> "Bounds":
        return Bounds(-self.high, -self.low, self.whole)

    def times(self, other: "Bounds") -> "Bounds":
        corners = [a * b if a and b else 0.0 for a in self[:2] for b in other[:2]]
        return Bounds(min(corners), max(corners), self.whole and other.whole)


ANY, ZERO, BINARY = Bounds(), Bounds(0, 0, True), Bounds(0, 1, True)


def settled(
    start: Mapping[str, Bounds], advance: Callable[[Mapping[str, Bounds]], Mapping[str, Bounds]]
) -> dict[str, Bounds]:
    """Bounds that hold from `start` on, however often `advance` is applied."""
    held, rounds = dict(start), 0
    while True:
        following = advance(held)
        wider = {name: old.either(following[name]) for name, old in held.items()}
        if wider == held:
            return held
        rounds += 1
        if rounds > ROUNDS_BEFORE_WIDENING:
            wider = {name: _opened(held[name], new) for name, new in wider.items()}
        held = wider


def _opened(old: Bounds, new: Bounds) -> Bounds:
    return Bounds(-inf if new.low < old.low else new.low, inf if new.high > old.high else new.high, new.whole)
