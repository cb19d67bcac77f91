"""One run of tuning, from the first measurement to the result."""

import zlib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from math import ceil, inf, log
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snn_deploy.data import Samples, distributed
from snn_deploy.data.scoring import Score, Scorer
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.progress import log as logger
from snn_deploy.settling.models import Settled
from snn_deploy.targets import Savings
from snn_deploy.training.loop import batches_an_epoch, teach
from snn_deploy.training.perturb import Threat
from snn_deploy.training.recipe import Recipe
from snn_deploy.training.sample_cache import SampleCache, samples_a_read
from snn_deploy.tuning import obstacles
from snn_deploy.tuning.budgets import Budget, Resource
from snn_deploy.tuning.copies import Copies, scoring_for, with_other_steps
from snn_deploy.tuning.estimates import COUNTS_ZEROS, Estimate
from snn_deploy.tuning.held_out import HeldOut
from snn_deploy.tuning.imitation import Imitation
from snn_deploy.tuning.lesson import Course, TuningLesson
from snn_deploy.tuning.measuring import Gauge, Measured, quietly
from snn_deploy.tuning.objective import Adversary, Objective
from snn_deploy.tuning.result import NetworkFigures, Point, Tuning, costs_of, figures_of, layer_changes
from snn_deploy.tuning.runner import Runner
from snn_deploy.tuning.student import Student, load_values
from snn_deploy.tuning.weights import Trained, Weight

UPDATES, MOST_EPOCHS = 2000, 100  # where the user gives no epochs
BATCH_SIZE, FEWEST_BATCHES, SMALLEST_BATCH = 64, 12, 8
LEARNING_RATE = 0.04  # of a weight's size, for a network that must change much
LEAST_CHANGE = 0.15
BLENDS_FROM = 8  # epochs
SCALE_SAMPLES = 256
EMPTY = 1e-4  # of its size, what is left of a parameter in the emptiest network
RTE = {"gamma": 3.0, "attack_steps": 2}


@dataclass(frozen=True, kw_only=True)
class Wishes:
    """`training` holds the options of a `Recipe` that the user gave."""

    budgets: Mapping[Resource, Budget]
    bits: int | None
    max_loss: float | None
    training: Mapping[str, Any]
    device: torch.device


