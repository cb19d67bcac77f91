"""All the code of a network, and the memory that it takes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.program import ALWAYS, Phase, Pointwise, Program, Synapses
from snn_exporters.c.costs import WeightLayout
from snn_exporters.c.emit import arrays, synapses, windows
from snn_exporters.c.emit.bits import with_packed_spikes
from snn_exporters.c.emit.function import CFunction, Shared, StateArray, during
from snn_exporters.c.emit.memory import (
    ArrayView,
    DelayLine,
    MemoryPlan,
    channels_last_among,
    union_member,
    with_copies_between_delays,
)
from snn_exporters.c.emit.pointwise import emit_bits, emit_pointwise
from snn_exporters.c.emit.rewrites import readers_of, with_weights_in_memory_order, without_clamps_of_events
from snn_exporters.c.emit.text import Identifiers, narrowest, number_type
from snn_exporters.c.emit.weights import behind_reshapes, has_event_input, weights_of

INTEGER_INPUT = np.dtype(np.int16)
STEPPED = (Phase.ONCE, Phase.STEP)
COUNTERS = 3  # the 32-bit members of every state: step, collected and saturated
LARGEST_HISTORY = 4096  # bytes of past outputs that are kept for the readout alone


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

    `sums_for_mean` says that integers add up the steps where the model takes their mean. `input_density` is
    the share of inputs that are not zero; it chooses kernels, and never changes a result.
    """

    def __init__(
        self, program: Program, prefix: str, sums_for_mean: bool = False, input_density: float = 1.0
    ) -> None:
        program = with_copies_between_delays(program)
        program, limits = without_clamps_of_events(program) if has_event_input(program) else (program, {})
        channels_last = channels_last_among(_nodes(program, *STEPPED))
        program, self._unmoved = with_weights_in_memory_order(program, channels_last)
        program, self._packed = with_packed_spikes(program, channels_last)
        self.program, self.prefix, self.sums_for_mean = program, prefix, sums_for_mean
        self.dtype = number_type(program)
        self.input_type = INTEGER_INPUT if program.integer else self.dtype
        self.weights = {
            n.name: weights_of(program, n, input_density, limits.get(n.name))
            for n in program.nodes
            if isinstance(n, Synapses)
        }
        self.takes_events = has_event_input(program)
        self.reads_event_lists = self.takes_events and _only_weights_read_input(program)
        self.functions: list[CFunction] = []
        self.recorded: list[RecordedLayer] = []
        self.shared, self._labels = Shared(prefix), Identifiers()
        holds_frame = self.takes_events and not self.reads_event_lists
        self.memory = self._plan(self.input_type, STEPPED, holds_frame=holds_frame)
        # A readout may come between two steps, so the head leaves the values that last alone.
        self._head = self._plan(self.dtype, (Phase.END,), base=self.memory.lasting_bytes)
        self.step, self.end = list(self._calls(self.memory)), list(self._calls(self._head))
        self.helpers = sorted({name for function in self.functions for name in function.helpers})
        self.kernels = list({name: each for f in self.functions for name, each in f.kernels.items()}.values())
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
    def index_type(self) -> np.dtype:
        """It numbers the frame's values, and the inputs in any list."""
        nodes = (node for node in self.program.nodes if isinstance(node, Synapses))
        rows = (max(node.weight.shape[:2]) for node in nodes)
        most = max([self.frame_size if self.takes_events else 0, *rows])
        return np.dtype(np.uint16 if most < 2**16 else np.uint32)

    @property
    def readout(self) -> str:
        """How the steps are collected: "mean", "sum", "last", "steps", or "latest" if they are too many."""
        how = self.program.collect.how
        if how is ir.Readout.STEPS and not self.end and self._history.bytes > LARGEST_HISTORY:
            return "latest"
        return "mean" if self.sums_for_mean else how.value

    @property
    def _history(self) -> StateArray:
        low, high, _ = bounds = self.program.bounds[self.program.output.name]
        dtype = narrowest(low, high) if self.program.integer or bounds.binary else self.dtype
        return StateArray("history", dtype, self.readout_size)

    @property
    def readout_members(self) -> list[StateArray]:
        size = self.step_output_size
        members = [StateArray("step_output", self.dtype, size, "0")]
        if self.readout == "steps":
            members.append(self._history)
        elif self.readout in ("mean", "sum") and self.program.integer:
            members.append(StateArray("totals", np.dtype(np.int64), size, "0"))
        elif self.readout in ("mean", "sum"):
            members += [StateArray(name, self.dtype, size, "0") for name in ("totals", "roundoff")]
        if self.end:
            members.append(StateArray("readout", self.dtype, self.readout_size))
        return members

    @property
    def members(self) -> list[StateArray]:
        """The widest first, so that there is no padding between them."""
        members = [member for function in self.functions for member in function.members]
        members += [*self.readout_members, *self.shared.scratch.values()]
        members += [StateArray(name, self.index_type, size) for name, size in self.shared.lists.items()]
        return sorted(members, key=lambda member: -member.dtype.itemsize)

    @property
    def union(self) -> list[StateArray]:
        """The same bytes in each type that a buffer has."""
        size, types = max(self.memory.bytes, self._head.bytes), self.memory.types | self._head.types
        return [
            StateArray(union_member(each), each, size // each.itemsize) for each in sorted(types, key=str)
        ]

    @property
    def state_bytes(self) -> int:
        """`sizeof` the state, where a 64-bit integer is aligned as on Arm, RISC-V and x86-64."""
        event_bytes = 2 * max(self.index_type.itemsize, self.input_type.itemsize)
        size = 4 * COUNTERS + event_bytes * sum(self.shared.event_lists.values())
        size += sum(member.bytes for member in (*self.members, *self.union[:1]))
        return size + -size % max(self.members[0].dtype.itemsize, 4)

    def _plan(
        self, frame: np.dtype, phases: Sequence[Phase], holds_frame: bool = False, base: int = 0
    ) -> MemoryPlan:
        nodes, names = _nodes(self.program, *phases), self.shared.names
        return MemoryPlan(
            self.program,
            nodes,
            frame,
            names,
            weights=self.weights,
            packed=self._packed,
            unmoved=self._unmoved,
            holds_frame=holds_frame,
            base=base,
        )

    def _calls(self, memory: MemoryPlan) -> Iterator[str]:
        """Build the functions of a plan, and give the C statements that call them."""
        program = self.program
        for action in memory.actions:
            if isinstance(action, DelayLine):
                yield _if(
                    during(program.statements[action.source].steps), self._call(self._line(memory, action))
                )
                if action.depth > 1:
                    yield f"state->{action.cursor}[0] = (state->{action.cursor}[0] + 1) % {action.depth};"
            else:
                yield from self._node_call(memory, action)

    def _call(self, *functions: CFunction) -> str:
        """Of the function that was built last. Of two, the second takes a list of events."""
        call = " : ".join(function.invocation for function in functions)
        choice = "count < 0 ? " if len(functions) > 1 else ""
        return f"{self.prefix.upper()}_LAYER({len(self.functions) - len(functions)}, {choice}{call});"

    def _node_call(self, memory: MemoryPlan, node: ir.Node) -> Iterator[str]:
        _, phase, steps = self.program.statements[node.name]
        functions = [self._layer(memory, node)]
        if self.reads_event_lists and isinstance(node, Synapses) and _reads_input(self.program, node):
            functions.append(self._function(memory, node.path, "events", "the same from a list of events"))
            synapses.emit_synapses(functions[-1], node, from_list=True)
        yield _if("new_frame" if phase is Phase.ONCE else during(steps), self._call(*functions))
        if node is memory.output and steps != ALWAYS:
            yield f"else for (int i = 0; i < {self.step_output_size}; i++) output[i] = 0;"
        if own := self.program.recorded.get(node.name):
            number, view = len(self.recorded), memory.view(node.name)
            self.recorded.append(RecordedLayer(node, view))
            yield f"{self.prefix.upper()}_RECORD({number}, state->step - {own.start}, {view.pointer});"

    def _function(self, memory: MemoryPlan, path: str, suffix: str, summary: str) -> CFunction:
        code = CFunction(memory, self.shared, self._labels.fresh(f"{path} {suffix}"), path)
        code.summary = summary
        self.functions.append(code)
        return code

    def _line(self, memory: MemoryPlan, line: DelayLine) -> CFunction:
        summary = f"keeps the last {line.depth} steps of {memory.program[line.source].path}"
        code = self._function(memory, line.path, "delay", summary)
        code.members.append(StateArray(line.member, line.dtype, line.depth * line.row, "0"))
        if line.depth > 1:
            code.members.append(StateArray(line.cursor, np.dtype(np.int32), 1, "0"))
        arrays.emit_delay_line(code, line)
        return code

    def _layer(self, memory: MemoryPlan, action: ir.Node) -> CFunction:
        conv, is_packed = memory.inlined.get(action.name), action.name in self._packed
        kind = "spikes as bits" if is_packed else self._kind(conv or action)
        summary = f"{kind}, giving {' x '.join(map(str, action.shape))}"
        code = self._function(memory, (conv or action).path, "bits" if is_packed else "", summary)
        match action:
            case Pointwise() if conv:
                windows.emit_windows_into(code, conv, action)
            case Pointwise() if is_packed:
                emit_bits(code, action)
            case Pointwise():
                emit_pointwise(code, action)
            case ir.Conv() | ir.Linear() if self.weights[action.name].layout is WeightLayout.WINDOWS:
                windows.emit_windows(code, action)
            case ir.Conv() | ir.Linear():
                synapses.emit_synapses(code, action)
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

    def _kind(self, node: ir.Node) -> str:
        if isinstance(node, Pointwise):
            return "neurons" if node.cell else "arithmetic on each element"
        kind = f"{type(node).__name__} {node.describe()}".strip()
        return f"{kind}, {self.weights[node.name].words}" if node.name in self.weights else kind


def _nodes(program: Program, *phases: Phase) -> list[ir.Node]:
    return [each.node for each in program.during(*phases)]


def _reads_input(program: Program, node: ir.Node) -> bool:
    return any(behind_reshapes(program, name) is program.input for name in node.inputs)


def _only_weights_read_input(program: Program) -> bool:
    return all(isinstance(node, Synapses) for node in readers_of(program, program.input))


def _if(condition: str, statement: str) -> str:
    return statement if condition == "1" else f"if ({condition}) {statement}"
