"""The class scores that attacks work on, from the output node's steps [T, B, ...]."""

from dataclasses import replace

import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.robustness.gradients import GradientEngine


class Scores:
    """They rank the classes as the model does, and have a gradient through any head."""

    def __init__(self, graph: ir.Graph, device: torch.device) -> None:
        self._headless = replace(graph, head=None)
        self._head = None
        if graph.head:
            self._head = GradientEngine(_without_final_softmax(graph.head), device, "surrogate")

    def __call__(self, steps: Tensor) -> Tensor:
        readout = self._headless.read_out(steps)
        if self._head is None:
            return self._headless.scores(readout).float()
        return self._head.per_step(readout.float())[0].flatten(1)

    def of_each_step(self, steps: Tensor) -> Tensor:
        """[T, B, classes]. A head is given that one step's output at every step."""
        if self._head is None:
            return steps.flatten(2)
        return torch.stack([self(step.expand_as(steps)) for step in steps])


def _without_final_softmax(head: ir.Graph) -> ir.Graph:
    """It changes no ranking, but a confident one would flatten every loss."""
    last = head[head.output]
    if isinstance(last, ir.Softmax) and last.shape[-1] == head.classes:
        return head.with_nodes(head.nodes, last.inputs[0])
    return head
