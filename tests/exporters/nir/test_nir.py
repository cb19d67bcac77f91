import json
import tracemalloc
from dataclasses import replace

import h5py
import nir
import numpy as np
import pytest

import snn_deploy
from snn_deploy import ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.messages.errors import DeployError, Refusal
from snn_deploy.passes.lower_shifts import buffer_bits, lower_shifts
from snn_deploy.targets import Job
from snn_exporters.nir import NirTarget
from snn_exporters.nir.reader import read_nir
from tests.exporters import networks
from tests.exporters.networks import (
    BEYOND_NIR,
    CONSTRUCTIONS,
    ENDS,
    FORMULAS,
    MAPS,
    OTHER_ENDS,
    assert_fires,
    assert_same,
    exported,
    stack,
)
from tests.exporters.nir.nir_interpreter import run_file
from tests.support.graphs import Builder, batch_for, shift_network
from tests.support.tiers import slow_except

TARGET = NirTarget()
QUICK_CONSTRUCTS = (
    *("lif", "inclusive", "current based", "per neuron", "shift", "norm before conv", "groups"),
    *("max pool", "and", "concatenation", "recurrent", "leaky readout", "tokens"),
)
QUICK_CONSTRUCTIONS = ("subtract", "analog shift", "max of sums", "staircase", "integer lif")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "net.nir"


def check(graph, path, again=True):
    """The file is the network: for an independent interpreter, for `run`, read back, and exported again."""
    job, expected = exported(TARGET, graph, path)
    steps, history = run_file(path, job.examples, graph.temporal)
    with h5py.File(path) as file:
        origins = json.loads(file["node/metadata/snn_deploy"][()])["nodes"]
    for node, origin in origins.items():
        if (spikes := expected.spikes.get(origin.get("name"))) is not None:
            np.testing.assert_array_equal(
                history[node][origin["lag"] :][: graph.steps].ravel(), spikes.ravel()
            )
    steps = steps.reshape(*steps.shape[:2], *graph[graph.output].shape)
    np.testing.assert_allclose(graph.read_out(steps), expected.output, rtol=0, atol=1e-9)
    [found] = TARGET.run(job, path, [job.examples], record=True)
    assert_same(found, expected)
    assert all(found.spikes[name].shape == spikes.shape for name, spikes in expected.spikes.items())
    back = read_nir(path)
    assert [type(node) for node in back.nodes] == [type(node) for node in graph.nodes]
    assert_same(SequenceEngine(back).trace(job.examples, record=True), expected)
    if again:
        TARGET.write(job := replace(job, graph=back), path)
        assert_same(next(TARGET.run(job, path, [job.examples], record=True)), expected)
    return expected


@pytest.mark.parametrize(
    ("steps", "shifts", "inclusive"),
    slow_except([(1, 2, True), (2, 4, False), (4, 2, True), (16, 1, False)], (4, 2, True)),
)
def test_shifts_in_series_with_shortcuts(path, steps, shifts, inclusive):
    graph = shift_network(steps, shifts, inclusive)
    assert_fires(check(graph, path, again=False))
    facts = json.loads(nir.read(path).metadata["snn_deploy"])
    assert (facts["dt"], facts["steps"], facts["latency"], facts["readout"]) == (1e-4, steps, shifts, "mean")
    back = read_nir(path)
    assert [n.name for n in back.neurons] == [n.name for n in graph.neurons]
    assert lower_shifts(back).latency == shifts
    bits = [sum(buffer_bits(lower_shifts(each)).values()) for each in (back, graph)]
    assert bits[0] == bits[1] or steps == 1  # one step has no past or future to hold


@pytest.mark.parametrize("name", slow_except(MAPS | ENDS, *QUICK_CONSTRUCTS))
def test_each_construct(path, name):
    assert_fires(check(stack((MAPS | ENDS)[name]), path))


@pytest.mark.parametrize(
    "name",
    slow_except(
        ["fires at rest", "no reset", "constant per step", "recurrent map", "concatenation", "max pool"],
        "recurrent map",
    ),
)
def test_constructs_that_run_late(path, name):
    assert_fires(check(networks.around_shifts(MAPS[name]), path, again=False))


