"""Make the graph of one recording."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

from snn_deploy import ir
from snn_deploy.frontends.pytorch.assembly.assembler import Assembler
from snn_deploy.frontends.pytorch.assembly.readout import (
    GraphOutput,
    ending_with_head,
    plain_ending,
    with_softmax_in_head,
)
from snn_deploy.frontends.pytorch.failures import Blocked, NotRepeated
from snn_deploy.frontends.pytorch.rolling.alignment import RolledLayer, When
from snn_deploy.frontends.pytorch.rolling.placement import Placement, TimeSplit
from snn_deploy.frontends.pytorch.rolling.roller import Roller
from snn_deploy.frontends.pytorch.rolling.steps import RunOverTime
from snn_deploy.frontends.pytorch.source import ProbedNeuron, TorchSource
from snn_deploy.frontends.pytorch.tracing.program import UNNAMED
from snn_deploy.ir import Layout
from snn_deploy.messages.errors import Refusal
from snn_deploy.settling.models import Settled
from snn_deploy.watch.feeding import ASK_FOR_STEPS


class GraphBuilder:
    """`steps` are those of the data. The graph has more if the model pads time at its end."""

    def __init__(self, settled: Settled, traced: RunOverTime, steps: int) -> None:
        example, feeding = settled.way
        self._settled, self._feeding, self._example, self._traced = settled, feeding, example, traced
        self._program, self._given_steps = traced.tracer.program, steps
        self._lengths = [steps, *(traced.padded_lengths(steps) if example.temporal else ())]
        self._steps = max(self._lengths)

    def build(self, returned: ir.Shape, samples: int) -> tuple[ir.Graph, TorchSource]:
        program, given = self._program, self._input()
        roller = Roller(self._traced.flow, self._steps, {program.ops[0]: given}, self._lengths)
        blockers = list(self._traced.tracer.blockers)
        try:
            layout, ending = self._ending(roller, returned, samples)
            roller.wire_the_rest()
            if not roller.blockers:
                shape = ending.shape
                output = RolledLayer(program.root, len(program.ops), shape, operand_shapes=[shape])
                output.operands = [ending.tap_sum]
                assembly = Assembler(given.layer, output, self._steps)
        except Blocked as blocked:
            roller.note(blocked, program.root)
        if roller.blockers or blockers:
            raise Refusal("be captured", blockers + roller.survey())
        graph = ir.Graph(
            nodes=tuple(assembly.nodes),
            output=assembly.made[output].name,
            steps=self._steps,
            readout=ending.readout,
            layout=self._feeding.layout,
            output_layout=Layout.TIME_BATCH if layout is Layout.BATCH or ending.head else layout,
            head=ending.head,
            notes=tuple(self._notes()),
        )
        graph = with_softmax_in_head(graph)
        neurons = dict(self._watched(graph, assembly))
        empty = graph.input.empty_steps
        source = TorchSource(self._settled, layout, graph.output_shape, neurons, empty)
        return replace(graph, source=source), source

    def _notes(self) -> Iterator[str]:
        if self._steps > self._given_steps:
            yield (
                f"The model pads time, and runs {self._steps} steps on samples of {self._given_steps}. An "
                f"exported network takes {self._steps} steps: append empty ones."
            )

    def _watched(self, graph: ir.Graph, assembly: Assembler) -> Iterator[tuple[str, ProbedNeuron]]:
        results = self._program.results
        for layer, node in assembly.made.items():
            steps = [(results[at.op], at.positions) for at in layer.outputs if at.op in results]
            seen_at_each_step = len(steps) == len(layer.outputs) and len(steps) >= self._given_steps
            if seen_at_each_step and layer.kind in (ir.Neuron, ir.Cell):
                yield (
                    node.name,
                    ProbedNeuron(node.shape, graph.bounds[node.name].binary, steps, layer.time_axis),
                )

    def _input(self) -> Placement:
        example, has_time = self._example, self._feeding.layout is not Layout.BATCH
        empty_steps = self._steps - self._given_steps
        node = ir.Input(
            **UNNAMED, signal=example.signal, static=not example.temporal, empty_steps=empty_steps
        )
        layer = RolledLayer.input(node, "input", example.frame_shape or (1,), static=not has_time)
        return Placement(layer, TimeSplit(1, self._given_steps) if has_time else When.ALWAYS)

    def _ending(self, roller: Roller, returned: ir.Shape, samples: int) -> tuple[Layout, GraphOutput]:
        output, steps = self._traced.output, self._steps
        causes: list[Blocked] = []
        for layout, shape in _outputs_with_time(returned, samples, steps):
            try:
                split = TimeSplit(prod(shape) if layout is Layout.TIME_LAST else 1, steps)
                return layout, GraphOutput(shape, roller.per_step(output, split), ir.Readout.STEPS)
            except Blocked as cause:
                causes.append(cause)
        if returned[:1] == (samples,):
            layout, shape = Layout.BATCH, returned[1:] or (1,)
            try:
                return layout, plain_ending(roller, output, shape)
            except Blocked as cause:
                causes.append(cause)
        elif returned[1:2] == (samples,) and not causes:  # some of the steps
            layout, shape = Layout.TIME_BATCH, (returned[0], *returned[2:])
        else:
            reason = f"returns shape {returned} for {samples} samples, so it has no batch axis."
            raise causes[-1] if causes else NotRepeated(self._program.root, f"{reason} {ASK_FOR_STEPS}")
        try:
            return layout, ending_with_head(roller, self._traced.flow, output, shape)
        except NotRepeated as cause:
            raise causes[-1] if causes else cause from None


def _outputs_with_time(returned: ir.Shape, samples: int, steps: int) -> Iterator[tuple[Layout, ir.Shape]]:
    if returned[:2] == (steps, samples):
        yield Layout.TIME_BATCH, returned[2:] or (1,)
    elif returned[:1] == (steps * samples,) and steps > 1:
        yield Layout.MERGED, returned[1:] or (1,)
    elif len(returned) > 2 and returned[:2] == (samples, steps):
        yield Layout.BATCH_TIME, returned[2:]
    if len(returned) > 2 and (returned[0], returned[-1]) == (samples, steps) and steps > 1:
        yield Layout.TIME_LAST, returned[1:-1]
