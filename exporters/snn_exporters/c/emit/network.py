"""All the code of a network, and the memory that it takes."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

from snn_deploy import ir
from snn_exporters.c.emit import arrays, synapses
from snn_exporters.c.emit.function import CFunction, StateArray, during
from snn_exporters.c.emit.memory import ArrayView, DelayLine, MemoryPlan, pool_member
from snn_exporters.c.emit.pointwise import emit_pointwise
from snn_exporters.c.emit.text import Identifiers
from snn_exporters.c.program import ALWAYS, FOREVER, Pointwise, StepProgram
from snn_exporters.c.timing import needed_steps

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
    """The functions of a program and of its head, and the statements that call them."""

    def __init__(self, program: StepProgram, prefix: str) -> None:
        self.program, self.prefix = program, prefix
        self.input_type = INTEGER_INPUT if program.integer else program.number
        self.functions: list[CFunction] = []
        self.recorded: list[RecordedLayer] = []
        self._labels, self._names = Identifiers(), Identifiers()
        self._pools: dict[np.dtype, int] = {}
        self.step = list(self._calls(program, self.input_type))
        self.head = list(self._calls(program.head, program.number)) if program.head else []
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
        return self.step_output_size * (self.program.steps if self.program.readout is ir.Readout.STEPS else 1)

    @property
    def output_size(self) -> int:
        return prod(self.program.head.output.shape) if self.program.head else self.readout_size

    @property
    def last_step(self) -> int:
        """Where the step counter stops."""
        return self.program.steps + self.program.latency if self.program.latency else FOREVER

    @property
    def shared(self) -> list[StateArray]:
        """The arrays that belong to no one layer."""
        members = [StateArray(pool_member(dtype), dtype, size) for dtype, size in self._pools.items()]
        members.append(StateArray("step_output", self.program.number, self.step_output_size))
        if self.program.head:
            members.append(StateArray("readout", self.program.number, self.readout_size))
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

    def _calls(self, program: StepProgram, frame: np.dtype) -> Iterator[str]:
        """Build a program's functions, and give the statements that call them."""
        is_head = program is not self.program
        memory = MemoryPlan(program, frame, self._names)
        needed = needed_steps(memory.program)
        for dtype, size in memory.pools.items():
            self._pools[dtype] = max(self._pools.get(dtype, 0), size)
        for action in memory.actions:
            steps = needed[action.source if isinstance(action, DelayLine) else action.name]
            function = self._function(memory, action, steps)
            call = f"{function.name}({', '.join(function.parameters)});"
            if is_head:
                yield call
            elif isinstance(action, DelayLine):
                yield _if(during(steps), call)
                if action.depth > 1:
                    yield f"state->{action.cursor}[0] = (state->{action.cursor}[0] + 1) % {action.depth};"
            else:
                yield from self._node_statements(memory, action, steps, call)

    def _node_statements(self, memory: MemoryPlan, node: ir.Node, steps: range, call: str) -> Iterator[str]:
        program = memory.program
        yield _if("new_frame" if node.name in program.static else during(steps), call)
        if node is program.output and steps != ALWAYS:
            yield f"else for (int i = 0; i < {self.step_output_size}; i++) output[i] = 0;"
        if node.name in program.recorded:
            number, view = len(self.recorded), memory.view(node.name)
            self.recorded.append(RecordedLayer(node, view))
            yield f"{self.prefix.upper()}_RECORD({number}, state->step - {node.lag}, {view.pointer});"

    def _function(self, memory: MemoryPlan, action: ir.Node | DelayLine, steps: range) -> CFunction:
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
                emit_pointwise(code, action, steps)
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
