"""Untargeted L-infinity attacks on a batch, and the transferability matrix between time steps.

Each attack returns the strongest point that it found, also where it failed: a point that the float
network survives may still fool the fixed-point one, and costs energy either way.
"""

import re
import warnings
from collections.abc import Callable
from typing import Literal, get_args

import torch
from pyautoattack.autopgd_base import APGDAttack
from pyautoattack.square import SquareAttack
from torch import Tensor
from torch.nn import functional

from snn_deploy.engine.sequence import widest_float
from snn_deploy.training.losses import divergence
from snn_deploy.training.perturb import Threat, fgsm, pgd

Attack = Literal["fgsm", "pgd", "apgd-ce", "apgd-dlr", "square"]
Metric = Literal["kl", "l2"]
Predict = Callable[[Tensor], Tensor]

TIE_BREAK = 1e-12


def kind_and_steps(name: str) -> tuple[str, int | None]:
    """An attack that iterates may carry its own number of iterations, as pgd-10 does."""
    if found := re.fullmatch(r"(pgd|apgd-ce|apgd-dlr)-?([1-9][0-9]{0,5})", name):
        return found[1], int(found[2])
    if name in get_args(Attack):
        return name, None
    raise ValueError(
        "Input should be 'fgsm', 'pgd', 'apgd-ce', 'apgd-dlr' (these three also as in 'pgd-10') or 'square'"
    )


def usual_spelling(name: str) -> str:
    kind, steps = kind_and_steps(name.lower())
    return f"{kind}-{steps}" if steps else kind


def gradient_attack(name: str, scores: Predict, x: Tensor, y: Tensor, threat: Threat, steps: int) -> Tensor:
    def objective(attacked: Tensor) -> Tensor:
        return functional.cross_entropy(scores(attacked), y, reduction="none")

    if name == "fgsm":
        return fgsm(objective, x, threat)
    if name == "pgd":
        return pgd(objective, x, threat, steps)
    box = _UnitBox(x, threat)
    autopgd = APGDAttack(
        lambda images: scores(box.to_input(images)), steps, eps=box.eps, loss=name.removeprefix("apgd-")
    )
    autopgd.init_hyperparam(box.images)
    with warnings.catch_warnings():
        # DLR is flat where the label ranks third, which is a sample that is wrong already.
        warnings.filterwarnings("ignore", ".* points with zero gradient")
        highest_loss, survived, _, fooling = autopgd.attack_single_run(box.images, y)
    return box.to_valid_input(torch.where(survived.view(-1, 1, 1, 1), highest_loss, fooling))


def square_attack(scores: Predict, x: Tensor, y: Tensor, threat: Threat, queries: int) -> Tensor:
    box = _UnitBox(x, threat)

    def untied(images: Tensor) -> Tensor:
        # Square stops at a margin of zero, but spike counts often tie, and then the first class wins.
        values = scores(box.to_input(images)).to(widest_float(images.device))
        nudge = TIE_BREAK * values.abs().amax(1, keepdim=True).clamp_min(1)
        return values - nudge * torch.arange(values.shape[1], device=values.device)

    square = SquareAttack(untied, n_queries=queries, eps=box.eps)
    square.init_hyperparam(box.images)
    return box.to_valid_input(square.attack_single_run(box.images, y)[1])


class _UnitBox:
    """pyautoattack takes images [B, C, H, W] in [0, 1]; this maps any other input there and back."""

    def __init__(self, x: Tensor, threat: Threat) -> None:
        self._x, self._threat = x, threat
        self._low = max(threat.low, float(x.min()) - threat.eps)
        high = min(threat.high, float(x.max()) + threat.eps)
        self._span = (high - self._low) or 1.0
        plane = x.shape[-2:] if x.dim() > 2 else (1, x.shape[-1])
        self.images = ((x - self._low) / self._span).reshape(len(x), -1, *plane).contiguous()
        self.eps = threat.eps / self._span

    def to_input(self, images: Tensor) -> Tensor:
        return images.reshape(len(images), *self._x.shape[1:]) * self._span + self._low

    def to_valid_input(self, images: Tensor) -> Tensor:
        """Rounding on the way back must not leave the ball."""
        return self._threat.project(self.to_input(images.detach()), self._x)


def _euclidean(clean: Tensor, attacked: Tensor) -> Tensor:
    return torch.linalg.vector_norm(clean.softmax(-1) - attacked.softmax(-1), dim=-1)


def transferability(
    attacked: Predict, judged: Predict, x: Tensor, threat: Threat, steps: int, metric: Metric = "kl"
) -> Tensor:
    """RTE's Eq. 11 for each sample, [T, T, B]: the distance from p_m(x) to p_m(x'_t) at [t, m].

    Both functions give logits [T, B, classes]. PGD finds the x'_t that moves step t of `attacked` most.
    """
    distance = divergence if metric == "kl" else _euclidean
    with torch.no_grad():
        reference, clean = attacked(x), judged(x)

    def row(step: int) -> Tensor:
        moved = pgd(lambda near: distance(reference[step], attacked(near)[step]), x, threat, steps)
        with torch.no_grad():
            return distance(clean, judged(moved))

    return torch.stack([row(step) for step in range(len(clean))])
