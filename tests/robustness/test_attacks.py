"""Gradients, attacks and the transferability matrix, on graphs built by hand."""

from math import exp, log, pi

import pytest
import torch

from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.robustness.attacks import gradient_attack, square_attack, transferability
from snn_deploy.robustness.gradients import GradientEngine
from snn_deploy.training.perturb import Threat
from tests.support.graphs import Builder, batch_for, shift_network

ATTACKS = ["fgsm", "pgd", "apgd-ce", "apgd-dlr", "square"]


def run(name, scores, x, y, threat):
    torch.manual_seed(0)
    if name == "square":
        return square_attack(scores, x, y, threat, 300)
    return gradient_attack(name, scores, x, y, threat, 10)


def recurrent_network():
    net = Builder((6,))
    return net.graph(net.linear(net.recurrent(net.linear(net.input, 12), threshold=0.5), 3))


@pytest.mark.parametrize("gradient", ["surrogate", "rate"])
@pytest.mark.parametrize("graph", [shift_network(), shift_network(events=True), recurrent_network()])
def test_gradients_exist_and_leave_the_output_as_it_is(graph, gradient):
    x = torch.tensor(batch_for(graph), requires_grad=True)
    output = GradientEngine(graph, "cpu", gradient).per_step(x)
    assert torch.equal(output, SequenceEngine(graph).run(x))
    assert torch.autograd.grad(output.sum(), x)[0].flatten(1).any(1).all()


@pytest.mark.parametrize(
    ("gradient", "expected"),
    [
        # The currents are -0.25, 0.25, 1 and 2.5 thresholds; the leak silences any below 0.5.
        ("rate", [0, 0.2 / 4, (1 - 0.2 * 0.5) / 1.5 / 4, 0]),
        ("surrogate", [1 / (1 + (pi * excess) ** 2) / 4 for excess in (-1.25, -0.75, 0, 1.5)]),
    ],
)
def test_slopes_by_hand(gradient, expected):
    net = Builder((4,), steps=1)
    engine = GradientEngine(net.graph(net.neuron(net.input, threshold=2.0, gain=0.5)), "cpu", gradient)
    x = torch.tensor([[-1.0, 1.0, 4.0, 10.0]], requires_grad=True)
    assert torch.autograd.grad(engine.per_step(x).sum(), x)[0][0].tolist() == pytest.approx(expected)


@pytest.mark.parametrize("name", ATTACKS)
@pytest.mark.parametrize(
    ("shape", "threat"),
    [
        ((1, 4, 6), Threat(0.1)),
        ((24,), Threat(0.2, -1, 1)),
        ((2, 2, 2, 3), Threat(0.3, 0, torch.inf)),
        ((4, 6), Threat(0)),
    ],
)
def test_attacks_stay_in_the_ball_and_the_range_and_succeed(name, shape, threat):
    """On a linear classifier, the samples that can be fooled are known in closed form."""
    torch.manual_seed(1)
    weight = torch.randn(3, 24)
    x = (torch.randn(60, *shape) + 0.5).clamp(threat.low, threat.high)
    y = (x.flatten(1) @ weight.T).argmax(1)
    lowest, highest = (threat.project(x + move, x).flatten(1)[:, None] for move in (-9, 9))
    lead = weight[y][:, None] - weight
    foolable = (torch.minimum(lead * lowest, lead * highest).sum(2) < 0).any(1)

    attacked = run(name, lambda x: x.flatten(1) @ weight.T, x, y, threat)
    fooled = (attacked.flatten(1) @ weight.T).argmax(1) != y
    assert attacked.shape == x.shape
    assert ((x - threat.eps <= attacked) & (attacked <= x + threat.eps)).all()
    assert threat.low <= attacked.min() <= attacked.max() <= threat.high
    assert foolable.any() == (threat.eps > 0)
    assert not (fooled & ~foolable).any()
    assert fooled.sum() >= (0.4 if name == "square" else 0.8) * foolable.sum()


def test_square_does_not_take_a_won_tie_for_success():
    def counts(x):
        return torch.stack([torch.zeros(len(x)), (x[:, 0, 0, 0] > 0.5).float()], 1)

    x = torch.full((6, 1, 1, 2), 0.5)
    attacked = run("square", counts, x, torch.zeros(6, dtype=torch.long), Threat(0.1))
    assert counts(attacked).argmax(1).all()


def test_transferability_by_hand():
    """Both steps start from even odds; the one pixel, moved by 0.5, changes their logits by 2 and 1."""

    def per_step(x):
        return torch.stack([torch.cat([weight * x, 0 * x], 1) for weight in (4, 2)])

    def kl_from_even(logit):
        p = 1 / (1 + exp(-logit))
        return 0.5 * log(0.5 / p) + 0.5 * log(0.5 / (1 - p))

    def crossed(x):
        return per_step(x) * torch.tensor([0.0, 1.0]).view(2, 1, 1)

    torch.manual_seed(0)
    x, threat = torch.zeros(3, 1), Threat(0.5, -1, 1)
    row = [kl_from_even(2), kl_from_even(1)]
    torch.testing.assert_close(
        transferability(per_step, per_step, x, threat, 5).mean(2), torch.tensor([row, row])
    )
    # Where step 0 gives no gradient, its row stays at the random start: rows are the attacked steps.
    matrix = transferability(crossed, per_step, x, threat, 5).mean(2)
    assert matrix[1].tolist() == pytest.approx(row)
    assert (matrix[0] < matrix[1]).all()
