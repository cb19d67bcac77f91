"""All the code of a network, and the memory that it takes."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.program import ALWAYS, FOREVER, Phase, Pointwise, Program
from snn_exporters.c.emit import arrays, synapses
from snn_exporters.c.emit.function import CFunction, StateArray, during
from snn_exporters.c.emit.memory import (
    ArrayView,
    DelayLine,
    MemoryPlan,
    pool_member,
    with_copies_between_delays,
)
from snn_exporters.c.emit.pointwise import emit_pointwise
from snn_exporters.c.emit.text import Identifiers, number_type

INTEGER_INPUT = np.dtype(np.int16)
EVENT_BYTES = 8


@dataclass(frozen=True)
class RecordedLayer:
    """A layer whose spikes are passed to the RECORD macro, and how they lie in memory."""

    node: ir.Node
    view: ArrayView

    @property
    def bytes(self) -> int:
        return prod(self.node.shape) * self.view.dtype.itemsize


class NetworkCode:
    """The functions of a fused program, and the C statements that call them at each `step` and at the `end`.

    `sums_for_mean` says that integers add up the steps where the model takes their mean.
    """

    def __init__(self, program: Program, prefix: str, sums_for_mean: bool = False) -> None:
        self.program = program = with_copies_between_delays(program)
        self.prefix, self.sums_for_mean = prefix, sums_for_mean
        self.dtype = number_type(program)
        self.input_type = INTEGER_INPUT if program.integer else self.dtype
        self.functions: list[CFunction] = []
        self.recorded: list[RecordedLayer] = []
        self._labels, self._names = Identifiers(), Identifiers()
        self._pools: dict[np.dtype, int] = {}
        self.step = list(self._calls(self.input_type, Phase.ONCE, Phase.STEP))
        self.end = list(self._calls(self.dtype, Phase.END))  # the template itself collects the steps
        self.events = max(function.events for function in self.functions)
        self.helpers = sorted({name for function in self.functions for name in function.helpers})
        self.adders = sorted({adder for function in self.functions for adder in function.adders})
        self.needs_libm = any(function.needs_libm for function in self.functions)

    @property
    def frame_size(self) -> int:
        return prod(self.program.input.shape)

    @property
    def sample_size(self) -> int:
        return self.frame_size * (self.program.steps if self.program.temporal else 1)

    @property
    def step_output_size(self) -> int:
        return prod(self.program.output.shape)

    @property
    def readout_size(self) -> int:
        return prod(self.program.collect.shape)

    @property
    def output_size(self) -> int:
        return prod(self.program.result.shape)

    @property
    def last_step(self) -> int:
        """Where the step counter stops."""
        return self.program.steps + self.program.latency if self.program.latency else FOREVER

    @property
    def shared(self) -> list[StateArray]:
        """The arrays that belong to no one layer."""
        members = [StateArray(pool_member(dtype), dtype, size) for dtype, size in self._pools.items()]
        members.append(StateArray("step_output", self.dtype, self.step_output_size))
        if self.end:
            members.append(StateArray("readout", self.dtype, self.readout_size))
        return members

    @property
    def members(self) -> list[StateArray]:
        """The widest first, so that there is no padding between them."""
        members = [*(member for function in self.functions for member in function.members), *self.shared]
        return sorted(members, key=lambda member: -member.dtype.itemsize)

    @property
    def state_bytes(self) -> int:
        """`sizeof` the state: the step counter, the events and the arrays, padded to four bytes."""
        size = 4 + self.events * EVENT_BYTES + sum(member.bytes for member in self.members)
        return size + -size % 4

    def _calls(self, frame: np.dtype, *phases: Phase) -> Iterator[str]:
        """Build the functions of these phases, and give the C statements that call them."""
        program = self.program
        memory = MemoryPlan(program, [each.node for each in program.during(*phases)], frame, self._names)
        for dtype, size in memory.pools.items():
            self._pools[dtype] = max(self._pools.get(dtype, 0), size)
        for action in memory.actions:
            function = self._function(memory, action)
            call = f"{function.name}({', '.join(function.parameters)});"
            if isinstance(action, DelayLine):
                yield _if(during(program.statements[action.source].steps), call)
                if action.depth > 1:
                    yield f"state->{action.cursor}[0] = (state->{action.cursor}[0] + 1) % {action.depth};"
            else:
                yield from self._node_call(memory, action, call)

    def _node_call(self, memory: MemoryPlan, node: ir.Node, call: str) -> Iterator[str]:
        _, phase, steps = self.program.statements[node.name]
        yield _if("new_frame" if phase is Phase.ONCE else during(steps), call)
        if node is memory.output and steps != ALWAYS:
            yield f"else for (int i = 0; i < {self.step_output_size}; i++) output[i] = 0;"
        if own := self.program.recorded.get(node.name):
            number, view = len(self.recorded), memory.view(node.name)
            self.recorded.append(RecordedLayer(node, view))
            yield f"{self.prefix.upper()}_RECORD({number}, state->step - {own.start}, {view.pointer});"

    def _function(self, memory: MemoryPlan, action: ir.Node | DelayLine) -> CFunction:
        label = self._labels.fresh(f"{action.path} delay" if isinstance(action, DelayLine) else action.path)
        code = CFunction(memory, self.prefix, label, action.path, self._names)
        self.functions.append(code)
        if isinstance(action, DelayLine):
            code.summary = f"keeps the last {action.depth} steps of {memory.program[action.source].path}"
            code.members.append(StateArray(action.member, action.dtype, action.depth * action.row, "0"))
            if action.depth > 1:
                code.members.append(StateArray(action.cursor, np.dtype(np.int32), 1, "0"))
            arrays.emit_delay_line(code, action)
            return code
        code.summary = f"{_kind(action)}, giving {' x '.join(map(str, action.shape))}"
        match action:
            case Pointwise():
                emit_pointwise(code, action)
            case ir.Conv():
                synapses.emit_conv(code, action)
            case ir.Linear():
                synapses.emit_linear(code, action)
            case ir.MatMul():
                synapses.emit_matmul(code, action)
            case ir.MaxPool() | ir.AvgPool():
                arrays.emit_pool(code, action)
            case ir.Reshape():
                arrays.emit_reshape(code, action)
            case ir.Gather():
                arrays.emit_gather(code, action)
            case ir.Reduce() | ir.Softmax() | ir.Normalise():
                arrays.emit_last_axis(code, action)
            case _:
                raise TypeError(f"no C for {type(action).__name__}")
        return code


def _if(condition: str, statement: str) -> str:
    return statement if condition == "1" else f"if ({condition}) {statement}"


def _kind(node: ir.Node) -> str:
    if isinstance(node, Pointwise):
        return "neurons" if node.cell else "arithmetic on each element"
    return f"{type(node).__name__} {node.describe()}".strip()
