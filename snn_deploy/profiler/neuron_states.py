"""A node has one output, so a potential that is read beside its spikes gets a node of its own.

The two are one layer of neurons, which is updated once a step.
"""

from collections.abc import Collection

from snn_deploy import ir

_Passing = ir.Add | ir.Affine | ir.Delay | ir.Shift


def states_of_neurons(graph: ir.Graph, firing: Collection[str]) -> set[str]:
    """The nodes with state that give no spikes, and belong to a layer that is `firing`."""
    neurons = [node for node in graph.nodes if node.name in firing]
    others = [node for node in graph.nodes if isinstance(node, ir.Stateful) and node.name not in firing]
    return {node.name for node in others if any(_belongs_to(graph, node, each) for each in neurons)}


def _belongs_to(graph: ir.Graph, state: ir.Node, neuron: ir.Node) -> bool:
    if (state.path, state.shape) != (neuron.path, neuron.shape):
        return False
    pair, currents = {state.name, neuron.name}, _currents(graph, neuron)
    return currents == {state.name} or currents - pair == _currents(graph, state) - pair


def _currents(graph: ir.Graph, node: ir.Node) -> set[str]:
    """What it reads, through sums, scales, delays and shifts."""
    read, waiting = set[str](), list(node.inputs)
    while waiting:
        if (name := waiting.pop()) not in read:
            read.add(name)
            waiting += graph[name].inputs if isinstance(graph[name], _Passing) else ()
    return {name for name in read if not isinstance(graph[name], _Passing)}
