from dataclasses import dataclass, replace

import numpy as np
import pytest

from snn_deploy import DeployError, Refusal, ir, profile
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.passes.fold import fold_affines
from snn_deploy.passes.lower_shifts import lower_shifts
from snn_deploy.profiler.meter import Meter
from snn_deploy.profiler.structure import Structure
from snn_deploy.profiler.tally import COLUMNS
from tests.profiler import brute_force, networks
from tests.support.graphs import Builder, batch_for, shift_network


def layer(result, name):
    return next(layer for layer in result.layers if layer.name == name)


def one_synapse(weights, steps=2, events=True):
    net = Builder((len(weights[0]),), steps=steps, events=events)
    return net.graph(net.node(ir.Linear, [net.input], (len(weights),), weight=np.float32(weights)))


@pytest.mark.parametrize("build", networks.ALL)
def test_counts_equal_a_brute_force_loop(build):
    graph = build()
    x = batch_for(graph, 2)
    result = profile(graph, x)
    each = [brute_force.count(fold_affines(graph), sample) for sample in x]
    assert all(layer.firing_rate > 0.02 for layer in result.layers if layer.neurons)
    for found in result.layers:
        expected = sum(counts.get(found.name, np.zeros((graph.steps, 2))) for counts in each)
        assert [[2 * step.ac, 2 * step.mac] for step in found.steps] == expected.tolist(), found.name
        assert [found.total["ac"], found.total["mac"]] == expected.sum(0).tolist()
    joules = np.array([sum(counts.values()).sum(0) @ [0.9e-12, 4.6e-12] for counts in each])
    np.testing.assert_allclose(result.sample_energy_j, joules)
    spread = result.spread["energy_j"]
    np.testing.assert_allclose([result.per_sample.energy_j, spread.std], [joules.mean(), joules.std()])
    assert spread.worst_sample == joules.argmax()


@pytest.mark.parametrize("build", networks.ALL)
def test_firing_equals_the_reference_engines(build):
    graph = build()
    x = batch_for(graph, 3)
    result, spikes = profile(graph, x, batch_size=2), SequenceEngine(graph).trace(x, record=True).spikes
    for name, trains in spikes.items():
        found = layer(result, name)
        assert [step.firing_rate for step in found.steps] == [step.mean() for step in trains]
        assert (found.silent, found.saturated) == ((~trains.any((0, 1))).sum(), trains.all((0, 1)).sum())
        assert np.array_equal(result.raster[name][:, 0], trains[:, 0].reshape(graph.steps, -1)[:, 0])
    assert result.firing_rate == np.concatenate([trains.ravel() for trains in spikes.values()]).mean()


@pytest.mark.parametrize("build", networks.ALL)
def test_the_dense_path_of_other_devices_counts_the_same(build):
    graph = build()
    x, structure = batch_for(graph), Structure(graph)
    meter = Meter(structure, SequenceEngine(structure.folded))
    meter.count(x)
    result = profile(graph, x)
    expected = [8 * count for found in result.conventions.values() for count in (found.ac, found.mac)]
    expected += [
        result.total[name]
        for name in ("neuron_updates", "spikes", "bias_adds", "elementwise", "delay_events")
    ]
    totals = dict(zip(COLUMNS, meter.tally.without_repeats("sop").by_step.sum((1, 2)).tolist(), strict=True))
    assert [count for name, count in totals.items() if not name.endswith(("repeats", "_j"))] == expected


@pytest.mark.parametrize("convention", ["events", "sop", "paper", "neurobench"])
@pytest.mark.parametrize("build", networks.ALL)
def test_nothing_depends_on_the_batch_size(build, convention):
    graph, rng = build(), np.random.default_rng(0)
    for node in graph.nodes:
        if isinstance(node, ir.Conv | ir.Linear):
            node.weight[:] *= rng.uniform(0.9, 1.1, node.weight.shape)
    data = batch_for(graph, 7), rng.integers(0, 3, 7)
    first, *others = (
        profile(graph, data, convention=convention, batch_size=size).to_dict() for size in (1, 3, 7)
    )
    assert others == [first, first]
    assert all(type(count) is int for count in first["total"].values())


def test_a_count_of_n_is_n_spikes():
    result = profile(one_synapse([[1, 1], [1, 0]]), np.float32([[[3, 0], [1, -2]]]))
    assert (result.per_sample.ac, result.per_sample.mac) == (3 * 2 + 1 * 2 + 2 * 1, 0)
    assert (result.conventions["neurobench"].mac, result.conventions["paper"].mac) == (5, 8)


def test_fractions_are_not_counted_as_spikes():
    with pytest.raises(DeployError, match=r"sample 1 holds 0\.5.*input_kind='analog'"):
        profile(one_synapse([[1]]), np.float32([[[1], [0]], [[0.5], [0]]]), batch_size=1)


