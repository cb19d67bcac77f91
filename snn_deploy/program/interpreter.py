"""The one interpreter of programs. A `Domain` says what its numbers are: floats, integers or intervals.

Every value is a tensor [1, batch, *shape]. An interval has its two ends on that first axis.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.engine.sequence import choose_device
from snn_deploy.engine.torch_settings import full_precision
from snn_deploy.ir.nodes import Parameters
from snn_deploy.program.nodes import ALWAYS, COPY, Pointwise
from snn_deploy.program.program import Phase, Program

Observe = Callable[[ir.Node, int, Mapping[str, Tensor]], None]
"""Is shown a node, the step, and by name the node's inputs, its result and all the values of its formula."""


class Domain:
    """Floats of one type. A subclass gives another kind of number."""

    def __init__(self, dtype: torch.dtype = torch.float32, device: str | torch.device = "cpu") -> None:
        self.dtype, self.device = dtype, choose_device(device)

    def enter(self, node: ir.Node, values: np.ndarray) -> Tensor:
        """The input, or a layer's recorded spikes, from the model's units. It gains the first axis."""
        return torch.tensor(values, dtype=self.dtype, device=self.device)[None]

    def parameters(self, node: ir.Node) -> dict[str, Tensor]:
        tensors = node.tensors(self.device)
        return {name: x.to(self.dtype) if x.is_floating_point() else x for name, x in tensors.items()}

    def read(self, node: ir.Node, index: int, value: Tensor) -> Tensor:
        """One of a node's inputs, as the node takes it."""
        return value

    def apply(self, node: Pointwise, result: str, function: str, operands: list[Tensor]) -> Tensor:
        return ir.FUNCTIONS[function].evaluate(*operands)

    def evaluate(self, node: ir.Node, parameters: Parameters, inputs: list[Tensor]) -> Tensor:
        return node.evaluate(parameters, inputs)


class Outcome(NamedTuple):
    """The `result` of a batch, and the model's steps [1, T, batch, ...] of the output and of each neuron."""

    result: Tensor
    steps: Tensor
    spikes: dict[str, Tensor]


class Interpreter:
    def __init__(self, program: Program, domain: Domain | None = None) -> None:
        self.program, self.domain = program, domain or Domain()
        self.parameters = {node.name: self.domain.parameters(node) for node in program.nodes}

    def run(
        self, batch: np.ndarray, forced: ir.Spikes | None = None, observe: Observe | None = None
    ) -> Outcome:
        run = _Run(self, batch, forced or {}, observe)
        with full_precision():
            for step in range(self.program.steps + self.program.latency):
                run.advance(step)
            return run.finish()


class _Run:
    """The values and the states of one batch."""

    def __init__(
        self, interpreter: Interpreter, batch: np.ndarray, forced: ir.Spikes, observe: Observe | None
    ) -> None:
        program, domain = self._program, self._domain = interpreter.program, interpreter.domain
        self._parameters, self._observe = interpreter.parameters, observe
        self._stepped = program.during(Phase.ONCE, Phase.STEP)
        self._samples = domain.enter(program.input, batch)
        self._forced = {name: domain.enter(program[name], spikes) for name, spikes in forced.items()}
        zero, leading = self._samples.new_zeros(()), self._samples.shape[:2]
        self._zeros = {node.shape: zero.expand(*leading, *node.shape) for node in program.nodes}
        self._values: dict[str, Tensor] = {}
        self._states: dict[str, Tensor] = {}
        self._past: dict[tuple[str, int], Tensor] = {}
        self._kept_steps = {**program.recorded, program.output.name: program.collect.steps}
        self._kept: dict[str, list[Tensor]] = {name: [] for name in self._kept_steps}

    def advance(self, step: int) -> None:
        for node, phase, steps in self._stepped:
            if step == 0 if phase is Phase.ONCE else step in steps:
                self._values[node.name] = self._as_others_read(node.name, step, self._value(node, step))
        for name, depth in self._program.delay_lines.items():
            self._past.pop((name, step - depth), None)
            if step in self._program.statements[name].steps:
                self._past[name, step] = self._values[name]

    def finish(self) -> Outcome:
        program = self._program
        spikes = {name: torch.stack(values, dim=1) for name, values in self._kept.items()}
        outputs = self._values[program.output.name] = spikes.pop(program.output.name)
        for node, _, _ in program.during(Phase.END):
            self._values[node.name] = self._value(node, 0)
        return Outcome(self._values[program.result.name], outputs, spikes)

    def _as_others_read(self, name: str, step: int, value: Tensor) -> Tensor:
        """Keep a layer's own spikes, and give the forced ones if there are any."""
        if step not in (steps := self._kept_steps.get(name, range(0))):
            return value
        self._kept[name].append(value)
        return self._forced[name][:, step - steps.start] if name in self._forced else value

    def _value(self, node: ir.Node, step: int) -> Tensor:
        domain = self._domain
        if isinstance(node, ir.Input):
            return self._samples if node.static else self._samples[:, :, step]
        if isinstance(node, ir.Delay):
            earlier = self._past.get((node.inputs[0], step - node.steps), self._zeros[node.shape])
            return domain.read(node, 0, earlier)
        if isinstance(node, Pointwise):
            seen = self._formula(node, step)
        else:
            inputs = [domain.read(node, index, self._values[name]) for index, name in enumerate(node.inputs)]
            seen = dict(zip(node.inputs, inputs, strict=True))
            seen[node.name] = domain.evaluate(node, self._parameters[node.name], inputs)
        if self._observe:
            self._observe(node, step, seen)
        return seen[node.name]

    def _formula(self, node: Pointwise, step: int) -> dict[str, Tensor]:
        """Every value in it, and the node's own. Its states move on."""
        parameters, zeros = self._parameters[node.name], self._zeros[node.shape]
        known = {name: self._states.get(name, parameters[name][None, None]) for name in node.initial}
        for name in node.formula.constants:
            rows = parameters[name]
            known[name] = rows[None, None, min(max(step - node.origin, 0), len(rows) - 1)]
        for index, (argument, source) in enumerate(node.sources()):
            is_open = step in node.windows.get(argument, ALWAYS)
            known[argument] = self._domain.read(node, index, self._values[source]) if is_open else zeros
        for result, function, operands in node.formula.instructions:
            given = [known[name] for name in operands]
            known[result] = (
                given[0] if function == COPY else self._domain.apply(node, result, function, given)
            )
        self._states |= {name: known[value] for name, value in node.updates.items()}
        return known | {node.name: known[node.formula.result].expand_as(zeros)}


class FloatProgram:
    """A float program as a source of traces, in the shapes and the types of its graph's."""

    def __init__(self, graph: ir.Graph, program: Program, device: str | torch.device = "cpu") -> None:
        self._graph, self._interpreter = graph, Interpreter(program, Domain(device=device))

    def trace(self, batch: np.ndarray, record: bool = True) -> ir.Trace:
        outcome = self._interpreter.run(batch)
        spikes = {name: values[0].cpu().numpy() for name, values in outcome.spikes.items() if record}
        return self._graph.trace_of(outcome.result[0].cpu().numpy(), spikes)
