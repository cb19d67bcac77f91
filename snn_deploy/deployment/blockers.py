"""What stands between a graph and a target. A target sees only the operations that it lists."""

from collections.abc import Iterator
from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.ir.nodes import OPERATIONS
from snn_deploy.messages.errors import Blocker
from snn_deploy.passes.pipeline import DROP_IDENTITIES, run_passes
from snn_deploy.targets.target import Target, working_targets


def as_given_to(target: Target, graph: ir.Graph, levels: tuple[int, int] = (0, 1)) -> ir.Graph:
    """`levels` are the least and the most events in a bin of the data."""
    graph = run_passes(graph if target.holds_head else graph.without_head(), [DROP_IDENTITIES])
    if target.bounded_input and graph.input.signal is ir.Signal.SPIKES and graph.input.levels is None:
        graph = graph.with_input(levels=levels)
    return graph


def blockers_of(target: Target, graph: ir.Graph) -> list[Blocker]:
    """All of them at once, for a graph from `as_given_to`."""
    nodes = (*graph.nodes, *(graph.head.nodes if graph.head else ()))
    lacking = [node for node in nodes if type(node) not in target.operations]
    if not lacking:
        return list(dict.fromkeys(target.blockers(graph)))
    cures = {kind: _cure(kind) for kind in set(map(type, lacking))}
    blockers = [Blocker(node.path, f"{node.words}, {cures[type(node)]}") for node in lacking]
    names, paths = ir.Names(node.name for node in graph.nodes), {node.path for node in lacking}
    rest = graph.without_head().with_nodes(
        part
        for node in graph.nodes
        for part in (_stand_in(graph, node, names) if node in lacking else [node])
    )
    return list(dict.fromkeys(blockers + [each for each in target.blockers(rest) if each.path not in paths]))


def _cure(kind: type[ir.Node]) -> str:
    if kind not in OPERATIONS:
        return "which snn-deploy does not know."
    # A target that lists only some operations may take only some forms of this one.
    others = " or ".join(name for name, each in working_targets() if {*each.operations} >= {*OPERATIONS})
    return f"which this target lacks. Use --target {others}." if others else "which this target lacks."


def _stand_in(graph: ir.Graph, node: ir.Node, names: ir.Names) -> Iterator[ir.Node]:
    """Plain nodes of the same shape and signal, so that a target can judge layers beside a refused one."""

    def plain(kind: type[ir.Node], name: str, inputs: tuple[str, ...], **fields: object) -> ir.Node:
        return kind(name=name, path=node.path, shape=node.shape, inputs=inputs, lag=node.lag, **fields)

    fires = graph.signals[node.name] is ir.Signal.SPIKES
    name = names.fresh(node.name) if fires else node.name
    if len(node.inputs) > 1 and set(graph.given_shapes(node)) == {node.shape}:
        yield plain(ir.Add, name, node.inputs)
    elif [prod(shape) for shape in graph.given_shapes(node)] == [prod(node.shape)]:
        yield plain(ir.Reshape, name, node.inputs)
    else:
        yield plain(ir.Gather, name, node.inputs or (graph.input.name,), index=np.zeros(node.shape, np.int32))
    if fires:
        one = ir.per_element(1, node.shape)
        yield plain(
            ir.Neuron, node.name, (name,), decay=one / 2, gain=one, threshold=one, reset_value=0 * one
        )
