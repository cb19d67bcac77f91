"""The module of one layer: weights, operands, a formula with its states, and where the result goes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from snn_deploy.program import COPY, local_name
from snn_exporters.verilog.emit.access import Access
from snn_exporters.verilog.emit.datapath import Datapath, range_of
from snn_exporters.verilog.emit.operands import Operands
from snn_exporters.verilog.emit.signals import MOST_DELAY, ZERO, Module, Net, constant, width_of
from snn_exporters.verilog.emit.synapses import CLOCK, SynapseWiring
from snn_exporters.verilog.emit.text import number
from snn_exporters.verilog.emit.walk import ElementWalk
from snn_exporters.verilog.plan.banks import Memory, address_bits
from snn_exporters.verilog.plan.frames import Frame
from snn_exporters.verilog.plan.layers import LayerPlan

INPUT_BITS, OUTPUT_BITS = 16, 32
INPUT_ENDS = -(1 << INPUT_BITS - 1), (1 << INPUT_BITS - 1) - 1


@dataclass(frozen=True)
class Printed:
    """A layer's module. `layer` is None for the one that receives the input."""

    name: str
    path: str
    steps: range
    layer: LayerPlan | None
    module: Module
    memories: list[Memory]


@dataclass(frozen=True)
class Setting:
    """What all layers share: the design's `prefix`, the steps of its `clock`, and the frames' memories."""

    prefix: str
    clock: int
    frames: Mapping[Frame, Memory]


def receiver(name: str, frame: Frame, setting: Setting) -> Printed:
    """Takes a frame from the stream, in the model's order, and stores it in the layers'."""
    module, memory, order = Module(setting.prefix, name), setting.frames[frame], frame.order.as_the_model
    walk = ElementWalk(module, order, 1, frame.steps, setting.clock)
    walk.begin(module.input("s_axis_tvalid"))
    module.output("s_axis_tready", 1, walk.running)
    data = Net(module.input("s_axis_tdata", INPUT_BITS), 0, (1 << INPUT_BITS) - 1, 0, label="value")
    places, within = order.grid(frame.places)[None, ..., None], (0, (1 << memory.address_bits) - 1)
    place = walk.place("place", places, np.ones(places.shape, bool), memory.address_bits)
    address = Datapath(module).added("address", walk.slot("frame", frame, 0), place, within)
    (address, data, valid), cycle, _ = module.aligned(MOST_DELAY, address, data, walk.ends_element)
    access = Access(module, setting.frames)
    access.write(memory, valid.name, address.part(memory.address_bits), data.part(memory.width), cycle)
    module.comment(cycle, "A value at an end of its range counts as clipped.")
    at_an_end = " || ".join(f"{data.name} == {number(end, INPUT_BITS)}" for end in INPUT_ENDS)
    module.output("saturated", 1, f"{valid.name} && ({at_an_end})", cycle)
    module.output("done", 1, module.at(walk.ends_walk, cycle).name, cycle)
    walk.finish()
    return Printed(name, frame.path, frame.steps, None, module, [memory])


class _States(NamedTuple):
    memory: Memory
    widths: dict[str, int]
    values: dict[str, Net]


