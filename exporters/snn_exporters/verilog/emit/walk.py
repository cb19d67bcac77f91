"""A layer's walk through its elements, and what follows from it: constants, addresses and steps."""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from snn_exporters.verilog.emit.datapath import Datapath
from snn_exporters.verilog.emit.signals import MEMORY_DELAY, ONE, Module, Net, constant, width_of
from snn_exporters.verilog.emit.text import bit_table, number
from snn_exporters.verilog.plan.banks import address_bits
from snn_exporters.verilog.plan.frames import Frame, Order, overlap

AXES = ("step", "row", "channel", "beat")


class ElementWalk:
    """A beat begins in cycle 0. An array here broadcasts to [steps, rows, channels, beats]."""

    def __init__(self, module: Module, order: Order, beats: int, steps: range, clock: int) -> None:
        self._module, self._order, self._steps = module, order, steps
        self._datapath = Datapath(module)
        self._tables: dict[tuple[int, ...], list[tuple[Net, np.ndarray]]] = defaultdict(list)
        self._counters: dict[tuple[int, int, int], Net] = {}
        self._rings: dict[tuple[Frame, int], Net] = {}
        self._windows: dict[range, Net] = {}
        for pin in ("clk", "rst", "start"):
            module.input(pin)
        self.step = Net(module.input("step", address_bits(clock)), 0, max(clock - 1, 1))
        self.running = module.net("running")
        self._sizes = dict(zip(AXES[1:], (order.rows, order.channels, beats), strict=True))
        self._indices = [
            self.step,
            *(self._driven(axis, max(size - 1, 1)) for axis, size in self._sizes.items()),
        ]
        self.beat = self._indices[-1]
        self.active, self.ends_element, self.ends_row, self.ends_walk = (
            self._driven(label, 1, flag=True) for label in ("active", "ends_element", "ends_row", "ends_walk")
        )

    def _driven(self, label: str, high: int, flag: bool = False) -> Net:
        label = self._module.label(label)
        return Net(self._module.net(f"{label}_0", width_of(0, high)), 0, high, 0, 1, label, flag)

    def begin(self, go: str) -> None:
        """Each element waits for `go`."""
        parameters = {f"{axis.upper()}_BITS": address_bits(size) for axis, size in self._sizes.items()}
        lasts = {f"LAST_{axis.upper()}": number(n - 1, address_bits(n)) for axis, n in self._sizes.items()}
        driven = (*self._indices[1:], self.active, self.ends_element, self.ends_row, self.ends_walk)
        outputs = {"running": self.running} | {signal.label: signal.name for signal in driven}
        inputs = {"clk": "clk", "rst": "rst", "start": "start", "go": go}
        self._module.use("walk", "walk", parameters | lasts, inputs, outputs)

    def during(self, steps: range) -> Net:
        """1 in those of the layer's own steps that are also in `steps`."""
        steps = overlap(steps, self._steps)
        if steps not in self._windows:
            test = is_among(self.step, steps, self._steps)
            label = f"in_steps{steps.start}to{steps.stop - 1}" if len(steps) > 1 else f"in_step{steps.start}"
            self._windows[steps] = ONE if steps == self._steps else self._module.wire(label, 0, 1, test, None)
        return self._windows[steps]

    @property
    def is_first_step(self) -> Net:
        return self.during(self._steps[:1])

    def table(self, label: str, values: np.ndarray, needed: np.ndarray | bool = True) -> Net:
        """The value for each beat. Where it is not `needed`, any will do."""
        values = _squeezed(values.astype(np.int64), needed)
        if values.size == 1:
            return constant(int(values.item()))
        label = self._module.label(label)
        signal = Net(f"{label}_1", int(values.min()), int(values.max()), 1, MEMORY_DELAY, label)
        self._tables[values.shape].append((signal, values))
        return signal

    def place(self, label: str, places: np.ndarray, needed: np.ndarray, bits: int) -> Net:
        """A counter follows the usual strides of `places`, and a table holds whatever they leave."""
        across, down = (_usual_stride(places, needed, axis) for axis in (2, 1))
        rows, channels = np.indices(places.shape[1:3])[..., None]
        rest = self.table(f"{label}_offset", (places - rows * down - channels * across) % (1 << bits), needed)
        return self._datapath.added(label, self.counter(across, down, bits), rest, (0, (1 << bits) - 1))

    def counter(self, across: int, down: int, bits: int) -> Net:
        """`across` times the channel and `down` times the row, modulo 2^bits."""
        if not across and not down:
            return constant(0)
        if (across, down, bits) not in self._counters:
            count = self._counters[across, down, bits] = self._module.register("count", 0, (1 << bits) - 1, 0)
            jump = down - across * (self._order.channels - 1)
            moves = [(self.ends_row, jump)] * (jump != across) + [(self.ends_element, across)]
            cases = [(when.name, f"{count.name} + {number(by, bits)}") for when, by in moves]
            self._module.update(count, ("start", number(0, bits)), *cases)
        return self._counters[across, down, bits]

    def slot(self, label: str, frame: Frame, age: int | None) -> Net:
        """The first word of the slot that was filled `age` steps ago. It moves on as the layer starts."""
        if age is None or frame.slots == 1:
            return constant(0)
        first = (self._steps.start - age - frame.steps.start) % frame.slots * frame.words
        if len(self._steps) == 1:
            return constant(first)
        if (frame, age) not in self._rings:
            last, is_first_step = (frame.slots - 1) * frame.words, self.is_first_step.name
            slot = self._rings[frame, age] = self._module.register(f"{label}_age{age}", 0, last, None)
            self._module.update(
                slot,
                (f"start && {is_first_step}", number(first, slot.bits)),
                (f"start && {slot.name} == {number(last, slot.bits)}", number(0, slot.bits)),
                ("start", f"{slot.name} + {number(frame.words, slot.bits)}"),
            )
        return self._rings[frame, age]

    def finish(self) -> None:
        """Constants that vary alike stand side by side in one table."""
        for shape, fields in self._tables.items():
            axes = {AXES[axis]: self._indices[axis] for axis, size in enumerate(shape) if size > 1}
            self._print_table(axes, [size for size in shape if size > 1], fields)

    def _print_table(
        self, axes: Mapping[str, Net], sizes: list[int], fields: list[tuple[Net, np.ndarray]]
    ) -> None:
        """Its address is the indices side by side, so all but the first are padded to a power of two."""
        module, widths = self._module, [address_bits(size) for size in sizes]
        padding = [
            (0, 0),
            *((0, (1 << bits) - size) for bits, size in zip(widths[1:], sizes[1:], strict=True)),
        ]
        table = bit_table(
            (np.pad(values.reshape(sizes), padding).ravel(), signal.bits) for signal, values in fields
        )
        label = module.label(f"by_{'_'.join(axes)}")
        names = ", ".join(signal.label for signal, _ in fields)
        file = module.table_file(label, table, f"By {' and '.join(axes)}. From the lowest bit: {names}")
        word = Net(module.net(f"{label}_1", table.shape[1], cycle=0), 0, (1 << table.shape[1]) - 1)
        address = ", ".join(index.part(bits) for index, bits in zip(axes.values(), widths, strict=True))
        parameters = {
            "WIDTH": word.bits,
            "DEPTH": len(table),
            "ADDRESS_BITS": sum(widths),
            "FILE": file,
        }
        inputs = {"clk": "clk", "read": self.active.name, "read_address": f"{{{address}}}"}
        module.use("rom", label, parameters, inputs, {"read_data": word.name}, cycle=0)
        start = 0
        for signal, _ in fields:
            module.net(signal.name, signal.bits, word.part(signal.bits, start), 0, signal.signed)
            start += signal.bits


