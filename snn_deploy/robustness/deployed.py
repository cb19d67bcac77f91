"""A fixed-point network as attacks need it."""

import torch
from torch import Tensor

from snn_deploy.engine.sequence import widest_float
from snn_deploy.integers import IntegerNetwork


def fixed_output(network: IntegerNetwork, batch: Tensor) -> Tensor:
    """The output at each step, [T, B, ...], in the model's units."""
    return (
        torch.from_numpy(network.run(batch.cpu().numpy()).output)
        .to(widest_float(batch.device))
        .to(batch.device)
    )
