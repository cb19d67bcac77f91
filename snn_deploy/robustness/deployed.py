"""A fixed-point network as attacks need it: its output, and its spikes for the count of energy."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.engine.cells import CellRun, Fire, heaviside
from snn_deploy.engine.sequence import Observe, SequenceEngine
from snn_deploy.integers import IntegerNetwork
from snn_deploy.integers.network import Spikes
from snn_deploy.ir.nodes import Parameters


def fixed_output(network: IntegerNetwork, batch: Tensor) -> Tensor:
    """The output at each step, [T, B, ...], in the model's units."""
    return torch.from_numpy(network.run(batch.cpu().numpy()).output).to(batch.device).double()


class FixedSpikes(SequenceEngine):
    """The float graph made to fire as the fixed-point network does, so that the profiler counts that."""

    def __init__(self, graph: ir.Graph, network: IntegerNetwork) -> None:
        super().__init__(graph)
        self._fixed = network
        self._spikes: Spikes = {}

    def run(self, batch: Tensor, fire: Fire = heaviside, observe: Observe | None = None) -> Tensor:
        self._spikes = self._fixed.run(batch.numpy()).spikes
        return super().run(batch, fire, observe)

    def start(self, node: ir.Stateful, fire: Fire) -> CellRun:
        if node.name not in self._spikes:
            return super().start(node, fire)
        return _RecordedSpikes(node, self.parameters[node.name], self._spikes[node.name])


class _RecordedSpikes(CellRun):
    def __init__(self, node: ir.Stateful, parameters: Parameters, recorded: np.ndarray) -> None:
        super().__init__(node, parameters, heaviside)
        self._recorded = recorded

    def step(self, step: int, inputs: Sequence[Tensor]) -> Tensor:
        if not 0 <= step - self.node.lag < len(self._recorded):
            return torch.zeros_like(inputs[0])
        return torch.tensor(self._recorded[step - self.node.lag], dtype=inputs[0].dtype)
