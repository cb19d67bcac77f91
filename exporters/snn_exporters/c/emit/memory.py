"""Where each value lives. Buffers share one union by lifetime."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil, prod

import numpy as np

from snn_deploy import ir
from snn_deploy.program import Phase, Pointwise, Program, Synapses, copy_of
from snn_exporters.c.costs import WeightLayout
from snn_exporters.c.emit.bits import WORD_BITS
from snn_exporters.c.emit.text import TYPES, Identifiers, at, in_words, narrowest, number_type
from snn_exporters.c.emit.weights import Weights

FRAME, OUTPUT = "frame", "output"
WORD, HALF_WORD = np.dtype(np.uint32), np.dtype(np.int16)


@dataclass(frozen=True)
class ArrayView:
    """Where a node's values are. `pointer` is a C expression. If `packed`, a word holds 32 elements."""

    pointer: str
    dtype: np.dtype
    strides: tuple[int, ...]
    packed: bool = False


@dataclass(frozen=True)
class DelayLine:
    """A ring buffer in the state's `member`: the last `depth` steps of `source`, each `row` items long."""

    member: str
    path: str
    source: str
    depth: int
    row: int
    dtype: np.dtype
    packed: bool

    @property
    def cursor(self) -> str:
        """The member that holds the row to be written next, which is the oldest."""
        return f"{self.member}_next"

    def pointer(self, age: int) -> str:
        """The C expression of the row that was written `age` steps ago."""
        if self.depth == 1:
            return f"state->{self.member}"
        row = f"state->{self.cursor}[0]"
        if age < self.depth:
            row = f"({row} + {self.depth - age}) % {self.depth}"
        return f"state->{self.member} + {row} * {self.row}"


