"""A layer's module while it is being written. Each signal knows its range, and its cycle in the pipeline."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from snn_exporters.verilog.emit.text import FreshNames, declared, hex_lines, instance, number

MOST_DELAY = 3.0  # between two registers, in additions
MEMORY_DELAY = 2.0


def width_of(low: int, high: int) -> int:
    return max(high.bit_length(), 1) if low >= 0 else max(high.bit_length(), (-low - 1).bit_length()) + 1


@dataclass(frozen=True)
class Net:
    """A whole number from `low` to `high`, signed if it can be negative. One without a name is a constant.

    It belongs to the beat that began `cycle` cycles ago, or is steady during a step. `delay` is the logic
    that it has passed since a register. A `flag` says that a beat is real, so a reset clears it.
    """

    name: str
    low: int
    high: int
    cycle: int | None = None
    delay: float = 0
    label: str = ""
    flag: bool = False

    @property
    def bits(self) -> int:
        return width_of(self.low, self.high)

    @property
    def signed(self) -> bool:
        return self.low < 0

    @property
    def signed_bits(self) -> int:
        return self.bits + (not self.signed)

    def part(self, bits: int, start: int = 0) -> str:
        """The text of its bits from `start` on, cut or extended to exactly that many."""
        if not self.name:
            return number(self.low >> start, bits)
        own = min(max(self.bits - start, 0), bits)
        sign = self._range(self.bits - 1, 1) if self.signed else "1'b0"
        extension = f"{{{bits - own}{{{sign}}}}}" if self.signed and bits - own > 1 else sign
        extension = extension if self.signed else f"{bits - own}'d0"
        if own in (0, bits):
            return self._range(start, own) if own else extension
        return f"{{{extension}, {self._range(start, own)}}}"

    def as_signed(self, bits: int) -> str:
        if not self.name:
            return number(self.low, bits).replace("'d", "'sd")
        return self.name if self.signed and bits == self.bits else f"$signed({self.part(bits)})"

    def _range(self, start: int, count: int) -> str:
        if count == self.bits:
            return self.name
        return f"{self.name}[{start}]" if count == 1 else f"{self.name}[{start + count - 1}:{start}]"


def constant(value: int) -> Net:
    return Net("", value, value)


ZERO, ONE = constant(0), constant(1)


class Pin(NamedTuple):
    direction: str
    bits: int
    signed: bool = False


@dataclass
class _Cycle:
    declarations: list[str] = field(default_factory=list)
    updates: list[str] = field(default_factory=list)
    lines: list[str] = field(default_factory=list)


class Module:
    """Lines without a cycle come first, then each cycle's. `parts` are the shared modules that it uses."""

    def __init__(self, prefix: str, name: str) -> None:
        self.prefix, self.name = prefix, name
        self.pins: dict[str, Pin] = {}
        self.parts: set[str] = set()
        self.files: dict[str, str] = {}
        self.multipliers = self.table_bits = 0
        self._labels = FreshNames()
        self._cycles: dict[int | None, _Cycle] = defaultdict(_Cycle)
        self._later: dict[str, Net] = {}
        self._values: list[str] = []
        self._reading: list[str] = []

    def label(self, text: str) -> str:
        return self._labels.fresh(re.sub("#[0-9]+", "", text))

    def input(self, name: str, bits: int = 1, signed: bool = False) -> str:
        self.pins[name] = Pin("input", bits, signed)
        self._values.append(name)
        return name

    def output(self, name: str, bits: int, value: str, cycle: int | None = None) -> None:
        self.pins[name] = Pin("output", bits)
        self.write(cycle, f"assign {name} = ", value)

    def driven_output(self, name: str, bits: int) -> None:
        """One that an instance drives."""
        self.pins[name] = Pin("output", bits)

    def write(self, cycle: int | None, target: str, value: str) -> None:
        """A statement that begins with `target`, and reads what is in `value`."""
        self._cycles[cycle].lines += f"{target}{value};".splitlines()
        self._reading.append(value)

    def comment(self, cycle: int | None, text: str, spaced: bool = True) -> None:
        self._cycles[cycle].lines += [""] * spaced + [f"// {text}"]

    def net(
        self, name: str, bits: int = 1, value: str = "", cycle: int | None = None, signed: bool = False
    ) -> str:
        """A wire with just this name. Without a `value`, an instance drives it."""
        self._values.append(name)
        self.write(cycle, declared("wire", name, bits, signed) + " = " * bool(value), value)
        return name

    def wire(self, label: str, low: int, high: int, value: str, cycle: int | None, delay: float = 0) -> Net:
        label = self.label(label)
        signal = Net(_name(label, cycle), low, high, cycle, delay, label)
        self._values.append(signal.name)
        self.write(cycle, f"{declared('wire', signal.name, signal.bits, signal.signed)} = ", value)
        return signal

    def register(self, label: str, low: int, high: int, cycle: int | None) -> Net:
        """One that `update` gives its values."""
        label = self.label(label)
        return self._register(Net(_name(label, cycle), low, high, cycle, 0, label))

    def update(self, register: Net, *cases: tuple[str, str]) -> None:
        """At a clock edge it takes the value of the first case whose condition holds, or is empty."""
        for place, (condition, value) in enumerate(cases):
            opening = "else " * bool(place) + f"if ({condition}) " * bool(condition)
            self._cycles[register.cycle].updates.append(f"{opening}{register.name} <= {value};")
            self._reading += [condition, value]

    def at(self, signal: Net, cycle: int | None) -> Net:
        """The signal after as many registers as bring it to that cycle."""
        while cycle is not None and signal.cycle is not None and signal.cycle < cycle:
            if signal.name not in self._later:
                later = replace(
                    signal, name=_name(signal.label, signal.cycle + 1), cycle=signal.cycle + 1, delay=0
                )
                self._later[signal.name] = self._register(later)
                self.update(self._later[signal.name], ("", "!rst && " * signal.flag + signal.name))
            signal = self._later[signal.name]
        return signal

    def aligned(self, delay: float, *signals: Net) -> tuple[list[Net], int | None, float]:
        """The operands in the first cycle that has time for `delay`; that cycle; the delay of the result."""
        cycle = max((each.cycle for each in signals if each.cycle is not None), default=None)
        before = max((each.delay for each in signals if each.cycle == cycle), default=0)
        if cycle is not None and before and before + delay > MOST_DELAY:
            cycle, before = cycle + 1, 0
        return [self.at(each, cycle) for each in signals], cycle, before + delay

    def table_file(self, label: str, table: np.ndarray, about: str) -> str:
        """Keeps a `bit_table` to be written, and gives the text of its path."""
        file = f"{self.prefix}_{self.name}_{label}.hex"
        self.files[file] = hex_lines(table, about)
        self.table_bits += table.size
        return f'{{DATA, "{file}"}}'

    def use(
        self,
        part: str,
        name: str,
        parameters: Mapping[str, object],
        inputs: Mapping[str, str],
        outputs: Mapping[str, str],
        cycle: int | None = None,
    ) -> None:
        """An instance of one of the shared modules."""
        self.parts.add(part)
        self._cycles[cycle].lines += instance(
            f"{self.prefix}_{part}", name, parameters, {**inputs, **outputs}
        )
        self._reading += inputs.values()

    def body(self) -> list[str]:
        lines: list[str] = []
        for cycle in sorted(self._cycles, key=lambda each: -1 if each is None else each):
            part = self._cycles[cycle]
            clocked = ["always @(posedge clk) begin", *(f"    {line}" for line in part.updates), "end"]
            heading = [] if cycle is None else ["", f"// Cycle {cycle}"]
            lines += [*heading, *part.declarations, *part.lines, *clocked * bool(part.updates)]
        if unread := list(self._partly_unread()):
            lines += [
                "",
                "// Not every bit of these is needed.",
                f"wire unused = &{{1'b0, {', '.join(unread)}}};",
            ]
        return lines

    def _register(self, signal: Net) -> Net:
        self._values.append(signal.name)
        self._cycles[signal.cycle].declarations.append(
            f"{declared('reg', signal.name, signal.bits, signal.signed)};"
        )
        return signal

    def _partly_unread(self) -> Iterable[str]:
        read_whole = set(re.findall(r"\b\w+\b(?!\[)", " ".join(self._reading)))
        return (name for name in self._values if name not in read_whole)


def _name(label: str, cycle: int | None) -> str:
    """With an ending, no name is a keyword."""
    return f"{label}_{'s' if cycle is None else cycle}"
