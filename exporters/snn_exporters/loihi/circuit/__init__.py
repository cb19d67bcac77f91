"""Turn a graph into a circuit: all that lies between two neurons becomes the synapses between them."""

from weakref import WeakKeyDictionary

from snn_deploy import ir
from snn_deploy.errors import Blocker, Refusal
from snn_deploy.ir.order import stages_of
from snn_exporters.loihi.circuit.populations import Survey
from snn_exporters.loihi.circuit.projections import connected
from snn_exporters.loihi.circuit.schedule import scheduled
from snn_exporters.loihi.form import Circuit
from snn_exporters.synapses.maps import Inexpressible
from snn_exporters.synapses.thinning import thinned

# Three targets ask for blockers, and then one of them writes.
_known: WeakKeyDictionary[ir.Graph, tuple[Circuit, list[Blocker]]] = WeakKeyDictionary()
_outlines: WeakKeyDictionary[ir.Graph, tuple[Circuit, list[Blocker]]] = WeakKeyDictionary()


def to_circuit(graph: ir.Graph) -> Circuit:
    """Ensures a circuit that gives the graph's spikes and output, but for the order of summation."""
    circuit, blockers = draft_circuit(graph)
    if blockers:
        raise Refusal("run in Lava", blockers)
    return circuit


def outline_circuit(graph: ir.Graph) -> tuple[Circuit, list[Blocker]]:
    """As `draft_circuit`, for blockers alone: where the synapses would take gigabytes, most are left out."""
    if graph not in _outlines:
        _outlines[graph] = _drafted(sketch) if (sketch := thinned(graph)) else draft_circuit(graph)
    circuit, blockers = _outlines[graph]
    return circuit, list(blockers)


def draft_circuit(graph: ir.Graph) -> tuple[Circuit, list[Blocker]]:
    """The layers that stand in the way, and the circuit without them."""
    if graph not in _known:
        _known[graph] = _drafted(graph)
    circuit, blockers = _known[graph]
    return circuit, list(blockers)


def _drafted(graph: ir.Graph) -> tuple[Circuit, list[Blocker]]:
    survey = Survey(graph)
    blockers = survey.blockers
    terms = {
        name: [term for term in given if not isinstance(term.source, str) or term.source in survey.terms]
        for name, given in survey.terms.items()
    }
    stages = stages_of({name: [term.source for term in given] for name, given in terms.items()})
    loops = {name: set(stage) for stage in stages for name in stage}
    populations = []
    for population in survey.populations:
        try:
            population = connected(population, terms[population.name], loops[population.name], survey.steps)
        except Inexpressible as reason:
            blockers.append(Blocker(population.path, str(reason)))
        populations.append(population)
    circuit, untimely = scheduled(
        Circuit(
            populations=tuple(populations),
            output=survey.output,
            steps=survey.steps,
            input_levels=survey.input_levels,
        )
    )
    return circuit, blockers + untimely