def test_other_actions_by_hand():
    net = Builder((2,), steps=3)
    weight = np.float32([[1, 1], [0, 0]])
    first = net.node(ir.Linear, [net.input], weight=weight, bias=np.float32([0, 0.25]))
    spikes = net.neuron(first, decay=0)
    second = net.node(ir.Linear, [spikes], weight=np.ones((2, 2), np.float32), bias=np.float32([1, 1]))
    result = profile(net.graph(net.add(second, spikes)), np.float32([[1, 1]]), tech="45nm-memory")
    counts = {"ac": 6, "mac": 2, "neuron_updates": 6, "spikes": 3, "bias_adds": 1 + 6, "elementwise": 6}
    accesses = 3 * 6 + 4 * 2 + 2 * 6 + 7 + 2 * 6
    assert result.total == counts | {"delay_events": 0, "memory_accesses": accesses}
    picojoules = 0.9 * (6 + 7) + 4.6 * (2 + 6) + 6.4 * 6 + 5 * accesses
    assert result.per_sample.energy_j * 1e12 == pytest.approx(picojoules)
    assert result.non_spiking.mac == 6
    assert result.non_spiking.energy_j * 1e12 == pytest.approx(4.6 * (6 + 2) + 0.9 * 3 + 5 * (24 + 3 + 4))


def test_only_sums_that_must_be_formed_are_element_wise():
    graph = networks.recurrent()
    result = profile(graph, batch_for(graph))
    assert {found.name: found.elementwise for found in result.layers if found.elementwise} == {"add": 6 * 5}
    net = Builder((1, 4, 4), steps=1, events=True)
    graph = net.graph(net.neuron(net.pool(net.add(net.input, net.input))))
    assert profile(graph, batch_for(graph)).per_sample.elementwise == 16 + 16


def test_the_break_even_rate_is_where_both_cost_the_same():
    net = Builder((4,), steps=8)
    graph = net.graph(net.node(ir.Linear, [net.neuron(net.input)], weight=np.ones((4, 4), np.float32)))
    result = profile(graph, np.float32([[2, 0, 0, 0]]))
    assert result.firing_rate == 0.25
    assert result.non_spiking.break_even_firing_rate == pytest.approx(4.6 / (8 * 0.9))
    assert profile(graph, np.zeros((1, 4), np.float32)).non_spiking.break_even_firing_rate is None


def test_a_shift_costs_what_it_adds_to_the_next_layer():
    def build(alpha):
        net = Builder((4, 4, 4), events=True)
        return net.graph(net.conv(net.pool(net.shift(net.input, alpha)), 3))

    x = batch_for(build(0.5))
    shifted, plain = profile(build(0.5), x), profile(build(0), x)
    [cost] = shifted.shifts
    assert cost.ac == shifted.per_sample.ac - plain.per_sample.ac > 0
    assert cost.events == (x[:, 1:, 0].sum() + x[:, :-1, 1].sum()) / len(x)
    # Every channel waits one step, and the one that looks back waits two.
    assert (cost.latency_steps, cost.buffer_bits) == (1, (4 + 1) * 16)
    assert shifted.total["delay_events"] == x.sum()


def test_the_curve_scores_each_prefix_and_pays_for_look_ahead():
    graph = shift_network(steps=4, shifts=2)
    x = batch_for(graph, 16)
    outputs = SequenceEngine(replace(graph, readout=ir.Readout.STEPS)).trace(x).output
    labels = outputs.mean(1).argmax(1)
    result = profile(graph, (x, labels))
    accuracies = [(outputs[:, :t].mean(1).argmax(1) == labels).mean() for t in (1, 2, 3, 4)]
    assert [stop.accuracy for stop in result.curve] == accuracies and accuracies[0] < result.accuracy == 1
    assert [stop.elapsed_steps for stop in result.curve] == [3, 4, 5, 6]
    steps_needed = {"conv": 3, "conv#2": 2, "conv#3": 1, "linear": 1}
    first = sum(step.energy_j for name, n in steps_needed.items() for step in layer(result, name).steps[:n])
    assert result.curve[0].energy_j / first == pytest.approx(1)
    assert result.curve[-1].energy_j == result.per_sample.energy_j


def test_a_lowered_network_is_counted_over_all_its_steps():
    graph = shift_network(shifts=1)
    x = batch_for(graph)
    result, lowered = profile(graph, x), profile(lower_shifts(graph), x)
    assert len(lowered.steps) == 5 and lowered.latency_steps == 1
    assert layer(lowered, "conv#2").ac == layer(result, "conv#2").ac


def test_an_unknown_layer_is_refused():
    @dataclass(frozen=True, kw_only=True, eq=False)
    class Novel(ir.Node):
        pass

    net = Builder()
    graph = net.graph(net.node(Novel, [net.input]))
    with pytest.raises(Refusal, match=r"novel .* no counting rule"):
        profile(graph, batch_for(graph))


@pytest.mark.parametrize(
    ("options", "labels", "message"),
    [
        ({"convention": "flops"}, 0, "choose from events, paper, neurobench"),
        ({"tech": "7nm"}, 0, "one of 45nm-fp16"),
        ({"batch_size": 0}, 0, "at least 1"),
        ({"device": "abacus"}, 0, "not available"),
        ({}, 5, "has label 5"),
    ],
)
def test_bad_requests(options, labels, message):
    graph = shift_network()
    with pytest.raises(DeployError, match=message):
        profile(graph, (batch_for(graph, 1), np.array([labels])), **options)