@pytest.mark.parametrize(
    ("name", "late"),
    slow_except(
        [
            *((name, True) for name in CONSTRUCTIONS | FORMULAS),
            *(
                (name, False)
                for name in ("subtract", "subtract next", "max of signed sums", "staircase", "starts high")
            ),
        ],
        *((name, True) for name in QUICK_CONSTRUCTIONS),
    ),
)
def test_each_construction(path, name, late):
    block = (CONSTRUCTIONS | FORMULAS)[name]
    expected = check(networks.around_shifts(block) if late else stack(block), path, again=False)
    assert all(spikes.any() and not spikes.all() for spikes in expected.spikes.values())


@pytest.mark.parametrize("name", slow_except(OTHER_ENDS, "attention"))
def test_each_construction_that_changes_the_shape(path, name):
    assert check(stack(MAPS["shift"], OTHER_ENDS[name]), path, again=False).output.std() > 0


@pytest.mark.parametrize("seed", slow_except(range(6), 0))
def test_random_networks(path, seed):
    check(networks.random_network(seed), path, again=False)


@pytest.mark.parametrize("name", BEYOND_NIR)
def test_what_nir_cannot_hold_is_refused_with_a_way_out(path, name):
    block, word = BEYOND_NIR[name]
    graph = networks.around_shifts(block)
    blockers = TARGET.blockers(graph)
    assert blockers
    assert all(word in blocker.reason and "c or onnx" in blocker.reason for blocker in blockers)
    with pytest.raises(Refusal) as refusal:
        exported(TARGET, graph, path)
    assert list(refusal.value.blockers) == blockers
    assert not path.exists()


def test_all_blockers_come_at_once():
    graph = stack(BEYOND_NIR["growing"][0], BEYOND_NIR["analog max"][0])
    assert [blocker.path for blocker in TARGET.blockers(graph)] == ["neuron#2", "maxpool"]


@pytest.mark.parametrize("decay", [0.1, 0.2, 0.9, 0.99, 1 / 3])
@pytest.mark.parametrize("inclusive", [False, True])
def test_decays_survive_and_ties_fall_the_same_way(path, decay, inclusive):
    net = Builder((64,), steps=1)
    values = np.random.default_rng(0).random((1, 64), np.float32)
    graph = net.graph(net.neuron(net.input, decay=decay, threshold=values[0], inclusive=inclusive))
    target = NirTarget(dt=1e-3)
    target.write(job := Job(graph=graph, examples=values), path)
    assert read_nir(path).neurons[0].decay == np.float32(decay)
    assert (next(target.run(job, path, [values], record=False)).output == inclusive).all()
    assert (run_file(path, values, temporal=False)[0] == inclusive).all()


def test_a_recurrent_layer_is_a_plain_cycle(path):
    exported(TARGET, stack(ENDS["recurrent"]), path)
    graph = nir.read(path)
    assert set(graph.inputs) == {"input"}
    assert not any(isinstance(node, nir.Delay) for node in graph.nodes.values())
    assert any((b, a) in graph.edges for a, b in graph.edges)


def test_an_input_that_the_model_unflattens_comes_with_its_axes(path):
    net = Builder((36,))
    graph = net.graph(net.neuron(net.conv(net.node(ir.Reshape, [net.input], (1, 6, 6)), 3)))
    assert_fires(check(graph, path))
    assert nir.read(path).nodes["input"].input_type["input"].tolist() == [1, 6, 6]


def test_layer_names_stay_text(path):
    net = Builder()
    x = net.input
    names = ["a/b", ".", "output", "valid", '=x"<b>', "слой", "a_b", "nul\0"]
    for name in names:
        x = net.neuron(net.conv(x, 2), name=name, threshold=0.25)
    check(net.graph(net.linear(net.flatten(net.shift(x)), 2)), path, again=False)
    assert [neuron.path for neuron in read_nir(path).neurons] == names


def test_notes_name_the_importers_that_would_misread(path):
    def verdict(graph, importer):
        note = TARGET.write(Job(graph=graph, examples=batch_for(graph)), path).notes[-1]
        return next(clause for clause in note.split(";") if importer in clause)

    assert "wrong results" in verdict(shift_network(), "Norse")
    assert "an error" in verdict(shift_network(), "snnTorch")
    assert "(on a loop)" in verdict(stack(ENDS["recurrent"]), "snnTorch")
    assert "the same results" in verdict(stack(MAPS["lif"]), "Norse")


def on_the_input(block, events=True, signal=None, levels=None):
    net = networks.Balanced((4, 4, 4), steps=5, events=events)
    graph = net.graph(block(net, net.input), readout=ir.Readout.STEPS)
    return graph.with_input(signal=signal or graph.input.signal, levels=levels)


