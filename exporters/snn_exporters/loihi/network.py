"""Loihi's integers with their engine: what the core gets from `Target.quantise`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from snn_deploy import ir
from snn_deploy.integers import IntegerNetwork, QuantisedLayer, Rounding
from snn_deploy.integers.network import Spikes
from snn_exporters.loihi.bounds import SLACK, Scaling, current_rounding, parameter_roundings
from snn_exporters.loihi.engine import FixedEngine
from snn_exporters.loihi.fixed import STATE_SHIFT, FixedNetwork, on_chip, own_steps
from snn_exporters.loihi.floating import FloatCircuit, host_signals
from snn_exporters.loihi.form import Circuit, Role


@dataclass(frozen=True, kw_only=True, eq=False)
class LoihiNetwork(FixedNetwork, IntegerNetwork):
    """`exact` is the circuit that was rounded, with `scalings`. Integers read from a file have neither."""

    layers: tuple[QuantisedLayer, ...] = ()
    exact: Circuit | None = None
    scalings: Mapping[str, Scaling] = field(default_factory=dict)

    @cached_property
    def _engine(self) -> FixedEngine:
        return FixedEngine(self)

    def run(self, batch: np.ndarray, forced: Spikes | None = None) -> ir.Trace:
        graph = self.graph
        given = {name: on_chip(graph, name, spikes) for name, spikes in (forced or {}).items()}
        output, spikes = self._engine.collect(batch, record=True, forced=given)
        return ir.Trace(
            own_steps(graph, graph.output, output) / self.output_scale,
            {name: own_steps(graph, name, values) for name, values in spikes.items()},
        )

    def trace(self, batch: np.ndarray, record: bool = False) -> ir.Trace:
        return self._engine.trace(batch, record)

    def float_form(self) -> FloatCircuit | None:
        return FloatCircuit(self.graph, self.exact) if self.exact else None

    def roundings(self, batch: np.ndarray, spikes: Spikes) -> Iterator[Rounding]:
        if not (form := self.float_form()):
            return
        graph, payloads = self.graph, self.encode(batch)
        error = 0.5 / self.input_scale + abs(batch) * (SLACK / 1000)
        if self.clips_input:
            error += np.maximum(abs(batch) - self.input_limit / self.input_scale, 0)
        yield Rounding(graph.input.name, "input", payloads / self.input_scale, batch, error)
        known = {name: on_chip(graph, name, given) for name, given in spikes.items()}
        signals = form.signals(batch, known)
        signals = {**signals, **host_signals(graph, payloads)}
        for exact in form.circuit.populations:
            scaling, rounded = self.scalings[exact.name], self.circuit[exact.name]
            name = exact.node
            if exact.role is Role.READOUT:  # by the scale that the user is given
                name, scaling = (
                    graph.output,
                    replace(scaling, scale=np.full(1, self.output_scale / 2**STATE_SHIFT)),
                )
            steps = range(graph[name].lag, graph[name].lag + graph.steps)
            yield current_rounding(name, exact, rounded, scaling, signals, self.input_scale, steps)
            yield from parameter_roundings(name, exact, self.neurons[exact.name], scaling)
