"""Lay a circuit out as Lava processes. The result is the manifest that `worker/run.py` builds from.

Lava's axes are PyTorch's in reverse, so a map is (width, height, channels).
"""

from collections.abc import Mapping
from math import prod
from typing import Any

import networkx as nx
import numpy as np
from scipy.sparse import coo_array

from snn_deploy import ir
from snn_exporters.lava.processes import ProcessModule, port_name
from snn_exporters.loihi.circuit import Circuit, Host, Kernel, Population, Projection
from snn_exporters.loihi.fixed import DECAY_UNIT, MAX_DELAY, Lif

VERSION = 1
GRADED_BITS = 24
FLOAT_INHIBITION = 1e30
HOP = MAX_DELAY + 1  # the steps that a spike takes over the slowest synapse

Entry = dict[str, Any]
Windows = tuple[np.ndarray, np.ndarray]  # for each element, its first step and the one after its last


def layer_keys(circuit: Circuit) -> dict[str, str]:
    """Keys for the populations' names, which may hold any text."""
    return {population.name: f"layer{index}" for index, population in enumerate(circuit.populations)}


def manifest_of(circuit: Circuit, neurons: Mapping[str, Lif] | None, period: int) -> Entry:
    """With `neurons`, in fixed point; without, in float. Any `processes` is the source of a module."""
    return _ManifestBuilder(circuit, neurons, period).manifest()


def in_lava_order(values: np.ndarray, shape: ir.Shape) -> Any:
    """One number, or one for each element in Lava's shape."""
    return values.item() if values.size == 1 else values.reshape(shape).T


def _float_lif(population: Population) -> Lif:
    threshold = np.minimum(population.threshold, np.finfo(float).max)
    return Lif(
        vth=np.nextafter(threshold, -np.inf) if population.inclusive else threshold,
        du=1 - population.synapse_decay,
        dv=1 - population.decay,
        bias_mant=population.bias,
        inhibition=FLOAT_INHIBITION,
        feedback=population.feedback,
    )


def _places(shape: ir.Shape) -> np.ndarray:
    """Where each element, in PyTorch's order, lies in Lava's."""
    return np.arange(prod(shape)).reshape(shape[::-1]).T.ravel()


def _tap_table(projection: Projection) -> dict[str, np.ndarray]:
    """For each input of the synapses: the source's element, the offset, and the steps when it is open."""
    shape, taps = projection.input_shape, projection.taps
    plane = prod(shape[1:])
    channels = [np.arange(shape[0]) if tap.channels is None else tap.channels for tap in taps]
    tap_of = np.repeat(np.arange(len(taps)), [len(picked) * plane for picked in channels])
    return {
        "element": np.add.outer(np.concatenate(channels) * plane, np.arange(plane)).ravel(),
        "tap": tap_of,
        "offset": np.array([tap.offset for tap in taps])[tap_of],
        "first": np.array([tap.steps.start for tap in taps])[tap_of],
        "stop": np.array([tap.steps.stop for tap in taps])[tap_of],
    }


def _graded_relay(path: str, shape: ir.Shape, open_steps: Windows, steps: int) -> ir.Cell:
    """It passes each element on within its window, and gives zero outside."""
    first, stop = (ir.per_element(each.reshape(shape), shape)[None] for each in open_steps)
    step = np.arange(steps, dtype=np.float32).reshape(-1, *[1] * len(shape))
    formula = ir.Formula(
        arguments=("x",),
        constants={"step": step, "first": first, "stop": stop, "zero": 0 * step[:1]},
        instructions=(
            ir.Instruction("begun", "ge", ("step", "first")),
            ir.Instruction("not_over", "gt", ("stop", "step")),
            ir.Instruction("open", "mul", ("begun", "not_over")),
            ir.Instruction("y", "where", ("open", "x", "zero")),
        ),
        result="y",
    )
    return ir.Cell(
        name="relay", path=path, shape=shape, inputs=("x",), formula=formula, initial={}, updates={}
    )


