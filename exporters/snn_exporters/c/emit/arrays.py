"""Emits pools, copies, delay lines, and operations along the last axis."""

from contextlib import ExitStack
from math import prod

import numpy as np

from snn_deploy import ir
from snn_exporters.c.emit.function import CFunction
from snn_exporters.c.emit.memory import ArrayView, DelayLine, strides_of
from snn_exporters.c.emit.pointwise import expression
from snn_exporters.c.emit.text import TYPES, literal, narrowest, offset


def emit_pool(code: CFunction, node: ir.MaxPool | ir.AvgPool) -> None:
    source, out = code.source(node.inputs[0]), code.target(node.name)
    size = code.program[node.inputs[0]].shape[1:]
    axes, largest = "yx"[-len(size) :], isinstance(node, ir.MaxPool)
    with ExitStack() as loops:
        at = [loops.enter_context(code.loop(f"o{a}", n)) for a, n in zip(axes, node.shape[1:], strict=True)]
        channel = loops.enter_context(code.loop("c", node.shape[0]))
        low = code.program.bounds[node.name].low
        lowest = literal(np.int32(low) if code.program.integer else np.finfo(np.float32).min)
        code.line(f"{code.number} pooled = {lowest if largest else 0};")
        with ExitStack() as window:
            for index, axis in enumerate(axes):
                tap = window.enter_context(code.loop(f"k{axis}", node.kernel[index]))
                place = offset((at[index], node.stride[index]), (tap, 1), start=-node.padding[index][0])
                code.line(f"const int {axis} = {place};")
                if any(node.padding[index]):
                    window.enter_context(code.block(f"if ({axis} >= 0 && {axis} < {size[index]})"))
                elif size[index] == 1:
                    code.line(f"(void){axis};")
            value = code.read(source, offset(*zip((channel, *axes), source.strides, strict=True)))
            code.line(f"pooled = {expression(code, 'max' if largest else 'add', 'pooled', value)};")
        code.write(out, offset(*zip((channel, *at), out.strides, strict=True)), "pooled")


def emit_reshape(code: CFunction, node: ir.Reshape) -> None:
    source, out = code.source(node.inputs[0]), code.target(node.name)
    shape = code.program[node.inputs[0]].shape
    with code.each_element(shape, strides_of(shape), source.strides) as (to, index):
        code.write(out, to, code.read(source, index))


def emit_gather(code: CFunction, node: ir.Gather) -> None:
    """One copy for each input: `filled` marks its outputs, and `places` holds the offsets that they read."""
    out, first = code.target(node.name), 0
    if (node.index < 0).any():
        code.clear(out, prod(node.shape))
    for name in node.inputs:
        shape = code.program[name].shape
        filled = (first <= node.index) & (node.index < first + prod(shape))
        if filled.any():
            source = code.source(name, code.local("in"))
            places = np.zeros(node.shape, np.int64)
            coordinates = np.unravel_index(node.index[filled] - first, shape)
            places[filled] = sum(
                along * step for along, step in zip(coordinates, source.strides, strict=True)
            )
            if not _copied_by_strides(code, source, out, filled, places):
                _copy_by_table(code, source, out, filled, places)
        first += prod(shape)


def _copied_by_strides(
    code: CFunction, source: ArrayView, out: ArrayView, filled: np.ndarray, places: np.ndarray
) -> bool:
    """Emit nested loops if both sides are evenly spaced, as in a slice, a transpose, a join or padding."""
    spans = [np.unique(along) for along in np.nonzero(filled)]
    gaps = [int(span[1] - span[0]) if len(span) > 1 else 1 for span in spans]
    box = tuple(slice(span[0], span[-1] + 1, gap) for span, gap in zip(spans, gaps, strict=True))
    part = places[box]
    if part.size != filled.sum() or not filled[box].all():
        return False
    differences = [np.unique(np.diff(part, axis=axis)) for axis in range(part.ndim)]
    if any(len(each) > 1 for each in differences):
        return False
    strides = [int(each[0]) if len(each) else 0 for each in differences]
    start = sum(int(span[0]) * step for span, step in zip(spans, out.strides, strict=True))
    steps = [gap * step for gap, step in zip(gaps, out.strides, strict=True)]
    with code.each_element(part.shape, steps, strides) as (to, index):
        value = code.read(source, offset((index, 1), start=int(part.flat[0])))
        code.write(out, offset((to, 1), start=start), value)
    return True


def _copy_by_table(
    code: CFunction, source: ArrayView, out: ArrayView, filled: np.ndarray, places: np.ndarray
) -> None:
    def table(name: str, values: np.ndarray) -> str:
        return f"{code.table(name, values.astype(narrowest(0, values.max())))}[i]"

    with code.block(f"for (int i = 0; i < {filled.sum()}; i++)"):
        to = "i" if filled.all() else table("to", np.flatnonzero(filled))
        code.write(out, to, code.read(source, table("from", places[filled])))


def emit_last_axis(code: CFunction, node: ir.Reduce | ir.Softmax | ir.Normalise) -> None:
    source, out = code.source(node.inputs[0]), code.target(node.name)
    length = code.program[node.inputs[0]].shape[-1]
    each = f"for (int k = 0; k < {length}; k++)"
    with code.each_element(node.shape[:-1], out.strides[:-1], source.strides[:-1]) as (row, start):
        x = code.read(source, offset((start, 1), ("k", source.strides[-1])))
        y = f"out[{offset((row, 1), ('k', out.strides[-1]))}]"

        def fold(name: str, function: str, term: str) -> None:
            code.line(f"{code.number} {name} = {0 if function == 'add' else code.read(source, start)};")
            code.line(f"{each} {name} = {expression(code, function, name, term)};")

        if isinstance(node, ir.Reduce):
            fold("result", "add" if node.reduction is ir.Reduction.SUM else node.reduction.value, x)
            code.write(out, row, "result")
        elif isinstance(node, ir.Softmax):
            fold("largest", "max", x)
            power = expression(code, "exp", f"{x} - largest")
            fold("total", "add", power)
            if node.log:
                code.line(f"total = {expression(code, 'log', 'total')};")
                code.line(f"{each} {y} = {x} - largest - total;")
            else:
                code.line(f"{each} {y} = {power} / total;")
        else:
            fold("mean", "add", x)
            code.line(f"mean /= {length};")
            fold("squares", "add", f"({x} - mean) * ({x} - mean)")
            variance = f"squares / {length} + {literal(np.float32(node.epsilon))}"
            code.line(f"const float deviation = {expression(code, 'sqrt', variance)};")
            code.line(f"{each} {y} = ({x} - mean) / deviation;")


def emit_delay_line(code: CFunction, line: DelayLine) -> None:
    source = code.source(line.source)
    code.line(f"{TYPES[line.dtype]} *const row = {line.pointer(line.depth)};")
    code.line(f"for (int i = 0; i < {line.row}; i++) row[i] = {source.pointer}[i];")
