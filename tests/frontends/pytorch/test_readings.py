"""Where data or a tensor can be read in several ways, the right one is taken, or the user is asked."""

from collections import deque

import numpy as np
import pytest
import torch
from torch import nn

import snn_deploy
from snn_deploy import ir
from tests.support.models import (
    Apply,
    Classifier,
    EachStep,
    Lif,
    conv_block,
    events,
    exact,
    images,
    sliced_shift,
)

STEPS = 6
DATA = events(STEPS, 8, samples=5) * 2


def same_as(graph, data, expected):
    assert expected.std(0).max() > 0
    np.testing.assert_allclose(snn_deploy.simulate(graph, data).output, expected.detach(), atol=1e-5)


class SkipsFirstSteps(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.lif = nn.Linear(8, 8), Lif()

    def forward(self, x):
        return sum(self.lif(self.fc(x).transpose(0, 1))[2:])


def test_a_layout_in_which_the_model_returns_nothing_does_not_end_the_search():
    model = exact(SkipsFirstSteps())
    same_as(snn_deploy.capture(model, DATA, temporal=True), DATA, model(DATA))


class Attention(nn.Module):
    """It merges tokens and time into one axis, tokens first."""

    def __init__(self):
        super().__init__()
        self.attend = nn.MultiheadAttention(4, 2)

    def forward(self, x):
        tokens = x.flatten(0, 1).unflatten(1, (2, 4)).transpose(0, 1)
        return self.attend(tokens, tokens, tokens)[0].transpose(0, 1).reshape(x.shape)


def test_time_is_found_behind_the_tokens_of_a_merged_axis():
    model = exact(nn.Sequential(Lif(), Attention(), Apply(lambda y: y.mean(0))))
    graph = snn_deploy.capture(model, DATA, temporal=True)
    assert not any(isinstance(node, ir.Shift) for node in graph.nodes)
    same_as(graph, DATA, model(DATA.transpose(0, 1)))


class NormalisedMembrane(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.back, self.norm = nn.Linear(8, 8), nn.Linear(8, 8), nn.BatchNorm1d(8)

    def forward(self, x):
        v = spikes = total = torch.zeros_like(x)
        for _ in range(STEPS):
            current = self.fc(x) + self.back(spikes)
            gate = torch.sigmoid(current)
            v = self.norm(gate * v + (1 - gate) * current)
            spikes = (v > 0.1).float()
            total = total + spikes
        return total


def test_steps_are_counted_through_a_batch_norm_in_the_recurrence():
    model = exact(NormalisedMembrane()).eval()
    graph = snn_deploy.capture(model, DATA[:, 0])
    assert graph.steps == STEPS
    same_as(graph, DATA[:, 0], model(DATA[:, 0]))


def test_a_model_that_steps_through_the_data_as_it_is_stored_gets_it_so():
    model = nn.Sequential(Apply(lambda x: x.permute(2, 0, 1)), Lif(), Apply(lambda s: s.sum(0)))
    graph = snn_deploy.capture(model, DATA)
    assert (graph.steps, graph.reading.time_axis.value, graph.warnings) == (8, 2, ())
    same_as(graph, DATA, model(DATA))


def test_a_series_is_not_repeated_if_no_neuron_tells_the_readings_apart():
    model = nn.Sequential(nn.Linear(8, 8), Apply(lambda x: (x[:STEPS] > 0).float().view(STEPS, *x.shape[1:])))
    assert snn_deploy.capture(model, DATA / 3, STEPS).sample_shape == (STEPS, 8)


class Delayed(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc, self.line = nn.Linear(8, 8), deque([0.0, 0.0], maxlen=2)

    def forward(self, x):
        self.line.append(self.fc(x))
        return (self.line[0] + self.line[1] > 0.5).float()


def test_stale_state_that_fits_only_reshaped_samples_is_refused():
    model = Delayed()
    with torch.no_grad():
        model(DATA[:, 0]), model(DATA[:, 1])
    with pytest.raises(snn_deploy.DeployError, match="reset it"):
        snn_deploy.capture(model, DATA, temporal=True)


class ScaledByStep(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(8, 8)

    def forward(self, x):
        currents, v, total = self.fc(x[:, None].expand(-1, 9, -1)) * torch.arange(1, 10)[:, None] / 4, 0, 0
        for current in currents.unbind(1):
            v = 0.75 * v + current
            spikes = (v > 1).float()
            v, total = v - spikes, total + spikes
        return total


def test_a_scale_for_each_step_does_not_cut_nine_steps_into_three():
    model = exact(ScaledByStep())
    graph = snn_deploy.capture(model, DATA[:, 0])
    assert graph.steps == 9
    same_as(graph, DATA[:, 0], model(DATA[:, 0]))


def test_square_data_for_a_model_with_time_last_is_asked_about():
    model = exact(nn.Sequential(Apply(lambda x: x.movedim(-1, 0)), nn.Linear(8, 5), Lif(), Apply(sum)))
    assert not snn_deploy.capture(model, DATA, temporal=True).warnings
    with pytest.raises(snn_deploy.Ambiguous) as asked:
        snn_deploy.capture(model, events(8, 8), temporal=True)
    graphs = [snn_deploy.capture(model, events(8, 8), **each.keywords) for each in asked.value.choices]
    assert [graph.reading.time_axis.value for graph in graphs] == [1, 2]
    assert not snn_deploy.capture(model, events(8, 8), temporal=True, layout="last").warnings


@pytest.mark.parametrize("steps", [3, 4, 8])
def test_a_neuron_behind_a_shift_of_currents_is_a_lif(steps):
    currents = EachStep(nn.Conv2d(4, 4, 3)), Apply(sliced_shift)
    model, x = exact(Classifier(conv_block(2, 4), *currents, Lif(), steps=steps)), images(2, 6, 6)
    graph = snn_deploy.capture(model, x)
    assert [neuron.decay.item() for neuron in graph.neurons] == [0.5, 0.5]
    same_as(graph, x, model(x))


class OwnGenerator(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        return (torch.rand(x.shape, generator=self.generator) < x).float()


class Hebbian(nn.Linear):
    def forward(self, x):
        y = super().forward(x)
        self.weight.data += 0.01 * y.flatten(0, 1).T @ x.flatten(0, 1)
        return y


@pytest.mark.parametrize(
    ("first", "cause"),
    [(OwnGenerator, "a generator of its own"), (lambda: Hebbian(8, 8), "weights that change")],
)
def test_the_true_cause_is_named(first, cause):
    with pytest.raises(snn_deploy.Refusal) as refusal:
        snn_deploy.capture(exact(Classifier(first(), nn.Linear(8, 5), Lif())), images(8))
    assert any(each.path == "layers.0" and cause in each.reason for each in refusal.value.blockers)


class RecurrentAdaptive(nn.Module):
    def __init__(self):
        super().__init__()
        self.forth, self.back = nn.Linear(8, 5), nn.Linear(5, 5)

    def forward(self, x):
        v = adaptation = spikes = total = torch.zeros(len(x), 5)
        for current in self.forth(x).unbind(1):
            adaptation = 0.5 * adaptation + 0.25 * v + spikes
            v = 0.5 * (v - spikes) + current + self.back(spikes) - adaptation
            total = total + (spikes := (v > 1).float())
        return total


def test_recurrent_adaptive_neurons_show_their_steps():
    assert snn_deploy.capture(exact(RecurrentAdaptive()), events(12, 8)).steps == 12
