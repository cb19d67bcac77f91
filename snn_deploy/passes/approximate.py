"""Swap what neuromorphic targets lack for the nearest thing that they have. Only ever on request."""

from dataclasses import replace

from snn_deploy import ir


def subtracting(graph: ir.Graph) -> list[ir.Neuron]:
    return [node for node in graph.neurons if node.reset in (ir.Reset.SUBTRACT, ir.Reset.SUBTRACT_NEXT)]


def reset_to_zero(graph: ir.Graph, name: str) -> ir.Graph:
    neuron = graph[name]
    assert isinstance(neuron, ir.Neuron)
    hard = replace(neuron, reset=ir.Reset.TO_VALUE, reset_value=ir.per_element(0, neuron.shape))
    return replace(graph, source=None).with_nodes(hard if node is neuron else node for node in graph.nodes)


def pools_of_currents(graph: ir.Graph) -> list[ir.MaxPool]:
    """Those that can change places with the neurons that they feed."""
    return [
        node
        for node in graph.nodes
        if isinstance(node, ir.MaxPool)
        and graph.signals[node.name] is ir.Signal.ANALOG
        and _up_to_neuron(graph, node)
    ]


def pool_behind_neuron(graph: ir.Graph, name: str) -> ir.Graph:
    """Each current gets a neuron of its own, and the pool takes their spikes."""
    pool = graph[name]
    moved = _up_to_neuron(graph, pool)
    neuron = moved[-1]
    [shape], nodes = graph.given_shapes(pool), []
    for node in graph.nodes:
        if node in moved:
            nodes.append(replace(node, shape=shape, inputs=pool.inputs if node is moved[0] else node.inputs))
        elif node is not pool:
            nodes.append(replace(node, inputs=tuple(name if n == neuron.name else n for n in node.inputs)))
        if node is neuron:
            nodes.append(replace(pool, inputs=(neuron.name,)))
    return replace(graph, source=None).with_nodes(nodes, name if graph.output == neuron.name else None)


def _up_to_neuron(graph: ir.Graph, pool: ir.Node) -> list[ir.Node]:
    """The rising scales after a pool and then its neurons, if they are the same at every position."""
    found, node, plane = [], pool, len(pool.shape) - 1
    while not isinstance(node, ir.Neuron):
        if len(graph.readers[node.name]) != 1 or node.name == graph.output:
            return []
        [node] = graph.readers[node.name]
        rises = (isinstance(node, ir.Affine) and (node.scale >= 0).all()) or (
            isinstance(node, ir.Neuron) and (node.gain >= 0).all()
        )
        if not rises or any(max(values.shape[-plane:]) > 1 for values in node.arrays().values()):
            return []
        found.append(node)
    return found
