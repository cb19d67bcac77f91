"""What one batch asks of the student: to do as the teacher does, and with RTE to do so under attack too."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snn_deploy.training.adversary import attack_objective
from snn_deploy.training.losses import divergence
from snn_deploy.training.perturb import Threat, pgd
from snn_deploy.training.recipe import Recipe
from snn_deploy.tuning.imitation import Imitation
from snn_deploy.tuning.products import Products
from snn_deploy.tuning.runner import Runner
from snn_deploy.tuning.student import Student

BLENDED = 0.5  # of a batch


@dataclass(frozen=True)
class Adversary:
    """It moves the values before they are normalised by `mean` and `std`, which are shaped as a sample.

    With `per_step`, the model has a method of that name, which gives the logits of each step.
    """

    threat: Threat
    mean: Tensor
    std: Tensor
    per_step: bool


class Objective:
    """Where little data is seen many times, a student would learn those samples and not the teacher.

    It then `blends` a part of each batch with other samples, and is taught what the teacher makes of those.
    """

    def __init__(
        self,
        teacher: Runner,
        student: Student,
        imitation: Imitation,
        recipe: Recipe,
        blends: bool,
        adversary: Adversary | None,
    ) -> None:
        self._teacher, self._student, self._imitation = teacher, student, imitation
        self._recipe, self._blends, self._adversary = recipe, blends, adversary
        self.distance = imitation.distance

    def scores(self, x: Tensor) -> Tensor:
        return self._imitation.of_student(self._student.run(x))

    def watched(self, x: Tensor) -> Products:
        products = self._products()
        self._student.run(x, lambda _: products)
        return products

    def loss(self, x: Tensor, y: Tensor | None = None) -> tuple[Tensor, Products, int]:
        """With the products of the student's run, and the number of samples in that."""
        seed, products = int(torch.randint(2**31, ())), self._products()  # both draw the same noise
        if self._blends and len(x) > 1:
            plain = len(x) - int(BLENDED * len(x))
            x, y = _blended(x, plain), None if y is None else y[:plain]
        with torch.no_grad():
            wanted = self._imitation.of_teacher(self._teacher(x, seed=seed))
        per_step = bool(self._adversary and self._adversary.per_step)
        output = self._student.run(x, lambda _: products, seed=seed, per_step=per_step)
        loss = self._imitation.loss(
            wanted, self._imitation.of_student(output.mean(1) if per_step else output), y
        )
        if self._adversary:
            attacked = self._steps(self._attacked(self._adversary, x, seed), seed)
            loss = loss + self._recipe.gamma * divergence(self._logits(output), attacked).mean()
        return loss, products, len(x)

    def _products(self) -> Products:
        return Products([weight.parameter for weight in self._student.weights])

    def _attacked(self, adversary: Adversary, x: Tensor, seed: int) -> Tensor:
        def normalised(raw: Tensor) -> Tensor:
            return (raw - adversary.mean) / adversary.std

        raw, recipe = x * adversary.std + adversary.mean, self._recipe
        objective = attack_objective(lambda near: self._steps(normalised(near), seed), raw, None, "rte")
        return normalised(pgd(objective, raw, adversary.threat, recipe.attack_steps, recipe.attack_step_size))

    def _steps(self, x: Tensor, seed: int) -> Tensor:
        assert self._adversary
        return self._logits(self._student.run(x, seed=seed, per_step=self._adversary.per_step))

    def _logits(self, output: Tensor) -> Tensor:
        """[steps, samples, classes]."""
        assert self._adversary
        logits = self._imitation.as_logits if self._adversary.per_step else self._imitation.by_step
        return logits(output).transpose(0, 1)


def _blended(x: Tensor, first: int) -> Tensor:
    """From sample `first` on, each is mixed with another."""
    shares = torch.rand(len(x) - first, *[1] * (x.ndim - 1)).to(x) / 2
    return torch.cat([x[:first], x[first:].lerp(x[: len(x) - first], shares)])
