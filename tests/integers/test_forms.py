"""The forms that make integers cheap: counts into weights, and short states."""

import pytest

from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.integers import integer_program
from snn_deploy.program import Pointwise, Synapses
from tests.exporters.c.building import off_the_grid
from tests.support.graphs import Builder, batch_for


def state_bits(network):
    program = network.program
    states = (name for node in program.nodes if isinstance(node, Pointwise) for name in node.initial)
    return {
        max(int(-program.bounds[x].low - 1), int(program.bounds[x].high)).bit_length() + 1 for x in states
    }


def shares_of_equal_spikes(network, x):
    """Of each layer, when it is fed the float network's."""
    wanted = SequenceEngine(network.graph).trace(x, record=True).spikes
    assert all(0.02 < spikes.mean() < 0.9 for spikes in wanted.values())
    return [(found == wanted[name]).mean() for name, found in network.run(x, wanted).spikes.items()]


BETWEEN = {
    "shift": (lambda net, z: net.shift(z, alpha=0.37), 1),
    "negative shift": (lambda net, z: net.shift(z, alpha=-1.3), 1),
    "pool": (lambda net, z: net.pool(z), 4),
    "pooled shift": (lambda net, z: net.pool(net.shift(z, alpha=0.37)), 4),
    "shifted pool": (lambda net, z: net.shift(net.pool(z), alpha=0.37), 4),
    "shifted spike sum": (lambda net, z: net.shift(net.add(z, net.neuron(net.conv(z, 4))), alpha=0.37), 2),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_weights_read_counts_behind_shifts_and_pools(name):
    (between, most), net = BETWEEN[name], Builder()
    hidden = net.neuron(net.conv(between(net, net.neuron(net.conv(net.input, 4))), 4), threshold=0.5)
    graph = off_the_grid(net.graph(net.linear(net.flatten(hidden), 3)))
    x = batch_for(graph, 16)
    network = integer_program(graph, x)
    _, *later = (node for node in network.program.nodes if isinstance(node, Synapses))
    assert max(network.program.bounds[node.inputs[0]].high for node in later) == most
    assert len({id(node.weight) for node in later}) == sum(isinstance(n, Synapses) for n in graph.nodes) - 1
    assert min(shares_of_equal_spikes(network, x)) > 0.99


def wide(steps=4, events=False, **neuron):
    net = Builder((24,), steps=steps, events=events)
    return off_the_grid(net.graph(net.linear(net.neuron(net.linear(net.input, 1024), **neuron), 10)))


def test_states_take_16_bits_where_that_is_harmless():
    graph = wide()
    network = integer_program(graph, batch_for(graph, 64))
    assert max(state_bits(network)) <= 16
    assert min(shares_of_equal_spikes(network, batch_for(graph, 64, seed=1))) > 0.99


def test_few_samples_are_no_evidence():
    graph = wide()
    assert max(state_bits(integer_program(graph, batch_for(graph, 4)))) > 16


def test_states_stay_wide_where_a_few_are_far_larger_than_the_threshold():
    graph = wide()
    graph["linear"].bias[:8] = -400
    x = batch_for(graph, 64)
    network = integer_program(graph, x)
    assert max(state_bits(network)) > 16
    assert min(shares_of_equal_spikes(network, x)) > 0.99


def test_states_stay_wide_where_a_stream_makes_them_grow():
    leaky, endless = (wide(events=True, decay=decay) for decay in (0.5, 1))
    x = batch_for(leaky, 64)
    assert max(state_bits(integer_program(leaky, x))) <= 16 < max(state_bits(integer_program(endless, x)))


def test_states_stay_wide_where_rounding_would_stop_a_slow_leak():
    graph = wide(events=True, decay=0.9998)
    graph["linear"].weight[:], graph["linear"].bias[:] = 0.3 * abs(graph["linear"].weight), 0  # none grows
    assert max(state_bits(integer_program(graph, batch_for(graph, 64)))) > 16
