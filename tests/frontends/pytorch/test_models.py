"""Layouts, state, randomness, and what is refused."""

import copy
import random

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
    captured_exactly,
    conv_block,
    events,
    exact,
    images,
    kinds,
    refusal,
    shift_classifier,
    sliced_shift,
)

LAYOUTS = {
    "tb": (lambda x: x.transpose(0, 1), lambda x: x),
    "bt": (lambda x: x, lambda x: x.transpose(0, 1)),
    "merged": (lambda x: x.transpose(0, 1).flatten(0, 1), lambda x: x.unflatten(0, (4, -1))),
    "batch_merged": (lambda x: x.flatten(0, 1), lambda x: x.unflatten(0, (-1, 4)).transpose(0, 1)),
    "last": (lambda x: x.movedim(1, -1), lambda x: x.movedim(-1, 0)),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("temporal", [False, True])
def test_the_layout_is_found(layout, temporal):
    given, to_time_first = LAYOUTS[layout]
    model = exact(nn.Sequential(Apply(to_time_first), conv_block(2, 4), Apply(lambda y: y.sum(0))))
    x = events(4, 2, 5, 5) if temporal else images(2, 5, 5)
    expected = model(given(x if temporal else x[:, None].expand(-1, 4, -1, -1, -1)))
    graph = captured_exactly(model, x, expected, steps=None if temporal else 4)
    assert (graph.layout, graph.temporal, graph.steps) == (layout, temporal, 4)
    assert graph.input.signal is (ir.Signal.SPIKES if temporal else ir.Signal.ANALOG)


def test_steps_that_contradict_the_model_are_an_error():
    for steps in (1, 2, 8):
        with pytest.raises(snn_deploy.DeployError, match="runs 4 time steps"):
            snn_deploy.capture(shift_classifier(), images(2, 6, 6), steps)


class Stateful(nn.Module):
    def __init__(self, start):
        super().__init__()
        self.v = start

    def forward(self, x):
        if self.v is None:
            self.v = torch.zeros_like(x)
        self.v *= 0.5
        self.v = self.v + x
        spikes = (self.v > 1).float()
        self.v = self.v * (1 - spikes)
        return spikes


@pytest.mark.parametrize("start", [None, 0.0])
def test_a_single_step_model_with_stale_state(start):
    model, x = exact(nn.Sequential(nn.Linear(8, 6), Stateful(start), nn.Linear(6, 3))), images(8)
    expected = torch.stack([model(x) for _ in range(4)], dim=1)
    stale = model[1].v
    assert stale.grad_fn is not None
    with pytest.raises(snn_deploy.DeployError, match="give `steps`"):
        snn_deploy.capture(model, x)
    graph = captured_exactly(model, x, expected, steps=4)
    assert "cleared in 1" in graph.notes[0]
    assert model[1].v is stale


def random_shift(x):
    first = random.randint(1, 2) + int(np.random.randint(2))
    return sliced_shift(x, first, first + int(torch.randint(1, 4, ())))


def test_random_split_points_are_frozen_and_nothing_of_the_users_changes():
    model, x = (
        exact(Classifier(conv_block(2, 8), Apply(random_shift), conv_block(8, 4))).train(),
        images(2, 6, 6),
    )
    weights = copy.deepcopy(model.state_dict())
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    graphs = [snn_deploy.capture(model, x, seed=seed) for seed in (0, 0, 1, 2, 3)]
    assert before == (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist())
    assert model.training
    assert all(torch.equal(weights[name], value) for name, value in model.state_dict().items())
    draws = [kinds(graph, ir.Shift)[0].weights.tobytes() for graph in graphs]
    assert draws[0] == draws[1]
    assert len(set(draws)) > 1
    assert "seed 3" in graphs[-1].notes[0]


def test_the_graph_keeps_the_weights_it_was_captured_with():
    model, x = shift_classifier(), images(2, 6, 6)
    expected, graph = model(x).detach().numpy(), snn_deploy.capture(model, x)
    exact(model, seed=1)
    np.testing.assert_array_equal(snn_deploy.simulate(graph, x).output, expected)


def test_weights_that_changed_since_capture_are_a_warning():
    model, x = shift_classifier(), images(2, 6, 6)
    graph = snn_deploy.capture(model, x)
    assert not snn_deploy.simulate(graph, x).warnings
    model.load_state_dict(exact(shift_classifier(), seed=1).state_dict())
    assert "changed since it was captured" in snn_deploy.simulate(graph, x).warnings[0]


def test_inference_mode_inside_and_outside_the_model():
    model, x = shift_classifier(), images(2, 6, 6)
    with torch.inference_mode():
        captured_exactly(model, x)

    class Guarded(nn.Sequential):
        @torch.inference_mode()
        def forward(self, x):
            return super().forward(x)

    captured_exactly(Guarded(model), x)


def branching(x):
    return x if x.mean() > 0.01 else x * 2


UNDEPLOYABLE = {
    "wraps around": lambda: Apply(lambda x: x.roll(1, 0)),
    "averages over all time steps": lambda: Apply(lambda x: x * x.mean(0, keepdim=True)),
    "mix of all steps": lambda: Apply(lambda x: x.flip(0)),
    "calls torch's sort": lambda: Apply(lambda x: x.sort(2).values),
    "branches on the data": lambda: Apply(branching),
}


@pytest.mark.parametrize("reason", UNDEPLOYABLE)
def test_refusals_name_the_module(reason):
    model = exact(Classifier(conv_block(2, 4), UNDEPLOYABLE[reason](), conv_block(4, 4)))
    [(path, given)] = refusal(model, images(2, 6, 6)).items()
    assert path == "layers.1"
    assert reason in given


def test_all_blockers_are_listed_at_once():
    batch_statistics = EachStep(nn.BatchNorm2d(4, track_running_stats=False))
    ranks = Apply(lambda x: x.argsort(2).float())
    layers = conv_block(2, 4), ranks, conv_block(4, 4), batch_statistics, conv_block(4, 4), Apply(branching)
    assert set(refusal(exact(Classifier(*layers)), images(2, 6, 6))) == {"layers.1", "layers.3.0", "layers.5"}


def test_an_exception_in_forward_shows_the_users_line():
    def broken(x):
        return x.view(7, 7)

    with pytest.raises(snn_deploy.DeployError, match=r"(?s)test_models.py, line \d+.*x.view\(7, 7\)"):
        snn_deploy.capture(Classifier(Apply(broken), Lif()), images(8))
