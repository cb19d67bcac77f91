"""Neurons outside the LIF family, from PyTorch to real Lava. The model's own forward pass is the answer."""

import copy
import json
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

import snn_deploy
from tests.support.models import events, exact
from tests.support.tiers import slow_except

STEPS = 8


def adaptive(current, v, threshold, _):
    v = v / 2 + current
    spikes = (v > 0.5 + threshold).float()
    return spikes, v * (1 - spikes), threshold * 0.75 + 2 * spikes, _


def refractory(current, v, wait, _):
    v = torch.where(wait > 0, v, v / 2 + current)
    spikes = (v >= 0.5).float()
    return spikes, v * (1 - spikes), torch.where(spikes > 0, 2.0, (wait - 1).clamp(min=0)), _


def resonant(current, real, imaginary, _):
    """It fires where its state, which turns by 45 degrees a step, crosses the real axis upwards."""
    before = imaginary
    real, imaginary = (real - imaginary) / 2 + current, (real + imaginary) / 2
    return ((real > 0.125) & (imaginary >= 0) & (before <= 0)).float(), real, imaginary, _


def sigma_delta(current, sent, _, __):
    change = current.relu() - sent
    spikes = change * (change.abs() >= 0.25)
    return spikes, sent + spikes, _, __


class Layer(nn.Module):
    def __init__(self, neuron, inputs, size, recurrent):
        super().__init__()
        self.neuron, self.weights = neuron, nn.Linear(inputs, size)
        self.feedback = nn.Linear(size, size, bias=False) if recurrent else None

    def forward(self, x):
        currents = self.weights(x)
        spikes, *states = [torch.zeros_like(currents[:, 0])] * 4
        train = []
        for current in currents.unbind(1):
            spikes, *states = self.neuron(
                current + self.feedback(spikes) if self.feedback else current, *states
            )
            train.append(spikes)
        return torch.stack(train, 1)


@pytest.mark.parametrize(
    ("neuron", "recurrent"),
    slow_except(
        [
            *((each, loop) for each in (adaptive, refractory, resonant) for loop in (False, True)),
            (sigma_delta, False),
        ],
        (adaptive, True),
        (refractory, False),
        (resonant, False),
    ),
)
def test_lava_gives_pytorchs_spikes(neuron, recurrent):
    model = exact(nn.Sequential(Layer(neuron, 8, 12, recurrent), Layer(neuron, 12, 5, False)))
    x = events(STEPS, 8)
    result = snn_deploy.simulate(snn_deploy.capture(model, x, temporal=True), x, "lava", spikes=len(x))
    for found, expected in zip(result.spikes.values(), (model[0](x), model(x)), strict=True):
        assert 0.03 < (expected != 0).float().mean() < 0.9
        np.testing.assert_array_equal(found, expected.detach())
    np.testing.assert_array_equal(result.output, model(x).detach())
    assert "microcode" in result.notes[0] and not result.warnings


def stepped(model, x):
    outputs = [model(frame) for frame in x.unbind(1)]
    return torch.stack([y[0] if isinstance(y, tuple) else y for y in outputs], 1)


def over_time(model, x):
    y = model(x.transpose(0, 1))
    return (y[0] if isinstance(y, tuple) else y).transpose(0, 1)


def snntorch(name, *arguments, shape=(8,), **options):
    neuron = getattr(pytest.importorskip("snntorch"), name)(*arguments, init_hidden=True, **options)
    if "LSTM" in name:
        return neuron, shape, stepped
    return exact(nn.Sequential(nn.Linear(8, 6), neuron)), shape, stepped


def spikingjelly(name, **options):
    make = partial(getattr(pytest.importorskip("spikingjelly.activation_based.neuron"), name), **options)
    layers = nn.Conv2d(2, 4, 3, padding=1), make(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(16, 5), make()
    return exact(nn.Sequential(*layers)), (2, 4, 4), stepped


def norse(name, *arguments, **options):
    library = pytest.importorskip("norse.torch")
    model = exact(library.SequentialState(nn.Linear(8, 6), getattr(library, name)(*arguments, **options)))
    model[0].weight.data *= 8
    return model, (8,), over_time


LIBRARIES = {
    "snnTorch Alpha": partial(snntorch, "Alpha", 0.75, 0.5, threshold=0.25),
    "snnTorch reset at once": partial(snntorch, "Synaptic", 0.25, 0.5, reset_delay=False),
    "snnTorch SLSTM": partial(snntorch, "SLSTM", 8, 6, threshold=0.02, reset_mechanism="subtract"),
    "snnTorch SConv2dLSTM": partial(snntorch, "SConv2dLSTM", 2, 3, 3, shape=(2, 4, 4), threshold=0.02),
    "SpikingJelly QIF": partial(spikingjelly, "QIFNode"),
    "SpikingJelly EIF": partial(spikingjelly, "EIFNode"),
    "SpikingJelly KLIF": partial(spikingjelly, "KLIFNode"),
    "SpikingJelly Izhikevich": partial(spikingjelly, "IzhikevichNode"),
    "Norse AdEx": partial(norse, "LIFAdEx"),
    "Norse LSNN": partial(norse, "LSNN"),
    "Norse recurrent LSNN": partial(norse, "LSNNRecurrent", 6, 6),
}


@pytest.mark.parametrize("name", slow_except(LIBRARIES, "snnTorch SLSTM"))
def test_neurons_of_the_libraries(name):
    torch.manual_seed(0)
    model, shape, run = LIBRARIES[name]()
    x = events(STEPS, *shape)
    with torch.no_grad():
        expected = run(copy.deepcopy(model), x)
    assert 0.01 < expected.mean() < 0.99
    graph = snn_deploy.capture(model, x, temporal=True)
    result = snn_deploy.simulate(graph, x, "lava", spikes=len(x))
    np.testing.assert_array_equal(result.output, expected)
    for layer, spikes in graph.source.trace(x.numpy()).spikes.items():
        if graph.bounds[layer].binary:  # an LSTM's memory is recorded too, and is rounded
            np.testing.assert_array_equal(result.spikes[layer], spikes.swapaxes(0, 1))


def network():
    return exact(Layer(adaptive, 8, 5, True))


def test_the_commands_say_that_the_chip_would_need_microcode(cli, tmp_path):
    torch.save(network().state_dict(), tmp_path / "weights.pt")
    np.savez(tmp_path / "data.npz", x=events(STEPS, 8))
    given = (
        f"{__file__}:network",
        "--weights",
        tmp_path / "weights.pt",
        "--data",
        tmp_path / "data.npz",
        "--temporal",
    )
    done = cli("export", *given, "--target", "lava", "-o", tmp_path / "lava", "--json")
    assert done.returncode == 0, done.stderr
    assert "microcode" in json.loads(done.stdout)["notes"][0]
    assert (tmp_path / "lava/generated/processes.py").exists()
    done = cli("export", *given, "--target", "loihi2", "-o", tmp_path / "loihi2")
    assert done.returncode == 1 and "microcode" in done.stderr and "--backend lava" in done.stderr
    assert not (tmp_path / "loihi2").exists()
