"""Emits formulas: neurons, cells and all other per-element arithmetic."""

import re
from collections.abc import Sequence
from dataclasses import replace
from math import ceil, prod

import numpy as np

from snn_deploy import ir
from snn_deploy.program import COPY, TABLES, Pointwise, local_name
from snn_exporters.c.emit.bits import WORD_BITS, repeating_words, terms_of
from snn_exporters.c.emit.function import CFunction, during
from snn_exporters.c.emit.kernels import Saturate
from snn_exporters.c.emit.memory import ArrayView, axis_order, strides_of
from snn_exporters.c.emit.rewrites import WORD_RANGE, uses_in, with_early_biases
from snn_exporters.c.emit.text import literal, narrowest, offset

# @name is a helper of the source file, and $name a function of libm.
EXPRESSIONS = {
    "add": "{0} + {1}",
    "sub": "{0} - {1}",
    "mul": "{0} * {1}",
    "div": "{0} / {1}",
    "neg": "-{0}",
    "abs": "{0} < 0 ? -{0} : {0}",
    "min": "@min({0}, {1})",
    "max": "@max({0}, {1})",
    "where": "{0} != 0 ? {1} : {2}",
    "gt": "{0} > {1} ? 1 : 0",
    "ge": "{0} >= {1} ? 1 : 0",
    "eq": "{0} == {1} ? 1 : 0",
    "sign": "({0} > 0) - ({0} < 0)",
    "trunc": "@trunc({0})",
    "floor": "@trunc({0}) - (@trunc({0}) > {0})",
    "ceil": "@trunc({0}) + (@trunc({0}) < {0})",
    "round": "@round({0})",
    "pow": "$powf({0}, {1})",
    "sigmoid": "1 / (1 + $expf(-{0}))",
    **{name: f"${name}f({{0}})" for name in ("sqrt", "exp", "log", "tanh", "erf", "sin", "cos", "atan")},
    # Only in integers.
    "and": "{0} & {1}",
    "shift": "{0} >> {1}",
    "clamp": "@clamp({0}, {1}, {2})",
    "scale": "@scale({0}, {1}, {2})",
    "scale_clamp": "@scale_clamp({0}, {1}, {2}, &lost)",
    **{name: f"@{name}({{0}})" for name in TABLES},
}
SIGNED_RANGES = {(f"({-(2 ** (bits - 1))})", str(2 ** (bits - 1) - 1)): bits for bits in range(2, WORD_BITS)}


def emit_pointwise(code: CFunction, node: Pointwise) -> None:
    """One loop over the elements."""
    elements = ElementCode(code, node)
    with code.each_element(node.shape, *elements.strides, independent=True) as offsets:
        elements.compute(offsets)
    elements.finish()


