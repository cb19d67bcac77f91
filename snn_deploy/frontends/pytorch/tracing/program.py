"""One run of a model, as a list of operations of a few kinds.

Each element of each operation's result has a *label*: a number of its own, from 1 up. Label 0 is the constant
zero. An operand lists the labels of its elements, so a view, a `cat` or a slice assignment is no operation:
it only rearranges labels.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum, auto
from functools import cached_property
from math import prod
from typing import Literal, NamedTuple, TypedDict

import numpy as np

from snn_deploy import ir
from snn_deploy.frontends.pytorch.tracing.positions import Positions
from snn_deploy.frontends.pytorch.tracing.sites import CallNumber, OpSite
from snn_deploy.ir import Shape
from snn_deploy.ir.functions import FUNCTIONS
from snn_deploy.messages.errors import Blocker, DeployError

MAX_OPERATIONS = 5_000_000

Reduction = Literal["sum", "mean", "max"]


class _NodeIdentity(TypedDict):
    name: str
    path: str
    shape: Shape


UNNAMED = _NodeIdentity(name="", path="", shape=())
"""For a node that so far holds only its parameters. Assembly gives it its name, shape and inputs."""


class OpKind(IntEnum):  # an integer is quicker to look up in a set
    INPUT = auto()
    CONSTANT = auto()
    SUM = auto()  # of the operands, each times its weight
    PRODUCT = auto()
    NORM = auto()  # a batch norm: x * scale + offset
    THRESHOLD = auto()  # operand > 0, or >= 0
    FUNCTION = auto()  # any other element-wise function
    CONV = auto()
    LINEAR = auto()
    POOL = auto()
    REDUCE = auto()  # over all axes but the batch axes
    MATMUL = auto()  # of two operands that hold data
    LAYER = auto()  # any other stateless node
    UNSUPPORTED = auto()


ARITHMETIC = frozenset({OpKind.SUM, OpKind.PRODUCT, OpKind.NORM})
ELEMENTWISE = ARITHMETIC | {OpKind.THRESHOLD, OpKind.FUNCTION}
NONLINEAR = frozenset({OpKind.THRESHOLD, OpKind.FUNCTION, OpKind.PRODUCT})  # unless a factor is constant


class CallResult(NamedTuple):
    """The ATen call that gives an operation's result in an untraced run. `shape` is for a single sample."""

    number: CallNumber
    shape: Shape
    inverted: bool  # the call gives 1 minus the result


class Move(NamedTuple):
    """A rearrangement of elements. If it turns out to be a shift in time, its node gets this `path`."""

    serial: int  # later moves have higher numbers
    path: str


def latest_move(moves: Iterable[Move | None]) -> Move | None:
    return max(filter(None, moves), default=None)


@dataclass(frozen=True, eq=False)
class TracedTensor:
    """A tensor as an operation reads or gives it. `value` is None if it depends on the model's input.

    A constant has `labels` only if a traced operation gave it, as a neuron's first step does with zeros.
    """

    shape: Shape
    labels: Positions | None = None
    value: np.ndarray | None = None
    last_move: Move | None = None

    @property
    def holds_data(self) -> bool:
        return self.value is None


@dataclass(frozen=True)
class Attributes:
    """What an operation takes besides its operands. Each field is for the kinds that are named beside it."""

    weights: tuple[float, ...] = ()  # SUM
    # PRODUCT with the reciprocal of this constant. A formula divides by it, to round as the model does.
    divisor: TracedTensor | None = field(default=None, compare=False)
    inclusive: bool = False  # THRESHOLD
    function: str = ""  # FUNCTION: a key of ir.functions.FUNCTIONS
    node: ir.Node | None = None  # CONV, LINEAR, POOL, MATMUL, LAYER
    reduction: Reduction | None = None  # REDUCE
    batch_axes: int = 0  # those six: the leading axes that it does not mix. Time may be among them
    reason: str = ""  # UNSUPPORTED


@dataclass(frozen=True, eq=False)
class Op:
    """Its elements have the labels from `first_label` on. `value` is None if they depend on the input."""

    kind: OpKind
    index: int
    first_label: int
    shape: Shape
    operands: tuple[TracedTensor, ...]
    site: OpSite
    attributes: Attributes = field(repr=False)
    value: np.ndarray | None = field(repr=False)

    @property
    def holds_data(self) -> bool:
        return self.value is None

    @cached_property
    def size(self) -> int:
        return prod(self.shape)

    @cached_property
    def data_operands(self) -> tuple[TracedTensor, ...]:
        return tuple(operand for operand in self.operands if operand.holds_data)

    @property
    def moved_by(self) -> str:
        """The module that last rearranged the elements of an operand, or else its own."""
        move = latest_move(operand.last_move for operand in self.operands)
        return move.path if move else self.site.path

    @property
    def jumps(self) -> bool:
        """Whether it is discontinuous, as a threshold or a rounding is, and so may give spikes."""
        if self.kind is OpKind.FUNCTION:
            return FUNCTIONS[self.attributes.function].jumps
        return self.kind is OpKind.THRESHOLD

    @property
    def multiplies_data(self) -> bool:
        return self.kind is OpKind.PRODUCT and len(self.data_operands) > 1

    @property
    def result(self) -> TracedTensor:
        return TracedTensor(self.shape, Positions(self.first_label, self.size), self.value)

    @cached_property
    def call_site(self) -> Hashable:
        """What the steps of a layer have in common."""
        return (self.site.path, self.site.function, self.kind, self.size, self.site.stack)

    @property
    def whole(self) -> "Elements":
        return Elements(self, Positions(0, self.size))


