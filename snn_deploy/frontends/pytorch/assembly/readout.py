"""What a model does with its outputs once all steps have run: a graph of one step, behind the readout."""

from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

import numpy as np

from snn_deploy import ir
from snn_deploy.frontends.pytorch.assembly.assembler import Assembler
from snn_deploy.frontends.pytorch.failures import Blocked, NotRepeated
from snn_deploy.frontends.pytorch.neurons.dataflow import Dataflow
from snn_deploy.frontends.pytorch.neurons.linear import Weight, is_zero, same
from snn_deploy.frontends.pytorch.rolling.alignment import LayerTap, RolledLayer, TapSum, When
from snn_deploy.frontends.pytorch.rolling.placement import Placement, without_batch
from snn_deploy.frontends.pytorch.rolling.roller import Roller
from snn_deploy.frontends.pytorch.tracing.aten.layers import pool_node
from snn_deploy.frontends.pytorch.tracing.positions import Positions
from snn_deploy.frontends.pytorch.tracing.program import (
    NONLINEAR,
    UNNAMED,
    Op,
    OpKind,
    TracedTensor,
)


class GraphOutput(NamedTuple):
    """The output node's shape and input, and the way from its steps to what the model returns."""

    shape: ir.Shape
    tap_sum: TapSum
    readout: ir.Readout
    head: ir.Graph | None = None


def plain_ending(roller: Roller, output: TracedTensor, shape: ir.Shape) -> GraphOutput:
    """A mean, a sum or the last step."""
    when, tap_sum = roller.over_time(output)
    weight = tap_sum.common_weight()
    summed = weight is not None and same(weight, float(roller.steps)) and all(map(is_zero, tap_sum.constants))
    if when is When.MEAN and summed:
        tap_sum.factor_out(float(roller.steps))
        return GraphOutput(shape, tap_sum, ir.Readout.SUM)
    at_last_step = roller.steps > 1 and when == roller.steps - 1
    return GraphOutput(shape, tap_sum, ir.Readout.LAST if at_last_step else ir.Readout.MEAN)


def ending_with_head(roller: Roller, flow: Dataflow, output: TracedTensor, shape: ir.Shape) -> GraphOutput:
    """The head begins where the operations that run a step at a time end."""
    last = _last_placed(roller, flow, output, means=True)
    if all(op.kind is OpKind.INPUT for op in last):
        raise NotRepeated
    if len(last) == 1 and _once_only(roller, *last.items()):
        [op] = last
        ending = plain_ending(roller, op.result, without_batch(op.shape))
        source = _source(ending.shape)
        given = {op: Placement(source, When.ALWAYS)}
    else:
        ending, given = _all_steps(roller, _last_placed(roller, flow, output, means=False))
        source = next(iter(given.values())).layer
    head_roller = Roller(flow, 1, given, head=True)
    result = RolledLayer(flow.program.root, len(flow.program.ops), shape, operand_shapes=[shape])
    result.operands = [head_roller.over_time(output)[1]]
    assembly = Assembler(source, result, 1)
    return ending._replace(
        head=ir.Graph(nodes=tuple(assembly.nodes), output=assembly.made[result].name, steps=1)
    )


def _source(shape: ir.Shape) -> RolledLayer:
    node = ir.Input(**UNNAMED, signal=ir.Signal.ANALOG, static=True)
    return RolledLayer.input(node, "readout", shape, static=True)


def _once_only(roller: Roller, found: tuple[Op, Placement]) -> bool:
    return found[1].when in (When.MEAN, When.ALWAYS, roller.steps - 1)


def _last_placed(roller: Roller, flow: Dataflow, output: TracedTensor, means: bool) -> dict[Op, Placement]:
    """The operations nearest to the output that the graph holds, with or without `means` over time."""
    program, found = roller.program, {}
    seen = set(waiting := program.sources(output))
    while waiting:
        op = waiting.pop()
        if program.is_constant(op):
            continue
        paths_meet = op.multiplies_data or program.joins(op)
        only_rescales = op.kind in (OpKind.SUM, OpKind.PRODUCT) and not paths_meet
        if not only_rescales:
            try:
                placement = roller.place(op)
                if means or placement.when is not When.MEAN:
                    found[op] = placement
                    continue
            except Blocked:
                repeats = len(program.siblings(op)[0]) > 1
                fires_or_remembers = op.jumps or flow.loop(op)
                if op.kind in NONLINEAR and repeats and fires_or_remembers:
                    raise  # a neuron is no part of a head
        waiting.extend(new := set(program.parents(op)) - seen)
        seen |= new
    return dict(sorted(found.items(), key=lambda item: item[0].index))


