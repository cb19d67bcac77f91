"""The functions of an integer formula as pipelined logic. Every result is exactly as wide as its range."""

from collections.abc import Callable
from functools import reduce

from snn_deploy import ir
from snn_exporters.verilog.emit.signals import MOST_DELAY, ONE, ZERO, Module, Net, constant, width_of

ADDER, GATE, SHIFTER = 1.0, 0.5, 2.0  # their delays

Range = tuple[int, int]


def range_of(bounds: ir.Bounds) -> Range:
    return int(bounds.low), int(bounds.high)


class Datapath:
    """Each method takes a label for its result. `saturations` are high where a clamp changes its value."""

    def __init__(self, module: Module) -> None:
        self._module = module
        self.saturations: list[Net] = []

    def apply(self, label: str, function: str, operands: list[Net], within: Range) -> Net:
        """One instruction, whose result is proved to lie `within` a range."""
        a, b, c, *_ = *operands, ZERO, ZERO
        rules: dict[str, Callable[[], Net]] = {
            "add": lambda: self.added(label, a, b, within),
            "sub": lambda: self._operated(label, "-", ADDER, within, a, b),
            "neg": lambda: self._negated(label, a),
            "abs": lambda: self.extreme(label, "max", a, self._negated("negated", a)),
            "sign": lambda: self._sign(label, a),
            "mul": lambda: self._multiplied(label, a, b),
            "and": lambda: self._operated(label, "&", GATE, within, a, b),
            "shift": lambda: self._shifted(label, a, b),
            "min": lambda: self.extreme(label, "min", a, b),
            "max": lambda: self.extreme(label, "max", a, b),
            "gt": lambda: self.compared(label, a, ">", b),
            "ge": lambda: self.compared(label, a, ">=", b),
            "eq": lambda: self.compared(label, a, "==", b),
            "where": lambda: self.chosen(label, a, b, c),
            "clamp": lambda: self._clamped(label, a, b, c),
            "scale": lambda: self._scaled(label, a, b, c),
            "scale_clamp": lambda: self._clamped(
                label, self._scaled("scaled", a, b, c), *map(constant, within)
            ),
        }
        return self.narrowed(label, rules[function](), within)

    def narrowed(self, label: str, x: Net, within: Range) -> Net:
        low, high = max(x.low, within[0]), min(x.high, within[1])
        if (width_of(low, high), low < 0) == (x.bits, x.signed):
            return x
        return self._logic(label, (low, high), 0, lambda bits, x: x.part(bits), x)

    def added(self, label: str, a: Net, b: Net, within: Range | None = None) -> Net:
        """Modulo the width of the range, so a partial sum may lie outside it."""
        if ZERO in (a, b):
            return b if a == ZERO else a
        return self._operated(label, "+", ADDER, within or (a.low + b.low, a.high + b.high), a, b)

    def compared(self, label: str, a: Net, sign: str, b: Net) -> Net:
        least, most = a.low - b.high, a.high - b.low
        surely = {">": least > 0, ">=": least >= 0, "==": least == most == 0}[sign]
        possibly = {">": most > 0, ">=": most >= 0, "==": least <= 0 <= most}[sign]
        bits = max(a.signed_bits, b.signed_bits)

        def text(_: int, a: Net, b: Net) -> str:
            return f"{a.as_signed(bits)} {sign} {b.as_signed(bits)}"

        return self._logic(label, (int(surely), int(possibly)), ADDER, text, a, b)

    def chosen(self, label: str, condition: Net, a: Net, b: Net) -> Net:
        if not condition.name or a == b:
            return a if condition.low else b

        def text(bits: int, condition: Net, a: Net, b: Net) -> str:
            return f"{'|' * (condition.bits > 1)}{condition.name} ? {a.part(bits)} : {b.part(bits)}"

        return self._logic(label, (min(a.low, b.low), max(a.high, b.high)), GATE, text, condition, a, b)

    def extreme(self, label: str, which: str, a: Net, b: Net) -> Net:
        is_greater = self.compared("is_greater", a, ">", b)
        return self.chosen(label, is_greater, *((a, b) if which == "max" else (b, a)))

    def both(self, label: str, a: Net, b: Net) -> Net:
        """Of two bits."""
        if not a.name or not b.name:
            return self.chosen(label, b, a, ZERO) if a.name else self.chosen(label, a, b, ZERO)
        return self._operated(label, "&", GATE, (0, 1), a, b)

    def any_of(self, label: str, bits: list[Net]) -> Net:
        if ONE in bits or not (named := [each for each in bits if each.name]):
            return constant(int(ONE in bits))
        if len(named) == 1:
            return named[0]
        return self._logic(label, (0, 1), GATE, lambda _, *given: " | ".join(x.name for x in given), *named)

    def sum_of(self, label: str, values: list[Net], within: Range) -> Net:
        return reduce(lambda a, b: self.added(label, a, b, within), values, ZERO)

    def bits_of(self, label: str, x: Net, start: int, bits: int) -> Net:
        """Without a sign."""
        if not x.name:
            return constant((x.low >> start) % (1 << bits))
        if (start, bits) == (0, x.bits) and not x.signed:
            return x
        return self._logic(label, (0, (1 << bits) - 1), 0, lambda bits, x: x.part(bits, start), x)

    def bit_at(self, label: str, word: Net, index: Net) -> Net:
        def text(_: int, word: Net, index: Net) -> str:
            return f"{word.name}[{index.part(width_of(0, word.bits - 1))}]"

        return self._logic(label, (0, 1), ADDER, text, word, index)

    def _logic(self, label: str, within: Range, delay: float, text: Callable[..., str], *given: Net) -> Net:
        """`text` takes the width of the result, and the operands as they are in its cycle."""
        if within[0] == within[1]:
            return constant(within[0])
        operands, cycle, total = self._module.aligned(delay, *given)
        return self._module.wire(label, *within, text(width_of(*within), *operands), cycle, total)

    def _operated(self, label: str, sign: str, delay: float, within: Range, a: Net, b: Net) -> Net:
        return self._logic(label, within, delay, lambda n, a, b: f"{a.part(n)} {sign} {b.part(n)}", a, b)

    def _negated(self, label: str, x: Net) -> Net:
        return self._operated(label, "-", ADDER, (-x.high, -x.low), ZERO, x)

    def _sign(self, label: str, x: Net) -> Net:
        if_not_positive = self.chosen(label, self.compared("negative", ZERO, ">", x), constant(-1), ZERO)
        return self.chosen(label, self.compared("positive", x, ">", ZERO), ONE, if_not_positive)

    def _multiplied(self, label: str, a: Net, b: Net) -> Net:
        """A spike only gates, and a constant with one or two bits only shifts and adds."""
        corners = [x * y for x in (a.low, a.high) for y in (b.low, b.high)]
        within = min(corners), max(corners)
        for x, factor in ((a, b), (b, a)):
            if factor.low >= 0 and factor.high <= 1:
                return self.chosen(label, factor, x, ZERO)
            if not factor.name and factor.low.bit_count() <= 2:
                size = abs(factor.low)
                parts = [self._raised(label, x, bit) for bit in range(size.bit_length()) if size >> bit & 1]
                total = self.sum_of(label, parts, (x.low * size, x.high * size))
                return total if factor.low > 0 else self._negated(label, total)
        self._module.multipliers += within[0] != within[1]

        def text(bits: int, *operands: Net) -> str:
            return " * ".join(x.as_signed(min(x.signed_bits, bits)) for x in operands)

        return self._logic(label, within, MOST_DELAY, text, a, b)

    def _raised(self, label: str, x: Net, by: int) -> Net:
        if not by:
            return x
        within = x.low << by, x.high << by
        return self._logic(label, within, 0, lambda bits, x: f"{{{x.part(bits - by)}, {by}'d0}}", x)

    def _shifted(self, label: str, x: Net, by: Net) -> Net:
        """Down, to the floor."""
        ends = [end >> count for end in (x.low, x.high) for count in (max(by.low, 0), by.high)]
        within = min(ends), max(ends)
        if not by.name:
            return self._logic(label, within, 0, lambda bits, x: x.part(bits, by.low), x)

        def text(bits: int, x: Net, by: Net) -> str:
            return f"{x.as_signed(bits)} >>> {by.name}"

        wide = self._logic("shifted", (-1 << x.signed_bits - 1, max(x.high, 0)), SHIFTER, text, x, by)
        return self.narrowed(label, wide, within)

    def _scaled(self, label: str, a: Net, b: Net, shift: Net) -> Net:
        """The product over 2^shift, with halves rounded up. One bit more than is kept decides that."""
        halves = self._shifted("halves", self._raised("doubled", self._multiplied("product", a, b), 1), shift)
        return self._shifted(label, self.added("rounded", halves, ONE), ONE)

    def _clamped(self, label: str, x: Net, low: Net, high: Net) -> Net:
        over, under = self.compared("over", x, ">", high), self.compared("under", low, ">", x)
        self.saturations += [over, under]
        held = self.chosen(label, over, high, self.chosen("raised", under, low, x))
        return self.narrowed(label, held, (min(low.low, held.high), max(high.high, held.low)))
