"""Running the attacks on one batch, and judging each result on the deployed network."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import isfinite
from typing import Annotated, NamedTuple

import torch
from pydantic import AfterValidator, Field, PositiveInt, field_serializer
from torch import Tensor

from snn_deploy import ir
from snn_deploy.data.scoring import Scoring
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import DeployError
from snn_deploy.nn.settings import CheckedSettings, CommaSeparated
from snn_deploy.robustness.attacks import (
    Metric,
    Predict,
    gradient_attack,
    kind_and_steps,
    square_attack,
    transferability,
    usual_spelling,
)
from snn_deploy.robustness.gradients import Gradient, GradientEngine
from snn_deploy.training.perturb import Threat, input_gradient
from snn_deploy.training.recipe import Distance, Seed

TRANSFER_ITERATIONS = 10

Bound = Annotated[float, Field(allow_inf_nan=True)]
AttackName = Annotated[str, AfterValidator(usual_spelling)]


class AttackSettings(CheckedSettings):
    eps: Distance
    attacks: Annotated[tuple[AttackName, ...], CommaSeparated] = Field(min_length=1)
    gradients: Annotated[tuple[Gradient, ...], CommaSeparated] = Field(min_length=1)
    iterations: PositiveInt
    queries: PositiveInt
    transfer: bool
    seed: Seed
    transfer_metric: Metric
    valid_range: tuple[Bound, Bound]

    @field_serializer("valid_range")
    def _without_infinity(self, bounds: tuple[float, float]) -> list[float | None]:
        """JSON has none."""
        return [bound if isfinite(bound) else None for bound in bounds]

    @property
    def threat(self) -> Threat:
        return Threat(self.eps, *self.valid_range)


class AttackVariant(NamedTuple):
    attack: str
    gradient: Gradient | None  # Square needs none


@dataclass(frozen=True)
class AttackOutcome:
    """Which samples of a batch are classified correctly, as booleans."""

    clean: Tensor  # [B]
    survived: dict[AttackVariant, Tensor]  # [B], both when clean and under that attack
    clean_steps: Tensor  # [T, B], by each step's own output
    attacked_steps: Tensor  # the same on each sample's most harmful input
    transfer: Tensor | None  # the transferability matrix [T, T], summed over the samples


class Attacker:
    """Takes gradients from the float `graph`; `judge` gives the output [T, B, ...] that counts.

    `prepare` maps the values that an attacker controls to the graph's input.
    """

    def __init__(
        self,
        graph: ir.Graph,
        scoring: Scoring,
        judge: Predict,
        prepare: Predict,
        settings: AttackSettings,
        device: torch.device,
    ) -> None:
        self._judge, self._prepare, self._settings = judge, prepare, settings
        self._scores = Scores(graph, scoring, device)
        self._engines = {gradient: GradientEngine(graph, device, gradient) for gradient in settings.gradients}

    def run(self, x: Tensor, y: Tensor) -> tuple[AttackOutcome, Tensor]:
        """The outcome, and each sample's most harmful input: the one that leaves it the least margin."""
        clean_steps = self._judged(x)
        clean, lowest = _verdict(self._scores(clean_steps), y)
        lowest = lowest.where(~clean, torch.inf)  # the clean input stands only where it is already wrong
        worst, survived = x.clone(), {}
        for key, attacked in self._attack(x, y):
            correct, margin = _verdict(self._scores(self._judged(attacked)), y)
            survived[key] = (clean & correct).cpu()
            worst[margin < lowest] = attacked[margin < lowest]
            lowest = torch.minimum(lowest, margin)
        outcome = AttackOutcome(
            clean=clean.cpu(),
            survived=survived,
            clean_steps=self._correct_at_each_step(clean_steps, y),
            attacked_steps=self._correct_at_each_step(self._judged(worst), y),
            transfer=self._transfer(x).cpu().double().sum(2) if self._settings.transfer else None,
        )
        return outcome, worst

    def check_gradients(self, x: Tensor, y: Tensor) -> None:
        if set(self._settings.attacks) == {"square"}:
            return
        scores = {gradient: self._scoring(self._differentiable(gradient)) for gradient in self._engines}
        flat = [
            name for name, each in scores.items() if not input_gradient(partial(_margin, each, y), x).any()
        ]
        if len(flat) == len(scores) and "square" not in self._settings.attacks:
            raise DeployError(
                "the gradients are zero for every input of the first batch, so these attacks are blind; "
                "add square, which needs none, to --attacks"
            )
        for gradient in flat:
            warn(
                f"The {gradient} gradient is zero for every input of the first batch, so the attacks "
                "that follow it are blind. The worst case rests on the others."
            )

    def _attack(self, x: Tensor, y: Tensor) -> Iterator[tuple[AttackVariant, Tensor]]:
        settings, threat = self._settings, self._settings.threat
        for name in dict.fromkeys(settings.attacks):
            if name == "square":
                attacked = square_attack(self._scoring(self._judged), x, y, threat, settings.queries)
                yield AttackVariant(name, None), attacked
                continue
            kind, steps = kind_and_steps(name)
            for gradient in self._engines:
                scores = self._scoring(self._differentiable(gradient))
                attacked = gradient_attack(kind, scores, x, y, threat, steps or settings.iterations)
                yield AttackVariant(name, gradient), attacked

    def _correct_at_each_step(self, steps: Tensor, y: Tensor) -> Tensor:
        return (self._scores.of_each_step(steps).argmax(2) == y).cpu()

    def _transfer(self, x: Tensor) -> Tensor:
        attacked = self._differentiable(self._settings.gradients[0])
        return transferability(
            lambda x: self._scores.of_each_step(attacked(x)),
            lambda x: self._scores.of_each_step(self._judged(x)),
            x,
            self._settings.threat,
            min(TRANSFER_ITERATIONS, self._settings.iterations),
            self._settings.transfer_metric,
        )

    def _judged(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            return self._judge(self._prepare(x.detach()))

    def _differentiable(self, gradient: Gradient) -> Predict:
        return lambda x: self._engines[gradient].per_step(self._prepare(x))

    def _scoring(self, per_step: Predict) -> Predict:
        return lambda x: self._scores(per_step(x))


class Scores:
    """The class scores that attacks work on, from the output node's steps [T, B, ...].

    They rank the classes as the model does, and have a gradient through any head.
    """

    def __init__(self, graph: ir.Graph, scoring: Scoring, device: torch.device) -> None:
        self._headless, self._scoring, self._head = replace(graph, head=None), scoring, None
        if graph.head:
            head = graph.head if scoring.predict else _without_final_softmax(graph.head)
            self._head = GradientEngine(head, device, "surrogate")

    def __call__(self, steps: Tensor) -> Tensor:
        output = self._headless.read_out(steps)
        if self._head:
            output = self._head.per_step(output.float())[0]
        return self._scoring.scores(output).float()

    def of_each_step(self, steps: Tensor) -> Tensor:
        """[T, B, classes]. A head is given that one step's output at every step."""
        if self._head is None and self._scoring.is_plain_for(steps.shape[2:]):
            return steps.flatten(2)
        return torch.stack([self(step.expand_as(steps)) for step in steps])


def _without_final_softmax(head: ir.Graph) -> ir.Graph:
    """It changes no ranking, but a confident one would flatten every loss."""
    last = head[head.output]
    if isinstance(last, ir.Softmax) and last.shape[-1] == head.classes:
        return head.with_nodes(head.nodes, last.inputs[0])
    return head


def _margin(scores: Predict, y: Tensor, x: Tensor) -> Tensor:
    return _verdict(scores(x), y)[1]


def _verdict(scores: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each sample is right, and its margin: the label's score less the best other class's.

    A wrong sample's margin is lowered by 1, so that a lost tie ranks below a won one.
    """
    correct = scores.argmax(1) == y
    margin = scores.gather(1, y[:, None]).squeeze(1) - scores.scatter(1, y[:, None], -torch.inf).amax(1)
    return correct, margin.where(correct, margin - 1)
