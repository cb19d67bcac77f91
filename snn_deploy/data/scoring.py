"""How well outputs meet their labels: accuracy for classes, MSE and R² for float targets."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from snn_deploy import ir
from snn_deploy.data.labels import check_labels, fitted_targets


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

    def add(self, output: np.ndarray, y: np.ndarray | None, graph: ir.Graph | None = None) -> None:
        """`output` is what the model returns, sample-first. Integer `y` are classes; float `y` are targets.

        Without a graph, `output` has a row of class scores for each sample, or the shape of the targets.
        """
        if y is None or not len(y):
            return
        if y.dtype.kind != "f":
            scores = graph.scores(output) if graph else output.reshape(len(output), -1)
            check_labels(y, scores.shape[1])
            self._absorb(Scorer(len(y), int(np.count_nonzero(scores.argmax(axis=1) == y))))
            return
        found, wanted = (each.astype(float) for each in _columns(graph, output, y))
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


def predictions(graph: ir.Graph, output: np.ndarray) -> np.ndarray:
    return np.asarray(graph.scores(output).argmax(axis=1))


def score(graph: ir.Graph, output: np.ndarray, y: np.ndarray | None) -> Score:
    scorer = Scorer()
    scorer.add(output, y, graph)
    return scorer.score()


def _columns(graph: ir.Graph | None, output: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Outputs and targets as matrices: a row for each sample or, if the targets have steps, each step."""
    if graph is None:
        y, width = fitted_targets(y, [output.shape[1:]]), output.shape[-1] if output.ndim > 1 else 1
        return output.reshape(-1, width), y.reshape(-1, width)
    if y.size != output.size:
        output = graph.scores(output)
    elif has_time_last(graph):
        output, y = (np.moveaxis(each.reshape(output.shape), -1, 1) for each in (output, y))
    return output.reshape(-1, graph.classes), y.reshape(-1, graph.classes)


def has_time_last(graph: ir.Graph) -> bool:
    return graph.readout is ir.Readout.STEPS and graph.output_layout is ir.Layout.TIME_LAST and not graph.head
