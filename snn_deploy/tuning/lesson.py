"""Tuning as a lesson of the training loop.

The budget tightens over the first part of the run, and then holds. Each resource has a price, in loss. It is
the weight of the penalty on spikes, and weights are pruned only where that costs less. The price rises while
the network is behind its schedule and falls while it is ahead, so each lever gives what is cheap for it.
"""

from collections.abc import Callable
from dataclasses import asdict, dataclass
from math import exp, inf, log, sqrt
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snn_deploy.data import distributed
from snn_deploy.engine.sequence import widest_float
from snn_deploy.messages.progress import log as logger
from snn_deploy.training.loop import Lesson
from snn_deploy.training.recipe import Recipe
from snn_deploy.tuning.budgets import Resource
from snn_deploy.tuning.estimates import Estimate
from snn_deploy.tuning.measuring import Measured
from snn_deploy.tuning.objective import Objective
from snn_deploy.tuning.products import Products
from snn_deploy.tuning.pruning import gradually, prune
from snn_deploy.tuning.result import Point
from snn_deploy.tuning.student import Student

# Shares of the run: the budget tightens between the first two, and from the third it is met at any price.
WARM_UNTIL, TIGHT_FROM, FORCED_FROM = 0.03, 0.55, 0.7
MOST_ADJUSTMENTS, ADJUSTMENTS_A_SURVEY = 100, 5
MOST_CHECKS, FEWEST_CHECKS, UPDATES_A_CHECK = 10, 3, 40
MOST_TRIMS = 4
# Other samples cost a little more or less, and instructions are counted on few.
MARGINS = {Resource.FLASH: 0.01, Resource.INSTRUCTIONS: 0.05, Resource.ENERGY: 0.03}
FIRST_PRICE, LEAST_PRICE, MOST_PRICE = 0.02, 1e-4, 20.0
KEPT_AN_ADJUSTMENT = 0.88  # of a layer's weights, on the way to a large cut
NOISE = 0.25  # of each weight's size, by which a layer's sensitivity is measured
CHANCE = 30  # points, over the root of the samples: the spread where two networks differ on one in eleven
MEMORY = 0.9  # of the traffic, from one batch to the next

Check = Callable[[list[Tensor]], tuple[Measured, dict[str, Any]]]
"""Measures the model with these values on the held-out samples, and gives the fields of its `Point`."""


@dataclass(frozen=True, kw_only=True)
class Course:
    """`bits` is the most that a weight may have. With `target_grids`, the target says how it is rounded."""

    estimates: list[Estimate]
    bits: int | None
    target_grids: bool
    updates: int
    held_out: int
    max_loss: float


class Progress(nn.Module):
    """All that changes during a run. `best` are the model's values at the point that is `chosen`."""

    def __init__(self, student: Student, estimates: list[Estimate]) -> None:
        super().__init__()
        self.weights, self.others = nn.ModuleList(student.weights), nn.ModuleList(student.others)
        self.estimates = estimates
        self.way: list[Point] = []
        self.chosen = 0
        self.best: list[Tensor] = []
        self.on_target_grids: set[int] = set()

    def get_extra_state(self) -> dict[str, Any]:
        steered = ("price", "start", "rest", "factors", "spiking")
        return {
            "estimates": [{name: getattr(each, name) for name in steered} for each in self.estimates],
            "way": list(map(asdict, self.way)),
            "chosen": self.chosen,
            "best": self.best,
            "on_target_grids": sorted(self.on_target_grids),
        }

    def set_extra_state(self, state: dict[str, Any]) -> None:
        for estimate, values in zip(self.estimates, state["estimates"], strict=True):
            vars(estimate).update(values)
        self.way, self.on_target_grids = (
            [Point(**each) for each in state["way"]],
            set(state["on_target_grids"]),
        )
        self.chosen, self.best = state["chosen"], state["best"]


