"""How many spikes make up each value of a weighted sum of spike trains.

That number obeys the network's own wiring with every non-zero weight set to 1, so the engine computes it.
"""

import copy
from collections import Counter
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.engine.cells import heaviside
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.ir.nodes import Parameters


def with_unit_weights(engine: SequenceEngine) -> SequenceEngine:
    twin = copy.copy(engine)
    twin.parameters = {name: _units(parameters) for name, parameters in engine.parameters.items()}
    return twin


def _units(parameters: Parameters) -> dict[str, Tensor]:
    weights = ("scale", "weights", "divisor")
    return {name: (value != 0).float() if name in weights else value for name, value in parameters.items()}


class _Magnitudes(dict[str, Tensor]):
    """A spike of -1 is one addend. Taking signs off costs a copy, so it waits until a value is read."""

    def __init__(self, signed: set[str]) -> None:
        self._signed = signed

    def __getitem__(self, name: str) -> Tensor:
        if name in self._signed:
            self._signed.remove(name)
            self[name] = super().__getitem__(name).abs()
        return super().__getitem__(name)


class Addends:
    """The addends of the spike-carrying nodes of one batch, each held until its last reader is done."""

    def __init__(self, unit_engine: SequenceEngine, signals: Mapping[str, ir.Signal]) -> None:
        self._engine, self._signals = unit_engine, signals
        bounds = unit_engine.graph.bounds
        self.held = _Magnitudes({n for n in bounds if signals[n] is ir.Signal.SPIKES and bounds[n].low < 0})
        self._reads_left = Counter(name for node in unit_engine.graph.nodes for name in node.inputs)

    def follow(self, stage: Sequence[ir.Node], values: Mapping[str, Tensor]) -> None:
        signals = self._signals
        for node in stage:
            if signals[node.name] is ir.Signal.SPIKES:
                self.held[node.name] = values[node.name]
        sums = [node for node in stage if signals[node.name] is ir.Signal.SPIKE_SUM]
        if len(stage) > 1:
            self._settle(sums, values)
        elif sums:
            self.held[sums[0].name] = self._compute(sums[0])

    def release(self, stage: Sequence[ir.Node]) -> None:
        for name in (name for node in stage for name in node.inputs):
            self._reads_left[name] -= 1
            if not self._reads_left[name]:
                self.held.pop(name, None)

    def _compute(self, node: ir.Node) -> Tensor:
        return self._engine.compute(node, [self.held[name] for name in node.inputs], heaviside)

    def _settle(self, sums: Sequence[ir.Node], values: Mapping[str, Tensor]) -> None:
        """In a loop a delay reads a later node. Each round makes at least one more step right."""
        self.held |= {node.name: torch.zeros_like(values[node.name]) for node in sums}
        for _ in range(self._engine.duration):
            before = {node.name: self.held[node.name] for node in sums}
            for node in sums:
                self.held[node.name] = self._compute(node)
            if all(torch.equal(before[node.name], self.held[node.name]) for node in sums):
                return
