"""A prepared graph as stock NIR nodes.

NIR's neurons cannot wait for their lag, so every wire is kept at zero until then: the bias of a lagged
layer comes from the delayed `valid` input. Only whole numbers can be gated, so a window on anything else
moves up through the linear layers that made it, which are written once more.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property, partial
from math import prod
from typing import NamedTuple

import nir
import numpy as np

from snn_deploy import ir
from snn_deploy.errors import Blocker
from snn_deploy.frontends.nir_reader.metadata import INPUT, OUTPUT
from snn_exporters.nir import layers, weights, whole
from snn_exporters.nir.circuit import Circuit, Inexpressible, Wire
from snn_exporters.nir.formulas import translate_formula
from snn_exporters.nir.loops import drop_implied_delays
from snn_exporters.nir.neurons import EARLY, translate_dynamics
from snn_exporters.nir.prepare import pairing_weights
from snn_exporters.nir.valid import ValidLine, overlap, runs
from snn_exporters.nir.wiring import translate_gather

Linear = ir.Conv | ir.Linear | ir.Affine | ir.AvgPool | ir.Add | ir.Reshape | ir.Gather


class Timed(NamedTuple):
    """A wire that is zero before step `first`."""

    wire: Wire
    first: int


class Cut(NamedTuple):
    """A value is wanted during `steps`, and zero before them. It must be zero after them if it `ends`.

    Before step `heeded`, a value that cannot be cut off is left to the neuron that it reaches.
    """

    steps: range
    ends: bool
    heeded: int

    def earlier(self, count: int) -> "Cut":
        start, stop = self.steps.start - count, self.steps.stop - count
        return Cut(range(max(start, 0), stop), self.ends, self.heeded - count)


class _Uncuttable(Exception):
    """Names what gives the values."""


def translate(graph: ir.Graph, dt: float, sketch: bool = False) -> "Translation":
    flat: set[str] = set()
    while (translation := Translation(graph, dt, sketch, flat)).misshapen:
        flat |= translation.misshapen
    return translation


class Translation:
    """`circuit` is whole only if there are no `blockers`, and no loop came back `misshapen`.

    `flat_loops` are the delays to write flattened. `relies_on_levels` says whether the file is right only
    for event counts within the input's `levels`.
    """

    def __init__(self, graph: ir.Graph, dt: float, sketch: bool, flat_loops: Collection[str]) -> None:
        self._graph, self._flat_loops = graph, flat_loops
        self.circuit = Circuit(graph, dt, sketch)
        self.blockers: list[Blocker] = []
        self.misshapen: set[str] = set()
        self.relies_on_levels = False
        self._valid = ValidLine(self.circuit, graph.steps)
        self._done: dict[str, Timed] = {}
        self._cuts: dict[tuple[str, Cut], Timed] = {}
        self._open_loops: list[ir.Delay] = []
        self._read_until = _read_until(graph)
        self._has_delays = any(isinstance(node, ir.Delay | ir.Window) for node in graph.nodes)
        for node in graph.nodes:
            self._attempt(node)
        self._close_loops()
        self.circuit.layer, last = graph[graph.output], self._done[graph.output].wire
        if not (self.blockers or self.misshapen):
            self.circuit.place(OUTPUT, nir.Output(np.array(last.shape)), last)
            self.circuit.prune()
            steps = (self._done[delay.name].wire.terms[0] for delay in self._open_loops if delay.steps == 1)
            drop_implied_delays(self.circuit, [name for name in steps if name in self.circuit.nodes])

    def _attempt(self, node: ir.Node) -> None:
        self.circuit.layer = node
        try:
            self._done[node.name] = self._translate(node)
            return
        except Inexpressible as error:
            reason = str(error)
        except _Uncuttable as source:
            action = "scales each time step differently" if isinstance(node, ir.Affine) else "shifts in time"
            reason = (
                f"{action}, which needs {source} switched off at some steps; NIR's weights never change, and "
                "its thresholds can gate only whole numbers. Put it after a neuron, or use --target onnx."
            )
        except RecursionError:
            reason = "needs hundreds of linear layers before it written again. Use --target onnx."
        self.blockers.append(Blocker(node.path, reason))
        self._done[node.name] = Timed(Wire((), node.shape), node.lag)

    def _close_loops(self) -> None:
        for delay in self._open_loops:
            self.circuit.layer = source = self._graph[delay.inputs[0]]
            line, (wire, first) = self._done[delay.name].wire, self._done[source.name]
            if (fed_back := self.circuit.reshaped(wire, line.shape)).shape != line.shape:
                self.misshapen.add(delay.name)
            if first < source.lag:
                self.blockers.append(Blocker(delay.path, EARLY))
            self.circuit.connect(fed_back, line.terms[0])

    def _translate(self, node: ir.Node) -> Timed:
        match node:
            case ir.Input():
                return Timed(self._input(node), 0)
            case ir.Valid():
                return Timed(self._valid.ones(node.shape, range(self._graph.steps)), 0)
            case ir.Delay():
                return self._delay(node)
            case ir.Window():
                ends = node.stop < self._read_until[node.name]
                return self._cut(node.inputs[0], Cut(range(node.start, node.stop), ends, node.lag))
        if isinstance(node, Linear):
            return self._linear(node, None)
        wires = [self._done[name].wire for name in node.inputs]
        early = any(self._done[name].first < node.lag for name in node.inputs)
        return Timed(self._non_linear(node, wires, early), node.lag)

    def _non_linear(self, node: ir.Node, wires: list[Wire], early: bool) -> Wire:
        valid, given = self._valid, self._graph.given_shapes(node)
        if isinstance(node, ir.Dynamics):
            return translate_dynamics(valid, node, wires[0], early)
        if isinstance(node, ir.MatMul):
            why = "multiplies two signals as matrices, which in NIR needs a node for each pair of values"
            weights.require_room(pairing_weights(given), why)
        bounds = [self._bounds(name) for name in node.inputs]
        if isinstance(node, ir.MaxPool):
            cure = "Pool spikes, pass --approximate to move the pool behind its neuron, or use --target onnx."
            whole.require_countable("takes the maximum of", cure, *bounds)
            count = partial(layers.sum_pool, self.circuit, node, given[0])
            return whole.maximum(valid, wires[0], bounds[0], count)
        if isinstance(node, ir.Product):
            whole.require_countable("multiplies", "Use --target onnx.", *bounds)
            return whole.product(valid, wires, bounds)
        assert isinstance(node, ir.Cell | ir.Elementwise)
        if early:
            raise Inexpressible(EARLY)
        return translate_formula(valid, node, wires, bounds)

    def _bounds(self, name: str) -> ir.Bounds:
        bounds = self._graph.bounds[name]
        if self._graph.input.levels and bounds != self._bounds_for_any_input[name]:
            self.relies_on_levels = True
        return bounds

    @cached_property
    def _bounds_for_any_input(self) -> dict[str, ir.Bounds]:
        return self._graph.with_input(levels=None).bounds

    def _input(self, node: ir.Input) -> Wire:
        """No NIR node adds an axis, so an input that the model first gives more axes comes with them."""
        shape, readers = node.shape, self._graph.readers[node.name]
        while len(readers) == 1 and isinstance(readers[0], ir.Reshape | ir.Affine):
            shape = max(shape, readers[0].shape, key=len)
            readers = self._graph.readers[readers[0].name]
        self.circuit.place(INPUT, nir.Input(np.array(shape)), None, main=True)
        return Wire((INPUT,), shape)

    def _delay(self, node: ir.Delay) -> Timed:
        source = self._graph[node.inputs[0]]
        self.circuit.layer = replace(node, lag=source.lag)
        if source.name in self._done:
            return self._delayed(self._done[source.name], node.steps)
        self._open_loops.append(node)
        shape = (prod(node.shape),) if node.name in self._flat_loops else node.shape
        return Timed(self.circuit.delay(None, shape, node.steps), source.lag + node.steps)

    def _delayed(self, value: Timed, steps: int) -> Timed:
        wire = self.circuit.delay(value.wire, value.wire.shape, steps) if steps else value.wire
        return Timed(wire, value.first + steps)

    def _linear(self, node: Linear, cut: Cut | None) -> Timed:
        own = self._valid.steps_of(node)
        steps = cut.steps if cut else own
        if isinstance(node, ir.Affine) and (node.scale != node.scale[:1]).any():
            stretches = list(runs(node.scale, own, steps))
            inputs = [self._cut(node.inputs[0], Cut(each, True, 0)).wire for _, each in stretches]
            parts = [self.circuit.scale(x, scale) for x, (scale, _) in zip(inputs, stretches, strict=True)]
            wire = self._valid.plus_by_step(self.circuit.sum(parts), node.offset, own, steps)
            return Timed(wire, steps.start)
        values = [self._cut(name, cut) if cut else self._done[name] for name in node.inputs]
        wire = self._apply(node, [value.wire for value in values], steps if cut or node.lag else None)
        return Timed(wire, min(steps.start, *(value.first for value in values)))

    def _apply(self, node: Linear, wires: list[Wire], steps: range | None) -> Wire:
        """Constants are there during `steps`, if given."""
        circuit, wire, given = self.circuit, wires[0], self._graph[node.inputs[0]].shape
        match node:
            case ir.Conv() | ir.Linear():
                return layers.weighted(self._valid, node, given, wire, steps)
            case ir.AvgPool():
                return layers.average(circuit, node, given, wire)
            case ir.Add():
                return circuit.sum(wires)
            case ir.Reshape():
                return circuit.reshaped(wire, node.shape)
            case ir.Gather():
                return translate_gather(circuit, node, wires)
        scales, own = (node.scale != 1).any(), self._valid.steps_of(node)
        plain = steps is None and not self._has_delays and (scales or node.offset.any())
        if plain and (diagonal := layers.as_diagonal(circuit, node, wire)):
            return diagonal
        wire = circuit.scale(wire, node.scale[0], main=True) if scales else wire
        return self._valid.plus_by_step(wire, node.offset, own, steps or own)

    def _cut(self, name: str, cut: Cut) -> Timed:
        if cut.steps and cut.steps.start <= self._done[name].first and not cut.ends:
            return self._done[name]
        if (name, cut) not in self._cuts:
            asking, self.circuit.layer = self.circuit.layer, self._graph[name]
            self._cuts[name, cut] = self._new_cut(self._graph[name], cut)
            self.circuit.layer = asking
        return self._cuts[name, cut]

    def _new_cut(self, node: ir.Node, cut: Cut) -> Timed:
        (wire, _), steps = self._done[node.name], cut.steps
        if not (steps and wire.terms):
            return Timed(self.circuit.scale(wire, 0), steps.start)
        if isinstance(node, Linear):
            return self._linear(node, cut)
        if isinstance(node, ir.Window):
            shared = overlap(steps, range(node.start, node.stop))
            heeded = cut.heeded if node.start <= steps.start else 0
            return self._cut(node.inputs[0], Cut(shared, cut.ends or node.stop < steps.stop, heeded))
        if isinstance(node, ir.Delay) and node not in self._open_loops:
            return self._delayed(self._cut(node.inputs[0], cut.earlier(node.steps)), node.steps)
        after_the_data = isinstance(node, ir.Input) and steps.stop >= self._graph.steps
        if after_the_data and not steps.start:
            return self._done[node.name]
        if whole.is_countable(self._graph.bounds[node.name]):
            return Timed(whole.during(self._valid, wire, self._bounds(node.name), steps), steps.start)
        if isinstance(node, ir.Input) and node.static:
            begun, ended = (self._delayed(self._held_input, step).wire for step in (steps.start, steps.stop))
            return Timed(self.circuit.sum([begun, self.circuit.scale(ended, -1)]), steps.start)
        if (after_the_data or not cut.ends) and steps.start <= cut.heeded:
            return self._done[node.name]
        raise _Uncuttable(
            "the input's values" if isinstance(node, ir.Input) else f"the values of {node.path}"
        )

    @cached_property
    def _held_input(self) -> Timed:
        """An input that is the same at every step, kept up for the whole run."""
        graph, given = self._graph, self._done[self._graph.input.name]
        starts = range(0, graph.steps + graph.latency, graph.steps)
        return Timed(self.circuit.sum([self._delayed(given, start).wire for start in starts]), 0)


def _read_until(graph: ir.Graph) -> dict[str, int]:
    """The step from which on no layer heeds what each node gives."""
    until: dict[str, int] = {}
    for node in reversed(graph.nodes):
        passing = (
            reader for reader in graph.readers[node.name] if not isinstance(reader, ir.Delay | ir.Window)
        )
        ends = [r.lag + graph.steps if isinstance(r, ir.Stateful) else until[r.name] for r in passing]
        until[node.name] = max([node.lag + graph.steps, *ends])
    return until
