"""From rolled layers to the nodes of a graph."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

import networkx as nx
import numpy as np

from snn_deploy import ir
from snn_deploy.frontends.pytorch.failures import Blocked
from snn_deploy.frontends.pytorch.neurons.formulas import CellBody
from snn_deploy.frontends.pytorch.neurons.linear import Weight, is_zero, same, simplest
from snn_deploy.frontends.pytorch.rolling.alignment import LayerTap, LifParameters, RolledLayer, TapSum
from snn_deploy.frontends.pytorch.tracing.program import UNNAMED

Weights = dict[int, dict[int, Weight]]  # by offset, then by step


@dataclass(frozen=True)
class _Placed:
    """`node`'s elements, of which `index` picks one for each of the result's, or none with -1."""

    node: ir.Node
    index: np.ndarray


class Assembler:
    def __init__(self, source: RolledLayer, output: RolledLayer, steps: int) -> None:
        self.nodes: list[ir.Node] = []
        self.made: dict[RolledLayer, ir.Node] = {}
        self._steps = steps
        self._names = ir.Names()
        self._feedback: list[tuple[int, RolledLayer]] = []
        wiring = _wiring(output)
        if source not in wiring:
            raise Blocked(output.path, "returns something that does not depend on its input.")
        self._loop = {
            layer: n for n, loop in enumerate(nx.strongly_connected_components(wiring)) for layer in loop
        }
        wiring.remove_edges_from(
            [(a, b) for a, b, past in wiring.edges(data="past") if past and self._in_loop(a, b)]
        )
        if not nx.is_directed_acyclic_graph(wiring):
            raise Blocked(nx.find_cycle(wiring)[0][0].path, "")
        for layer in nx.lexicographical_topological_sort(wiring, key=lambda layer: layer.order):
            self.made[layer] = self._layer(layer)
        for position, layer in self._feedback:
            delay = self.nodes[position]
            self.nodes[position] = replace(
                delay, inputs=(self._reshaped(self.made[layer], delay.shape).name,)
            )

    def _in_loop(self, source: RolledLayer, reader: RolledLayer) -> bool:
        return self._loop[source] == self._loop[reader]

    def _add(
        self, node: ir.Node, path: str, role: str, inputs: Sequence[ir.Node], shape: ir.Shape = ()
    ) -> ir.Node:
        """Give `node` its place in the graph. By default it has the shape of its first input."""
        name = self._names.fresh(f"{path}.{role}" if role else path)
        sources = tuple(source.name for source in inputs)
        self.nodes.append(replace(node, name=name, path=path, shape=shape or inputs[0].shape, inputs=sources))
        return self.nodes[-1]

    def _layer(self, layer: RolledLayer) -> ir.Node:
        if isinstance(layer.parameters, ir.Conv | ir.Conv3d):
            _absorb_padding(layer, layer.parameters)
        shapes = layer.operand_shapes or [self._inherited_shape(layer)] * len(layer.operands)
        inputs = [
            self._mix(tap_sum, shape, layer) for tap_sum, shape in zip(layer.operands, shapes, strict=True)
        ]
        if layer.kind is None:
            return inputs[0]
        shape = layer.shape if layer.operand_shapes or not inputs else shapes[0]
        match layer.parameters:
            case LifParameters() as lif:
                node = _lif_node(lif, shape, fires=layer.kind is ir.Neuron)
            case CellBody() as body:
                node = self._formula_node(body, shape, stateful=layer.kind is ir.Cell)
            case given:
                node = given or layer.kind(**UNNAMED)
        return self._add(node, layer.path, "", inputs, shape)

    def _formula_node(self, body: CellBody, shape: ir.Shape, stateful: bool) -> ir.Node:
        constants = {
            name: _stacked(
                values + values[-1:] * (self._steps - len(values)) if values[1:] else values, shape
            )
            for name, values in body.constants.items()
        }
        formula = ir.Formula(
            arguments=tuple(body.inputs),
            constants=constants,
            instructions=tuple(body.instructions),
            result=body.result,
        )
        if not stateful:
            return ir.Elementwise(**UNNAMED, formula=formula)
        initial = {name: _per_element(values, shape) for name, values in body.initial.items()}
        return ir.Cell(**UNNAMED, formula=formula, initial=initial, updates=body.updates)

    def _inherited_shape(self, layer: RolledLayer) -> ir.Shape:
        sources = (tap.layer for tap_sum in layer.operands for tap in tap_sum.taps if tap.identity)
        return next((self.made[source].shape for source in sources if source in self.made), layer.shape)

    def _mix(self, tap_sum: TapSum, shape: ir.Shape, reader: RolledLayer) -> ir.Node:
        if not tap_sum.taps:
            zeros = ir.Gather(**UNNAMED, index=np.full(shape, -1))
            nothing = self._add(zeros, reader.path, "zeros", self.nodes[:1], shape)
            return self._affine(nothing, dict.fromkeys(range(self._steps), 1.0), tap_sum.constants, reader)
        feeds = [feed for tap in tap_sum.taps for feed in self._feeds(tap, shape, reader, tap_sum.moved_by)]
        tap, source, weights = feeds[0]
        only_rescales = len(feeds) == 1 and tap.identity and set(weights) == {0}
        if only_rescales:
            return self._reshaped(self._affine(source, weights[0], tap_sum.constants, reader), shape)
        parts, gathered = [], []
        for tap, source, weights in feeds:
            if tap.identity:
                parts.append(self._reshaped(self._weighted(source, weights, reader, tap_sum.moved_by), shape))
                continue
            index = tap.index.array() if tap.support is None else np.where(tap.support, tap.index.array(), -1)
            if (at_source := _at_source(weights, index, prod(source.shape))) is not None:
                gathered.append(_Placed(self._weighted(source, at_source, reader, tap_sum.moved_by), index))
            else:
                [moved] = self._gather([_Placed(source, index)], shape, reader.path)
                parts.append(self._weighted(moved, weights, reader, tap_sum.moved_by))
        total = self._sum(
            parts + self._gather(gathered, shape, reader.path), reader.path, "sum" if reader.kind else "add"
        )
        return self._affine(total, dict.fromkeys(range(self._steps), 1.0), tap_sum.constants, reader)

    def _feeds(
        self, tap: LayerTap, shape: ir.Shape, reader: RolledLayer, moved_by: str
    ) -> list[tuple[LayerTap, ir.Node, Weights]]:
        """Inside a recurrent loop, the past is read through delays."""
        if not self._in_loop(tap.layer, reader):
            return [(tap, self.made[tap.layer], tap.weights)]
        if max(tap.weights) > 0:
            raise Blocked(moved_by, "looks ahead inside a recurrent loop; no delay line can hold that.")
        feeds = []
        for offset, by_step in tap.weights.items():
            if offset == 0:
                source = self.made[tap.layer]
            else:
                self._feedback.append((len(self.nodes), tap.layer))
                delayed = shape if tap.identity else tap.layer.shape
                source = self._add(ir.Delay(**UNNAMED, steps=-offset), reader.path, "feedback", [], delayed)
                by_step = dict.fromkeys(range(-offset), next(iter(by_step.values()))) | by_step
            feeds.append((tap, source, {0: by_step}))
        return feeds

    def _weighted(self, source: ir.Node, weights: Weights, reader: RolledLayer, moved_by: str) -> ir.Node:
        if set(weights) == {0}:
            return self._affine(source, weights[0], [0.0], replace(reader, batch_norm=False))
        offsets = sorted(weights)
        steady = [_steady([weights[k].get(t, 0.0) for t in self._steps_reaching(k)]) for k in offsets]
        if all(len(values) == 1 for values in steady):
            return self._shift(source, offsets, [values[0] for values in steady], moved_by)
        parts = []
        for offset in offsets:
            moved = self._shift(source, [offset], [1.0], moved_by) if offset else source
            parts.append(self._weighted(moved, {0: weights[offset]}, reader, moved_by))
        return self._sum(parts, moved_by, "sum")

    def _shift(self, source: ir.Node, offsets: list[int], weights: list[Weight], path: str) -> ir.Node:
        shift = ir.Shift(**UNNAMED, offsets=tuple(offsets), weights=_stacked(weights, source.shape))
        return self._add(shift, path, "", [source])

    def _steps_reaching(self, offset: int) -> range:
        return range(max(0, -offset), min(self._steps, self._steps - offset))

    def _affine(
        self, source: ir.Node, scales: dict[int, Weight], offsets: list[Weight], reader: RolledLayer
    ) -> ir.Node:
        scale, offset = _steady([scales.get(t, 0.0) for t in range(self._steps)]), _steady(offsets)
        changes_nothing = len(scale) == 1 and same(scale[0], 1.0) and all(map(is_zero, offset))
        if changes_nothing and not reader.batch_norm:
            return source
        scales_of, offsets_of = _stacked(scale, source.shape), _stacked(offset, source.shape)
        affine = ir.Affine(**UNNAMED, scale=scales_of, offset=offsets_of, batch_norm=reader.batch_norm)
        return self._add(affine, reader.path, "" if reader.batch_norm else "scale", [source])

    def _gather(self, pieces: list[_Placed], shape: ir.Shape, path: str) -> list[ir.Node]:
        """Pieces that do not overlap, as in a concatenation, share a node."""
        nodes = []
        while pieces:
            index, left, start = np.full(prod(shape), -1), [], 0
            inputs: list[ir.Node] = []
            for piece in pieces:
                if ((index >= 0) & (piece.index >= 0)).any():
                    left.append(piece)
                    continue
                index = np.where(piece.index >= 0, piece.index + start, index)
                start += prod(piece.node.shape)
                inputs.append(piece.node)
            gather = ir.Gather(**UNNAMED, index=index.reshape(shape))
            nodes.append(self._add(gather, path, "gather", inputs, shape))
            pieces = left
        return nodes

    def _sum(self, parts: list[ir.Node], path: str, role: str) -> ir.Node:
        return parts[0] if len(parts) == 1 else self._add(ir.Add(**UNNAMED), path, role, parts)

    def _reshaped(self, node: ir.Node, shape: ir.Shape) -> ir.Node:
        if node.shape == shape:
            return node
        return self._add(ir.Reshape(**UNNAMED), node.path, "reshape", [node], shape)


def _wiring(output: RolledLayer) -> nx.DiGraph:
    """An edge is `past` if the reader needs only earlier steps of the source."""
    wiring, waiting = nx.DiGraph(), [output]
    wiring.add_node(output)
    while waiting:
        reader = waiting.pop()
        for tap in (tap for tap_sum in reader.operands for tap in tap_sum.taps):
            if tap.layer not in wiring:
                waiting.append(tap.layer)
            so_far = wiring.get_edge_data(tap.layer, reader, {"past": True})["past"]
            wiring.add_edge(tap.layer, reader, past=so_far and 0 not in tap.weights)
    return wiring


def _steady(weights: list[Weight]) -> list[Weight]:
    return weights[:1] if all(same(weights[0], weight) for weight in weights[1:]) else weights


def _per_element(weight: Weight, shape: ir.Shape) -> np.ndarray:
    values = ir.per_element(weight if isinstance(weight, float) else weight.reshape(shape), shape)
    return values + np.float32(0)  # -0.0 becomes 0.0


def _lif_node(lif: LifParameters, shape: ir.Shape, fires: bool) -> ir.Node:
    decay, gain = _per_element(lif.decay, shape), _per_element(lif.gain, shape)
    synapse_decay = None if lif.synapse_decay is None else _per_element(lif.synapse_decay, shape)
    if not fires:
        return ir.Integrator(**UNNAMED, decay=decay, gain=gain, synapse_decay=synapse_decay)
    return ir.Neuron(
        **UNNAMED,
        decay=decay,
        gain=gain,
        synapse_decay=synapse_decay,
        threshold=_per_element(lif.threshold, shape),
        inclusive=lif.inclusive,
        reset=lif.reset,
        reset_value=_per_element(lif.reset_value, shape),
    )


def _stacked(weights: list[Weight], shape: ir.Shape) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*(_per_element(weight, shape) for weight in weights)))


def _at_source(weights: Weights, index: np.ndarray, size: int) -> Weights | None:
    """The same weights, applied before the elements move, where they still line up with channels."""
    used = index >= 0
    moved: Weights = {offset: {} for offset in weights}
    for offset, by_step in weights.items():
        for step, weight in by_step.items():
            values = weight if isinstance(weight, float) else simplest(weight[used])
            if not isinstance(values, float):
                spread = np.zeros(size)
                spread[index[used]] = values
                if not np.array_equal(spread[index[used]], values):
                    return None
                values = spread
            moved[offset][step] = values
    return moved


def _absorb_padding(layer: RolledLayer, conv: ir.Conv | ir.Conv3d) -> None:
    """Zeros that the model put round a convolution's input become the convolution's padding."""
    assert layer.operand_shapes
    [tap_sum], [shape] = layer.operands, layer.operand_shapes
    supports = [tap.support for tap in tap_sum.taps if tap.support is not None and not tap.identity]
    if not supports or len(supports) < len(tap_sum.taps) or not all(map(is_zero, tap_sum.constants)):
        return
    filled = np.argwhere(np.any(supports, axis=0).reshape(shape))[:, 1:]
    spans = list(zip(filled.min(axis=0).tolist(), (filled.max(axis=0) + 1).tolist(), strict=True))
    kept = np.arange(prod(shape)).reshape(shape)[:, *(slice(*span) for span in spans)]
    padding = tuple(
        (before + start, after + size - stop)
        for (before, after), (start, stop), size in zip(conv.padding, spans, shape[1:], strict=True)
    )
    layer.parameters = replace(conv, padding=padding)
    layer.operands, layer.operand_shapes = [tap_sum.selected(kept.ravel())], [kept.shape]