@pytest.mark.parametrize("levels", [(0, 6), (-2, 3)])
@pytest.mark.parametrize("name", ["max pool", "shift", "analog shift", "scale per step", "squared"])
def test_event_counts_up_to_those_in_the_data(path, name, levels):
    blocks = MAPS | CONSTRUCTIONS | {"squared": lambda net, x: net.node(ir.Product, [x, x])}
    graph = on_the_input(blocks[name], levels=levels)
    x = (
        np.random.default_rng(0)
        .integers(levels[0], levels[1] + 1, (3, *graph.sample_shape))
        .astype(np.float32)
    )
    notes = TARGET.write(Job(graph=graph, examples=x), path).notes
    assert any(f"right for {levels[0]} to {levels[1]} events" in note for note in notes)
    expected = SequenceEngine(graph).trace(x).output
    assert expected.std() > 0
    np.testing.assert_array_equal(graph.read_out(run_file(path, x, True)[0]), expected)
    assert read_nir(path).input.levels == levels


@pytest.mark.parametrize("value", [3, 0.5])
@pytest.mark.parametrize("command", [snn_deploy.simulate, snn_deploy.profile])
def test_a_file_that_is_read_back_refuses_counts_that_its_nodes_get_wrong(path, command, value):
    graph = on_the_input(MAPS["max pool"], levels=(0, 2))
    x = np.zeros((2, *graph.sample_shape), np.float32)
    x.flat[:3] = 1, 1, value
    TARGET.write(Job(graph=graph, examples=np.ones_like(x)), path)
    with pytest.raises(snn_deploy.DeployError, match=f"0 to 2 events a bin, but a sample has {value}"):
        command(snn_deploy.load(path, x), x)


def test_counts_need_a_bound_only_where_thresholds_stand_for_them(path):
    [blocker] = TARGET.blockers(on_the_input(MAPS["max pool"]))
    assert "analog or unbounded" in blocker.reason
    exported(TARGET, on_the_input(MAPS["lif"], levels=(0, 3)), path)
    assert read_nir(path).input.levels is None


def shifted_into(**neuron):
    return lambda net, x: net.neuron(net.shift(net.norm(net.conv(x, 4))), **neuron)


@pytest.mark.parametrize(
    ("events", "block"),
    [
        (False, shifted_into(reset=ir.Reset.SUBTRACT, reset_value=1, synapse_decay=0.5)),
        (False, CONSTRUCTIONS["two analog shifts"]),
        (False, CONSTRUCTIONS["scale per step"]),
        (True, shifted_into()),
        (True, shifted_into(reset_value=-0.5, gain=0.5, threshold=0.5)),
        (True, MAPS["shift"]),
    ],
)
def test_a_shift_or_a_scale_on_analog_data(path, events, block):
    assert_fires(check(on_the_input(block, events, ir.Signal.ANALOG), path, again=False))


@pytest.mark.parametrize(
    "block",
    [shifted_into(synapse_decay=0.5), CONSTRUCTIONS["two analog shifts"], CONSTRUCTIONS["scale per step"]],
)
def test_analog_data_that_changes_by_step_cannot_be_gated(block):
    blockers = TARGET.blockers(on_the_input(block, True, ir.Signal.ANALOG))
    assert blockers
    assert all("c or onnx" in blocker.reason for blocker in blockers)


@pytest.mark.parametrize(
    ("text", "word"),
    [("s max x 0", "only step functions"), ("s floor x", "only step functions"), ("s mul x x", "multiplies")],
)
def test_formulas_beyond_thresholds_are_refused(text, word):
    [blocker] = TARGET.blockers(stack(networks.cell(text)))
    assert word in blocker.reason


def test_blockers_are_found_without_writing_out_the_weights():
    net = Builder((64, 64))
    graph = net.graph(net.neuron(net.linear(net.neuron(net.linear(net.input, 64)), 64)))
    tracemalloc.start()
    try:
        assert not TARGET.blockers(graph)
        assert tracemalloc.get_traced_memory()[1] < 4 * 64**4 / 10
    finally:
        tracemalloc.stop()


def test_settings_that_contradict_the_file_are_refused(path):
    exported(TARGET, shift_network(), path)
    with pytest.raises(DeployError, match="written for 4 time steps"):
        read_nir(path, steps=5)
    with pytest.raises(DeployError, match="leave out --dt"):
        read_nir(path, dt=1.0)
