"""A captured graph with gradients of our own, whatever the source model's spike function had."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.engine.cells import Fire, heaviside
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.nn.surrogates import SURROGATES

Gradient = Literal["surrogate", "rate"]

# The rate curve of RGA (Bu et al., 2023), for a mean current in units of the threshold: it rises gently
# while the leak keeps the neuron silent, and then straight to a rate of 1.
SILENT_SLOPE, SATURATION = 0.2, 2.0


class GradientEngine(SequenceEngine):
    """Its outputs are the reference engine's, spike for spike."""

    def __init__(self, graph: ir.Graph, device: str | torch.device, gradient: Gradient) -> None:
        super().__init__(graph, device)
        self.gradient = gradient
        thresholds = {neuron.name: self.parameters[neuron.name]["threshold"] for neuron in graph.neurons}
        self._units = {name: value.abs().where(value != 0, 1.0) for name, value in thresholds.items()}

    def per_step(self, batch: Tensor) -> Tensor:
        return self.run(batch, self._fire)

    def compute(self, node: ir.Node, inputs: Sequence[Tensor], fire: Fire) -> Tensor:
        # A neuron inside a recurrent loop does not come here: it has no mean current until the loop
        # has run, so it keeps the surrogate.
        if self.gradient != "rate" or not isinstance(node, ir.Neuron):
            return super().compute(node, inputs, fire)
        (x,) = inputs
        spikes = super().compute(node, [x.detach()], heaviside)
        return _with_slope(spikes, x, self._rate_slope(node, x.detach()))

    def _fire(self, neuron: ir.Neuron, step: int, excess: Tensor) -> Tensor:
        unit = self._units[neuron.name]
        slope = SURROGATES["arctan"](excess.detach() / unit).div_(unit)
        return _with_slope(heaviside(neuron, step, excess), excess, slope)

    def _rate_slope(self, neuron: ir.Neuron, x: Tensor) -> Tensor:
        parameters = self.parameters[neuron.name]
        gain = parameters["gain"] / self._units[neuron.name]
        if neuron.synapse_decay is not None:
            gain = gain * sum(parameters["synapse_decay"] ** step for step in range(self.graph.steps))
        current, onset = x.mean(0) * gain, 1 - parameters["decay"]
        firing_slope = (1 - SILENT_SLOPE * onset) / (SATURATION - onset)
        slope = torch.where(current < onset, SILENT_SLOPE, firing_slope)
        return slope * ((current >= 0) & (current <= SATURATION)) * gain


def _with_slope(value: Tensor, x: Tensor, slope: Tensor) -> Tensor:
    """Exactly `value`, with the derivative `slope` with respect to x."""
    return torch.addcmul(value, x - x.detach(), slope)
