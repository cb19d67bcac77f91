from pathlib import Path

import numpy as np
import pytest

from snn_deploy import ir
from snn_deploy.messages.errors import Refusal
from snn_deploy.targets import Job
from snn_exporters.lava import Loihi2Target, NetxTarget
from snn_exporters.lava.supervisor import lava_worker
from snn_exporters.loihi.quantise import quantise
from tests.exporters.lava.running import assert_lava_agrees
from tests.exporters.loihi.networks import RandomNetwork, chain
from tests.support.graphs import Builder, batch_for, shift_network
from tests.support.tiers import slow_except

FIXTURES = Path(__file__).parents[2] / "fixtures"


def odd_map():
    net = Builder((2, 7, 5), steps=3)
    return net.graph(chain(net))


def uneven_windows():
    net = RandomNetwork((2, 9, 12), seed=3)
    x = net.neuron(
        net.any_conv(net.norm(net.input)), threshold=np.array([0.5, 0.25, 0.75, 1]).reshape(4, 1, 1)
    )
    x = net.neuron(net.conv(net.pool(net.pool(x, kind=ir.MaxPool)), 4, groups=2), threshold=0.25)
    return net.graph(net.linear(net.flatten(x), 5))


def perceptron():
    net = Builder(events=True)
    x = net.neuron(net.linear(net.flatten(net.input), 8))
    return net.graph(net.neuron(net.add(x, net.linear(x, 8)), inclusive=True))


@pytest.mark.parametrize("make", slow_except([odd_map, uneven_windows, perceptron], odd_map))
def test_lava_dl_gives_the_engines_spikes(make, tmp_path):
    graph = make()
    batch = batch_for(graph, 4)
    network = quantise(graph, batch)
    assert assert_lava_agrees(graph, [batch[:3], batch[3:]], tmp_path / "a.net", network, NetxTarget()) > 0.05


def test_a_file_of_version_1_still_runs():
    with (
        np.load(FIXTURES / "netx_v1.npz") as stored,
        lava_worker(FIXTURES / "netx_v1.net", netx=True) as worker,
    ):
        np.testing.assert_array_equal(worker.run(stored["inputs"])["layer3"], stored["outputs"])


def test_shifts_and_shortcuts_are_refused_with_the_way_out():
    graph = shift_network(shifts=1)
    shift, shortcut = NetxTarget().blockers(graph)
    assert (shift.path, shortcut.path) == ("neuron#2", "linear")
    assert "shift" in shift.reason
    assert "shortcut" in shortcut.reason
    assert all(blocker.reason.endswith("--target loihi2.") for blocker in (shift, shortcut))
    assert not Loihi2Target().blockers(graph)


def test_neurons_that_encode_a_large_image_need_no_dense_layer():
    net = Builder((3, 96, 96))
    assert not NetxTarget().blockers(net.graph(net.neuron(net.conv(net.neuron(net.norm(net.input)), 4))))


def test_a_network_is_written_exactly_if_it_has_no_blocker(tmp_path):
    written = 0
    for seed in range(40):
        net = RandomNetwork((2, 7, 6), seed=seed)
        x = net.neuron(net.any_conv(net.linear_part(net.neuron(net.any_conv(net.input)))))
        graph = net.graph(net.head(x))
        job = Job(graph=graph, examples=batch_for(graph), fixed=quantise(graph, batch_for(graph)))
        if NetxTarget().blockers(graph):
            with pytest.raises(Refusal):
                NetxTarget().write(job, tmp_path / "a.net")
        else:
            written += bool(NetxTarget().write(job, tmp_path / "a.net"))
    assert 0 < written < 40
