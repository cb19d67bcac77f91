"""What trained checkpoints and real data hold, and must not cost the other values their bits."""

import numpy as np
import pytest

from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.messages.diagnostics import collecting
from snn_exporters.loihi.quantise import quantise
from tests.exporters.loihi.networks import off_the_grid
from tests.exporters.loihi.test_roundings import broken
from tests.support.graphs import Builder, batch_for


def perceptron():
    net = Builder((40,))
    x = net.neuron(net.linear(net.neuron(net.linear(net.input, 64)), 32))
    graph = off_the_grid(net.graph(net.linear(x, 10)))
    return graph, batch_for(graph, 128), [graph[name] for name in ("linear", "linear#2", "linear#3")]


def typical_error(network, batch):
    expected = SequenceEngine(network.graph).trace(batch).output
    return np.median(abs(network.trace(batch).output - expected)) / np.median(expected.std(axis=0))


def tiny_variance(first, second, last):
    first.weight[0] *= 1000


def dead_neuron(first, second, last):
    first.bias[0] = -500


def always_firing(first, second, last):
    second.bias[0] = 500


def weight_from_a_dead_neuron(first, second, last):
    second.bias[0], last.weight[0, 0] = -50, 500


def outlying_weight(first, second, last):
    second.weight[3, 5] = -300


@pytest.mark.parametrize(
    "spoil", [tiny_variance, dead_neuron, always_firing, weight_from_a_dead_neuron, outlying_weight]
)
def test_one_outlier_leaves_the_rest_their_bits(spoil):
    graph, batch, layers = perceptron()
    spoil(*layers)
    network = quantise(graph, batch)
    assert min(layer.agreement_alone for layer in network.layers[:2]) > 0.95
    assert typical_error(network, batch) < 0.2
    assert not broken(network, batch[:8])


def test_an_outlying_weight_that_is_used_keeps_its_size():
    graph, batch, (_, second, last) = perceptron()
    second.bias[0], last.weight[0, 0] = 50, -200
    expected = SequenceEngine(graph).trace(batch).output
    network = quantise(graph, batch)
    assert abs(network.trace(batch).output - expected)[:, 0].mean() < 2
    assert typical_error(network, batch) < 0.2
    assert not broken(network, batch[:8])


def test_a_hot_pixel_is_cut_off_with_a_warning():
    graph, batch, _ = perceptron()
    batch[3, 7] = 1e5
    with collecting() as warnings:
        network = quantise(graph, batch)
        assert typical_error(network, batch) < 0.2
    assert ["cut off at 2" in text for text in warnings] == [True]
    assert not broken(network, batch[:8])


def test_the_bias_takes_up_the_mean_of_the_rounding():
    net = Builder((200,), events=True)
    graph = net.graph(net.linear(net.input, 1))
    graph["linear"].weight[:] = 0.1  # 25.4 steps, so every one rounds down
    graph["linear"].weight[0, 0] = 0.5
    batch = batch_for(graph, 64)
    expected = SequenceEngine(graph).trace(batch).output
    uncorrected = 200 * batch.mean() * 0.4 / 254
    assert abs((quantise(graph, batch).trace(batch).output - expected).mean()) < uncorrected / 10
