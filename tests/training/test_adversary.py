"""The training attack, on a model of the user's own."""

import copy

import pytest
import torch
from torch import nn

from snn_deploy import DeployError
from snn_deploy.nn import LIF
from snn_deploy.training import rte_loss, training_attack

X = torch.rand(12, 6, generator=torch.Generator().manual_seed(0))
LABELS = (X[:, 0] > 0.5).long()


class Own(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encode = nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.Dropout(0.1))
        self.neurons, self.out = LIF(0.5, 0.3, surrogate="arctan"), nn.Linear(32, 2)

    def forward(self, x):
        return self.out(self.neurons(self.encode(x).expand(4, -1, -1)))


@pytest.mark.parametrize("method", ["rte", "trades", "at"])
def test_it_is_pgd_as_written_out(method):
    model = Own()
    torch.manual_seed(1)
    found = training_attack(model, X, LABELS, method=method, eps=0.2, attack_steps=3, attack_step_size=0.05)
    torch.manual_seed(1)
    step = torch.randint(4, ()) if method == "rte" else None

    def log_p(x):
        return (model.eval()(x).mean(0) if step is None else model.eval()(x)[step]).log_softmax(1)

    target = nn.functional.one_hot(LABELS).float() if method == "at" else log_p(X).exp().detach()
    start = near = (X + torch.empty_like(X).uniform_(-0.2, 0.2)).clamp(0, 1)
    for _ in range(3):
        loss = nn.functional.kl_div(log_p(near.requires_grad_()), target, reduction="sum")
        near = (near + 0.05 * torch.autograd.grad(loss, near)[0].sign()).detach()
        near = near.clamp(X - 0.2, X + 0.2).clamp(0, 1)
    # Where no spike has changed, the slope is a rounding error.
    moved = (log_p(start) != log_p(X)).any(1)
    assert moved.sum() > 8 and (near != start).any()
    torch.testing.assert_close(found[moved], near[moved])


def test_the_model_is_left_as_it_was_and_its_neurons_stay_in_training_mode():
    model, modes = Own(), set()
    model.out.eval()
    before = copy.deepcopy(model)
    model.neurons.register_forward_pre_hook(lambda module, _: modes.add(module.training))
    with torch.no_grad():
        attacked = training_attack(model, X)
    assert modes == {True} and not attacked.requires_grad
    assert [each.training for each in model.modules()] == [each.training for each in before.modules()]
    torch.testing.assert_close(model.state_dict(), before.state_dict(), rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_algorithm_1_takes_three_lines():
    model = Own()
    optimiser = torch.optim.Adam(model.parameters(), 0.03)
    for _ in range(40):
        optimiser.zero_grad()
        attacked = training_attack(model, X, attack_steps=2)
        rte_loss(model(X), model(attacked), LABELS, gamma=1).backward()
        optimiser.step()
    assert (model.eval()(X).mean(0).argmax(1) == LABELS).float().mean() > 0.9


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (X - 0.5, {}, "outside the valid range"),
        (X.byte(), {}, "must hold floats"),
        (X, {"method": "at"}, "needs the labels"),
        (X, {"method": "tet"}, "no training attack 'tet'"),
        (X, {"attack_steps": 0}, "attack_steps must be greater than 0"),
        (X, {"per_step": lambda x: x}, r"gives \[12, 6\]"),
        (X, {"per_step": lambda x: x[:, None].expand(-1, 4, -1)}, r"gives \[12, 4, 6\]"),
    ],
)
def test_what_would_give_a_wrong_attack_is_refused(x, options, message):
    with pytest.raises(DeployError, match=message):
        training_attack(Own(), x, **options)
