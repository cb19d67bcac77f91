"""Turn a graph into a circuit: all that lies between two neurons becomes the synapses between them."""

from dataclasses import replace
from itertools import chain
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from snn_deploy import ir
from snn_deploy.targets import Blocker, Refusal
from snn_exporters.loihi.circuit import Circuit
from snn_exporters.loihi.lowering.populations import PopulationFinder
from snn_exporters.loihi.lowering.projections import connected
from snn_exporters.loihi.lowering.schedule import scheduled
from snn_exporters.synapses.maps import Inexpressible

LARGE = 2**24  # multiplications a step


class PartialCircuit(NamedTuple):
    """The circuit without the layers that stand in the way, and those layers."""

    circuit: Circuit
    blockers: tuple[Blocker, ...]


# Three targets ask for blockers, and then one of them writes.
_lowered: WeakKeyDictionary[ir.Graph, dict[bool, PartialCircuit]] = WeakKeyDictionary()
_thin: WeakKeyDictionary[ir.Graph, ir.Graph | None] = WeakKeyDictionary()


def to_circuit(graph: ir.Graph, generate: bool = False) -> Circuit:
    """It gives the graph's spikes and output, except for the order of summation.

    With `generate`, a graph that stock processes cannot hold gets cells and instant synapses.
    """
    circuit, blockers = partial_circuit(graph, generate)
    if blockers:
        raise Refusal("run in Lava", list(blockers))
    return circuit


def outline_circuit(graph: ir.Graph, generate: bool = False) -> PartialCircuit:
    """For finding blockers: where the synapses would take gigabytes, most are left out."""
    if graph not in _thin:
        _thin[graph] = _thinned(graph)
    return partial_circuit(_thin[graph] or graph, generate)


def partial_circuit(graph: ir.Graph, generate: bool = False) -> PartialCircuit:
    """With all of its synapses, so that one too large to hold is among the blockers."""
    generate = generate and bool(outline_circuit(graph).blockers or partial_circuit(graph).blockers)
    known = _lowered.setdefault(graph, {})
    if generate not in known:
        known[generate] = _lower(graph, generate)
    return known[generate]


def _lower(graph: ir.Graph, generate: bool) -> PartialCircuit:
    found = PopulationFinder(graph, generate)
    blockers = found.blockers
    terms = {  # less those from a population that was refused
        name: [
            [term for term in port if not isinstance(term.source, str) or term.source in found.terms]
            for port in ports
        ]
        for name, ports in found.terms.items()
    }
    stages = ir.stages_of({name: [term.source for term in chain(*ports)] for name, ports in terms.items()})
    loops = {name: set(stage) for stage in stages for name in stage}
    populations = []
    for population in found.populations:
        try:
            population = connected(population, terms[population.name], loops[population.name], found.steps)
        except Inexpressible as reason:
            blockers.append(Blocker(population.path, str(reason)))
        populations.append(population)
    unscheduled = Circuit(
        populations=tuple(populations),
        output=found.output,
        steps=found.steps,
        input_levels=found.input_levels,
    )
    circuit, untimely = scheduled(unscheduled, generate)
    return PartialCircuit(circuit, (*blockers, *untimely))


def _thinned(graph: ir.Graph) -> ir.Graph | None:
    """The graph with one weight for each output, if its layers could unfold into large matrices."""
    layers = [node for node in graph.nodes if isinstance(node, ir.Conv | ir.Linear)]
    size = sum(node.dense_operations(graph.given_shapes(node)) for node in layers)
    if size <= LARGE or not any(map(_unfolds, graph.nodes)):
        return None
    thin = {node.name: replace(node, weight=_largest_of_each_row(node.weight)) for node in layers}
    return graph.with_nodes(thin.get(node.name, node) for node in graph.nodes)


def _unfolds(node: ir.Node) -> bool:
    """Whether it can leave shared weights without the form of a 2-D convolution."""
    return isinstance(node, ir.Gather | ir.Conv3d) or (isinstance(node, ir.Linear) and len(node.shape) > 1)


def _largest_of_each_row(weight: np.ndarray) -> np.ndarray:
    rows = weight.reshape(len(weight), -1)
    kept, places = np.zeros_like(rows), (np.arange(len(rows)), abs(rows).argmax(axis=1))
    kept[places] = rows[places]
    return kept.reshape(weight.shape)