class Elements(NamedTuple):
    """Some of an operation's elements: as a rule, those of one time step."""

    op: Op
    positions: Positions


class TracedProgram:
    """The operations in the order of their calls. `root` is the path that stands for the model itself."""

    def __init__(self, root: str) -> None:
        self.root = root
        self.ops: list[Op] = []
        self._first_labels: list[int] = []
        self._by_site: dict[Hashable, list[Op]] = defaultdict(list)
        self._data_sites: set[Hashable] = set()
        self.results: dict[Op, CallResult] = {}  # for the check of spikes against the model
        self._starting_at: dict[int, Op] = {}
        self._parents: dict[Op, list[Op]] = {}

    def add(
        self,
        kind: OpKind,
        shape: Shape,
        operands: Iterable[TracedTensor],
        site: OpSite,
        value: np.ndarray | None,
        attributes: Attributes,
    ) -> Op:
        if len(self.ops) >= MAX_OPERATIONS:
            raise DeployError(
                f"the model makes over {MAX_OPERATIONS:,} tensor operations a sample, our limit"
            )
        first_label = self.ops[-1].first_label + self.ops[-1].size if self.ops else 1
        op = Op(kind, len(self.ops), first_label, shape, tuple(operands), site, attributes, value)
        self.ops.append(op)
        self._first_labels.append(first_label)
        self._starting_at[first_label] = op
        for key in _site_keys(op):
            self._by_site[key].append(op)
            if op.holds_data:
                self._data_sites.add(key)
        return op

    def siblings(self, op: Op) -> list[list[Op]]:
        """Lists of calls like `op`: from the same call stack and, if that is more, from the same module.

        The second list is for a model that writes step 0 apart from its loop.
        """
        exact, loose = (self._by_site[key] for key in _site_keys(op))
        return [exact] if len(exact) == len(loose) else [exact, loose]

    def is_constant(self, op: Op) -> bool:
        """A call on an empty state is not, if its site meets data later: it is step 0 of a layer."""
        return not op.holds_data and op.call_site not in self._data_sites

    def joins(self, op: Op) -> bool:
        """Whether it adds two operands that hold data, at this step or at its site's last."""
        last = self._by_site[op.call_site][-1]
        return op.kind is OpKind.SUM and max(len(op.data_operands), len(last.data_operands)) > 1

    def in_call_order(self, blockers: Iterable[Blocker]) -> list[Blocker]:
        first_call = {op.site.path: op.index for op in reversed(self.ops)}
        return sorted(blockers, key=lambda blocker: first_call.get(blocker.path, 0))

    def owner(self, label: int) -> Op:
        return self.ops[bisect_right(self._first_labels, label) - 1]

    def producer(self, operand: TracedTensor) -> Op | None:
        """The operation whose whole result `operand` is."""
        labels = operand.labels
        if labels is None or labels.scattered is not None:
            return None
        op = self._starting_at.get(labels.start)
        return op if op and op.size == labels.count else None

    def parts(self, labels: Positions) -> Iterator[tuple[Elements, np.ndarray | None]]:
        """Each operation that `labels` draw on, with the mask of its elements unless it has them all."""
        low, high = labels.bounds()
        if low > 0 and (op := self.owner(low)) is self.owner(high):
            yield Elements(op, labels.moved(-op.first_label)), None
            return
        array = labels.array()
        for op in self._owners(array):
            positions = array - op.first_label
            mask = (positions >= 0) & (positions < op.size)
            yield Elements(op, Positions.completed(positions, mask, op.size)), mask

    def parents(self, op: Op) -> list[Op]:
        if op not in self._parents:
            self._parents[op] = [parent for operand in op.operands for parent in self.sources(operand)]
        return self._parents[op]

    def sources(self, operand: TracedTensor) -> list[Op]:
        """The operations that gave its elements."""
        if operand.labels is None:
            return []
        if op := self.producer(operand):
            return [op]
        low, high = operand.labels.bounds()
        if low > 0 and self.owner(low) is self.owner(high):
            return [self.owner(low)]
        return self._owners(operand.labels.array())

    def ancestors(self, operand: TracedTensor) -> list[Op]:
        found = set(waiting := self.sources(operand))
        while waiting:
            new = set(self.parents(waiting.pop())) - found
            found |= new
            waiting.extend(new)
        return sorted(found, key=lambda op: op.index)

    def _owners(self, labels: np.ndarray) -> list[Op]:
        # Only the ends of each run of consecutive labels need to be looked up.
        breaks = np.flatnonzero(np.diff(labels) != 1)
        starts, stops = labels[np.append(0, breaks + 1)], labels[np.append(breaks, -1)]
        starts, stops = np.maximum(starts[stops > 0], 1), stops[stops > 0]
        order = np.argsort(starts)
        starts, reach = starts[order], np.maximum.accumulate(stops[order])
        owners, label = [], 1
        while (run := int(np.searchsorted(reach, label))) < len(reach):
            owners.append(self.owner(max(label, int(starts[run]))))
            label = owners[-1].first_label + owners[-1].size
        return owners


def _site_keys(op: Op) -> tuple[Hashable, Hashable]:
    return op.call_site, (op.site.path, op.site.function, op.kind, op.size)