class LayerPrinter:
    def __init__(self, name: str, layer: LayerPlan, setting: Setting) -> None:
        self._name, self._layer, self._setting = name, layer, setting
        self._module = module = Module(setting.prefix, name)
        self._walk = ElementWalk(module, layer.order, layer.beats, layer.steps, setting.clock)
        self._access, self._datapath = Access(module, setting.frames), Datapath(module)

    def printed(self) -> Printed:
        layer, module, walk, node = self._layer, self._module, self._walk, self._layer.node
        labels = {argument: local_name(argument) for argument in node.formula.arguments}
        known = self._sums(labels)
        walk.begin("has_sums" if layer.scan else "1'b1" if layer.frame else module.net("has_room"))
        known |= Operands(module, self._access, walk, layer).values(labels)
        known |= {name: self._constant(name, values) for name, values in node.formula.constants.items()}
        states = self._states() if node.initial else None
        known |= states.values if states else {}
        self._compute(known)
        saturates = self._datapath.any_of("saturates", self._datapath.saturations)
        ends = known[node.formula.result], saturates, *(known[name] for name in node.updates.values())
        (valid, result, saturates, *updates), cycle, _ = module.aligned(MOST_DELAY, walk.ends_element, *ends)
        assert cycle is not None
        if states:
            self._store(states, valid, updates)
        if saturates != ZERO:
            module.output("saturated", 1, f"{valid.name} && {saturates.part(1)}", cycle)
        self._deliver(valid, result, cycle)
        walk.finish()
        memories = self._access.own + ([self._setting.frames[layer.frame]] if layer.frame else [])
        return Printed(self._name, node.path, layer.steps, layer, module, memories)

    def _compute(self, known: dict[str, Net]) -> None:
        """Adds the result of each instruction to what is `known`."""
        for result, function, operands in self._layer.node.formula.instructions:
            given = [known[name] for name in operands]
            if function == COPY:
                known[result] = given[0]
            else:
                within = range_of(self._layer.bounds[result])
                known[result] = self._datapath.apply(local_name(result), function, given, within)

    def _deliver(self, valid: Net, value: Net, cycle: int) -> None:
        module = self._module
        module.comment(cycle, "The result, which the test bench can watch.")
        module.net("result_valid", 1, valid.name, cycle)
        module.net("result", value.bits, value.part(value.bits), cycle, value.signed)
        result = Net("result", value.low, value.high, cycle)
        if self._layer.frame:
            self._keep(self._layer.frame, result, cycle)
        else:
            self._send(result, cycle)

    def _sums(self, labels: Mapping[str, str]) -> dict[str, Net]:
        if not (scan := self._layer.scan):
            return {}
        synapses = SynapseWiring(self._module, self._access, self._walk, scan)
        ranges = [range_of(self._layer.bounds[each.node.name]) for each in scan.sums]
        sums = synapses.sums(ranges, [labels[each.argument] for each in scan.sums])
        self._module.comment(None, "One element after another.")
        return {each.argument: signal for each, signal in zip(scan.sums, sums, strict=True)}

    def _constant(self, name: str, values: np.ndarray) -> Net:
        """`values` have a row for each step from the node's origin, or one for all."""
        layer = self._layer
        if values.size == 1:
            return constant(int(values.item()))
        steps = np.arange(layer.steps.stop if len(values) > 1 else 1).clip(layer.steps.start)
        rows = values[(steps - layer.node.origin).clip(0, len(values) - 1)]
        return self._walk.table(
            local_name(name), np.stack([layer.order.grid(row) for row in rows])[..., None]
        )

    def _states(self) -> _States:
        """All of an element's states share a word. In the layer's first step, the initial values stand in."""
        layer, walk, order = self._layer, self._walk, self._layer.order
        ranges = {name: range_of(layer.bounds[name]) for name in layer.node.initial}
        widths = {name: width_of(*within) for name, within in ranges.items()}
        memory = self._access.memory("states", sum(widths.values()), order.rows * order.channels)
        element = walk.counter(1, order.channels, memory.address_bits)
        word, start, values = self._access.read(memory, "states", walk.active.name, element.name, 0), 0, {}
        for name, bits in widths.items():
            label = local_name(name)
            kept = self._module.wire(
                f"kept_{label}", *ranges[name], word.part(bits, start), word.cycle, word.delay
            )
            initial = self._constant(f"first_{label}", layer.node.initial[name][None])
            values[name] = self._datapath.chosen(label, walk.is_first_step, initial, kept)
            start += bits
        return _States(memory, widths, values)

    def _store(self, states: _States, valid: Net, updates: list[Net]) -> None:
        by_state = dict(zip(self._layer.node.updates, updates, strict=True))
        word = ", ".join(by_state[name].part(bits) for name, bits in reversed(states.widths.items()))
        address = self._counting("next_state", states.memory, ZERO, valid.name, valid.cycle)
        self._access.write(states.memory, valid.name, address, f"{{{word}}}", valid.cycle)

    def _counting(self, label: str, memory: Memory, first: Net, when: str, cycle: int | None) -> str:
        """The address of each word that is written in turn."""
        bits = memory.address_bits
        count = self._module.register(label, 0, (1 << bits) - 1, cycle)
        self._module.update(count, ("start", number(0, bits)), (when, f"{count.name} + {number(1, bits)}"))
        return f"{first.part(bits)} + {count.name}" if first != ZERO else count.name

    def _keep(self, frame: Frame, result: Net, cycle: int) -> None:
        module, walk, memory = self._module, self._walk, self._setting.frames[frame]
        when, word, done = "result_valid", result.part(memory.width), cycle
        if frame.values_a_word > 1:
            when, word = (
                module.net("word_is_full", cycle=cycle),
                module.net("spikes", memory.width, cycle=cycle),
            )
            inputs = {
                "valid": "result_valid",
                "spike": result.part(1),
                "ends_row": module.at(walk.ends_row, cycle).name,
            }
            module.use(
                "packer",
                "packer",
                {"WIDTH": memory.width},
                CLOCK | inputs,
                {"write": when, "word": word},
                cycle,
            )
            done += 1
        address = self._counting("next_word", memory, walk.slot("frame", frame, 0), when, cycle)
        self._access.write(memory, when, address, word, cycle)
        module.output("done", 1, module.at(walk.ends_walk, done).name, done)

    def _send(self, result: Net, cycle: int) -> None:
        """The queue has room for all that is under way when it stops the walk."""
        module, is_last = self._module, self._module.at(self._walk.ends_walk, cycle).name
        sent = Net(module.net("sent", result.bits + 2, cycle=cycle), 0, (1 << result.bits + 2) - 1)
        parameters = {"WIDTH": sent.bits, "ADDRESS_BITS": address_bits(2 * (cycle + 3))}
        inputs = {
            "push": "result_valid",
            "pushed": f"{{{module.input('has_saturated')}, {is_last}, result}}",
            "ready": module.input("m_axis_tready"),
        }
        outputs = {"has_room": "has_room", "valid": module.net("is_sent", cycle=cycle), "data": sent.name}
        module.use("outlet", "outlet", parameters, CLOCK | inputs, outputs, cycle)
        value = Net(
            module.net("sent_value", result.bits, sent.part(result.bits), cycle), result.low, result.high
        )
        module.output("m_axis_tvalid", 1, "is_sent", cycle)
        module.output("m_axis_tdata", OUTPUT_BITS, value.part(OUTPUT_BITS), cycle)
        module.output("m_axis_tlast", 1, sent.part(1, result.bits), cycle)
        module.output("m_axis_tuser", 1, sent.part(1, result.bits + 1), cycle)
        module.output("done", 1, is_last, cycle)
