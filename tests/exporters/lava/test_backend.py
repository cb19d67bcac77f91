"""Real Lava against the reference engine in float, and against the fixed-point engine in integers."""

import json
from collections import Counter

import numpy as np
import pytest

from snn_deploy import ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.errors import DeployError
from snn_deploy.targets import Job
from snn_exporters.lava import LavaTarget, Loihi2Target
from snn_exporters.loihi.engine import FixedEngine
from snn_exporters.loihi.quantise import quantise
from tests.exporters.lava.running import assert_lava_agrees
from tests.exporters.loihi.networks import random_graph
from tests.support.graphs import Builder, batch_for, shift_network


@pytest.mark.parametrize(
    ("steps", "shifts", "inclusive"), [(1, 2, True), (2, 2, False), (4, 4, True), (16, 1, False)]
)
def test_shifts_and_shortcuts_give_the_same_spikes(steps, shifts, inclusive, tmp_path):
    graph = shift_network(steps, shifts, inclusive)
    batch = batch_for(graph, 5)
    other = SequenceEngine(shift_network(steps, shifts, not inclusive)).trace(batch)
    assert not np.array_equal(other.output, SequenceEngine(graph).trace(batch).output), "no tie to decide"
    assert assert_lava_agrees(graph, [batch[:3], batch[3:]], tmp_path / "net") > 0.05


def open_the_relays(manifest):
    manifest["synapses"] = [entry for entry in manifest["synapses"] if entry["source"] != "clock"]


def never_reset(manifest):
    for entry in manifest["neurons"].values():
        entry["role"] = "relay" if entry["role"] == "neuron" else entry["role"]


@pytest.mark.parametrize("remove_gate", [open_the_relays, never_reset])
def test_without_either_gate_the_output_differs(remove_gate, tmp_path):
    graph = shift_network(shifts=1)
    batch = batch_for(graph, 3)
    job, path = Job(graph=graph, examples=batch), tmp_path / "manifest.json"
    LavaTarget().write(job, tmp_path)
    manifest = json.loads(path.read_text())
    remove_gate(manifest)
    path.write_text(json.dumps(manifest))
    [trace] = LavaTarget().run(job, tmp_path, [batch], False)
    assert not np.array_equal(trace.output, SequenceEngine(graph).trace(batch).output)


@pytest.mark.parametrize("seed", [1, 5])
def test_random_networks_in_float(seed, tmp_path):
    graph = random_graph(seed)
    assert assert_lava_agrees(graph, [batch_for(graph, 3)], tmp_path / "net", stock=seed == 1) > 0.05


@pytest.mark.parametrize("seed", [0, 2, 23, 31])
def test_random_networks_in_fixed_point_through_overflow(seed, tmp_path):
    graph = random_graph(seed)
    network = quantise(graph, batch_for(graph, 16))
    batch, far = batch_for(graph, 4), network.input_limit // network.input_scale
    batch[1] *= far
    batch[2] *= -far
    batch[3] *= far // 16
    seen = Counter()

    def note(population, activity):
        seen.update(
            wraps=activity.wraps, saturations=activity.saturations, negative=(activity.voltages < 0).sum()
        )

    FixedEngine(network).run(batch, note, voltages=True)
    assert min(seen.values()) > 0
    assert (
        assert_lava_agrees(graph, [batch], tmp_path / "net", network, Loihi2Target(), stock=seed % 2) > 0.05
    )


def test_a_recurrent_layer_carries_nothing_into_the_next_sample(tmp_path):
    net = Builder((12,), steps=6, events=True)
    graph = net.graph(net.recurrent(net.linear(net.input, 16), synapse_decay=0.875, decay=1.0))
    network = quantise(graph, batch_for(graph))
    [layer] = network.circuit.populations
    strongest = np.broadcast_to(network.input_limit * (graph["linear"].weight[0] > 0), graph.sample_shape)
    batch = np.stack([strongest, 0 * strongest, -strongest, batch_for(graph)[0]]).astype(np.float32)
    assert layer.hush == 1
    assert assert_lava_agrees(graph, [batch], tmp_path / "net", network) > 0.05


def test_stock_convolutions_take_128_channels_and_128_pixels(tmp_path):
    net = Builder((1, 1, 130), steps=1)
    x = net.neuron(net.conv(net.input, 130, kernel=1, padding=0, stride=65), threshold=0.25)
    graph = net.graph(net.neuron(net.conv(x, 2, kernel=1, padding=0), threshold=0.25))
    assert assert_lava_agrees(graph, [batch_for(graph, 2)], tmp_path / "net", stock=True) > 0.05


def test_max_pooled_input_must_be_binary(tmp_path):
    net = Builder(events=True)
    graph = net.graph(net.neuron(net.conv(net.pool(net.input, kind=ir.MaxPool), 4)))
    with pytest.raises(DeployError, match="0 and 1 only"):
        assert_lava_agrees(graph, [batch_for(graph, 2), 2 * batch_for(graph, 2)], tmp_path / "net")
