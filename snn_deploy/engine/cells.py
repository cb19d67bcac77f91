"""The one interpreter of neurons: a LIF neuron runs as the cell that it equals."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.ir.functions import FUNCTIONS
from snn_deploy.ir.nodes import Parameters

Fire = Callable[[ir.Neuron, int, Tensor], Tensor]
"""From a neuron, the step and the potential minus the threshold, to spikes of 0.0 and 1.0."""

States = Mapping[str, Tensor]


def heaviside(neuron: ir.Neuron, step: int, excess: Tensor) -> Tensor:
    return (excess >= 0 if neuron.inclusive else excess > 0).to(excess.dtype)


class CellRun:
    """The states of one node through one batch. `parameters` are the node's own tensors."""

    def __init__(self, node: ir.Stateful, parameters: Parameters, fire: Fire) -> None:
        self.node, self._parameters, self._fire = node, parameters, fire
        self.states: States
        if isinstance(node, ir.Cell):
            self.states = {name: parameters[name] for name in node.initial}
        else:
            self.states = dict.fromkeys(node.cell.initial, parameters["decay"].new_zeros(()))

    def step(self, step: int, inputs: Sequence[Tensor]) -> Tensor:
        """From the inputs [batch, *shape] of one step to its output."""
        if step < self.node.lag:
            return torch.zeros_like(inputs[0])
        output, self.states = self.following(step, inputs, self.states)
        return output

    def following(self, step: int, inputs: Sequence[Tensor], states: States) -> tuple[Tensor, States]:
        """The output and the next states, with nothing changed."""
        cell = self.node.cell
        known = {**self._constants(step), **states, **dict(zip(cell.formula.arguments, inputs, strict=True))}
        values = cell.formula.run(known, lambda function, operands: self.apply(step, function, operands))
        output = values[cell.formula.result].expand_as(inputs[0])
        return output, {state: values[name] for state, name in cell.updates.items()}

    def apply(self, step: int, function: str, operands: list[Tensor]) -> Tensor:
        if isinstance(self.node, ir.Neuron):
            if function in ("gt", "ge"):
                return self._fire(self.node, step, operands[0] - operands[1])
            if function == "where":  # exact at both ends, and a gradient reaches the spike
                return torch.lerp(operands[2], operands[1], operands[0])
        return FUNCTIONS[function].evaluate(*operands)

    def _constants(self, step: int) -> Parameters:
        if not isinstance(self.node, ir.Cell):
            return self._parameters
        constants = ((name, self._parameters[name]) for name in self.node.formula.constants)
        return {name: values[min(step - self.node.lag, len(values) - 1)] for name, values in constants}
