"""Builds the C function of one layer, with the constant tables and the state that it owns."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np

from snn_deploy import ir
from snn_deploy.program import FOREVER
from snn_exporters.c.emit.memory import FRAME, OUTPUT, ArrayView, MemoryPlan
from snn_exporters.c.emit.text import TYPES, Identifiers, number_type, offset

Strides = Sequence[int]


@dataclass(frozen=True)
class StateArray:
    """An array in the state. `initial` is the C expression of its element i after a reset, if it has one."""

    name: str
    dtype: np.dtype
    size: int
    initial: str | None = None

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True, order=True)
class Adder:
    """The helper that adds `width` weights to as many sums for each event: "spikes", or "values"."""

    events: str
    width: int

    @property
    def name(self) -> str:
        return f"add_{self.events}_{self.width}"


class CFunction:
    """Emitters add its `lines`, and it notes what they need: parameters, tables, state and helpers.

    An identifier has the network's `prefix` and the layer's `label`. `labels` is shared by all functions.
    """

    def __init__(self, memory: MemoryPlan, prefix: str, label: str, path: str, labels: Identifiers) -> None:
        self.memory, self.program = memory, memory.program
        self.prefix, self.label, self.path = prefix, label, path
        self.name = f"{prefix}_layer_{label}"
        self.dtype = number_type(self.program)
        self.number = TYPES[self.dtype]
        self.summary = ""
        self.lines: list[str] = []
        self.parameters = {"state": f"{prefix}_state *state"}
        self.tables: dict[str, np.ndarray] = {}
        self.members: list[StateArray] = []
        self.helpers: set[str] = set()
        self.needs_libm = False
        self.events = 0  # how long a list of events it needs
        self.adders: set[Adder] = set()
        self._labels, self._locals, self._depth = labels, Identifiers(), 1

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        self.line(f"{opening} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    @contextmanager
    def loop(self, variable: str, count: int) -> Iterator[str]:
        """Yields the index, which is plain 0 if `count` is 1 and so needs no loop."""
        if count == 1:
            yield "0"
        else:
            with self.block(f"for (int {variable} = 0; {variable} < {count}; {variable}++)"):
                yield variable

    @contextmanager
    def each_element(self, shape: ir.Shape, *arrays: Strides) -> Iterator[list[str]]:
        """Loops in the memory order of the first array, and yields the offset into each."""
        counts: list[int] = []
        steps: list[list[int]] = []
        for axis in sorted(range(len(shape)), key=lambda axis: -arrays[0][axis]):
            here = [strides[axis] for strides in arrays]
            if steps and steps[-1] == [stride * shape[axis] for stride in here]:
                counts[-1], steps[-1] = counts[-1] * shape[axis], here
            elif shape[axis] > 1:
                counts.append(shape[axis])
                steps.append(here)
        with ExitStack() as loops:
            names = [loops.enter_context(self.loop(f"i{level}", n)) for level, n in enumerate(counts)]
            yield [
                offset(*((name, step[array]) for name, step in zip(names, steps, strict=True)))
                for array in range(len(arrays))
            ]

    def local(self, text: str) -> str:
        """The underscore keeps it apart from keywords, macros and the fixed names such as `state`."""
        name = self._locals.fresh(text.lower())
        return f"{name}_" if name[0].isalpha() else f"n{name}_"

    def table(self, text: str, values: np.ndarray) -> str:
        name = f"{self.prefix}_const_{self._labels.fresh(f'{self.label} {text}')}"
        self.tables[name] = values
        return name

    def member(self, text: str, size: int, initial: str) -> str:
        """Add an array to the state, and give its C expression."""
        name = f"layer_{self._labels.fresh(f'{self.label} {text}')}"
        self.members.append(StateArray(name, self.dtype, size, initial))
        return f"state->{name}"

    def helper(self, name: str) -> str:
        """The identifier of a function of helpers.c.jinja, which is then written."""
        self.helpers.add(name)
        return f"{self.prefix}_{name}"

    def libm(self, name: str) -> str:
        self.needs_libm = True
        return name

    def source(self, node: str, variable: str = "in") -> ArrayView:
        return self._bound(self.memory.view(node), variable, "const ")

    def target(self, node: str) -> ArrayView:
        return self._bound(self.memory.view(node), "out", "")

    def _bound(self, view: ArrayView, variable: str, qualifier: str) -> ArrayView:
        """The view through a parameter or a local pointer, which this declares."""
        kind = f"{qualifier}{TYPES[view.dtype]} *"
        if view.pointer in (FRAME, OUTPUT):
            self.parameters[view.pointer] = f"{kind}restrict {view.pointer}"
            return view
        self.line(f"{kind}const {variable} = {view.pointer};")
        return ArrayView(variable, view.dtype, view.strides, view.packed)

    def read(self, view: ArrayView, index: str) -> str:
        return f"{self.helper('bit')}({view.pointer}, {index})" if view.packed else f"{view.pointer}[{index}]"

    def write(self, view: ArrayView, index: str, value: str) -> None:
        if view.dtype != self.dtype:
            value = f"({TYPES[view.dtype]}){value}" if self.program.integer else f"{value} != 0"
        self.line(f"{view.pointer}[{index}] = {value};")

    def clear(self, view: ArrayView, size: int) -> None:
        self.line(f"for (int i = 0; i < {size}; i++) {view.pointer}[i] = 0;")


def during(steps: range) -> str:
    """The C condition that the present step is one of `steps`."""
    if not steps:
        return "0"
    tests = []
    if steps.start > 0:
        tests.append(f"state->step >= {steps.start}")
    if steps.stop < FOREVER:
        tests.append(f"state->step < {steps.stop}")
    return " && ".join(tests) or "1"
