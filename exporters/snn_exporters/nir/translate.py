"""Translate a prepared graph to stock NIR nodes, layer by layer.

A layer behind a look-ahead shift starts some steps late: that is its lag. NIR's neurons cannot wait, so
every wire is kept at zero until then, and the bias of such a layer comes from the delayed `valid` input.

A shift's zero padding and a scale for each step both need a value switched off at some steps. A threshold
can do that to a signal with few levels, but not to currents. So the gate moves up through the linear layers
that made the currents until it meets spikes, and those layers are written once more behind it.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from math import prod

import nir
import numpy as np

from snn_deploy import ir
from snn_deploy.targets import Blocker, CellOutput, LogicNeuron, Rewritten
from snn_exporters.nir import layers, weights
from snn_exporters.nir.builder import OTHER_TARGETS, NirBuilder, Wire
from snn_exporters.nir.gating import Gating, TimedWire, impulse_response, read_until
from snn_exporters.nir.loops import drop_implied_delays
from snn_exporters.nir.neurons import EARLY_INPUT, translate_dynamics, translate_threshold
from snn_exporters.nir.prepare import SPIKES_ONLY, pairing_weights
from snn_exporters.nir.reader.metadata import INPUT, OUTPUT
from snn_exporters.nir.valid import ValidLine, overlap, runs
from snn_exporters.nir.wiring import translate_gather
from snn_exporters.synapses.maps import Inexpressible

LinearNode = ir.Conv | ir.Linear | ir.Affine | ir.AvgPool | ir.Add | ir.Reshape | ir.Gather


class _Ungatable(Exception):
    """Its text names the values that cannot be switched off."""


def translate(graph: ir.Graph, dt: float, dry_run: bool = False) -> "NirTranslation":
    """`graph` has been through `TO_LAYERS`.

    A loop's delay is written before its input is, and NIR cannot undo a Flatten on the way back to it.
    So where a loop comes back flattened, the translation starts again with a flat delay.
    """
    rewritten, flat_delays = SPIKES_ONLY.rewrite(graph), set[str]()
    while (translation := NirTranslation(graph, rewritten, dt, dry_run, flat_delays)).delays_to_flatten:
        flat_delays |= translation.delays_to_flatten
    return translation


class NirTranslation:
    """`builder` holds the whole file only if there are no `blockers` and no `delays_to_flatten`."""

    def __init__(
        self, layered: ir.Graph, rewritten: Rewritten, dt: float, dry_run: bool, flat_delays: Collection[str]
    ) -> None:
        self._graph, self._refused, self._levels = rewritten.graph, rewritten.refused, rewritten.levels
        self.builder = NirBuilder(layered, dt, dry_run)
        self.blockers: list[Blocker] = []
        self.delays_to_flatten: set[str] = set()
        self._flat_delays = flat_delays
        self._valid = ValidLine(self.builder, layered.steps)
        self._done: dict[str, TimedWire] = {}
        self._gated_copies: dict[tuple[str, Gating], TimedWire] = {}
        self._loop_delays: list[ir.Delay] = []
        self._read_until = read_until(self._graph)
        # Other importers run no Scale. They run no Delay either, so a file that has one need not avoid it.
        has_delays = any(isinstance(node, ir.Delay | ir.Window) for node in layered.nodes)
        self._may_be_diagonal = set() if has_delays else {node.name for node in layered.nodes}
        for node in self._graph.nodes:
            self._attempt(node)
        self._close_loops()
        if not (self.blockers or self.delays_to_flatten):
            self._finish()

    @property
    def needs_input_levels(self) -> bool:
        """Whether the file is right only for event counts within the input's `levels`."""
        return self._levels.relies_on_input

    def _attempt(self, node: ir.Node) -> None:
        """Translate a layer. If it is refused, an empty wire stands in, so that all blockers are found."""
        self.builder.layer = node
        try:
            self._done[node.name] = self._translate(node)
            return
        except Inexpressible as error:
            reason = str(error)
        except _Ungatable as values:
            action = "scales each time step differently" if isinstance(node, ir.Affine) else "shifts in time"
            reason = (
                f"{action}, which needs {values} switched off at some steps. NIR's weights never change, and "
                f"a Threshold cannot pass an analog value. Put it after a neuron. {OTHER_TARGETS}"
            )
        except RecursionError:
            reason = f"needs hundreds of linear layers before it written again. {OTHER_TARGETS}"
        self.blockers.append(Blocker(node.path, reason))
        self._done[node.name] = TimedWire(Wire((), node.shape), node.lag)

    def _close_loops(self) -> None:
        for delay in self._loop_delays:
            self.builder.layer = source = self._graph[delay.inputs[0]]
            line, (wire, first) = self._done[delay.name].wire, self._done[source.name]
            if (fed_back := self.builder.reshaped(wire, line.shape)).shape != line.shape:
                self.delays_to_flatten.add(delay.name)
            if first < source.lag:
                self.blockers.append(Blocker(delay.path, EARLY_INPUT))
            if line.terms[0] in fed_back.terms:  # no edge may lead from a node to itself
                fed_back = self.builder.scale(fed_back, 1)
            self.builder.connect(fed_back, line.terms[0])

    def _finish(self) -> None:
        builder, last = self.builder, self._done[self._graph.output].wire
        builder.layer = self._graph[self._graph.output]
        builder.add_named(OUTPUT, nir.Output(np.array(last.shape)), last)
        builder.prune()
        one_step = (self._done[delay.name].wire.terms[0] for delay in self._loop_delays if delay.steps == 1)
        drop_implied_delays(builder, [name for name in one_step if name in builder.nodes])

    def _translate(self, node: ir.Node) -> TimedWire:
        match node:
            case ir.Input():
                return TimedWire(self._input(node), 0)
            case ir.Valid():
                return TimedWire(self._valid.ones(node.shape, range(self._graph.steps)), 0)
            case ir.Delay():
                return self._delay(node)
            case ir.Window():
                closes = node.stop < self._read_until[node.name]
                return self._gated(node.inputs[0], Gating(range(node.start, node.stop), closes, node.lag))
        if isinstance(node, LinearNode):
            return self._linear(node, None)
        return TimedWire(self._non_linear(node), node.lag)

    def _non_linear(self, node: ir.Node) -> Wire:
        if node.name in self._refused:
            raise Inexpressible(f"{self._refused[node.name]} {OTHER_TARGETS}")
        if isinstance(node, ir.MatMul):  # one that is small enough has become a product and a pool
            why = "multiplies two signals as matrices, which in NIR needs a node for each pair of values"
            raise weights.too_large(pairing_weights(self._graph.given_shapes(node)), why)
        wire, first = self._done[node.inputs[0]]
        early = first < node.lag
        if isinstance(node, ir.Dynamics) and not isinstance(node, LogicNeuron):
            return translate_dynamics(self._valid, node, wire, early)
        if early:
            raise Inexpressible(EARLY_INPUT)
        if isinstance(node, LogicNeuron):
            return translate_threshold(self._valid, node, wire)
        assert isinstance(node, CellOutput)
        return self.builder.scale(wire, 1, main=True)

    def _input(self, node: ir.Input) -> Wire:
        """No NIR node adds an axis, so an input that the model first gives more axes comes with them."""
        shape, readers = node.shape, self._graph.readers[node.name]
        while len(readers) == 1 and isinstance(readers[0], ir.Reshape | ir.Affine):
            shape = max(shape, readers[0].shape, key=len)
            readers = self._graph.readers[readers[0].name]
        self.builder.add_named(INPUT, nir.Input(np.array(shape)), None, main=True)
        return Wire((INPUT,), shape)

    def _delay(self, node: ir.Delay) -> TimedWire:
        source = self._graph[node.inputs[0]]
        self.builder.layer = replace(node, lag=source.lag)
        if source.name in self._done:
            return self._delayed(self._done[source.name], node.steps)
        self._loop_delays.append(node)
        shape = (prod(node.shape),) if node.name in self._flat_delays else node.shape
        return TimedWire(self.builder.delay(None, shape, node.steps), source.lag + node.steps)

    def _delayed(self, value: TimedWire, steps: int) -> TimedWire:
        wire = self.builder.delay(value.wire, value.wire.shape, steps) if steps else value.wire
        return TimedWire(wire, value.first + steps)

    def _linear(self, node: LinearNode, gating: Gating | None) -> TimedWire:
        """The layer itself, or with `gating` a copy of it on gated inputs."""
        steps = gating.steps if gating else self._valid.steps_of(node)
        if isinstance(node, ir.Affine) and (node.scale != node.scale[:1]).any():
            return TimedWire(self._scaled_by_step(node, steps), steps.start)
        values = [self._gated(name, gating) if gating else self._done[name] for name in node.inputs]
        wire = self._apply(node, [value.wire for value in values], steps if gating or node.lag else None)
        return TimedWire(wire, min(steps.start, *(value.first for value in values)))

    def _scaled_by_step(self, node: ir.Affine, steps: range) -> Wire:
        """One gated copy of the input for each run of steps that share a scale."""
        own = self._valid.steps_of(node)
        stretches = list(runs(node.scale, own, steps))
        copies = [self._gated(node.inputs[0], Gating(each)).wire for _, each in stretches]
        parts = [self.builder.scale(x, scale) for x, (scale, _) in zip(copies, stretches, strict=True)]
        return self._valid.plus_by_step(self.builder.sum(parts), node.offset, own, steps)

    def _apply(self, node: LinearNode, wires: list[Wire], steps: range | None) -> Wire:
        """Biases and offsets act during `steps`. Without those, they may act at every step of the file."""
        builder, wire, given = self.builder, wires[0], self._graph[node.inputs[0]].shape
        match node:
            case ir.Conv() | ir.Linear():
                return layers.weighted(self._valid, node, given, wire, steps)
            case ir.AvgPool():
                return layers.average(builder, node, given, wire)
            case ir.Add():
                return builder.sum(wires)
            case ir.Reshape():
                return builder.reshaped(wire, node.shape)
            case ir.Gather():
                return translate_gather(builder, node, wires)
        scales, own = (node.scale != 1).any(), self._valid.steps_of(node)
        importable = steps is None and node.name in self._may_be_diagonal and (scales or node.offset.any())
        if importable and (diagonal := layers.as_diagonal(builder, node, wire)):
            return diagonal
        wire = builder.scale(wire, node.scale[0], main=True) if scales else wire
        return self._valid.plus_by_step(wire, node.offset, own, steps or own)

    def _gated(self, name: str, gating: Gating) -> TimedWire:
        zero_before = gating.steps and gating.steps.start <= self._done[name].first
        if zero_before and not gating.closes:
            return self._done[name]
        if (name, gating) not in self._gated_copies:
            asking, self.builder.layer = self.builder.layer, self._graph[name]
            self._gated_copies[name, gating] = self._gated_copy(self._graph[name], gating)
            self.builder.layer = asking
        return self._gated_copies[name, gating]

    def _gated_copy(self, node: ir.Node, gating: Gating) -> TimedWire:
        """The first construction that applies."""
        done, steps = self._done[node.name], gating.steps
        if not (steps and done.wire.terms):
            return TimedWire(self.builder.scale(done.wire, 0), steps.start)
        if isinstance(node, LinearNode):
            return self._linear(node, gating)
        if isinstance(node, ir.Window):
            shared = overlap(steps, range(node.start, node.stop))
            closes = gating.closes or node.stop < steps.stop
            wiped_until = gating.wiped_until if node.start <= steps.start else 0
            return self._gated(node.inputs[0], Gating(shared, closes, wiped_until))
        if isinstance(node, ir.Delay) and node not in self._loop_delays:
            return self._delayed(self._gated(node.inputs[0], gating.earlier(node.steps)), node.steps)
        ends_by_itself = isinstance(node, ir.Input) and steps.stop >= self._graph.steps
        if ends_by_itself and not steps.start:
            return done
        if self.builder.is_bit(done.wire):
            return TimedWire(self._valid.gate(done.wire, steps), steps.start)
        if (levels := self._levels.of(node.name)) is not None:
            return TimedWire(self._valid.gate_levels(done.wire, levels, steps), steps.start)
        if isinstance(node, ir.Input) and node.static:
            begun, ended = (self._delayed(self._held_input, step).wire for step in (steps.start, steps.stop))
            return TimedWire(self.builder.sum([begun, self.builder.scale(ended, -1)]), steps.start)
        needs_closing = gating.closes and not ends_by_itself
        early_values_are_wiped = steps.start <= gating.wiped_until
        if early_values_are_wiped and not needs_closing:
            return done
        if isinstance(node, ir.Integrator):
            return TimedWire(self._gated_potential(node, gating), steps.start)
        raise _Ungatable("the input's values" if isinstance(node, ir.Input) else f"the values of {node.path}")

    def _gated_potential(self, node: ir.Integrator, gating: Gating) -> Wire:
        """The potential is a weighted sum of its earlier inputs, and each of those can be gated."""
        own, terms = self._valid.steps_of(node), []
        for age, share in enumerate(impulse_response(node, gating.steps.stop - node.lag)):
            if share.any():
                arrival = Gating(overlap(gating.earlier(age).steps, own), gating.closes)
                earlier = self._delayed(self._gated(node.inputs[0], arrival), age)
                terms.append(self.builder.times(earlier.wire, share))
        return self.builder.sum_or_zero(terms, self._done[node.name].wire)

    @cached_property
    def _held_input(self) -> TimedWire:
        """An input that is the same at every step, kept up for the whole run by delayed copies."""
        graph, given = self._graph, self._done[self._graph.input.name]
        starts = range(0, graph.steps + graph.latency, graph.steps)
        return TimedWire(self.builder.sum([self._delayed(given, start).wire for start in starts]), 0)
