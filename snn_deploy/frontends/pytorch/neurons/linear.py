"""Values as weighted sums of earlier values, element by element."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from math import prod
from weakref import WeakValueDictionary

import numpy as np

from snn_deploy.frontends.pytorch.tracing.positions import Positions
from snn_deploy.frontends.pytorch.tracing.program import (
    ARITHMETIC,
    Elements,
    OpKind,
    TracedProgram,
    TracedTensor,
)
from snn_deploy.ir import Shape

Weight = float | np.ndarray  # one for all elements, or one each

CANCELS = 1e-9  # far above the rounding of float64, and far below that of float32

_spread = WeakValueDictionary[Hashable, np.ndarray]()


def plus(left: Weight, right: Weight) -> Weight:
    """A sum in which what cancels is exactly zero."""
    if isinstance(left, float) and isinstance(right, float):
        return 0.0 if abs(left + right) <= CANCELS * abs(left) < np.inf else left + right
    if isinstance(left, float) and not left:
        return right
    if isinstance(right, float) and not right:
        return left
    total = np.asarray(left + right)
    total[np.abs(total) < CANCELS * np.abs(left)] = 0
    return simplest(total)


def times(left: Weight, right: Weight) -> Weight:
    for factor, other in ((left, right), (right, left)):
        if isinstance(factor, float) and factor in (0, 1):
            return other if factor else 0.0
    return left * right


def ratio(above: Weight, below: Weight) -> Weight:
    """Zero where `below` is."""
    return simplest(np.where(below != 0, above, 0) / np.where(below != 0, below, 1))


def simplest(values: np.ndarray) -> Weight:
    first = float(values.flat[0])
    return first if values.flat[-1] == first and (values == first).all() else values


def is_zero(weight: Weight) -> bool:
    return not weight if isinstance(weight, float) else not weight.any()


def same(left: Weight, right: Weight) -> bool:
    return left is right or is_zero(plus(left, -right))


@dataclass(slots=True)
class LinearSum:
    """constant + the sum of weight * elements over the terms. It is shared, and so never changed."""

    terms: dict[Elements, Weight] = field(default_factory=dict)
    constant: Weight = 0.0

    def __add__(self, other: "LinearSum") -> "LinearSum":
        terms = dict(self.terms)
        for elements, weight in other.terms.items():
            weight = weight if (own := terms.get(elements)) is None else plus(own, weight)
            if is_zero(weight):
                terms.pop(elements, None)
            else:
                terms[elements] = weight
        return LinearSum(terms, plus(self.constant, other.constant))

    def __mul__(self, factor: Weight) -> "LinearSum":
        if isinstance(factor, float) and factor in (0, 1):
            return self if factor else LinearSum()
        scaled = ((elements, times(weight, factor)) for elements, weight in self.terms.items())
        return LinearSum(
            {elements: weight for elements, weight in scaled if not is_zero(weight)},
            times(self.constant, factor),
        )

    def __sub__(self, other: "LinearSum") -> "LinearSum":
        return self + other * -1.0

    def equals(self, other: "LinearSum") -> bool:
        difference = self - other
        return not difference.terms and is_zero(difference.constant)


def total(values: Iterable[LinearSum]) -> LinearSum:
    first, *others = list(values) or [LinearSum()]
    return sum(others, first)


class LinearExpander:
    """Looks through arithmetic. A subclass says in `shortcut` where to stop, and what it already knows."""

    def __init__(self, program: TracedProgram) -> None:
        self.program = program
        self._expansions: dict[Elements, LinearSum] = {}

    def shortcut(self, elements: Elements) -> LinearSum | None:
        return None

    def expand(self, elements: Elements) -> LinearSum:
        if (found := self._expansions.get(elements)) is None:
            op = elements.op
            if op.value is not None and op.kind not in ARITHMETIC and self.program.is_constant(op):
                found = LinearSum(constant=values_at(op.value, op.shape, elements.positions))
            else:
                found = self.shortcut(elements) or self.expand_once(elements)
            self._expansions[elements] = found
        return found

    def expand_once(self, elements: Elements) -> LinearSum:
        """The elements in terms of the operands, if they are linear in them; otherwise themselves."""
        op = elements.op
        if op.attributes.function == "where" and not any(x.labels for x in op.operands[1:]):
            chosen, otherwise = (self.argument(elements, which) for which in (1, 2))
            if np.isfinite(gap := (chosen - otherwise).constant).all():
                return self.argument(elements) * gap + otherwise
        if op.kind not in ARITHMETIC:
            return LinearSum({elements: 1.0})
        parts = [self.operand(operand, op.shape, elements.positions) for operand in op.operands]
        if op.kind is OpKind.SUM:
            return total(
                part * float(weight) for part, weight in zip(parts, op.attributes.weights, strict=True)
            )
        if op.kind is OpKind.NORM:
            return parts[0] * parts[1].constant + parts[2]
        left, right = parts
        if left.terms and right.terms:
            return LinearSum({elements: 1.0})
        return left * right.constant if left.terms else right * left.constant

    def operand(self, operand: TracedTensor, shape: Shape, positions: Positions) -> LinearSum:
        """`positions` of the operand, once it is broadcast to `shape`."""
        if operand.labels is None:
            assert operand.value is not None
            return LinearSum(constant=values_at(operand.value, shape, positions))
        if operand.shape == shape and (source := self.program.producer(operand)):  # the usual case
            return self.expand(Elements(source, positions))
        labels = operand.labels.take(positions.before_broadcast(operand.shape, shape))
        return total(
            self.expand(elements) if mask is None else self.expand(elements) * mask.astype(float)
            for elements, mask in self.program.parts(labels)
        )

    def argument(self, elements: Elements, which: int = 0) -> LinearSum:
        """What an element-wise operation is applied to."""
        return self.operand(elements.op.operands[which], elements.op.shape, elements.positions)


def values_at(values: np.ndarray, shape: Shape, positions: Positions) -> Weight:
    if values.size == 1:
        return float(values.flat[0])
    if positions.count != prod(shape) or positions.scattered is not None or values.size == positions.count:
        return _picked(values, shape, positions)
    # A batch norm's scale, spread over a whole map, would take that memory again at every step.
    key = values.tobytes(), values.shape, shape
    if (shared := _spread.get(key)) is not None:
        return shared
    if isinstance(found := _picked(values, shape, positions), np.ndarray):
        _spread[key] = found
    return found


def _picked(values: np.ndarray, shape: Shape, positions: Positions) -> Weight:
    if positions.scattered is None:
        # A run that covers whole trailing axes is a slice of the broadcast: no index is needed.
        for axis in range(len(shape)):
            if prod(shape[axis:]) == positions.count and positions.start % positions.count == 0:
                row = np.unravel_index(positions.start // positions.count, shape[:axis])
                return simplest(np.broadcast_to(values, shape)[row].ravel())
    return simplest(positions.before_broadcast(values.shape, shape).pick(values.ravel()))
