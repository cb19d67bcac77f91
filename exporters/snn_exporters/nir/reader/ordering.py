"""Put nodes in an order to run them in, giving each loop that has no delay one of one step."""

from dataclasses import replace

import networkx as nx

from snn_deploy import ir

Nodes = dict[str, ir.Node]


def delay_loops(nodes: Nodes, names: ir.Names) -> list[ir.Delay]:
    """Change `nodes` so that every loop holds a delay. It goes on the spikes that are fed back."""
    instant = _edges(nodes)
    instant.remove_edges_from([edge for edge in instant.edges if isinstance(nodes[edge[1]], ir.Delay)])
    added = []
    for source, reader in _back_edges(instant):
        while _only_passes_on(nodes[source], instant):
            source, reader = nodes[source].inputs[0], source
        fed = nodes[source]
        name = names.fresh(f"{source}.delay")
        added.append(ir.Delay(name=name, path=nodes[reader].path, shape=fed.shape, inputs=(source,), steps=1))
        inputs = tuple(name if given == source else given for given in nodes[reader].inputs)
        nodes[name], nodes[reader] = added[-1], replace(nodes[reader], inputs=inputs)
    return added


def in_order(nodes: Nodes) -> tuple[ir.Node, ...]:
    """Each node comes as late as it can, so that a run holds few values at once."""
    edges = _edges(nodes)
    for loop in list(nx.strongly_connected_components(edges)):
        delays = (nodes[name] for name in loop if isinstance(nodes[name], ir.Delay))
        edges.remove_edges_from((delay.inputs[0], delay.name) for delay in delays if delay.inputs[0] in loop)
    waves = nx.topological_generations(edges.reverse(copy=False))
    from_the_end = {name: distance for distance, wave in enumerate(waves) for name in wave}
    return tuple(sorted(nodes.values(), key=lambda node: -from_the_end[node.name]))


def _edges(nodes: Nodes) -> nx.DiGraph:
    edges = nx.DiGraph()
    edges.add_nodes_from(nodes)
    edges.add_edges_from((name, node.name) for node in nodes.values() for name in node.inputs)
    return edges


def _back_edges(edges: nx.DiGraph) -> list[tuple[str, str]]:
    open_nodes, found = set(), []
    for source, reader, kind in nx.dfs_labeled_edges(edges):
        if kind == "forward":
            open_nodes.add(reader)
        elif kind == "reverse":
            open_nodes.remove(reader)
        elif reader in open_nodes:
            found.append((source, reader))
    return found


def _only_passes_on(node: ir.Node, edges: nx.DiGraph) -> bool:
    """Whether a delay behind the node may move in front of it, closer to the spikes."""
    return not isinstance(node, ir.Stateful) and len(node.inputs) == 1 and edges.out_degree(node.name) == 1
