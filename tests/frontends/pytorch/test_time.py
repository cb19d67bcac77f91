"""Layers that work along time, and what follows the last step."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import snn_deploy
from snn_deploy import ir
from tests.support.models import (
    Apply,
    Classifier,
    Lif,
    captured_exactly,
    events,
    exact,
    images,
    kinds,
    refusal,
)

STEPS = 8


class AlongTime(nn.Module):
    """Runs `layer` on [B, C, ..., T], padded in time."""

    def __init__(self, layer, before=0, after=0, keep=None):
        super().__init__()
        self.layer, self.padding, self.keep = layer, (before, after), keep

    def forward(self, x):
        return self.layer(F.pad(x.movedim(0, -1), self.padding))[..., : self.keep].movedim(-1, 0)


class Events(nn.Sequential):
    """Takes [B, T, ...], and gives its layers [T, B, ...]."""

    def forward(self, x):
        return super().forward(x.transpose(0, 1))


def steps_second():
    return Apply(lambda y: y.transpose(0, 1))


def causal_matrix():
    weight = (torch.arange(STEPS * STEPS).view(STEPS, STEPS) % 3 / 2).tril()
    return Apply(lambda x: (weight @ x.flatten(1)).view_as(x))


DELAYS = {
    "synaptic delays": (lambda: AlongTime(nn.Conv1d(6, 5, 4), 3), (6,), 4),
    "dilated groups": (lambda: AlongTime(nn.Conv1d(6, 4, 2, dilation=3, groups=2), 3), (6,), 2),
    "cropped": (lambda: AlongTime(nn.Conv1d(6, 5, 3, padding=2), keep=STEPS), (6,), 3),
    "centred": (lambda: AlongTime(nn.Conv1d(6, 5, 3, padding=1)), (6,), 3),
    "axonal delays": (lambda: AlongTime(nn.Conv1d(6, 6, 4, groups=6), 3), (6,), 0),
    "space and time": (lambda: AlongTime(nn.Conv3d(2, 3, (3, 3, 2), padding=(1, 0, 0)), 1), (2, 4, 4), 2),
    "space alone": (lambda: AlongTime(nn.Conv3d(2, 3, (3, 3, 1))), (2, 4, 4), 1),
    "matrix": (causal_matrix, (6,), 0),
}


@pytest.mark.parametrize("name", DELAYS)
def test_a_layer_along_time_is_delay_lines(name):
    make, shape, taps = DELAYS[name]
    model = exact(Events(make(), Lif(), steps_second()))
    graph = captured_exactly(model, events(STEPS, *shape), temporal=True, layout="bt")
    assert len(kinds(graph, ir.Linear | ir.Conv)) == taps
    assert not kinds(graph, ir.Conv3d | ir.Gather)


@pytest.mark.parametrize(("before", "after"), [(2, 1), (0, 0)])
@pytest.mark.parametrize("readout", [steps_second, lambda: Apply(lambda y: y.sum(0))])
def test_layers_that_run_more_or_fewer_steps_than_the_data(before, after, readout):
    delays = (AlongTime(nn.Conv1d(6, 6, 3), before, after) for _ in range(2))
    model = exact(Events(next(delays), Lif(), next(delays), Lif(), readout()))
    graph = captured_exactly(model, events(STEPS, 6), temporal=True, layout="bt")
    assert (graph.steps, graph.input.empty_steps) == (STEPS + 2 * after, 2 * after)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (AlongTime(nn.Conv1d(6, 5, 2, stride=2)), "strides over time"),
        (AlongTime(nn.Linear(STEPS, STEPS)), "mixes all time steps with a matrix"),
    ],
)
def test_what_cannot_run_a_step_at_a_time_is_refused(layer, reason):
    model = Events(layer, Lif(), Apply(lambda y: y.sum(0)))
    assert reason in refusal(model, events(STEPS, 6), temporal=True, layout="bt")["0.layer"]


def test_an_encoder_that_gives_each_step_its_own_features():
    model = exact(
        nn.Sequential(nn.Linear(8, 20), Apply(lambda y: y.view(-1, 4, 5)), Events(Lif(), steps_second()))
    )
    graph = captured_exactly(model, images(8))
    assert (graph.steps, graph.temporal) == (4, False)


def test_one_convolution_of_several_images_a_step():
    views = Apply(lambda x: x.reshape(-1, 1, 4, 4)), nn.Conv2d(1, 3, 3), Apply(lambda y: y.view(4, -1, 24))
    [conv] = kinds(captured_exactly(exact(Classifier(*views, Lif())), images(2, 4, 4)), ir.Conv)
    assert conv.groups == 2


HEADS = {
    "maximum": (lambda y: y.max(0).values, ir.Readout.STEPS),
    "softmax of the mean": (lambda y: y.mean(0).softmax(1), ir.Readout.MEAN),
    "softmax of a running total": (lambda y: sum(y).log_softmax(1), ir.Readout.SUM),
    "softmax of the last step": (lambda y: y[-1].softmax(1), ir.Readout.STEPS),
    "sum of softmaxes": (lambda y: sum(step.softmax(1) for step in y) / 2, ir.Readout.STEPS),
    "votes": (lambda y: (y.sum(0) > 1).float().view(-1, 3, 2).mean(2), ir.Readout.SUM),
    "range": (lambda y: y.amax(0) - y.amin(0) + y.mean(0), ir.Readout.STEPS),
    "one step": (lambda y: y[2], ir.Readout.STEPS),
    "spread": (lambda y: (y - y.mean(0)).square().mean(0), ir.Readout.STEPS),
    "some steps": (lambda y: y[2:].transpose(0, 1), ir.Readout.STEPS),
}


@pytest.mark.parametrize("name", HEADS)
def test_any_function_of_the_steps_is_a_head(name):
    head, readout = HEADS[name]
    model, x = exact(Events(nn.Linear(6, 6), Lif(), nn.Linear(6, 6), Apply(head))), events(STEPS, 6)
    graph = snn_deploy.capture(model, x, temporal=True, layout="bt")
    np.testing.assert_allclose(snn_deploy.simulate(graph, x).output, model(x).detach(), 1e-5, 1e-6)
    assert graph.head
    assert graph.readout is readout
    assert {type(node) for node in graph.nodes} <= {ir.Input, ir.Linear, ir.Neuron, ir.Reshape}
