"""For Lava in float: what no stock process can hold becomes cells, which get generated processes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.targets import Rewritten
from snn_exporters.loihi.lowering.neurons import filters_in_synapses

MAX_WINDOW = 64  # each place of a maximum's window is a port, with a synapse process of its own

Function = ir.Elementwise | ir.Product


def last_layer(graph: ir.Graph) -> ir.Node:
    last = graph[graph.output]
    while isinstance(last, ir.Reshape):
        last = graph[last.inputs[0]]
    return last


def with_states_as_cells(graph: ir.Graph) -> ir.Graph:
    """Stock processes would unroll some states into delayed synapses, and a loop into relays."""
    names, last = ir.Names(node.name for node in graph.nodes), last_layer(graph)
    parts: dict[str, list[ir.Node]] = {}
    for stage in graph.stages:
        in_loop = len(stage) > 1
        for node in stage:
            is_hidden_integrator = isinstance(node, ir.Integrator) and (in_loop or node is not last)
            is_function = isinstance(node, Function) or (isinstance(node, ir.Affine) and node.per_step)
            if is_hidden_integrator or filters_in_synapses(node, graph.steps) or (in_loop and is_function):
                parts[node.name] = [_as_cell(node)]
        for delay in _delays_without_a_neuron([parts.get(node.name, [node])[0] for node in stage]):
            # Only a delay may read a later node, so the cell that sends the value follows its source.
            source = graph[delay.inputs[0]]
            sender = _passing_on(source, names)
            parts.setdefault(source.name, [source]).append(sender)
            parts.setdefault(delay.name, [delay])[0] = replace(delay, inputs=(sender.name,))
    return _replaced(graph, parts)


def with_functions_as_cells(rewritten: Rewritten) -> Rewritten:
    """What thresholds could not stand for: functions, products and maxima of analog values."""
    graph = rewritten.graph
    names = ir.Names(node.name for node in graph.nodes)
    parts: dict[str, list[ir.Node]] = {}
    for node in map(graph.__getitem__, rewritten.refused):
        if isinstance(node, Function):
            parts[node.name] = [_as_cell(node)]
        elif isinstance(node, ir.MaxPool | ir.Reduce):
            source = graph[node.inputs[0]]
            if (prod(node.kernel) if isinstance(node, ir.MaxPool) else source.shape[-1]) <= MAX_WINDOW:
                parts[node.name] = list(_extreme(node, source, names))
    refused = {name: reason for name, reason in rewritten.refused.items() if name not in parts}
    return replace(rewritten, graph=_replaced(graph, parts), refused=refused)


def with_offsets(cell: ir.Cell, offsets: Sequence[np.ndarray]) -> ir.Cell:
    """The cell that adds a constant [1 or steps, *shape] to each input itself, since synapses bring none."""
    formula = cell.formula
    names = ir.Names([*formula.arguments, *cell.arrays(), *(each.result for each in formula.instructions)])
    arguments, constants, additions = list(formula.arguments), dict(formula.constants), []
    for port, (argument, offset) in enumerate(zip(formula.arguments, offsets, strict=True)):
        if offset.any():
            arguments[port], name = names.fresh(argument), names.fresh("bias")
            own_steps = offset[cell.lag :] if len(offset) > 1 else offset
            constants[name] = ir.per_element(own_steps, (1, *cell.shape))
            additions.append(ir.Instruction(argument, "add", (arguments[port], name)))
    instructions = (*additions, *formula.instructions)
    formula = replace(formula, arguments=tuple(arguments), constants=constants, instructions=instructions)
    return replace(cell, formula=formula)


def _delays_without_a_neuron(stage: Sequence[ir.Node]) -> list[ir.Node]:
    others = {node.name: node for node in stage if not isinstance(node, ir.Stateful)}
    loops = ir.stages_of({name: node.inputs for name, node in others.items()})
    looping = (others[name] for loop in loops if len(loop) > 1 for name in loop)
    return [node for node in looping if isinstance(node, ir.Delay)]


def _extreme(node: ir.MaxPool | ir.Reduce, source: ir.Node, names: ir.Names) -> Iterator[ir.Node]:
    """A cell with one input for each place of the window."""
    if not isinstance(source, ir.Cell):  # else a convolution before it would unfold, once for each place
        source = replace(_passing_on(source, names), path=node.path)
        yield source
    places = [
        ir.Gather(
            name=names.fresh(f"{node.name}.place"),
            path=node.path,
            shape=node.shape,
            inputs=(source.name,),
            lag=node.lag,
            index=index.reshape(node.shape).astype(np.int32),
        )
        for index in _windows(node, source.shape)
    ]
    yield from places
    function = node.reduction.value if isinstance(node, ir.Reduce) else "max"
    yield _stateless(node, [each.name for each in places], ir.Formula.combining(function, len(places)))


def _windows(node: ir.MaxPool | ir.Reduce, given: ir.Shape) -> np.ndarray:
    """[places, ...]: the element that each output reads there. Padding repeats another of its window."""
    if isinstance(node, ir.Reduce):
        return np.arange(prod(given)).reshape(-1, given[-1]).T
    before = tuple(width for width, _ in node.padding)
    read = ir.window_sources(given[1:], node.shape[1:], node.kernel, node.stride, before, (1,) * len(before))
    read = np.where(read < 0, read.max(axis=0), read)
    return read[:, None] + np.arange(given[0])[:, None] * prod(given[1:])


def _as_cell(node: ir.Node) -> ir.Cell:
    if isinstance(node, ir.Stateful):
        return node.cell
    assert isinstance(node, Function | ir.Affine)
    return _stateless(node, node.inputs, node.formula)


def _passing_on(source: ir.Node, names: ir.Names) -> ir.Cell:
    cell = _stateless(source, [source.name], ir.Formula.in_turn())
    return replace(cell, name=names.fresh(f"{source.name}.sent"))


def _stateless(node: ir.Node, inputs: Sequence[str], formula: ir.Formula) -> ir.Cell:
    return ir.Cell(
        name=node.name,
        path=node.path,
        shape=node.shape,
        inputs=tuple(inputs),
        lag=node.lag,
        formula=formula,
        initial={},
        updates={},
    )


def _replaced(graph: ir.Graph, parts: dict[str, list[ir.Node]]) -> ir.Graph:
    return replace(graph, nodes=tuple(part for node in graph.nodes for part in parts.get(node.name, [node])))