class ElementCode:
    """Declares what a formula needs, for a loop of the caller's. A `given` array is its only argument."""

    def __init__(self, code: CFunction, node: Pointwise, given: ArrayView | None = None) -> None:
        if code.program.integer:
            node = replace(node, formula=with_early_biases(node, code.program))
        self._code, self._node = code, node
        self._out, self._used = code.target(node.name), uses_in(node)
        self._products: dict[str, list[str]] = {}  # the factors of each that waits for its addition
        self._margins: dict[str, str] = {}  # by a comparison, a variable that is negative where it holds
        self._arrays, self._gates = ({node.formula.arguments[0]: given}, {}) if given else self._arguments()
        self._texts: dict[str, str] = {}  # by a name of the formula, its variable or literal in C
        for name, values in node.formula.constants.items():
            if name in self._used and values.size == 1:
                self._texts[name] = literal(values.astype(code.dtype).flat[0])
            elif name in self._used:
                self._arrays[name] = _constant(code, node, name, values)
        for name, values in node.initial.items():
            bounds = code.program.bounds.get(name) if code.program.integer else None
            dtype = narrowest(bounds.low, bounds.high) if bounds else code.dtype
            member = code.member(
                local_name(name), dtype, prod(node.shape), _initial(code, node, name, values)
            )
            self._arrays[name] = ArrayView(member, dtype, self._out.strides)
        self._instructions = [each for each in node.formula.instructions if each.result in self._used]
        self._saturates = any(each.function in ("clamp", "scale_clamp") for each in self._instructions)
        if self._saturates:
            code.line("int32_t lost = 0; /* to saturation */")

    @property
    def strides(self) -> list[tuple[int, ...]]:
        """Of each array that `compute` wants an offset into. The result's are first."""
        return [self._out.strides, *(view.strides for view in self._arrays.values())]

    def compute(self, offsets: Sequence[str]) -> None:
        code, texts = self._code, self._texts
        for (name, view), index in zip(self._arrays.items(), offsets[1:], strict=True):
            if name in self._used:
                texts[name] = _declared(
                    code, name, self._gates.get(name, "{}").format(code.read(view, index))
                )
        for instruction in self._instructions:
            if self._waits_for_addition(instruction):
                self._products[instruction.result] = [texts[name] for name in instruction.operands[:2]]
            else:
                texts[instruction.result] = self._computed(instruction)
        for name, value in self._node.updates.items():
            code.write(self._arrays[name], offsets[0], texts[value])
        code.write(self._out, offsets[0], texts[self._node.formula.result])

    def finish(self) -> None:
        if self._saturates:
            self._code.line("state->saturated |= lost;")

    def _arguments(self) -> tuple[dict[str, ArrayView], dict[str, str]]:
        """Each one's array and, if it has a window, the format of an expression that is zero outside it."""
        code, node, arrays, gates = self._code, self._node, {}, {}
        for argument, source in node.sources():
            if argument not in self._used:
                continue
            arrays[argument] = view = code.source(source, code.local("in"))
            if argument in node.windows:
                is_open = code.local("open")
                code.line(f"const int {is_open} = {during(node.windows[argument])};")
                # A mask is the quickest for spikes. Other values may be NaN, and a frame may be absent.
                is_bits = view.packed or (code.program.bounds[source].binary and view.dtype == np.uint8)
                gates[argument] = f"{{}} & {is_open}" if is_bits else f"{is_open} ? {{}} : 0"
        return arrays, gates

    def _waits_for_addition(self, instruction: ir.Instruction) -> bool:
        """Whether it is the upper word of a product, which one instruction can also add to a sum."""
        result, function, operands = instruction
        if function != "scale" or self._texts[operands[2]] != str(WORD_BITS) or self._used[result] > 1:
            return False
        additions = (each.operands for each in self._instructions if each.function == "add")
        return any(result in terms and self._products.keys().isdisjoint(terms) for terms in additions)

    def _computed(self, instruction: ir.Instruction) -> str:
        code, (result, function, operands) = self._code, instruction
        if not self._products.keys().isdisjoint(operands):
            other, product = sorted(operands, key=self._products.__contains__)
            arguments = ", ".join((self._texts[other], *self._products[product]))
            return _declared(code, result, f"{code.helper('plus_high_product')}({arguments})")
        given = [self._texts[name] for name in operands]
        if function == COPY:
            return given[0]
        if len(given) == 2 and given[0] == given[1]:  # compilers warn of x > x
            given[0] = _declared(code, result, given[0])
        variable = _declared(
            code, result, self._by_sign(instruction, given) or self._expression(function, given)
        )
        if function == "clamp":
            code.line(f"lost |= {variable} ^ {given[0]};")
        return variable

    def _by_sign(self, instruction: ir.Instruction, given: Sequence[str]) -> str | None:
        """A spike is the sign bit of a difference, and a reset to zero is a mask, with no condition."""
        code, (result, function, operands) = self._code, instruction
        if function == "where" and operands[0] in self._margins and given[1] == "0":
            if operands[0] != self._node.formula.result:
                code.line(f"(void){given[0]};")
            return f"{code.helper('zero_if_negative')}({given[2]}, {self._margins[operands[0]]})"
        if function not in ("gt", "ge") or not code.program.integer:
            return None
        a, b = (code.program.bounds.get(name) for name in operands)
        if not (a and b and WORD_RANGE.min < b.low - a.high and b.high - a.low <= WORD_RANGE.max):
            return None
        margin = f"{given[1]} - {given[0]}{' - 1' if function == 'ge' else ''}"
        self._margins[result] = _declared(code, "margin", margin)
        return f"(int32_t)((uint32_t){self._margins[result]} >> {WORD_BITS - 1})"

    def _expression(self, function: str, given: Sequence[str]) -> str:
        """Two cases are one instruction each on a Cortex-M4."""
        code = self._code
        if function == "scale" and given[2] == str(WORD_BITS):
            return f"{code.helper('high_product')}({given[0]}, {given[1]})"
        if function == "clamp" and (bits := SIGNED_RANGES.get((given[1], given[2]))):
            return f"{code.kernel(Saturate(bits))}({given[0]})"
        return expression(code, function, *given)


