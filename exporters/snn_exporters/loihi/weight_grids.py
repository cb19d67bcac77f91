"""The grid that each layer of the graph was rounded to, though its weights were folded into projections."""

from collections.abc import Iterator, Mapping

import numpy as np

from snn_deploy import ir
from snn_deploy.integers import WeightGrid
from snn_exporters.loihi import fixed
from snn_exporters.loihi.circuit import Circuit, Host, Population, Role
from snn_exporters.loihi.rounding_errors import Scaling
from snn_exporters.loihi.rows import largest_by_row

Weighted = ir.Conv | ir.Linear


def weight_grids(
    graph: ir.Graph, exact: Circuit, scalings: Mapping[str, Scaling], input_scale: float
) -> Iterator[tuple[str, WeightGrid]]:
    """Where layers follow each other with no neuron between, the last stands for their product."""
    nodes = {each.name: each.node for each in exact.populations} | {Host.INPUT: graph.input.name}
    for population in exact.populations:
        if population.role is Role.LOGIC:
            continue
        scaling, end = scalings[population.name], graph[population.node]
        for layer in _nearest(graph, end.inputs if isinstance(end, ir.Stateful) else (end.name,), True):
            if not isinstance(layer, Weighted):
                continue
            sources = {node.name for node in _nearest(graph, layer.inputs, False)}
            parts = [
                (part.scaled(scaling.scale / (input_scale if part.source is Host.INPUT else 1)), exponent)
                for part, exponent in zip(population.projections, scaling.exponents, strict=True)
                if nodes.get(part.source) in sources
            ]
            if not parts:
                continue
            finest, coarsest = (2.0 ** pick(exponent for _, exponent in parts) for pick in (min, max))
            largest = np.max([largest_by_row(population, part) for part, _ in parts], axis=0)
            if (spans := _by_channel(largest / finest, layer, population)) is not None:
                yield layer.name, WeightGrid(spans, fixed.MAX_WEIGHT * coarsest / finest)


def _nearest(graph: ir.Graph, names: tuple[str, ...], stop_at_weights: bool) -> Iterator[ir.Node]:
    """Going back from `names`, the first neurons, inputs and perhaps weights that are met."""
    seen, waiting = set(names), list(names)
    while waiting:
        node = graph[waiting.pop()]
        if isinstance(node, ir.Neuron | ir.Input) or (stop_at_weights and isinstance(node, Weighted)):
            yield node
        else:
            waiting += sorted(set(node.inputs) - seen)
            seen.update(node.inputs)


def _by_channel(rows: np.ndarray, layer: Weighted, population: Population) -> np.ndarray | None:
    channels = len(layer.weight)
    if len(rows) % channels:
        return None
    if isinstance(layer, ir.Conv) or population.convolves:
        return np.asarray(rows.reshape(channels, -1).max(axis=1))
    return np.asarray(rows.reshape(-1, channels).max(axis=0))