class _ManifestBuilder:
    def __init__(self, circuit: Circuit, neurons: Mapping[str, Lif] | None, period: int) -> None:
        self._circuit, self._lifs, self._period = circuit, neurons, period
        self._fixed = neurons is not None
        self._keys = layer_keys(circuit)
        self._feeds: dict[str, Entry] = {}
        self._neurons: dict[str, Entry] = {}
        self._repeaters: dict[str, str] = {}
        self._synapses: list[Entry] = []
        self._module = ProcessModule()
        self._graded = {self._keys[p.name] for p in circuit.populations if p.graded}
        self._lines: list[np.ndarray] = []
        self._shapes: dict[str, ir.Shape] = {self._keys[p.name]: p.shape for p in circuit.populations}

    def manifest(self) -> Entry:
        for population in self._circuit.populations:
            for projection in population.projections:
                self._connect(population, projection)
            self._add_population(population)
        self._join_islands()
        for entry in self._synapses:
            if entry["source"] == "clock":
                entry["sparse"]["shape"][1] = len(self._lines)
        generates = any(
            {"generated", "instant"} & entry.keys() for entry in (*self._neurons.values(), *self._synapses)
        )
        return {
            "format": "snn-deploy Lava network",
            "version": VERSION,
            "tag": "fixed_pt" if self._fixed else "floating_pt",
            "steps": self._circuit.steps,
            "period": self._period,
            "output": self._keys[self._circuit.output],
            "feeds": self._feeds,
            "clock": np.array(self._lines, np.int32 if self._fixed else float) if self._lines else None,
            "neurons": self._neurons,
            "synapses": self._synapses,
        } | ({"processes": self._module.source()} if generates else {})

    def _add_population(self, population: Population) -> None:
        if population.cell:
            self._add_cell(self._keys[population.name], population.role, population.start, population.cell)
            return
        lif = self._lifs[population.name] if self._lifs else _float_lif(population)
        key, shape = self._keys[population.name], population.shape
        arrays = {name: in_lava_order(getattr(lif, name), shape) for name in ("vth", "du", "dv", "bias_mant")}
        arrays["bias_exp"] = lif.bias_exp
        self._add_neurons(key, population.path, population.role, population.start, lif=arrays)
        for delay, row in enumerate(np.broadcast_to(lif.feedback, (len(lif.feedback), population.size))):
            own = np.flatnonzero(row)
            self._add_matrix(key, key, (row[own], own, own), lif.feedback_exp, delay)
        if population.inhibited_steps:
            inhibited = range(self._period - population.inhibited_steps, self._period)
            line = self._line(population.start, self._during(inhibited) * lif.inhibition)
            self._add_matrix("clock", key, _fan(np.arange(population.size), line, -1))

    def _add_neurons(self, key: str, path: str, role: str, start: int, **process: Entry) -> None:
        shape = list(self._shapes[key][::-1])
        self._neurons[key] = {"path": path, "role": str(role), "shape": shape, "start": start, **process}

    def _add_cell(self, key: str, role: str, start: int, cell: ir.Cell) -> None:
        timing = {"start": start + cell.lag, "steps": self._circuit.steps - cell.lag}
        self._add_neurons(
            key, cell.path, role, start, generated=self._module.add(cell, self._shapes[key]) | timing
        )

    def _connect(self, population: Population, projection: Projection) -> None:
        target, synapses, delay = self._keys[population.name], projection.synapses, 0
        if projection.source is Host.CLOCK:
            lines = np.array([self._line(population.start, self._during(t.steps)) for t in projection.taps])
            matrix = coo_array(synapses)
            self._add_matrix(
                "clock", target, (matrix.data, matrix.row, lines[matrix.col]), projection.exponent
            )
            return
        if projection.source is Host.INPUT:
            source = self._add_feed(projection, population.start - 1)
        elif projection.relayed:
            source = self._add_relay(population, projection)
        else:
            hops, delay = divmod(self._circuit.delay(population, projection, projection.taps[0]), HOP)
            source = self._repeater(self._circuit[projection.source], hops)
        if isinstance(synapses, Kernel):
            self._add_conv(source, target, synapses)
        else:
            matrix = coo_array(synapses)
            entries = matrix.data, matrix.row, matrix.col
            self._add_matrix(source, target, entries, projection.exponent, delay)
        if projection.instant:
            self._synapses[-1]["instant"] = True
        if projection.port:
            self._synapses[-1]["port"] = port_name(projection.port)

    def _add_feed(self, projection: Projection, start: int) -> str:
        """The host holds the whole sample, so it delays and gates the input itself."""
        key, shape, table = f"feed{len(self._feeds)}", projection.input_shape, _tap_table(projection)
        self._shapes[key] = shape
        self._feeds[key] = {"start": start, "element": table["element"].reshape(shape).T.astype(np.int32)}
        for name in ("offset", "first", "stop"):
            self._feeds[key][name] = in_lava_order(
                table[name][: 1 if len(projection.taps) == 1 else None], shape
            )
        return key

    def _add_relay(self, population: Population, projection: Projection) -> str:
        """A neuron for each input of the synapses, which repeats a delayed spike unless the clock objects."""
        start, table = population.start - 1, _tap_table(projection)
        sender = self._circuit[str(projection.source)]
        open_steps = (table["first"], table["stop"]) if sender.graded else None
        key = self._add_repeating(projection.input_shape, population.path, start, open_steps)
        relays = np.arange(len(table["tap"]))
        waits = np.array([self._circuit.delay(population, projection, tap) for tap in projection.taps])
        hops, delays = np.divmod(waits[table["tap"]], HOP)
        for count in np.unique(hops):
            source, taken = self._repeater(sender, count), hops == count
            entries = np.ones(taken.sum()), relays[taken], table["element"][taken]
            self._add_matrix(source, key, entries, delays=delays[taken])
        if sender.graded:
            return key
        # Idle steps matter only to a loop, whose inhibition must outweigh what arrives in them.
        has_loop = self._circuit.shortest_period > self._circuit.steps
        steps = self._during(range(self._period if has_loop else self._circuit.steps))
        closed = [steps - self._during(tap.steps) for tap in projection.taps]
        lines = np.array([self._line(start, when) if when.any() else -1 for when in closed])[table["tap"]]
        if (gated := lines >= 0).any():
            self._add_matrix("clock", key, _fan(relays[gated], lines[gated], -1))
        return key

    def _repeater(self, source: Population, hops: int) -> str:
        """The end of a chain of neurons, each of which repeats the one before as late as a synapse can."""
        key, own = self._keys[source.name], np.arange(source.size)
        open_steps = (
            (np.zeros(source.size), np.full(source.size, self._circuit.steps)) if source.graded else None
        )
        for hop in range(1, hops + 1):
            if key not in self._repeaters:
                self._repeaters[key] = self._add_repeating(
                    source.shape, source.path, source.start + hop * HOP, open_steps
                )
                self._add_matrix(key, self._repeaters[key], (np.ones(len(own)), own, own), delays=MAX_DELAY)
            key = self._repeaters[key]
        return key

    def _add_repeating(self, shape: ir.Shape, path: str, start: int, open_steps: Windows | None) -> str:
        """Inhibition cannot close a relay of graded spikes, so that is a cell with `open_steps`."""
        key, forget = f"relay{len(self._neurons)}", DECAY_UNIT - 1 if self._fixed else 1
        self._shapes[key] = shape
        if open_steps:
            self._graded.add(key)
            self._add_cell(key, "relay", start, _graded_relay(path, shape, open_steps, self._circuit.steps))
        else:
            self._add_neurons(key, path, "relay", start, lif={"vth": 0, "du": forget, "dv": forget})
        return key

    def _during(self, steps: range) -> np.ndarray:
        return np.isin(np.arange(self._period), steps).astype(int)

    def _line(self, start: int, pattern: np.ndarray) -> int:
        """A line of the clock that brings `pattern`, in each period, to neurons that begin at `start`."""
        self._lines.append(np.roll(pattern, start - 1))
        return len(self._lines) - 1

    def _add_conv(self, source: str, target: str, kernel: Kernel) -> None:
        conv = {
            "weight": kernel.weight[:, :, ::-1, ::-1].transpose(0, 3, 2, 1),
            "input_shape": list(kernel.input_shape[::-1]),
            "groups": kernel.groups,
        }
        conv |= {name: list(getattr(kernel, name)[::-1]) for name in ("stride", "padding", "dilation")}
        self._add_synapses(source, target, conv=conv)

    def _add_matrix(
        self,
        source: str,
        target: str,
        entries: tuple[np.ndarray, np.ndarray, np.ndarray],
        exponent: int = 0,
        delays: np.ndarray | int = 0,
    ) -> None:
        """`entries` are weights, with the elements of the target and of the source that each joins."""
        weights, rows, columns = entries
        shape = [prod(self._shapes[target]), 0 if source == "clock" else prod(self._shapes[source])]
        rows = _places(self._shapes[target])[rows]
        columns = columns if source == "clock" else _places(self._shapes[source])[columns]
        order = np.argsort(rows * (columns.max(initial=0) + 1) + columns, kind="stable")
        matrix = {
            "shape": shape,
            # Lava drops the lowest bit of signed weights, so they are doubled and the exponent lowered.
            "weights": weights[order].astype(np.int32) * 2 if self._fixed else weights[order].astype(float),
            "weight_exp": exponent - 1 if self._fixed else 0,
            "indices": columns[order].astype(np.int32),
            "indptr": np.searchsorted(rows[order], np.arange(shape[0] + 1)).astype(np.int32),
            "delays": np.broadcast_to(delays, len(rows))[order].astype(np.int32)
            if np.any(delays) and len(rows)
            else None,
        }
        self._add_synapses(source, target, sparse=matrix)

    def _add_synapses(self, source: str, target: str, **process: Entry) -> None:
        is_binary = source.startswith(("layer", "relay")) and source not in self._graded
        bits = 0 if is_binary else GRADED_BITS
        self._synapses.append({"source": source, "target": target, "message_bits": bits, **process})

    def _join_islands(self) -> None:
        """Lava runs only what is connected, and the input paces the run. Empty synapses ensure both."""
        nothing = _fan(np.zeros(0, int), 0, 0)
        if not self._feeds:
            self._shapes["feed0"] = (1,)
            self._feeds["feed0"] = {
                "start": 0,
                "element": np.zeros(1, int),
                "offset": 0,
                "first": 0,
                "stop": 0,
            }
        links = nx.Graph((entry["source"], entry["target"]) for entry in self._synapses)
        links.add_nodes_from(self._shapes)
        for island in nx.connected_components(links):
            if "feed0" not in island:
                self._add_matrix("feed0", min(island & self._neurons.keys()), nothing)


def _fan(
    targets: np.ndarray, lines: np.ndarray | int, weight: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    return np.full(len(targets), weight), targets, np.broadcast_to(lines, len(targets))
