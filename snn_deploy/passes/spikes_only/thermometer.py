"""Maxima and products of signals with few levels, by way of a thermometer code.

With levels v[0] < v[1] < ..., bit k is a threshold between v[k] and v[k + 1], and

    x = v[0] + the sum over k of (v[k + 1] - v[k]) bit[k].

For the levels 0, 1, 2, 3, the value 2 has the bits 1, 1, 0.
"""

from math import isfinite, prod

import numpy as np

from snn_deploy import ir
from snn_deploy.passes.spikes_only.builder import Limits, Operand, ThresholdBuilder, Unbuildable
from snn_deploy.passes.spikes_only.levels import Levels, are_whole, midpoints

_OTHER_POOLS = (
    " Pool right after a neuron, use average pooling, or pass --approximate to move the pool behind its "
    "neuron."
)


def extreme(
    builder: ThresholdBuilder, layer: ir.MaxPool | ir.Reduce, value: Operand, levels: Levels
) -> Operand:
    """A maximum is an OR of each bit over the window. A minimum is minus the maximum of the negated input."""
    [known] = _required(builder.limits, "takes the maximum of", _OTHER_POOLS, levels)
    if isinstance(layer, ir.Reduce) and layer.reduction is ir.Reduction.MIN:
        return builder.scaled(_maximum(builder, layer, builder.scaled(value, -1), -known[::-1]), -1)
    return _maximum(builder, layer, value, known)


def product(builder: ThresholdBuilder, values: list[Operand], levels: list[Levels]) -> Operand:
    """Only y, the factor with fewer levels, is taken apart, so a product with spikes is one threshold deep.

    Where a bit of y is 1, x meets its thresholds as it is; where it is 0, x is pushed below them all. So each
    of those thresholds is an AND of a bit of x and a bit of y. With a and b as the lowest levels,

        x y = (x - a)(y - b) + b (x - a) + a (y - b) + a b.
    """
    known = _required(builder.limits, "multiplies", "", *levels)
    (x, x_levels), (y, y_levels) = sorted(zip(values, known, strict=True), key=lambda pair: -len(pair[1]))
    a, b, span = x_levels[0], y_levels[0], x_levels[-1] - x_levels[0]
    ands = []
    for bits in _bits(builder, y, y_levels):
        copies = builder.repeated(x, bits.shape[0] // x.shape[0])
        gated = builder.sum(copies, builder.scaled(bits.plus(-1), span))
        ands += builder.above(gated, list(midpoints(x_levels)))
    heights = np.outer(np.diff(y_levels), np.diff(x_levels)).ravel()
    terms = builder.weighted_sum(ands, list(heights)), builder.scaled(x.plus(-a), b)
    return builder.sum(*terms, builder.scaled(y.plus(-b), a)).plus(a * b)


def positive_part(builder: ThresholdBuilder, value: Operand, largest: float) -> Operand:
    """max(x, 0) of a whole number, which is how many of 0, 1, 2... it passes."""
    check_count(builder.limits, count := max(largest, 1))
    places = [whole + 0.5 for whole in range(int(count))]
    return builder.weighted_sum(builder.above(value, places), [1] * len(places))


def check_count(limits: Limits, neurons: float) -> None:
    if neurons > limits.most_neurons:
        needs = f"{neurons:,.0f} neurons" if isfinite(neurons) else "an unbounded number of neurons"
        raise Unbuildable(
            f"needs {needs} for each element, one for each value that it can take; the limit is "
            f"{limits.most_neurons:,}. Put it right after a neuron, or clip the event counts."
        )


def _required(limits: Limits, action: str, cure: str, *operands: Levels) -> list[np.ndarray]:
    """The operands' levels, at least two of each, or a refusal. `action` continues the layer's path."""
    known = [each if len(each) > 1 else np.append(each, each + 1) for each in operands if each is not None]
    if len(known) < len(operands):
        kind = "not whole numbers of a small range" if limits.whole_numbers else "analog or unbounded"
        raise Unbuildable(
            f"{action} values that are {kind}. A neuron sends one bit, so each possible value needs one, and "
            f"the limit is {limits.most_neurons:,}.{cure}"
        )
    check_count(limits, prod(len(each) - 1 for each in known))
    return known


def _bits(builder: ThresholdBuilder, value: Operand, levels: np.ndarray) -> list[Operand]:
    is_a_bit_already = are_whole(levels) and levels[-1] - levels[0] == 1
    return [value.plus(-levels[0])] if is_a_bit_already else builder.above(value, list(midpoints(levels)))


def _maximum(
    builder: ThresholdBuilder, layer: ir.MaxPool | ir.Reduce, value: Operand, levels: np.ndarray
) -> Operand:
    if len(value.shape) == 1:  # bits are stacked on the first axis, which must not be the one that is reduced
        value = builder.add(ir.Reshape, [value], (1, *value.shape))
    counts = (_window_sums(builder, layer, bits) for bits in _bits(builder, value, levels))
    ors = [bit for count in counts for bit in builder.above(count, [0.5])]
    return builder.weighted_sum(ors, list(np.diff(levels))).plus(levels[0])


def _window_sums(builder: ThresholdBuilder, layer: ir.MaxPool | ir.Reduce, bits: Operand) -> Operand:
    if isinstance(layer, ir.Reduce):
        return builder.add(ir.Reduce, [bits], (*bits.shape[:-1], 1), reduction=ir.Reduction.SUM)
    shape = (bits.shape[0], *layer.shape[1:])
    window = {"kernel": layer.kernel, "stride": layer.stride, "padding": layer.padding}
    return builder.add(ir.AvgPool, [bits], shape, divisor=ir.per_element(1, shape), **window)
