"""The size of a network, which follows from its weights alone."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor, nn

from snn_deploy import ir
from snn_deploy.profiler.fan_outs import nonzero_count
from snn_deploy.watch.sites import buffers_of, modules_of, parameters_of

_CONNECTING = nn.Linear, nn.modules.conv._ConvNd
_RECURRENT = nn.RNNBase, nn.RNNCellBase


@dataclass(frozen=True)
class ModelSize:
    """NeuroBench's static metrics."""

    parameters: int
    footprint_bytes: int
    connection_sparsity: float | None

    @classmethod
    def of_model(cls, model: nn.Module) -> "ModelSize":
        parameters = [each for each in parameters_of(model) if not nn.parameter.is_lazy(each)]
        buffers = [each for each in buffers_of(model) if not nn.parameter.is_lazy(each)]
        weights: list[Tensor] = []
        for module in modules_of(model).values():
            if isinstance(module, _CONNECTING):
                weights.append(module.weight)
            elif isinstance(module, _RECURRENT):
                weights += parameters_of(module)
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


def _share_of_zeros(weights: Iterable[Tensor]) -> float | None:
    counts = [(nonzero_count(each), each.numel()) for each in weights]
    total = sum(size for _, size in counts)
    return (total - sum(nonzero for nonzero, _ in counts)) / total if total else None
