"""Layers that are linear and have no memory: weights, scales and pools."""

from math import prod

import nir
import numpy as np

from snn_deploy import ir
from snn_exporters.nir import weights
from snn_exporters.nir.builder import NirBuilder, Wire
from snn_exporters.nir.reader.metadata import NodeRole
from snn_exporters.nir.valid import ValidLine

_WIDEST_DIAGONAL = 1024  # channels; a diagonal matrix grows as their square


def weighted(
    valid: ValidLine, node: ir.Conv | ir.Linear, given: ir.Shape, wire: Wire, steps: range | None
) -> Wire:
    """The bias is there during `steps`; without them it is the NIR node's own, and always there."""
    builder, own_bias = valid.builder, node.bias if steps is None else None
    across = (-1, *[1] * (len(node.shape) - 1)) if isinstance(node, ir.Conv) else (-1,)
    wire = builder.reshaped(wire, given) if type(node) is ir.Conv else wire
    if type(node) is ir.Conv and wire.shape == given:
        weight = weights.ungrouped(builder, node.weight, node.groups)
        wire = weights.conv(
            builder, wire, weights.ConvKernel(weight, node.padding, node.stride, node.dilation), own_bias
        )
    else:
        one_row = isinstance(node, ir.Linear) and prod(given[:-1]) == 1
        weight = node.weight if one_row else weights.as_matrix(builder, node, given)
        bias = None if own_bias is None else np.broadcast_to(own_bias.reshape(across), node.shape).ravel()
        wire = weights.matrix(builder, wire, weight, bias)
    return wire if steps is None or node.bias is None else valid.plus(wire, node.bias.reshape(across), steps)


def as_diagonal(builder: NirBuilder, node: ir.Affine, wire: Wire) -> Wire | None:
    """A scale and offset for each channel as diagonal weights, since other importers cannot run a Scale."""
    if node.per_step or len(wire.shape) > 3 or wire.shape[0] > _WIDEST_DIAGONAL:
        return None
    scale, offset = (builder.spread(v[0], wire).reshape(wire.shape[0], -1) for v in (node.scale, node.offset))
    if (scale != scale[:, :1]).any() or (offset != offset[:, :1]).any():
        return None
    weight, bias = np.diag(scale[:, 0]), offset[:, 0].copy()
    if len(wire.shape) == 1:
        return weights.matrix(builder, wire, weight, bias, NodeRole.SCALE)
    kernel = weights.ConvKernel.plain(weight.reshape(*weight.shape, *[1] * (len(wire.shape) - 1)))
    return weights.conv(builder, wire, kernel, bias, NodeRole.SCALE)


def average(builder: NirBuilder, node: ir.AvgPool, given: ir.Shape, wire: Wire) -> Wire:
    plain = (node.divisor == prod(node.kernel)).all() and not np.any(node.padding)
    if plain and _is_stock(node, given, wire):
        return builder.add(nir.AvgPool2d(*_geometry(node)), wire, node.shape, main=True)
    return builder.times(_sum_pool(builder, node, given, wire), 1 / node.divisor)


def _sum_pool(builder: NirBuilder, node: ir.AvgPool, given: ir.Shape, wire: Wire) -> Wire:
    if _is_stock(node, given, wire):
        return builder.add(nir.SumPool2d(*_geometry(node)), wire, node.shape, main=True)
    ones, gaps = np.ones((given[0], 1, *node.kernel), np.float32), (1,) * len(node.kernel)
    if wire.shape == given:
        kernel = weights.ConvKernel(
            weights.ungrouped(builder, ones, given[0]), node.padding, node.stride, gaps
        )
        return weights.conv(builder, wire, kernel, role=NodeRole.POOL)
    window = {key: getattr(node, key) for key in ("name", "path", "shape", "stride", "padding")}
    depthwise = ir.Conv(**window, weight=ones, dilation=gaps, groups=given[0])
    return weights.matrix(builder, wire, weights.as_matrix(builder, depthwise, given), role=NodeRole.POOL)


def _is_stock(node: ir.AvgPool, given: ir.Shape, wire: Wire) -> bool:
    """Whether NIR's own pools can state its windows."""
    sides = zip(node.padding, node.kernel, strict=True)
    even = all(before == after <= size // 2 for (before, after), size in sides)
    return even and len(node.kernel) == 2 and wire.shape == given


def _geometry(node: ir.AvgPool) -> tuple[np.ndarray, ...]:
    return np.array(node.kernel), np.array(node.stride), np.array(node.padding)[:, 0].copy()
