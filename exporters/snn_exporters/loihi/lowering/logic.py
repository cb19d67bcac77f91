"""Maxima and products of whole numbers, from neurons without memory.

A number from 0 to n becomes n neurons, of which the k-th fires if the number passes k. A maximum is then an
OR for each k, a product an AND for each pair, and the result is the sum of those spikes.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import isfinite, prod
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import csr_array

from snn_deploy import ir
from snn_deploy.ir.bounds import Bounds
from snn_deploy.ir.functions import FUNCTIONS
from snn_exporters.synapses import sums
from snn_exporters.synapses.kernel import Kernel
from snn_exporters.synapses.layers import as_map
from snn_exporters.synapses.maps import ELSEWHERE, Inexpressible, Map
from snn_exporters.synapses.sums import SpikeSum

MAX_LEVELS = 255  # neurons for each element

Fire = Callable[[SpikeSum], SpikeSum]
"""Adds neurons that fire where the value is above zero, and gives their spikes."""


def extreme(
    node: ir.MaxPool | ir.Reduce, value: SpikeSum, bounds: Bounds, fire: Fire, steps: int
) -> SpikeSum:
    """A maximum counts the levels that some input passes. A minimum is that of the negated input."""
    if isinstance(node, ir.Reduce) and node.reduction is ir.Reduction.MIN:
        largest = replace(node, reduction=ir.Reduction.MAX)
        return _linear([(-1, extreme(largest, _linear([(-1, value)]), bounds.negated(), fire, steps))])
    if not bounds.whole:
        raise Inexpressible(
            "takes the maximum of values that are not whole numbers, and a LIF neuron sends one bit. Pool "
            "right after a neuron, use average pooling, pass --approximate, or use --target c or onnx."
        )
    count = _checked(_levels(bounds))
    value, shape = _linear([(1, value)], -bounds.low), node.shape
    if len(shape) == 1:
        value, shape = _reshaped(value, (1, -1)), (1, 1)
    stacked = (shape[0] * count, *shape[1:])
    if isinstance(node, ir.MaxPool):
        total: ir.Node = ir.AvgPool(**vars(replace(node, shape=stacked)), divisor=np.ones(1, np.float32))
    else:
        total = replace(node, shape=stacked, reduction=ir.Reduction.SUM)
    levels = value if count == 1 else fire(_less_each_level(value, count))
    result = _summed(fire(sums.through(total, [levels], steps)), count)
    return _reshaped(_linear([(1, result)], bounds.low), node.shape)


def product(given: Sequence[SpikeSum], bounds: Sequence[Bounds], fire: Fire) -> SpikeSum:
    if not all(each.whole for each in bounds):
        raise Inexpressible(
            f"multiplies values that are not whole numbers, and a LIF neuron sends one bit. {ELSEWHERE}"
        )
    (a, of_a), (b, of_b) = sorted(zip(given, bounds, strict=True), key=lambda pair: -_levels(pair[1]))
    _checked(_levels(of_a) * _levels(of_b))
    many, few = int(_levels(of_a)), int(_levels(of_b))
    a, b = _linear([(1, a)], -of_a.low), _linear([(1, b)], -of_b.low)
    # For each level of b: a where b passes it, and at most zero elsewhere. Counting those gives a times b.
    gates = b if few == 1 else fire(_less_each_level(b, few))
    gated = _linear([(1, _repeated(a, few)), (many, gates)], -many)
    result = _summed(fire(_less_each_level(gated, many)), many * few)
    return _linear([(1, result), (of_b.low, a), (of_a.low, b)], of_a.low * of_b.low)


class _Number(NamedTuple):
    value: SpikeSum
    bounds: Bounds

    def minus(self, other: "_Number") -> "_Number":
        return _Number(
            _linear([(1, self.value), (-1, other.value)]), self.bounds.plus(other.bounds.negated())
        )


def formula(
    node: ir.Elementwise, given: Sequence[SpikeSum], bounds: Sequence[Bounds], fire: Fire, steps: int
) -> SpikeSum:
    """Sums of any values, and what maxima and products make of whole numbers."""
    known = dict(zip(node.formula.arguments, map(_Number, given, bounds), strict=True))
    for name, values in node.formula.constants.items():
        rows = np.clip(np.arange(steps if len(values) > 1 else 1) - node.lag, 0, len(values) - 1)
        constant = np.broadcast_to(values[rows], (len(rows), *node.shape))
        known[name] = _Number(SpikeSum((), constant), Bounds.of(values))

    def apply(function: str, operands: list[_Number]) -> _Number:
        if (value := _function(function, operands, fire)) is None:
            raise Inexpressible(
                f"{node.words}; this target has only sums, and the maxima and products of whole "
                f"numbers. {ELSEWHERE}"
            )
        return _Number(value, FUNCTIONS[function].bounds(*(each.bounds for each in operands)))

    return node.formula.run(known, apply)[node.formula.result].value


def _function(function: str, operands: list[_Number], fire: Fire) -> SpikeSum | None:
    """None if there is no construction for it."""
    a, b = operands[0], operands[-1]
    match function:
        case "add" | "sub":
            return _linear([(1, a.value), (1 if function == "add" else -1, b.value)])
        case "neg":
            return _linear([(-1, a.value)])
        case "mul" | "div" if _is_constant(b.value):
            [factor] = b.value.constant
            return sums.times(a.value, factor if function == "mul" else 1 / factor)
        case "mul" if _is_constant(a.value):
            return sums.times(b.value, a.value.constant[0])
        case _ if not all(each.bounds.whole for each in operands):
            return None
        case "mul":
            return product([a.value, b.value], [a.bounds, b.bounds], fire)
        case "where":
            change = operands[1].minus(b)
            return _linear(
                [(1, b.value), (1, product([a.value, change.value], [a.bounds, change.bounds], fire))]
            )
        case "max":
            return _linear([(1, b.value), (1, _positive_part(a.minus(b), fire))])
        case "min":
            return _linear([(1, a.value), (-1, _positive_part(a.minus(b), fire))])
        case "abs":
            return _linear([(2, _positive_part(a, fire)), (-1, a.value)])
    return None


def _is_constant(value: SpikeSum) -> bool:
    return not value.terms and len(value.constant) == 1


def _positive_part(number: _Number, fire: Fire) -> SpikeSum:
    count = _checked(max(number.bounds.high, 1))
    return _summed(fire(_less_each_level(number.value, count)), count)


def _levels(bounds: Bounds) -> float:
    return max(bounds.high - bounds.low, 1)


def _checked(levels: float) -> int:
    if levels > MAX_LEVELS:
        needs = f"{levels:,.0f} neurons" if isfinite(levels) else "an unbounded number of neurons"
        raise Inexpressible(
            f"needs {needs} for each element, one for each value that it can take; the limit is "
            f"{MAX_LEVELS}. Put it right after a neuron, clip the event counts, or use --target c or onnx."
        )
    return int(levels)


def _linear(parts: Sequence[tuple[float, SpikeSum]], offset: np.ndarray | float = 0) -> SpikeSum:
    """The sum of each factor times its value, plus `offset`."""
    parts = [(factor, value) for factor, value in parts if factor]
    terms = (term for factor, value in parts for term in sums.times(value, factor).terms)
    constant = sum(factor * value.constant for factor, value in parts) + offset
    return SpikeSum(sums.merged(terms), np.asarray(constant, np.float32))


def _reshaped(value: SpikeSum, shape: ir.Shape) -> SpikeSum:
    return SpikeSum(value.terms, value.constant.reshape(len(value.constant), *shape))


def _less_each_level(value: SpikeSum, count: int) -> SpikeSum:
    """x - k for each k below `count`, as neighbours on the first axis."""
    levels = np.tile(np.arange(count), value.shape[0]).reshape(-1, *[1] * (len(value.shape) - 1))
    return _linear([(1, _repeated(value, count))], -levels)


def _repeated(value: SpikeSum, count: int) -> SpikeSum:
    if count == 1:
        return value
    terms = sums.weighted(value.terms, _fan(value.shape, count, 1))
    return SpikeSum(tuple(terms), value.constant.repeat(count, axis=1))


def _summed(spikes: SpikeSum, count: int) -> SpikeSum:
    """The sum of each `count` neighbours on the first axis."""
    if count == 1:
        return spikes
    shape = (spikes.shape[0] // count, *spikes.shape[1:])
    return SpikeSum(tuple(sums.weighted(spikes.terms, _fan(shape, 1, count))), sums.zero(shape).constant)


def _fan(shape: ir.Shape, outputs: int, inputs: int) -> Map:
    """For each channel of `shape`, weights of 1 from that many inputs to that many outputs."""
    channels, *plane = shape
    if len(shape) not in (2, 3):
        block = sparse.kron(np.ones((outputs, inputs), np.float32), sparse.eye(prod(plane)), "csr")
        return csr_array(sparse.kron(sparse.eye(channels), block, "csr"), dtype=np.float32)
    return Kernel(
        weight=np.ones((channels * outputs, inputs, 1, 1), np.float32),
        input_shape=as_map((channels * inputs, *plane)),
        output_shape=as_map((channels * outputs, *plane)),
        groups=channels,
    )
