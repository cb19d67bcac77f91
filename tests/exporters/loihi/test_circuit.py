import numpy as np
import pytest

from snn_deploy import ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.messages.errors import Refusal
from snn_deploy.passes.lower_shifts import lower_shifts
from snn_exporters.loihi.circuit import Kernel
from snn_exporters.loihi.float_engine import FloatCircuit
from snn_exporters.loihi.lowering import outline_circuit, partial_circuit, to_circuit
from snn_exporters.synapses import maps
from tests.exporters.loihi.networks import random_graph
from tests.support.graphs import Builder, batch_for, shift_network
from tests.support.tiers import slow_except


def assert_same(graph):
    batch = batch_for(graph, 6)
    expected = SequenceEngine(graph).trace(batch, record=True)
    found = FloatCircuit(graph, to_circuit(graph)).trace(batch)
    for name, spikes in expected.spikes.items():
        np.testing.assert_array_equal(found.spikes[name], spikes, name)
    np.testing.assert_allclose(found.output, expected.output, rtol=1e-6, atol=1e-6)
    return np.mean([spikes.mean() for spikes in expected.spikes.values()])


@pytest.mark.parametrize("small_matrix", slow_except([0, maps.SMALL_MATRIX], maps.SMALL_MATRIX))
def test_random_networks_keep_every_spike(small_matrix, monkeypatch):
    monkeypatch.setattr(maps, "SMALL_MATRIX", small_matrix)
    rates = [assert_same(random_graph(seed + small_matrix)) for seed in range(60)]
    assert 0.15 < np.median(rates) < 0.7


def test_a_graph_whose_shifts_are_already_lowered_keeps_every_spike():
    assert assert_same(lower_shifts(shift_network())) > 0.05


def test_a_shift_and_pooling_fold_into_one_convolution():
    net = Builder((2, 8, 8))
    x = net.pool(net.shift(net.neuron(net.conv(net.input, 4))))
    graph = net.graph(net.neuron(net.norm(net.conv(x, 5))))
    [projection] = to_circuit(graph).populations[-1].projections
    assert projection.synapses.weight.shape == (5, 4 + 2, 6, 6)
    assert {tap.offset: tap.channels.tolist() for tap in projection.taps} == {
        -1: [1],
        0: [0, 1, 2, 3],
        1: [0],
    }


def test_pooling_an_odd_map_before_a_padded_convolution_leaves_only_convolutions():
    net = Builder((2, 7, 8))
    graph = net.graph(net.neuron(net.conv(net.pool(net.neuron(net.conv(net.input, 4))), 4)))
    populations = to_circuit(graph).populations
    assert [each.shape for each in populations] == [(4, 7, 8), (4, 6, 8), (4, 3, 4)]
    assert all(isinstance(part.synapses, Kernel) for each in populations for part in each.projections)
    assert assert_same(graph) > 0.05


def test_groups_that_lava_cannot_count_are_joined():
    net = Builder((256, 2, 2))
    graph = net.graph(net.neuron(net.conv(net.input, 256, groups=256), threshold=0.25))
    assert to_circuit(graph).populations[0].projections[0].synapses.groups == 64
    assert assert_same(graph) > 0.05


def test_all_that_lava_cannot_express_is_refused_at_once():
    net = Builder((2, 4, 4))
    x = net.neuron(net.pool(net.conv(net.input, 4), kind=ir.MaxPool))
    x = net.neuron(net.node(ir.MatMul, [x, x], name="attention"))
    x = net.neuron(net.node(ir.Product, [x, net.conv(x, 4)], name="gate"))
    many = net.add(*[x] * 16)
    with pytest.raises(Refusal) as refusal:
        to_circuit(net.graph(net.neuron(net.node(ir.Product, [many, many], name="square"))))
    reasons = {blocker.path: blocker.reason for blocker in refusal.value.blockers}
    assert list(reasons) == ["maxpool", "attention", "gate", "square"]
    assert "--approximate" in reasons["maxpool"]
    assert "32 products" in reasons["attention"]
    assert "256 neurons" in reasons["square"]
    assert all("--target c or onnx" in reason for reason in reasons.values())


