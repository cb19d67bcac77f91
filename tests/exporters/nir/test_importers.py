"""Our exports, run by other frameworks."""

import json
from importlib.util import find_spec

import nir
import numpy as np
import pytest
import torch

from snn_deploy import ir
from snn_exporters.nir import NirTarget
from snn_exporters.nir.importers import FEATURES, TABLE
from tests.exporters.networks import Balanced, affine, assert_fires, exported
from tests.exporters.nir import trials
from tests.exporters.nir.trials import steps_of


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


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("feature", FEATURES)
def test_the_table_of_effects_is_what_the_importers_do(feature, tmp_path):
    stated = json.loads(TABLE.read_text())["effects"][feature]
    stated = {name: effect for name, effect in stated.items() if find_spec(trials.IMPORTERS[name][0])}
    if not stated:
        pytest.skip("no other importer is installed")
    assert trials.effects(feature, tmp_path / "net.nir", stated) == stated


def test_spikingjelly(plain):
    exchange = pytest.importorskip("spikingjelly.activation_based.nir_exchange")
    path, x, expected = plain
    found = steps_of(exchange.import_from_nir(path), x, 6)
    np.testing.assert_array_equal(found.reshape(6, len(x), -1).swapaxes(0, 1), expected)


@pytest.mark.filterwarnings("ignore:nirtorch.load")
@pytest.mark.parametrize("peer", ["snntorch.import_nir", "norse.torch"])
def test_snntorch_and_norse_one_sample_at_a_time(plain, peer):
    module = pytest.importorskip(peer)
    path, x, expected = plain
    for sample, wanted in zip(x[:2], expected, strict=False):
        graph = nir.read(path)
        model = module.from_nir(graph, dt=1e-4) if peer == "norse.torch" else module.import_from_nir(graph)
        np.testing.assert_array_equal(steps_of(model, sample[None], 6), wanted)
