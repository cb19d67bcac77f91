"""A plain conv, batch norm and LIF network, exported to NIR and run by other frameworks."""

import nir
import numpy as np
import pytest
import torch

from snn_deploy import ir
from snn_exporters.nir import NirTarget
from tests.exporters.networks import Balanced, affine, assert_fires, exported


@pytest.fixture(params=[{"decay": 0.25}, {"decay": 0.5, "gain": 0.5}, {"decay": 0.75, "gain": 2}], ids=str)
def plain(request, tmp_path):
    net = Balanced((2, 8, 8), steps=6)
    neuron = {"threshold": 0.51} | request.param  # no potential lands on it
    x = net.neuron(net.norm(net.conv(affine(net, net.input, 2, -0.5), 6)), **neuron)
    x = net.neuron(net.norm(net.conv(x, 4, stride=2)), **neuron)
    graph = net.graph(net.neuron(net.linear(net.flatten(x), 12), **neuron), readout=ir.Readout.STEPS)
    job, expected = exported(NirTarget(), graph, tmp_path / "net.nir")
    assert_fires(expected)
    return tmp_path / "net.nir", torch.tensor(job.examples), expected.output


def steps_of(model, x, steps):
    state, outputs = None, []
    for _ in range(steps):
        output, state = model(x) if state is None else model(x, state)
        outputs.append(output.detach().numpy())
    return np.stack(outputs, axis=-2)


def test_spikingjelly(plain):
    exchange = pytest.importorskip("spikingjelly.activation_based.nir_exchange")
    path, x, expected = plain
    np.testing.assert_array_equal(steps_of(exchange.import_from_nir(path), x, 6), expected)


@pytest.mark.filterwarnings("ignore:nirtorch.load")
@pytest.mark.parametrize("peer", ["snntorch.import_nir", "norse.torch"])
def test_snntorch_and_norse_one_sample_at_a_time(plain, peer):
    module = pytest.importorskip(peer)
    path, x, expected = plain
    for sample, wanted in zip(x[:2], expected, strict=False):
        graph = nir.read(path)
        model = module.from_nir(graph, dt=1e-4) if peer == "norse.torch" else module.import_from_nir(graph)
        np.testing.assert_array_equal(steps_of(model, sample[None], 6), wanted)
