"""From a graph to its float program. This is the last place that knows of lags and of the head."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from snn_deploy import ir
from snn_deploy.ir.bounds import ANY
from snn_deploy.passes.pipeline import TO_STREAM, run_passes
from snn_deploy.program.nodes import FOREVER, Collect, Pointwise, copy_of, in_place_of
from snn_deploy.program.program import Program
from snn_deploy.program.schedule import is_read_early, needed_steps


def lower(graph: ir.Graph) -> Program:
    """The nodes of the graph keep their names. Raises `Refusal` for a shift that no delay line can hold."""
    # The program must be right for any input, so the range of the user's data is forgotten.
    graph = run_passes(graph.with_input(levels=None), TO_STREAM)
    names = ir.Names(node.name for node in graph.nodes)
    nodes = [graph.input, *_lowered(graph)]
    nodes.append(replace(copy_of(graph[graph.output], names.fresh("output")), origin=graph.latency))
    collect = Collect(
        name=names.fresh("readout"),
        path=nodes[-1].path,
        shape=graph.readout_shape,
        inputs=(nodes[-1].name,),
        how=graph.readout,
        steps=_own_steps(graph, graph[graph.output]),
        time_last=graph.output_layout is ir.Layout.TIME_LAST,
    )
    recorded = {node.name: _own_steps(graph, node) for node in graph.spiking}
    bounds = dict(graph.bounds)
    needed = needed_steps(nodes, recorded | {nodes[-1].name: collect.steps}, graph.latency)
    nodes = [*_with_cells_gated(nodes, needed, names, bounds), collect]
    if graph.latency and needed[graph.input.name].stop > graph.steps:
        # A graph that was lowered elsewhere may rely on zeros after the sample's last step.
        frame = replace(graph.input, name=names.fresh("frame"))
        nodes[:1] = frame, copy_of(frame, graph.input.name, range(graph.steps))
    if graph.head:
        head = _renamed(run_passes(graph.head, TO_STREAM), collect.name, names)
        nodes += [*_lowered(head), copy_of(head[head.output], names.fresh("result"))]
        bounds |= head.bounds
    return Program(
        nodes=tuple(nodes), bounds={n.name: bounds.get(n.name, ANY) for n in nodes}, recorded=recorded
    )


def _own_steps(graph: ir.Graph, node: ir.Node) -> range:
    return range(node.lag, node.lag + graph.steps)


def _lowered(graph: ir.Graph) -> Iterator[ir.Node]:
    """All but the input. Every per-element node becomes a `Pointwise`."""
    for node in graph.nodes:
        match node:
            case ir.Input():
                pass
            case ir.Window():
                # Without latency no step follows the sample's last, so it stays open for a longer stream.
                stop = FOREVER if not graph.latency and node.stop >= graph.steps else node.stop
                window = copy_of(graph[node.inputs[0]], node.name, range(node.start, stop))
                yield replace(window, path=node.path, origin=node.lag)
            case ir.Dynamics() | ir.Cell():
                yield in_place_of(node, node.cell.formula, node.cell)
            case ir.Valid():
                valid = (np.arange(graph.steps + 1) < graph.steps).reshape(-1, *[1] * len(node.shape))
                constants = {"valid": valid.astype(np.float32)}
                formula = ir.Formula(arguments=(), constants=constants, instructions=(), result="valid")
                yield replace(in_place_of(node, formula), origin=0)
            case ir.Elementwise() | ir.Affine() | ir.Add() | ir.Product():
                yield in_place_of(node, node.formula)
            case _:
                yield replace(node, lag=0)


def _with_cells_gated(
    nodes: list[ir.Node], needed: Mapping[str, range], names: ir.Names, bounds: dict[str, ir.Bounds]
) -> Iterator[ir.Node]:
    """A graph's neuron gives zero before its lag. Where that is read, a window gives it, with `bounds`."""
    gates = {
        node.name: copy_of(node, names.fresh(node.name), range(node.origin, FOREVER))
        for node in nodes
        if isinstance(node, Pointwise) and is_read_early(node, needed[node.name])
    }
    bounds |= {gate.name: bounds[name] for name, gate in gates.items()}
    for node in nodes:
        yield replace(node, inputs=tuple(gates[name].name if name in gates else name for name in node.inputs))
        if node.name in gates:
            yield gates[node.name]


def _renamed(head: ir.Graph, readout: str, names: ir.Names) -> ir.Graph:
    """A head whose input is the node `readout`, and whose other names are fresh."""
    new = {node.name: readout if node is head.input else names.fresh(node.name) for node in head.nodes}
    nodes = (replace(n, name=new[n.name], inputs=tuple(map(new.__getitem__, n.inputs))) for n in head.nodes)
    return head.with_nodes(nodes, new[head.output])
