"""Fold batch norm, and any other per-channel scale and offset, into the weights before it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from snn_deploy import ir


def fold_affines(graph: ir.Graph) -> ir.Graph:
    nodes: dict[str, ir.Node] = {}
    folded_into: dict[str, str] = {}
    for node in graph.nodes:
        if isinstance(node, ir.Affine):
            [source] = node.inputs
            layer = nodes[folded_into.get(source, source)]
            if isinstance(layer, ir.Conv | ir.Linear) and _can_fold(graph, node, layer):
                nodes[layer.name] = _folded(layer, node)
                folded_into[node.name] = layer.name
                continue
        nodes[node.name] = node
    rewired = (
        replace(node, inputs=tuple(folded_into.get(name, name) for name in node.inputs))
        for node in nodes.values()
    )
    return graph.with_nodes(rewired, folded_into.get(graph.output))


def foldable(graph: ir.Graph) -> Iterator[ir.Affine]:
    for node in graph.nodes:
        if isinstance(node, ir.Affine):
            layer = graph[node.inputs[0]]
            if isinstance(layer, ir.Conv | ir.Linear) and _can_fold(graph, node, layer):
                yield node


def _can_fold(graph: ir.Graph, affine: ir.Affine, layer: ir.Conv | ir.Linear) -> bool:
    [source] = affine.inputs
    if len(graph.readers[source]) > 1 or source == graph.output:
        return False
    channel_axis = 1 if isinstance(layer, ir.Conv) else -1
    return all(values.size == values.shape[channel_axis] for values in (affine.scale, affine.offset))


def _folded(layer: ir.Conv | ir.Linear, affine: ir.Affine) -> ir.Node:
    scale, offset = (
        np.broadcast_to(values.ravel().astype(np.float64), len(layer.weight))
        for values in (affine.scale, affine.offset)
    )
    weight = layer.weight * scale.reshape(-1, *[1] * (layer.weight.ndim - 1))
    bias = offset if layer.bias is None else layer.bias * scale + offset
    return replace(
        layer, weight=weight.astype(np.float32), bias=bias.astype(np.float32) if bias.any() else None
    )
