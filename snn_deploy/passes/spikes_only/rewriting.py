"""Replace each layer that is neither linear nor a LIF neuron, where thresholds can stand for it."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from math import prod

from snn_deploy import ir
from snn_deploy.ir.validity import MAX_NODES
from snn_deploy.messages.errors import Blocker, Refusal
from snn_deploy.passes.pipeline import Condition, Pass
from snn_deploy.passes.spikes_only import thermometer
from snn_deploy.passes.spikes_only.builder import CellOutput, Limits, Operand, ThresholdBuilder, Unbuildable
from snn_deploy.passes.spikes_only.formulas import FormulaBuilder
from snn_deploy.passes.spikes_only.levels import GraphLevels


@dataclass(frozen=True)
class Rewritten:
    """A layer that thresholds cannot stand for is still in `graph`, and its name is in `refused`.

    Each reason continues the layer's path. `levels` are those of the graph that was given.
    """

    graph: ir.Graph
    refused: Mapping[str, str]
    levels: GraphLevels

    @property
    def blockers(self) -> list[Blocker]:
        return [Blocker(self.graph[name].path, reason) for name, reason in self.refused.items()]


@dataclass(frozen=True, kw_only=True)
class SpikesOnly(Limits):
    """Builds `MaxPool`, `Product`, `Elementwise`, `Cell`, and a `Reduce` that is no sum.

    They become `LogicNeuron`s and linear nodes, of which the last has the layer's name. A cell also takes
    delays, a `Neuron` for a hard reset, and a `CellOutput` as that last node.
    """

    @property
    def as_pass(self) -> Pass:
        only_spikes = Condition("only neurons and linear layers are left", _non_linear)
        return Pass("spikes only", self._whole_graph, ensures=(only_spikes,))

    def rewrite(self, graph: ir.Graph, keep: Collection[str] = ()) -> Rewritten:
        """The nodes named in `keep` stay as they are, and are not refused."""
        levels, names = GraphLevels(graph, self.whole_numbers), ir.Names(node.name for node in graph.nodes)
        parts: dict[str, list[ir.Node]] = {}
        refused, size = {}, len(graph.nodes)
        for layer in (node for node in _non_linear(graph) if node.name not in keep):
            try:
                nodes = _built(ThresholdBuilder(graph, layer, names, self), levels)
                if size + len(nodes) > MAX_NODES:
                    raise Unbuildable(f"takes the network past {MAX_NODES:,} nodes with its thresholds.")
                parts[layer.name], size = nodes, size + len(nodes)
            except Unbuildable as reason:
                refused[layer.name] = str(reason)
        if parts:
            nodes = [part for node in graph.nodes for part in parts.get(node.name, [node])]
            graph = replace(graph, nodes=tuple(nodes))
        return Rewritten(graph, refused, levels)

    def _whole_graph(self, graph: ir.Graph) -> ir.Graph:
        rewritten = self.rewrite(graph)
        if rewritten.refused:
            raise Refusal("be built from thresholds", rewritten.blockers)
        return rewritten.graph


def _non_linear(graph: ir.Graph) -> Iterator[ir.Node]:
    for node in graph.nodes:
        match node:
            case CellOutput() | ir.Reduce(reduction=ir.Reduction.SUM):
                pass
            case ir.MaxPool() | ir.Reduce() | ir.Product() | ir.Elementwise() | ir.Cell():
                yield node


def _built(builder: ThresholdBuilder, levels: GraphLevels) -> list[ir.Node]:
    layer, value = builder.layer, _output(builder, levels)
    if isinstance(layer, ir.Cell):
        identity = ir.Formula(arguments=("x",), constants={}, instructions=(), result="x")
        stateless = {"formula": identity, "initial": {}, "updates": {}}
        interval = builder.graph.bounds[layer.name]
        builder.add(CellOutput, [value], layer.shape, name=layer.name, interval=interval, **stateless)
    else:
        builder.add(ir.Reshape, [value], layer.shape, name=layer.name)
    return builder.nodes


def _output(builder: ThresholdBuilder, levels: GraphLevels) -> Operand:
    layer, inputs = builder.layer, builder.layer.inputs
    if isinstance(layer, ir.Cell | ir.Elementwise):
        return FormulaBuilder(builder, layer, levels).output()
    if isinstance(layer, ir.Product):
        return thermometer.product(builder, [*map(builder.given, inputs)], [*map(levels.of, inputs)])
    assert isinstance(layer, ir.MaxPool | ir.Reduce)
    if scale := _scale_to_put_behind(builder.graph, layer):
        inputs = scale.inputs
    value = thermometer.extreme(builder, layer, builder.given(inputs[0]), levels.of(inputs[0]))
    if scale:
        return builder.add(ir.Affine, [value], layer.shape, scale=scale.scale, offset=scale.offset)
    return value


def _scale_to_put_behind(graph: ir.Graph, pool: ir.Node) -> ir.Affine | None:
    """A batch norm of spikes has many levels, where they have two. It can follow the pool if it rises."""
    node = graph[pool.inputs[0]]
    if not (isinstance(pool, ir.MaxPool) and isinstance(node, ir.Affine)) or graph.bounds[node.name].binary:
        return None
    by_channel = prod(node.scale.shape[2:] + node.offset.shape[2:]) == 1
    return node if by_channel and node.scale.min() >= 0 else None
