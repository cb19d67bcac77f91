"""Layers that are linear and have no memory: weights, scales and pools."""

from math import prod

import nir
import numpy as np

from snn_deploy import ir
from snn_deploy.frontends.nir_reader.metadata import Role
from snn_exporters.nir import weights
from snn_exporters.nir.circuit import Circuit, Wire
from snn_exporters.nir.valid import ValidLine

_WIDEST_DIAGONAL = 1024


def weighted(
    valid: ValidLine, node: ir.Conv | ir.Linear, given: ir.Shape, wire: Wire, steps: range | None
) -> Wire:
    """The bias is there during `steps`; without them it is the NIR node's own, and always there."""
    circuit, own_bias = valid.circuit, node.bias if steps is None else None
    across = (-1, *[1] * (len(node.shape) - 1)) if isinstance(node, ir.Conv) else (-1,)
    wire = circuit.reshaped(wire, given) if type(node) is ir.Conv else wire
    if type(node) is ir.Conv and wire.shape == given:
        weight = weights.ungrouped(circuit, node.weight, node.groups)
        wire = weights.conv(
            circuit, wire, weights.Kernel(weight, node.padding, node.stride, node.dilation), own_bias
        )
    else:
        one_row = isinstance(node, ir.Linear) and prod(given[:-1]) == 1
        weight = node.weight if one_row else weights.as_matrix(circuit, node, given)
        bias = None if own_bias is None else np.broadcast_to(own_bias.reshape(across), node.shape).ravel()
        wire = weights.matrix(circuit, wire, weight, bias)
    return wire if steps is None or node.bias is None else valid.plus(wire, node.bias.reshape(across), steps)


def as_diagonal(circuit: Circuit, node: ir.Affine, wire: Wire) -> Wire | None:
    """Importers run a 1x1 convolution but no Scale, which matters if they can run all the rest."""
    if node.per_step or len(wire.shape) > 3 or wire.shape[0] > _WIDEST_DIAGONAL:
        return None
    scale, offset = (circuit.spread(v[0], wire).reshape(wire.shape[0], -1) for v in (node.scale, node.offset))
    if (scale != scale[:, :1]).any() or (offset != offset[:, :1]).any():
        return None
    weight, bias = np.diag(scale[:, 0]), offset[:, 0].copy()
    if len(wire.shape) == 1:
        return weights.matrix(circuit, wire, weight, bias, Role.SCALE)
    kernel = weights.Kernel.plain(weight.reshape(*weight.shape, *[1] * (len(wire.shape) - 1)))
    return weights.conv(circuit, wire, kernel, bias, Role.SCALE)


def average(circuit: Circuit, node: ir.AvgPool, given: ir.Shape, wire: Wire) -> Wire:
    if (
        _is_stock(node, given, wire)
        and (node.divisor == prod(node.kernel)).all()
        and not np.any(node.padding)
    ):
        return circuit.add(nir.AvgPool2d(*_geometry(node)), wire, node.shape, main=True)
    return circuit.times(sum_pool(circuit, node, given, wire), 1 / node.divisor)


def sum_pool(circuit: Circuit, node: ir.Pool, given: ir.Shape, wire: Wire) -> Wire:
    if _is_stock(node, given, wire):
        return circuit.add(
            nir.SumPool2d(*_geometry(node)), wire, node.shape, main=isinstance(node, ir.AvgPool)
        )
    ones, gaps = np.ones((given[0], 1, *node.kernel), np.float32), (1,) * len(node.kernel)
    if wire.shape == given:
        kernel = weights.Kernel(weights.ungrouped(circuit, ones, given[0]), node.padding, node.stride, gaps)
        return weights.conv(circuit, wire, kernel, role=Role.POOL)
    window = {key: getattr(node, key) for key in ("name", "path", "shape", "stride", "padding")}
    depthwise = ir.Conv(**window, weight=ones, dilation=gaps, groups=given[0])
    return weights.matrix(circuit, wire, weights.as_matrix(circuit, depthwise, given), role=Role.POOL)


def _is_stock(node: ir.Pool, given: ir.Shape, wire: Wire) -> bool:
    sides = zip(node.padding, node.kernel, strict=True)
    even = all(before == after <= size // 2 for (before, after), size in sides)
    return even and len(node.kernel) == 2 and wire.shape == given


def _geometry(node: ir.Pool) -> tuple[np.ndarray, ...]:
    return np.array(node.kernel), np.array(node.stride), np.array(node.padding)[:, 0].copy()
