"""Models built from the real snnTorch, SpikingJelly and Norse."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import snn_deploy
from snn_deploy import ir
from tests.support.models import captured_exactly, events, exact, images, kinds

snn = pytest.importorskip("snntorch")
norse = pytest.importorskip("norse.torch")
functional = pytest.importorskip("spikingjelly.activation_based.functional")
layer = pytest.importorskip("spikingjelly.activation_based.layer")
neuron = pytest.importorskip("spikingjelly.activation_based.neuron")


class Tutorial(nn.Module):
    """snnTorch's own style: states are passed by hand, and spikes come first in a tuple."""

    def __init__(self, make):
        super().__init__()
        self.fc1, self.lif1, self.fc2, self.lif2 = nn.Linear(8, 12), make(), nn.Linear(12, 5), make()

    def forward(self, x):
        first, second = (lif.reset_mem() for lif in (self.lif1, self.lif2))
        first, second = (state if isinstance(state, tuple) else (state,) for state in (first, second))
        spikes, potentials = [], []
        for _ in range(6):
            hidden, *first = self.lif1(self.fc1(x), *first)
            out, *second = self.lif2(self.fc2(hidden), *second)
            spikes.append(out)
            potentials.append(second[-1])
        return torch.stack(spikes), torch.stack(potentials)


@pytest.mark.parametrize(
    ("make", "reset"),
    [
        (lambda: snn.Leaky(0.5), ir.Reset.SUBTRACT_NEXT),
        (lambda: snn.Leaky(0.5, reset_mechanism="zero"), ir.Reset.TO_VALUE),
        (lambda: snn.Leaky(0.5, reset_mechanism="zero", reset_delay=False), ir.Reset.TO_VALUE),
        (lambda: snn.Leaky(0.75, threshold=2.0, learn_beta=True, reset_mechanism="none"), ir.Reset.NONE),
        (lambda: snn.Synaptic(0.25, 0.5), ir.Reset.SUBTRACT_NEXT),
    ],
)
def test_snntorch_neurons(make, reset):
    model, x = exact(Tutorial(make)), images(8)
    graph = captured_exactly(model, x, model(x)[0].transpose(0, 1))
    assert graph.steps == 6
    assert [(n.path, n.reset) for n in graph.neurons] == [("lif1", reset), ("lif2", reset)]


def stepped(model, frames):
    outputs = (model(frame) for frame in frames)
    return torch.stack([y[0] if isinstance(y, tuple) else y for y in outputs], dim=1)


def test_snntorch_hidden_state_left_stale_is_cleared_on_a_copy():
    model = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.MaxPool2d(2), snn.Leaky(0.5, init_hidden=True), nn.Flatten(),
        nn.Linear(16, 3), snn.Leaky(0.5, init_hidden=True, output=True),
    )  # fmt: skip
    x = events(4, 2, 6, 6)
    expected = stepped(exact(model), x.transpose(0, 1))
    stale = model[2].mem
    assert captured_exactly(model, x, expected).layout is ir.Layout.STEP
    assert model[2].mem is stale


def test_snntorch_recurrent_neuron():
    model = exact(nn.Sequential(nn.Linear(8, 6), snn.RLeaky(0.5, linear_features=6, init_hidden=True)))
    x = events(8, 8)
    graph = captured_exactly(model, x, stepped(model, x.transpose(0, 1)))
    assert len(kinds(graph, ir.Delay)) == 1


SNNTORCH = {
    "Leaky": partial(snn.Leaky, 0.5),
    "Synaptic": partial(snn.Synaptic, 0.25, 0.5),
    "Lapicque": partial(snn.Lapicque, beta=0.5),
    "Alpha": partial(snn.Alpha, 0.75, 0.5),
    "RLeaky": partial(snn.RLeaky, 0.5, linear_features=6),
    "one-to-one RLeaky": partial(snn.RLeaky, 0.5, V=0.25, all_to_all=False),
    "RSynaptic": partial(snn.RSynaptic, 0.25, 0.5, linear_features=6),
    "Leaky, reset at once": partial(snn.Leaky, 0.5, reset_delay=False),
    "Synaptic, reset at once": partial(snn.Synaptic, 0.25, 0.5, reset_delay=False),
}


@pytest.mark.parametrize("reset", ["subtract", "zero", "none"])
@pytest.mark.parametrize("name", SNNTORCH)
def test_snntorch_neurons_under_every_reset(name, reset):
    torch.manual_seed(0)
    model = exact(nn.Sequential(nn.Linear(8, 6), SNNTORCH[name](reset_mechanism=reset, init_hidden=True)))
    x = events(8, 8)
    graph = captured_exactly(model, x, stepped(copy.deepcopy(model), x.transpose(0, 1)), temporal=True)
    assert [node.path for node in graph.spiking][-1] == "1"


