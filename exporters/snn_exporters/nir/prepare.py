"""Bring a graph to the form that is translated node by node."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.passes.pipeline import FOLD, TO_STREAM, Pass
from snn_exporters.nir.neurons import takes_its_gain
from snn_exporters.nir.wiring import routes


def _into_weights(graph: ir.Graph) -> ir.Graph:
    """Make gains and gathers part of the weights next to them."""
    names = ir.Names(node.name for node in graph.nodes)
    return graph.with_nodes(part for node in graph.nodes for part in _rewritten(graph, node, names))


PASSES = (FOLD, Pass("move gains into weights", _into_weights), *TO_STREAM)


def _rewritten(graph: ir.Graph, node: ir.Node, names: ir.Names) -> Iterator[ir.Node]:
    if isinstance(node, ir.Dynamics) and not takes_its_gain(node):
        name, zero = names.fresh(f"{node.name}.gain"), ir.per_element(0, node.shape)
        place = {"path": node.path, "shape": node.shape, "inputs": node.inputs}
        yield ir.Affine(name=name, **place, scale=node.gain[None], offset=zero[None])  # type: ignore[arg-type]
        yield replace(node, inputs=(name,), gain=zero + 1)
    elif isinstance(node, ir.Linear) and len(node.shape) == 1 and (gather := _gather_before(graph, node)):
        yield from _on_each_input(node, gather, [graph[name] for name in gather.inputs], names)
    else:
        yield node


def _gather_before(graph: ir.Graph, node: ir.Node) -> ir.Gather | None:
    while isinstance(node := graph[node.inputs[0]], ir.Reshape):
        pass
    return node if isinstance(node, ir.Gather) else None


def _on_each_input(
    layer: ir.Linear, gather: ir.Gather, sources: list[ir.Node], names: ir.Names
) -> Iterator[ir.Node]:
    parts: list[str] = []
    for source, route in zip(sources, routes(gather.index.ravel(), [s.shape for s in sources]), strict=True):
        flat, size = names.fresh(f"{layer.name}.flatten"), prod(source.shape)
        yield ir.Reshape(name=flat, path=layer.path, shape=(size,), inputs=(source.name,))
        columns = np.zeros((size, len(layer.weight)), np.float32)
        np.add.at(columns, route[route >= 0], layer.weight.T[route >= 0])
        bias = None if parts else layer.bias
        parts.append(layer.name if len(sources) == 1 else names.fresh(layer.name))
        yield replace(layer, name=parts[-1], inputs=(flat,), weight=columns.T.copy(), bias=bias)
    if len(parts) > 1:
        yield ir.Add(name=layer.name, path=layer.path, shape=layer.shape, inputs=tuple(parts))
