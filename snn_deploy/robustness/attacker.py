"""Running a plan of attacks on one batch, and judging each result on the deployed network."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Annotated

import torch
from pydantic import Field, PositiveInt
from torch import Tensor

from snn_deploy import ir
from snn_deploy.doubts import warn
from snn_deploy.nn.settings import CommaSeparated, Settings
from snn_deploy.robustness.attacks import (
    Attack,
    Metric,
    Predict,
    gradient_attack,
    square_attack,
    transferability,
)
from snn_deploy.robustness.gradients import Gradient, GradientEngine
from snn_deploy.robustness.scoring import Scores
from snn_deploy.training.perturb import Threat, input_gradient
from snn_deploy.training.recipe import Distance, Seed

TRANSFER_ITERATIONS = 10


class Plan(Settings):
    eps: Distance
    attacks: Annotated[tuple[Attack, ...], CommaSeparated] = Field(min_length=1)
    gradients: Annotated[tuple[Gradient, ...], CommaSeparated] = Field(min_length=1)
    iterations: PositiveInt
    queries: PositiveInt
    transfer: bool
    seed: Seed
    transfer_metric: Metric = "kl"


@dataclass(frozen=True)
class Outcome:
    """Booleans [B] say which samples are still classified correctly.

    `survived` is keyed by attack and gradient. `per_step` is [2, T, B]: for the clean input, and for the
    most harmful one. `transfer` is the transferability matrix, summed over the samples.
    """

    clean: Tensor
    survived: dict[tuple[Attack, Gradient | None], Tensor]
    per_step: Tensor
    transfer: Tensor | None


class Attacker:
    """Takes gradients from the float `graph`; `judge` gives the output [T, B, ...] that counts.

    `prepare` maps the values that an attacker controls to the graph's input.
    """

    def __init__(
        self,
        graph: ir.Graph,
        judge: Predict,
        prepare: Predict,
        plan: Plan,
        threat: Threat,
        device: torch.device,
    ) -> None:
        self._judge, self._prepare, self._plan, self._threat = judge, prepare, plan, threat
        self._scores = Scores(graph, device)
        self._engines = {gradient: GradientEngine(graph, device, gradient) for gradient in plan.gradients}

    def run(self, x: Tensor, y: Tensor) -> tuple[Outcome, Tensor]:
        """The outcome, and each sample's most harmful input: the one that leaves its label the least lead."""
        clean_steps = self._judged(x)
        clean, lowest = _verdict(self._scores(clean_steps), y)
        lowest = lowest.where(~clean, torch.inf)  # the clean input stands only where it is already wrong
        worst, survived = x.clone(), {}
        for key, attacked in self._attack(x, y):
            correct, margin = _verdict(self._scores(self._judged(attacked)), y)
            survived[key] = (clean & correct).cpu()
            worst[margin < lowest] = attacked[margin < lowest]
            lowest = torch.minimum(lowest, margin)
        per_step = (
            torch.stack([*map(self._scores.of_each_step, (clean_steps, self._judged(worst)))]).argmax(3) == y
        )
        transfer = self._transfer(x).double().sum(2).cpu() if self._plan.transfer else None
        return Outcome(clean.cpu(), survived, per_step.cpu(), transfer), worst

    def warn_of_flat_gradients(self, x: Tensor, y: Tensor) -> None:
        for gradient in self._engines if set(self._plan.attacks) != {"square"} else ():
            scores = self._scoring(self._differentiable(gradient))
            if not input_gradient(partial(_lead, scores, y), x).any():
                warn(
                    f"The {gradient} gradient is zero for every input of the first batch, so the attacks "
                    "that follow it are blind, and overstate robustness. Rely on Square."
                )

    def _attack(self, x: Tensor, y: Tensor) -> Iterator[tuple[tuple[Attack, Gradient | None], Tensor]]:
        plan, threat = self._plan, self._threat
        for name in dict.fromkeys(plan.attacks):
            if name == "square":
                yield (name, None), square_attack(self._scoring(self._judged), x, y, threat, plan.queries)
                continue
            for gradient in self._engines:
                scores = self._scoring(self._differentiable(gradient))
                yield (name, gradient), gradient_attack(name, scores, x, y, threat, plan.iterations)

    def _transfer(self, x: Tensor) -> Tensor:
        attacked = self._differentiable(self._plan.gradients[0])
        return transferability(
            lambda x: self._scores.of_each_step(attacked(x)),
            lambda x: self._scores.of_each_step(self._judged(x)),
            x,
            self._threat,
            min(TRANSFER_ITERATIONS, self._plan.iterations),
            self._plan.transfer_metric,
        )

    def _judged(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            return self._judge(self._prepare(x.detach()))

    def _differentiable(self, gradient: Gradient) -> Predict:
        return lambda x: self._engines[gradient].per_step(self._prepare(x))

    def _scoring(self, per_step: Predict) -> Predict:
        return lambda x: self._scores(per_step(x))


def _lead(scores: Predict, y: Tensor, x: Tensor) -> Tensor:
    return _verdict(scores(x), y)[1]


def _verdict(scores: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each sample is right, and the label's lead over the next class. A lost tie is below zero."""
    correct = scores.argmax(1) == y
    lead = scores.gather(1, y[:, None]).squeeze(1) - scores.scatter(1, y[:, None], -torch.inf).amax(1)
    return correct, lead.where(correct, lead - 1)
