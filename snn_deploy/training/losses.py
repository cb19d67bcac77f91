"""Losses on per-step logits [T, B, classes]. Each is a mean over the batch."""

import torch
from torch import Tensor
from torch.nn import functional

from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.validation import type_checked


def divergence(clean: Tensor, attacked: Tensor) -> Tensor:
    """KL[softmax(clean) || softmax(attacked)] over the last axis."""
    log_clean = clean.log_softmax(-1)
    return (log_clean.exp() * (log_clean - attacked.log_softmax(-1))).sum(-1)


@type_checked
def tet_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy at each step, averaged over the steps."""
    if logits.dim() != 3 or logits.shape[1:2] != labels.shape:
        raise DeployError(
            f"expected logits [T, B, classes] and labels [B]; got {[*logits.shape]} and {[*labels.shape]}"
        )
    return functional.cross_entropy(logits.flatten(0, 1), labels.repeat(len(logits)))


@type_checked
def trades_loss(clean: Tensor, attacked: Tensor, labels: Tensor, gamma: float = 6.0) -> Tensor:
    """`tet_loss`, plus gamma times the divergence between the time-averaged outputs."""
    _check_pair(clean, attacked)
    return tet_loss(clean, labels) + gamma * divergence(clean.mean(0), attacked.mean(0)).mean()


@type_checked
def rte_loss(clean: Tensor, attacked: Tensor, labels: Tensor, gamma: float = 6.0) -> Tensor:
    """RTE's Eq. 15: the mean over steps of cross-entropy + gamma * KL[p_t(x) || p_t(x')].

    The paper writes the label term as KL[p || y], which is infinite for a one-hot y; its experiments
    use TET's cross-entropy.
    """
    _check_pair(clean, attacked)
    return tet_loss(clean, labels) + gamma * divergence(clean, attacked).mean()


def label_probability(logits: Tensor, labels: Tensor) -> Tensor:
    """The probability that the time-averaged output gives to each sample's label, [B]."""
    return logits.mean(0).softmax(-1).gather(1, labels[:, None]).squeeze(1)


def sparse_gradient_penalty(clean: Tensor, nudged: Tensor, labels: Tensor, step: float) -> Tensor:
    """The L1 norm of the label probability's input gradient, by a finite difference (Liu et al., 2024).

    `nudged` are the logits after moving the input by `step` along that gradient's sign.
    """
    return (label_probability(nudged, labels) - label_probability(clean, labels)).abs().mean() / step


def perturbation_penalty(clean: Tensor, attacked: Tensor, decay: float) -> Tensor:
    """MS-MPPD (Ding et al., 2024): the mean square of the change in potential, were there no reset.

    From a layer's currents [T, B, ...]. As in its authors' code, no gradient flows into the clean ones.
    """
    changes = [torch.zeros_like(clean[0])]
    for change in attacked - clean.detach():
        changes.append(decay * changes[-1] + change)
    return torch.stack(changes[1:]).square().mean()


def _check_pair(clean: Tensor, attacked: Tensor) -> None:
    if clean.shape != attacked.shape:
        raise DeployError(f"clean and attacked logits differ in shape: {[*clean.shape]}, {[*attacked.shape]}")
