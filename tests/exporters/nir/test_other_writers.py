"""Files of other tools give their writer's spikes, or a question."""

import nir
import numpy as np
import pytest
import torch
from torch import nn

import snn_deploy
from snn_deploy import Ambiguous
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.messages.errors import DeployError
from snn_exporters.nir.reader import read_nir

pytestmark = pytest.mark.filterwarnings("ignore")

STEPS, WIDTH = 30, 8
X = 3 * torch.rand(2, STEPS, 5, generator=torch.Generator().manual_seed(0))
ONE = np.ones(1)


def linear(gain=1):
    torch.manual_seed(0)
    layer = nn.Linear(5, WIDTH)
    layer.weight.data *= gain
    return layer


@pytest.fixture
def read(tmp_path):
    def written_and_read(graph, x=X, **options):
        nir.write(tmp_path / "net.nir", graph)
        steps, shape = x.shape[1], tuple(x.shape[1:])
        graph = read_nir(tmp_path / "net.nir", steps=steps, temporal=True, sample_shape=shape, **options)
        return SequenceEngine(graph).trace(np.asarray(x, np.float32)).output, " ".join(graph.warnings)

    return written_and_read


def chain(*nodes, shape=(1,)):
    named = {"input": nir.Input(np.array(shape)), **{f"n{i}": node for i, node in enumerate(nodes)}}
    named["output"] = nir.Output(np.array([1]))
    return nir.NIRGraph(named, list(zip(named, list(named)[1:], strict=False)), type_check=False)


def lif(tau, r=1.0, width=1):
    return nir.LIF(*(np.full(width, value) for value in (tau, r, 0.0, 1.0)))


def assert_equal_spikes(found, expected):
    assert 0.02 < expected.mean() < 0.9
    np.testing.assert_array_equal(found.reshape(expected.shape), expected.detach())


@pytest.mark.parametrize(("mechanism", "reset"), [("subtract", "subtract-next"), ("zero", "hard")])
@pytest.mark.parametrize("beta", [0.9, 1.0])
def test_snntorch(read, mechanism, reset, beta):
    snn, exporter = pytest.importorskip("snntorch"), pytest.importorskip("snntorch.export_nir")
    each = torch.ones(WIDTH)
    neuron = snn.Leaky(beta * each, each, init_hidden=True, reset_mechanism=mechanism)
    model = nn.Sequential(linear(), neuron)
    graph = exporter.export_to_nir(model, X[0, 0])
    neuron.reset_mem()
    expected = torch.stack([model(x) for x in X.unbind(1)], 1)
    found, warnings = read(graph, reset=reset)
    assert_equal_spikes(found, expected)
    assert not warnings
    with pytest.raises(Ambiguous, match="in snnTorch: --nir-reset subtract-next"):
        read(graph)


@pytest.mark.parametrize(
    ("kind", "options", "reset"),
    [
        ("Synaptic", {"alpha": 0.5 * torch.ones(WIDTH), "reset_mechanism": "zero"}, "hard-next"),
        ("RLeaky", {"linear_features": WIDTH, "reset_mechanism": "zero"}, "hard-next"),
        ("Leaky", {"reset_delay": False}, "subtract-again"),
    ],
)
def test_the_other_resets_of_snntorch(read, kind, options, reset):
    snn, exporter = pytest.importorskip("snntorch"), pytest.importorskip("snntorch.export_nir")
    each = torch.ones(WIDTH)
    neuron = getattr(snn, kind)(beta=0.5 * each, threshold=each, init_hidden=True, **options)
    model = nn.Sequential(linear(3), neuron)
    expected = torch.stack([model(x) for x in X.unbind(1)], 1).detach()
    neuron.reset_mem()
    graph = exporter.export_to_nir(model, X[0, 0])
    with pytest.raises(Ambiguous, match=reset):
        read(graph)
    assert_equal_spikes(read(graph, reset=reset)[0], expected)
    assert (read(graph, reset=reset.partition("-")[0])[0] != expected.numpy()).any()


def test_several_spikes_a_step_as_in_sinabs(read):
    x = np.array([2.5, 0.5, -1.5, 2, 0.25, 3.25]).reshape(1, -1, 1)
    assert read(chain(nir.IF(ONE, ONE)), x, reset="subtract-all")[0].ravel().tolist() == [2, 1, 0, 0, 0, 4]


def test_spikingjellys_ties_and_first_potential(read):
    exchange = pytest.importorskip("spikingjelly.activation_based.nir_exchange")
    neurons = pytest.importorskip("spikingjelly.activation_based.neuron")
    model, x = nn.Sequential(linear(), neurons.IFNode(v_reset=-0.5)), (X > 1.5).float()
    for weights in model[0].parameters():
        weights.data = (4 * weights.data).round() / 4
    graph = exchange.export_to_nir(model, x[:, 0], dt=0.5)
    assert_equal_spikes(read(graph, x)[0], torch.stack([model(each) for each in x.unbind(1)], 1))


def test_the_ties_of_spikingjellys_leaky_neuron(read):
    exchange = pytest.importorskip("spikingjelly.activation_based.nir_exchange")
    neurons = pytest.importorskip("spikingjelly.activation_based.neuron")
    model, x = nn.Sequential(linear(), neurons.LIFNode(2.0, decay_input=False)), (X > 1.5).float()
    for weights in model[0].parameters():
        weights.data = (4 * weights.data).round() / 2
    graph = exchange.export_to_nir(model, x[:, 0], dt=0.5)
    expected = torch.stack([model(each) for each in x.unbind(1)], 1)
    with pytest.raises(Ambiguous, match=r"SpikingJelly.*hard-at"):
        read(graph, x)
    assert_equal_spikes(read(graph, x, reset="hard-at")[0], expected)
    assert (read(graph, x, reset="hard")[0] != expected.detach().numpy()).any()


