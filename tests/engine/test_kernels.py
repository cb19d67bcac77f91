from itertools import product
from math import prod

import numpy as np
import pytest
import torch

from snn_deploy import ir
from snn_deploy.engine.kernels.engine import KernelEngine
from snn_deploy.engine.kernels.synapses import PackedWeights
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.ir.windows import windowed_shape
from tests.profiler import networks
from tests.support.graphs import Builder, batch_for


def random_convolution(seed):
    rng = np.random.default_rng(seed)
    rank, groups = rng.integers(1, 3), int(rng.choice([1, 1, 2, 3, 70]))
    inputs, outputs = rng.integers(1, 3 + 150 // groups, 2).tolist()
    kernel, stride, dilation = (tuple(rng.integers(1, 4, rank).tolist()) for _ in range(3))
    padding = tuple(map(tuple, rng.integers(0, 3, (rank, 2)).tolist()))
    net = Builder((groups * inputs, *rng.integers(7, 12, rank).tolist()), steps=3, events=True, seed=seed)
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    shape = (groups * outputs, *windowed_shape(net.input.shape[1:], kernel, **window))
    weight, bias = net.eighths(shape[0], inputs, *kernel), net.eighths(shape[0])
    return net.graph(net.node(ir.Conv, [net.input], shape, weight=weight, bias=bias, groups=groups, **window))


@pytest.mark.parametrize("seed", range(30))
def test_convolutions_equal_torch(seed):
    graph = random_convolution(seed)
    x = batch_for(graph, 3) * (1 + seed % 3)
    assert np.array_equal(KernelEngine(graph).trace(x).output, SequenceEngine(graph).trace(x).output)


@pytest.mark.parametrize("seed", range(10))
def test_both_kernels_round_alike(seed):
    graph, rng = random_convolution(seed), np.random.default_rng(seed)
    node, given = graph["conv"], graph.input.shape
    weight = rng.standard_normal(node.weight.shape, np.float32)
    synapses = PackedWeights(weight, node.bias, node.sources(given), node.groups)
    x = np.maximum(rng.standard_normal((9, prod(given[1:]), given[0]), np.float32), 0)
    assert np.array_equal(synapses(x, dense=True), synapses(x, dense=False))
    assert np.array_equal(synapses(x)[4:5], synapses(x[4:5]))


@pytest.mark.parametrize("dense", [False, True])
def test_integer_arithmetic(dense):
    rng = np.random.default_rng(0)
    weight, x = rng.integers(-256, 255, (70, 130), np.int32), rng.integers(-9000, 9000, (5, 1, 130), np.int32)
    assert np.array_equal(PackedWeights(weight)(x, dense), x @ weight.T)


@pytest.mark.parametrize(
    ("reset", "inclusive", "synapse_decay"), list(product(ir.Reset, [False, True], [None, 0.5]))
)
def test_neurons_equal_the_reference_engine(reset, inclusive, synapse_decay):
    net = Builder((3, 20, 20), steps=8, events=inclusive)
    per_neuron = {
        "decay": net.eighths(3, 1, 1, low=3, high=7),
        "threshold": net.eighths(3, 20, 20, low=4, high=12),
    }
    options = {"gain": 0.75, "reset_value": 0.25, "synapse_decay": synapse_decay, "inclusive": inclusive}
    graph = net.graph(net.neuron(net.input, reset=reset, **per_neuron, **options), readout=ir.Readout.STEPS)
    x = batch_for(graph, 3)
    expected = SequenceEngine(graph).trace(x).output
    assert 0.05 < expected.mean() < 0.9
    assert np.array_equal(KernelEngine(graph).trace(x).output, expected)


@pytest.mark.parametrize("build", networks.ALL)
def test_a_samples_output_depends_on_neither_batch_nor_threads(build):
    graph, rng = build(), np.random.default_rng(0)
    for node in graph.nodes:
        for name in {"weight", "scale"} & vars(node).keys():
            vars(node)[name][:] *= rng.uniform(0.9, 1.1, vars(node)[name].shape)
    engine, x, threads = KernelEngine(graph), torch.tensor(batch_for(graph, 37)), torch.get_num_threads()
    try:
        torch.set_num_threads(2)
        together = engine.run(x)
        torch.set_num_threads(1)
        assert torch.equal(together[:, -2:], torch.cat([engine.run(sample[None]) for sample in x[-2:]], 1))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("engine", [SequenceEngine, KernelEngine])
@pytest.mark.parametrize("observed", [False, True])
def test_other_layers_and_its_own_loop_read_a_forced_layers_record(engine, observed):
    net = Builder((5,), events=True)
    loop = net.recurrent(net.linear(net.neuron(net.input, threshold=0.5), 5))
    current, [feedback] = net.nodes[-2], [node for node in net.nodes if node.name == "linear#2"]
    graph = net.graph(net.add(loop, current), readout=ir.Readout.STEPS)
    x, record = batch_for(graph), batch_for(graph, seed=1).swapaxes(0, 1).astype(bool)
    seen = {}

    def observe(node, inputs, output):
        seen[node.name] = output

    found = engine(graph).run(
        torch.tensor(x), observe=observe if observed else None, forced={loop.name: record}
    )
    first, before = graph["linear"], np.concatenate([np.zeros_like(record[:1]), record[:-1]])
    fed = x.swapaxes(0, 1) @ first.weight.T + first.bias + before @ feedback.weight.T + feedback.bias
    np.testing.assert_array_equal(found, record + fed)
    assert not observed or np.array_equal(seen[loop.name], record)
