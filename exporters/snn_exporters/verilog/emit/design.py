"""The whole design: a module for each layer, and a top module that gives them turns and memories."""

from collections.abc import Iterator, Mapping
from functools import cached_property

from snn_exporters.verilog.emit.datapath import range_of
from snn_exporters.verilog.emit.layers import (
    INPUT_BITS,
    OUTPUT_BITS,
    LayerPrinter,
    Printed,
    Setting,
    receiver,
)
from snn_exporters.verilog.emit.signals import Module, Net, width_of
from snn_exporters.verilog.emit.text import FreshNames, commented, number
from snn_exporters.verilog.emit.walk import is_among
from snn_exporters.verilog.plan.banks import Bank, Memory, Port, address_bits, in_banks
from snn_exporters.verilog.plan.frames import Frame
from snn_exporters.verilog.plan.layers import DesignPlan

PARTS = ("lanes", "outlet", "packer", "ram", "replay", "rom", "scan", "sequencer", "walk")
STREAM_INPUTS = {"s_axis_tvalid": 1, "s_axis_tdata": INPUT_BITS, "m_axis_tready": 1}
STREAM_OUTPUTS = {
    "s_axis_tready": 1,
    "m_axis_tvalid": 1,
    "m_axis_tdata": OUTPUT_BITS,
    "m_axis_tlast": 1,
    "m_axis_tuser": 1,
}


class Design:
    """`layers` are in running order, from the one that receives a sample to the one that sends its result."""

    def __init__(self, plan: DesignPlan, prefix: str) -> None:
        self.plan, self.prefix = plan, prefix
        names = FreshNames([*PARTS, "top", "bench", "receive", "send"])
        named = {
            each: names.fresh(each.node.name.partition("#")[0]) if each.frame else "send"
            for each in plan.layers
        }
        frames = {plan.input: _memory_of(plan.input, "receive")}
        frames |= {each.frame: _memory_of(each.frame, name) for each, name in named.items() if each.frame}
        setting = Setting(prefix, plan.steps, frames)
        self.layers = [receiver("receive", plan.input, setting)]
        self.layers += [LayerPrinter(name, each, setting).printed() for each, name in named.items()]
        self.banks = in_banks(memory for each in self.layers for memory in each.memories)

    @cached_property
    def top(self) -> Module:
        return _Top(self).module

    @property
    def modules(self) -> dict[str, Module]:
        return {"top": self.top} | {each.name: each.module for each in self.layers}


def _memory_of(frame: Frame, layer: str) -> Memory:
    width = frame.values_a_word * width_of(*range_of(frame.bounds))
    return Memory(layer, "frame", width, frame.slots * frame.words)


def _net(layer: str, pin: str) -> str:
    """No layer's name has two underscores in a row, so these cannot clash."""
    return f"{layer}__{pin}"


