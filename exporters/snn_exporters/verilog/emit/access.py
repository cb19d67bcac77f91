"""A layer's ports to its memories, which the top module holds so that they can share blocks."""

from collections.abc import Mapping

from snn_exporters.verilog.emit.signals import MEMORY_DELAY, Module, Net
from snn_exporters.verilog.plan.banks import Memory, Port
from snn_exporters.verilog.plan.frames import Frame


class Access:
    """`own` are the memories that only this layer uses."""

    def __init__(self, module: Module, frames: Mapping[Frame, Memory]) -> None:
        self._module, self._layer, self.frames = module, module.name, frames
        self.own: list[Memory] = []

    def memory(self, name: str, width: int, depth: int) -> Memory:
        self.own.append(Memory(self._layer, name, width, depth))
        return self.own[-1]

    def read(self, memory: Memory, user: str, when: str, address: str, cycle: int | None = None) -> Net:
        """The word, which comes a cycle after the address."""
        module, name = self._module, self._module.label(self.label(memory))
        memory.readers.append(Port(self._layer, name, user))
        module.output(f"{name}_read", 1, when, cycle)
        module.output(f"{name}_read_address", memory.address_bits, address, cycle)
        data, later = module.input(f"{name}_read_data", memory.width), None if cycle is None else cycle + 1
        return Net(data, 0, (1 << memory.width) - 1, later, MEMORY_DELAY, name)

    def write(self, memory: Memory, when: str, address: str, data: str, cycle: int | None = None) -> None:
        memory.writer = Port(self._layer, memory.name, "")
        self._module.output(f"{memory.name}_write", 1, when, cycle)
        self._module.output(f"{memory.name}_write_address", memory.address_bits, address, cycle)
        self._module.output(f"{memory.name}_write_data", memory.width, data, cycle)

    def label(self, memory: Memory) -> str:
        return memory.name if memory in self.own else f"from_{memory.layer}"
