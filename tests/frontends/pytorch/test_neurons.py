"""Neurons are known by what they do."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from snn_deploy import ir
from tests.support.models import (
    Classifier,
    Lif,
    Spike,
    captured_exactly,
    events,
    exact,
    images,
    kinds,
)


class Written(nn.Module):
    """`step(x, v, extra)` gives the output, the potential and any other state."""

    def __init__(self, step):
        super().__init__()
        self.step = step

    def forward(self, x):
        v, extra, outputs = torch.zeros_like(x[0]), torch.zeros_like(x[0]), []
        for current in x:
            y, v, extra = self.step(current, v, extra)
            outputs.append(y)
        return torch.stack(outputs)


def network(step, steps=4):
    return exact(Classifier(nn.Linear(8, 6), Written(step), steps=steps))


def leaky(x, v, extra):
    v = v + (x - v) * 0.5
    s = (v > 0.5).float()
    return s, v * (1 - s), extra


def at_once(x, v, extra):
    v = 0.5 * v + x
    s = (v >= 1.5).float()
    return s, v - 1.5 * s, extra


def next_step(x, v, last):
    v = 0.5 * v + x - last
    s = torch.relu(torch.sign(v - 1))
    return s, v, s


def to_value(x, v, extra):
    v = v + x
    s = v.gt(2).float()
    v[s == 1] = 0.25
    return s, v, extra


def current_based(x, v, i):
    i = 0.25 * i + x
    v = 0.75 * v + i
    keep = v <= 2
    return (v > 2).float(), v * keep, i


def per_neuron(x, v, extra):
    v = torch.sigmoid(torch.zeros(6)) * torch.arange(1, 7) / 4 * v + x
    s = Spike.apply(v / 2 - torch.arange(1, 7) / 8, False)
    return s, v * (1 - s), extra


@pytest.mark.parametrize(
    ("step", "expected"),
    [
        (leaky, {"decay": 0.5, "gain": 0.5, "threshold": 0.5, "inclusive": False, "reset": "to value"}),
        (at_once, {"decay": 0.5, "inclusive": True, "reset": "subtract", "reset_value": 1.5}),
        (next_step, {"decay": 0.5, "threshold": 1, "reset": "subtract next step", "reset_value": 1}),
        (to_value, {"decay": 1, "threshold": 2, "reset": "to value", "reset_value": 0.25}),
        (current_based, {"decay": 0.75, "synapse_decay": 0.25, "threshold": 2, "reset": "to value"}),
        (per_neuron, {"decay": np.arange(1, 7) / 8, "gain": 0.5, "threshold": np.arange(1, 7) / 8}),
    ],
)
def test_parameters_come_out_as_written(step, expected):
    [neuron] = captured_exactly(network(step), images(8)).neurons
    assert neuron.path == "layers.1"
    for name, value in expected.items():
        assert np.all(getattr(neuron, name) == value), name


def test_leaky_readout():
    def integrate(x, v, extra):
        v = 0.75 * v + x
        return v, v, extra

    model = exact(Classifier(nn.Linear(8, 6), Written(leaky), nn.Linear(6, 3), Written(integrate)))
    [readout] = kinds(captured_exactly(model, images(8)), ir.Integrator)
    assert readout.decay.item() == 0.75


def test_threshold_on_a_batch_normalised_potential():
    class Normalised(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(6)

        def forward(self, x):
            v, spikes = 0, []
            for current in x:
                v = 0.25 * v + current
                spikes.append(Spike.apply(self.norm(v) - 1, False))
                v = v * (1 - spikes[-1])
            return torch.stack(spikes)

    model = exact(Classifier(nn.Linear(8, 6), Normalised()))
    model.layers[1].norm.weight.data[0] = -1
    assert [type(node) for node in captured_exactly(model, images(8)).nodes] == [
        ir.Input,
        ir.Linear,
        ir.Neuron,
    ]


class Inline(nn.Module):
    """The style of the first STBP code: no neuron module, and a function that holds the synapse too."""

    def __init__(self, skip_first_feedback):
        super().__init__()
        self.conv, self.fc, self.back = nn.Conv2d(2, 4, 3), nn.Linear(16, 6), nn.Linear(6, 6, bias=False)
        self.skip_first_feedback = skip_first_feedback

    @staticmethod
    def update(current, v, spike):
        v = v * 0.25 * (1 - spike) + current
        return v, Spike.apply(v - 0.5, False)

    def forward(self, x):
        v1 = s1 = torch.zeros(len(x), 4, 4, 4)
        v2 = s2 = total = torch.zeros(len(x), 6)
        for step in range(x.shape[1]):
            v1, s1 = self.update(self.conv(x[:, step]), v1, s1)
            current = self.fc(F.avg_pool2d(s1, 2).view(len(x), -1))
            if step or not self.skip_first_feedback:
                current = current + self.back(s2)
            v2, s2 = self.update(current, v2, s2)
            total = total + s2
        return total


@pytest.mark.parametrize("skip_first_feedback", [False, True])
@pytest.mark.parametrize("steps", [2, 8])
def test_inline_neurons_with_a_recurrent_connection(steps, skip_first_feedback):
    graph = captured_exactly(exact(Inline(skip_first_feedback)), events(steps, 2, 6, 6))
    assert (graph.steps, graph.readout, len(graph.neurons)) == (steps, ir.Readout.SUM, 2)
    assert not any(node.per_step for node in kinds(graph, ir.Affine))


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("steps", [2, 3, 4])
@pytest.mark.parametrize("shared", [False, True])
def test_a_neuron_with_no_memory_still_shows_the_steps(shared, steps, given):
    first = Lif(decay=0.0, threshold=0.25)
    second = first if shared else Lif(decay=0.0, threshold=0.25)
    model = exact(Classifier(nn.Linear(8, 6), first, nn.Linear(6, 6), second, steps=steps))
    graph = captured_exactly(model, images(8, samples=16), steps=steps if given else None)
    assert (graph.steps, graph.layout, len(graph.neurons)) == (steps, ir.Layout.BATCH, 2)
