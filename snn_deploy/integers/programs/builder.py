"""Builds integer formulas. It tracks each value's range, and saturates wherever a word could overflow."""

from dataclasses import replace
from math import floor, log2

import numpy as np

from snn_deploy import ir
from snn_deploy.integers.programs.formats import WORD_MAX, FixedPoint
from snn_deploy.ir.formula import Formula, Instruction
from snn_deploy.program.nodes import local_name
from snn_deploy.program.widths import Widths

MAX_SHIFT = 62
COMMON_SHIFT_RANGE = 2**37  # up to here, 31-bit factors with one shift err by at most 64 integer steps


class IntegerFormulaBuilder:
    """Collects the instructions and constants of one node. A `label` becomes a printed variable's name."""

    def __init__(self, node: ir.Node, widths: Widths) -> None:
        self._node, self._names, self._state_range = node, ir.Names(), widths.state_range
        self.constants: dict[str, np.ndarray] = {}
        self.instructions: list[Instruction] = []

    def formula(self, arguments: tuple[str, ...], result: FixedPoint) -> Formula:
        return Formula(
            arguments=arguments,
            constants=self.constants,
            instructions=tuple(self.instructions),
            result=result.name,
        )

    def constant(
        self, label: str, values: np.ndarray | int, scale: float = 1.0, whole: bool = False
    ) -> FixedPoint:
        array, name = np.asarray(values, np.int64), self._fresh(label)
        missing_axes = 1 + len(self._node.shape) - array.ndim
        self.constants[name] = array.reshape((1,) * missing_axes + array.shape)
        return FixedPoint(name, scale, int(array.min()), int(array.max()), whole)

    def emit(self, label: str, function: str, low: int, high: int, *operands: FixedPoint | int) -> FixedPoint:
        """Add an instruction whose result lies in [low, high], at the scale of its last `FixedPoint`."""
        assert max(-low, high) <= WORD_MAX, "an operand was not saturated"
        names = tuple((self.constant("k", x) if isinstance(x, int) else x).name for x in operands)
        result = self._fresh(label)
        self.instructions.append(Instruction(result, function, names))
        like = next(x for x in reversed(operands) if isinstance(x, FixedPoint))
        return replace(like, name=result, low=low, high=high)

    def clamped(self, x: FixedPoint, within: tuple[int, int] | None = None) -> FixedPoint:
        """By default, within the range of a state."""
        low, high = within or self._state_range
        if low <= x.low and x.high <= high:
            return x
        least, most = (min(max(end, low), high) for end in (x.low, x.high))
        return self.emit(f"{local_name(x.name)} held", "clamp", least, most, x, low, high)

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
            if max(-low, high) <= WORD_MAX:
                return self.emit(label, "scale", low, high, a, b, shift)
            return self.emit(label, "scale_clamp", *self._state_range, a, b, shift)
        product = a if b.low == b.high == 1 else self.emit(label, "mul", least, most, a, b)
        if not shift:
            return product
        biased = self.emit(label, "add", product.low + half, product.high + half, product, half)
        return self.shifted(label, biased, shift)

    def factor(self, label: str, ratio: np.ndarray | float, x: FixedPoint) -> tuple[FixedPoint, float]:
        """A constant that multiplies `x` by `ratio`, with a power of two for its scale; and its error."""
        largest = float(np.abs(ratio).max())
        shift = 0
        if largest and x.magnitude > 1:  # times a spike, any fraction would be rounded away
            shift = min(max(floor(log2(WORD_MAX / largest)), 0), MAX_SHIFT)
        error = 0.5 / 2**shift
        integers = np.rint(np.clip(np.multiply(ratio, 2.0**shift), -WORD_MAX, WORD_MAX)).astype(np.int64)
        while shift and not (integers & 1).any():  # a smaller factor may spare a 64-bit product
            integers, shift = integers >> 1, shift - 1
        return self.constant(label, integers, 2.0**shift), error

    def times(self, label: str, x: FixedPoint, factor: FixedPoint) -> FixedPoint:
        return self.multiplied(label, x, factor, int(log2(factor.single_scale)))

    def rescaled(self, x: FixedPoint, scale: float, whole: bool = False) -> tuple[FixedPoint, float]:
        """`x` at another scale, and the most that rounding changes it by, in the model's units."""
        if np.all(x.scale == scale):
            return replace(x, scale=scale, whole=whole), 0.0
        label, ratio = f"{local_name(x.name)} scaled", scale / x.scale
        if isinstance(ratio, np.ndarray) and x.magnitude * ratio.max() > COMMON_SHIFT_RANGE:
            return replace(self._times_by_channel(label, x, ratio), scale=scale), 1 / scale
        factor, error = self.factor("factor", ratio, x)
        result = replace(self.times(label, x, factor), scale=scale, whole=whole)
        return result, (0.5 + x.magnitude * error) / scale

    def _times_by_channel(self, label: str, x: FixedPoint, ratio: np.ndarray) -> FixedPoint:
        """A shift for each channel is slower, but keeps one huge ratio from taking the others' precision."""
        shifts = np.clip(np.floor(np.log2(WORD_MAX / ratio)), 0, MAX_SHIFT)
        factors = np.rint(np.minimum(ratio * 2**shifts, WORD_MAX))
        operands = x, self.constant("factor", factors), self.constant("shift", shifts)
        return self.emit(label, "scale_clamp", *self._state_range, *operands)

    def _fresh(self, label: str) -> str:
        return f"{self._node.name}:integer:{self._names.fresh(label)}"
