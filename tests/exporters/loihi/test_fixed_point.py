import json
from dataclasses import asdict, replace

import numpy as np
import pytest
from scipy.sparse import csr_array

from snn_deploy import ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.messages.errors import DeployError, Refusal
from snn_exporters.loihi import engine as engine_module
from snn_exporters.loihi.engine import FixedEngine
from snn_exporters.loihi.fixed import FixedNetwork, Lif
from snn_exporters.loihi.lowering import to_circuit
from snn_exporters.loihi.quantise import quantise
from snn_exporters.loihi.widths import width_blockers
from tests.exporters.loihi.networks import chain, random_graph
from tests.support.graphs import Builder, batch_for, shift_network


def one_neuron(inputs, weight, **parameters):
    """The voltages and spikes of a neuron with the given integers."""
    net = Builder((1,), steps=len(inputs), events=True)
    graph = net.graph(net.neuron(net.input))
    circuit = to_circuit(graph)
    [population] = circuit.populations
    projection = replace(population.projections[0], synapses=csr_array([[weight]]))
    circuit = replace(circuit, populations=(replace(population, projections=(projection,)),))
    lif = Lif(
        **{name: np.array([value]) for name, value in ({"bias_mant": 0, "du": 4095} | parameters).items()}
    )
    seen = []
    network = FixedNetwork(graph=graph, circuit=circuit, neurons={population.name: lif})
    batch = np.array(inputs, np.float32).reshape(1, -1, 1)
    FixedEngine(network).run(batch, lambda _, activity: seen.append(activity), voltages=True)
    return seen[0].voltages.ravel(), seen[0].spikes.ravel()


@pytest.mark.parametrize("recording", ["lif_lava_cpu_fixed.csv", "lif_lava_loihi_fixed.csv"])
def test_the_nir_papers_traces_from_lava_and_from_a_real_loihi(recording, test_data):
    inputs, voltages, spikes = np.loadtxt(test_data / "nir-paper" / recording, delimiter=",").T
    # Lava's synapse takes a step, which the engine leaves out.
    found, fired = one_neuron([0, *inputs[:-1]], weight=10, dv=163, vth=25)
    assert spikes.sum() == 4
    np.testing.assert_array_equal(fired, spikes)
    reported = np.where(fired, 128 if "loihi" in recording else 0, found)  # the chip's value as it fires
    np.testing.assert_array_equal(reported, voltages)


def test_decay_rounds_towards_zero():
    assert one_neuron([-1, 0, 0], weight=1, dv=1000, vth=9)[0].tolist() == [-64, -48, -36]  # -48.4, -36.3


def test_too_strong_an_inhibition_wraps_and_fires():
    assert one_neuron([1310, 0, 1311], weight=-100, dv=4095, vth=9)[1].tolist() == [False, False, True]


def test_the_potential_saturates():
    assert one_neuron([1000, 1000], weight=-100, dv=0, vth=9)[0].tolist() == [-6_400_000, 1 - 2**23]


def test_a_network_that_fits_the_integers_loses_nothing():
    graph = shift_network(events=True)
    batch = batch_for(graph, 16)
    result = quantise(graph, batch)
    expected, found = SequenceEngine(graph).trace(batch, True), FixedEngine(result).trace(batch, True)
    for name, spikes in expected.spikes.items():
        assert spikes.mean() > 0.05
        np.testing.assert_array_equal(found.spikes[name], spikes)
    np.testing.assert_allclose(found.output, expected.output, atol=2e-3)  # the readout keeps 1/4096 a step
    assert [(layer.weight_error, layer.overflows) for layer in result.layers] == [(0, 0)] * 4
    assert json.dumps([asdict(layer) for layer in result.layers])


@pytest.mark.slow
def test_random_networks_keep_to_their_widths_and_close_to_float():
    agreements = []
    for seed in range(30):
        graph = random_graph(seed)
        result = quantise(graph, batch_for(graph, 16))
        assert not any(layer.overflows for layer in result.layers)
        agreements += [layer.agreement_alone for layer in result.layers if layer.threshold is not None]
    assert np.percentile(agreements, 5) > 0.95


