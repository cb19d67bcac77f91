import json
from contextlib import suppress

import h5py
import nir
import numpy as np
import pytest
import torch

import snn_deploy
from snn_deploy import ir
from snn_deploy.data import open_samples
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.messages.errors import DeployError
from snn_deploy.settling.scores import scoring_of
from snn_deploy.targets import Job
from snn_exporters.nir import NirTarget, reader
from snn_exporters.onnx import OnnxTarget
from tests.exporters.nir.nir_interpreter import Machine

RNG = np.random.default_rng(0)


def run(graph, x):
    return SequenceEngine(graph).trace(np.asarray(x, np.float32)).output


def full(shape, **values):
    return {key: np.full(shape, float(value)) for key, value in values.items()}


def read_nir(path, **options):
    """With NIR's own reset, which files in the habits of some writers must be told."""
    return reader.read_nir(path, **{"reset": "hard"} | options)


def lif(shape, **values):
    return nir.LIF(**full(shape, **{"tau": 2e-4, "r": 2, "v_leak": 0, "v_threshold": 0.51} | values))


def weights(*shape):
    return RNG.integers(-4, 6, shape) / 8


@pytest.fixture
def saved(tmp_path):
    def save(*layers, shape=(3,), edges=(), metadata=None, **named):
        chain = {"input": nir.Input(np.array(shape)), **{f"n{i}": layer for i, layer in enumerate(layers)}}
        chain["output"] = nir.Output(np.array([1]))
        edges = [*zip(chain, list(chain)[1:], strict=False), *edges]
        nir.write(path := tmp_path / "net.nir", nir.NIRGraph(chain | named, edges, metadata or {}, False))
        return path

    return save


def test_the_norse_trace(test_data):
    x, voltage, spikes = np.loadtxt(test_data / "nir-paper/lif_norse.csv", delimiter=",").T
    graph = read_nir(test_data / "nir-paper/lif_norse.nir", steps=1000, temporal=True, dt=1e-4)
    potentials = []

    def fire(neuron, step, excess):
        potentials.append(0 if excess > 0 else excess.item() + neuron.threshold.item())
        return (excess > 0).float()

    found = SequenceEngine(graph).run(torch.tensor(x, dtype=torch.float32).view(1, -1, 1), fire).ravel()
    assert np.flatnonzero(found).tolist() == np.flatnonzero(spikes).tolist() == [460, 510, 710, 760]
    np.testing.assert_allclose(potentials, voltage, rtol=0, atol=1e-7)


@pytest.mark.slow
def test_the_sinabs_cnn_classifies_every_recording(test_data):
    graph = read_nir(test_data / "nir-paper/cnn_sinabs.nir", steps=300, temporal=True, dt=1)
    batches = open_samples(test_data / "nmnist_test_1ms.npz").batches(10, temporal=True)
    assert (
        sum(
            (scoring_of(graph, None).scores(run(graph, batch.x)).argmax(1) == batch.y).sum()
            for batch in batches
        )
        == 100
    )


def test_the_rockpool_file_that_fails_type_checks(test_data):
    x = np.loadtxt(test_data / "nir-paper/lif_norse.csv", delimiter=",")[None, :, :1]
    path = test_data / "nir-paper/lif_rockpool.nir"
    assert run(read_nir(path, steps=1000, temporal=True), x).sum() == 4


@pytest.mark.parametrize("target", [NirTarget(), OnnxTarget()], ids=["nir", "onnx"])
def test_the_braille_network_flat_nested_and_exported(test_data, target, tmp_path):
    path = test_data / "nir-paper/braille_noDelay_bias_zero.nir"
    x = (np.random.default_rng(0).random((4, 60, 12)) < 0.05).astype(np.float32)
    machine = Machine(nir.read(path), 1e-4, len(x))
    for step in range(60):
        machine.step({"input": x[:, step]})
    expected = np.stack(machine.history["output"], axis=1)
    assert 0 < expected.mean() < 1
    nested = read_nir(path.with_stem(f"{path.stem}_subgraph"), steps=60, temporal=True)
    assert any("lif1.lif1" in note for note in nested.notes)
    for graph in (read_nir(path, steps=60, temporal=True), nested):
        np.testing.assert_array_equal(run(graph, x), expected)
    target.write(job := Job(graph=nested, examples=x), tmp_path / "again")
    np.testing.assert_array_equal(next(target.run(job, tmp_path / "again", [x], False)).output, expected)


