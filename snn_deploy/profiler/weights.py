"""What follows from the weights alone: how many an input reaches, and the size of a network."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from torch import Tensor, nn

from snn_deploy import ir

_CONNECTING = nn.Linear, nn.modules.conv._ConvNd
_RECURRENT = nn.RNNBase, nn.RNNCellBase


def sliding_fan_out(used: np.ndarray, groups: int, sources: np.ndarray, given: ir.Shape) -> np.ndarray:
    """How many of a convolution's `used` weights each element of an input of shape `given` reaches."""
    grouped = used.reshape(groups, len(used) // groups, -1)
    by_tap = grouped.sum(1, dtype=np.int32).reshape(given[0], -1).T
    reached = np.zeros((prod(given[1:]), given[0]), np.int32)
    for read, weights in zip(sources, by_tap, strict=True):
        reached[read[read >= 0]] += weights
    return reached.T.reshape(given)


@dataclass(frozen=True)
class ModelSize:
    """NeuroBench's static metrics."""

    parameters: int
    footprint_bytes: int
    connection_sparsity: float | None

    @classmethod
    def of_model(cls, model: nn.Module) -> "ModelSize":
        parameters = [each for each in model.parameters() if not nn.parameter.is_lazy(each)]
        buffers = [each for each in model.buffers() if not nn.parameter.is_lazy(each)]
        weights: list[Tensor] = []
        for module in model.modules():
            if isinstance(module, _CONNECTING):
                weights.append(module.weight)
            elif isinstance(module, _RECURRENT):
                weights += module.parameters()
        return cls(
            sum(each.numel() for each in parameters),
            sum(each.numel() * each.element_size() for each in (*parameters, *buffers)),
            _share_of_zeros(weights or [each for each in parameters if each.ndim > 1]),
        )

    @classmethod
    def of_graph(cls, graph: ir.Graph) -> "ModelSize":
        """For a network from a file: its weights and biases, and the bytes of all its constants."""
        nodes = (*graph.nodes, *(graph.head.nodes if graph.head else ()))
        weighted = [node for node in nodes if isinstance(node, ir.Conv | ir.Linear)]
        constants = (node.arrays().values() for node in nodes if not isinstance(node, ir.Gather))
        return cls(
            sum(values.size for node in weighted for values in node.arrays().values()),
            sum(values.nbytes for arrays in constants for values in arrays),
            _share_of_zeros(node.tensors()["weight"] for node in weighted),
        )


def nonzero_count(weights: Tensor) -> int:
    values = weights.detach().to_dense()
    if values.is_cpu and values.dtype is torch.float32:  # NumPy is several times as fast as torch here
        return int(np.count_nonzero(values.numpy() != 0))
    return int(torch.count_nonzero(values))


def _share_of_zeros(weights: Iterable[Tensor]) -> float | None:
    counts = [(nonzero_count(each), each.numel()) for each in weights]
    total = sum(size for _, size in counts)
    return (total - sum(nonzero for nonzero, _ in counts)) / total if total else None
