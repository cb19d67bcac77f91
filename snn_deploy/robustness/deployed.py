"""The network that attacks are judged on, and whose energy is counted."""

import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.engine.cells import Fire, heaviside
from snn_deploy.engine.sequence import Observe, SequenceEngine
from snn_deploy.integers import IntegerNetwork


class FixedJudge:
    """Gives the fixed-point network's output at each step, [T, B, ...], in the model's units."""

    def __init__(self, network: IntegerNetwork) -> None:
        self._network = network

    def __call__(self, batch: Tensor) -> Tensor:
        return torch.from_numpy(self._network.run(batch.cpu().numpy()).output).to(batch.device).double()


class FixedSpikes(SequenceEngine):
    """The float graph made to fire as the fixed-point network does, so that the profiler counts that."""

    def __init__(self, graph: ir.Graph, network: IntegerNetwork) -> None:
        super().__init__(graph)
        self._fixed = network

    def run(self, batch: Tensor, fire: Fire = heaviside, observe: Observe | None = None) -> Tensor:
        spikes = self._fixed.trace(batch.numpy(), record=True).spikes

        def replay(neuron: ir.Neuron, step: int, excess: Tensor) -> Tensor:
            if step - neuron.lag >= self.graph.steps:
                return torch.zeros_like(excess)
            return torch.tensor(spikes[neuron.name][step - neuron.lag], dtype=excess.dtype)

        return super().run(batch, replay, observe)