@dataclass(eq=False)
class _Buffer:
    """An array that is in use from action `first` to action `last`, and lies `start` bytes into the union."""

    dtype: np.dtype
    size: int
    first: int
    last: int
    lasting: bool = False  # it keeps a static value from step to step
    start: int = field(default=0, init=False)

    @property
    def end(self) -> int:
        return self.start + in_words(self.size * self.dtype.itemsize)

    @property
    def pointer(self) -> str:
        return at(f"state->shared.{union_member(self.dtype)}", str(self.start // self.dtype.itemsize))


def strides_of(shape: ir.Shape, channels_last: bool = False) -> tuple[int, ...]:
    """Zero on an axis of length 1, so that an array broadcasts."""
    order = axis_order(len(shape), channels_last)
    strides = {axis: prod(shape[a] for a in order[place + 1 :]) for place, axis in enumerate(order)}
    return tuple(strides[axis] if length > 1 else 0 for axis, length in enumerate(shape))


def axis_order(rank: int, channels_last: bool) -> list[int]:
    return [*range(1, rank), 0] if channels_last else list(range(rank))


def union_member(dtype: np.dtype) -> str:
    return f"as_{TYPES[dtype].removesuffix('_t')}"


class MemoryPlan:
    """For one C function, which reads the first of its `nodes` as `frame`, and writes the last to `output`.

    `actions` is what it does, in order: compute a node, or store a step in a delay line.

    Maps have their channels last, so that the weights of one spike reach neighbouring sums. Delays, and
    reshapes that keep the order in memory, are views that cost nothing.

    The nodes in `packed` give bits, and the reshapes in `unmoved` keep their input's order. `holds_frame`
    finds room for the frame too. No buffer lies below `base`.
    """

    def __init__(
        self,
        program: Program,
        nodes: Sequence[ir.Node],
        frame: np.dtype,
        members: Identifiers,
        *,
        weights: Mapping[str, Weights],
        packed: set[str],
        unmoved: set[str],
        holds_frame: bool = False,
        base: int = 0,
    ) -> None:
        self.program, self._nodes, self._frame = program, nodes, frame
        self.weights, self.packed, self._unmoved = weights, packed, unmoved
        self._given, self.output = nodes[0], nodes[-1]
        self.channels_last = channels_last_among(nodes)
        self._roots: dict[str, str] = {}  # by node, the one whose memory it is a view of
        for node in nodes:
            self._roots[node.name] = self._roots[node.inputs[0]] if self._is_alias(node) else node.name
        self.inlined = self._inlined()
        self.lines = self._lines(members)
        self.actions = list(self._actions())
        self._buffers = self._lifetimes(holds_frame)
        buffers = list(dict.fromkeys(self._buffers.values()))
        _place(buffers, base)
        self.types = {buffer.dtype for buffer in buffers}
        self.bytes = max((buffer.end for buffer in buffers), default=0)
        self.lasting_bytes = max((buffer.end for buffer in buffers if buffer.lasting), default=0)

    @property
    def held_frame(self) -> str:
        return self._buffers[self._given.name].pointer

    def view(self, name: str) -> ArrayView:
        root = self._root(name)
        strides = self._strides(name)
        if isinstance(root, ir.Delay):
            line = self.lines[root.inputs[0]]
            return ArrayView(line.pointer(root.steps), line.dtype, strides, line.packed)
        dtype = self._dtype(root.name)
        if root is self._given or root is self.output:
            return ArrayView(FRAME if root is self._given else OUTPUT, dtype, strides)
        return ArrayView(self._buffers[root.name].pointer, dtype, strides, root.name in self.packed)

    def _root(self, name: str) -> ir.Node:
        return self.program[self._roots[name]]

    def _dtype(self, name: str) -> np.dtype:
        program = self.program
        node, bounds = self._root(name), program.bounds[self._roots[name]]
        if node is self._given:
            return self._frame
        if node.name in self.packed:
            return WORD
        if isinstance(node, Synapses) and self._has_short_sums(node):
            return HALF_WORD
        if node is self.output or isinstance(node, Synapses | ir.MatMul | ir.Softmax | ir.Normalise):
            return number_type(program)
        return (
            narrowest(bounds.low, bounds.high) if program.integer or bounds.binary else number_type(program)
        )

    def _has_short_sums(self, node: Synapses) -> bool:
        """Kernels that take two sums as one word need an even number of them in a row."""
        weights, (low, high, _) = self.weights[node.name], self.program.bounds[node.name]
        aligned = weights.layout is WeightLayout.DEPTHWISE or weights.matrices.shape[2] % 2 == 0
        return self.program.integer and aligned and np.can_cast(narrowest(low, high), HALF_WORD)

    def _size(self, name: str) -> int:
        size = prod(self.program[name].shape)
        return ceil(size / WORD_BITS) if self._roots[name] in self.packed else size

    def _inlined(self) -> dict[str, ir.Conv]:
        """By a node that does nothing but rescale it, a convolution that is computed in that node's loop."""
        reads, statements = (
            Counter(name for node in self._nodes for name in node.inputs),
            self.program.statements,
        )
        found = {}
        for node in self._nodes:
            if not isinstance(node, Pointwise) or node.cell or node.windows or len(node.inputs) != 1:
                continue
            source = self.program[node.inputs[0]]
            if (
                isinstance(source, ir.Conv)
                and self.weights[source.name].layout is WeightLayout.WINDOWS
                and (reads[source.name], source.shape) == (1, node.shape)
                and statements[source.name].phase is statements[node.name].phase
                and node.name not in self.packed
            ):
                found[node.name] = source
        return found

    def _inputs(self, node: ir.Node) -> tuple[str, ...]:
        return self.inlined.get(node.name, node).inputs

    def _strides(self, name: str) -> tuple[int, ...]:
        return strides_of(self.program[name].shape, name in self.channels_last)

    def _is_alias(self, node: ir.Node) -> bool:
        if not isinstance(node, ir.Reshape):
            return False
        is_row_major = self._strides(node.inputs[0]) == strides_of(self.program[node.inputs[0]].shape)
        return is_row_major or node.name in self._unmoved

    def _lines(self, members: Identifiers) -> dict[str, DelayLine]:
        lines: dict[str, DelayLine] = {}
        delays = [node for node in self._nodes if isinstance(node, ir.Delay)]
        for delay in sorted(delays, key=lambda node: -node.steps):  # the longest names the line
            [name] = delay.inputs
            if name not in lines:
                member = f"past_{members.fresh(self.program[name].path)}"
                row, dtype, packed = self._size(name), self._dtype(name), name in self.packed
                lines[name] = DelayLine(member, delay.path, name, delay.steps, row, dtype, packed)
        return lines

    def _actions(self) -> Iterator[ir.Node | DelayLine]:
        """A delay line is written once its source is computed and its oldest row has been read."""
        due: dict[str, str] = {}  # by a line's source, the last node that must come before the write
        for node in self._nodes:
            if node.name in self.lines:
                due[node.name] = node.name
            if node is not self._given and not isinstance(node, ir.Delay):
                for root in map(self._root, self._inputs(node)):
                    if isinstance(root, ir.Delay):
                        due[root.inputs[0]] = node.name
        after: dict[str, list[DelayLine]] = {}
        for source, name in due.items():
            after.setdefault(name, []).append(self.lines[source])
        idle = {self._given.name, *(conv.name for conv in self.inlined.values())}
        for node in self._nodes:
            if (
                self._roots[node.name] == node.name
                and node.name not in idle
                and not isinstance(node, ir.Delay)
            ):
                yield node
            yield from after.get(node.name, ())

    def _lifetimes(self, holds_frame: bool) -> dict[str, _Buffer]:
        buffers: dict[str, _Buffer] = {}
        if holds_frame:
            buffers[self._given.name] = _Buffer(self._frame, self._size(self._given.name), -1, -1)
        static = {each.node.name for each in self.program.during(Phase.ONCE)}
        for time, action in enumerate(self.actions):
            for name in (action.source,) if isinstance(action, DelayLine) else self._inputs(action):
                if buffer := buffers.get(self._roots[name]):
                    buffer.last = time
                    if name in static and (isinstance(action, DelayLine) or action.name not in static):
                        buffer.lasting = True
            if isinstance(action, ir.Node) and action is not self.output:
                buffers[action.name] = _Buffer(self._dtype(action.name), self._size(action.name), time, time)
        for node in self.actions:
            if (
                isinstance(node, Pointwise)
                and node.name not in self.inlined
                and (own := buffers.get(node.name))
            ):
                buffers[node.name] = self._overwritten(node, own, buffers) or own
        return buffers

    def _overwritten(self, node: Pointwise, own: _Buffer, buffers: dict[str, _Buffer]) -> _Buffer | None:
        """An input's buffer that the node can work in, since it is read for the last time."""
        if any(self._strides(name) != self._strides(node.name) for name in node.inputs):
            return None
        for name in node.inputs:
            old = None if self._root(name) is self._given else buffers.get(self._roots[name])
            if old and old.last == own.first and old.dtype == own.dtype and not old.lasting:
                old.last, old.lasting = own.last, own.lasting
                return old
        return None


def with_copies_between_delays(program: Program) -> Program:
    """A delay of a delay gets a copy between the two, so that either line may be written first."""
    names, nodes, bounds = ir.Names(node.name for node in program.nodes), [], {}
    copies: dict[str, ir.Node] = {}
    for node in program.nodes:
        if isinstance(node, ir.Delay) and _is_view_of_delay(program, source := program[node.inputs[0]]):
            if source.name not in copies:
                copies[source.name] = copy_of(source, names.fresh(source.name))
                bounds[copies[source.name].name] = program.bounds[source.name]
            node = replace(node, inputs=(copies[source.name].name,))
        nodes.append(node)
    with_copies = (each for node in nodes for each in (node, copies.get(node.name)) if each)
    return program.with_nodes(with_copies, bounds)


def _is_view_of_delay(program: Program, node: ir.Node) -> bool:
    while isinstance(node, ir.Reshape):
        node = program[node.inputs[0]]
    return isinstance(node, ir.Delay)


def channels_last_among(nodes: Sequence[ir.Node]) -> set[str]:
    """Convolutions, pools, and the per-element nodes and delays after them. The output is row-major."""
    found: set[str] = set()
    before = None
    while found != before:  # a delay follows its source, which may come later
        before = set(found)
        for node in nodes[:-1]:
            follows = isinstance(node, Pointwise | ir.Delay) and not found.isdisjoint(node.inputs)
            if follows or isinstance(node, ir.Conv | ir.MaxPool | ir.AvgPool):
                found.add(node.name)
    return found


def _place(buffers: list[_Buffer], base: int) -> None:
    """Give each buffer the first gap that holds it."""
    live: list[_Buffer] = []
    for buffer in sorted(buffers, key=lambda each: (not each.lasting, each.first)):
        live = [other for other in live if other.lasting or other.last >= buffer.first]
        buffer.start = base
        for other in sorted(live, key=lambda each: each.start):
            if other.start < buffer.end:
                buffer.start = max(buffer.start, other.end)
        live.append(buffer)