def is_among(step: Net, steps: range, possible: range) -> str:
    """The condition that a step, which is one of the `possible`, is one of `steps`."""
    first, last = (number(each, step.bits) for each in (steps.start, steps.stop - 1))
    if len(steps) <= 1:
        return f"{step.name} == {first}" if steps else "1'b0"
    ends = {f">= {first}": steps.start > possible.start, f"<= {last}": steps.stop < possible.stop}
    return " && ".join(f"{step.name} {test}" for test, matters in ends.items() if matters) or "1'b1"


def _squeezed(values: np.ndarray, needed: np.ndarray | bool) -> np.ndarray:
    """With length 1 on each axis along which the needed values agree."""
    values, needed = np.broadcast_arrays(values, needed)
    masked = np.ma.masked_array(values, ~needed)
    for axis in sorted(range(values.ndim), key=lambda axis: -values.shape[axis]):
        least, most = masked.min(axis, keepdims=True), masked.max(axis, keepdims=True)
        if (least == most).filled(True).all():
            masked = most
    return masked.filled(masked.max() if masked.count() else 0)


def _usual_stride(places: np.ndarray, needed: np.ndarray, axis: int) -> int:
    strides = np.ma.diff(np.ma.masked_array(places, ~needed), axis=axis).compressed()
    values, counts = np.unique(strides, return_counts=True)
    return int(values[counts.argmax()]) if strides.size else 0
