"""The sequence engine on the compiled kernels."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.engine.cells import Fire, heaviside
from snn_deploy.engine.kernels import loops
from snn_deploy.engine.kernels.formulas import CompiledFormula, Fired
from snn_deploy.engine.kernels.layout import (
    aligned,
    as_frames,
    as_row,
    as_tensor,
    channels_last,
    in_stored_order,
    is_channels_last,
    per_element_row,
)
from snn_deploy.engine.kernels.shifts import sum_of_taps
from snn_deploy.engine.kernels.synapses import Synapses
from snn_deploy.engine.sequence import SequenceEngine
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

    def apply(self, node: ir.Node, inputs: Sequence[Tensor], first_step: int = 0) -> Tensor:
        x, parameters = inputs[0], self.parameters[node.name]
        steps = max(each.shape[0] for each in inputs)
        match node:
            case ir.Conv() | ir.Linear():
                return in_stored_order(partial(self._weighted, node), x)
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

    def _weighted(self, node: ir.Conv | ir.Linear, x: Tensor) -> Tensor:
        synapses, convolves = self._synapses[node.name], isinstance(node, ir.Conv)
        if convolves:
            y = synapses(channels_last(x).numpy().reshape(x.shape[0] * x.shape[1], -1, x.shape[2]))
        else:
            y = synapses(x.contiguous().numpy().reshape(-1, 1, x.shape[-1]))
        return as_tensor(y.reshape(*x.shape[:2], -1), node.shape, convolves)

    def _step_through(
        self, stage: Sequence[ir.Node], known: dict[str, Tensor], samples: int, fire: Fire
    ) -> dict[str, Tensor]:
        if fire is not heaviside:
            return super()._step_through(stage, known, samples, fire)
        values = {node.name: aligned((self.duration, samples, *node.shape), FLOAT32) for node in stage}
        outside = {name for node in stage for name in node.inputs} - values.keys()
        values |= {name: self.every_step(known[name]).numpy() for name in outside}
        steps = [
            self._step(node, [values[name] for name in node.inputs], values[node.name]) for node in stage
        ]
        with np.errstate(all="ignore"):  # outside its own steps a layer may give NaN
            for step in range(self.duration):
                for advance in steps:
                    advance(step)
        return {node.name: torch.from_numpy(values[node.name]) for node in stage}

    def _step(self, node: ir.Node, inputs: Sequence[np.ndarray], out: np.ndarray) -> loops.Step:
        match node:
            case ir.Delay():
                return loops.delay_step(node, inputs[0], out)
            case ir.Add() if len(inputs) > 1:
                return loops.sum_step(inputs, out)
            case ir.Linear():
                return loops.linear_step(self._synapses[node.name], inputs[0], out)
            case ir.Dynamics() | ir.Cell():
                return loops.cell_step(self._formula(node.cell, False), node.lag, inputs, out)
        given = [torch.from_numpy(x) for x in inputs]
        return lambda step: np.copyto(
            out[step], self.apply(node, [x[step, None] for x in given], step)[0].numpy()
        )

    def _formula(self, node: ir.Cell | ir.Elementwise, order: bool) -> CompiledFormula:
        if (node.name, order) not in self._formulas:
            self._formulas[node.name, order] = CompiledFormula(node, order)
        return self._formulas[node.name, order]
