"""Loihi's integers with their engine: what the core gets from `Target.quantise`."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from snn_deploy import ir
from snn_deploy.integers import IntegerNetwork, QuantisedLayer
from snn_deploy.integers.network import Spikes
from snn_exporters.loihi.engine import FixedEngine
from snn_exporters.loihi.fixed import FixedNetwork, own_steps


@dataclass(frozen=True, kw_only=True, eq=False)
class LoihiNetwork(FixedNetwork, IntegerNetwork):
    layers: tuple[QuantisedLayer, ...] = ()

    @cached_property
    def _engine(self) -> FixedEngine:
        return FixedEngine(self)

    def run(self, batch: np.ndarray, forced: Spikes | None = None) -> ir.Trace:
        graph = self.graph
        given = {name: self._on_chip(name, spikes) for name, spikes in (forced or {}).items()}
        output, spikes = self._engine.collect(batch, record=True, forced=given)
        return ir.Trace(
            own_steps(graph, graph.output, output) / self.output_scale,
            {name: own_steps(graph, name, values) for name, values in spikes.items()},
        )

    def trace(self, batch: np.ndarray, record: bool = False) -> ir.Trace:
        return self._engine.trace(batch, record)

    def _on_chip(self, name: str, spikes: np.ndarray) -> np.ndarray:
        lag = self.graph[name].lag
        idle = (lag, self.circuit.steps - self.graph.steps - lag)
        return np.pad(spikes.reshape(*spikes.shape[:2], -1).astype(bool), (idle, (0, 0), (0, 0)))
