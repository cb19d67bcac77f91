"""Where each value lives. Buffers are shared by lifetime, in one pool for each type."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import ceil, prod

import numpy as np

from snn_deploy import ir
from snn_deploy.program import Phase, Pointwise, Program, Synapses, copy_of
from snn_exporters.c.emit.text import TYPES, Identifiers, narrowest, number_type

FRAME, OUTPUT = "frame", "output"


@dataclass(frozen=True)
class ArrayView:
    """Where a node's values are. `pointer` is a C expression. If `packed`, a byte holds eight elements."""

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
    """An array that is in use from action `first` to action `last`, and lies at `start` in its pool."""

    dtype: np.dtype
    size: int
    first: int
    last: int
    lasting: bool = False  # it keeps a static value from step to step
    start: int = field(default=0, init=False)


def strides_of(shape: ir.Shape, channels_last: bool = False) -> tuple[int, ...]:
    """Zero on an axis of length 1, so that an array broadcasts."""
    order = axis_order(len(shape), channels_last)
    strides = {axis: prod(shape[a] for a in order[place + 1 :]) for place, axis in enumerate(order)}
    return tuple(strides[axis] if length > 1 else 0 for axis, length in enumerate(shape))


def axis_order(rank: int, channels_last: bool) -> list[int]:
    return [*range(1, rank), 0] if channels_last else list(range(rank))


def pool_member(dtype: np.dtype) -> str:
    return f"shared_{TYPES[dtype].removesuffix('_t')}"


class MemoryPlan:
    """For one C function, which reads the first of its `nodes` as `frame`, and writes the last to `output`.

    `actions` is what it does, in order: compute a node, or store a step in a delay line.

    Maps have their channels last, so that the weights of one spike reach neighbouring sums. Delays, and
    reshapes that keep the order in memory, are views that cost nothing.
    """

    def __init__(
        self, program: Program, nodes: Sequence[ir.Node], frame: np.dtype, members: Identifiers
    ) -> None:
        self.program, self._nodes, self._frame = program, nodes, frame
        self._given, self.output = nodes[0], nodes[-1]
        self.channels_last = _channels_last(nodes)
        self._roots: dict[str, str] = {}  # by node, the one whose memory it is a view of
        for node in nodes:
            self._roots[node.name] = self._roots[node.inputs[0]] if self._is_alias(node) else node.name
        self.lines = self._lines(members)
        self.actions = list(self._actions())
        self._buffers = self._lifetimes()
        self.pools = _placed(list(dict.fromkeys(self._buffers.values())))

    def view(self, name: str) -> ArrayView:
        root = self._root(name)
        strides = self._strides(name)
        if isinstance(root, ir.Delay):
            line = self.lines[root.inputs[0]]
            return ArrayView(line.pointer(root.steps), line.dtype, strides, line.packed)
        dtype = self._dtype(root.name)
        if root is self._given or root is self.output:
            return ArrayView(FRAME if root is self._given else OUTPUT, dtype, strides)
        pool, start = f"state->{pool_member(dtype)}", self._buffers[root.name].start
        return ArrayView(f"{pool} + {start}" if start else pool, dtype, strides)

    def _root(self, name: str) -> ir.Node:
        return self.program[self._roots[name]]

    def _dtype(self, name: str) -> np.dtype:
        program = self.program
        node, bounds = self._root(name), program.bounds[self._roots[name]]
        if node is self._given:
            return self._frame
        if node is self.output or isinstance(node, Synapses | ir.MatMul | ir.Softmax | ir.Normalise):
            return number_type(program)
        return (
            narrowest(bounds.low, bounds.high) if program.integer or bounds.binary else number_type(program)
        )

    def _strides(self, name: str) -> tuple[int, ...]:
        return strides_of(self.program[name].shape, name in self.channels_last)

    def _is_alias(self, node: ir.Node) -> bool:
        if not isinstance(node, ir.Reshape):
            return False
        return self._strides(node.inputs[0]) == strides_of(self.program[node.inputs[0]].shape)

    def _lines(self, members: Identifiers) -> dict[str, DelayLine]:
        lines: dict[str, DelayLine] = {}
        delays = [node for node in self._nodes if isinstance(node, ir.Delay)]
        for delay in sorted(delays, key=lambda node: -node.steps):  # the longest names the line
            [name], size = delay.inputs, prod(delay.shape)
            if name not in lines:
                member = f"past_{members.fresh(self.program[name].path)}"
                packed = self.program.bounds[name].binary
                row, dtype = (ceil(size / 8), np.dtype(np.uint8)) if packed else (size, self._dtype(name))
                lines[name] = DelayLine(member, delay.path, name, delay.steps, row, dtype, packed)
        return lines

    def _actions(self) -> Iterator[ir.Node | DelayLine]:
        """A delay line is written once its source is computed and its oldest row has been read."""
        due: dict[str, str] = {}  # by a line's source, the last node that must come before the write
        for node in self._nodes:
            if node.name in self.lines:
                due[node.name] = node.name
            if node is not self._given and not isinstance(node, ir.Delay):
                for root in map(self._root, node.inputs):
                    if isinstance(root, ir.Delay):
                        due[root.inputs[0]] = node.name
        after: dict[str, list[DelayLine]] = {}
        for source, name in due.items():
            after.setdefault(name, []).append(self.lines[source])
        for node in self._nodes:
            if (
                self._roots[node.name] == node.name
                and node is not self._given
                and not isinstance(node, ir.Delay)
            ):
                yield node
            yield from after.get(node.name, ())

    def _lifetimes(self) -> dict[str, _Buffer]:
        buffers: dict[str, _Buffer] = {}
        static = {each.node.name for each in self.program.during(Phase.ONCE)}
        for time, action in enumerate(self.actions):
            for name in (action.source,) if isinstance(action, DelayLine) else action.inputs:
                if buffer := buffers.get(self._roots[name]):
                    buffer.last = time
                    if name in static and (isinstance(action, DelayLine) or action.name not in static):
                        buffer.lasting = True
            if isinstance(action, ir.Node) and action is not self.output:
                buffers[action.name] = _Buffer(self._dtype(action.name), prod(action.shape), time, time)
        for node in self.actions:
            if isinstance(node, Pointwise) and (own := buffers.get(node.name)):
                buffers[node.name] = self._overwritten(node, own, buffers) or own
        return buffers

    def _overwritten(self, node: Pointwise, own: _Buffer, buffers: dict[str, _Buffer]) -> _Buffer | None:
        """An input's buffer that the node can work in, since it is read for the last time."""
        if any(self._strides(name) != self._strides(node.name) for name in node.inputs):
            return None
        for name in node.inputs:
            old = buffers.get(self._roots[name])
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


def _channels_last(nodes: Sequence[ir.Node]) -> set[str]:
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


def _placed(buffers: list[_Buffer]) -> dict[np.dtype, int]:
    """Give each buffer the first gap that holds it, and return the size of each pool."""
    pools: dict[np.dtype, int] = {}
    live: list[_Buffer] = []
    for buffer in sorted(buffers, key=lambda each: (not each.lasting, each.first)):
        live = [other for other in live if other.lasting or other.last >= buffer.first]
        for other in sorted(live, key=lambda each: each.start):
            if other.dtype == buffer.dtype and other.start < buffer.start + buffer.size:
                buffer.start = max(buffer.start, other.start + other.size)
        live.append(buffer)
        pools[buffer.dtype] = max(pools.get(buffer.dtype, 0), buffer.start + buffer.size)
    return pools
