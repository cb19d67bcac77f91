"""The sequence engine on the compiled kernels."""

from collections.abc import Sequence
from functools import partial
from math import prod

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.engine.cells import Fire, heaviside
from snn_deploy.engine.kernels import loops
from snn_deploy.engine.kernels.buffers import BufferPool
from snn_deploy.engine.kernels.formulas import CompiledFormula, FormulaNode, SpikeCounts
from snn_deploy.engine.kernels.layout import (
    FLOAT32,
    SPIKE_DTYPE,
    as_frames,
    as_row,
    as_tensor,
    channels_last,
    in_stored_order,
    is_channels_last,
)
from snn_deploy.engine.kernels.pools import pool_spikes
from snn_deploy.engine.kernels.shifts import sum_taps
from snn_deploy.engine.kernels.synapses import PackedWeights
from snn_deploy.engine.kernels.whole_loop import WholeLoop, fits_one_kernel
from snn_deploy.engine.sequence import Observe, SequenceEngine
from snn_deploy.ir.nodes.base import at_steps


class KernelEngine(SequenceEngine):
    """Runs any graph on the CPU, without gradients. A sample's result does not depend on its batch.

    Between layers, binary spikes may be int8, and `observe` is shown them so. All else is float32.

    `spike_counts` has the last batch's counts for the layers whose kernel takes them in passing: those that
    give binary spikes. Neurons are in channels-last order.
    """

    def __init__(self, graph: ir.Graph) -> None:
        super().__init__(graph)
        self.spike_counts: dict[str, SpikeCounts] = {}
        self._buffers = BufferPool()
        self._formulas: dict[tuple[str, bool], CompiledFormula] = {}
        self._packed: dict[str, PackedWeights] = {}

    def run(
        self,
        batch: Tensor,
        fire: Fire = heaviside,
        observe: Observe | None = None,
        forced: ir.Spikes | None = None,
    ) -> Tensor:
        if fire is not heaviside:
            raise ValueError("the kernels have their own firing function; use SequenceEngine")
        return super().run(batch.float(), fire, observe, forced).float()

    def compute(self, node: ir.Node, inputs: Sequence[Tensor], fire: Fire) -> Tensor:
        if not isinstance(node, ir.Stateful):
            return super().compute(node, inputs, fire)
        last = is_channels_last(inputs[0])
        formula, given = self._formula(node, last), [as_frames(x, last) for x in inputs]
        out = self._buffers.array((self.duration, *given[0].shape[1:]), formula.dtype)
        out[: node.lag] = 0
        counts = formula([x[node.lag :] if len(x) > 1 else x for x in given], out[node.lag :])
        if out.dtype == SPIKE_DTYPE:
            by_frame = np.zeros(out.shape[:2], np.int64)
            by_frame[node.lag :] = counts.by_frame
            self._note_spikes(node, SpikeCounts(by_frame, counts.by_neuron), last)
        return as_tensor(out, node.shape, last)

    def apply(self, node: ir.Node, inputs: Sequence[Tensor], first_step: int = 0) -> Tensor:
        x, parameters = inputs[0], self.parameters[node.name]
        match node:
            case ir.Conv() | ir.Linear():
                return in_stored_order(partial(self._weighted, node), x)
            case ir.Elementwise() | ir.Add():
                return self._elementwise(node, inputs, first_step)
            case ir.Shift():
                return self._shifted(node, x)
            case ir.Pool() if x.dtype == torch.int8:
                return self._pooled(node, x)
            case ir.Reshape() | ir.Delay() | ir.Window():  # spikes stay bytes
                return node.evaluate(parameters, inputs, first_step)
            case ir.Affine():
                # Torch's fused form rounds once or twice, by where in the batch a sample lies.
                scale = at_steps(parameters["scale"], first_step - node.lag, len(x))
                return (x * scale).add_(at_steps(parameters["offset"], first_step - node.lag, len(x)))
            case ir.MatMul() | ir.Reduce(reduction=ir.Reduction.SUM) | ir.Softmax() | ir.Normalise():
                # In float32, torch's order of summation can depend on the batch.
                return node.evaluate(parameters, [value.double() for value in inputs], first_step).float()
        return node.evaluate(parameters, [value.float() for value in inputs], first_step)

    def _note_spikes(self, node: ir.Node, counts: SpikeCounts, channels_last: bool) -> None:
        if not channels_last:
            by_neuron = as_row(counts.by_neuron.reshape(node.shape), node.shape, channels_last=True)
            counts = counts._replace(by_neuron=by_neuron)
        self.spike_counts[node.name] = counts

    def _weighted(self, node: ir.Conv | ir.Linear, x: Tensor) -> Tensor:
        out = self._buffers.array((*x.shape[:2], prod(node.shape)), FLOAT32)
        if isinstance(node, ir.Conv):
            given = channels_last(x).numpy().reshape(len(x) * x.shape[1], -1, x.shape[2])
        else:
            given = x.contiguous().numpy().reshape(-1, 1, x.shape[-1])
        self._synapses(node)(given, out=out)
        return as_tensor(out, node.shape, channels_last=isinstance(node, ir.Conv))

    def _elementwise(
        self, node: ir.Elementwise | ir.Add, inputs: Sequence[Tensor], first_step: int
    ) -> Tensor:
        last = is_channels_last(inputs[0])
        formula, given = self._formula(node, last), [as_frames(x, last) for x in inputs]
        out = self._buffers.array((max(map(len, inputs)), *given[0].shape[1:]), formula.dtype)
        formula(given, out, first_step - node.lag)
        return as_tensor(out, node.shape, last)

    def _shifted(self, node: ir.Shift, x: Tensor) -> Tensor:
        last, taps = is_channels_last(x), self.parameters[node.name]["weights"].numpy()
        out = self._buffers.array((*x.shape[:2], prod(node.shape)), FLOAT32)
        sum_taps(as_frames(x, last), node.offsets, np.stack([as_row(w, node.shape, last) for w in taps]), out)
        return as_tensor(out, node.shape, last)

    def _pooled(self, node: ir.Pool, x: Tensor) -> Tensor:
        divisor = None
        if isinstance(node, ir.AvgPool):
            divisor = as_row(self.parameters[node.name]["divisor"].numpy(), node.shape, channels_last=True)
        out = self._buffers.array(
            (*x.shape[:2], prod(node.shape)), SPIKE_DTYPE if divisor is None else FLOAT32
        )
        pool_spikes(node, tuple(x.shape[2:]), channels_last(x).numpy(), divisor, out)
        return as_tensor(out, node.shape, channels_last=True)

    def _step_through(
        self, stage: Sequence[ir.Node], known: dict[str, Tensor], samples: int, fire: Fire, wanted: set[str]
    ) -> dict[str, Tensor]:
        graph, own = self.graph, {node.name for node in stage}
        if not fits_one_kernel(graph, stage):
            return self._in_many_calls(stage, known, samples)
        given = {
            name: as_frames(known[name], False) for node in stage for name in node.inputs if name not in own
        }
        loop = WholeLoop(graph, stage, partial(self._formula, channels_last=False), self._synapses)
        values, counts = loop.run(given, samples, wanted, self._buffers)
        for name, each in counts.items():
            self._note_spikes(graph[name], each, channels_last=False)
        return {name: as_tensor(frames, graph[name].shape, False) for name, frames in values.items()}

    def _in_many_calls(
        self, stage: Sequence[ir.Node], known: dict[str, Tensor], samples: int
    ) -> dict[str, Tensor]:
        values = {
            node.name: self._buffers.array((self.duration, samples, *node.shape), FLOAT32) for node in stage
        }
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
                return loops.linear_step(self._synapses(node), inputs[0], out)
            case ir.Dynamics() | ir.Cell():
                return loops.cell_step(self._formula(node, False), node.lag, inputs, out)
        given = [torch.from_numpy(x) for x in inputs]
        return lambda step: np.copyto(
            out[step], self.apply(node, [x[step, None] for x in given], step)[0].numpy()
        )

    def _synapses(self, node: ir.Conv | ir.Linear) -> PackedWeights:
        if node.name not in self._packed:
            if isinstance(node, ir.Conv):
                sources = node.sources(self.graph[node.inputs[0]].shape)
                self._packed[node.name] = PackedWeights(node.weight, node.bias, sources, node.groups)
            else:
                self._packed[node.name] = PackedWeights(node.weight, node.bias)
        return self._packed[node.name]

    def _formula(self, node: FormulaNode, channels_last: bool) -> CompiledFormula:
        if (node.name, channels_last) not in self._formulas:
            self._formulas[node.name, channels_last] = CompiledFormula(node, channels_last)
        return self._formulas[node.name, channels_last]
