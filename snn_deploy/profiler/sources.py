"""Whose spikes reach each node of a graph. `sop` charges a layer at the firing rates of those sources.

A source makes spikes of its own: the input, a layer of neurons, a max pool or a product. Shifts, scales,
average pools and sums only pass them on.
"""

from collections import defaultdict
from collections.abc import Collection
from math import prod

import numpy as np
import torch

from snn_deploy import ir
from snn_deploy.profiler.tally import INPUT, Shares

EVERYWHERE = np.ones((), bool)

Reach = dict[str, np.ndarray]
"""By source, the elements of a node that it reaches."""


class SpikeSources:
    """Of the nodes that are `spiking`, those that are `passing` make no spikes of their own."""

    def __init__(self, graph: ir.Graph, spiking: Collection[str], passing: Collection[str]) -> None:
        self._graph = graph
        self._reach: dict[str, Reach] = {name: {name: EVERYWHERE} for name in spiking if name not in passing}
        for stage in graph.stages:
            nodes = [node for node in stage if node.name in passing]
            delays = sum(isinstance(node, ir.Delay) for node in nodes) if len(stage) > 1 else 0
            for node in nodes * (1 + delays):  # in a loop, a delay reads a later node
                self._reach[node.name] = self._passed_on(node)

    def shares(self, name: str) -> Shares:
        """A concatenation shares its elements out between the sources. Zeros take no share."""
        shape = self._graph[name].shape
        reach = {source: np.broadcast_to(mask, shape) for source, mask in self._reach[name].items()}
        reached = np.count_nonzero(np.logical_or.reduce(list(reach.values()))) if reach else 0
        return {source: np.count_nonzero(mask) / reached for source, mask in reach.items()}

    def origins(self, name: str, firing: Collection[str], seen: frozenset[str] = frozenset()) -> Shares:
        """The same, traced back to the layers that are `firing` and the input, for rates that are assumed.

        A max pool then has the rate of its input, and a product the mean of its two.
        """
        found = defaultdict[str, float](float)
        for source, share in self.shares(name).items():
            behind = [each for each in self._graph[source].inputs if each in self._reach and each not in seen]
            if source in firing or not behind:
                found[INPUT if source == self._graph.input.name else source] += share
                continue
            for each in behind:
                for origin, part in self.origins(each, firing, seen | {name}).items():
                    found[origin] += share * part / len(behind)
        return dict(found)

    def _passed_on(self, node: ir.Node) -> Reach:
        given = [self._reach.get(name, {}) for name in node.inputs]
        sources = dict.fromkeys(source for each in given for source in each)
        masks = {s: self._moved(node, [each.get(s, ~EVERYWHERE) for each in given]) for s in sources}
        return {source: EVERYWHERE if mask.all() else mask for source, mask in masks.items() if mask.any()}

    def _moved(self, node: ir.Node, masks: list[np.ndarray]) -> np.ndarray:
        shapes = self._graph.given_shapes(node)
        if isinstance(node, ir.Gather):
            pieces = [np.broadcast_to(mask, shape).ravel() for mask, shape in zip(masks, shapes, strict=True)]
            return np.concatenate([*pieces, [False]])[node.index]
        if isinstance(node, ir.Reshape | ir.AvgPool | ir.Reduce) and masks[0].size == prod(shapes[0]) > 1:
            x = torch.tensor(masks[0]).float().view(1, 1, *shapes[0])
            return node.evaluate(node.tensors(), [x])[0, 0].numpy() != 0
        return np.logical_or.reduce(np.broadcast_arrays(*masks))