class _Top:
    def __init__(self, design: Design) -> None:
        self.module = Module(design.prefix, "top")
        module, count = self.module, len(design.layers)
        for name, bits in {"clk": 1, "rst": 1, **STREAM_INPUTS}.items():
            module.input(name, bits)
        for name, bits in STREAM_OUTPUTS.items():
            module.driven_output(name, bits)
        module.comment(None, "Whose turn it is.")
        self._step = Net(module.net("step", address_bits(design.plan.steps)), 0, design.plan.steps - 1)
        for name in ("due", "start", "done"):
            module.net(name, count)
        for place, each in enumerate(design.layers):
            module.write(
                None, f"assign due[{place}] = ", is_among(self._step, each.steps, range(design.plan.steps))
            )
        parameters = {
            "LAYERS": count,
            "STEP_BITS": self._step.bits,
            "LAST_STEP": number(self._step.high, self._step.bits),
        }
        inputs = {name: name for name in ("clk", "rst", "due", "done")}
        module.use("sequencer", "sequencer", parameters, inputs, {"start": "start", "step": "step"})
        self._has_saturated = module.register("has_saturated", 0, 1, None)
        for place, each in enumerate(design.layers):
            self._instance(place, each)
        flags = [_net(each.name, "saturated") for each in design.layers if "saturated" in each.module.pins]
        begins_sample = f"rst || (start[0] && step == {number(0, self._step.bits)})"
        module.update(self._has_saturated, (begins_sample, "1'b0"), (" || ".join(flags), "1'b1"))
        for place, bank in enumerate(design.banks):
            self._bank(f"bank{place}", bank)

    def _instance(self, place: int, layer: Printed) -> None:
        module = self.module
        module.comment(None, f"Layer {commented(layer.path)}")
        shared = {name: name for name in ("clk", "rst", "step", *STREAM_INPUTS, *STREAM_OUTPUTS)}
        shared |= {
            "start": f"start[{place}]",
            "done": f"done[{place}]",
            "has_saturated": self._has_saturated.name,
        }
        pins: dict[str, dict[str, str]] = {"input": {}, "output": {}}
        for name, pin in layer.module.pins.items():
            pins[pin.direction][name] = shared.get(name) or module.net(_net(layer.name, name), pin.bits)
        parameters = {"DATA": "DATA"} if layer.module.files else {}
        module.use(layer.name, _net(layer.name, "layer"), parameters, pins["input"], pins["output"])

    def _bank(self, name: str, bank: Bank) -> None:
        module, contents = self.module, bank.contents
        module.comment(None, f"{bank.depth} words of {bank.width} bits:")
        for part in bank.parts:
            module.comment(
                None, f"  from {bank.start_of(part)}, the {part.name} of {part.layer}", spaced=False
            )
        parameters: dict[str, object] = {
            "WIDTH": bank.width,
            "DEPTH": bank.depth,
            "ADDRESS_BITS": address_bits(bank.depth),
        }
        inputs = {"clk": "clk"}
        if contents is None:
            writers = {part.writer: part for part in bank.parts if part.writer}
            inputs |= dict(self._shared_port(name, bank, "write", writers))
        else:
            about = f"Rows of weights, lane 0 lowest: {', '.join(part.layer for part in bank.parts)}"
            parameters["FILE"] = module.table_file(name, contents, about)
        for copy in range(max(part.copies for part in bank.parts)):
            label = f"{name}_copy{copy}" if copy else name
            readers = {
                port: part for part in bank.parts for port in part.readers if part.copy_for(port) == copy
            }
            data = Net(module.net(f"{label}_read_data", bank.width), 0, (1 << bank.width) - 1)
            ports = inputs | dict(self._shared_port(label, bank, "read", readers))
            module.use(
                "ram" if contents is None else "rom", label, parameters, ports, {"read_data": data.name}
            )
            for port, part in readers.items():
                module.write(
                    None, f"assign {_net(port.layer, port.name)}_read_data = ", data.part(part.width)
                )

    def _shared_port(
        self, name: str, bank: Bank, action: str, ports: Mapping[Port, Memory]
    ) -> Iterator[tuple[str, str]]:
        """Only one of the ports acts in any cycle, and the bank takes that one's signals."""
        enables = [f"{_net(port.layer, port.name)}_{action}" for port in ports]
        bits, addresses, words = address_bits(bank.depth), [], []
        for enable, part in zip(enables, ports.values(), strict=True):
            address = Net(f"{enable}_address", 0, (1 << part.address_bits) - 1).part(bits)
            addresses.append(
                f"{address} + {number(start, bits)}" if (start := bank.start_of(part)) else address
            )
            words.append(Net(f"{enable}_data", 0, (1 << part.width) - 1).part(bank.width))
        yield action, self.module.net(f"{name}_{action}", 1, "\n    || ".join(enables))
        signals = {"address": (bits, addresses)} | (
            {"data": (bank.width, words)} if action == "write" else {}
        )
        for kind, (width, values) in signals.items():
            choices = [f"{enable} ? {value}" for enable, value in zip(enables[:-1], values, strict=False)]
            value = "\n    : ".join([*choices, values[-1]])
            yield f"{action}_{kind}", self.module.net(f"{name}_{action}_{kind}", width, value)
