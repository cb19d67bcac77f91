"""Concatenation, slicing, padding and transposition, as weights of zero and one."""

from math import prod

import numpy as np

from snn_deploy import ir
from snn_exporters.nir import weights
from snn_exporters.nir.builder import NirBuilder, Wire
from snn_exporters.nir.reader.metadata import NodeRole

_WHY = "moves values in a way that NIR has no node for"


def routes(index: np.ndarray, shapes: list[ir.Shape]) -> list[np.ndarray]:
    """A gather's index for each of its inputs alone, with -1 where another input or none is read."""
    ends = np.cumsum([prod(shape) for shape in shapes])
    starts = [0, *ends[:-1]]
    return [np.where((index >= a) & (index < b), index - a, -1) for a, b in zip(starts, ends, strict=True)]


def translate_gather(builder: NirBuilder, node: ir.Gather, wires: list[Wire]) -> Wire:
    parts = list(zip(wires, routes(node.index, [wire.shape for wire in wires]), strict=True))
    parts = [(wire, route) for wire, route in parts if route.max() >= 0] or parts[:1]
    kernels = [_as_kernel(builder, route, wire.shape) for wire, route in parts]
    if all(kernels):
        pairs = zip(parts, filter(None, kernels), strict=True)
        return builder.sum(
            [weights.conv(builder, wire, kernel, role=NodeRole.WIRING) for (wire, _), kernel in pairs]
        )
    return builder.sum([_by_matrix(builder, wire, route.ravel()) for wire, route in parts])


def _by_matrix(builder: NirBuilder, wire: Wire, route: np.ndarray) -> Wire:
    selection = weights.selection(builder, route, prod(wire.shape), _WHY)
    return weights.matrix(builder, wire, selection, role=NodeRole.WIRING)


def _as_kernel(builder: NirBuilder, route: np.ndarray, given: ir.Shape) -> weights.ConvKernel | None:
    """A 1x1 convolution, if the route takes whole channels and pads, crops or strides all alike.

    The stride and the padding are read off the first channel that is used, and then checked everywhere.
    """
    if route.ndim != len(given) or len(given) not in (2, 3) or route.max() < 0:
        return None
    places = np.argwhere(route >= 0)
    first, last = places[0], places[places[:, 0] == places[0, 0]][-1]
    source_first, source_last = (np.array(np.unravel_index(route[tuple(p)], given)) for p in (first, last))
    stride = np.maximum((source_last - source_first) // np.maximum(last - first, 1), 1)[1:]
    before = first[1:] * stride - source_first[1:]
    channels = route.reshape(len(route), -1).max(axis=1) // prod(given[1:])
    axes = np.ix_(
        channels, *(np.arange(n) * s - b for n, s, b in zip(route.shape[1:], stride, before, strict=True))
    )
    inside = np.all(
        np.broadcast_arrays(*((at >= 0) & (at < n) for at, n in zip(axes, given, strict=True))), axis=0
    )
    if not np.array_equal(route, np.where(inside, np.ravel_multi_index(axes, given, mode="clip"), -1)):
        return None
    after = (np.array(route.shape[1:]) - 1) * stride + 1 - before - given[1:]
    after = np.where((after < before) & (before < after + stride), before, after)  # gives the same size
    weight = weights.selection(builder, channels, given[0], _WHY)
    weight = weight.reshape(*weight.shape, *[1] * len(stride))
    padding = tuple(zip(before.tolist(), after.tolist(), strict=True))
    return weights.ConvKernel(weight, padding, tuple(stride.tolist()), (1,) * len(stride))
