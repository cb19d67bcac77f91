"""The sequence engine on the compiled kernels."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.engine.cells import CellRun, Fire, heaviside
from snn_deploy.engine.kernels.formulas import CompiledFormula, Fired
from snn_deploy.engine.kernels.layout import (
    aligned,
    as_frames,
    as_row,
    as_tensor,
    channels_last,
    is_channels_last,
    per_element_row,
)
from snn_deploy.engine.kernels.shifts import sum_of_taps
from snn_deploy.engine.kernels.synapses import Synapses
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.ir.nodes import Parameters
from snn_deploy.ir.nodes.base import at_steps

__all__ = ["KernelEngine", "channels_last", "per_element_row"]

FLOAT32 = np.dtype(np.float32)


class KernelEngine(SequenceEngine):
    """Runs any graph on the CPU, without gradients. A sample's result does not depend on its batch.

    `fired` holds, for each LIF layer outside a loop, the last batch's spikes by [step, sample] and by neuron,
    channels last.
    """

    def __init__(self, graph: ir.Graph) -> None:
        super().__init__(graph)
        self.fired: dict[str, Fired] = {}
        self._formulas: dict[tuple[str, bool], CompiledFormula] = {}
        self._synapses: dict[str, Synapses] = {}
        for node in graph.nodes:
            if isinstance(node, ir.Conv):
                sources = node.sources(graph[node.inputs[0]].shape)
                self._synapses[node.name] = Synapses(node.weight, node.bias, sources, node.groups)
            elif isinstance(node, ir.Linear):
                self._synapses[node.name] = Synapses(node.weight, node.bias)

    def compute(self, node: ir.Node, inputs: Sequence[Tensor], fire: Fire) -> Tensor:
        if not isinstance(node, ir.Stateful) or fire is not heaviside:
            return super().compute(node, inputs, fire)
        order = is_channels_last(inputs[0])
        given = [as_frames(x, order) for x in inputs]
        out = aligned((self.duration, *given[0].shape[1:]), FLOAT32)
        out[: node.lag] = 0
        own_steps = [x[node.lag :] if len(x) > 1 else x for x in given]
        by_frame, by_neuron = self._formula(node.cell, order)(own_steps, out[node.lag :])
        if isinstance(node, ir.Neuron):
            by_neuron = by_neuron if order else per_element_row(by_neuron.reshape(node.shape), node.shape)
            self.fired[node.name] = Fired(np.pad(by_frame, ((node.lag, 0), (0, 0))), by_neuron)
        return as_tensor(out, node.shape, order)

    def start(self, node: ir.Stateful, fire: Fire) -> CellRun:
        if fire is not heaviside:
            return super().start(node, fire)
        return _CompiledRun(node, self.parameters[node.name], self._formula(node.cell, False))

    def apply(self, node: ir.Node, inputs: Sequence[Tensor], first_step: int = 0) -> Tensor:
        x, parameters = inputs[0], self.parameters[node.name]
        steps, samples = max(each.shape[0] for each in inputs), x.shape[1]
        match node:
            case ir.Conv():
                frames = channels_last(x).numpy().reshape(steps * samples, -1, x.shape[2])
                return as_tensor(
                    self._synapses[node.name](frames).reshape(steps, samples, -1), node.shape, True
                )
            case ir.Linear():
                rows = self._synapses[node.name](x.contiguous().numpy().reshape(-1, 1, x.shape[-1]))
                return torch.from_numpy(rows.reshape(steps, samples, *node.shape))
            case ir.Shift():
                order = is_channels_last(x)
                weights = np.stack([as_row(tap, node.shape, order) for tap in parameters["weights"].numpy()])
                return as_tensor(
                    sum_of_taps(as_frames(x, order), steps, node.offsets, weights), node.shape, order
                )
            case ir.Elementwise():
                order = is_channels_last(x)
                given = [as_frames(each, order) for each in inputs]
                out = aligned((steps, *given[0].shape[1:]), FLOAT32)
                self._formula(node, order)(given, out, first_step - node.lag)
                return as_tensor(out, node.shape, order)
            case ir.Affine():
                # Torch's fused form rounds once or twice, by where in the batch a sample lies.
                scale, offset = (
                    at_steps(parameters[key], first_step - node.lag, steps) for key in ("scale", "offset")
                )
                return (x * scale).add_(offset)
            case ir.MatMul() | ir.Reduce(reduction=ir.Reduction.SUM) | ir.Softmax() | ir.Normalise():
                # In float32, torch's order of summation can depend on the batch.
                return node.evaluate(parameters, [value.double() for value in inputs], first_step).float()
        return node.evaluate(parameters, inputs, first_step)

    def _formula(self, node: ir.Cell | ir.Elementwise, order: bool) -> CompiledFormula:
        if (node.name, order) not in self._formulas:
            self._formulas[node.name, order] = CompiledFormula(node, order)
        return self._formulas[node.name, order]


class _CompiledRun(CellRun):
    """A neuron inside a recurrent loop."""

    def __init__(self, node: ir.Stateful, parameters: Parameters, formula: CompiledFormula) -> None:
        super().__init__(node, parameters, heaviside)
        self._formula = formula
        self._held: np.ndarray | None = None

    def step(self, step: int, inputs: Sequence[Tensor]) -> Tensor:
        if step < self.node.lag:
            return torch.zeros_like(inputs[0])
        given = [x.contiguous().numpy().reshape(1, x.shape[0], -1) for x in inputs]
        if self._held is None:
            self._held = self._formula.start(given[0].shape[1])
        out = np.empty_like(given[0])
        self._formula(given, out, step - self.node.lag, self._held)
        return torch.from_numpy(out.reshape(-1, *self.node.shape))
