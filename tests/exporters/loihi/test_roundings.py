"""The two links between a graph and Loihi's integers."""

from dataclasses import replace

import numpy as np
import pytest

from snn_deploy.engine.sequence import SequenceEngine
from snn_exporters.loihi.quantise import quantise
from tests.exporters.loihi.networks import off_the_grid, random_graph
from tests.support.graphs import batch_for, shift_network


def broken(network, batch):
    spikes = SequenceEngine(network.graph).trace(batch, record=True).spikes
    roundings = list(network.roundings(batch, spikes))
    assert {each.name for each in roundings if each.quantity == "current"} >= {*spikes, network.graph.output}
    return {(r.name, r.quantity) for r in roundings if not (abs(r.integer - r.exact) <= r.error).all()}


@pytest.mark.slow
def test_a_right_network_keeps_within_its_bounds_on_data_that_it_has_not_seen():
    for seed in range(12):
        graph = off_the_grid(random_graph(seed, any_reset=seed % 2), seed)
        network = quantise(graph, batch_for(graph, 8))
        assert not broken(network, batch_for(graph, 4, seed=1) * (1 if graph.temporal else 3.1)), seed


def negated(population, lif):
    parts = tuple(part.with_weights(-part.weights) for part in population.projections)
    return replace(population, projections=parts), lif


def late(population, lif):
    [part] = population.projections
    taps = tuple(replace(tap, offset=0) if tap.offset > 0 else tap for tap in part.taps)
    return replace(population, projections=(replace(part, taps=taps),)), lif


@pytest.mark.parametrize(
    ("fault", "quantity"),
    [
        (negated, "current"),
        (late, "current"),
        (lambda population, lif: (population, replace(lif, bias_mant=0 * lif.bias_mant)), "bias"),
        (lambda population, lif: (population, replace(lif, vth=np.rint(lif.vth * 1.01))), "threshold"),
        (lambda population, lif: (population, replace(lif, dv=lif.dv + 1)), "decay"),
        (lambda population, lif: (population, replace(lif, du=lif.du - 1)), "synaptic decay"),
    ],
)
def test_a_fault_in_the_integers_breaks_its_own_bound(fault, quantity):
    graph = off_the_grid(shift_network(shifts=1))
    batch, name = batch_for(graph), "neuron#2"
    network = quantise(graph, batch)
    population, lif = fault(network.circuit[name], network.neurons[name])
    populations = tuple(population if each.name == name else each for each in network.circuit.populations)
    circuit = replace(network.circuit, populations=populations)
    faulty = replace(network, circuit=circuit, neurons=network.neurons | {name: lif})
    assert broken(faulty, batch) == {(name, quantity)}


def test_a_wrong_output_scale_breaks_the_readouts_bound():
    graph = shift_network(shifts=0)
    network = quantise(graph, batch_for(graph))
    faulty = replace(network, output_scale=2 * network.output_scale)
    assert ("linear", "current") in broken(faulty, batch_for(graph))


def test_a_parameter_may_be_off_by_hardly_more_than_half_a_step():
    graph = off_the_grid(shift_network(shifts=0))
    batch = batch_for(graph)
    roundings = quantise(graph, batch).roundings(
        batch, SequenceEngine(graph).trace(batch, record=True).spikes
    )
    decay = next(each for each in roundings if each.quantity == "decay")
    assert 0.5 <= decay.error.max() * 4096 < 0.503
