"""One run of a model, as a few kinds of operation. Moving data about is no operation: labels hold that.

Each element that an operation gives has a label of its own, from 1 up. Label 0 is the constant zero.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import numpy as np

from snn_deploy.errors import Blocker, DeployError
from snn_deploy.frontends.pytorch.tracing.positions import Positions
from snn_deploy.ir import Shape
from snn_deploy.ir.functions import FUNCTIONS

MAX_OPERATIONS = 5_000_000


class OpKind(Enum):
    INPUT = auto()
    CONSTANT = auto()
    SUM = auto()  # of the operands, times `weights`
    PRODUCT = auto()
    NORM = auto()  # operands: x, scale, offset
    STEP = auto()  # operand > 0, or >= 0
    CONV = auto()
    LINEAR = auto()
    POOL = auto()
    REDUCE = auto()  # over the operand's trailing axes
    MATMUL = auto()
    LAYER = auto()  # any other stateless `node` with its `fields`; the first `free` axes become one
    FUNCTION = auto()  # an element-wise `function` of ir/functions.py
    UNSUPPORTED = auto()


ARITHMETIC = frozenset({OpKind.SUM, OpKind.PRODUCT, OpKind.NORM})
ELEMENTWISE = ARITHMETIC | {OpKind.STEP, OpKind.FUNCTION}
NONLINEAR = frozenset({OpKind.STEP, OpKind.FUNCTION, OpKind.PRODUCT})  # but for a product with a constant


class OpSite(NamedTuple):
    """Where an operation was called. The T copies of a layer share a site."""

    path: str
    function: str
    stack: Hashable
    line: str


class CallNumber(NamedTuple):
    """An ATen call, in a way that finds it again in another run."""

    name: str
    file: str
    line: int
    ordinal: int


class CallResult(NamedTuple):
    """Where a plain run shows an operation's result, or 1 minus it. `shape` is for a single sample."""

    number: CallNumber
    shape: Shape
    inverted: bool


@dataclass(frozen=True, eq=False)
class TracedTensor:
    """`live` means that it depends on the model's input; otherwise its `value` is known."""

    shape: Shape
    labels: Positions | None = None
    value: np.ndarray | None = None
    moved_by: tuple[int, str] | None = None  # when, and in which module, its elements were last rearranged

    @property
    def holds_data(self) -> bool:
        return self.value is None


@dataclass(frozen=True, eq=False)
class Op:
    kind: OpKind
    index: int
    first_label: int
    shape: Shape
    operands: tuple[TracedTensor, ...]
    site: OpSite
    settings: dict[str, Any] = field(repr=False)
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

    def moved_by(self, default: str) -> str:
        """The module that last rearranged the elements of an operand."""
        return max(filter(None, (operand.moved_by for operand in self.operands)), default=(0, default))[1]

    @property
    def jumps(self) -> bool:
        function = self.kind is OpKind.FUNCTION and FUNCTIONS[self.settings["function"]].jumps
        return self.kind is OpKind.STEP or function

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


class Blocked(Exception):
    """A part of the model that no graph can hold."""

    def __init__(self, path: str, reason: str, line: str = "") -> None:
        self.blocker = Blocker(path, f"{reason} ({line})" if line else reason)


class TracedProgram:
    def __init__(self) -> None:
        self.root = ""  # the path that stands for the model itself
        self.ops: list[Op] = []
        self._first_labels: list[int] = []
        self._by_site: dict[Hashable, list[Op]] = defaultdict(list)
        self._data_sites: set[Hashable] = set()
        self.results: dict[Op, CallResult] = {}
        self._parents: dict[Op, list[Op]] = {}

    def add(
        self,
        kind: OpKind,
        shape: Shape,
        operands: Iterable[TracedTensor],
        site: OpSite,
        value: np.ndarray | None,
        **settings: Any,
    ) -> Op:
        if len(self.ops) >= MAX_OPERATIONS:
            raise DeployError(
                f"the model makes over {MAX_OPERATIONS:,} tensor operations a sample, our limit"
            )
        first_label = self.ops[-1].first_label + self.ops[-1].size if self.ops else 1
        op = Op(kind, len(self.ops), first_label, shape, tuple(operands), site, settings, value)
        self.ops.append(op)
        self._first_labels.append(first_label)
        for key in _site_keys(op):
            self._by_site[key].append(op)
            if op.holds_data:
                self._data_sites.add(key)
        return op

    def siblings(self, op: Op) -> list[list[Op]]:
        """The like calls from the same stack; then those of the same module, as step 0 may stand apart."""
        exact, loose = (self._by_site[key] for key in _site_keys(op))
        return [exact] if len(exact) == len(loose) else [exact, loose]

    def is_constant(self, op: Op) -> bool:
        """A call on a fresh state is no constant: it is step 0 of a layer."""
        return not op.holds_data and op.call_site not in self._data_sites

    def joins(self, op: Op) -> bool:
        """Whether two paths meet in it, as they do at the last step if not at the first."""
        last = self._by_site[op.call_site][-1]
        return op.kind is OpKind.SUM and max(len(op.data_operands), len(last.data_operands)) > 1

    @property
    def opens_with_linear(self) -> bool:
        """Whether the first weights that met the data were a linear layer's."""
        weighted = (op.kind for op in self.ops if op.holds_data and op.kind in (OpKind.LINEAR, OpKind.CONV))
        return next(weighted, None) is OpKind.LINEAR

    def owner(self, label: int) -> Op:
        return self.ops[bisect_right(self._first_labels, label) - 1]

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
        if operand.labels is None:
            return []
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
        order = np.argsort(starts[stops > 0])
        starts, reach = (
            np.maximum(starts[stops > 0][order], 1),
            np.maximum.accumulate(stops[stops > 0][order]),
        )
        owners, label = [], 1
        while (run := int(np.searchsorted(reach, label))) < len(reach):
            owners.append(self.owner(max(label, int(starts[run]))))
            label = owners[-1].first_label + owners[-1].size
        return owners


def _site_keys(op: Op) -> tuple[Hashable, Hashable]:
    return op.call_site, (op.site.path, op.site.function, op.kind, op.size)
