"""Version 1 exports hold no source layers, so these are worked out from the nodes.

Delays and gates become shifts again, and `valid` becomes biases. The metadata only says where to look.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.targets import FOLD, SequenceEngine
from snn_exporters.nir.reader.literal import LiteralGraph
from snn_exporters.nir.reader.metadata import NodeRole
from snn_exporters.nir.reader.taps import merge_taps


def is_plain(literal: LiteralGraph) -> bool:
    """Whether each node is a layer already."""
    helpers = any(origin.role or origin.lag for origin in literal.origins.values())
    return not (helpers or any(isinstance(node, ir.Valid) for node in literal.graph.nodes))


def restored(literal: LiteralGraph, sample: np.ndarray) -> ir.Graph:
    """`sample` is any batch of one sample."""
    return merge_taps(FOLD.run(_Restoration(literal, SequenceEngine(literal.graph), sample).graph()))


class _Restoration:
    """Goes through the file's nodes in order, and gives each the layer that its role stands for.

    What comes from `valid` alone is the same for every sample, so one run shows the biases and the gates.
    """

    def __init__(self, literal: LiteralGraph, engine: SequenceEngine, sample: np.ndarray) -> None:
        self._file, self._origins = literal.graph, literal.origins
        self._names = ir.Names(node.name for node in self._file.nodes)
        self._nodes: dict[str, ir.Node] = {}
        self._shifts: dict[tuple[str, int], str] = {}
        self._timing: dict[str, tuple[str, int]] = {}  # what stands for a node, and when its step 0 comes
        self._from_valid = {node.name for node in self._file.nodes if isinstance(node, ir.Valid)}
        for node in self._file.nodes:
            if node.inputs and self._from_valid.issuperset(node.inputs):
                self._from_valid.add(node.name)
        self._constants: dict[str, np.ndarray] = {}
        with torch.no_grad():
            engine.run(torch.tensor(sample), observe=self._note_constant)

    def _note_constant(self, node: ir.Node, inputs: Sequence[Tensor], output: Tensor) -> None:
        terms = [x for name, x in zip(node.inputs, inputs, strict=True) if name in self._from_valid]
        if terms and node.name not in self._from_valid:
            total = sum(terms[1:], terms[0])[self._origins[node.name].lag :][: self._file.steps, 0]
            self._constants[node.name] = ir.per_element(total.numpy(), total.shape)

    def graph(self) -> ir.Graph:
        looped = {node.name for stage in self._file.stages if len(stage) > 1 for node in stage}
        closing = []
        for node in (node for node in self._file.nodes if node.name not in self._from_valid):
            lag = self._origins[node.name].lag
            if isinstance(node, ir.Delay) and node.name in looped:
                closing.append(node)
                self._timing[node.name] = (self._keep(node), lag)
            elif isinstance(node, ir.Delay):
                source, start = self._timing[node.inputs[0]]
                self._timing[node.name] = (source, start + node.steps)
            else:
                self._timing[node.name] = (self._restore(node), lag)
        for delay in closing:
            self._keep(replace(delay, inputs=self._inputs(delay)))
        output = self._timing[self._file.output][0]
        return replace(self._file, nodes=ir.reachable(tuple(self._nodes.values()), output), output=output)

    def _restore(self, node: ir.Node) -> str:
        role, inputs = self._origins[node.name].role, self._inputs(node)
        node = replace(node, inputs=inputs, lag=0)
        source = self._nodes[inputs[0]] if inputs else None
        common: dict[str, Any] = {"name": node.name, "path": node.path, "shape": node.shape}
        match node, role, source:
            case ir.Add(), _, _:
                return self._sum(node, role)
            case ir.Neuron(), NodeRole.GATE, _:
                return self._gated(node)
            case ir.Neuron(), NodeRole.MAX, ir.AvgPool() as pool:
                node = ir.MaxPool(
                    **common, inputs=pool.inputs, kernel=pool.kernel, stride=pool.stride, padding=pool.padding
                )
            case ir.Neuron(), NodeRole.AND, ir.Add(inputs=(_, _) as pair):
                node = ir.Product(**common, inputs=pair)
            case ir.Conv() | ir.Linear() as layer, NodeRole.WIRING, ir.Node(shape=shape):
                node = ir.Gather(**common, inputs=inputs, index=_routes(layer, shape))
            case ir.Conv() as conv, NodeRole.POOL, _:
                node = _as_pool(conv, common) or node
            case ir.Conv() | ir.Linear() as layer, NodeRole.SCALE, _:
                per_channel = (1, -1, *[1] * (len(node.shape) - 1))
                scale = layer.weight.diagonal().reshape(per_channel).copy()
                offset = np.zeros_like(scale) if layer.bias is None else layer.bias.reshape(per_channel)
                node = ir.Affine(**common, inputs=inputs, scale=scale, offset=offset)
            case ir.Reshape(), _, ir.Node(shape=shape) if shape == node.shape:
                return inputs[0]
        return self._keep(node)

    def _inputs(self, node: ir.Node) -> tuple[str, ...]:
        lag = self._origins[node.name].lag
        timings = (self._timing[name] for name in node.inputs if name not in self._from_valid)
        return tuple(self._shifted(source, lag - start, node.path) for source, start in timings)

    def _shifted(self, source: str, offset: int, path: str) -> str:
        if offset and (source, offset) not in self._shifts:
            shape, name = self._nodes[source].shape, self._names.fresh(f"{source}.shift")
            weights = ir.per_element(1, shape)[None]
            shift = ir.Shift(
                name=name, path=path, shape=shape, inputs=(source,), offsets=(offset,), weights=weights
            )
            self._shifts[source, offset] = self._keep(shift)
        return self._shifts[source, offset] if offset else source

    def _sum(self, node: ir.Node, role: NodeRole | None) -> str:
        total = node.inputs[0] if len(node.inputs) == 1 else self._keep(self._concatenated(node) or node)
        if node.name not in self._constants or role is NodeRole.GATE:
            return total
        one, bias = ir.per_element(1, node.shape)[None], self._constants[node.name]
        name = self._names.fresh(f"{node.name}.bias")
        return self._keep(
            ir.Affine(name=name, path=node.path, shape=node.shape, inputs=(total,), scale=one, offset=bias)
        )

    def _concatenated(self, node: ir.Node) -> ir.Gather | None:
        """A sum of gathers that fill different places is one gather."""
        index = np.full(node.shape, -1)
        inputs: tuple[str, ...] = ()
        for part in map(self._nodes.__getitem__, node.inputs):
            if not isinstance(part, ir.Gather) or ((part.index >= 0) & (index >= 0)).any():
                return None
            before = sum(prod(self._nodes[name].shape) for name in inputs)
            index, inputs = np.where(part.index >= 0, part.index + before, index), (*inputs, *part.inputs)
        return ir.Gather(name=node.name, path=node.path, shape=node.shape, inputs=inputs, index=index)

    def _gated(self, gate: ir.Neuron) -> str:
        """The gate's input, if its shift already pads where the gate is shut; else shifts that cut it."""
        steps, [total] = self._file.steps, self._file[gate.name].inputs
        passes = (1 + self._constants[total] > gate.threshold).any(axis=tuple(range(1, len(gate.shape) + 1)))
        first, last = np.flatnonzero(np.broadcast_to(passes, steps))[[0, -1]].tolist()
        source, offset = self._nodes[gate.inputs[0]], 0
        if isinstance(source, ir.Shift):
            [offset], source = source.offsets, self._nodes[source.inputs[0]]
        head = first if first > max(-offset, 0) else 0
        tail = steps - 1 - last if steps - 1 - last > max(offset, 0) else 0
        name = source.name
        # A step that is shifted beyond an end of the sample comes back as zero.
        moves = (offset + head, -head - tail, tail) if head else (offset - tail, tail)
        for move in moves:
            name = self._shifted(name, move, gate.path)
        return name

    def _keep(self, node: ir.Node) -> str:
        self._nodes[node.name] = node
        return node.name


def _as_pool(conv: ir.Conv, common: dict[str, Any]) -> ir.AvgPool | None:
    """The zeros around the ones of the kernel stand for less padding."""
    ones = np.argwhere(conv.weight[0, 0])
    margins = np.stack([ones[0], np.array(conv.weight.shape[2:]) - 1 - ones[-1]], axis=1)
    padding = np.array(conv.padding) - margins
    if (padding < 0).any():
        return None
    return ir.AvgPool(
        **common,
        inputs=conv.inputs,
        kernel=tuple((ones[-1] - ones[0] + 1).tolist()),
        stride=conv.stride,
        padding=tuple(map(tuple, padding.tolist())),
        divisor=ir.per_element(1, conv.shape),
    )


def _routes(node: ir.Conv | ir.Linear, given: ir.Shape) -> np.ndarray:
    """Which input element each output element of a layer of zeros and ones copies, or -1."""
    labels = torch.arange(1, prod(given) + 1, dtype=torch.float64).view(1, 1, *given)
    moved = node.evaluate({"weight": torch.tensor(node.weight, dtype=torch.float64)}, [labels])
    return moved[0, 0].round().long().numpy() - 1
