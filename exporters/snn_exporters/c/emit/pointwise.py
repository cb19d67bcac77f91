"""The one emitter of formulas: neurons, cells and all other per-element arithmetic."""

import re
from math import prod

import numpy as np

from snn_exporters.c.emit.function import Function, during
from snn_exporters.c.emit.memory import View, axis_order, strides_of
from snn_exporters.c.emit.text import literal, narrowest
from snn_exporters.c.program import COPY, Pointwise, short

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
}


def emit_pointwise(code: Function, node: Pointwise, steps: range) -> None:
    formula, size = node.formula, prod(node.shape)
    channels_last = node.name in code.memory.channels_last
    used = _used(node)
    out = code.target(node.name)
    if node.cell and steps.start < node.lag:
        with code.block(f"if (state->step < {node.lag})"):
            code.clear(out, size)
            code.line("return;")
    views: dict[str, View] = {}
    texts: dict[str, str] = {}
    gates: dict[str, str] = {}
    for argument, source in node.sources():
        if argument in used:
            views[argument] = code.source(source, code.local("in"))
            if argument in node.windows:
                gates[argument] = code.local("open")
                code.line(f"const int {gates[argument]} = {during(node.windows[argument])};")
    for name, values in formula.constants.items():
        if name in used and values.size == 1:
            texts[name] = literal(values.astype(code.program.number).flat[0])
        elif name in used:
            views[name] = _constant(code, name, values, node.lag, channels_last)
    for name, values in node.initial.items():
        member = code.member(short(name), size, _initial(code, name, values, node, channels_last))
        views[name] = View(member, code.program.number, out.strides)

    def declare(name: str, value: str) -> None:
        texts[name] = code.local(short(name))
        code.line(f"const {code.number} {texts[name]} = {value};")

    def gated(name: str, value: str) -> str:
        """A mask is the quickest for spikes. Other values may be NaN, and a frame may be absent."""
        if name not in gates:
            return value
        return f"{value} & {gates[name]}" if name in maskable else f"{gates[name]} ? {value} : 0"

    maskable = {name for name, source in node.sources() if _is_bits(code, source)}
    with code.each_element(node.shape, out.strides, *(view.strides for view in views.values())) as offsets:
        for (name, view), index in zip(views.items(), offsets[1:], strict=True):
            if name in used:
                declare(name, gated(name, code.read(view, index)))
        for result, function, operands in formula.instructions:
            if result in used and function == COPY:
                texts[result] = texts[operands[0]]
            elif result in used:
                given = [texts[name] for name in operands]
                if len(given) == 2 and given[0] == given[1]:  # compilers warn of x > x
                    declare(result, given[0])
                    given[0] = texts[result]
                declare(result, expression(code, function, *given))
        for name, value in node.updates.items():
            code.write(views[name], offsets[0], texts[value])
        code.write(out, offsets[0], texts[formula.result])


def expression(code: Function, function: str, *operands: str) -> str:
    text = re.sub(r"@(\w+)", lambda found: code.helper(found[1]), EXPRESSIONS[function])
    return re.sub(r"\$(\w+)", lambda found: code.libm(found[1]), text).format(*operands)


def _is_bits(code: Function, source: str) -> bool:
    return code.program.bounds[source].binary and code.memory.view(source).dtype == np.uint8


def _used(node: Pointwise) -> set[str]:
    used = {node.formula.result, *node.updates.values()}
    for result, _, operands in reversed(node.formula.instructions):
        if result in used:
            used.update(operands)
    return used


def _stored(code: Function, values: np.ndarray, channels_last: bool) -> np.ndarray:
    """Values behind a step axis, in the order of memory."""
    order = [0, *(axis + 1 for axis in axis_order(values.ndim - 1, channels_last))]
    dtype = narrowest(values.min(), values.max()) if code.program.integer else code.program.number
    return values.transpose(order).astype(dtype)


def _constant(code: Function, name: str, values: np.ndarray, lag: int, channels_last: bool) -> View:
    stored = _stored(code, values, channels_last)
    pointer = code.table(short(name), stored)
    if len(values) > 1:
        row = code.local("row")
        step = f"state->step - {lag}" if lag else "state->step"
        code.line(f"const int {row} = {code.helper('clamp')}({step}, 0, {len(values) - 1});")
        pointer = f"({pointer} + {row} * {values[0].size})"
    return View(pointer, stored.dtype, strides_of(values.shape[1:], channels_last))


def _initial(code: Function, name: str, values: np.ndarray, node: Pointwise, channels_last: bool) -> str:
    if values.min() == values.max():
        return literal(values.astype(code.program.number).flat[0])
    stored = _stored(code, np.broadcast_to(values, node.shape)[None], channels_last)
    return f"{code.table(f'{short(name)} initial', stored)}[i]"
