"""What each training method does: the loss of one batch, and for RAT a step on the weights after it."""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional

from snn_deploy.nn.lif import LIF
from snn_deploy.nn.zoo.network import Network
from snn_deploy.training import losses
from snn_deploy.training.adversary import Aim, attack_objective
from snn_deploy.training.perturb import Threat, input_gradient, pgd
from snn_deploy.training.recipe import Recipe

# As in RAT's own code, a linear layer with this many rows has a random share of them moved at each update.
MANY_ROWS, SAMPLED_SHARE = 200, 0.3


def batch_loss(model: Network, x: Tensor, labels: Tensor, recipe: Recipe) -> Tensor:
    """Leaves the model in training mode."""
    # In eval mode the attack's passes leave the batch norm statistics alone.
    model.eval()
    inputs = {"x": x}
    if recipe.method in ("at", "rat"):
        inputs["x"] = _attacked(model, x, labels, recipe)
    elif recipe.adversarial:
        inputs["attacked"] = _attacked(model, x, labels, recipe)
    if recipe.sr:
        slope = input_gradient(lambda x: losses.label_probability(model.per_step(x), labels), inputs["x"])
        inputs["nudged"] = inputs["x"] + recipe.sr_step * slope.sign()
    model.train()
    # One pass, so that outputs which are compared share their split points and batch statistics.
    with _last_neurons(model) as last:
        outputs = model.per_step(torch.cat(list(inputs.values())))
    logits = dict(zip(inputs, outputs.split(len(x), dim=1), strict=True))
    match recipe.method:
        case "ce":
            loss = functional.cross_entropy(logits["x"].mean(0), labels)
        case "tet" | "at" | "rat":
            loss = losses.tet_loss(logits["x"], labels)
        case "mppd":
            [(neurons, currents)] = last
            clean, attacked, *_ = (neurons.gain * currents).split(len(x), dim=1)
            loss = recipe.mppd_chi * losses.tet_loss(logits["x"], labels)
            loss += (1 - recipe.mppd_chi) * losses.tet_loss(logits["attacked"], labels)
            loss += recipe.mppd_rho * losses.perturbation_penalty(clean, attacked, neurons.decay)
        case "trades":
            loss = losses.trades_loss(logits["x"], logits["attacked"], labels, recipe.gamma)
        case "rte":
            loss = losses.rte_loss(logits["x"], logits["attacked"], labels, recipe.gamma)
    if recipe.sr:
        loss += recipe.sr * losses.sparse_gradient_penalty(
            logits["x"], logits["nudged"], labels, recipe.sr_step
        )
    return loss


@torch.no_grad()
def retract(model: nn.Module, beta: float) -> None:
    """The regulariser of RAT (Ding et al., 2022), which bounds each layer's Lipschitz constant.

    It pulls each weight matrix's singular values towards 1: W -= beta * (W W^T - I) W.
    """
    for layer in model.modules():
        if not isinstance(layer, nn.Conv2d | nn.Linear):
            continue
        rows = torch.arange(len(layer.weight))
        if isinstance(layer, nn.Linear) and len(rows) >= MANY_ROWS:
            rows = torch.randperm(len(rows))[: int(SAMPLED_SHARE * len(rows))]
        weights = layer.weight[rows]
        matrix = weights.flatten(1)
        layer.weight[rows] = weights - beta * (matrix @ matrix.T @ matrix - matrix).reshape(weights.shape)


def _attacked(model: Network, x: Tensor, labels: Tensor, recipe: Recipe) -> Tensor:
    threat = Threat(recipe.eps, high=math.inf if model.architecture.temporal else 1.0)
    aim: Aim = recipe.method if recipe.method in ("trades", "rte") else "at"
    objective = attack_objective(model.per_step, x, labels, aim)
    return pgd(objective, x, threat, recipe.attack_steps, recipe.attack_step_size)


@contextmanager
def _last_neurons(model: Network) -> Iterator[deque[tuple[LIF, Tensor]]]:
    """Holds the layer of neurons that ran last in the block, with its currents."""
    last = deque[tuple[LIF, Tensor]](maxlen=1)
    with ExitStack() as hooks:
        for layer in model.modules():
            if isinstance(layer, LIF):
                hooks.enter_context(layer.register_forward_pre_hook(lambda lif, x: last.append((lif, x[0]))))
        yield last
