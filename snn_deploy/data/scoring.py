"""How a model's output meets its labels, and how well: accuracy for classes, MSE and R² for float targets."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from enum import StrEnum
from math import prod
from typing import Any, Protocol, TypeVar, cast

import numpy as np
import torch

from snn_deploy.data.classes import Numbering
from snn_deploy.data.labels import check_labels, is_one_hot
from snn_deploy.files.user_code import resolve, running
from snn_deploy.ir import Shape
from snn_deploy.ir.graph import Values
from snn_deploy.messages.errors import DeployError
from snn_deploy.reading import Evidence, Part, Reading

Predict = Callable[[torch.Tensor], Any]


class _HasLabels(Protocol):
    @property
    def y(self) -> np.ndarray | None: ...


Labelled = TypeVar("Labelled", bound=_HasLabels)


class Labels(StrEnum):
    """What the data gives to compare the output with."""

    ABSENT = "absent"
    CLASSES = "classes"
    TARGETS = "targets"
    UNFIT = "unfit"  # classes, which the output does not score


class OverSteps(StrEnum):
    MEAN = "mean"
    SUM = "sum"
    LAST = "last"
    MAX = "maximum"
    EACH = "each"  # there is a label or a target for each step


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """An output is read as [samples, steps, values]. `settling.scores` works out how.

    `shape` is that of one sample's output, after any `predict`. Its `step_axes` are the steps, and the other
    axes together the values. Stored labels may need a `numbering`, or be one-hot along `one_hot_axis`, and
    stored targets may have their steps first, or lie `as_output`.
    """

    shape: Shape
    labels: Labels = Labels.ABSENT
    step_axes: tuple[int, ...] = ()
    over_steps: OverSteps = OverSteps.MEAN
    predict: Predict | None = None
    numbering: Numbering | None = None
    one_hot_axis: int | None = None
    as_output: bool = False
    evidence: Evidence = Evidence.CONVENTION
    why: str = ""

    @property
    def steps_shape(self) -> Shape:
        return tuple(self.shape[axis] for axis in self.step_axes)

    @property
    def values_shape(self) -> Shape:
        return tuple(size for axis, size in enumerate(self.shape) if axis not in self.step_axes)

    @property
    def classes(self) -> int:
        return prod(self.values_shape)

    @property
    def classifies(self) -> bool:
        """Whether there are predictions."""
        return self.labels in (Labels.ABSENT, Labels.CLASSES) and self.classes > 1

    def is_plain_for(self, step_shape: Shape) -> bool:
        """Whether the values of one step, of that shape, are a sample's scores as they stand."""
        return not self.predict and self.over_steps is not OverSteps.EACH and prod(step_shape) == self.classes

    def by_step(self, output: Values) -> Values:
        """[samples, steps, values], from what the model returns, sample axis first."""
        if self.predict:
            output = predicted(self.predict, output)
        return self._steps_first(output)

    def scores(self, output: Values) -> Values:
        """A row for each sample or, where each step has a label, for each step."""
        steps = self.by_step(output)
        match self.over_steps:
            case OverSteps.MEAN:
                return steps.mean(1)
            case OverSteps.SUM:
                return steps.sum(1)
            case OverSteps.LAST:
                return steps[:, -1]
            case OverSteps.MAX:
                return _library_of(steps).amax(steps, 1)
        return steps.reshape(-1, self.classes)

    def predictions(self, output: np.ndarray) -> np.ndarray:
        each = self.steps_shape if self.over_steps is OverSteps.EACH else ()
        return self.scores(output).argmax(1).reshape(len(output), *each)

    def wanted(self, y: np.ndarray) -> np.ndarray:
        """From the labels of a batch, one class or one row of targets for each row of `scores`."""
        if self.labels is Labels.TARGETS:
            return (self._steps_first(y) if self.as_output else y).reshape(-1, self.classes)
        if self.one_hot_axis is not None:
            if not is_one_hot(y, self.one_hot_axis):
                raise DeployError("the labels must be one-hot, as the first ones are")
            y = y.argmax(self.one_hot_axis)
        classes = y.astype(np.int64).ravel()
        if (classes != y.ravel()).any():
            raise DeployError("the labels must be whole numbers, as the first ones are")
        if self.numbering:
            classes = np.array(self.numbering)[classes]
        check_labels(classes, self.classes)
        return classes

    def checked(self, batches: Iterable[Labelled]) -> Iterator[Labelled]:
        """Every rank checks every label, so that all stop with the same error, and before a long run ends."""
        for batch in batches:
            if batch.y is not None and self.labels is Labels.CLASSES:
                self.wanted(batch.y)
            yield batch

    def within(self, reading: Reading | None) -> Reading | None:
        return reading and replace(reading, scoring=Part(self._words(), self.evidence, self.why))

    def _steps_first(self, values: Values) -> Values:
        values = values.reshape(len(values), *self.shape)
        source = tuple(axis + 1 for axis in self.step_axes)
        moved = _library_of(values).moveaxis(values, source, tuple(range(1, len(source) + 1)))
        return moved.reshape(len(values), -1, self.classes)

    def _words(self) -> str | None:
        if self.labels is Labels.UNFIT:
            return None
        what = f"{self.classes} {'class scores' if self.classifies else 'values'}"
        if self.predict:
            what += f" from {getattr(self.predict, '__name__', 'a function')}"
        if not self.step_axes:
            return what
        axes = f"axis {' and '.join(str(axis + 1) for axis in self.step_axes)} of the output"
        if self.over_steps is OverSteps.EACH:
            return f"{what} at each place along {axes}"
        return f"{what}, the {self.over_steps} along {axes}"


