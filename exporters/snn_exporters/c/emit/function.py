"""Builds the C function of one layer, with the constant tables and the state that it owns."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

import numpy as np

from snn_deploy import ir
from snn_deploy.program import FOREVER
from snn_exporters.c.costs import InputKind
from snn_exporters.c.emit.kernels import CKernel
from snn_exporters.c.emit.memory import FRAME, OUTPUT, ArrayView, MemoryPlan
from snn_exporters.c.emit.text import TYPES, Identifiers, in_words, number_type, offset

Strides = Sequence[int]

FEWEST_PLACES = 8  # for which it pays to keep the constants of a channel in registers


@dataclass(frozen=True)
class StateArray:
    """An array in the state. `initial` is the C expression of its element i after a reset, if it has one."""

    name: str
    dtype: np.dtype
    size: int
    initial: str | None = None

    @property
    def bytes(self) -> int:
        return in_words(self.size * self.dtype.itemsize)


@dataclass
class Shared:
    """What all functions draw on: identifiers, tables by their content, and the sizes of scratch arrays.

    `lists` are of the indices of spikes, and `event_lists` of indices with values.
    """

    prefix: str
    names: Identifiers = field(default_factory=Identifiers)
    tables: dict[tuple[np.dtype, bytes], str] = field(default_factory=dict)
    scratch: dict[str, StateArray] = field(default_factory=dict)
    lists: dict[str, int] = field(default_factory=dict)
    event_lists: dict[str, int] = field(default_factory=dict)


class CFunction:
    """Emitters add its `lines`, and it notes what they need: parameters, tables, state and helpers.

    An identifier has the network's `prefix` and the layer's `label`.
    """

    def __init__(self, memory: MemoryPlan, shared: Shared, label: str, path: str) -> None:
        self.memory, self.program = memory, memory.program
        self.prefix, self.label, self.path = shared.prefix, label, path
        self.name = f"{self.prefix}_layer_{label}"
        self.dtype = number_type(self.program)
        self.number = TYPES[self.dtype]
        self.summary = ""
        self.lines: list[str] = []
        self.parameters = {"state": f"{self.prefix}_state *state"}
        self.tables: dict[str, np.ndarray] = {}
        self.members: list[StateArray] = []
        self.helpers: set[str] = set()
        self.needs_libm = False
        self.kernels: dict[str, CKernel] = {}
        self._shared, self._locals, self._depth = shared, Identifiers(), 1

    @property
    def invocation(self) -> str:
        return f"{self.name}({', '.join(self.parameters)})"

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
    def loop(self, variable: str, count: int, independent: bool = False) -> Iterator[str]:
        """Yields the index, which is plain 0 if `count` is 1 and so needs no loop.

        `independent` tells a compiler with vectors that no turn reads what another writes.
        """
        if count == 1:
            yield "0"
        else:
            hint = f"{self.prefix.upper()}_INDEPENDENT " if independent else ""
            with self.block(f"{hint}for (int {variable} = 0; {variable} < {count}; {variable}++)"):
                yield variable

    def each_block(self, total: int, size: int, scoped: bool = False) -> Iterator[tuple[str, int]]:
        """The index and the size of a block: in a loop over the whole ones, and then of the rest."""
        count, rest = divmod(total, size)
        if count:
            with self.block("") if scoped and rest and count == 1 else self.loop("b", count) as index:
                yield index or "0", size
        if rest:
            yield str(count), rest

    @contextmanager
    def each_element(
        self, shape: ir.Shape, *arrays: Strides, independent: bool = False
    ) -> Iterator[list[str]]:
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
        is_by_channel = (
            len(counts) == 2 and 0 in steps[0] and 0 not in steps[1] and counts[0] >= FEWEST_PLACES
        )
        with ExitStack() as loops:
            if independent and is_by_channel:
                names = ["i", "c"]
                loops.enter_context(self.block(f"{self.prefix.upper()}_EACH(i, {counts[0]}, c, {counts[1]})"))
            else:
                names = [
                    loops.enter_context(
                        self.loop(f"i{level}", count, independent and level == len(counts) - 1)
                    )
                    for level, count in enumerate(counts)
                ]
            yield [
                offset(*((name, step[array]) for name, step in zip(names, steps, strict=True)))
                for array in range(len(arrays))
            ]

    def local(self, text: str) -> str:
        """The underscore keeps it apart from keywords, macros and the fixed names such as `state`."""
        name = self._locals.fresh(text.lower())
        return f"{name}_" if name[0].isalpha() else f"n{name}_"

    def table(self, text: str, values: np.ndarray) -> str:
        """Equal tables are written once, as for a layer that is used twice."""
        known, content = self._shared.tables, (values.dtype, values.tobytes())
        if content not in known:
            known[content] = f"{self.prefix}_const_{self._shared.names.fresh(f'{self.label} {text}')}"
            self.tables[known[content]] = values
        return known[content]

    def member(self, text: str, dtype: np.dtype, size: int, initial: str) -> str:
        """Add an array to the state, and give its C expression."""
        name = f"layer_{self._shared.names.fresh(f'{self.label} {text}')}"
        self.members.append(StateArray(name, dtype, size, initial))
        return f"state->{name}"

    def scratch(self, name: str, dtype: np.dtype, size: int) -> str:
        """An array in the state that any function may overwrite."""
        known = self._shared.scratch
        known[name] = StateArray(name, dtype, max(size, known[name].size if name in known else 0))
        return f"state->{name}"

    def event_list(self, kind: InputKind, size: int, purpose: str = "") -> str:
        is_bare = kind is InputKind.SPIKES
        known, name = (self._shared.lists, "spikes") if is_bare else (self._shared.event_lists, "events")
        known[purpose + name] = max(size, known.get(purpose + name, 0))
        return f"state->{purpose}{name}"

    def event_type(self, kind: InputKind) -> str:
        return f"{self.prefix}_{'index' if kind is InputKind.SPIKES else 'event'}"

    def kernel(self, kernel: CKernel) -> str:
        """The identifier of a kernel, which is then written."""
        self.kernels[kernel.name] = kernel
        self.helpers.update(kernel.helpers)
        return f"{self.prefix}_{kernel.name}"

    def call(self, kernel: CKernel, *arguments: str) -> None:
        self.line(f"{self.kernel(kernel)}({', '.join(arguments)});")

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
        if view.pointer == OUTPUT:
            self.line(f"for (int i = 0; i < {size}; i++) {view.pointer}[i] = 0;")
        else:
            self.line(f"{self.prefix}_clear({view.pointer}, {in_words(size * view.dtype.itemsize) // 4});")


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
