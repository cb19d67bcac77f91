"""Real Lava against the reference engine in float, and against the fixed-point engine in integers."""

import json
from collections import Counter

import numpy as np
import pytest

from snn_deploy import ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.messages.errors import DeployError
from snn_deploy.targets import Job
from snn_exporters.lava import LavaTarget, Loihi2Target
from snn_exporters.loihi.engine import FixedEngine
from snn_exporters.loihi.quantise import quantise
from tests.exporters.lava.running import assert_lava_agrees
from tests.exporters.loihi.networks import off_the_grid, random_graph
from tests.support.graphs import Builder, batch_for, shift_network
from tests.support.tiers import slow_except


@pytest.mark.parametrize(
    ("steps", "shifts", "inclusive"),
    slow_except([(1, 2, True), (2, 2, False), (4, 4, True), (16, 1, False)], (2, 2, False)),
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


@pytest.mark.parametrize("seed", slow_except([1, 5], 1))
def test_random_networks_in_float(seed, tmp_path):
    graph = random_graph(seed)
    assert assert_lava_agrees(graph, [batch_for(graph, 3)], tmp_path / "net", stock=seed == 1) > 0.05


@pytest.mark.parametrize("seed", slow_except([0, 2, 23, 31], 0))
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
    strongest = np.broadcast_to(1.0 * (graph["linear"].weight[0] > 0), graph.sample_shape)
    batch = np.stack([strongest, 0 * strongest, -strongest, batch_for(graph)[0]]).astype(np.float32)
    assert layer.inhibited_steps == 1
    assert assert_lava_agrees(graph, [batch], tmp_path / "net", network) > 0.05


def test_stock_convolutions_take_128_channels_and_128_pixels(tmp_path):
    net = Builder((1, 1, 130), steps=1)
    x = net.neuron(net.conv(net.input, 130, kernel=1, padding=0, stride=65), threshold=0.25)
    graph = net.graph(net.neuron(net.conv(x, 2, kernel=1, padding=0), threshold=0.25))
    assert assert_lava_agrees(graph, [batch_for(graph, 2)], tmp_path / "net", stock=True) > 0.05


@pytest.mark.parametrize(("seed", "fixed"), slow_except([(2, False), (6, True)], (6, True)))
def test_random_networks_with_any_reset_and_with_sums_of_spikes(seed, fixed, tmp_path):
    graph = random_graph(seed, blocks=2, any_reset=True)
    network = quantise(graph, batch_for(graph, 16)) if fixed else None
    assert assert_lava_agrees(graph, [batch_for(graph, 4)], tmp_path / "net", network) > 0.05


def test_subtracting_layers_with_sums_that_lose_low_bits_in_stock_processes(tmp_path):
    net = Builder((60,), steps=12)
    x = net.input
    for size, reset in [(40, ir.Reset.SUBTRACT_NEXT), (10, ir.Reset.SUBTRACT)]:
        x = net.neuron(net.linear(x, size), decay=0.95, reset=reset, reset_value=1.0)
    graph = off_the_grid(net.graph(x))
    batch = batch_for(graph, 16)
    network = quantise(graph, batch)
    assert network.circuit.populations[0].projections[0].exponent < 0
    assert not network.always_silent
    assert min(layer.agreement_alone for layer in network.layers) > 0.9
    assert assert_lava_agrees(graph, [batch[:3]], tmp_path / "net", network, stock=True) > 0.05


def test_a_delay_longer_than_a_synapse_holds(tmp_path):
    net = Builder((4,), steps=70, events=True)
    x = net.neuron(net.input)
    graph = net.graph(
        net.neuron(net.add(*(net.node(ir.Delay, [x], steps=n) for n in (1, 63, 66))), threshold=0.5)
    )
    batch = batch_for(graph, 2)
    assert assert_lava_agrees(graph, [batch], tmp_path / "net", quantise(graph, batch)) > 0.02


def test_max_pooled_event_counts_must_keep_to_their_levels(tmp_path):
    net = Builder(events=True)
    graph = net.graph(net.neuron(net.conv(net.pool(net.input, kind=ir.MaxPool), 4))).with_input(levels=(0, 3))
    counts = sum(batch_for(graph, 2, seed) for seed in range(3))
    assert assert_lava_agrees(graph, [counts], tmp_path / "net", quantise(graph, counts)) > 0.05
    with pytest.raises(DeployError, match="from 0 to 3 only"):
        FixedEngine(quantise(graph, counts)).trace(2 * counts)