@pytest.mark.parametrize("reset", ["subtract", "zero", "none"])
@pytest.mark.parametrize(
    ("make", "shape"), [(partial(snn.SLSTM, 8, 6), (8,)), (partial(snn.SConv2dLSTM, 2, 3, 3), (2, 4, 4))]
)
def test_snntorch_lstm_neurons(make, shape, reset):
    torch.manual_seed(0)
    model, x = make(threshold=0.02, reset_mechanism=reset, init_hidden=True), events(5, *shape)
    expected = stepped(copy.deepcopy(model), x.transpose(0, 1)).detach()
    assert 0 < expected.mean() < 1
    graph = snn_deploy.capture(model, x, temporal=True)
    assert torch.equal(torch.tensor(snn_deploy.simulate(graph, x).output), expected)


def jelly(make, mode):
    model = nn.Sequential(
        layer.Conv2d(2, 4, 3, padding=1), layer.BatchNorm2d(4), make(), layer.MaxPool2d(2), layer.Flatten(),
        layer.Dropout(), layer.Linear(36, 5), make(),
    )  # fmt: skip
    functional.set_step_mode(model, mode)
    return exact(model)


@pytest.mark.parametrize("mode", ["s", "m"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: neuron.IFNode(),
        lambda: neuron.IFNode(v_reset=None),
        lambda: neuron.LIFNode(tau=2.0, v_threshold=0.5),
        lambda: neuron.LIFNode(tau=4.0, decay_input=False, v_reset=-0.5),
        lambda: neuron.ParametricLIFNode(v_threshold=0.5, v_reset=None),
    ],
)
def test_spikingjelly_in_both_step_modes(make, mode):
    model, x = jelly(make, mode), images(2, 6, 6)
    frames = x.expand(4, *x.shape).contiguous()
    expected = stepped(model, frames) if mode == "s" else model(frames).transpose(0, 1)
    graph = captured_exactly(model, x, expected, steps=4)
    assert graph.layout is (ir.Layout.STEP if mode == "s" else ir.Layout.TIME_BATCH)
    assert [n.path for n in graph.neurons] == ["2", "7"]
    assert not any(node.per_step for node in kinds(graph, ir.Affine))


@pytest.mark.parametrize("name", ["QIFNode", "EIFNode", "KLIFNode", "IzhikevichNode"])
def test_spikingjelly_neurons_outside_the_lif_family(name):
    model, x = jelly(getattr(neuron, name), "m"), images(2, 6, 6)
    expected = copy.deepcopy(model)(x.expand(4, *x.shape).contiguous()).transpose(0, 1)
    assert [node.path for node in captured_exactly(model, x, expected, steps=4).spiking] == ["2", "7"]


def norse_parameters(kind, **more):
    return kind(tau_mem_inv=torch.tensor(0.5), tau_syn_inv=torch.tensor(0.75), **more)


def test_norse_sequence_modules_with_a_leaky_readout():
    lif = norse_parameters(norse.LIFParameters, v_th=torch.tensor(0.5))
    leaky = norse.LI(norse_parameters(norse.LIParameters), dt=1.0)
    model = exact(norse.SequentialState(nn.Linear(8, 12), norse.LIF(lif, dt=1.0), nn.Linear(12, 3), leaky))
    x = events(6, 8)
    graph = captured_exactly(model, x, model(x.transpose(0, 1))[0].transpose(0, 1))
    assert graph.neurons[0].synapse_decay.item() == 0.25
    assert len(kinds(graph, ir.Integrator)) == 1


def test_norse_recurrent_cell_with_its_state_passed_back():
    cell = norse.LIFRecurrentCell(
        8, 6, norse_parameters(norse.LIFParameters, v_th=torch.tensor(0.25)), dt=1.0
    )
    for weight in cell.parameters():
        weight.data = torch.randint(-3, 6, weight.shape, generator=torch.Generator().manual_seed(0)) / 8
    x, state, spikes = events(6, 8), None, []
    for frame in x.transpose(0, 1):
        z, state = cell(frame, state)
        spikes.append(z)
    assert kinds(captured_exactly(cell, x, torch.stack(spikes, 1)), ir.Delay)


@pytest.mark.parametrize("make", [snn.Leaky, lambda *a, **k: snn.RLeaky(*a, linear_features=6, **k)])
def test_two_comparisons_in_one_call_are_not_two_steps(make):
    model = exact(nn.Sequential(nn.Linear(8, 6), make(0.5, init_hidden=True)))
    with pytest.raises(snn_deploy.DeployError, match="each call is one time step; give `steps`"):
        snn_deploy.capture(model, images(8))
    x = images(8)
    assert captured_exactly(model, x, stepped(model, [x, x]), steps=2).layout is ir.Layout.STEP