def test_every_kind_of_node_against_the_independent_interpreter(tmp_path):
    pool = np.array([2, 2]), np.array([1, 1]), np.array([1, 0])
    times = {"tau_mem": 4e-4, "tau_syn": 2e-4, "r": 4, "v_leak": 0, "w_in": 2}
    graph = nir.NIRGraph.from_list(
        nir.Conv2d((6, 6), weights(3, 2, 3, 3), 1, 1, 1, 1, weights(3)),
        nir.IF(**full((3, 6, 6), r=1e4, v_threshold=0.51, v_reset=-0.25)),
        nir.SumPool2d(*pool),
        nir.Threshold(np.full((3, 7, 5), 2.5)),
        nir.AvgPool2d(*pool),
        nir.Delay(np.full((3, 8, 4), 2e-4)),
        nir.Flatten({"input": np.array([3, 8, 4])}, 1, 2),
        nir.Conv1d(32, weights(2, 3, 3), 4, 1, 2, 1, weights(2)),
        nir.CubaLIF(**full((2, 8), **times, v_threshold=1.01)),
        nir.Flatten({"input": np.array([2, 8])}, 0),
        nir.Linear(weights(5, 16)),
        nir.Scale(weights(5)),
        nir.CubaLI(**full(5, **times)),
        nir.LI(**full(5, tau=2e-4, r=3, v_leak=0)),
        nir.I(np.full(5, 1e4)),
    )
    nir.write(tmp_path / "all.nir", graph)
    x, machine = RNG.random((3, 8, 2, 6, 6)) < 0.3, Machine(graph, 1e-4, 3)
    for step in range(8):
        machine.step({"input": x[:, step]})
    assert 0 < np.mean(machine.history["cubalif"]) < 1
    found = run(read_nir(tmp_path / "all.nir", steps=8, temporal=True), x)
    np.testing.assert_allclose(found, np.stack(machine.history["output"], axis=1), rtol=1e-5, atol=1e-6)


def test_a_delay_for_each_element(saved):
    graph = read_nir(saved(nir.Delay(np.array([0, 1, 3.0]))), steps=4, temporal=True, dt=1)
    x = np.zeros((1, 4, 3))
    x[0, 0] = 1
    assert run(graph, x)[0].argmax(axis=0).tolist() == [0, 1, 3]


def test_potentials_start_at_the_leak_voltage(saved):
    graph = read_nir(saved(nir.LI(**full(3, tau=2e-4, r=1, v_leak=-1))), dt=1e-4, steps=2, temporal=False)
    assert run(graph, np.ones((1, 3)))[0, :, 0].tolist() == [-0.5, -0.25]


def test_same_padding_groups_and_a_batch_axis_in_the_shapes(saved):
    conv = nir.Conv2d((4, 4), np.ones((2, 1, 2, 2)), 1, "same", 1, 2, np.zeros(2))
    path = saved(
        conv, nir.Flatten({"input": np.array([2, 4, 4])}), nir.Linear(np.ones((1, 32))), shape=(1, 2, 4, 4)
    )
    assert run(read_nir(path, steps=1), np.ones((1, 1, 2, 4, 4))).item() == 2 * 7 * 7


def test_a_file_with_only_the_documented_metadata_runs_as_it_stands(saved, tmp_path):
    facts = {"snn_deploy": json.dumps({"dt": 1, "steps": 2, "latency": 1, "readout": "sum"})}
    edges = [("valid", "output"), ("input", "output")]
    path = saved(
        nir.Delay(np.ones(1)), shape=(1,), edges=edges, metadata=facts, valid=nir.Input(np.array([1]))
    )
    graph, x = read_nir(path, reset=None), np.full((1, 1), 10, np.float32)
    assert run(graph, x).item() == (10 + 10 + 1) + 10
    for target in (NirTarget(), OnnxTarget()):
        target.write(job := Job(graph=graph, examples=x), tmp_path / "again")
        assert next(target.run(job, tmp_path / "again", [x], False)).output.item() == 31


def test_an_assumed_time_step_is_stated(saved):
    assert "0.0001 s is assumed" in read_nir(saved(lif(3)), steps=2).notes[0]
    graph = read_nir(saved(nir.IF(**full(3, r=1, v_threshold=1))), steps=2, temporal=True)
    assert "1 s is assumed" in graph.notes[0]
    assert graph.readout is ir.Readout.STEPS


@pytest.mark.parametrize(
    ("layer", "options", "message"),
    [
        (lif(3), {"steps": None}, "--steps"),
        (lif(3), {"dt": 1.0}, "too short for steps of 1 s"),
        (lif(3), {"dt": -1.0}, "above zero"),
        (lif(4), {}, "n0  is damaged"),
        (lif(3, v_threshold=np.nan), {}, "NaN"),
        (nir.Delay(np.full(3, -1e-4)), {"dt": 1e-4}, "negative"),
        (nir.Delay(np.full(3, 1.5e-4)), {"dt": 1e-4}, "no whole number"),
        (nir.Linear(np.ones((2, 5))), {}, "cannot make shape"),
    ],
)
def test_bad_nodes_and_settings(saved, layer, options, message):
    with pytest.raises(DeployError, match=message):
        read_nir(saved(layer), **{"steps": 2} | options)


