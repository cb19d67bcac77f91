import json
import shutil
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest

import snn_deploy
from snn_deploy import ir
from snn_deploy.messages.errors import DeployError, VerificationError
from snn_exporters.lava.supervisor import lava_worker
from snn_exporters.netx.stored import stored_network
from tests.exporters.netx.files import by_the_rule, conv, dense, neuron, pool, spike_trains, weights, write
from tests.support.graphs import Builder, batch_for

FIXTURES = Path(__file__).parents[2] / "fixtures"
RANDOM = np.random.default_rng(0)
LEAKY = neuron(current=2000, threshold=300)

NETWORKS = {
    "delays": (
        (9,),
        [
            dense(8, 9, delay=np.array([0, 1, 4, 2, 62, 0, 3, 1], "f")),
            dense(7, 8, delay=RANDOM.integers(0, 4, 8)),
            dense(6, 7, delay=RANDOM.integers(0, 6, (6, 7)), bias=weights(6) // 4, **LEAKY),
        ],
    ),
    "maps": (
        (2, 7, 6),
        [
            conv([4, 7, 5], 2, bias=weights(4) // 4, **LEAKY),
            pool([4, 4, 3], delay=[0, 2, 1, 0]),
            conv([6, 4, 2], 2, groups=2, delay=[0, 1, 3, 0, 0, 1]),
            {"type": "flatten", "shape": [48, 1, 1]},
            dense(5, 48, **neuron(threshold=900)),
        ],
    ),
    "wide weights": (
        (2, 3, 2),
        [
            dense(8, 12, weight=RANDOM.integers(0, 256, (8, 12)), **neuron(threshold=900)),
            dense(5, 8, weight=np.resize([-256, 254, 130], (5, 8))),
        ],
    ),
    "readout": ((9,), [dense(8, 9), dense(3, 8, bias=[1, -2, 3], **neuron(900, threshold=2**18 - 1))]),
    "no last neurons": ((9,), [dense(8, 9), {"type": "dense", "shape": [3], "weight": weights(3, 8)}]),
}


def opened(name, folder):
    frame, layers = NETWORKS[name]
    x = spike_trains(3, 16, *frame)
    return snn_deploy.load(write(folder / "a.net", layers), x), x, layers


def assert_follows_the_rule(name, folder, backend):
    graph, x, layers = opened(name, folder)
    result = snn_deploy.simulate(graph, x, backend, precision="fixed", spikes=len(x))
    trains, potentials = by_the_rule(layers, x)
    for found, expected in zip(result.spikes.values(), trains, strict=False):
        assert 0.02 < expected.mean() < 0.9
        np.testing.assert_array_equal(found, expected)
    np.testing.assert_array_equal(result.output, trains[-1] if trains[-1].any() else potentials)


@pytest.mark.parametrize("name", NETWORKS)
def test_fixed_precision_runs_the_files_integers(name, tmp_path):
    assert_follows_the_rule(name, tmp_path, "reference")


def test_lava_runs_them_with_samples_back_to_back(tmp_path):
    assert_follows_the_rule("maps", tmp_path, "lava")


def test_lava_dls_loader_means_the_same_by_a_delay(tmp_path):
    graph, x, _ = opened("delays", tmp_path)
    with h5py.File(shutil.copy(tmp_path / "a.net", tmp_path / "b.net"), "a") as file:
        for index in (2, 1, 0):
            file.move(f"layer/{index}", f"layer/{index + 1}")
        file["layer/0/type"], file["layer/0/shape"] = b"input", [9]
        loader = {"reset_interval": 32, "reset_offset": 1, "input_message_bits": 24}
        neurons = {f"layer{n}": {"path": str(n), "role": "neuron", "start": n + 1} for n in range(3)}
        file.attrs["snn_deploy"] = json.dumps(
            {"version": 1, "steps": 16, "loader": loader, "neurons": neurons, "output": "layer2"}
        )
    with lava_worker(tmp_path / "b.net", netx=True) as worker:
        theirs = worker.run(x[:1].astype(np.int32))["layer2"]
    assert theirs.any()
    np.testing.assert_array_equal(stored_network(graph, x).trace(x[:1]).output, theirs.swapaxes(0, 1))


def test_oxford(test_data):
    with np.load(test_data / "lava-dl/oxford.npz") as stored:
        x, expected = stored["x"], stored["expected"]
    graph = snn_deploy.load(test_data / "lava-dl/oxford.net", x)
    np.testing.assert_array_equal(snn_deploy.simulate(graph, x).output, expected)
    assert "layer1 15%" in graph.float_warnings[0]
    assert snn_deploy.profile(graph, x).layers[-1].spikes == expected.sum()


def test_pilotnet(test_data):
    with np.load(test_data / "lava-dl/pilotnet.npz") as stored:
        bias, *expected = stored.values()
    x = (bias[None].astype(np.float32) + 4) / 80
    graph = snn_deploy.load(test_data / "lava-dl/pilotnet.net", x)
    found = snn_deploy.simulate(graph, x, precision="fixed", spikes=1).spikes
    for ours, theirs in zip(found.values(), expected, strict=True):
        np.testing.assert_array_equal(ours[0], theirs)


def test_a_file_of_version_1_gives_its_stored_outputs():
    graph = snn_deploy.load(FIXTURES / "netx_v1.net")
    with np.load(FIXTURES / "netx_v1.npz") as stored:
        x = (stored["inputs"].reshape(-1, 2, 4, 4) / graph.input_scale).astype(np.float32)
        expected = stored["outputs"].mean(0) / 8192
    np.testing.assert_allclose(snn_deploy.simulate(graph, x, precision="fixed").output, expected, rtol=1e-6)


@pytest.mark.parametrize("events", [False, True])
def test_our_export_comes_back_with_the_same_integers(events, tmp_path):
    from snn_deploy.targets import Job
    from snn_exporters.lava import NetxTarget

    net = Builder((2, 6, 5), events=events)
    x = net.neuron(net.conv(net.norm(net.input), 4))
    graph = net.graph(net.linear(net.flatten(net.neuron(net.conv(x, 3, stride=2))), 5))
    batch, target, traces = batch_for(graph, 4), NetxTarget(), []
    for name in ("a.net", "b.net", "c.net"):
        network = target.quantise(graph, batch, "fixed")
        target.write(Job(graph=graph, examples=batch, fixed=network), tmp_path / name)
        traces.append(network.trace(batch, record=True))
        graph = snn_deploy.load(tmp_path / name, batch)
    for trace in traces[1:]:
        np.testing.assert_array_equal(trace.output, traces[0].output)
        for found, expected in zip(trace.spikes.values(), traces[0].spikes.values(), strict=True):
            assert expected.any()
            np.testing.assert_array_equal(found, expected)


def test_an_export_as_netx_keeps_the_integers(tmp_path):
    layers = [
        dense(8, 9, bias=weights(8) // 4, **LEAKY),
        dense(5, 8, weight=np.resize([-256, 254, 130], (5, 8))),
    ]
    x = spike_trains(2, 8, 9)
    snn_deploy.export(snn_deploy.load(write(tmp_path / "a.net", layers), x), x, "netx", tmp_path / "b.net")
    again = snn_deploy.simulate(snn_deploy.load(tmp_path / "b.net", x), x, precision="fixed")
    assert again.output.any()
    np.testing.assert_array_equal(again.output, by_the_rule(layers, x)[0][-1])


@pytest.mark.parametrize("target", ["nir", "onnx"])
def test_other_targets_take_the_float_graph_and_say_so(target, tmp_path):
    graph, x, _ = opened("maps", tmp_path)
    result = snn_deploy.export(graph, x, target, tmp_path / f"a.{target}")
    assert result.verification.spike_agreement > 0.999
    assert any("float graph" in text for text in (*result.warnings, *graph.notes))


def test_the_float_graph_is_held_to_the_files_integers(tmp_path):
    """Truncation takes 1 a step off each current, so only the float graph's neurons keep firing."""
    layers = [dense(4, 4, weight=2 * np.eye(4), bias=48 * np.eye(4)[0], **neuron(2, 0, 3))]
    x = np.tile(np.eye(4, dtype=np.float32), (4, 1))[:, None] * (np.arange(200) == 0)[:, None]
    graph = snn_deploy.load(write(tmp_path / "a.net", layers), x)
    with pytest.raises(snn_deploy.VerificationError, match="Against the file's integers, the float graph"):
        snn_deploy.export(graph, x, "nir", tmp_path / "a.nir")
    for run in (snn_deploy.simulate, snn_deploy.profile):
        assert not run(graph, x).warnings
        assert set(graph.float_warnings) & set(run(graph, x, precision="float").warnings)


def test_without_decays_the_float_graph_is_exact_and_is_counted(tmp_path):
    layers, x = [dense(8, 9, bias=weights(8) // 4, **neuron(0, 4096, 300))], spike_trains(2, 6, 9)
    graph = snn_deploy.load(write(tmp_path / "a.net", layers), x)
    assert not graph.warnings + graph.float_warnings and "every spike" in graph.notes[0]
    expected = (x @ (layers[0]["weight"] != 0).T).sum()
    assert snn_deploy.profile(graph, x).to_dict()["total"]["ac"] == expected


def test_fractions_are_not_rounded_to_spikes(tmp_path):
    graph, x, _ = opened("readout", tmp_path)
    with pytest.raises(DeployError, match="no input layer to encode fractions"):
        snn_deploy.simulate(graph, x / 2, precision="fixed")


def test_a_changed_graph_does_not_pass_for_the_file(tmp_path):
    graph, x, _ = opened("readout", tmp_path)
    changed = graph.with_nodes(
        replace(node, threshold=node.threshold + 1) if isinstance(node, ir.Neuron) else node
        for node in graph.nodes
    )
    with pytest.raises(VerificationError, match="threshold"):
        snn_deploy.simulate(changed, x, precision="fixed")