class TuningLesson(Lesson):
    """`probe` are a few training samples, and `before` is the measurement of the model as it came."""

    model: Progress

    def __init__(
        self,
        student: Student,
        objective: Objective,
        plan: Course,
        recipe: Recipe,
        check: Check,
        probe: Tensor,
        before: Measured,
    ) -> None:
        self.model, self.recipe, self.settings, self.defaults = (
            Progress(student, plan.estimates),
            recipe,
            {},
            {},
        )
        self._student, self._weights, self._objective, self._plan = student, student.weights, objective, plan
        self._check, self._probe, self._before = check, probe, before
        self._trained = [*student.weights, *student.others]
        self.optimiser = torch.optim.Adam(
            self.model.parameters(), recipe.learning_rate, betas=(recipe.momentum, 0.99)
        )
        self._adjustments = _spread(min(MOST_ADJUSTMENTS, max(plan.updates // 3, 1)), plan.updates)
        checks = min(max(plan.updates // UPDATES_A_CHECK, FEWEST_CHECKS), MOST_CHECKS)
        self._checks = _spread(checks, plan.updates)

    def begin(self) -> None:
        if self._plan.bits:
            for weight in self._weights:
                weight.round_to(self._plan.bits)
        self._follow_grids(self._before)
        self._write()
        for estimate in self._plan.estimates:
            estimate.price = FIRST_PRICE
        self._penalty(self._objective.watched(self._probe), len(self._probe), memory=0)
        self._measure(0)

    def backward(self, *batch: Tensor) -> Tensor:
        self._write()
        loss, products, samples = self._objective.loss(*batch)
        (loss + self._penalty(products, samples, MEMORY)).backward()
        for each in self._trained:
            each.take_gradient()
        # A recurrent network's gradient may explode on one batch, which Adam would remember for long.
        nn.utils.clip_grad_norm_(self.model.parameters(), 1)
        return loss.detach()

    def statistics(self) -> list[Tensor]:
        return [weight.traffic for weight in self._weights]

    def updated(self, done: int) -> None:
        if done in self._adjustments and done >= WARM_UNTIL * self._plan.updates:
            self._adjust(done)
        if done in self._checks:
            self._measure(done)
        for _ in range(MOST_TRIMS if done == self._plan.updates else 0):
            if self.model.way[-1].within_budget or not self._trimmed():
                break
            self._measure(done)

    def _write(self) -> None:
        for each in self._trained:
            each.write()

    def _penalty(self, products: Products, samples: int, memory: float) -> Tensor | float:
        """The price of the batch's spikes. On the way, each weight's traffic is brought up to date."""
        if not self._plan.estimates:
            return 0.0
        present = [(weight.parameter.detach() != 0).float().requires_grad_() for weight in self._weights]
        sparse = self._operations(products, present, samples)
        traffics = torch.autograd.grad(torch.stack(sparse).sum(), present, retain_graph=True)
        for weight, traffic in zip(self._weights, traffics, strict=True):
            weight.traffic.lerp_(traffic, 1 - memory)
        penalty: Tensor | float = 0.0
        for estimate in (each for each in self._plan.estimates if any(each.spiking)):
            costs = estimate.each(self._weights)
            total = max(estimate.rest + sum(costs), estimate.limit)
            counted = present if estimate.skips_each_zero else [torch.ones_like(each) for each in present]
            operations = sparse if estimate.skips_each_zero else self._operations(products, counted, samples)
            for index in np.flatnonzero(estimate.spiking):
                usual = (self._weights[index].traffic * counted[index].detach()).sum().clamp(min=1e-9)
                penalty += estimate.price * costs[index] / total * operations[index] / usual
        return penalty

    def _operations(self, products: Products, counted: list[Tensor], samples: int) -> list[Tensor]:
        """Of each weight, a sample, on the elements that are `counted`."""
        operations = [0 * each.sum() for each in counted]
        places = {id(weight.parameter): index for index, weight in enumerate(self._weights)}
        for use in products.uses.values():
            if (place := places.get(id(use.parameter))) is not None:
                operations[place] += use.operations(self._weights[place].activity, counted[place]) / samples
        return operations

    def _adjust(self, done: int) -> None:
        share, is_first = done / self._plan.updates, not any(each.sensitivity for each in self._weights)
        if is_first or self._adjustments.index(done) % ADJUSTMENTS_A_SURVEY == 0:
            if share < FORCED_FROM:  # then the grids stand still, and the weights settle on them
                self._refit_grids()
            if self._plan.estimates:
                self._measure_sensitivities(is_first)
        self._estimate_harm()
        left = 1 - min(max(share - WARM_UNTIL, 0) / (TIGHT_FROM - WARM_UNTIL), 1)
        is_gradual = share < FORCED_FROM and any(each.falls_in_steps for each in self._plan.estimates)
        most = 1 - KEPT_AN_ADJUSTMENT ** (MOST_ADJUSTMENTS / len(self._adjustments)) if is_gradual else 1
        with gradually(self._weights, most):
            for estimate in self._plan.estimates:
                aim = _aim(estimate)
                self._steer(estimate, aim * max(estimate.start / aim, 1) ** left**2, share)

    def _steer(self, estimate: Estimate, goal: float, share: float) -> None:
        if not any(estimate.spiking):  # only pruning can save it
            self._prune(estimate, goal)
            return
        self._prune(estimate, goal, estimate.price)
        behind = log(max(estimate.total(self._weights), 1e-3 * goal) / goal)
        change = min(0.15 + 4 * behind, 0.5) if behind > 0 else max(-0.08 + 4 * behind, -0.4)
        pace = sqrt(MOST_ADJUSTMENTS / len(self._adjustments))
        estimate.price = min(max(estimate.price * exp(pace * change), LEAST_PRICE), MOST_PRICE)
        if share >= FORCED_FROM:
            self._prune(estimate, (goal + estimate.limit) / 2)

    def _prune(self, estimate: Estimate, goal: float, price: float = inf) -> None:
        others = [each for each in self._plan.estimates if each is not estimate and any(each.spiking)]
        prune(self._weights, estimate, goal, price, others)

    def _trimmed(self) -> bool:
        """Prune what the last measurement shows to be too much. False if nothing could be."""
        before = sum(int(weight.kept.sum()) for weight in self._weights)
        for estimate in self._plan.estimates:
            self._prune(estimate, _aim(estimate))
        return sum(int(weight.kept.sum()) for weight in self._weights) < before

    def _refit_grids(self) -> None:
        for index, weight in enumerate(self._weights):
            if self._plan.bits and index not in self.model.on_target_grids:
                weight.round_to(int(weight.bits))

    def _follow_grids(self, measured: Measured) -> None:
        """Several weights of one module are met in the order in which they run."""
        fixed = measured.prepared and measured.prepared.job.fixed
        grids = fixed.grids() if fixed and self._plan.target_grids else {}
        waiting = [node for node in measured.weighted if node.name in grids]
        for index, weight in enumerate(self._weights):
            rows = weight.rows(weight.kept).shape
            alike = (
                n
                for n in waiting
                if n.path in weight.paths and n.weight.reshape(len(n.weight), -1).shape == rows
            )
            if node := next(alike, None):
                waiting.remove(node)
                weight.round_as(grids[node.name])
                self.model.on_target_grids.add(index)

    @torch.no_grad()
    def _measure_sensitivities(self, is_first: bool) -> None:
        """Surrogate gradients shrink or grow from layer to layer, so layers are compared by experiment."""
        self._write()
        calm = self._objective.scores(self._probe)
        for weight in self._weights:
            weight.parameter.data.mul_(1 + NOISE * torch.randn(weight.latent.shape).to(calm.device))
            harm = float(self._objective.distance(calm, self._objective.scores(self._probe)))
            weight.write()
            harm = max(float(np.mean(distributed.gather(harm))), 1e-6) / NOISE**2
            weight.sensitivity.lerp_(torch.full_like(weight.sensitivity, harm), 1 if is_first else 0.4)

    def _estimate_harm(self) -> None:
        """Within a layer, the squared gradient that Adam keeps stands for the curvature."""
        for weight in self._weights:
            curvature = self.optimiser.state[weight.latent]["exp_avg_sq"]
            curvature = curvature.to(widest_float(curvature.device))
            floor = 1e-3 * curvature.mean() + (1e-60 if curvature.dtype is torch.float64 else 1e-30)
            curvature = (curvature + floor) / weight.unit.to(curvature.dtype).square()
            weight.harm = (
                weight.sensitivity * curvature / (curvature * weight.exact().square()).sum()
            ).float()
            weight.harm.nan_to_num_(0, 0, 0)

    def _measure(self, done: int) -> None:
        self._write()
        values, progress = self._student.values(), self.model
        measured, fields = self._check(values)
        is_within = self._overshoot(measured) <= 1 and self._keeps_its_bits(measured)
        point = Point(update=done, within_budget=is_within, **fields)
        for estimate in self._plan.estimates:
            estimate.calibrate(self._weights, measured)
        progress.way.append(point)
        if not progress.best or self._is_better(point, progress.way[progress.chosen]):
            progress.chosen, progress.best = len(progress.way) - 1, values
        if done < self._plan.updates:
            self._follow_grids(measured)
        costs = [each.resource.words(point.of(each.resource) or 0) for each in self._plan.estimates]
        lost = f"{point.points:.1f} points lost"
        logger.info("update %d of %d: %s", done, self._plan.updates, ", ".join([*costs, lost]))

    def _overshoot(self, measured: Measured) -> float:
        estimates = self._plan.estimates
        return max(((measured.total(each.resource) or 0) / each.limit for each in estimates), default=-inf)

    def _keeps_its_bits(self, measured: Measured) -> bool:
        """A model may change its weights as it runs, as by a clamp."""
        most = inf if self._plan.target_grids else self._plan.bits or inf
        return all(needed <= most for needed in measured.bits.values())

    def _is_better(self, point: Point, chosen: Point) -> bool:
        """A later one has had more training, so it is taken unless it is worse by more than chance."""
        if point.within_budget != chosen.within_budget:
            return point.within_budget
        chance = 0 if chosen.update == 0 else CHANCE / sqrt(self._plan.held_out)
        passes_the_limit = chosen.points <= self._plan.max_loss < point.points
        return not point.within_budget or (point.points <= chosen.points + chance and not passes_the_limit)


def _aim(estimate: Estimate) -> float:
    return estimate.limit * (1 - MARGINS[estimate.resource])


def _spread(count: int, updates: int) -> list[int]:
    return sorted({max(round(updates * (index + 1) / count), 1) for index in range(count)})