def declare_huge(file):
    file["node/nodes/n0"].create_dataset("huge", (2**20, 2**20), "f4", chunks=(8, 8))


def declare_many(file):
    for index in range(5):
        file["node/nodes/n0"].create_dataset(f"large{index}", (2**27,), "f8", chunks=(8,))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (declare_huge, "the limit is 134,217,728"),
        (declare_many, "4 GiB"),
        (lambda file: file.create_group("node" + "/nodes/g" * 40), "32 deep"),
        (lambda file: file.__setitem__("node/nodes/self", file["node"]), "two places"),
        (lambda file: file.__setitem__("node/other", h5py.ExternalLink("other.h5", "/")), "links"),
        (lambda file: file.__setitem__("node/metadata/snn_deploy", '{"version": 3}'), "upgrade"),
        (lambda file: file.__setitem__("node/metadata/snn_deploy", "{"), "damaged metadata"),
        (lambda file: file.move("node/nodes/n0", "node/n0"), "an edge names n0"),
        (lambda file: file.move("node", "other"), "no NIR graph"),
    ],
)
def test_limits_and_damage(saved, edit, message):
    with h5py.File(path := saved(lif(3)), "r+") as file:
        edit(file)
    with pytest.raises(DeployError, match=message):
        read_nir(path, steps=2)


@pytest.mark.parametrize("keep", [0, 5, 0.5, 0.99])
def test_truncated_files(saved, keep):
    data = (path := saved(lif(3))).read_bytes()
    path.write_bytes(data[: int(keep if keep > 1 else keep * len(data))])
    with pytest.raises(DeployError, match="truncated or damaged"):
        read_nir(path, steps=2)


def test_a_damaged_string_heap_does_not_hang(saved):
    data = bytearray((path := saved(lif(3))).read_bytes())
    first = data.index(b"GCOL") + 16
    data[first : first + 16] = bytes(16)
    path.write_bytes(data)
    with pytest.raises(DeployError, match="truncated or damaged"):
        read_nir(path, steps=2)


@pytest.mark.slow
def test_fuzzed_fields_give_a_graph_that_runs_or_a_clear_error(saved):
    rng = np.random.default_rng(0)
    layers = (
        nir.Conv2d((4, 4), weights(2, 1, 3, 3), 1, 1, 1, 1, weights(2)),
        nir.SumPool2d(np.array([2, 2]), np.array([2, 2]), np.array([0, 0])),
        nir.Flatten({"input": np.array([2, 2, 2])}, 0),
        nir.Affine(weights(3, 8), weights(3)),
        lif(3),
    )
    path = saved(
        *layers, shape=(1, 4, 4), edges=[("n4", "back"), ("back", "n4")], back=nir.Delay(np.full(3, 1e-4))
    )
    whole, refused = path.read_bytes(), 0
    odd = [
        0,
        -1,
        2**40,
        0.5,
        np.nan,
        np.inf,
        "text",
        "LIF",
        "Input",
        [],
        [[1, 2]],
        [3, 0, 1],
        ["a"],
        [["n0", "n0"]],
        True,
    ]
    for _ in range(120):
        path.write_bytes(whole)
        with h5py.File(path, "r+") as file:
            file.visit((keys := []).append)
            del file[key := rng.choice(keys)]
            with suppress(IndexError):
                file[key] = odd[rng.integers(len(odd) + 2)]
        try:
            graph = read_nir(path, steps=2)
            run(graph, np.ones((1, *graph.sample_shape)))
        except DeployError:
            refused += 1
    assert 40 < refused < 120


def test_fuzzed_bytes_give_a_graph_or_a_clear_error(saved):
    whole = np.fromfile(path := saved(lif(3)), np.uint8)
    rng, refused = np.random.default_rng(0), 0
    for _ in range(100):
        data = whole.copy()
        data[rng.choice(np.flatnonzero(whole), 2)] = rng.integers(0, 256, 2)
        data.tofile(path)
        try:
            assert read_nir(path, steps=2).input.shape
        except DeployError:
            refused += 1
    assert refused > 50


def test_load_gives_the_reader_its_own_options_and_what_the_data_shows(saved):
    path, events = saved(nir.IF(**full(3, r=1, v_threshold=1))), np.ones((2, 5, 3), np.float32)
    graph = snn_deploy.load(path, events, temporal=True, dt=0.5, nir_reset="subtract")
    assert (graph.steps, graph.input.signal) == (5, ir.Signal.SPIKES)
    assert (graph.neurons[0].reset, graph.neurons[0].gain) == (ir.Reset.SUBTRACT, 0.5)
    assert snn_deploy.load(path, events / 2, temporal=True, nir_reset="hard").input.signal is ir.Signal.ANALOG


def test_only_a_nir_file_takes_a_reset():
    with pytest.raises(DeployError, match=r"`nir_reset` is for a \.nir file"):
        snn_deploy.load("other.net", nir_reset="hard")
