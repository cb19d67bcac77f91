"""Convolutions, linear layers and matrix products, driven by events.

The inputs at one position that are not zero are listed, and each adds one row of weights. The list is
walked once for each block of sums, so that those sums stay in registers.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.program import Synapses
from snn_exporters.c.costs import BLOCK, InputKind, WeightLayout
from snn_exporters.c.emit import kernels
from snn_exporters.c.emit.events import EventList, given_events, scanned_events
from snn_exporters.c.emit.function import CFunction
from snn_exporters.c.emit.memory import ArrayView
from snn_exporters.c.emit.text import TYPES, at, offset
from snn_exporters.c.emit.weights import Weights

MOST_UNROLLED_TAPS = 25


def emit_synapses(code: CFunction, node: Synapses, from_list: bool = False) -> None:
    """`from_list` takes the caller's list of events in place of the frame."""
    out, weights = code.target(node.name), code.memory.weights[node.name]
    code.clear(out, prod(node.shape))
    with (given_events if from_list else scanned_events)(code, node) as events:
        if isinstance(node, ir.Linear):
            _add(code, weights, events, out, events.position[0], matrix="0")
        elif weights.layout is WeightLayout.DEPTHWISE:
            _add_depthwise(code, node, events, out)
        else:
            with _taps(code, node, events.position, out) as (to, tap):
                to = offset((to, 1), (events.group, node.shape[0] // node.groups))
                matrix = offset((events.group, prod(node.weight.shape[2:])), (tap, 1))
                _add(code, weights, events, out, to, matrix)


@contextmanager
def _taps(
    code: CFunction, node: ir.Conv, position: Sequence[str], out: ArrayView
) -> Iterator[tuple[str, str]]:
    """For each tap that carries the input at `position` to an output: that output's offset, and the tap."""
    kernel, to, tap = node.weight.shape[2:], [], []
    with ExitStack() as loops:
        for index, axis in enumerate("zyx"[-len(kernel) :]):
            k, o = loops.enter_context(_taps_along(code, node, index, axis, position[index]))
            to.append((o, out.strides[1 + index]))
            tap.append((k, prod(kernel[index + 1 :])))
        yield offset(*to), offset(*tap)


@contextmanager
def _taps_along(
    code: CFunction, node: ir.Conv, index: int, axis: str, position: str
) -> Iterator[tuple[str, str]]:
    stride, gap, taps = node.stride[index], node.dilation[index], node.weight.shape[2 + index]
    if stride == taps == 1 and not any(node.padding[index]):
        yield "0", position
        return
    k, o, padded = f"k{axis}", f"o{axis}", offset((position, 1), start=node.padding[index][0])
    first, step = (f"({padded}) % {stride}", stride) if gap == 1 and stride > 1 else ("0", 1)
    with code.block(f"for (int {k} = {first}; {k} < {taps}; {k} += {step})"):
        distance = f"{padded} - {offset((k, gap))}"
        if step < stride:
            code.line(f"if (({distance}) % {stride} != 0) continue;")
        code.line(f"const int {o} = {distance if stride == 1 else f'({distance}) / {stride}'};")
        code.line(f"if ({o} < 0 || {o} >= {node.shape[1 + index]}) continue;")
        yield k, o


def _add(code: CFunction, weights: Weights, events: EventList, out: ArrayView, to: str, matrix: str) -> None:
    """Add the events' rows of one matrix to the sums from `to` on."""
    code.line(f"{TYPES[out.dtype]} *const sums = {at(out.pointer, to)};")
    if not matrix.isalnum():
        code.line(f"const int matrix = {matrix};")
        matrix = "matrix"
    if weights.layout is WeightLayout.SINGLE:
        _add_singly(code, weights, events, TYPES[out.dtype], matrix)
    elif weights.layout is WeightLayout.BLOCKS:
        _add_kept_blocks(code, weights, events, TYPES[out.dtype], matrix)
    else:
        _add_rows(code, weights, events, TYPES[out.dtype], matrix)


def _is_signed(weights: Weights, events: EventList, sums: str) -> bool:
    return weights.is_packed and (events.kind, weights.bits, sums) == (InputKind.SPIKES, 8, "int16_t")


def _add_block(
    code: CFunction, weights: Weights, events: EventList, sums: str, width: int, *arguments: str
) -> None:
    """A `width` of two blocks is for signed weights alone."""
    if width >= BLOCK and _is_signed(weights, events, sums):
        apart = weights.matrices.shape[1] * weights.row_size(BLOCK)
        code.call(kernels.AddSignedBytes(), *arguments, str(width // BLOCK), str(apart))
    elif weights.is_packed:
        code.call(kernels.AddRows(events.kind, width, weights.bits, sums), *arguments)
    else:
        code.call(
            kernels.AddPlainRows(events.kind, width, sums, weights.layout is WeightLayout.FEW), *arguments
        )


def _add_rows(code: CFunction, weights: Weights, events: EventList, sums: str, matrix: str) -> None:
    is_signed, (_, inputs, outputs) = _is_signed(weights, events, sums), weights.matrices.shape
    rows = weights.rows(is_signed)
    table, blocks = code.table("weight", rows), 2 if is_signed and outputs % (2 * BLOCK) == 0 else 1
    for block, width in code.each_block(outputs, blocks * BLOCK):
        first = offset((matrix, rows.shape[1]), (block, blocks * inputs * weights.row_size(BLOCK)))
        places = at("sums", offset((block, blocks * BLOCK))), at(table, first)
        _add_block(code, weights, events, sums, width, *places, events.first, events.end)


def _add_kept_blocks(code: CFunction, weights: Weights, events: EventList, sums: str, matrix: str) -> None:
    tables, (_, inputs, outputs) = (
        weights.kept_rows(_is_signed(weights, events, sums)),
        weights.matrices.shape,
    )
    table, starts, slots = (code.table(name, values) for name, values in tables.items())
    keep = code.kernel(kernels.KeepEvents(events.kind, TYPES[tables["slots"].dtype]))
    kept = code.event_list(events.kind, events.most, "kept_")
    for block, width in code.each_block(outputs, BLOCK, scoped=True):
        code.line(f"const int block = {offset((matrix, tables['slots'].shape[1]), (block, 1))};")
        listed = f"{keep}({kept}, {slots} + block * {inputs}, {events.first}, {events.end})"
        code.line(f"const {code.event_type(events.kind)} *const kept_end = {listed};")
        with code.block(f"if (kept_end > {kept})"):
            places = at("sums", offset((block, BLOCK))), f"{table} + {starts}[block]"
            _add_block(code, weights, events, sums, width, *places, kept, "kept_end")


def _add_singly(code: CFunction, weights: Weights, events: EventList, sums: str, matrix: str) -> None:
    tables = weights.singly()
    starts, columns, table = (code.table(name, values) for name, values in tables.items())
    kernel = kernels.AddSingly(
        events.kind, sums, TYPES[tables["starts"].dtype], TYPES[tables["columns"].dtype]
    )
    first = offset((matrix, weights.matrices.shape[1]))
    code.call(kernel, "sums", at(starts, first), columns, table, events.first, events.end)


def _add_depthwise(code: CFunction, node: ir.Conv, events: EventList, out: ArrayView) -> None:
    """Away from the edges, and without a stride, an event takes every tap: that loop has no tests."""
    channels, kernel = node.shape[0], node.weight.shape[2:]
    by_tap = node.weight.reshape(channels, -1).T.astype(code.memory.weights[node.name].matrices.dtype)
    table, kinds = code.table("weight", by_tap), (events.kind, TYPES[out.dtype], channels // node.groups)
    with ExitStack() as blocks:
        if set(node.stride) == {1} and 1 < prod(kernel) <= MOST_UNROLLED_TAPS:
            reaches = [gap * (taps - 1) for gap, taps in zip(node.dilation, kernel, strict=True)]
            corner, inside = [], []  # the output of the last tap, and the tests that all taps have one
            for index, position in enumerate(events.position):
                first = offset((position, 1), start=node.padding[index][0] - reaches[index])
                corner.append((f"({first})", out.strides[1 + index]))
                inside.append(f"{first} >= 0 && {first} < {node.shape[1 + index] - reaches[index]}")
            places = np.array(list(np.ndindex(*kernel)))[::-1] * node.dilation @ out.strides[1:]
            taps = tuple((int(place), tap * channels) for tap, place in enumerate(places))
            with code.block(f"if ({' && '.join(inside)})"):
                every_tap = kernels.AddDepthwise(*kinds, taps, code.label)
                code.call(every_tap, at(out.pointer, offset(*corner)), table, events.first, events.end)
            blocks.enter_context(code.block("else"))
        to, tap = blocks.enter_context(_taps(code, node, events.position, out))
        row = at(table, offset((tap if tap.isalnum() else f"({tap})", channels)))
        code.call(kernels.AddDepthwise(*kinds), at(out.pointer, to), row, events.first, events.end)


def emit_matmul(code: CFunction, node: ir.MatMul) -> None:
    left, right = code.source(node.inputs[0], "left"), code.source(node.inputs[1], "right")
    out = code.target(node.name)
    heads, rows, columns = node.shape
    code.clear(out, prod(node.shape))
    terms = f"for (int k = 0; k < {code.program[node.inputs[0]].shape[2]}; k++)"
    with code.loop("head", heads) as head, code.loop("row", rows) as row, code.block(terms):

        def index(view: ArrayView, *indices: str) -> str:
            return offset(*zip((head, *indices), view.strides, strict=True))

        code.line(f"const {code.number} value = {code.read(left, index(left, row, 'k'))};")
        code.line("if (value == 0) continue;")
        with code.loop("column", columns) as column:
            other = code.read(right, index(right, "k", column))
            code.line(f"out[{index(out, row, column)}] += value * {other};")