class Tuner:
    """Making one measures the model, and refuses what cannot be done."""

    def __init__(self, copies: Copies, gauge: Gauge, wishes: Wishes) -> None:
        self._copies, self._gauge, self._wishes = copies, gauge, wishes
        teacher, seed = copies.teacher, int(wishes.training["seed"])
        self._savings = gauge.request.runner.savings if gauge.request else Savings()
        self._scoring = scoring_for(teacher, gauge.graph_of(teacher))
        size = samples_a_read(teacher.way.example.sample_shape)
        outputs = int(np.prod(self._scoring.shape))
        self._cache = SampleCache(self._scoring.checked(teacher.batches(teacher.samples, size, outputs)))
        batch_size = wishes.training.get("batch_size", BATCH_SIZE)
        self._held = held = HeldOut(self._cache, teacher, self._scoring, batch_size, seed)
        logger.info("Measuring the model on %s held-out samples", f"{len(held):,}")
        self._before = held.measure(gauge, teacher)
        self.limits = {resource: self._limit(resource) for resource in Resource if resource in wishes.budgets}
        self._needs_export = bool(self.limits.keys() - {Resource.ENERGY})
        self._recipe = self._chosen_recipe()

        # It stays on the CPU, and is given the student's values to be measured.
        self._judge = copies.changed_on()
        self._own_scoring = with_other_steps(self._scoring, teacher, self._judge)
        trained = copies.changed_on()
        trained.harness.move_to(wishes.device)
        x = self._spread(self._recipe.batch_size)
        self._student = Student(trained, x, self._before.profile, copies.aliases)
        self._refuse_the_impossible()

    def run(self, state_file: Path | None, resume: bool, tests: Samples | None) -> Tuning:
        """The result has no output yet, and may have missed its budget."""
        copies, held, wishes = self._copies, self._held, self._wishes
        before = self._figures(copies.teacher, self._before, copies.original_on(tests) if tests else None)
        original = Point(update=0, within_budget=False, **self._fields(copies.teacher, self._before))
        lesson = self._lesson()
        teach(lesson, held.rest, wishes.device, state_file, resume)
        progress, model = lesson.model, copies.for_the_user()
        tested = copies.changed_on(tests) if tests else None
        for each in filter(None, (self._judge, tested)):
            load_values(each.harness.pristine, progress.best)
        load_values(model, progress.best)
        after = self._figures(self._judge, None, tested)
        if not copies.teacher.samples.labelled:
            measured = self._measured(progress.best, exported=False)
            obstacles.warn_if_values(held.loss(self._judge, self._own_scoring, measured))
        budget = {str(resource): limit for resource, limit in self.limits.items()}
        return Tuning(
            model=model,
            output=None,
            before=before[0],
            after=after[0],
            measured_on="test" if tests else "held_out",
            samples={
                "training": len(held.rest),
                "held_out": len(held),
                "test": after[1].profile.samples if tests else 0,
            },
            budget=budget | ({"bits": wishes.bits} if wishes.bits else {}),
            max_loss=wishes.max_loss,
            original=original,
            chosen=progress.way[progress.chosen],
            way=progress.way,
            layers=layer_changes(before[1], after[1]),
            target=self._gauge.target_name,
            convention=self._before.profile.convention,
            tech=self._before.profile.tech.name,
            settings={path: str(value) for path, value in copies.settings.items()},
            recipe=self._told_recipe(),
            notes=tuple(self._notes()),
            reading=self._scoring.within(copies.teacher.reading),
        )

    def _limit(self, resource: Resource) -> float:
        today = self._before.total(resource)
        if today is None:
            raise DeployError(
                f"--{resource} needs the export to {self._gauge.target_name} to measure that, "
                "and here it cannot; the notes of `snn-deploy export` say what is missing"
            )
        if today == 0:
            raise DeployError(f"the model takes no {resource} on this data, so there is none to save")
        return self._wishes.budgets[resource].limit(today)

    def _chosen_recipe(self) -> Recipe:
        """A network that must change little learns slowly, so that it forgets little."""
        wishes, samples, ranks = self._wishes, len(self._held.rest), distributed.world_size()
        batch_size = min(BATCH_SIZE * ranks, max(samples // FEWEST_BATCHES, SMALLEST_BATCH, ranks))
        batch_size = min(wishes.training.get("batch_size", batch_size), samples)
        if batch_size < ranks:
            raise DeployError(
                "each rank needs a sample of every batch; give more data or a larger --batch-size"
            )
        changes = [log((self._before.total(r) or 1) / limit, 5) for r, limit in self.limits.items()]
        changes += [LEAST_CHANGE, (6 - (wishes.bits or 8)) / 4, float(bool(self._copies.settings))]
        usual = {
            "epochs": min(ceil(UPDATES / (samples // batch_size)), MOST_EPOCHS),
            "learning_rate": LEARNING_RATE * min(max(changes), 1),
        }
        return Recipe.checked(RTE | usual | {**wishes.training, "batch_size": batch_size}, "tuning options")

    def _spread(self, count: int) -> Tensor:
        """Training samples from all over the data."""
        rest = self._held.rest
        indices = torch.randperm(len(rest), generator=torch.Generator().manual_seed(0))[:count]
        return rest[indices][0].to(self._wishes.device)

    def _refuse_the_impossible(self) -> None:
        student, bits = self._student, self._wishes.bits
        if any(limit < (self._before.total(resource) or 0) for resource, limit in self.limits.items()):
            # A sparse layout takes code, so a small network may need less flash when it is narrow.
            extremes = (_emptiest, _narrowest) if Resource.FLASH in self.limits else (_emptiest,)
            measured = None
            with suppress(DeployError):  # such a network may be refused for reasons of its own
                measured = [self._measured(student.values_if(each), self._needs_export) for each in extremes]
            if measured:
                obstacles.refuse_below_floor(self.limits, self._before, *measured)
        if bits:
            for weight in student.weights:
                weight.round_to(bits)
                weight.write()
            paths = {path for weight in student.weights for path in weight.paths}
            obstacles.refuse_off_grid(bits, self._measured(student.values(), exported=False), paths)

    def _measured(self, values: list[Tensor], exported: bool) -> Measured:
        load_values(self._judge.harness.pristine, values)
        with quietly():
            return self._held.measure(self._gauge, self._judge, exported)

    def _check(self, values: list[Tensor]) -> tuple[Measured, dict[str, Any]]:
        measured = self._measured(values, exported=self._needs_export)
        return measured, self._fields(self._judge, measured)

    def _fields(self, settled: Settled, measured: Measured) -> dict[str, Any]:
        """Of a `Point`."""
        with quietly():
            loss = self._held.loss(
                settled, self._own_scoring if settled is self._judge else self._scoring, measured
            )
        return {
            **costs_of(measured),
            "accuracy": loss.after.accuracy,
            "r2": loss.after.r2,
            "points": loss.points,
        }

    def _lesson(self) -> TuningLesson:
        wishes, recipe, student, teacher = self._wishes, self._recipe, self._student, self._copies.teacher
        teacher.harness.move_to(wishes.device)
        parts = self._spread(SCALE_SAMPLES).split(recipe.batch_size)
        with torch.no_grad():
            taught, learnt = (torch.cat([run(x) for x in parts]) for run in (Runner(teacher), student.run))
        imitation = Imitation(self._scoring, self._own_scoring, taught, learnt)
        if not imitation.of_student(learnt.clone().requires_grad_()).requires_grad:
            raise DeployError(
                "the function of --predict passes no gradient; give scores, not the class itself"
            )
        blends = recipe.epochs >= BLENDS_FROM and not teacher.way.feeding.whole
        adversary = self._adversary(imitation, parts[0]) if recipe.adversarial else None
        counts_zeros = self._before.profile.convention in COUNTS_ZEROS
        plan = Course(
            estimates=[Estimate(r, limit, self._savings, counts_zeros) for r, limit in self.limits.items()],
            bits=wishes.bits or (max(self._savings.bits) if self._gauge.request else None),
            target_grids=not wishes.bits,
            updates=recipe.epochs * batches_an_epoch(recipe, len(self._held.rest)),
            held_out=len(self._held),
            max_loss=inf if wishes.max_loss is None else wishes.max_loss,
        )
        objective = Objective(Runner(teacher), student, imitation, recipe, blends, adversary)
        lesson = TuningLesson(student, objective, plan, recipe, self._check, parts[0], self._before)
        lesson.settings = self._identity()
        return lesson

    def _adversary(self, imitation: Imitation, x: Tensor) -> Adversary:
        teacher, run = self._copies.teacher, self._student.run
        example = teacher.way.example
        if not imitation.has_classes or teacher.way.feeding.whole:
            raise DeployError("--method rte is for a classifier of real values, and needs its labels")
        steps = teacher.samples.preprocessing(temporal=example.temporal, shape=example.sample_shape)
        mean, std = (
            torch.tensor(
                np.broadcast_to(usual if given is None else given, steps.frame).reshape(example.frame_shape)
            ).to(x)
            for given, usual in ((steps.mean, 0.0), (steps.std, 1.0))
        )
        is_plain = steps.mean is None and steps.std is None
        if is_plain and (self._cache.lowest < 0 or (self._cache.highest > 1 and not example.temporal)):
            raise DeployError(
                "--method rte keeps images in [0, 1] and event counts above 0, but the data runs from "
                f"{self._cache.lowest:g} to {self._cache.highest:g}; give raw values, with --mean and --std"
            )
        per_step = False
        with torch.no_grad(), suppress(DeployError, AttributeError, RuntimeError):
            per_step = torch.allclose(run(x, per_step=True).mean(1), run(x), atol=1e-5)
        if not (per_step or self._own_scoring.step_axes):
            self._student.notes.append(
                "The model gives no scores for each step, so RTE held their mean steady."
            )
        return Adversary(Threat(self._recipe.eps, high=inf if example.temporal else 1.0), mean, std, per_step)

    def _identity(self) -> dict[str, Any]:
        """What a resumed run must share with the first."""
        weights = 0
        for parameter in torch.nn.Module.parameters(self._copies.teacher.harness.pristine):
            weights = zlib.crc32(parameter.detach().cpu().numpy().tobytes(), weights)
        profile, budgets = self._before.profile, self._wishes.budgets
        return {
            **{
                str(r): f"{b.amount:g}{'x' * b.is_share}" if (b := budgets.get(r)) else None for r in Resource
            },
            "bits": self._wishes.bits,
            "target": self._gauge.target_name,
            "set": str(self._copies.settings),
            "convention": f"{profile.convention} with {profile.tech.name}",
            "the weights' checksum": weights,
            "the data's checksum": self._cache.checksum,
        }

    def _figures(
        self, on_held_out: Settled, known: Measured | None, on_tests: Settled | None
    ) -> tuple[NetworkFigures, Measured]:
        held, scoring = self._held, self._own_scoring if on_held_out is self._judge else self._scoring
        if not on_tests:
            measured = known or held.measure(self._gauge, on_held_out)
            in_integers = held.loss(on_held_out, scoring, measured).after if measured.prepared else None
            return figures_of(measured, held.score(on_held_out, scoring), in_integers), measured
        logger.info("Measuring on the test data")
        measured, scorer = self._gauge.measure(on_tests), Scorer()
        profile, prepared = measured.profile, measured.prepared
        for output, y in measured.in_integers() if prepared and on_tests.samples.labelled else ():
            assert prepared
            scorer.add(prepared.scoring, output, y)
        in_float = Score(profile.accuracy, profile.mse, profile.r2)
        return figures_of(measured, in_float, scorer.score() if prepared else None), measured

    def _told_recipe(self) -> dict[str, Any]:
        recipe = self._recipe
        told = recipe.model_dump(include={"epochs", "batch_size", "learning_rate", "seed"})
        if not recipe.adversarial:
            return {"method": "distil", **told}
        return told | recipe.model_dump(include={"method", "eps", *RTE})

    def _notes(self) -> list[str]:
        notes = list(self._student.notes)
        if flags := " ".join(self._copies.flags):
            notes.append(f"The weights are for the changed model. Give every later command `{flags}` too.")
        if whole := [path for each in self._student.weights if not each.can_be_pruned for path in each.paths]:
            notes.append(
                f"{', '.join(whole)} computes its weights in a way that loses zeros, so it is not pruned."
            )
        return notes


def _emptiest(each: Trained) -> Tensor:
    return EMPTY * each.parameter.detach() * (each.protected() if isinstance(each, Weight) else 1)


def _narrowest(each: Trained) -> Tensor:
    """With weights of two bits."""
    values = each.parameter.detach()
    return values.sign() * each.unit if isinstance(each, Weight) else values
