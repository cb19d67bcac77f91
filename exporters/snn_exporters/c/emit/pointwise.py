"""Emits formulas: neurons, cells and all other per-element arithmetic."""

import re
from collections.abc import Mapping
from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.program import COPY, TABLES, Pointwise, local_name
from snn_exporters.c.emit.function import CFunction, during
from snn_exporters.c.emit.memory import ArrayView, axis_order, strides_of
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
    "scale_clamp": "@scale_clamp({0}, {1}, {2})",
    **{name: f"@{name}({{0}})" for name in TABLES},
}


def emit_pointwise(code: CFunction, node: Pointwise) -> None:
    """One loop over the elements."""
    out, used = code.target(node.name), _used(node)
    arrays, gates = _arguments(code, node, used)
    texts: dict[str, str] = {}  # by a name of the formula, its variable or literal in C
    for name, values in node.formula.constants.items():
        if name in used and values.size == 1:
            texts[name] = literal(values.astype(code.dtype).flat[0])
        elif name in used:
            arrays[name] = _constant(code, node, name, values)
    for name, values in node.initial.items():
        member = code.member(local_name(name), prod(node.shape), _initial(code, node, name, values))
        arrays[name] = ArrayView(member, code.dtype, out.strides)
    with code.each_element(node.shape, out.strides, *(view.strides for view in arrays.values())) as offsets:
        for (name, view), index in zip(arrays.items(), offsets[1:], strict=True):
            if name in used:
                texts[name] = _declared(code, name, gates.get(name, "{}").format(code.read(view, index)))
        for instruction in node.formula.instructions:
            if instruction.result in used:
                texts[instruction.result] = _computed(code, instruction, texts)
        for name, value in node.updates.items():
            code.write(arrays[name], offsets[0], texts[value])
        code.write(out, offsets[0], texts[node.formula.result])


def expression(code: CFunction, function: str, *operands: str) -> str:
    text = re.sub(r"@(\w+)", lambda found: code.helper(found[1]), EXPRESSIONS[function])
    return re.sub(r"\$(\w+)", lambda found: code.libm(found[1]), text).format(*operands)


def _arguments(
    code: CFunction, node: Pointwise, used: set[str]
) -> tuple[dict[str, ArrayView], dict[str, str]]:
    """Each argument's array and, if it has a window, the format of an expression that is zero outside it."""
    arrays, gates = {}, {}
    for argument, source in node.sources():
        if argument not in used:
            continue
        arrays[argument] = code.source(source, code.local("in"))
        if argument in node.windows:
            is_open = code.local("open")
            code.line(f"const int {is_open} = {during(node.windows[argument])};")
            # A mask is the quickest for spikes. Other values may be NaN, and a frame may be absent.
            is_bits = code.program.bounds[source].binary and arrays[argument].dtype == np.uint8
            gates[argument] = f"{{}} & {is_open}" if is_bits else f"{is_open} ? {{}} : 0"
    return arrays, gates


def _declared(code: CFunction, name: str, value: str) -> str:
    variable = code.local(local_name(name))
    code.line(f"const {code.number} {variable} = {value};")
    return variable


def _computed(code: CFunction, instruction: ir.Instruction, texts: Mapping[str, str]) -> str:
    result, function, operands = instruction
    given = [texts[name] for name in operands]
    if function == COPY:
        return given[0]
    if len(given) == 2 and given[0] == given[1]:  # compilers warn of x > x
        given[0] = _declared(code, result, given[0])
    return _declared(code, result, expression(code, function, *given))


def _used(node: Pointwise) -> set[str]:
    """The names that the result and the states depend on. Compilers warn of any other variable."""
    used = {node.formula.result, *node.updates.values()}
    for result, _, operands in reversed(node.formula.instructions):
        if result in used:
            used.update(operands)
    return used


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
