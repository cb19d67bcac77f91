"""A stand-in for a large graph, whose structure can be judged without writing out its synapses."""

from dataclasses import replace

import numpy as np

from snn_deploy import ir

LARGE = 2**24  # multiplications a step


def thinned(graph: ir.Graph) -> ir.Graph | None:
    """The graph with one weight for each output, if its layers could unfold into large matrices."""
    layers = [node for node in graph.nodes if isinstance(node, ir.Conv | ir.Linear)]
    size = sum(node.dense_operations(graph.given_shapes(node)) for node in layers)
    if size <= LARGE or not any(map(_unfolds, graph.nodes)):
        return None
    thin = {node.name: replace(node, weight=_largest_of_each_row(node.weight)) for node in layers}
    return graph.with_nodes(thin.get(node.name, node) for node in graph.nodes)


def _unfolds(node: ir.Node) -> bool:
    """Whether it can leave shared weights without the form of a 2-D convolution."""
    return isinstance(node, ir.Gather | ir.Conv3d) or (isinstance(node, ir.Linear) and len(node.shape) > 1)


def _largest_of_each_row(weight: np.ndarray) -> np.ndarray:
    rows = weight.reshape(len(weight), -1)
    kept, places = np.zeros_like(rows), (np.arange(len(rows)), abs(rows).argmax(axis=1))
    kept[places] = rows[places]
    return kept.reshape(weight.shape)
