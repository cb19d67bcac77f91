"""What can be counted from the graph alone, before any data is seen."""

from collections import Counter
from functools import cached_property
from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.errors import Blocker, Refusal
from snn_deploy.ir.nodes import OPERATIONS, Wiring
from snn_deploy.passes.pipeline import TO_STREAM, each_form

Weighted = ir.Conv | ir.Linear
Summing = ir.Add | ir.AvgPool | ir.Affine | ir.Shift


class Structure:
    """The network as `captured`, as it is run once `folded`, and `lowered` to delay lines."""

    def __init__(self, captured: ir.Graph) -> None:
        if unknown := [node for node in captured.nodes if type(node) not in OPERATIONS]:
            reason = "is a {}, for which there is no counting rule."
            raise Refusal("be counted", (Blocker(n.path, reason.format(type(n).__name__)) for n in unknown))
        self.captured = captured = captured.with_nodes(captured.nodes)
        self.folded, self.lowered = (form for _, form in each_form(captured, TO_STREAM))
        self.duration = captured.steps + captured.latency
        self.rows = {node.name: row for row, node in enumerate(captured.nodes)}
        self.runs = {node.name for node in self.folded.nodes}

    def carries_spikes(self, name: str) -> bool:
        return self.folded.signals[name] is not ir.Signal.ANALOG

    @cached_property
    def fan_outs(self) -> dict[str, np.ndarray]:
        """For each weighted layer, the non-zero weights that each input element reaches once folded."""
        return {node.name: self.fan_out(node) for node in self.folded.nodes if isinstance(node, Weighted)}

    def fan_out(self, node: Weighted) -> np.ndarray:
        given = self.captured[node.inputs[0]].shape
        if isinstance(node, ir.Linear):
            return np.broadcast_to((node.weight != 0).sum(0, dtype=np.int32), given)
        grouped = node.weight.reshape(node.groups, len(node.weight) // node.groups, -1)
        by_tap = (grouped != 0).sum(1, dtype=np.int32).reshape(given[0], -1).T
        reached = np.zeros((prod(given[1:]), given[0]), np.int32)
        for sources, weights in zip(node.sources(given), by_tap, strict=True):
            reached[sources[sources >= 0]] += weights
        return reached.T.reshape(given)

    def dense_operations(self, node: ir.Node) -> np.ndarray:
        """What the `paper` convention charges a layer at each step, before any firing rate."""
        dense = np.full(self.duration, self._dense_step(node))
        if isinstance(node, ir.Linear) and node.bias is not None:
            dense[0] += len(node.bias)  # syops counts a linear layer's bias once a call
        return dense

    def _dense_step(self, node: ir.Node) -> int:
        return node.dense_operations(self.captured.given_shapes(node))

    def _elementwise(self, node: ir.Node) -> int:
        return node.elementwise_operations(self.captured.given_shapes(node))

    def each_step(self, name: str) -> Counter[str]:
        """The actions of one step that do not depend on the data."""
        if name not in self.runs:
            return Counter()
        node = self.folded[name]
        if isinstance(node, ir.Dynamics):
            return Counter(neuron_updates=prod(node.shape))
        if isinstance(node, Weighted) and node.bias is not None:
            return Counter(bias_adds=int(np.count_nonzero(node.bias)) * prod(node.shape) // len(node.bias))
        return Counter() if name in self._absorbed else Counter(elementwise=self._elementwise(node))

    def without_spikes(self, name: str) -> Counter[str]:
        """The actions of one pass through the same layer in a non-spiking network."""
        node, counts = self.captured[name], self.each_step(name)
        del counts["neuron_updates"]
        if name in self.fan_outs:
            counts["mac"] = int(self.fan_outs[name].sum())
        elif isinstance(node, ir.MatMul):
            counts["mac"] = self._dense_step(node)
        elif name in self._absorbed:
            counts["elementwise"] = self._elementwise(node)
        return Counter() if isinstance(node, ir.Shift) else counts

    @cached_property
    def _absorbed(self) -> set[str]:
        """Sums of spikes that are never formed, because their addends go straight to the next weights."""
        graph = self.folded
        absorbed = {
            n.name for n in graph.nodes if isinstance(n, Wiring | Summing) and self.carries_spikes(n.name)
        }
        formed = [graph.output]
        for node in graph.nodes:
            if node.name not in absorbed and not isinstance(node, Weighted | ir.MatMul):
                formed += node.inputs
        while formed:
            if (name := formed.pop()) in absorbed:
                absorbed.remove(name)
                formed += graph[name].inputs
        return absorbed

    @cached_property
    def made_of_spikes(self) -> set[str]:
        """Nodes with no weights, potentials or analog data between them and spikes. They may be binary."""
        made = {name for name in self.runs if self.carries_spikes(name)}
        for node in self.folded.nodes:
            weighs = isinstance(node, Weighted | ir.MatMul | ir.Dynamics)
            if node.inputs and not weighs and made.issuperset(node.inputs):
                made.add(node.name)
        return made

    @cached_property
    def delayed(self) -> dict[str, np.ndarray]:
        """For each node that feeds delay lines once lowered, the elements that do."""
        masks: dict[str, np.ndarray] = {}
        for node in self.lowered.nodes:
            if isinstance(node, ir.Delay):
                used = np.True_ if node.used is None else node.used
                masks[node.inputs[0]] = masks.get(node.inputs[0], np.zeros(node.shape, bool)) | used
        return masks

    @cached_property
    def steps_ahead(self) -> np.ndarray:
        """By how many steps each layer must be ahead of the output."""
        known, lags = {node.name: node.lag for node in self.lowered.nodes}, dict[str, int]()
        for node in self.captured.nodes:
            inherited = max((lags.get(name, 0) for name in node.inputs), default=0) + look_ahead(node)
            lags[node.name] = known[node.name] - node.lag if node.name in known else inherited
        return self.lowered.latency - np.array(list(lags.values()))


def look_ahead(node: ir.Node) -> int:
    return max(0, *node.offsets) if isinstance(node, ir.Shift) else 0
