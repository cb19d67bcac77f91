"""Where two runs of a network part, in the user's terms."""

from dataclasses import dataclass

from snn_deploy import ir
from snn_deploy.messages.words import counted


@dataclass(frozen=True)
class Mismatch:
    """The first place where the two differ by more than rounding."""

    path: str
    detail: str

    def __str__(self) -> str:
        return f"layer {self.path} {self.detail}"


def layer_of(graph: ir.Graph, node: ir.Node) -> str:
    """Its path, or its name where one module holds several layers of neurons."""
    return node.name if sum(each.path == node.path for each in graph.spiking) > 1 else node.path


def spikes_differ(graph: ir.Graph, node: ir.Node, step: int, count: int) -> Mismatch:
    return Mismatch(layer_of(graph, node), f"differs first at step {step}, in {counted(count, 'spike')}")
