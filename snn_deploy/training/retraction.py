"""The regulariser of RAT (Ding et al., 2022), which bounds each layer's Lipschitz constant."""

import torch
from torch import nn

# As in its authors' code, a linear layer with this many rows has a random share of them moved at each update.
MANY_ROWS, SAMPLED_SHARE = 200, 0.3


@torch.no_grad()
def retract(model: nn.Module, beta: float) -> None:
    """Pull each weight matrix's singular values towards 1: W -= beta * (W W^T - I) W."""
    for layer in model.modules():
        if not isinstance(layer, nn.Conv2d | nn.Linear):
            continue
        rows = torch.arange(len(layer.weight))
        if isinstance(layer, nn.Linear) and len(rows) >= MANY_ROWS:
            rows = torch.randperm(len(rows))[: int(SAMPLED_SHARE * len(rows))]
        weights = layer.weight[rows]
        matrix = weights.flatten(1)
        layer.weight[rows] = weights - beta * (matrix @ matrix.T @ matrix - matrix).reshape(weights.shape)
