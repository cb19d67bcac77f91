"""Settle how the output is scored: which of its axes holds the classes, and which class each label is.

The usual reading stands unless the labels clearly speak for another. An output whose largest value is not
the class gets no accuracy, and the reason.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from math import prod, sqrt
from typing import NamedTuple

import numpy as np

from snn_deploy import ir
from snn_deploy.data import Batch, Samples
from snn_deploy.data.classes import TEXT, ClassNames
from snn_deploy.data.labels import is_one_hot
from snn_deploy.data.scoring import Labels, OverSteps, Scoring, predicted, score
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import DeployError
from snn_deploy.reading import Ambiguous, Choice, Evidence
from snn_deploy.settling.labels import (
    CLEAR,
    SCORES_WELL,
    beats_commonest,
    halves_errors,
    is_clearly_better,
    is_commonest,
)
from snn_deploy.settling.runnables import Output, Runnable

FEWEST_SAMPLES, USUAL_SAMPLES, MOST_SAMPLES, VALUES_HELD = 8, 128, 1024, 2**26
SAMPLES_A_NAME = 8  # to show whether the model has its classes in another order
UNLIKELY = 1e-3
NEAR = 0.25  # of the targets' variance: a smaller squared error is a hit
WAYS_OUT = "--output picks another of the model's outputs, and --predict turns this one into class scores"


def scoring_of(network: ir.Graph | Runnable, samples: Samples | None, *, needed: bool = True) -> Scoring:
    """Where no score is `needed`, no question is asked for one, and its lack is no warning."""
    network = network if isinstance(network, Runnable) else Runnable.of(network)
    if samples is None:
        return Scoring(shape=network.output.shape, step_axes=network.output.step_axes()[0])
    trial = LabelTrial(network, samples)
    try:
        scoring = trial.scoring()
    except Ambiguous as open_question:
        if needed:
            raise
        return replace(trial.usual, labels=Labels.UNFIT, why=open_question.question)
    if scoring.labels is Labels.UNFIT and needed:
        warn(f"There is no accuracy: {scoring.why}. {WAYS_OUT}.")
    return scoring


class Hits(NamedTuple):
    """Which labels the network gets `right`, and which the best constant answer does."""

    right: np.ndarray
    by_guessing: np.ndarray


class LabelTrial:
    """The labels of a few samples and, if there is a choice to make, the network's output for them.

    It takes at `most` so many samples, or those of the trial that it stands `beside`.
    """

    def __init__(
        self,
        network: Runnable,
        samples: Samples,
        most: int = MOST_SAMPLES,
        beside: "LabelTrial | None" = None,
    ) -> None:
        self._network, self._samples, self._form, self._beside = network, samples, network.output, beside
        names = samples.class_names.filled if samples.class_names else ()
        wanted = min(max(SAMPLES_A_NAME * len(names), USUAL_SAMPLES), most)
        self._count = min(max(VALUES_HELD // prod(samples.sample_shape), FEWEST_SAMPLES), wanted)
        predict = samples.predict
        if predict:
            x = next(network.batches(samples, 1)).x
            # With a number of samples that no axis has, a function that reads the wrong one shows it.
            count = min(set(range(2, len(self._form.shape) + 3)) - set(self._form.shape))
            shape = predicted(predict, network.run(x).repeat(count, 0)).shape[1:]
            self._form = Output(shape)
        is_given = bool(predict or samples.classes)
        self.usual = Scoring(
            shape=self._form.shape,
            step_axes=self._form.step_axes()[0],
            predict=predict,
            evidence=Evidence.GIVEN if is_given else Evidence.CONVENTION,
        )

    def scoring(self) -> Scoring:
        if not self._samples.labelled:
            return self.usual
        y, views = self._y, [replace(self.usual, step_axes=axes) for axes in self._form.step_axes()]
        one_hot = next((axis for axis in (-1, 1) if y.ndim > 2 and is_one_hot(y, axis)), None)
        if y.dtype.kind == "f" and one_hot is None:
            are_whole = (y == np.floor(y)).all()
            if fitting := [
                each for view in views[: 1 if are_whole else 2] for each in self._as_targets(view)
            ]:
                return self._best_fit(fitting)
            if not are_whole:
                cure = (
                    "class labels must be whole numbers" if y.size == len(y) else "store them in that shape"
                )
                raise DeployError(
                    f"the data has float targets of shape {y.shape[1:]} a sample, "
                    f"but the model gives {self.usual.shape}; {cure}"
                )
        views = [replace(view, labels=Labels.CLASSES, one_hot_axis=one_hot) for view in views]
        shape = _long((y if one_hot is None else y.argmax(one_hot)).shape[1:])
        if not shape:
            return self._classes([each for view in views for each in _with_each_readout(view)])
        if fitting := [
            replace(view, over_steps=OverSteps.EACH) for view in views if view.steps_shape == shape
        ]:
            return self._classes(fitting)
        raise DeployError(
            f"the data has labels of shape {y.shape[1:]} a sample, but the model gives {self.usual.shape}; "
            "give one class number for each sample or each step. Store a regression's targets as floats"
        )

    def hits(self) -> Hits | None:
        """None if the output cannot be scored."""
        scoring = self.scoring()
        if scoring.labels is Labels.UNFIT:
            return None
        wanted = scoring.wanted(self._y)
        if scoring.labels is Labels.CLASSES:
            return Hits(self._right(scoring), is_commonest(wanted))
        errors, of_guess = (
            np.square(each - wanted).reshape(len(self._y), -1).mean(1)
            for each in (scoring.scores(self._output), wanted.mean(0))
        )
        return Hits(errors < NEAR * of_guess.mean(), of_guess < NEAR * of_guess.mean())

    @cached_property
    def _batch(self) -> Batch:
        """The first samples, unless they may lack classes that the others have, as sorted ones do."""
        if self._beside:
            return self._beside._batch
        if not self._samples.class_names:
            first = next(self._network.batches(self._samples, self._count))
            assert first.y is not None
            if first.y.dtype.kind == "f" or not _lacks_classes(first.y, self.usual.classes):
                return first
        return next(self._network.batches(self._samples.unlimited().spread(self._count), self._count))

    @cached_property
    def _y(self) -> np.ndarray:
        assert self._batch.y is not None
        return self._batch.y

    @cached_property
    def _output(self) -> np.ndarray:
        return self._network.run(self._batch.x)

    def _right(self, scoring: Scoring) -> np.ndarray:
        return np.asarray(scoring.predictions(self._output).ravel() == scoring.wanted(self._y))

    def _beats_guessing(self, scoring: Scoring) -> bool:
        return beats_commonest(self._right(scoring), scoring.wanted(self._y))

    def _as_targets(self, view: Scoring) -> Iterator[Scoring]:
        """They may lie as the output does, have their steps first, or be one row for the steps' mean."""
        view, stored = replace(view, labels=Labels.TARGETS), _long(self._y.shape[1:])
        if self._form.time_axis is None and stored == _long(view.shape):
            yield replace(view, step_axes=())
            return
        each = replace(view, over_steps=OverSteps.EACH)
        if stored == _long(view.shape):
            yield replace(each, as_output=True)
        if stored == _long((*view.steps_shape, *view.values_shape)) and view.step_axes not in ((), (0,)):
            yield each
        if view.step_axes and stored in (_long(view.values_shape), _long((view.classes,))):
            yield view

    def _best_fit(self, fitting: list[Scoring]) -> Scoring:
        """Square targets may have time on either axis."""
        usual = fitting[0]
        if usual.step_axes and usual.over_steps is OverSteps.MEAN:
            return self._best_readout(usual)
        turned = replace(usual, as_output=False)
        if turned == usual or turned not in fitting:
            return usual
        errors = [score(each, self._output, self._y).mse or 0 for each in (usual, turned)]
        chosen, how = (turned, "first") if errors[1] < errors[0] else (usual, "last")
        return replace(chosen, evidence=Evidence.LABELS, why=f"the targets fit better with time {how}")

    def _best_readout(self, mean: Scoring) -> Scoring:
        """One row of targets may be meant for the steps' sum, their last or their maximum."""
        others = [replace(mean, over_steps=each) for each in (OverSteps.SUM, OverSteps.LAST, OverSteps.MAX)]
        fits = [(score(each, self._output, self._y), each) for each in (mean, *others)]
        (usual, _), (fit, best) = fits[0], min(fits, key=lambda each: each[0].mse or 0)
        if len(self._y) >= FEWEST_SAMPLES and 2 * (fit.mse or 0) < (usual.mse or 0) and (fit.r2 or 0) > 0:
            return replace(best, evidence=Evidence.LABELS, why="the targets fit it clearly best")
        return mean

    def _classes(self, views: list[Scoring]) -> Scoring:
        names = self._samples.class_names
        if names:
            candidates = [replace(v, numbering=each) for v in views for each in names.numberings(v.classes)]
            if not candidates:
                raise _unnumbered(names, views[0].classes)
        else:
            labels = self._y if views[0].one_hot_axis is None else self._y.argmax(views[0].one_hot_axis)
            candidates = [view for view in views if view.classes > labels.max()]
            if not candidates:
                views[0].wanted(self._y)  # it names the label that has no class
        chosen = candidates[0]
        if self._form.time_fits_both_axes:
            chosen = self._on_the_better_axis(chosen, candidates)
        if self._smallest_is_the_class(chosen, candidates):
            why = "the smallest of the model's values is the label, as the earliest of spike times is"
            return replace(self.usual, labels=Labels.UNFIT, evidence=Evidence.LABELS, why=why)
        if len(candidates) > 1:
            best = max(candidates, key=lambda each: self._right(each).sum())
            usual = max(_same_view(candidates, chosen), key=lambda each: self._right(each).sum())
            chosen = usual
            beats = is_clearly_better if best.step_axes == usual.step_axes else halves_errors
            if beats(self._right(best), self._right(usual)) and self._beats_guessing(best):
                chosen = replace(best, evidence=Evidence.LABELS, why="it scores clearly best")
        if names:
            chosen = self._numbered(chosen, _same_view(candidates, chosen), names)
        is_usual = chosen.step_axes == views[0].step_axes
        if not is_usual and chosen.evidence is Evidence.CONVENTION:
            chosen = replace(chosen, evidence=Evidence.LABELS, why="it scores better")
        if reason := self._why_shifted(chosen) or self._why_no_scores(chosen, is_usual):
            return replace(self.usual, labels=Labels.UNFIT, evidence=Evidence.LABELS, why=reason)
        return chosen

    def _on_the_better_axis(self, first: Scoring, candidates: list[Scoring]) -> Scoring:
        alike = (each for each in candidates if each.step_axes and each.over_steps is first.over_steps)
        return max(alike, key=lambda each: self._right(each).sum(), default=first)

    def _smallest_is_the_class(self, scoring: Scoring, rivals: list[Scoring]) -> bool:
        """Of two classes, a model that is merely wrong looks the same. A few samples rule out most others."""
        if scoring.classes < 3 or scoring.predict or scoring.over_steps is OverSteps.EACH:
            return False

        def hits(output: np.ndarray) -> np.ndarray:
            return np.asarray(scoring.scores(output).argmin(1) == scoring.wanted(self._y[: len(output)]))

        if hits(self._network.run(self._batch.x[:FEWEST_SAMPLES])).mean() < 0.5:
            return False
        right = hits(self._output)
        scores_well = right.mean() >= SCORES_WELL and beats_commonest(right, scoring.wanted(self._y))
        return scores_well and all(halves_errors(right, self._right(each)) for each in rivals)

    def _numbered(self, chosen: Scoring, rivals: list[Scoring], names: ClassNames) -> Scoring:
        """`chosen`, if it scores clearly better than any other numbering of the names."""
        choices, right = names.numberings(chosen.classes), self._right(chosen)
        assert chosen.numbering
        others = [each for each in rivals if each.numbering != chosen.numbering]
        question = f"the classes of {names.where} can be numbered in several ways"
        is_best = all(is_clearly_better(right, self._right(each)) for each in others)
        if others and not (is_best and self._beats_guessing(chosen)):
            raise Ambiguous(question, choices.values())
        if self._fits_another_order(chosen):
            another = Choice("the model has them in another order", {"classes": "FIRST,SECOND,..."})
            question = f"the model tells the classes of {names.where} apart, but under other class numbers"
            raise Ambiguous(question, [another, choices[chosen.numbering]])
        evidence = Evidence.LABELS if others else chosen.evidence
        return replace(chosen, evidence=evidence, why=choices[chosen.numbering].words)

    def _fits_another_order(self, scoring: Scoring) -> bool:
        """Each prediction is taken to mean what it mostly does in half the samples, and tried on the rest."""
        found, wanted = scoring.predictions(self._output), scoring.wanted(self._y)
        meant, odd = found.copy(), np.arange(len(found)) % 2 == 1
        for half in (odd, ~odd):
            for each in np.unique(found[half]):
                meant[~half & (found == each)] = np.bincount(wanted[half & (found == each)]).argmax()
        return halves_errors(meant == wanted, found == wanted) and beats_commonest(meant == wanted, wanted)

    def _why_shifted(self, scoring: Scoring) -> str | None:
        """Labels that lack a class may have been numbered without it. They then keep their order."""
        wanted = scoring.wanted(self._y)
        labels = np.unique(wanted)
        is_numbered = scoring.numbering or scoring.predict or self._samples.classes
        if is_numbered or not 1 < len(labels) < scoring.classes or len(wanted) < 2 * len(labels):
            return None
        found = scoring.predictions(self._output).ravel()
        classes = np.array([np.bincount(found[wanted == each]).argmax() for each in labels])
        right = found == classes[np.searchsorted(labels, wanted)]
        if (np.diff(classes) <= 0).any() or right.mean() < SCORES_WELL:
            return None
        if not halves_errors(right, found == wanted):
            return None
        first = np.flatnonzero(classes != labels)[0]
        return (
            f"label {labels[first]} seems to be the model's class {classes[first]}, as when labels count "
            "from 1, or were numbered without a class that the data lacks; renumber them"
        )

    def _why_no_scores(self, scoring: Scoring, is_usual: bool) -> str | None:
        """An output may have more values than the labels have classes, if the data only lacks some."""
        wanted, named = scoring.wanted(self._y), self._samples.classes
        gives = f"the model gives {scoring.classes} values"
        if isinstance(named, tuple):
            return None if len(named) == scoring.classes else f"{gives} for the {len(named)} of --classes"
        lacks_classes = len(np.unique(wanted)) > 1 and _falls_short(wanted, scoring.classes)
        if is_usual and not lacks_classes:
            return None
        scores, classes = scoring.scores(self._output), int(wanted.max()) + 1
        found, gives = scores.argmax(1), f"{gives} where the labels have {classes} classes"
        if lacks_classes and scoring.classes % classes == 0:
            groups = (
                scores.reshape(len(scores), classes, -1).sum(2),
                scores.reshape(len(scores), -1, classes).sum(1),
            )
            if any(halves_errors(each.argmax(1) == wanted, found == wanted) for each in groups):
                return f"{gives}, and it seems to have {scoring.classes // classes} for each class"
        if not _is_above_chance(found, wanted):
            return f"{gives}, and the largest of them is the label no more often than by chance"
        return None


