"""Reads a layer's operands element by element. A frame gives one of its terms in each beat."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from snn_exporters.verilog.emit.access import Access
from snn_exporters.verilog.emit.datapath import ADDER, GATE, Datapath, range_of
from snn_exporters.verilog.emit.signals import MOST_DELAY, ZERO, Module, Net, constant
from snn_exporters.verilog.emit.walk import ElementWalk
from snn_exporters.verilog.plan.frames import NOWHERE, Frame, Term
from snn_exporters.verilog.plan.layers import LayerPlan, Reads


class Operands:
    def __init__(self, module: Module, access: Access, walk: ElementWalk, layer: LayerPlan) -> None:
        self._module, self._access, self._walk, self._layer = module, access, walk, layer
        self._datapath = Datapath(module)

    def values(self, labels: dict[str, str]) -> dict[str, Net]:
        """By argument. Each belongs to its element's last beat."""
        by_frame: dict[Frame, list[tuple[str, Term]]] = defaultdict(list)
        for argument, operand in self._layer.operands.items():
            for term in operand.terms:
                by_frame[term.source.frame].append((argument, term))
        shares = [share for frame, beats in by_frame.items() for share in self._shares(frame, beats)]
        return {
            argument: self._combined(labels[argument], operand, [x for name, x in shares if name == argument])
            for argument, operand in self._layer.operands.items()
        }

    def _shares(self, frame: Frame, beats: list[tuple[str, Term]]) -> Iterator[tuple[str, Net]]:
        """What the frame adds to each argument in a beat. That is zero in the beats of another."""
        walk, datapath, order = self._walk, self._datapath, self._layer.order
        places = np.full((1, order.rows, order.channels, self._layer.beats), NOWHERE)
        turns: dict[tuple[str, range], np.ndarray] = defaultdict(lambda: np.zeros(self._layer.beats, bool))
        for beat, (argument, term) in enumerate(beats):
            places[..., beat] = order.grid(term.places)
            turns[argument, term.source.steps][beat] = True
        gates = defaultdict(list)
        for (argument, steps), turn in turns.items():
            is_turn = walk.table("is_turn", (places != NOWHERE) & turn)
            gates[argument].append(datapath.both("counts", is_turn, walk.during(steps)))
        value = self._read(frame, places, [term.source.age for _, term in beats])
        for argument, bits in gates.items():
            yield argument, datapath.chosen("share", datapath.any_of("counts", bits), value, ZERO)

    def _read(self, frame: Frame, places: np.ndarray, ages: list[int | None]) -> Net:
        walk, datapath, memory = self._walk, self._datapath, self._access.frames[frame]
        low_bits, label = frame.values_a_word.bit_length() - 1, self._access.label(memory)
        place = walk.place("place", places, places != NOWHERE, memory.address_bits + low_bits)
        first, *others = dict.fromkeys(ages)
        slot = walk.slot(label, frame, first)
        for age in others:
            has_age = np.pad([each == age for each in ages], (0, self._layer.beats - len(ages)))
            is_turn = walk.table("has_age", has_age[None, None, None])
            slot = datapath.chosen("slot", is_turn, walk.slot(label, frame, age), slot)
        word = datapath.bits_of("word", place, low_bits, memory.address_bits)
        address = datapath.added("address", slot, word, (0, (1 << memory.address_bits) - 1))
        (address, active), cycle, _ = self._module.aligned(MOST_DELAY, address, walk.active)
        data = self._access.read(memory, label, active.name, address.part(memory.address_bits), cycle)
        if low_bits:
            return datapath.bit_at("spike", data, datapath.bits_of("bit", place, 0, low_bits))
        return self._module.wire("stored", *range_of(frame.bounds), data.name, data.cycle, data.delay)

    def _combined(self, label: str, operand: Reads, shares: list[Net]) -> Net:
        module, datapath, within = self._module, self._datapath, range_of(operand.bounds)
        if within[0] == within[1]:
            return constant(within[0])
        share = datapath.sum_of(label, shares, within)
        if self._layer.beats == 1 or not share.name:
            return share
        is_first = datapath.compared("is_first_beat", self._walk.beat, "==", ZERO)
        (share, is_first), cycle, _ = module.aligned(ADDER + GATE, share, is_first)
        assert cycle is not None
        total = module.register(label, *within, cycle + 1)
        given = share.part(total.bits)
        if operand.combine == "add":
            module.update(total, (is_first.name, given), ("", f"{total.name} + {given}"))
        else:
            sign, bits = ">" if operand.combine == "max" else "<", max(total.signed_bits, share.signed_bits)
            module.update(
                total, (f"{is_first.name} || {share.as_signed(bits)} {sign} {total.as_signed(bits)}", given)
            )
        return total
