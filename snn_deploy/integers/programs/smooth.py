"""Smooth functions in integers: a straight line between two entries of a table.

A line over a segment of length h is off by at most h² / 8 times the second derivative, hence each bound.
"""

from collections.abc import Callable
from dataclasses import replace
from math import ceil, e, floor, log, log2
from typing import NamedTuple

import numpy as np

from snn_deploy.integers.programs.builder import IntegerFormulaBuilder
from snn_deploy.integers.programs.formats import FixedPoint
from snn_deploy.program.tables import ONE, SEGMENTS, TABLES, TANH_END, TANH_SEGMENTS

FRACTION_BITS = 16  # of a place between two entries
ONE_BITS = int(log2(ONE))
UNIT = SEGMENTS << FRACTION_BITS  # the place of 1 in exp_table and log_table
UNIT_BITS = int(log2(UNIT))
LEAST_POWER = -2  # of two; any less is rounded to zero anyway


class Smooth(NamedTuple):
    """`build` gives the function of x at a scale. The rest is its error, beside that scale's rounding."""

    build: Callable[[IntegerFormulaBuilder, FixedPoint, float], FixedPoint]
    absolute: float = 0.0
    relative: float = 0.0


def _interpolated(builder: IntegerFormulaBuilder, table: str, place: FixedPoint) -> FixedPoint:
    """`place` has `FRACTION_BITS`, and lies before the last entry."""
    entries, mask = TABLES[table], (1 << FRACTION_BITS) - 1
    least, most = int(entries[0]), int(entries[-1])
    index = builder.shifted("index", place, FRACTION_BITS)
    following = builder.emit("next", "add", index.low + 1, index.high + 1, index, 1)
    below, above = (builder.emit("entry", table, least, most, each) for each in (index, following))
    rise = builder.emit("rise", "sub", 0, int(np.diff(entries).max()), above, below)
    part = builder.multiplied(
        "part", rise, builder.emit("fraction", "and", 0, mask, place, mask), FRACTION_BITS
    )
    return replace(builder.emit("between", "add", least, most, below, part), scale=float(ONE), whole=False)


def _hyperbolic(builder: IntegerFormulaBuilder, x: FixedPoint) -> FixedPoint:
    end = TANH_SEGMENTS << FRACTION_BITS
    size = builder.at_most(builder.emit("size", "abs", 0, x.magnitude, x), ceil(TANH_END * x.single_scale))
    place = builder.at_most(builder.at_least(builder.rescaled(size, end / TANH_END)[0], 0), end - 1)
    y = _interpolated(builder, "tanh_table", place)
    negative, mirrored = (
        builder.emit("negative", "gt", 0, 1, 0, x),
        builder.emit("mirrored", "neg", -y.high, 0, y),
    )
    return builder.emit("tanh", "where", -y.high, y.high, negative, mirrored, y)


def _tanh(builder: IntegerFormulaBuilder, x: FixedPoint, scale: float) -> FixedPoint:
    return builder.rescaled(_hyperbolic(builder, x), scale)[0]


def _sigmoid(builder: IntegerFormulaBuilder, x: FixedPoint, scale: float) -> FixedPoint:
    """(1 + tanh(x / 2)) / 2. Halving is a change of scale."""
    y = _hyperbolic(builder, replace(x, scale=2 * x.scale))
    raised = builder.emit("sigmoid", "add", y.low + ONE, y.high + ONE, y, ONE)
    return builder.rescaled(replace(raised, scale=2.0 * ONE), scale)[0]


def _exp(builder: IntegerFormulaBuilder, x: FixedPoint, scale: float) -> FixedPoint:
    """It is 2^t, for t = x log2(e) + log2(scale): the table takes t's fraction, and a shift the rest."""
    offset = int(log2(scale))
    x = builder.at_least(x, floor((LEAST_POWER - offset) * log(2) * x.single_scale))
    power = builder.rescaled(replace(x, scale=x.scale / log2(e)), UNIT)[0]
    power = builder.at_least(
        builder.added("power", power, builder.constant("k", offset * UNIT)), LEAST_POWER * UNIT
    )
    power = builder.clamped(power, (LEAST_POWER * UNIT, (ONE_BITS + 1) * UNIT - 1))
    leading = _interpolated(builder, "exp_table", builder.emit("place", "and", 0, UNIT - 1, power, UNIT - 1))
    whole = builder.shifted("exponent", power, UNIT_BITS)
    bits = builder.emit("bits", "sub", ONE_BITS - whole.high, ONE_BITS - whole.low, ONE_BITS, whole)
    twice = builder.emit("twice", "add", 2 * leading.low, 2 * leading.high, leading, leading)
    twice = builder.emit("twice", "shift", twice.low >> bits.high, twice.high >> bits.low, twice, bits)
    # To the nearest: in a softmax, the floors of many small terms would add up.
    y = builder.shifted("exp", builder.emit("exp", "add", twice.low + 1, twice.high + 1, twice, 1), 1)
    return replace(y, scale=scale, whole=False)


def _log(builder: IntegerFormulaBuilder, x: FixedPoint, scale: float) -> FixedPoint:
    """x is doubled until it lies from `ONE` to twice that. One that is not positive counts as one step."""
    power = builder.constant("k", (ONE_BITS - int(log2(x.single_scale))) * UNIT)
    x = builder.clamped(builder.at_least(x, 1), (1, 2 * ONE - 1))
    for bits in (16, 8, 4, 2, 1):
        small = builder.emit("small", "gt", 0, 1, 2 * ONE >> bits, x)
        factor = builder.emit("doubling", "where", 1, 1 << bits, small, 1 << bits, 1)
        x = builder.emit("doubled", "mul", 2 * ONE >> bits, 2 * ONE - 1, x, factor)
        power = builder.added(
            "power", power, builder.emit("less", "where", -bits * UNIT, 0, small, -bits * UNIT, 0)
        )
    place = builder.shifted("place", builder.emit("excess", "sub", 0, ONE - 1, x, ONE), ONE_BITS - UNIT_BITS)
    fraction = builder.rescaled(_interpolated(builder, "log_table", place), UNIT)[0]
    return builder.rescaled(replace(builder.added("log", power, fraction), scale=UNIT / log(2)), scale)[0]


SMOOTH = {
    "exp": Smooth(_exp, relative=2e-5),
    "log": Smooth(_log, absolute=4e-5),
    "sigmoid": Smooth(_sigmoid, absolute=5e-5),
    "tanh": Smooth(_tanh, absolute=1e-4),
}
