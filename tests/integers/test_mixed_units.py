"""Sensors in their own units, from pascals to teslas, lose no more than inputs of one size do."""

import numpy as np
import pytest
import torch
from torch import nn

import snn_deploy
from snn_deploy.integers import integer_program
from tests.exporters.c.building import SANITISED, STRICT, job_for, needs, run_in_c
from tests.exporters.networks import assert_same

MEAN = torch.tensor([101325.0, 22, 0.45, 0, 0, 9.8, 3e-5, 500])
STD = torch.tensor([300.0, 3, 0.1, 1e-3, 2, 1, 1e-5, 100])
BEFORE = {
    "normalised": lambda x: (x - MEAN) / STD,
    "clamped": lambda x: ((x - MEAN) / STD).clamp(-2, 2),
    "squashed": lambda x: ((x - MEAN) / STD).tanh(),
    "in the weights": lambda x: x,
    "delayed": lambda x: nn.functional.pad(x, (0, 0, 2, -2)),
    "reordered": lambda x: (x.flip(2) - MEAN.flip(0)) / STD.flip(0),
}


class Net(nn.Module):
    def __init__(self, kind):
        super().__init__()
        torch.manual_seed(0)
        self.before, self.hidden, self.out = BEFORE[kind], nn.Linear(8, 48), nn.Linear(48, 4)
        if kind in ("in the weights", "delayed"):
            self.hidden.weight.data /= STD
        if kind == "in the weights":
            self.hidden.bias.data -= self.hidden.weight.data @ MEAN

    def forward(self, x):
        v, total = 0, 0
        for current in self.hidden(self.before(x)).unbind(1):
            v = 0.8 * v + current
            spikes = (v > 0.7).float()
            v, total = v * (1 - spikes), total + self.out(spikes)
        return total


def readings(kind, std=STD, seed=0):
    noise = torch.randn(64, 12, 8, generator=torch.Generator().manual_seed(seed))
    return (noise * std + (0 if kind == "delayed" else MEAN)).numpy()


@pytest.mark.parametrize("kind", BEFORE)
def test_each_input_gets_a_scale_and_the_spikes_stay(kind):
    graph, unseen = snn_deploy.capture(Net(kind), readings(kind), temporal=True), readings(kind, seed=1)
    network = integer_program(graph, readings(kind))
    assert network.scales.input.shape == (8,)
    [wanted], [found] = graph.source.trace(unseen).spikes.values(), network.run(unseen).spikes.values()
    assert wanted.mean() > 0.05
    assert (wanted & found).sum() / (wanted | found).sum() > 0.98
    for each in network.roundings(unseen[:4], graph.source.trace(unseen[:4]).spikes):
        assert (abs(each.integer - each.exact) <= each.error + 1e-5 * abs(each.exact)).all(), each.quantity


@needs("gcc")
@pytest.mark.parametrize("kind", ["clamped", "in the weights", "delayed"])
def test_c_has_the_same_bits_also_at_the_extremes(kind, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", f"gcc {STRICT} {SANITISED}")
    x = readings(kind)
    job = job_for(snn_deploy.capture(Net(kind), x, temporal=True), "fixed", x)
    batch = np.concatenate([x[:2], 1e12 * np.sign(x[:2] - x.mean((0, 1)))])
    assert_same(run_in_c(job, tmp_path, batch), job.fixed.trace(batch, record=True))


def test_inputs_that_one_scale_serves_keep_it():
    x = readings("delayed", std=torch.tensor([1, 2, 0.5, 4] * 2))
    model = Net("normalised")
    model.before = BEFORE["in the weights"]
    assert isinstance(integer_program(snn_deploy.capture(model, x, temporal=True), x).scales.input, float)
