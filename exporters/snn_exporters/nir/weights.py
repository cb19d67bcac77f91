"""Convolutions and matrices in the forms that `nir.read` accepts: ungrouped, square and evenly padded."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod

import nir
import numpy as np

from snn_deploy import ir
from snn_exporters.nir.builder import OTHER_TARGETS, NirBuilder, Wire
from snn_exporters.nir.reader.metadata import NodeRole
from snn_exporters.synapses import maps
from snn_exporters.synapses.layers import weights_of

MAX_EXPANDED = 2**25  # weights of a layer that is written with added zeros
_ODD_KERNEL = "has a kernel or padding that NIR cannot state"


@dataclass(frozen=True)
class ConvKernel:
    """A convolution over one or two axes, without groups. Negative padding crops."""

    weight: np.ndarray
    padding: ir.Padding
    stride: ir.Shape
    dilation: ir.Shape

    @classmethod
    def plain(cls, weight: np.ndarray, padding: ir.Padding | None = None) -> "ConvKernel":
        rank = weight.ndim - 2
        return cls(weight, padding or ((0, 0),) * rank, (1,) * rank, (1,) * rank)


def conv(
    builder: NirBuilder,
    wire: Wire,
    kernel: ConvKernel,
    bias: np.ndarray | None = None,
    role: NodeRole | None = None,
) -> Wire:
    square = len(set(kernel.weight.shape[2:])) == 1
    if not square or not all(before == after >= 0 for before, after in kernel.padding):
        wire, kernel = _evened(builder, wire, kernel)
    weight, size = kernel.weight.astype(np.float32, copy=False), wire.shape[1:]
    bias = np.zeros(len(weight), np.float32) if bias is None else bias
    padding = tuple(before for before, _ in kernel.padding)
    if len(size) == 1:
        node = nir.Conv1d(size[0], weight, kernel.stride[0], padding[0], kernel.dilation[0], 1, bias)
    else:
        node = nir.Conv2d(size, weight, kernel.stride, padding, kernel.dilation, 1, bias)
    shape = ir.windowed_shape(size, weight.shape[2:], kernel.stride, kernel.padding, kernel.dilation)
    return builder.add(node, wire, (len(weight), *shape), role, main=role is None)


def matrix(
    builder: NirBuilder,
    wire: Wire,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    role: NodeRole | None = None,
) -> Wire:
    weight = weight.astype(np.float32, copy=False)
    node = nir.Linear(weight) if bias is None else nir.Affine(weight, bias)
    return builder.add(node, builder.flat(wire), (len(weight),), role, main=role is None)


def ungrouped(builder: NirBuilder, weight: np.ndarray, groups: int) -> np.ndarray:
    if groups == 1:
        return weight
    shape = (len(weight), groups * weight.shape[1], *weight.shape[2:])
    why = "has groups, which nir.read cannot check"
    return expanded(builder, shape, why, lambda: maps.regrouped(weight, groups, 1))


def as_matrix(builder: NirBuilder, node: ir.Conv | ir.Linear, given: ir.Shape) -> np.ndarray:
    """A linear layer of any kind, less its bias, as one matrix on its flattened input."""
    why = "needs axes that NIR, which can only flatten, cannot give it"
    if isinstance(node, ir.Conv3d):
        why = "is a 3-D convolution, for which NIR has no node"
    shape = (prod(node.shape), prod(given))
    return expanded(builder, shape, why, lambda: maps.matrix(weights_of(node, given)).toarray())


def selection(builder: NirBuilder, sources: np.ndarray, inputs: int, why: str) -> np.ndarray:
    """The matrix whose output i is input `sources[i]`, or zero where that is -1."""
    shape = (len(sources), inputs)
    return expanded(
        builder, shape, why, lambda: np.equal.outer(sources, np.arange(inputs)).astype(np.float32)
    )


def expanded(builder: NirBuilder, shape: ir.Shape, why: str, make: Callable[[], np.ndarray]) -> np.ndarray:
    """Weights that NIR needs with added zeros, for the reason `why`. They are made only if they fit."""
    if prod(shape) > MAX_EXPANDED:
        raise too_large(prod(shape), why)
    return np.broadcast_to(np.float32(0), shape) if builder.dry_run else make()


def too_large(count: int, why: str) -> maps.Inexpressible:
    return maps.Inexpressible(
        f"{why}, and would take {count:,} weights written out in full; the limit is {MAX_EXPANDED:,}. "
        f"{OTHER_TARGETS}"
    )


def _evened(builder: NirBuilder, wire: Wire, kernel: ConvKernel) -> tuple[Wire, ConvKernel]:
    """The same convolution, square and evenly padded: zeros around its kernel meet the added padding."""
    spans = (np.array(kernel.weight.shape[2:]) - 1) * kernel.dilation + 1
    padding = np.array(kernel.padding)
    if len(set((spans - padding.sum(axis=1)) % 2)) > 1:
        wire = _one_row_and_two_columns_more(builder, wire)
        padding[:, 1] -= (1, 2)
    even = padding.max(axis=1, initial=0)
    sides = spans + 2 * even - padding.sum(axis=1)
    even += (sides.max() - sides) // 2
    size = (*kernel.weight.shape[:2], *[int(sides.max())] * len(spans))
    places = zip(even - padding[:, 0], spans, kernel.dilation, strict=True)

    def widened() -> np.ndarray:
        full = np.zeros(size, np.float32)
        full[:, :, *(slice(start, start + span, gap) for start, span, gap in places)] = kernel.weight
        return full

    weight = expanded(builder, size, _ODD_KERNEL, widened)
    widths = tuple((width, width) for width in even.tolist())
    return wire, replace(kernel, weight=weight, padding=widths, dilation=(1,) * len(spans))


def _one_row_and_two_columns_more(builder: NirBuilder, wire: Wire) -> Wire:
    """The map with added zeros, so that one side changes by an odd amount and the other by an even one.

    Of square, evenly padded convolutions, only one with a dilation for each axis can do that.
    """
    channels, corner = wire.shape[0], np.array([[0, 0], [0, 1]], np.float32)
    size = (channels, channels, *corner.shape)
    weight = expanded(builder, size, _ODD_KERNEL, lambda: np.multiply.outer(np.eye(channels), corner))
    return conv(builder, wire, ConvKernel(weight, ((1, 1), (2, 2)), (1, 1), (1, 2)), role=NodeRole.WIRING)
