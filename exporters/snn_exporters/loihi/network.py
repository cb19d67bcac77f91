"""Loihi's integers with their engine: what the core gets from `Target.quantise`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from snn_deploy import ir
from snn_deploy.integers import IntegerNetwork, QuantisedLayer, Rounding, WeightGrid
from snn_exporters.loihi.circuit import Circuit, Role, in_chip_steps, in_model_steps
from snn_exporters.loihi.engine import FixedEngine
from snn_exporters.loihi.fixed import STATE_SHIFT, FixedNetwork
from snn_exporters.loihi.float_engine import FloatCircuit, host_signals
from snn_exporters.loihi.rounding_errors import FLOAT32_ERROR, Scaling, current_rounding, parameter_roundings
from snn_exporters.loihi.weight_grids import weight_grids


@dataclass(frozen=True, kw_only=True, eq=False)
class LoihiNetwork(FixedNetwork, IntegerNetwork):
    """`exact` is the float circuit. `scalings` say how it was rounded; integers from a file have none."""

    layers: tuple[QuantisedLayer, ...] = ()
    exact: Circuit | None = None
    scalings: Mapping[str, Scaling] = field(default_factory=dict)

    @cached_property
    def _engine(self) -> FixedEngine:
        return FixedEngine(self)

    def run(self, batch: np.ndarray, forced: ir.Spikes | None = None) -> ir.Trace:
        graph = self.graph
        output, spikes = self._engine.collect(batch, record=True, forced=in_chip_steps(graph, forced or {}))
        return ir.Trace(
            in_model_steps(graph, graph.output, output) / self.output_scale,
            {name: in_model_steps(graph, name, values) for name, values in spikes.items()},
        )

    def trace(self, batch: np.ndarray, record: bool = False) -> ir.Trace:
        return self._engine.trace(batch, record)

    def float_form(self) -> FloatCircuit | None:
        return FloatCircuit(self.graph, self.exact) if self.exact else None

    def grids(self) -> dict[str, WeightGrid]:
        return (
            dict(weight_grids(self.graph, self.exact, self.scalings, self.input_scale)) if self.exact else {}
        )

    def roundings(self, batch: np.ndarray, spikes: ir.Spikes) -> Iterator[Rounding]:
        if not (form := self.float_form()):
            return
        graph, payloads = self.graph, self.encode(batch)
        error = 0.5 / self.input_scale + abs(batch) * FLOAT32_ERROR
        if self.clips_input:
            error += np.maximum(abs(batch) - self.input_limit / self.input_scale, 0)
        yield Rounding(graph.input.name, "input", payloads / self.input_scale, batch, error)
        signals = form.signals(batch, in_chip_steps(graph, spikes)) | host_signals(graph, payloads)
        for exact in form.circuit.populations:
            scaling, rounded = self.scalings[exact.name], self.circuit[exact.name]
            name = exact.node
            if exact.role is Role.READOUT:  # held to the scale that the user is told to divide by
                name = graph.output
                scaling = replace(scaling, scale=np.full(1, self.output_scale / 2**STATE_SHIFT))
            steps = range(graph[name].lag, graph[name].lag + graph.steps)
            yield current_rounding(name, exact, rounded, scaling, signals, self.input_scale, steps)
            yield from parameter_roundings(name, exact, self.neurons[exact.name], scaling)
