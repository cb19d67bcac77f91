"""Attacks through cells, stateless layers and heads."""

from dataclasses import replace
from math import pi

import numpy as np
import pytest
import torch

import snn_deploy
from snn_deploy import ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.robustness.attacks import transferability
from snn_deploy.robustness.gradients import GradientEngine
from snn_deploy.training.perturb import Threat, input_gradient
from tests.robustness.test_attack_api import QUICK, own_labels
from tests.support import cells
from tests.support.graphs import Builder, batch_for, shift_network

BLOCKS = cells.CELLS | cells.LAYERS
PGD = {"attacks": ["pgd"], "gradients": ["surrogate"], "iterations": 8, "transfer": False}


def through(block):
    """No other spike function lies on the gradient's way."""
    net = Builder()
    return net.graph(net.linear(net.flatten(block(net, net.conv(net.input, 4))), 5))


@pytest.mark.parametrize("name", BLOCKS)
def test_a_step_along_the_gradient_beats_a_random_one(name):
    graph = through(BLOCKS[name])
    x, engine = torch.tensor(batch_for(graph, 32)), GradientEngine(graph, "cpu", "surrogate")
    exact = SequenceEngine(graph).run
    assert torch.equal(engine.per_step(x.clone().requires_grad_()), exact(x))
    direction = input_gradient(lambda x: engine.per_step(x)[..., 0], x).sign()
    rise = (exact(x + direction / 16) - exact(x))[..., 0].sum(0)
    by_chance = (exact(x + direction.roll(1, 2) / 16) - exact(x))[..., 0].sum(0)
    assert rise.mean() > 2 * by_chance.mean().abs() and (rise > 0).float().mean() > 0.8


@pytest.mark.parametrize(
    ("text", "slope"),
    [
        ("x > 2", 0.5 / (1 + (pi / 2) ** 2)),
        ("2 > x", -0.5 / (1 + (pi / 2) ** 2)),
        ("floor(3 * x)", 3),
        ("sign(x)", 2 / (1 + pi**2)),
        ("where(x >= 1, 5, 2)", 3),
        ("where(x == 0, sqrt(-x), x) + sqrt(x - 1)", 1),
    ],
)
def test_slopes_worked_out_by_hand(text, slope):
    net = Builder((1,), steps=1)
    engine = GradientEngine(net.graph(cells.elementwise(net, [net.input], text)), "cpu", "surrogate")
    assert input_gradient(engine.per_step, torch.ones(1, 1)).item() == pytest.approx(slope)


def test_a_maximum_over_time():
    fields = {"readout": ir.Readout.STEPS, "output_layout": ir.Layout.TIME_LAST}
    graph = replace(through(cells.adaptive), head=cells.head_of((5, 4), "max"), **fields)
    result = snn_deploy.attack(graph, own_labels(graph), eps=0.1, **QUICK)
    assert result.clean == 1 and result.attacks["pgd"] < 0.6


def test_a_confident_softmax_does_not_mask_the_gradient():
    plain, net = through(cells.adaptive), Builder((5,), steps=1)
    head = net.graph(net.node(ir.Softmax, [cells.elementwise(net, [net.input], "x * 8")]))
    data = own_labels(plain)
    results = [snn_deploy.attack(graph, data, eps=0.1, **PGD) for graph in (plain, replace(plain, head=head))]
    assert all(result.clean == 1 and result.worst_case < 0.2 for result in results)


def test_a_head_that_pools_votes_has_its_own_classes():
    net = Builder((5,), steps=1)
    pairs = net.node(ir.Gather, [net.input], (2, 2), index=np.int32([[0, 1], [2, 3]]))
    votes = net.node(ir.Reduce, [pairs], (2, 1), reduction=ir.Reduction.SUM)
    graph = replace(through(cells.ternary), head=net.graph(cells.elementwise(net, [votes], "round(4 * x)")))
    result = snn_deploy.attack(graph, own_labels(graph), eps=0.2, **QUICK)
    assert "apgd-dlr" not in result.attacks
    assert result.attacks["pgd"] < 0.3 and min(result.per_step["clean"]) > 0.5


def test_a_silent_layer_is_warned_of():
    net = Builder()
    graph = net.graph(net.linear(net.flatten(net.neuron(net.input, threshold=99, name="mute")), 3))
    result = snn_deploy.attack(replace(graph, warnings=("An earlier doubt.",)), own_labels(graph, 4), **PGD)
    assert result.warnings[0] == "An earlier doubt." and "No neuron of mute" in result.warnings[1]


def test_the_l2_matrix():
    """Step t has the logits [w_t x, 0], so the worst input of each lies at an end of the interval."""
    weights = torch.tensor([1.0, 3.0])

    def logits(x):
        return torch.stack([weights[:, None] * x[:, 0], torch.zeros(2, len(x))], -1)

    matrix = transferability(logits, logits, torch.zeros(1, 1), Threat(0.5, -1, 1), 10, "l2")[..., 0]
    expected = 2**0.5 * (torch.sigmoid(weights / 2) - 0.5)
    torch.testing.assert_close(matrix, expected.expand(2, 2))
    graph = shift_network()
    result = snn_deploy.attack(graph, own_labels(graph, 4), eps=0.3, transfer_metric="l2", **QUICK)
    assert 0 < np.min(result.transferability) <= np.max(result.transferability) <= 2**0.5
