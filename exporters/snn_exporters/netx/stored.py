"""A graph that remembers the integers that it was read from, and those integers as its circuit."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from snn_deploy import ir
from snn_deploy.integers import QuantisedLayer, Rounding, calibrate, compare_layers
from snn_deploy.targets import DeployError, samples_to_keep
from snn_exporters.loihi.circuit import Host, Kernel, Population, Projection, Role
from snn_exporters.loihi.engine import Activity, FixedEngine
from snn_exporters.loihi.fixed import DECAY_UNIT, MAX_INPUT, MAX_WEIGHT, MAX_WEIGHT_EXPONENT, STATE_SHIFT, Lif
from snn_exporters.loihi.float_engine import FloatProjection
from snn_exporters.loihi.lowering import to_circuit
from snn_exporters.loihi.network import LoihiNetwork

COMPARED = 16  # samples
FLOAT_ERROR = 0.02  # of a step: the two scales were applied in float32, and a threshold may have a margin


@dataclass(frozen=True, kw_only=True, eq=False)
class StoredGraph(ir.Graph):
    """Its weights are the file's, but for the two scales. `lifs` are the file's neurons, by node.

    With `whole_input` the file has no scale for its input, so the data must be whole numbers.
    """

    lifs: Mapping[str, Lif] = field(repr=False)
    input_scale: float = 1.0
    input_limit: int = MAX_INPUT
    output_scale: float = 1.0
    whole_input: bool = False

    @property
    def stores_integers(self) -> bool:
        return True

    def stored_integers(self, samples: np.ndarray) -> "StoredNetwork | None":
        with suppress(DeployError):
            return stored_network(self, samples)
        return None


@dataclass(frozen=True, kw_only=True, eq=False)
class StoredNetwork(LoihiNetwork):
    graph: StoredGraph
    original: bool = True

    def roundings(self, batch: np.ndarray, spikes: ir.Spikes) -> Iterator[Rounding]:
        """Nothing was rounded, so each parameter of the graph must be the file's."""
        for exact in to_circuit(self.graph).populations:
            lif, scale = self.neurons[exact.name], _scale(self.graph, exact)
            clocked = [FloatProjection(part) for part in exact.projections if part.source is Host.CLOCK]
            bias = exact.bias + sum(wires(np.ones((1, 1, 1)), range(1)).ravel() for wires in clocked)
            pairs = [
                ("bias", lif.bias_mant, bias * scale),
                ("decay", lif.dv, (1 - exact.decay) * DECAY_UNIT),
                ("synaptic decay", lif.du + 1, (1 - exact.synapse_decay) * DECAY_UNIT),
                *(("weight", np.rint(weights), weights) for _, weights in _weights(self.graph, exact)),
            ]
            if exact.role is Role.NEURON:
                pairs.append(("threshold", lif.vth, exact.threshold))
            for quantity, stored, given in pairs:
                yield Rounding(exact.node, quantity, stored, given, FLOAT_ERROR)


def stored_network(graph: StoredGraph, samples: np.ndarray) -> StoredNetwork:
    """Nothing is calibrated. The `samples` measure how far each layer of the graph is from the integers."""
    if graph.whole_input and not np.array_equal(samples, np.rint(samples)):
        raise DeployError(
            "this NetX file has no input layer to encode fractions, so its integers take only spikes or "
            "whole numbers; encode the data as in training, or use --precision float"
        )
    exact = to_circuit(graph)
    if any(each.name not in graph.lifs for each in exact.populations):
        raise DeployError(
            "the graph has layers that its NetX file lacks, so it has no integers; load it again"
        )
    populations = tuple(
        replace(each, projections=tuple(_projections(graph, each))) for each in exact.populations
    )
    network = StoredNetwork(
        graph=graph,
        circuit=replace(exact, populations=populations),
        neurons=graph.lifs,
        exact=exact,
        input_scale=graph.input_scale,
        input_limit=graph.input_limit,
        counts_events=graph.whole_input,
        output_scale=graph.output_scale,
    )
    return replace(network, layers=_compared(network, samples[: samples_to_keep(graph, COMPARED)]))


def _scale(graph: StoredGraph, population: Population) -> float:
    return graph.output_scale / 2**STATE_SHIFT if population.role is Role.READOUT else 1


def _weights(graph: StoredGraph, population: Population) -> Iterator[tuple[Projection, np.ndarray]]:
    """In the file's units. The clock brings only the bias, which the file's neurons hold themselves."""
    for part in population.projections:
        if part.source is not Host.CLOCK:
            given = graph.input_scale if part.source is Host.INPUT else 1
            yield part, part.weights * (_scale(graph, population) / given)


def _projections(graph: StoredGraph, population: Population) -> Iterator[Projection]:
    """A matrix holds 8 signed bits and an exponent. What needs more becomes the sum of two."""
    for part, weights in _weights(graph, population):
        whole = np.rint(weights).astype(np.int32)
        if isinstance(part.synapses, Kernel):  # Lava's Conv has no exponent, and clips nothing
            yield part.with_weights(whole)
            continue
        for exponent in range(MAX_WEIGHT_EXPONENT + 1):
            high = whole >> exponent
            if ((high >= -MAX_WEIGHT - 1) & (high <= MAX_WEIGHT)).all():
                break
        yield replace(part.with_weights(high.astype(np.int8)), exponent=exponent)
        if (low := whole - (high << exponent)).any():
            yield part.with_weights(low.astype(np.int8))


def _compared(network: StoredNetwork, batch: np.ndarray) -> tuple[QuantisedLayer, ...]:
    layers = {}

    def describe(population: Population, activity: Activity) -> None:
        fires = population.role is Role.NEURON
        layers[population.name] = QuantisedLayer(
            path=population.path,
            threshold=network.neurons[population.name].vth.item() if fires else None,
            weight_error=0.0,
            overflows=activity.wraps + activity.saturations,
        )

    FixedEngine(network).run(batch, describe)
    _, reference = calibrate(network.graph, batch, fewest=len(batch))
    return compare_layers(network, reference, layers)
