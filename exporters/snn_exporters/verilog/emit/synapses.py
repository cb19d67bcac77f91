"""A layer's weights: the scan finds events, the replay repeats them for each pass, and the lanes add."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from snn_exporters.verilog.emit.access import Access
from snn_exporters.verilog.emit.datapath import range_of
from snn_exporters.verilog.emit.signals import Module, Net, constant, width_of
from snn_exporters.verilog.emit.text import bit_table, number
from snn_exporters.verilog.emit.walk import ElementWalk
from snn_exporters.verilog.plan.banks import address_bits
from snn_exporters.verilog.plan.scans import Scan

QUEUE = 64  # events, where one pass needs no replay
CLOCK = {"clk": "clk", "rst": "rst"}


class _Event(NamedTuple):
    row: Net
    which: Net
    value: Net


class SynapseWiring:
    """`sums` are those of the next channel while `has_sums` is high. The end of an element takes them."""

    def __init__(self, module: Module, access: Access, walk: ElementWalk, scan: Scan) -> None:
        self._module, self._access, self._walk, self._scan = module, access, walk, scan
        ranges = [range_of(frame.bounds) for frame in scan.frames]
        self._values = min(0, *(low for low, _ in ranges)), max(1, *(high for _, high in ranges))
        self._value_bits = width_of(min(self._values[0], -1), self._values[1])
        self._address_bits = max(access.frames[frame].address_bits for frame in scan.frames)
        self._row_bits, self._which_bits = address_bits(scan.weights.shape[2]), address_bits(len(scan.sums))
        self._track_bits = address_bits(len(scan.tracks))
        self._word_bits = max(frame.values_a_word for frame in scan.frames)

    def sums(self, ranges: Sequence[tuple[int, int]], labels: Sequence[str]) -> list[Net]:
        module, weights = self._module, self._scan.weights
        weight_bits = width_of(min(int(weights.min()), -1), max(int(weights.max()), 0))
        bits = max(weight_bits + 1, self._value_bits + 1, *(width_of(*each) for each in ranges))
        self._lanes(self._replay(self._find()), weight_bits, bits)
        sums = Net("sums", 0, (1 << bits * len(ranges)) - 1)
        return [
            module.wire(label, *within, sums.part(width_of(*within), which * bits), 0)
            for which, (label, within) in enumerate(zip(labels, ranges, strict=True))
        ]

    def _nets(self, **bits: int) -> dict[str, str]:
        return {name: self._module.net(name, width) for name, width in bits.items()}

    def _by_track(self, selector: str, values: Sequence[str]) -> str:
        """A choice among the tracks' values. The last needs no test."""
        tests = [
            f"{selector} == {number(n, self._track_bits)} ? {x} :"
            for n, x in enumerate(values)
            if x != values[-1]
        ]
        return "\n    ".join([*tests, values[-1]])

    def _find(self) -> _Event:
        module, scan, tracks = self._module, self._scan, self._track_bits
        module.comment(None, "The events under the window.")
        outputs = self._nets(moves=1, wraps=1, track=tracks, read_track=tracks, word_track=tracks)
        outputs |= self._nets(found=1, closes_list=1, found_row=self._row_bits, found_which=self._which_bits)
        outputs |= self._nets(found_value=self._value_bits)
        outputs |= {
            "read": module.net("scan_read"),
            "address": module.net("scan_address", self._address_bits),
        }
        windows = [self._walk.during(track.source.steps).part(1) for track in scan.tracks]
        words, values = zip(*self._words(), strict=True)
        inputs = {
            "corner": module.net("corner", self._address_bits, self._corner()),
            "is_open": module.net("track_is_open", 1, self._by_track("track", windows)),
            "word": module.net("scan_word", self._word_bits, self._by_track("word_track", words)),
            "value": module.net("scan_value", self._value_bits, self._by_track("word_track", values)),
            "ready": module.net("ready"),
        }
        module.use("scan", "scan", self._scan_parameters(), CLOCK | {"start": "start"} | inputs, outputs)
        module.parts.add("rom")
        return _Event(
            Net("found_row", 0, (1 << self._row_bits) - 1),
            Net("found_which", 0, (1 << self._which_bits) - 1),
            Net("found_value", -1 << self._value_bits - 1, 0),
        )

    def _corner(self) -> str:
        """The address of the window's corner: the track's slot, and how far the window has moved in it."""
        module, scan, bits = self._module, self._scan, self._address_bits
        slots = [
            self._walk.slot(self._access.label(self._access.frames[frame]), frame, age).part(bits)
            for (frame, age, _), _, _ in scan.tracks
        ]
        slot = module.net("track_slot", bits, self._by_track("track", slots))
        if scan.height * scan.width == 1:
            return slot
        moved = {}
        for down, across in dict.fromkeys((track.down, track.across) for track in scan.tracks):
            moved[down, across] = count = module.register("moved", 0, (1 << bits) - 1, None)
            jump = down - across * (scan.width - 1)
            by = number(across, bits)
            by = by if jump == across else f"(wraps ? {number(jump, bits)} : {by})"
            module.update(count, ("start", number(0, bits)), ("moves", f"{count.name} + {by}"))
        offsets = [moved[track.down, track.across].name for track in scan.tracks]
        return f"{slot} + {module.net('track_moved', bits, self._by_track('track', offsets))}"

    def _words(self) -> list[tuple[str, str]]:
        """By track: which values of the word that was read are not zero, and the value of those."""
        scan, found = self._scan, {}
        for frame in scan.frames:
            memory, bits = self._access.frames[frame], self._word_bits
            is_read = self._by_track(
                "read_track", [f"1'b{track.source.frame is frame:d}" for track in scan.tracks]
            )
            when = "scan_read" if len(scan.frames) == 1 else f"scan_read && ({is_read})"
            address = Net("scan_address", 0, (1 << self._address_bits) - 1).part(memory.address_bits)
            data = self._access.read(memory, "scan", when, address)
            if frame.packed:
                found[frame] = data.part(bits), number(1, self._value_bits)
            else:
                value = Net(data.name, *range_of(frame.bounds))
                found[frame] = Net(f"|{data.name}", 0, 1).part(bits), value.part(self._value_bits)
        return [found[track.source.frame] for track in scan.tracks]

    def _scan_parameters(self) -> dict[str, object]:
        """And its table, whose fields are those of an `Entry`."""
        scan, addresses, rows = self._scan, self._address_bits, self._row_bits
        y_bits, x_bits = address_bits(scan.height), address_bits(scan.width)
        widths = [self._track_bits, self._which_bits, addresses, addresses, self._word_bits, rows, rows]
        widths = [1, *widths, y_bits, y_bits, x_bits, x_bits]
        entries = np.array([(n == len(each), *x) for each in scan.lists for n, x in enumerate(each, start=1)])
        table = bit_table(reversed(list(zip(entries.T, widths, strict=True))))
        file = self._module.table_file("scan", table, f"The entries of {self._module.prefix}_scan.v")
        return {
            "WORD_BITS": self._word_bits,
            "VALUE_BITS": self._value_bits,
            "ADDRESS_BITS": addresses,
            "ROW_BITS": rows,
            "TRACK_BITS": self._track_bits,
            "WHICH_BITS": self._which_bits,
            "Y_BITS": y_bits,
            "X_BITS": x_bits,
            "INDEX_BITS": address_bits(len(table)),
            "LAST_Y": number(scan.height - 1, y_bits),
            "LAST_X": number(scan.width - 1, x_bits),
            "LAST_INDEX": number(len(table) - 1, address_bits(len(table))),
            "ENTRIES": len(table),
            "FILE": file,
        }

    def _replay(self, found: _Event) -> _Event:
        """The list holds only those fields of an event that can differ."""
        module, scan = self._module, self._scan
        ranges = {"row": (0, found.row.high)}
        ranges |= {"which": (0, found.which.high)} if len(scan.sums) > 1 else {}
        ranges |= {"value": self._values} if self._values != (0, 1) else {}
        widths = {field: width_of(*within) for field, within in ranges.items()}
        list_bits = address_bits(scan.most_events + 2 if scan.passes > 1 else QUEUE)
        memory = self._access.memory("events", sum(widths.values()), 1 << list_bits)
        module.comment(None, "They are listed, and played once for each pass.")
        outputs = {"ready": "ready"} | self._nets(
            has_event=1, ends_pass=1, is_last_pass=1, base=self._weight_address_bits
        )
        for action in ("write", "read"):
            outputs[action] = module.net(f"list_{action}")
            outputs[f"{action}_address"] = module.net(f"list_{action}_address", list_bits)
        inputs = {"found": "found", "closes_list": "closes_list", "advance": module.net("advance")}
        module.use("replay", "replay", self._replay_parameters(list_bits), CLOCK | inputs, outputs)
        written = ", ".join(getattr(found, field).part(bits) for field, bits in reversed(widths.items()))
        self._access.write(memory, "list_write", "list_write_address", f"{{{written}}}")
        word, start, played = self._access.read(memory, "replay", "list_read", "list_read_address"), 0, {}
        for field, bits in widths.items():
            played[field] = Net(module.net(f"event_{field}", bits, word.part(bits, start)), *ranges[field])
            start += bits
        return _Event(played["row"], played.get("which", constant(0)), played.get("value", constant(1)))

    @property
    def _weight_address_bits(self) -> int:
        return address_bits(prod(self._scan.weights.shape[:3]))

    def _replay_parameters(self, list_bits: int) -> Mapping[str, object]:
        (groups, passes, rows, _), bits = self._scan.weights.shape, self._weight_address_bits
        return {
            "LIST_BITS": list_bits,
            "PASS_BITS": address_bits(passes),
            "LAST_PASS": number(passes - 1, address_bits(passes)),
            "ADDRESS_BITS": bits,
            "ROWS": number(rows, bits),
            "LAST_BASE": number((groups * passes - 1) * rows, bits),
        }

    def _lanes(self, event: _Event, weight_bits: int, sum_bits: int) -> None:
        module, scan, bits = self._module, self._scan, self._weight_address_bits
        table = bit_table([(scan.weights.reshape(-1, scan.lanes), weight_bits)])
        memory = self._access.memory("weights", table.shape[1], len(table))
        memory.contents = table
        module.comment(None, "Each adds a row of weights.")
        outputs = {"advance": "advance"} | self._nets(has_sums=1, sums=len(scan.sums) * sum_bits)
        outputs |= {"read": module.net("row_read"), "address": module.net("row_address", bits)}
        inputs = {name: name for name in ("has_event", "ends_pass", "is_last_pass", "base")}
        inputs |= {
            "row": event.row.part(bits),
            "which": event.which.part(self._which_bits),
            "value": event.value.part(self._value_bits),
            "weights": self._access.read(memory, "lanes", "row_read", "row_address").name,
            "take": self._walk.ends_element.name,
        }
        count_bits, counts = scan.lanes.bit_length(), not scan.multiplies and self._values != (0, 1)
        parameters = {
            "LANES": scan.lanes,
            "SUMS": len(scan.sums),
            "SUM_BITS": sum_bits,
            "WEIGHT_BITS": weight_bits,
            "VALUE_BITS": self._value_bits,
            "WHICH_BITS": self._which_bits,
            "ADDRESS_BITS": bits,
            "COUNT_BITS": count_bits,
            "CHANNELS": number(scan.lanes, count_bits),
            "LAST_CHANNELS": number(scan.channels_a_group - (scan.passes - 1) * scan.lanes, count_bits),
            "REPEATS": number(counts, 1),
            "SUBTRACTS": number(counts and self._values[0] < 0, 1),
            "MULTIPLIES": number(scan.multiplies, 1),
        }
        module.use("lanes", "lanes", parameters, CLOCK | inputs, outputs)
        module.multipliers += scan.lanes * scan.multiplies
