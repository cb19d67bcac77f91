"""Convolutions, linear layers and matrix products, driven by events.

The inputs at one position that are not zero are listed, and each adds one row of weights. The list is
walked once for each block of sums, so that those sums stay in registers.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from math import prod

import numpy as np

from snn_deploy import ir
from snn_exporters.c.emit.function import Adder, CFunction
from snn_exporters.c.emit.memory import ArrayView
from snn_exporters.c.emit.text import TYPES, offset

MAX_EVENTS = 64  # in one list
BLOCK = 16  # sums


def emit_linear(code: CFunction, node: ir.Linear) -> None:
    source, out = code.source(node.inputs[0]), code.target(node.name)
    outputs, inputs = node.weight.shape
    weights = code.table("weight", _stored(code, node.weight.T))
    code.clear(out, prod(node.shape))
    with (
        code.each_element(node.shape[:-1], out.strides[:-1], source.strides[:-1]) as (to, start),
        _events(code, node, source, start, source.strides[-1], inputs, outputs),
    ):
        _add_rows(code, node, f"out + {to}", weights, outputs)


def emit_conv(code: CFunction, node: ir.Conv) -> None:
    source, out = code.source(node.inputs[0]), code.target(node.name)
    size, kernel = code.program[node.inputs[0]].shape[1:], node.weight.shape[2:]
    outputs, inputs, taps = node.shape[0] // node.groups, node.weight.shape[1], prod(kernel)
    by_tap = node.weight.reshape(node.groups, outputs, inputs, taps).transpose(0, 3, 2, 1)
    weights = code.table("weight", _stored(code, by_tap))
    code.clear(out, prod(node.shape))
    with ExitStack() as loops:
        axes = "zyx"[-len(size) :]
        at = [loops.enter_context(code.loop(axis, length)) for axis, length in zip(axes, size, strict=True)]
        group = loops.enter_context(code.loop("group", node.groups))
        start = offset(*zip(at, source.strides[1:], strict=True), (group, inputs * source.strides[0]))
        loops.enter_context(_events(code, node, source, start, source.strides[0], inputs, outputs))
        for index, axis in enumerate(axes):
            loops.enter_context(_taps(code, node, index, axis, at[index]))
        to = offset(
            *((f"o{a}", step) for a, step in zip(axes, out.strides[1:], strict=True)), (group, outputs)
        )
        tap = [(f"k{axis}", prod(kernel[index + 1 :]) * inputs * outputs) for index, axis in enumerate(axes)]
        first = offset((group, taps * inputs * outputs), *tap)
        _add_rows(code, node, f"out + {to}", f"{weights} + {first}", outputs)


@contextmanager
def _taps(code: CFunction, node: ir.Conv, index: int, axis: str, position: str) -> Iterator[None]:
    """Each tap k along one axis that carries the input at `position` to an output o."""
    stride, gap, k, o = node.stride[index], node.dilation[index], f"k{axis}", f"o{axis}"
    padded = offset((position, 1), start=node.padding[index][0])
    first, step = (f"({padded}) % {stride}", stride) if gap == 1 and stride > 1 else ("0", 1)
    with code.block(f"for (int {k} = {first}; {k} < {node.weight.shape[2 + index]}; {k} += {step})"):
        distance = f"{padded} - {offset((k, gap))}"
        if step < stride:
            code.line(f"if (({distance}) % {stride} != 0) continue;")
        code.line(f"const int {o} = {distance if stride == 1 else f'({distance}) / {stride}'};")
        code.line(f"if ({o} < 0 || {o} >= {node.shape[1 + index]}) continue;")
        yield


def _stored(code: CFunction, weights: np.ndarray) -> np.ndarray:
    return weights.astype(np.int8 if code.program.integer else np.float32)


def _is_binary(code: CFunction, node: ir.Node) -> bool:
    return code.program.bounds[node.inputs[0]].binary


@contextmanager
def _events(
    code: CFunction, node: ir.Node, source: ArrayView, start: str, stride: int, inputs: int, outputs: int
) -> Iterator[None]:
    """Lists the inputs that are not zero, and runs the body for each list. `end` is past its last event."""
    code.events = max(code.events, min(inputs, MAX_EVENTS))
    index = offset((start, 1), ("c", stride))
    with ExitStack() as blocks:
        if inputs > MAX_EVENTS:
            blocks.enter_context(code.block(f"for (int c = 0; c < {inputs};)"))
            scan = f"for (; c < {inputs} && end < state->events + {MAX_EVENTS}; c++)"
        else:
            scan = f"for (int c = 0; c < {inputs}; c++)"
        code.line(f"{code.prefix}_event *end = state->events;")
        with code.block(scan):
            code.line(f"const {TYPES[source.dtype]} value = {code.read(source, index)};")
            code.line("if (value == 0) continue;")
            code.line(f"end->row = {offset(('c', outputs))};")
            if not _is_binary(code, node):
                code.line(f"end->value = {'(int16_t)' if code.program.integer else ''}value;")
            code.line("end++;")
        with code.block("if (end > state->events)"):
            yield


def _add_rows(code: CFunction, node: ir.Node, sums: str, weights: str, outputs: int) -> None:
    kind = "int8_t" if code.program.integer else "float"
    code.line(f"{code.number} *sums = {sums.removesuffix(' + 0')};")
    code.line(f"const {kind} *weights = {weights};")
    if outputs >= BLOCK:
        count = outputs // BLOCK
        with code.block(f"for (int b = 0; b < {count}; b++, sums += {BLOCK}, weights += {BLOCK})"):
            code.line(f"{_adder(code, node, BLOCK)}(sums, weights, state->events, end);")
    if outputs % BLOCK:
        code.line(f"{_adder(code, node, outputs % BLOCK)}(sums, weights, state->events, end);")


def _adder(code: CFunction, node: ir.Node, width: int) -> str:
    adder = Adder("spikes" if _is_binary(code, node) else "values", width)
    code.adders.add(adder)
    return f"{code.prefix}_{adder.name}"


def emit_matmul(code: CFunction, node: ir.MatMul) -> None:
    left, right = code.source(node.inputs[0], "left"), code.source(node.inputs[1], "right")
    out = code.target(node.name)
    heads, rows, columns = node.shape
    code.clear(out, prod(node.shape))
    terms = f"for (int k = 0; k < {code.program[node.inputs[0]].shape[2]}; k++)"
    with code.loop("head", heads) as head, code.loop("row", rows) as row, code.block(terms):

        def at(view: ArrayView, *indices: str) -> str:
            return offset(*zip((head, *indices), view.strides, strict=True))

        code.line(f"const {code.number} value = {code.read(left, at(left, row, 'k'))};")
        code.line("if (value == 0) continue;")
        with code.loop("column", columns) as column:
            other = code.read(right, at(right, "k", column))
            code.line(f"out[{at(out, row, column)}] += value * {other};")
