"""Layers of weights on a dense analog input. Each position copies its window, and weighs all of it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from math import ceil, prod

import numpy as np

from snn_deploy import ir
from snn_deploy.program import Pointwise, Synapses
from snn_exporters.c.costs import WINDOW_BLOCK
from snn_exporters.c.emit.function import CFunction
from snn_exporters.c.emit.kernels import WeighWindow
from snn_exporters.c.emit.memory import ArrayView
from snn_exporters.c.emit.pointwise import ElementCode
from snn_exporters.c.emit.text import TYPES, at, offset
from snn_exporters.c.emit.weights import Packing


def emit_windows(code: CFunction, node: Synapses) -> None:
    source, out = code.source(node.inputs[0]), code.target(node.name)
    if isinstance(node, ir.Linear):
        with code.each_element(node.shape[:-1], out.strides[:-1], source.strides[:-1]) as (to, start):
            with _window(code, node), code.loop("c", node.weight.shape[1]) as c:
                _take(code, code.read(source, offset((start, 1), (c, source.strides[-1]))))
            _weigh(code, node, at(out.pointer, to), out.dtype)
    else:
        with _each_window(code, node, source) as position:
            to = offset(*zip(position, out.strides[1:], strict=True))
            _weigh(code, node, at(out.pointer, to), out.dtype)


def emit_windows_into(code: CFunction, conv: ir.Conv, node: Pointwise) -> None:
    """`node` takes the sums of each position at once, so that they need no map of 32-bit values."""
    source, channels = code.source(conv.inputs[0], "image"), conv.shape[0]
    sums = ArrayView(code.scratch("sums", code.dtype, channels), code.dtype, (1, *[0] * len(conv.stride)))
    elements = ElementCode(code, node, sums)
    with _each_window(code, conv, source) as position:
        _weigh(code, conv, sums.pointer, sums.dtype)
        with code.loop("c", channels, independent=True) as c:
            elements.compute([offset(*zip((c, *position), each, strict=True)) for each in elements.strides])
    elements.finish()


@contextmanager
def _each_window(code: CFunction, node: ir.Conv, source: ArrayView) -> Iterator[Sequence[str]]:
    """Yields the position of the output."""
    channels, *size = code.program[node.inputs[0]].shape
    axes = "zyx"[-len(size) :]
    with ExitStack() as outputs:
        position = [
            outputs.enter_context(code.loop(f"o{a}", n)) for a, n in zip(axes, node.shape[1:], strict=True)
        ]
        with _window(code, node), ExitStack() as taps:
            places, inside = [], []
            for index, axis in enumerate(axes):
                tap = taps.enter_context(code.loop(f"k{axis}", node.weight.shape[2 + index]))
                terms = (position[index], node.stride[index]), (tap, node.dilation[index])
                if is_padded := any(node.padding[index]):
                    inside.append(f"{axis} >= 0 && {axis} < {size[index]}")
                if is_padded or size[index] > 1:
                    code.line(f"const int {axis} = {offset(*terms, start=-node.padding[index][0])};")
                places.append((axis, source.strides[1 + index]))
            value = code.read(
                source, offset(*places, (taps.enter_context(code.loop("i", channels)), source.strides[0]))
            )
            _take(code, f"{' && '.join(inside)} ? {value} : 0" if inside else value)
        yield position


@contextmanager
def _window(code: CFunction, node: Synapses) -> Iterator[None]:
    """The body must `_take` each value of the window."""
    size = prod(node.weight.shape[1:])
    code.line(f"int16_t *next = {code.scratch('window', np.dtype(np.int16), size)};")
    code.line("int32_t total = 0;")
    yield
    if size % 2:
        code.line("*next = 0;")


def _take(code: CFunction, value: str) -> None:
    code.line(f"*next = (int16_t)({value});")
    code.line("total += *next++;")


def _weigh(code: CFunction, node: Synapses, sums: str, dtype: np.dtype) -> None:
    weights, pairs = code.memory.weights[node.name], ceil(prod(node.weight.shape[1:]) / 2)
    table, words = code.table("weight", weights.windows()), Packing(weights.bits, WINDOW_BLOCK).words
    for block, width in code.each_block(len(node.weight), WINDOW_BLOCK):
        places = at(sums, offset((block, WINDOW_BLOCK))), at(table, offset((block, pairs * words)))
        code.call(WeighWindow(pairs, width, weights.bits, TYPES[dtype]), *places, "state->window", "total")
