"""The sequence engine on the compiled kernels."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.engine.cells import Fire, heaviside
from snn_deploy.engine.kernels.synapses import Synapses
from snn_deploy.engine.kernels.trains import NEURON_PARAMETERS, add_taps, run_neurons
from snn_deploy.engine.sequence import SequenceEngine


def channels_last(x: Tensor) -> Tensor:
    """[steps, batch, channels, ...] as [steps, batch, elements], in the order that the kernels keep."""
    return x.movedim(2, -1).contiguous().flatten(2)


def per_element_row(values: np.ndarray, shape: ir.Shape) -> np.ndarray:
    """A per-element parameter in the order of `channels_last`."""
    return np.moveaxis(np.broadcast_to(values, shape), 0, -1).flatten()


def _channels_first(x: np.ndarray, frames: Sequence[int], shape: ir.Shape) -> Tensor:
    return torch.from_numpy(x).view(*frames, *shape[1:], shape[0]).movedim(-1, 2)


class KernelEngine(SequenceEngine):
    """Runs on the CPU without gradients. A sample's result does not depend on the rest of its batch.

    `fired` holds, for each neuron outside a loop, the last batch's spikes by [step, sample] and by neuron.
    """

    def __init__(self, graph: ir.Graph) -> None:
        super().__init__(graph)
        self.fired: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._neurons = {node.name: _neuron_rows(node) for node in graph.neurons}
        self._synapses: dict[str, Synapses] = {}
        for node in graph.nodes:
            if isinstance(node, ir.Conv):
                sources = node.sources(graph[node.inputs[0]].shape)
                self._synapses[node.name] = Synapses(node.weight, node.bias, sources, node.groups)
            elif isinstance(node, ir.Linear):
                self._synapses[node.name] = Synapses(node.weight, node.bias)

    def compute(self, node: ir.Node, inputs: Sequence[Tensor], fire: Fire) -> Tensor:
        if not isinstance(node, ir.Neuron) or fire is not heaviside:
            return super().compute(node, inputs, fire)
        x = channels_last(inputs[0]).numpy()
        spikes, by_frame, by_neuron = run_neurons(node, self._neurons[node.name], x, self.duration)
        self.fired[node.name] = by_frame, by_neuron
        return _channels_first(spikes, spikes.shape[:2], node.shape)

    def apply(self, node: ir.Node, inputs: Sequence[Tensor], first_step: int = 0) -> Tensor:
        x, parameters = inputs[0], self.parameters[node.name]
        match node:
            case ir.Conv():
                frames = channels_last(x).numpy().reshape(len(x) * x.shape[1], -1, x.shape[2])
                return _channels_first(self._synapses[node.name](frames), x.shape[:2], node.shape)
            case ir.Linear():
                rows = x.reshape(-1, 1, x.shape[-1]).numpy()
                return torch.from_numpy(self._synapses[node.name](rows)).view(*x.shape[:2], *node.shape)
            case ir.Shift():
                weights = np.stack(
                    [per_element_row(tap, node.shape) for tap in parameters["weights"].numpy()]
                )
                given = channels_last(x).numpy()
                out = np.empty_like(given)
                add_taps(given, np.array(node.offsets), weights, out)
                return _channels_first(out, x.shape[:2], node.shape)
            case ir.Affine() | ir.MatMul():
                # In float32, torch's rounding of these can depend on where in the batch a sample lies.
                return node.evaluate(parameters, [value.double() for value in inputs], first_step).float()
        return node.evaluate(parameters, inputs, first_step)


def _neuron_rows(node: ir.Neuron) -> np.ndarray:
    values = (getattr(node, name) for name in NEURON_PARAMETERS)
    return np.stack(
        [per_element_row(np.zeros(1, np.float32) if v is None else v, node.shape) for v in values]
    )