def _with_each_readout(view: Scoring) -> list[Scoring]:
    others = (OverSteps.LAST, OverSteps.MAX) if len(view.step_axes) == 1 and not view.predict else ()
    return [view, *(replace(view, over_steps=each) for each in others)]


def _same_view(candidates: list[Scoring], one: Scoring) -> list[Scoring]:
    return [
        each for each in candidates if (each.step_axes, each.over_steps) == (one.step_axes, one.over_steps)
    ]


def _unnumbered(names: ClassNames, classes: int) -> DeployError:
    question = f"{names.where} has {len(names.filled)} classes, but the model gives {classes} values"
    if len(names.filled) > classes:
        return DeployError(f"{question}; {WAYS_OUT}")
    choices = (
        Choice(f"the data lacks some classes, so name all {classes}", {"classes": "FIRST,SECOND,..."}),
        Choice("its names, sorted as text, are the first classes", {"classes": TEXT}),
        Choice("the values are not yet class scores", {"predict": "FILE.py:FUNCTION"}),
    )
    return Ambiguous(question, choices)


def _long(shape: ir.Shape) -> ir.Shape:
    return tuple(size for size in shape if size != 1)


def _falls_short(labels: np.ndarray, classes: int) -> bool:
    """Whether so many labels of so many classes would hardly all lie so low."""
    return bool(min(max(labels.max() + 1, 0) / classes, 1) ** len(labels) < UNLIKELY)


def _lacks_classes(labels: np.ndarray, classes: int) -> bool:
    """As the first labels of sorted data do, in either order."""
    expected = min(classes, len(labels) // SAMPLES_A_NAME)
    return _falls_short(labels, classes) or 2 * len(np.unique(labels)) <= expected


def _is_above_chance(found: np.ndarray, wanted: np.ndarray) -> bool:
    size, count = max(found.max(), wanted.max()) + 1, len(wanted)
    chance = np.bincount(found, minlength=size) @ np.bincount(wanted, minlength=size) / count**2
    accuracy = np.mean(found == wanted)
    return bool(accuracy >= SCORES_WELL or accuracy - chance > CLEAR * sqrt(chance * (1 - chance) / count))