def test_random_networks_with_any_reset_and_with_sums_of_spikes_keep_every_spike():
    assert 0.15 < np.median([assert_same(random_graph(seed, any_reset=True)) for seed in range(50)]) < 0.8


@pytest.mark.parametrize("reset", ir.Reset)
@pytest.mark.parametrize("synapse_decay", [None, 0.5])
def test_each_reset_behind_a_lowered_shift(reset, synapse_decay):
    net = Builder(steps=6)
    thresholds = np.array([1, -0.5, 0, 0.5]).reshape(4, 1, 1)
    settings = {"reset": reset, "reset_value": 0.25, "synapse_decay": synapse_decay, "inclusive": True}
    x = net.neuron(
        net.conv(net.shift(net.neuron(net.conv(net.input, 4))), 4), threshold=thresholds, **settings
    )
    graph = lower_shifts(net.graph(x))
    assert graph[x.name].lag
    assert to_circuit(graph)[x.name].threshold.min() > 0
    assert 0.1 < assert_same(graph) < 0.9


def test_scaled_spikes_are_pooled_before_they_are_scaled():
    net = Builder()
    x = net.pool(net.norm(net.neuron(net.conv(net.input, 4))), kind=ir.MaxPool)
    assert assert_same(net.graph(net.neuron(net.conv(x, 4)))) > 0.05


def test_a_3d_convolution_and_reductions_of_a_vector():
    net = Builder((2, 3, 4, 4))
    sliding = {"stride": (1, 2, 1), "padding": ((1, 1), (0, 1), (0, 0)), "dilation": (1, 1, 1), "groups": 2}
    x = net.neuron(
        net.node(ir.Conv3d, [net.input], (4, 3, 2, 2), weight=net.eighths(4, 1, 3, 3, 3), **sliding)
    )
    counts = net.add(*(net.neuron(net.linear(net.flatten(x), 3), threshold=0.25) for _ in range(3)))
    parts = [net.node(ir.Reduce, [counts], (1,), reduction=reduction) for reduction in ir.Reduction]
    assert assert_same(net.graph(net.node(ir.Gather, parts, (3,), index=np.arange(3)))) > 0.05


def test_the_blockers_of_a_large_token_network_need_few_synapses():
    net = Builder((64, 512))
    x = net.neuron(net.linear(net.neuron(net.linear(net.input, 512)), 512))
    circuit, [blocker] = outline_circuit(net.graph(net.neuron(net.node(ir.Product, [x, net.input]))))
    assert blocker.path == "product"
    assert max(part.weights.size for each in circuit.populations for part in each.projections) == 64 * 512


def test_loops_that_lava_has_no_time_or_no_neuron_for_are_refused():
    net = Builder((4,))
    first = net.neuron(net.add(net.input, net.node(ir.Delay, ["second"], (4,), steps=1)), name="first")
    graph = net.graph(net.neuron(net.linear(first, 4), name="second"))
    assert [blocker.path for blocker in partial_circuit(graph).blockers] == ["first", "second"]
    net = Builder((4,))
    total = net.node(ir.Add, [net.input, net.node(ir.Delay, ["total"], (4,), steps=1)], name="total")
    [blocker] = partial_circuit(net.graph(net.neuron(total))).blockers
    assert "loop with no neuron" in blocker.reason


def test_too_many_synapses_are_refused_before_they_are_made():
    net = Builder((64, 128, 128))
    y = net.conv(net.input, 64)
    index = np.arange(np.prod(y.shape)).reshape(y.shape).swapaxes(1, 2)
    [blocker] = partial_circuit(net.graph(net.neuron(net.node(ir.Gather, [y], index=index)))).blockers
    assert blocker.path == "gather"
    assert "separate synapses" in blocker.reason


def test_a_readout_whose_potential_is_fed_back_keeps_every_spike():
    net = Builder((4,), steps=7)
    x = net.neuron(net.add(net.input, net.node(ir.Delay, ["leaky"], (4,), steps=2)))
    half = ir.per_element(0.5, (4,))
    assert assert_same(net.graph(net.node(ir.Integrator, [x], name="leaky", decay=half, gain=half))) > 0.05