def predict_function(given: Predict | str) -> Predict:
    function = resolve(given) if isinstance(given, str) else given
    if not callable(function):
        raise DeployError("--predict must be a function from the model's output to class scores")
    return cast(Predict, function)


def predicted(predict: Predict, output: Values) -> Values:
    """The user's function always gets a tensor of its own, which it may change."""
    is_array = isinstance(output, np.ndarray)
    given = torch.tensor(output) if is_array else output.clone()
    with running("call the function of --predict"), torch.set_grad_enabled(given.requires_grad):
        scores = torch.as_tensor(predict(given))
    if scores.shape[:1] != given.shape[:1]:
        raise DeployError(
            f"--predict gives shape {tuple(scores.shape)} for an output of shape {tuple(given.shape)}; "
            "it gets the samples on axis 0, wherever forward has them, and must keep them there"
        )
    return cast(Values, scores.detach().double().numpy() if is_array else scores.float())


def _library_of(values: object) -> Any:
    return torch if isinstance(values, torch.Tensor) else np


@dataclass(frozen=True)
class Score:
    """What does not apply is None. `r2` is the mean over the output's values, each about its own mean."""

    accuracy: float | None = None
    mse: float | None = None
    r2: float | None = None


@dataclass
class Scorer:
    """A score that is gathered batch by batch, in memory that does not grow."""

    rows: int = 0
    correct: int | None = None
    # For each of the output's values: the targets' mean, and sums of squares about it and of the errors.
    means: np.ndarray = field(default_factory=lambda: np.zeros(1))
    spreads: np.ndarray = field(default_factory=lambda: np.zeros(1))
    errors: np.ndarray = field(default_factory=lambda: np.zeros(1))

    def add(self, scoring: Scoring, output: np.ndarray, y: np.ndarray | None) -> None:
        """`output` is what the model returns, sample-first, and `y` are the labels of its batch."""
        if y is None or not len(y) or scoring.labels not in (Labels.CLASSES, Labels.TARGETS):
            return
        found, wanted = scoring.scores(output), scoring.wanted(y)
        if scoring.labels is Labels.CLASSES:
            self._absorb(Scorer(len(wanted), int(np.count_nonzero(found.argmax(1) == wanted))))
            return
        wanted = wanted.astype(float)
        errors = np.square(found - wanted).sum(0)
        self._absorb(Scorer(len(wanted), None, wanted.mean(0), wanted.var(0) * len(wanted), errors))

    @classmethod
    def merged(cls, scorers: Iterable["Scorer"]) -> "Scorer":
        total = cls()
        for scorer in scorers:
            total._absorb(scorer)
        return total

    def score(self) -> Score:
        if not self.rows:
            return Score()
        if self.correct is not None:
            return Score(accuracy=self.correct / self.rows)
        varying = self.spreads > 0
        r2 = float(np.mean(1 - self.errors[varying] / self.spreads[varying])) if varying.any() else None
        return Score(mse=float(self.errors.mean() / self.rows), r2=r2)

    def _absorb(self, other: "Scorer") -> None:
        if not other.rows:
            return
        if other.correct is not None:
            self.correct = (self.correct or 0) + other.correct
        # Chan's update: a plain sum of squares would lose the spread of targets that lie far from zero.
        gap, share = other.means - self.means, other.rows / (self.rows + other.rows)
        self.spreads = self.spreads + other.spreads + np.square(gap) * self.rows * share
        self.means = self.means + gap * share
        self.errors = self.errors + other.errors
        self.rows += other.rows


def score(scoring: Scoring, output: np.ndarray, y: np.ndarray | None) -> Score:
    scorer = Scorer()
    scorer.add(scoring, output, y)
    return scorer.score()
