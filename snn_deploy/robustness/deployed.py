"""A fixed-point network as attacks need it: its output, and its spikes for the count of energy."""

import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.engine.cells import Fire, heaviside
from snn_deploy.engine.sequence import Observe, SequenceEngine
from snn_deploy.integers import IntegerNetwork


def fixed_output(network: IntegerNetwork, batch: Tensor) -> Tensor:
    """The output at each step, [T, B, ...], in the model's units."""
    return torch.from_numpy(network.run(batch.cpu().numpy()).output).to(batch.device).double()


class FixedSpikes(SequenceEngine):
    """The float graph made to fire as the fixed-point network does, so that the profiler counts that."""

    def __init__(self, graph: ir.Graph, network: IntegerNetwork) -> None:
        super().__init__(graph)
        self._fixed = network

    def run(
        self,
        batch: Tensor,
        fire: Fire = heaviside,
        observe: Observe | None = None,
        forced: ir.Spikes | None = None,
    ) -> Tensor:
        return super().run(batch, fire, observe, forced or self._fixed.run(batch.numpy()).spikes)
