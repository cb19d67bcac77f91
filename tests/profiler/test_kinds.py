"""Each kind of spike and of layer, counted on the graph and live."""

import numpy as np
import pytest
import torch
from torch import nn

import snn_deploy
from snn_deploy.engine.sequence import SequenceEngine
from tests.frontends.pytorch import test_cells as written
from tests.profiler.test_live_equals_graph import assert_equal_counts
from tests.support import cells
from tests.support.graphs import Builder, batch_for
from tests.support.models import Apply, Classifier, EachStep, Lif, conv_block, events, exact, images

BETWEEN = {
    "overlapping windows": lambda: nn.AdaptiveAvgPool2d(3),
    "transposed": lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1),
    "padded before": lambda: nn.Sequential(nn.ZeroPad2d((1, 2, 0, 1)), nn.Conv2d(4, 2, 3)),
    "gate": lambda: Apply(lambda z: z * z.mean((2, 3), True).sigmoid()),
    "and": lambda: Apply(lambda z: z * z.flip(1)),
    "norm": lambda: nn.GroupNorm(2, 4),
}


def between(layer):
    size = layer(torch.zeros(2, 4, 8, 8))[0].numel()
    return exact(Classifier(conv_block(2, 4), EachStep(layer, nn.Flatten(), nn.Linear(size, 3)), steps=3))


@pytest.mark.parametrize("name", BETWEEN)
def test_layers(name):
    assert assert_equal_counts(between(BETWEEN[name]()), images(2, 8, 8)).firing_rate > 0.05


def test_a_sum_of_spikes_stays_spikes_through_a_max_pool():
    plain, pooled = (
        assert_equal_counts(between(nn.Sequential(Apply(lambda z: z + z.flip(1)), pool)), images(2, 8, 8))
        for pool in (nn.Identity(), nn.MaxPool2d(1))
    )
    assert plain.conventions["events"] == pooled.conventions["events"]


@pytest.mark.parametrize("step", [written.ternary, written.integer, written.refractory])
def test_an_integer_spike_n_is_n_and_minus_one_is_one(step):
    model, x = exact(Classifier(nn.Linear(8, 6), written.Stepped(step), nn.Linear(6, 3))), images(8)
    spikes = model.layers[:2](x.expand(4, *x.shape)).abs()
    total = assert_equal_counts(model, x).total
    assert (total["spikes"], total["ac"]) == (
        spikes.sum(),
        (spikes * (model.layers[2].weight != 0).sum(0)).sum(),
    )


@pytest.mark.parametrize("name", [*cells.CELLS, *cells.LAYERS])
def test_every_operation_of_the_graph_is_counted(name):
    graph = cells.cell_network((cells.CELLS | cells.LAYERS)[name])
    x = batch_for(graph, 2)
    result, fired = snn_deploy.profile(graph, x), SequenceEngine(graph).trace(x, record=True).spikes
    for layer in result.layers:
        if layer.neurons:
            assert layer.total["spikes"] == np.abs(fired[layer.name].astype(float)).sum()
        if layer.kind in ("cell", "conv3d", "softmax", "normalise", "elementwise"):
            assert any(layer.total.values()), layer.name


def test_one_to_one_recurrence_is_its_diagonal_matrix():
    snn, first = pytest.importorskip("snntorch"), exact(nn.Linear(8, 5))
    own = snn.RLeaky(0.5, V=0.5, all_to_all=False, init_hidden=True)
    full = snn.RLeaky(0.5, linear_features=5, init_hidden=True)
    full.recurrent.weight.data, full.recurrent.bias.data = torch.eye(5) / 2, torch.zeros(5)
    found, expected = (
        assert_equal_counts(nn.Sequential(first, neuron), events(6, 8), temporal=True)
        for neuron in (own, full)
    )
    assert all(found.total[key] == expected.total[key] > 0 for key in ("ac", "spikes", "delay_events"))


def test_stepped_input_of_any_whole_numbers_equals_neurobench():
    snn, _ = pytest.importorskip("snntorch"), pytest.importorskip("neurobench")
    from neurobench.benchmarks import Benchmark
    from neurobench.metrics import static, workload
    from neurobench.models import SNNTorchModel

    last = snn.Leaky(0.5, init_hidden=True, output=True)
    model = exact(nn.Sequential(nn.Linear(8, 6), snn.Leaky(0.5, init_hidden=True), nn.Linear(6, 3), last))
    x = (images(5, 8) * 2).round() - 1
    x[:, 2, 0] = 2
    ours = assert_equal_counts(model, x, temporal=True, convention="neurobench")
    metrics = [
        [static.Footprint, static.ParameterCount, static.ConnectionSparsity],
        [workload.SynapticOperations, workload.ActivationSparsity],
    ]
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, torch.zeros(len(x))))
    assert Benchmark(SNNTorchModel(model), loader, [], [], metrics).run(quiet=True) == {
        "Footprint": ours.footprint_bytes,
        "ParameterCount": ours.parameters,
        "ConnectionSparsity": pytest.approx(ours.connection_sparsity, abs=1e-4),
        "ActivationSparsity": pytest.approx(ours.activation_sparsity),
        "SynapticOperations": {
            "Effective_ACs": ours.per_sample.ac,
            "Effective_MACs": ours.per_sample.mac,
            "Dense": ours.dense_synaptic_operations,
        },
    }


def test_on_events_the_rival_runs_every_frame_and_the_inputs_cost_stays():
    net = Builder((4,), steps=8, events=True)
    ones = np.ones((4, 4), np.float32)
    first = net.neuron(net.node(snn_deploy.ir.Linear, [net.input], weight=ones), threshold=0.5)
    graph, x = (
        net.graph(net.node(snn_deploy.ir.Linear, [first], weight=ones)),
        np.zeros((1, 8, 4), np.float32),
    )
    x[:, 0, 0] = 100
    rival = snn_deploy.profile(graph, x).non_spiking
    assert rival.mac == 8 * 2 * 16
    assert rival.break_even_firing_rate == pytest.approx((256 * 4.6 - 400 * 0.9) / (8 * 16 * 0.9))
    assert snn_deploy.profile(graph, x * 10).non_spiking.break_even_firing_rate == 0


def test_a_norm_with_a_scale_of_zero_prunes():
    model = exact(
        Classifier(conv_block(2, 4), conv_block(4, 4), EachStep(nn.Flatten(), nn.Linear(64, 3)), Lif())
    )
    before = assert_equal_counts(model, images(2, 4, 4)).total["ac"]
    model.layers[1][0][1].weight.data[0] = 0
    assert assert_equal_counts(model, images(2, 4, 4)).total["ac"] < before