def emit_bits(code: CFunction, node: Pointwise) -> None:
    """Packs spikes into words, or computes on 32 of them at a time."""
    out, size = code.target(node.name), prod(node.shape)
    if not code.memory.view(node.inputs[0]).packed:
        source = code.source(node.inputs[0])
        if source.dtype == np.uint8:
            code.line(f"{code.helper('pack')}(out, in, {size});")
        else:
            code.clear(out, ceil(size / WORD_BITS))
            spike = f"(uint32_t)({code.read(source, 'i')} != 0)"
            code.line(f"for (int i = 0; i < {size}; i++) out[i >> 5] |= {spike} << (i & 31);")
        return
    terms, words = list(terms_of(node, code.program.integer)), {}
    for argument, name in node.sources():
        if any(argument in arguments for arguments, _ in terms):
            words[argument] = [f"{code.source(name, code.local('in')).pointer}[i]"]
            if argument in node.windows:
                words[argument].append(is_open := code.local("open"))
                code.line(f"const uint32_t {is_open} = {during(node.windows[argument])} ? UINT32_MAX : 0;")
    with code.block(f"for (int i = 0; i < {ceil(size / WORD_BITS)}; i++)"):
        code.line("uint32_t word = 0;")
        for arguments, mask in terms:
            factors = [word for argument in arguments for word in words[argument]]
            if not (factors and mask.all()):
                factors.append(_mask(code, node, mask))
            code.line(f"word ^= {' & '.join(factors)};")
        code.line("out[i] = word;")


def _mask(code: CFunction, node: Pointwise, mask: np.ndarray) -> str:
    """The C expression of its word i."""
    words = repeating_words(
        mask.transpose(axis_order(mask.ndim, node.name in code.memory.channels_last)).ravel()
    )
    return f"{words[0]:#010x}" if len(words) == 1 else f"{code.table('mask', words)}[i % {len(words)}]"


def expression(code: CFunction, function: str, *operands: str) -> str:
    text = re.sub(r"@(\w+)", lambda found: code.helper(found[1]), EXPRESSIONS[function])
    return re.sub(r"\$(\w+)", lambda found: code.libm(found[1]), text).format(*operands)


def _declared(code: CFunction, name: str, value: str) -> str:
    variable = code.local(local_name(name))
    code.line(f"const {code.number} {variable} = {value};")
    return variable


def _stored(code: CFunction, values: np.ndarray, channels_last: bool) -> np.ndarray:
    """`values`, whose first axis is the step, in the order and the type of their table."""
    order = [0, *(axis + 1 for axis in axis_order(values.ndim - 1, channels_last))]
    dtype = narrowest(values.min(), values.max()) if code.program.integer else code.dtype
    return values.transpose(order).astype(dtype)


def _constant(code: CFunction, node: Pointwise, name: str, values: np.ndarray) -> ArrayView:
    channels_last = node.name in code.memory.channels_last
    stored = _stored(code, values, channels_last)
    pointer = code.table(local_name(name), stored)
    if len(values) > 1:
        row = code.local("row")
        step = offset(("state->step", 1), start=-node.origin)
        code.line(f"const int {row} = {code.helper('clamp')}({step}, 0, {len(values) - 1});")
        pointer = f"({pointer} + {row} * {values[0].size})"
    return ArrayView(pointer, stored.dtype, strides_of(values.shape[1:], channels_last))


def _initial(code: CFunction, node: Pointwise, name: str, values: np.ndarray) -> str:
    """The C expression of element i of a state after a reset."""
    if values.min() == values.max():
        return literal(values.astype(code.dtype).flat[0])
    stored = _stored(code, np.broadcast_to(values, node.shape)[None], node.name in code.memory.channels_last)
    return f"{code.table(f'{local_name(name)} initial', stored)}[i]"