def test_the_report_points_to_the_layer_that_loses_accuracy():
    net = Builder(events=True)
    graph = net.graph(chain(net))
    graph["conv#2"].weight[:, 0, 0, :2] = 400, -400  # where these cancel, the small weights decide
    first, spoilt, after, _ = quantise(graph, batch_for(graph, 16)).layers
    assert first.agreement == 1
    assert spoilt.agreement_alone < 0.95
    assert after.agreement < 0.97 < after.agreement_alone


def test_results_do_not_depend_on_how_the_batch_is_split(monkeypatch):
    graph = shift_network()
    batch = batch_for(graph, 20)
    network = quantise(graph, batch)
    whole = FixedEngine(network).trace(batch, True)
    monkeypatch.setattr(engine_module, "CHUNK_VALUES", 1)
    parts = FixedEngine(network).trace(batch, True)
    np.testing.assert_array_equal(parts.output, whole.output)
    np.testing.assert_array_equal(parts.spikes["neuron#3"], whole.spikes["neuron#3"])


def test_each_step_can_be_read_out():
    graph = shift_network()
    batch = batch_for(graph)
    mean = FixedEngine(quantise(graph, batch)).trace(batch).output
    steps = FixedEngine(quantise(replace(graph, readout=ir.Readout.STEPS), batch)).trace(batch).output
    assert steps.shape == (8, 4, 5)
    np.testing.assert_allclose(steps.mean(1), mean, atol=1e-5)


def test_input_outside_the_calibrated_range_is_never_clipped(caplog):
    net = Builder((4,))
    graph = net.graph(net.linear(net.input, 3))
    batch = batch_for(graph)
    engine = FixedEngine(quantise(graph, batch))
    expected = SequenceEngine(graph).trace(-1.5 * batch).output
    np.testing.assert_allclose(engine.trace(-1.5 * batch).output, expected, atol=0.03)
    assert not caplog.text
    engine.trace(100 * batch)
    assert "Layer linear overflows" in caplog.text
    for wrong in (1e4 * batch, np.nan * batch):
        with pytest.raises(DeployError, match="past the"):
            engine.trace(wrong)


def test_fractions_are_not_rounded_into_event_counts():
    graph = shift_network(events=True)
    batch = batch_for(graph)
    with pytest.raises(DeployError, match="--input-kind analog"):
        FixedEngine(quantise(graph, batch)).trace(batch / 2)


def test_what_loihis_widths_cannot_hold_is_refused():
    net = Builder((4,))
    x = net.neuron(net.input, decay=1.25, name="growing")
    scale = np.full((1, 1), 200, np.float32)
    x = net.node(ir.Product, [x, net.node(ir.Affine, [x], scale=scale, offset=0 * scale)], name="heavy")
    graph = net.graph(net.neuron(x))
    with pytest.raises(Refusal) as refusal:
        quantise(graph, batch_for(graph))
    assert [blocker.path for blocker in refusal.value.blockers] == ["growing", "heavy"]


def test_a_spike_between_samples_is_warned_of(caplog):
    net = Builder((4,), steps=6)
    graph = net.graph(net.neuron(net.input, decay=1, reset=ir.Reset.SUBTRACT, reset_value=1.0))
    batch = batch_for(graph)
    network = quantise(graph, batch)
    network.trace(1.9 * batch)
    assert not caplog.text
    network.trace(3 * batch)
    assert "Layer neuron fires between samples" in caplog.text


@pytest.mark.parametrize(
    ("field", "value"), [("vth", 2**17), ("du", 4096), ("dv", -1), ("bias_mant", -4097), ("bias_exp", 8)]
)
def test_each_width_is_checked(field, value):
    graph = shift_network(shifts=0)
    network = quantise(graph, batch_for(graph))
    wide = replace(network.neurons["neuron"], **{field: np.array([value])})
    [fault] = width_blockers(replace(network, neurons=network.neurons | {"neuron": wide}))
    assert fault.path == "neuron"
