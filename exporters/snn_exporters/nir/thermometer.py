"""Maxima, products and gates of signals with few levels, by way of a thermometer code.

With levels v[0] < v[1] < ..., bit k is a `Threshold` between v[k] and v[k + 1], and

    x = v[0] + the sum over k of (v[k + 1] - v[k]) bit[k].

A maximum is then an OR of each bit over the window, and a product is an AND of each pair of bits.
"""

from collections.abc import Callable
from itertools import product as pairs
from math import prod

import numpy as np

from snn_deploy.frontends.nir_reader.metadata import NodeRole
from snn_exporters.nir.builder import NirBuilder, Wire
from snn_exporters.nir.levels import BINARY, MAX_THRESHOLDS, Levels, midpoints
from snn_exporters.nir.valid import ValidLine
from snn_exporters.synapses.maps import Inexpressible


def required_levels(action: str, cure: str, *operands: Levels) -> list[np.ndarray]:
    """The operands' levels, or a refusal. `action` continues the layer's path, as in "multiplies"."""
    known = [each for each in operands if each is not None]
    if len(known) < len(operands):
        raise Inexpressible(
            f"{action} values that are analog or unbounded. NIR's non-linear nodes give only 0 or 1, so the "
            f"export needs a Threshold for each possible value, and allows {MAX_THRESHOLDS:,}. {cure}"
        )
    if (count := prod(len(each) - 1 for each in known)) > MAX_THRESHOLDS:
        raise Inexpressible(
            f"{action} values that need {count:,} thresholds; the limit is {MAX_THRESHOLDS:,}. {cure}"
        )
    return known


def above(valid: ValidLine, wire: Wire, threshold: np.ndarray | float) -> Wire:
    """1 where x > threshold. It is 0 before the present layer's first step, when the wire is 0."""
    layer, spikes = valid.builder.layer, valid.builder.threshold(wire, threshold, NodeRole.LEVEL)
    if layer.lag and np.any(threshold < 0):
        return valid.gate(spikes, valid.steps_of(layer))
    return spikes


def gated(valid: ValidLine, wire: Wire, levels: np.ndarray, steps: range) -> Wire:
    """The wire during `steps`, and zero at any other time, when it may hold any value."""
    builder = valid.builder
    if builder.is_bit(wire):
        return valid.gate(wire, steps)
    bits = [builder.threshold(wire, threshold, NodeRole.LEVEL) for threshold in midpoints(levels)]
    terms = _weighted(builder, [valid.gate(bit, steps) for bit in bits], levels)
    return valid.plus(builder.sum_or_zero(terms, wire), levels[0], steps)


def maximum(valid: ValidLine, wire: Wire, levels: np.ndarray, sum_pool: Callable[[Wire], Wire]) -> Wire:
    builder, bits = valid.builder, _bits(valid, wire, levels)
    any_in_window = [builder.threshold(sum_pool(bit), 0.5, NodeRole.MAX, main=len(bits) == 1) for bit in bits]
    if bits:
        total = builder.sum(_weighted(builder, any_in_window, levels))
    else:
        total = builder.scale(sum_pool(wire), 0)
    return valid.plus(total, levels[0], valid.steps_of(builder.layer))


def product(valid: ValidLine, wires: list[Wire], levels: list[np.ndarray]) -> Wire:
    """x y = a y + b (x - a) + (x - a)(y - b), where a and b are the lowest levels of x and y."""
    builder, (x, y), (x_levels, y_levels) = valid.builder, wires, levels
    x_bits, y_bits = _bits(valid, x, x_levels), _bits(valid, y, y_levels)
    single = len(x_bits) == len(y_bits) == 1
    heights = np.outer(np.diff(x_levels), np.diff(y_levels)).ravel()
    terms = [
        builder.times(builder.threshold(builder.sum(list(pair)), 1.5, NodeRole.AND, single), height)
        for pair, height in zip(pairs(x_bits, y_bits), heights, strict=True)
    ]
    if x_levels[0]:
        terms.append(builder.times(y, x_levels[0]))
    if y_levels[0] and x_bits:
        terms.append(builder.times(builder.sum(_weighted(builder, x_bits, x_levels)), y_levels[0]))
    return builder.sum_or_zero(terms, x)


def _bits(valid: ValidLine, wire: Wire, levels: np.ndarray) -> list[Wire]:
    if np.array_equal(levels, BINARY):
        return [wire]
    return [above(valid, wire, threshold) for threshold in midpoints(levels)]


def _weighted(builder: NirBuilder, bits: list[Wire], levels: np.ndarray) -> list[Wire]:
    return [builder.times(bit, height) for bit, height in zip(bits, np.diff(levels), strict=True)]
