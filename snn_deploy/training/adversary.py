"""The attacks that adversarial training makes on each batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Literal, get_args

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.dropout import _DropoutNd

from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.validation import described, type_checked
from snn_deploy.training.losses import divergence
from snn_deploy.training.perturb import Objective, Threat, pgd
from snn_deploy.training.recipe import Recipe

PerStep = Callable[[Tensor], Tensor]
Aim = Literal["rte", "trades", "at"]


@type_checked
def training_attack(
    model: nn.Module,
    x: Tensor,
    labels: Tensor | None = None,
    *,
    method: Aim = "rte",
    eps: float = 8 / 255,
    attack_steps: int = 7,
    attack_step_size: float | None = None,
    valid_range: tuple[float, float] = (0.0, 1.0),
    per_step: PerStep | None = None,
) -> Tensor:
    """The input within `eps` of `x` that PGD finds for `method`: lines 5 to 9 of RTE's Algorithm 1.

    `rte` moves the output of one random step, `trades` the mean output, and `at`, which needs `labels`, the
    cross-entropy. `model.per_step(x)`, or else `model(x)`, gives logits [T, B, classes]; for a model that
    is called otherwise, or must be reset, pass a function that does as `per_step`. The model's statistics,
    gradients and modes stay as they were.
    """
    if not isinstance(model, nn.Module):
        raise DeployError(f"the model must be a torch.nn.Module, not {described(model)}; see per_step")
    if method not in get_args(Aim):
        raise DeployError(f"there is no training attack {method!r}; choose from {', '.join(get_args(Aim))}")
    if method == "at" and labels is None:
        raise DeployError("the attack of method at needs the labels")
    asked = {"eps": eps, "attack_steps": attack_steps, "attack_step_size": attack_step_size}
    recipe = Recipe.checked(asked, "attack options")
    threat = Threat(recipe.eps, *valid_range)
    if not x.is_floating_point():
        raise DeployError(f"x must hold floats, not {x.dtype}")
    if not threat.low <= x.min() <= x.max() <= threat.high:
        raise DeployError(
            f"x runs from {x.min():g} to {x.max():g}, outside the valid range "
            f"[{threat.low:g}, {threat.high:g}]; normalise inside the model, or give valid_range"
        )
    forward = _checked(per_step or getattr(model, "per_step", model))
    with _steady(model):
        objective = attack_objective(forward, x, labels, method)
        return pgd(objective, x.detach(), threat, recipe.attack_steps, recipe.attack_step_size)


def attack_objective(per_step: PerStep, x: Tensor, labels: Tensor | None, aim: Aim) -> Objective:
    if aim == "at":
        assert labels is not None
        return lambda near: functional.cross_entropy(per_step(near).mean(0), labels, reduction="none")
    with torch.no_grad():
        clean = per_step(x)
    if aim == "trades":
        return lambda near: divergence(clean.mean(0), per_step(near).mean(0))
    step = int(torch.randint(len(clean), ()))
    return lambda near: divergence(clean[step], per_step(near)[step])


def _checked(per_step: PerStep) -> PerStep:
    def forward(x: Tensor) -> Tensor:
        logits = per_step(x)
        if not (isinstance(logits, Tensor) and logits.dim() == 3 and logits.shape[1] in x.shape[:2]):
            given = [*logits.shape] if isinstance(logits, Tensor) else described(logits)
            raise DeployError(
                f"the attack needs logits [T, B, classes], and the model gives {given} for x {[*x.shape]}; "
                "pass a function that gives them as per_step"
            )
        return logits

    return forward


@contextmanager
def _steady(model: nn.Module) -> Iterator[None]:
    """Evaluation mode for dropout, and for modules with buffers, such as batch norm and the shift.

    Not for all: some libraries' neurons drop their surrogate gradient in evaluation mode.
    """
    switched = [
        module
        for module in model.modules()
        if module.training and (isinstance(module, _DropoutNd) or list(module.buffers(recurse=False)))
    ]
    try:
        for module in switched:
            module.training = False
        yield
    finally:
        for module in switched:
            module.training = True
