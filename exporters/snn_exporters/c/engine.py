"""Runs a program one step at a time, as its C code does. Values are [1, batch, *shape]."""

from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.ir.functions import FUNCTIONS
from snn_exporters.c.program import ALWAYS, COPY, Pointwise, StepProgram
from snn_exporters.c.timing import needed_steps

Observe = Callable[[ir.Node, int, Mapping[str, Tensor]], None]
"""Is shown a node, the step, and by name the node's inputs, its result and all the values of its formula."""


class ProgramEngine:
    """Runs a float program. A subclass changes the kind of number by overriding the last four methods."""

    dtype = torch.float32

    def __init__(self, program: StepProgram) -> None:
        self.program = program
        self._needed = needed_steps(program)
        self._parameters = {node.name: self.parameters(node) for node in program.nodes}
        self._depths: dict[str, int] = {}  # by node, the longest delay that reads it
        for node in program.nodes:
            if isinstance(node, ir.Delay):
                self._depths[node.inputs[0]] = max(self._depths.get(node.inputs[0], 0), node.steps)

    def run(
        self, samples: Tensor, forced: Mapping[str, Tensor] | None = None, observe: Observe | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """From `samples` [1, batch, ...] to the steps [T, 1, batch, ...] of the output and of each neuron.

        Other nodes read the `forced` steps of a neuron in place of its own.
        """
        program, forced = self.program, forced or {}
        own: dict[str, list[Tensor]] = {name: [] for name in (*program.recorded, program.output.name)}
        values: dict[str, Tensor] = {}
        states: dict[str, Tensor] = {}
        past: dict[tuple[str, int], Tensor] = {}
        blanks = {n.shape: samples.new_zeros(()).expand(*samples.shape[:2], *n.shape) for n in program.nodes}
        for step in range(program.steps + program.latency):
            for node in program.nodes:
                name, zeros = node.name, blanks[node.shape]
                if not self._runs(name, step):
                    continue
                if node is program.input:
                    value = samples[:, :, step] if program.temporal else samples
                elif isinstance(node, ir.Delay):
                    value = self.read(node, 0, past.get((node.inputs[0], step - node.steps), zeros))
                elif isinstance(node, Pointwise) and node.cell and step < node.lag:
                    value = zeros
                else:
                    seen = self._computed(node, step, values, states, zeros)
                    value = seen[name]
                    if observe:
                        observe(node, step, seen)
                if name in own and 0 <= step - node.lag < program.steps:
                    own[name].append(value)
                    value = forced[name][step - node.lag] if name in forced else value
                values[name] = value
            for name, depth in self._depths.items():
                past.pop((name, step - depth), None)
                if step in self._needed[name]:
                    past[name, step] = values[name]
        stacked = {name: torch.stack(steps) for name, steps in own.items()}
        return stacked.pop(program.output.name), stacked

    def _runs(self, name: str, step: int) -> bool:
        return step == 0 if name in self.program.static else step in self._needed[name]

    def _computed(
        self, node: ir.Node, step: int, values: dict[str, Tensor], states: dict[str, Tensor], zeros: Tensor
    ) -> dict[str, Tensor]:
        """All that an observer is shown of one node. Its states are updated in `states`."""
        parameters = self._parameters[node.name]
        if not isinstance(node, Pointwise):
            inputs = [self.read(node, index, values[name]) for index, name in enumerate(node.inputs)]
            output = self.evaluate(node, parameters, inputs)
            return dict(zip(node.inputs, inputs, strict=True)) | {node.name: output}
        known = {name: states.get(name, first) for name, first in parameters.items()}
        for name, by_step in node.formula.constants.items():
            if len(by_step) > 1:
                known[name] = known[name][min(max(step - node.lag, 0), len(by_step) - 1), None]
        for index, (argument, source) in enumerate(node.sources()):
            is_open = step in node.windows.get(argument, ALWAYS)
            known[argument] = self.read(node, index, values[source]) if is_open else zeros
        for result, function, operands in node.formula.instructions:
            given = [known[name] for name in operands]
            known[result] = given[0] if function == COPY else self.apply(node, result, function, given)
        states |= {name: known[value] for name, value in node.updates.items()}
        return known | {node.name: known[node.formula.result].expand_as(zeros)}

    def parameters(self, node: ir.Node) -> dict[str, Tensor]:
        if isinstance(node, Pointwise):
            arrays = {**node.formula.constants, **{name: x[None] for name, x in node.initial.items()}}
            return {name: torch.tensor(x, dtype=self.dtype).unsqueeze(1) for name, x in arrays.items()}
        return node.tensors()

    def read(self, node: ir.Node, index: int, value: Tensor) -> Tensor:
        """One of a node's inputs, as the node takes it."""
        return value

    def apply(self, node: Pointwise, result: str, function: str, operands: list[Tensor]) -> Tensor:
        return FUNCTIONS[function].evaluate(*operands)

    def evaluate(self, node: ir.Node, parameters: Mapping[str, Tensor], inputs: list[Tensor]) -> Tensor:
        return node.evaluate(parameters, inputs)


def read_out(program: StepProgram, steps: Tensor) -> Tensor:
    """From [T, 1, batch, ...] to [1, batch, ...], before any head."""
    match program.readout:
        case ir.Readout.MEAN if not program.integer:
            return steps.mean(0)
        case ir.Readout.MEAN | ir.Readout.SUM:
            return steps.sum(0)
        case ir.Readout.LAST:
            return steps[-1]
    return steps.movedim(0, -1 if program.time_last else 2)


def whole_output(engine: ProgramEngine, steps: Tensor) -> Tensor:
    """What the C function `run` gives, as [batch, ...]."""
    readout, head = read_out(engine.program, steps), engine.program.head
    if head:
        [readout], _ = type(engine)(head).run(readout)
    return readout[0]


class FloatProgramSource:
    """A float program as a source of traces, for the check against its graph."""

    def __init__(self, graph: ir.Graph, program: StepProgram) -> None:
        self._graph, self._engine = graph, ProgramEngine(program)

    def trace(self, batch: np.ndarray) -> ir.Trace:
        steps, spikes = self._engine.run(torch.tensor(batch, dtype=torch.float32)[None])
        recorded = {name: values[:, 0].numpy() for name, values in spikes.items()}
        return ir.Trace(whole_output(self._engine, steps).numpy(), as_recorded(self._graph, recorded))


def as_recorded(graph: ir.Graph, spikes: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """In the types of `Trace.spikes`."""
    return {
        name: values.astype(bool if graph.bounds[name].binary else np.float32)
        for name, values in spikes.items()
    }
