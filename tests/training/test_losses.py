"""The losses against values worked out by hand, on two steps, one sample and two classes."""

from math import log

import pytest
import torch

from snn_deploy.messages.errors import DeployError
from snn_deploy.training import rte_loss, tet_loss, trades_loss
from snn_deploy.training.losses import sparse_gradient_penalty


def logits(*first_class):
    return torch.tensor([[[p, 1 - p]] for p in first_class]).log()


CLEAN, ATTACKED, LABEL = logits(1 / 2, 9 / 10), logits(1 / 5, 1 / 2), torch.tensor([0])
TET = (log(2) + log(10 / 9)) / 2
# Averaging logits takes the geometric mean of the odds: 3 for CLEAN and 1/2 for ATTACKED.
CLEAN_MEAN, ATTACKED_MEAN = 3 / 4, 1 / 3


def test_tet():
    assert tet_loss(CLEAN, LABEL) == pytest.approx(TET)


def test_rte_compares_each_step():
    first = 0.5 * log(0.5 / 0.2) + 0.5 * log(0.5 / 0.8)
    second = 0.9 * log(0.9 / 0.5) + 0.1 * log(0.1 / 0.5)
    assert rte_loss(CLEAN, ATTACKED, LABEL, 3.0) == pytest.approx(TET + 3 * (first + second) / 2)


def test_trades_compares_the_mean_output():
    divergence = 3 / 4 * log((3 / 4) / (1 / 3)) + 1 / 4 * log((1 / 4) / (2 / 3))
    assert trades_loss(CLEAN, ATTACKED, LABEL, 3.0) == pytest.approx(TET + 3 * divergence)


def test_sparse_gradient_penalty():
    penalty = sparse_gradient_penalty(CLEAN, ATTACKED, LABEL, 0.1)
    assert penalty == pytest.approx((CLEAN_MEAN - ATTACKED_MEAN) / 0.1)


def test_a_batch_gives_the_mean_of_its_samples():
    clean, attacked = torch.randn(2, 3, 5, 4, generator=torch.Generator().manual_seed(0))
    labels = torch.tensor([0, 3, 1, 1, 2])
    each = [rte_loss(clean[:, [i]], attacked[:, [i]], labels[[i]], 2.0) for i in range(5)]
    torch.testing.assert_close(rte_loss(clean, attacked, labels, 2.0), sum(each) / 5)


def test_rte_is_finite_for_a_certain_network_and_trains_both_passes():
    clean = torch.tensor([[[500.0, -500.0]], [[1.0, 0.0]]], requires_grad=True)
    attacked = (-clean).detach().requires_grad_()
    loss = rte_loss(clean, attacked, LABEL, 1.0)
    assert loss.isfinite()
    assert all(g.isfinite().all() and g.any() for g in torch.autograd.grad(loss, (clean, attacked)))


def test_logits_of_the_wrong_shape_are_refused():
    with pytest.raises(DeployError, match=r"\[T, B, classes\]"):
        rte_loss(CLEAN[0], ATTACKED[0], LABEL)
    with pytest.raises(DeployError, match="differ in shape"):
        rte_loss(CLEAN, ATTACKED[:1], LABEL)