def _all_steps(roller: Roller, last: dict[Op, Placement]) -> tuple[GraphOutput, dict[Op, Placement]]:
    """The readout is every step of these layers, side by side."""
    starts, size = {}, 0
    for layer in dict.fromkeys(placement.layer for placement in last.values()):
        starts[layer], size = size, size + layer.size
    shape = next(iter(starts)).shape if len(starts) == 1 else (size,)
    source, given, taps = _source((roller.steps, *shape)), {}, []
    for op, placement in last.items():
        order = np.zeros(op.size, np.int64)
        for term in placement.terms(op.size, op.whole.positions, 1.0):
            step = term.step if isinstance(term.step, int) else 0
            if step >= roller.steps:
                raise Blocked(op.site.path, "")
            order = np.where(term.weight, step * size + starts[term.layer] + term.index.array(), order)
        given[op] = Placement(source, When.ALWAYS, placement.scale, Positions.of(order))
    for layer, start in starts.items():
        index = np.arange(size) - start
        support = (index >= 0) & (index < layer.size)
        weights: dict[int, dict[int, Weight]] = {0: dict.fromkeys(range(roller.steps), 1.0)}
        taps.append(
            LayerTap(layer, Positions.of(index * support), weights, None if support.all() else support)
        )
    return GraphOutput(
        shape, TapSum(taps, [0.0] * roller.steps, roller.program.root), ir.Readout.STEPS
    ), given


def with_softmax_in_head(graph: ir.Graph) -> ir.Graph:
    """A softmax of each step's output is left to the head too, so that it blocks no target."""
    tail = [graph[graph.output]]
    while isinstance(tail[-1], ir.Reshape) or (isinstance(tail[-1], ir.Affine) and not tail[-1].per_step):
        tail.append(graph[tail[-1].inputs[0]])
    summed = graph.readout in (ir.Readout.MEAN, ir.Readout.SUM)
    ends_in_softmax = isinstance(tail[-1], ir.Softmax) and len(graph.readers[tail[-1].name]) <= 1
    if graph.head or not summed or not ends_in_softmax:
        return graph
    while isinstance(graph[tail[-1].inputs[0]], ir.Reshape):
        tail.append(graph[tail[-1].inputs[0]])
    logits, steps, shape = graph[tail[-1].inputs[0]], graph.steps, tail[0].shape
    nodes: list[ir.Node] = [
        ir.Input(
            name=logits.name,
            path="readout",
            shape=(steps, *logits.shape),
            signal=ir.Signal.ANALOG,
            static=True,
        )
    ]
    for node in reversed(tail):
        arrays: dict[str, Any] = {name: values[None] for name, values in node.arrays().items()}
        nodes.append(replace(node, shape=(steps, *node.shape), **arrays))

    def append(node: ir.Node, role: str, shape: ir.Shape) -> None:
        path = tail[0].path
        nodes.append(replace(node, name=f"{path}.{role}", path=path, shape=shape, inputs=(nodes[-1].name,)))

    size, window = prod(shape), (steps, 1)
    divisor = ir.per_element(steps if graph.readout is ir.Readout.MEAN else 1, (1, 1, size))
    append(ir.Reshape(**UNNAMED), "steps", (1, steps, size))
    append(pool_node(window, window, ((0, 0),) * 2, divisor), "total", (1, 1, size))
    append(ir.Reshape(**UNNAMED), "output", shape)
    head = ir.Graph(nodes=tuple(nodes), output=nodes[-1].name, steps=1)
    return replace(graph.with_nodes(graph.nodes, logits.name), readout=ir.Readout.STEPS, head=head)