def test_a_file_of_norse_that_rests_away_from_zero_lacks_its_reset(read):
    graph, x = chain(nir.LIF(1e-5 * ONE, ONE, -0.7 * ONE, -0.5 * ONE)), np.ones((1, 6, 1))
    with pytest.raises(DeployError, match="does not write v_reset"):
        read(graph, x, dt=1e-6)
    graph.nodes["n0"].v_reset = -0.7 * ONE
    assert read(graph, x, dt=1e-6)[0].ravel().tolist() == [0, 0, 1, 0, 0, 1]


@pytest.mark.parametrize("dt", [1e-4, 5e-3])
@pytest.mark.parametrize("kind", ["IF", "LIF", "LIF whose input decays"])
def test_spikingjelly(read, kind, dt):
    exchange = pytest.importorskip("spikingjelly.activation_based.nir_exchange")
    neurons = pytest.importorskip("spikingjelly.activation_based.neuron")
    hidden_step = kind.endswith("decays")
    model = nn.Sequential(linear(3), neurons.IFNode() if kind == "IF" else neurons.LIFNode(3.0, hidden_step))
    graph = exchange.export_to_nir(model, X[:, 0], dt=dt)
    expected = torch.stack([model(x) for x in X.unbind(1)], 1)
    assert_equal_spikes(read(graph, dt=dt if hidden_step else None, reset="hard")[0], expected)
    if hidden_step:
        with pytest.raises(Ambiguous, match="shows its time step"):
            read(graph)


@pytest.mark.parametrize("kind", ["LIFBoxCell", "LIFCell"])
def test_norse(read, kind):
    norse = pytest.importorskip("norse.torch")
    usual = norse.LIFParameters() if kind == "LIFCell" else norse.LIFBoxParameters()
    each = {
        key: value * torch.ones(WIDTH) for key, value in usual._asdict().items() if key[:2] in ("ta", "v_")
    }
    neuron = getattr(norse, kind)(type(usual)(**each))  # nir cannot write its scalars
    model, state, expected = norse.SequentialState(linear(4), neuron), None, []
    for x in X.unbind(1):
        spikes, state = model(x, state)
        expected.append(spikes)
    graph = norse.to_nir(model, X[:, 0])
    with pytest.raises(DeployError, match=r"Norse.*--dt 1e-06"):
        read(graph)
    assert_equal_spikes(read(graph, dt=1e-6)[0], torch.stack(expected, 1))


@pytest.mark.parametrize(
    ("node", "writer", "dt"),
    [
        (lif(0.02, 20 * np.exp(-1 / 20)), "Rockpool", 1e-3),
        (lif(1 / 0.3, 0.7), "Spyx", 1),
        (lif(10), "Sinabs", 1),
    ],
)
def test_writers_that_depart_from_nir_are_run_only_on_request(read, node, writer, dt):
    x = np.full((1, 40, 1), 4.0)
    with pytest.raises(Ambiguous, match=f"{writer}, and does not hold the trained network"):
        read(chain(node), x)
    (found, warnings), (given, _) = (read(chain(node), x, dt=step, reset="hard") for step in (None, dt))
    assert found.any()
    np.testing.assert_array_equal(found, given)
    assert writer in warnings
    assert f"steps of {dt:g} s" in read(chain(node), x, dt=dt / 2, reset="hard")[1]


def test_a_subtracting_reset_on_request(read):
    graph, x = chain(nir.IF(ONE, ONE)), np.full((1, 20, 1), 0.4375)
    assert [read(graph, x, reset=reset)[0].sum() for reset in ("hard", "subtract")] == [6, 8]


def test_an_open_reset_is_asked_for_only_where_it_changes_the_spikes(tmp_path):
    nir.write(path := tmp_path / "net.nir", chain(nir.IF(ONE, ONE)))
    one_pulse = 1.5 * np.eye(20)[:4, :, None]
    assert snn_deploy.simulate(snn_deploy.load(path, one_pulse, temporal=True), one_pulse).output.sum() == 4
    with pytest.raises(Ambiguous, match=r"Sinabs.* reset of node n0") as asked:
        snn_deploy.load(path, np.full((1, 20, 1), 0.4375), temporal=True)
    assert asked.value.choices[0].keywords == {"nir_reset": "subtract-all"}


def test_an_input_with_the_axes_of_an_example_batch(read):
    graph = chain(nir.Linear(np.ones((1, 4))), nir.IF(ONE, ONE), shape=(1, 20, 4))
    assert read(graph, np.ones((1, 20, 4)), reset="hard")[0].sum() == 20


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([lif(6.25e-5, width=4)], r"n0 .* decay of -0.6. Give --dt 6.25e-05 or less"),
        ([lif(-0.005, -50, width=4)], "n0 .* tau that is negative"),
        ([nir.Linear(np.ones((4, 3))), lif(0.01, width=3)], "n0  takes 3 inputs but gets 4.*transposed"),
        ([nir.Linear(np.ones((3, 4))), lif(0.01, width=5)], r"n1 .* shape \(5,\) do not fit .* \(3,\)"),
    ],
)
def test_the_node_at_fault_is_blamed(read, nodes, message):
    with pytest.raises(DeployError, match=message):
        read(chain(*nodes, shape=(4,)), np.ones((1, 2, 4)), dt=1e-4, reset="hard")
