"""A recurrent loop as one kernel. A job takes its samples through all the steps, one sample after another.

So the threads meet once a batch, and a step's values, the states and the weights never leave the cache.
`loop_code.py` writes the kernel; this file says what it is to do, and gives it its memory.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from math import prod

import numpy as np
import torch

from snn_deploy import ir
from snn_deploy.engine.kernels import native
from snn_deploy.engine.kernels.buffers import BufferPool
from snn_deploy.engine.kernels.formulas import CompiledFormula, FormulaNode, SpikeCounts
from snn_deploy.engine.kernels.layout import FLOAT32, SPIKE_DTYPE
from snn_deploy.engine.kernels.loop_code import (
    Action,
    Calculate,
    LoopNode,
    MoveInTime,
    Rearrange,
    Weigh,
    run_samples,
)
from snn_deploy.engine.kernels.synapses import PackedWeights

MOST_NODES = 64  # a kernel takes time to compile
MOST_VALUES = 2**15  # of one step; they lie on the thread's stack
MOST_WEIGHTS = 2**19  # more leave the second-level cache, and are better shared by a batch at each step

_Moving = ir.Delay | ir.Window | ir.Reshape


def fits_one_kernel(graph: ir.Graph, stage: Sequence[ir.Node]) -> bool:
    if not all(isinstance(node, FormulaNode | _Moving | ir.Gather | ir.Linear) for node in stage):
        return False
    values = sum(prod(shape) for node in stage for shape in (node.shape, *graph.given_shapes(node)))
    weights = sum(node.weight.size for node in stage if isinstance(node, ir.Linear))
    return len(stage) <= MOST_NODES and values <= MOST_VALUES and weights <= MOST_WEIGHTS


class WholeLoop:
    """All arrays are [steps, batch, elements], in the node's own order of elements."""

    def __init__(
        self,
        graph: ir.Graph,
        stage: Sequence[ir.Node],
        formula_of: Callable[[FormulaNode], CompiledFormula],
        weights_of: Callable[[ir.Linear], PackedWeights],
    ) -> None:
        self._graph, self._stage, self._duration = graph, stage, graph.steps + graph.latency
        self._formulas = {node.name: formula_of(node) for node in stage if isinstance(node, FormulaNode)}
        self._weights = {node.name: weights_of(node) for node in stage if isinstance(node, ir.Linear)}

    def run(
        self, given: Mapping[str, np.ndarray], samples: int, wanted: Collection[str], buffers: BufferPool
    ) -> tuple[dict[str, np.ndarray], dict[str, SpikeCounts]]:
        """The values of at least the `wanted` nodes, and the counts of those that fire binary spikes.

        `given` are the values that the loop reads from outside. A static one has one step.
        """
        stage, steps, dtypes = self._stage, self._duration, self._dtypes(given)
        kept = {*wanted, *(node.inputs[0] for node in stage if isinstance(node, ir.Delay))}
        values = {
            node.name: buffers.array((samples, steps, prod(node.shape)), dtypes[node.name]).swapaxes(0, 1)
            for node in stage
            if node.name in kept
        }
        arrays = [x if x.shape[2] == 1 or x.strides[2] == x.itemsize else x.copy() for x in given.values()]
        arrays += values.values()
        strides = [(x.strides[0] // x.itemsize * (len(x) > 1), x.strides[1] // x.itemsize) for x in arrays]
        numbers = {name: number for number, name in enumerate(dict.fromkeys([*given, *values, *dtypes]))}
        shares, nodes, tables, counts = min(samples, 4 * torch.get_num_threads()), [], [], {}
        for node in stage:
            size, fires = prod(node.shape), dtypes[node.name] == SPIKE_DTYPE
            action, own = self._action(node)
            if isinstance(action, Calculate):
                found = np.zeros((samples, steps * fires), np.int64), np.zeros((shares, size), np.int32)
                own += found
                if fires and isinstance(node, ir.Stateful):
                    counts[node.name] = found
            sources = tuple((numbers[name], prod(self._graph[name].shape)) for name in node.inputs)
            nodes.append(LoopNode(action, numbers[node.name], size, fires, sources))
            tables += own
        arguments: list[np.ndarray | int] = [
            samples,
            shares,
            steps,
            np.array(strides, np.int64),
            *arrays,
            *tables,
        ]
        work = samples * steps * sum(node.size for node in nodes)
        native.Call(run_samples, (tuple(nodes), len(arrays)), shares, *arguments, work=work).run()
        return values, {name: SpikeCounts(frames.T, each.sum(0)) for name, (frames, each) in counts.items()}

    def _dtypes(self, given: Mapping[str, np.ndarray]) -> dict[str, np.dtype]:
        """Spikes stay bytes where they are only moved."""
        dtypes: dict[str, np.dtype] = {node.name: FLOAT32 for node in self._stage}
        dtypes |= {name: formula.dtype for name, formula in self._formulas.items()}
        dtypes |= {name: x.dtype for name, x in given.items()}
        moving = [node for node in self._stage if isinstance(node, _Moving)]
        for node in moving * len(moving):  # a delay reads a later node
            dtypes[node.name] = dtypes[node.inputs[0]]
        return dtypes

    def _action(self, node: ir.Node) -> tuple[Action, list[np.ndarray]]:
        """With the arrays that it takes."""
        match node:
            case ir.Delay():
                return MoveInTime(node.steps, range(node.steps, self._duration)), []
            case ir.Window():
                return MoveInTime(0, range(node.start, node.stop)), []
            case ir.Reshape():
                return MoveInTime(0, range(self._duration)), []
            case ir.Gather():
                index = node.index.astype(np.int64).ravel()
                return Rearrange(np.array_equal(index, np.arange(len(index)))), [index]
            case ir.Linear():
                packed, (features, channels) = self._weights[node.name], node.weight.shape
                return Weigh(features, channels, packed.tile), [packed.weights, packed.bias]
        formula = self._formulas[node.name]
        action = Calculate(formula.numbered, node.lag, node.lag if isinstance(node, ir.Stateful) else 0)
        return action, [formula.constants, formula.tables, formula.initial]
