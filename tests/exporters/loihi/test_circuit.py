import numpy as np
import pytest

from snn_deploy import ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.errors import Refusal
from snn_deploy.passes.lower_shifts import lower_shifts
from snn_exporters.loihi.circuit import draft_circuit, to_circuit
from snn_exporters.loihi.floating import FloatCircuit
from snn_exporters.loihi.form import Kernel
from snn_exporters.synapses import maps
from tests.exporters.loihi.networks import random_graph
from tests.support.graphs import Builder, batch_for, shift_network


def assert_same(graph):
    batch = batch_for(graph, 6)
    expected = SequenceEngine(graph).trace(batch, record=True)
    found = FloatCircuit(graph, to_circuit(graph)).trace(batch)
    for name, spikes in expected.spikes.items():
        np.testing.assert_array_equal(found.spikes[name], spikes, name)
    np.testing.assert_allclose(found.output, expected.output, rtol=1e-6, atol=1e-6)
    return np.mean([spikes.mean() for spikes in expected.spikes.values()])


@pytest.mark.parametrize("small_matrix", [0, maps.SMALL_MATRIX])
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
    x = net.neuron(net.conv(net.input, 4), reset=ir.Reset.SUBTRACT, reset_value=1.0, name="soft")
    x = net.neuron(net.pool(net.conv(x, 4), kind=ir.MaxPool))
    x = net.node(ir.MatMul, [x, x], name="attention")
    one = ir.per_element(1, x.shape)
    x = net.neuron(net.node(ir.Integrator, [x], name="leaky", decay=one, gain=one))
    with pytest.raises(Refusal) as refusal:
        to_circuit(net.graph(x))
    reasons = {blocker.path: blocker.reason for blocker in refusal.value.blockers}
    assert list(reasons) == ["soft", "maxpool", "attention", "leaky"]
    assert "--approximate" in reasons["soft"]
    assert all("--target onnx" in reason for reason in reasons.values())


def test_loops_that_lava_has_no_time_or_no_neuron_for_are_refused():
    net = Builder((4,))
    first = net.neuron(net.add(net.input, net.node(ir.Delay, ["second"], (4,), steps=1)), name="first")
    graph = net.graph(net.neuron(net.linear(first, 4), name="second"))
    assert [blocker.path for blocker in draft_circuit(graph)[1]] == ["first", "second"]
    net = Builder((4,))
    total = net.node(ir.Add, [net.input, net.node(ir.Delay, ["total"], (4,), steps=1)], name="total")
    [blocker] = draft_circuit(net.graph(net.neuron(total)))[1]
    assert "loop with no neuron" in blocker.reason


def test_too_many_synapses_are_refused_before_they_are_made():
    net = Builder((64, 128, 128))
    y = net.conv(net.input, 64)
    index = np.arange(np.prod(y.shape)).reshape(y.shape).swapaxes(1, 2)
    [blocker] = draft_circuit(net.graph(net.neuron(net.node(ir.Gather, [y], index=index))))[1]
    assert blocker.path == "gather"
    assert "separate synapses" in blocker.reason


def test_a_readout_whose_potential_is_fed_back_is_refused():
    net = Builder((4,))
    x = net.neuron(net.add(net.input, net.node(ir.Delay, ["leaky"], (4,), steps=2)))
    half = ir.per_element(0.5, (4,))
    [blocker] = draft_circuit(net.graph(net.node(ir.Integrator, [x], name="leaky", decay=half, gain=half)))[1]
    assert blocker.path == "leaky"
