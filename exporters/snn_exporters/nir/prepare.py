"""The passes that rewrite a graph with only those operations that have a translation to NIR."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from snn_deploy import ir
from snn_deploy.targets import FOLD, TO_STREAM, Pass, SpikesOnly
from snn_exporters.nir import weights
from snn_exporters.nir.neurons import takes_its_gain
from snn_exporters.nir.wiring import routes


def _into_weights(graph: ir.Graph) -> ir.Graph:
    """Make gains and gathers part of the weights next to them."""
    names = ir.Names(node.name for node in graph.nodes)
    return graph.with_nodes(part for node in graph.nodes for part in _rewritten(graph, node, names))


def _into_pools(graph: ir.Graph) -> ir.Graph:
    """A reduction is a pool, and a product of two signals as matrices is a pool of all their pairs."""
    names, nodes = ir.Names(node.name for node in graph.nodes), list[ir.Node]()
    for node in graph.nodes:
        given = graph.given_shapes(node)
        if isinstance(node, ir.Reduce):
            nodes += _pooled(node, node.inputs[0], given[0], node.reduction, names)
        elif isinstance(node, ir.MatMul) and pairing_weights(given) <= weights.MAX_EXPANDED:
            nodes += _paired(node, given, names)
        else:
            nodes.append(node)
    return graph.with_nodes(nodes)


TO_LAYERS = (
    FOLD,
    Pass("move gains into weights", _into_weights),
    Pass("turn reductions into pools", _into_pools),
    *TO_STREAM,
)
# NIR would need a dense matrix to stack thresholds, so each is a node of its own.
SPIKES_ONLY = SpikesOnly(most_neurons=1024)


def pairing_weights(given: list[ir.Shape]) -> int:
    """The size of the largest matrix that routes or sums the pairs of a `MatMul`."""
    left, right = given
    pairs = prod(left) * right[-1]
    return pairs * max(prod(left), prod(right), pairs // left[-1])


def _paired(node: ir.MatMul, given: list[ir.Shape], names: ir.Names) -> Iterator[ir.Node]:
    """Line up both factors of every term of the matrix product, multiply them, and sum."""
    left, right = (np.arange(prod(shape)).reshape(shape) for shape in given)
    shape, sides = (prod(node.shape), left.shape[-1]), []
    indices = np.broadcast_arrays(left[:, :, None], right.swapaxes(1, 2)[:, None])
    for source, index in zip(node.inputs, indices, strict=True):
        sides.append(name := names.fresh(f"{node.name}.side"))
        yield ir.Gather(name=name, path=node.path, shape=shape, inputs=(source,), index=index.reshape(shape))
    pairs = names.fresh(f"{node.name}.pairs")
    yield ir.Product(name=pairs, path=node.path, shape=shape, inputs=tuple(sides))
    yield from _pooled(node, pairs, shape, ir.Reduction.SUM, names)


def _pooled(
    node: ir.Node, source: str, given: ir.Shape, reduction: ir.Reduction, names: ir.Names
) -> list[ir.Node]:
    """Nodes that reduce the last axis of `source`, and end in `node`'s name and shape."""
    chain: list[ir.Node] = []

    def then(kind: type[ir.Node], shape: ir.Shape, **fields: Any) -> None:
        name, inputs = names.fresh(f"{node.name}.{reduction}"), (chain[-1].name if chain else source,)
        chain.append(kind(name=name, path=node.path, shape=shape, inputs=inputs, **fields))

    def negate_for_minimum(shape: ir.Shape) -> None:
        if reduction is ir.Reduction.MIN:
            minus = ir.per_element(-1, (1, *shape))
            then(ir.Affine, shape, scale=minus, offset=np.zeros_like(minus))

    if len(given) not in (2, 3):
        then(ir.Reshape, given := (prod(given[:-1]), given[-1]))
    shape = (*given[:-1], 1)
    kernel = (1, given[-1]) if len(given) == 3 else (given[-1],)
    window = {"kernel": kernel, "stride": kernel, "padding": ((0, 0),) * len(kernel)}
    negate_for_minimum(given)
    if reduction is ir.Reduction.SUM:
        then(ir.AvgPool, shape, **window, divisor=ir.per_element(1, shape))
    else:
        then(ir.MaxPool, shape, **window)
    negate_for_minimum(shape)
    return [*chain, ir.Reshape(name=node.name, path=node.path, shape=node.shape, inputs=(chain[-1].name,))]


def _rewritten(graph: ir.Graph, node: ir.Node, names: ir.Names) -> Iterator[ir.Node]:
    if isinstance(node, ir.Dynamics) and not takes_its_gain(node):
        name, zero = names.fresh(f"{node.name}.gain"), ir.per_element(0, node.shape)
        yield ir.Affine(
            name=name,
            path=node.path,
            shape=node.shape,
            inputs=node.inputs,
            scale=node.gain[None],
            offset=zero[None],
        )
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
    """A linear layer behind a gather, as one with reordered columns on each of the gather's inputs."""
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
