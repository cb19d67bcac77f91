"""Builds integer formulas. It tracks each value's range, and saturates wherever a word could overflow."""

from dataclasses import replace
from math import floor, log2
from typing import NamedTuple

import numpy as np

from snn_deploy import ir
from snn_deploy.integers.programs.formats import WORD_MAX, FixedPoint
from snn_deploy.ir.formula import Formula, Instruction
from snn_deploy.program.nodes import local_name
from snn_deploy.program.widths import WORD, Widths

MAX_SHIFT = 62
COMMON_SHIFT_RANGE = 2**37  # up to here, 31-bit factors with one shift err by at most 64 integer steps


class Factor(NamedTuple):
    """`value` is within `error` of the ratio that was asked for, and so a product within `steps_off`."""

    value: FixedPoint
    error: float | np.ndarray
    steps_off: float


class IntegerFormulaBuilder:
    """Collects the instructions and constants of one node. A `label` becomes a printed variable's name."""

    def __init__(self, node: ir.Node, widths: Widths) -> None:
        self._node, self._names, self._state_range = node, ir.Names(), widths.state_range
        self.constants: dict[str, np.ndarray] = {}
        self.instructions: list[Instruction] = []
        self.bounds: dict[str, ir.Bounds] = {}

    def formula(self, arguments: tuple[str, ...], result: FixedPoint) -> Formula:
        return Formula(
            arguments=arguments,
            constants=self.constants,
            instructions=tuple(self.instructions),
            result=result.name,
        )

    def constant(
        self, label: str, values: np.ndarray | int, scale: float | np.ndarray = 1.0, whole: bool = False
    ) -> FixedPoint:
        array, name = np.asarray(values, np.int64), self._fresh(label)
        missing_axes = 1 + len(self._node.shape) - array.ndim
        self.constants[name] = array.reshape((1,) * missing_axes + array.shape)
        self.bounds[name] = ir.Bounds(int(array.min()), int(array.max()), True)
        return FixedPoint(name, scale, int(array.min()), int(array.max()), whole)

    def emit(self, label: str, function: str, low: int, high: int, *operands: FixedPoint | int) -> FixedPoint:
        """Add an instruction whose result lies in [low, high], at the scale of its last `FixedPoint`."""
        assert max(-low, high) <= WORD_MAX, "an operand was not saturated"
        names = tuple((self.constant("k", x) if isinstance(x, int) else x).name for x in operands)
        result = self._fresh(label)
        self.instructions.append(Instruction(result, function, names))
        self.bounds[result] = ir.Bounds(low, high, True)
        like = next(x for x in reversed(operands) if isinstance(x, FixedPoint))
        return replace(like, name=result, low=low, high=high)

    def clamped(self, x: FixedPoint, within: tuple[int, int] | None = None) -> FixedPoint:
        """By default, within the range of a state."""
        low, high = within or self._state_range
        if low <= x.low and x.high <= high:
            return x
        least, most = (min(max(end, low), high) for end in (x.low, x.high))
        return self.emit(f"{local_name(x.name)} held", "clamp", least, most, x, low, high)

    def at_least(self, x: FixedPoint, least: int) -> FixedPoint:
        """Unlike a clamp, this and `at_most` do not count as saturation."""
        least = min(least, WORD_MAX)
        return x if least <= x.low else self.emit("limited", "max", least, max(x.high, least), x, least)

    def at_most(self, x: FixedPoint, most: int) -> FixedPoint:
        return x if x.high <= most else self.emit("limited", "min", min(x.low, most), most, x, most)

    def added(self, label: str, a: FixedPoint, b: FixedPoint, subtract: bool = False) -> FixedPoint:
        if a.magnitude + b.magnitude > WORD_MAX:
            a, b = self.clamped(a), self.clamped(b)
        if subtract:
            return self.emit(label, "sub", a.low - b.high, a.high - b.low, a, b)
        return self.emit(label, "add", a.low + b.low, a.high + b.high, a, b)

    def shifted(self, label: str, x: FixedPoint, bits: int) -> FixedPoint:
        """The floor of x / 2^bits."""
        return self.emit(label, "shift", x.low >> bits, x.high >> bits, x, bits)

    def multiplied(self, label: str, a: FixedPoint, b: FixedPoint, shift: int = 0) -> FixedPoint:
        """a b / 2^shift, rounded. It takes 64 bits, or saturates, only if the ranges call for that."""
        half = (1 << shift) // 2
        least, most = (int(end) for end in a.bounds.times(b.bounds)[:2])
        if max(-least, most) + half > WORD_MAX:
            low, high = (least + half) >> shift, (most + half) >> shift
            if max(-low, high) > WORD_MAX:
                return self.emit(label, "scale_clamp", *self._state_range, a, b, shift)
            if shift < WORD and a.magnitude * (up := 1 << WORD - shift) <= WORD_MAX:
                # The upper word of a product is one instruction on many cores.
                a, shift = self.emit(label, "mul", a.low * up, a.high * up, a, up), WORD
            return self.emit(label, "scale", low, high, a, b, shift)
        product = a if b.low == b.high == 1 else self.emit(label, "mul", least, most, a, b)
        if not shift:
            return product
        biased = self.emit(label, "add", product.low + half, product.high + half, product, half)
        return self.shifted(label, biased, shift)

    def factor(self, label: str, ratio: np.ndarray | float, x: FixedPoint) -> Factor:
        """A constant that multiplies `x` by `ratio`, with a power of two for its scale."""
        largest = float(np.abs(ratio).max())
        if np.size(ratio) > 1 and x.magnitude * largest > COMMON_SHIFT_RANGE and x.magnitude > 1:
            # A shift for each channel is slower, but keeps one huge ratio from taking the others' precision.
            shifts = np.floor(np.log2(WORD_MAX / np.maximum(np.abs(ratio), 2.0**-MAX_SHIFT)))
            scales = 2 ** np.clip(shifts, 0, MAX_SHIFT)
            return Factor(self.constant(label, _integers(ratio * scales), scales), 0.5 / scales, 0.5)
        finest = min(max(floor(log2(WORD_MAX / largest)), 0), WORD) if largest else 0
        enough = max(x.magnitude - 1, 0).bit_length()  # the factor's rounding then costs half a step at most
        shift = min(enough, finest) if _fits_a_word(x, largest, enough) or not enough else finest
        error, integers = 0.5 / 2**shift, _integers(np.multiply(ratio, 2.0**shift))
        short, spare = integers, 0
        while spare < shift and not (short & 1).any():
            short, spare = short >> 1, spare + 1
        if _fits_a_word(x, largest, shift - spare):  # which spares a 64-bit product
            integers, shift = short, shift - spare
        return Factor(self.constant(label, integers, 2.0**shift), error, x.magnitude * error)

    def times(self, label: str, x: FixedPoint, factor: FixedPoint) -> FixedPoint:
        if not factor.per_channel:
            return self.multiplied(label, x, factor, int(log2(factor.single_scale)))
        shifts = self.constant("shift", np.log2(factor.scale).round())
        return self.emit(label, "scale_clamp", *self._state_range, x, factor, shifts)

    def rescaled(
        self, x: FixedPoint, scale: float | np.ndarray, whole: bool = False
    ) -> tuple[FixedPoint, float | np.ndarray]:
        """`x` at another scale, and the most that rounding changes it by, in the model's units."""
        if np.all(x.scale == scale):
            return replace(x, scale=scale, whole=whole), 0.0
        factor = self.factor("factor", scale / x.scale, x)
        result = self.times(f"{local_name(x.name)} scaled", x, factor.value)
        return replace(result, scale=scale, whole=whole), (0.5 + factor.steps_off) / scale

    def _fresh(self, label: str) -> str:
        return f"{self._node.name}:integer:{self._names.fresh(label)}"


def _integers(values: np.ndarray) -> np.ndarray:
    return np.asarray(np.rint(np.clip(values, -WORD_MAX, WORD_MAX)), np.int64)


def _fits_a_word(x: FixedPoint, ratio: float, shift: int) -> bool:
    """Whether `x` times a factor of that size and shift does, with the half that rounds it."""
    return x.magnitude * round(ratio * 2**shift) + 2**shift // 2 <= WORD_MAX
