"""Spikes that pass no gradient get ours, or are refused by name."""

import math

import pytest
import torch
from torch import nn

import snn_deploy
from snn_deploy import Refusal
from snn_deploy.tuning.surrogates import OurSurrogates
from tests.tuning.networks import blobs, trained


@pytest.mark.parametrize(
    "spike",
    [
        lambda v: (v > 2).float(),
        lambda v: (v >= 2).to(v),
        lambda v: torch.where(v <= 2, 0.0, 1.0),
        lambda v: ~(v <= 2) * 1.0,
        lambda v: torch.zeros_like(v).masked_fill(v.gt(2), 1),
    ],
)
def test_a_comparison_gets_the_slope_of_an_arctan_as_wide_as_its_threshold(spike):
    v = torch.linspace(-3, 6, 20, requires_grad=True)
    with OurSurrogates():
        spikes = spike(v)
    assert torch.equal(spikes, (v > 2).float())
    smooth = torch.atan(math.pi * (v - 2) / 2) / math.pi
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), v) for each in (spikes, smooth)))


@pytest.mark.parametrize(
    "spike", [lambda v: torch.heaviside(v, torch.zeros(())), lambda v: (v.sign() + 1) / 2, torch.round]
)
def test_steps_and_roundings_keep_their_values_and_rise(spike):
    v = torch.linspace(-3, 6, 20, requires_grad=True)
    with OurSurrogates():
        spikes = spike(v)
    assert torch.equal(spikes, spike(v.detach()))
    assert (torch.autograd.grad(spikes.sum(), v)[0] > 0).all()


class Detached(nn.Module):
    def forward(self, excess):
        return (excess.detach() > 0).float()


class ForwardOnly(nn.Module):
    class Step(torch.autograd.Function):
        @staticmethod
        def forward(ctx, excess):
            return (excess > 0).float()

    def forward(self, excess):
        return self.Step.apply(excess)


@pytest.mark.parametrize(("kind", "reason"), [(Detached, "passes no gradient"), (ForwardOnly, "no backward")])
def test_spikes_that_can_get_none_are_refused_by_name(kind, reason):
    model = trained()
    model.fire = kind()
    with pytest.raises(Refusal, match=reason) as refusal:
        snn_deploy.tune(model, blobs(), energy="0.5x")
    assert [blocker.path for blocker in refusal.value.blockers] == ["fire"]
