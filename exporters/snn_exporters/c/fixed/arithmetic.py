"""Writes integer formulas. Each value's range is tracked, and it saturates wherever 32 bits could fail."""

from dataclasses import replace
from math import floor, log2

import numpy as np

from snn_deploy import ir
from snn_deploy.ir.formula import Formula, Instruction
from snn_exporters.c.fixed.formats import INT32_MAX, LIMIT, Held
from snn_exporters.c.program import short

MAX_SHIFT = 62
COMMON_SHIFT_RANGE = 2**37  # up to here, 31-bit factors with one shift err by at most 64 steps


class Arithmetic:
    """The instructions and constants of one node, whose shape has `rank` axes."""

    def __init__(self, node: str, rank: int) -> None:
        self._node, self._rank, self._names = node, rank, ir.Names()
        self.constants: dict[str, np.ndarray] = {}
        self.instructions: list[Instruction] = []

    def formula(self, arguments: tuple[str, ...], result: Held) -> Formula:
        return Formula(
            arguments=arguments,
            constants=self.constants,
            instructions=tuple(self.instructions),
            result=result.name,
        )

    def constant(self, label: str, values: np.ndarray | int, scale: float = 1.0, whole: bool = False) -> Held:
        array = np.asarray(values, np.int64)
        name = self._fresh(label)
        self.constants[name] = array.reshape((1,) * (self._rank + 1 - array.ndim) + array.shape)
        return Held(name, scale, int(array.min()), int(array.max()), whole)

    def emit(self, label: str, function: str, low: int, high: int, *operands: Held | int) -> Held:
        """The result is in the format of the last operand that is not a plain number."""
        assert max(-low, high) <= INT32_MAX, "an operand was not saturated"
        names = [(self.constant("k", x) if isinstance(x, int) else x).name for x in operands]
        self.instructions.append(Instruction(name := self._fresh(label), function, tuple(names)))
        like = next(x for x in reversed(operands) if isinstance(x, Held))
        return replace(like, name=name, low=low, high=high)

    def clamped(self, x: Held, low: int = -LIMIT, high: int = LIMIT - 1) -> Held:
        if low <= x.low and x.high <= high:
            return x
        ends = (min(max(end, low), high) for end in (x.low, x.high))
        return self.emit(f"{short(x.name)} held", "clamp", next(ends), next(ends), x, low, high)

    def added(self, label: str, a: Held, b: Held, subtract: bool = False) -> Held:
        if a.magnitude + b.magnitude > INT32_MAX:
            a, b = self.clamped(a), self.clamped(b)
        if subtract:
            return self.emit(label, "sub", a.low - b.high, a.high - b.low, a, b)
        return self.emit(label, "add", a.low + b.low, a.high + b.high, a, b)

    def multiplied(self, label: str, a: Held, b: Held, shift: int = 0) -> Held:
        """a b / 2^shift, rounded, and saturated if it could pass the limit of states."""
        half = 1 << shift >> 1
        corners = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
        low, high = (min(corners) + half) >> shift, (max(corners) + half) >> shift
        if max(map(abs, corners)) + half > INT32_MAX:
            if max(-low, high) <= INT32_MAX:
                return self.emit(label, "scale", low, high, a, b, shift)
            return self.emit(label, "scale_clamp", -LIMIT, LIMIT - 1, a, b, shift)
        product = a if b.low == b.high == 1 else self.emit(label, "mul", min(corners), max(corners), a, b)
        if not shift:
            return product
        biased = self.emit(label, "add", product.low + half, product.high + half, product, half)
        return self.emit(label, "shift", low, high, biased, shift)

    def factor(self, label: str, ratio: np.ndarray | float, x: Held) -> tuple[Held, float]:
        """`ratio`, to multiply `x` by, as integers whose scale is a power of two; and their error."""
        largest = float(np.abs(ratio).max())
        shift = min(max(floor(log2(INT32_MAX / largest)), 0), MAX_SHIFT) if largest else 0
        if x.magnitude <= 1:  # a spike needs no bits below the result's
            shift = 0
        error = 0.5 / 2**shift
        integers = np.rint(np.clip(np.multiply(ratio, 2.0**shift), -INT32_MAX, INT32_MAX)).astype(np.int64)
        while shift and not (integers & 1).any():
            integers, shift = integers >> 1, shift - 1
        return self.constant(label, integers, 2.0**shift), error

    def times(self, label: str, x: Held, factor: Held) -> Held:
        return self.multiplied(label, x, factor, int(log2(factor.single_scale)))

    def rescaled(self, x: Held, scale: float, whole: bool = False) -> tuple[Held, float]:
        """`x` at another scale, and the most that rounding changes it by, in the model's units."""
        if np.all(x.scale == scale):
            return replace(x, scale=scale, whole=whole), 0.0
        ratio = scale / x.scale
        if isinstance(ratio, np.ndarray) and x.magnitude * ratio.max() > COMMON_SHIFT_RANGE:
            return self._rescaled_by_channel(x, scale, ratio)
        factor, error = self.factor("factor", ratio, x)
        result = replace(self.times(f"{short(x.name)} scaled", x, factor), scale=scale, whole=whole)
        return result, (0.5 + x.magnitude * error) / scale

    def _rescaled_by_channel(self, x: Held, scale: float, ratio: np.ndarray) -> tuple[Held, float]:
        """With a shift for each channel, which is slower, lest a huge one take the bits of the others."""
        shifts = np.clip(np.floor(np.log2(INT32_MAX / ratio)), 0, MAX_SHIFT)
        factors = np.rint(np.minimum(ratio * 2**shifts, INT32_MAX))
        operands = x, self.constant("factor", factors), self.constant("shift", shifts)
        result = self.emit(f"{short(x.name)} scaled", "scale_clamp", -LIMIT, LIMIT - 1, *operands)
        return replace(result, scale=scale), 1 / scale

    def _fresh(self, label: str) -> str:
        return f"{self._node}:integer:{self._names.fresh(label)}"
