"""A captured graph with gradients of our own, whatever the source model's spike function had."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.engine.cells import CellRun, Fire, heaviside
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.ir.functions import FUNCTIONS
from snn_deploy.ir.nodes.base import at_steps
from snn_deploy.nn.surrogates import SURROGATES

Gradient = Literal["surrogate", "rate"]

# The rate curve of RGA (Bu et al., 2023), for a mean current in units of the threshold: it rises gently
# while the leak keeps the neuron silent, and then straight to a rate of 1.
SILENT_SLOPE, SATURATION = 0.2, 2.0
SINGULAR = ("div", "pow", "sqrt", "log", "exp")  # their slope can be infinite


class GradientEngine(SequenceEngine):
    """Its outputs are the reference engine's, spike for spike."""

    def __init__(self, graph: ir.Graph, device: str | torch.device, gradient: Gradient) -> None:
        super().__init__(graph, device)
        self.gradient = gradient
        thresholds = {neuron.name: self.parameters[neuron.name]["threshold"] for neuron in graph.neurons}
        self._units = {name: _unit(value) for name, value in thresholds.items()}

    def per_step(self, batch: Tensor) -> Tensor:
        return self.run(_finite_gradient(batch), self._fire)

    def start(self, node: ir.Stateful, fire: Fire) -> CellRun:
        run = _SurrogateRun if isinstance(node, ir.Cell) else CellRun
        return run(node, self.parameters[node.name], fire)

    def apply(self, node: ir.Node, inputs: Sequence[Tensor], first_step: int = 0) -> Tensor:
        if not isinstance(node, ir.Elementwise):
            return super().apply(node, inputs, first_step)
        steps, constants = max(map(len, inputs)), self.parameters[node.name].items()
        known = {name: at_steps(values, first_step - node.lag, steps) for name, values in constants}
        known |= dict(zip(node.formula.arguments, inputs, strict=True))
        result = node.formula.run(known, _with_surrogate)[node.formula.result]
        return result.expand(steps, inputs[0].shape[1], *node.shape)

    def compute(self, node: ir.Node, inputs: Sequence[Tensor], fire: Fire) -> Tensor:
        # A neuron inside a recurrent loop does not come here: it has no mean current until the loop
        # has run, so it keeps the surrogate. So does a cell, whose rate curve is unknown.
        if self.gradient != "rate" or not isinstance(node, ir.Neuron):
            return super().compute(node, inputs, fire)
        (x,) = inputs
        spikes = super().compute(node, [x.detach()], heaviside)
        return _with_slope(spikes, x, self._rate_slope(node, x.detach()))

    def _fire(self, neuron: ir.Neuron, step: int, excess: Tensor) -> Tensor:
        return _with_step_slope(heaviside(neuron, step, excess), excess, self._units[neuron.name])

    def _rate_slope(self, neuron: ir.Neuron, x: Tensor) -> Tensor:
        parameters = self.parameters[neuron.name]
        gain = parameters["gain"] / self._units[neuron.name]
        if neuron.synapse_decay is not None:
            gain = gain * sum(parameters["synapse_decay"] ** step for step in range(self.graph.steps))
        current, onset = x.mean(0) * gain, 1 - parameters["decay"]
        firing_slope = (1 - SILENT_SLOPE * onset) / (SATURATION - onset)
        slope = torch.where(current < onset, SILENT_SLOPE, firing_slope)
        return slope * ((current >= 0) & (current <= SATURATION)) * gain


class _SurrogateRun(CellRun):
    def apply(self, step: int, function: str, operands: list[Tensor]) -> Tensor:
        return _with_surrogate(function, operands)


def _with_surrogate(function: str, operands: list[Tensor]) -> Tensor:
    """A function of a formula, with a slope also where it jumps."""
    if function in SINGULAR:
        operands = [_finite_gradient(operand) for operand in operands]
    value, (x, *others) = FUNCTIONS[function].evaluate(*operands), operands
    if function == "where":  # a gradient reaches the spike that chooses, as through a reset
        return _with_slope(value, x, (others[0] - others[1]).detach().nan_to_num(0, 0, 0))
    if not FUNCTIONS[function].jumps:
        return value
    value, one = value.detach(), x.new_ones(())
    match function:
        case "gt" | "ge":
            # The side that does not depend on the input is the threshold.
            threshold = next((each for each in reversed(operands) if not each.requires_grad), one)
            return _with_step_slope(value, (x - others[0]).nan_to_num(), _unit(threshold))
        case "sign":
            return _with_step_slope(value / 2, x, one) * 2
        case "eq":  # it falls off to both sides alike
            return _with_slope(value, (x - others[0]).nan_to_num(), 0 * one)
    return _with_slope(value, x, one)  # a rounding passes the gradient straight through


def _unit(threshold: Tensor) -> Tensor:
    """The scale of the potential, by which the surrogate is stretched."""
    return threshold.abs().where(threshold != 0, 1.0)


def _with_step_slope(value: Tensor, excess: Tensor, unit: Tensor) -> Tensor:
    """`value`, a step function of `excess`, with the arctan surrogate as its derivative."""
    return _with_slope(value, excess, SURROGATES["arctan"](excess.detach() / unit).div_(unit))


def _finite_gradient(x: Tensor) -> Tensor:
    """A branch that is not taken can send back NaN, which would spread to the whole input."""
    if x.requires_grad:
        x = x.view_as(x)
        x.register_hook(lambda gradient: gradient.nan_to_num(0, 0, 0))
    return x


def _with_slope(value: Tensor, x: Tensor, slope: Tensor) -> Tensor:
    """Exactly `value`, with the derivative `slope` with respect to x."""
    return torch.addcmul(value, x - x.detach(), slope)
