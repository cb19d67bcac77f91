"""What integers or an approximation cost against the model."""

from collections.abc import Callable
from dataclasses import dataclass
from math import inf

import numpy as np

from snn_deploy import ir
from snn_deploy.data.scoring import Score, Scoring, score
from snn_deploy.deployment.blame import Fault
from snn_deploy.engine.batching import default_batch_size
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import VerificationError
from snn_deploy.messages.words import counted

TOLERATED_POINTS = 2
USUAL_LIMIT = 5  # points, for an export
LEAST_AGREEMENT = 0.8  # below this it is another network, whatever it scores
LEAST_SPREAD = 1e-5  # of an output's size: less is rounding, as between copies of one sample
UNITS_APART = 30  # outputs whose spreads differ by more are taken to be in different units


@dataclass(frozen=True)
class Loss:
    """The deployed network (`after`) beside the model (`before`), on the same samples.

    `agreement` is the share of equal predictions; one output value, or a regression, has none.
    `output_error` is the root mean square of the difference, over the standard deviation of the model's
    outputs. Unless they are class scores, it is also taken for each output alone, and the worse counts.
    `points` is the fall in accuracy or in R², in hundredths. Without labels it is the squared
    `output_error`, held between half and all of the share of predictions that change where the outputs may be
    class scores. `at_fault` is measured past 2 points.
    """

    samples: int
    before: Score
    after: Score
    agreement: float | None
    output_error: float
    points: float
    at_fault: tuple[Fault, ...] = ()

    def is_past(self, most: float | None) -> bool:
        changed = self.agreement is not None and self.agreement < LEAST_AGREEMENT
        return (
            changed or self.may_be_worse or self.points > min(TOLERATED_POINTS, inf if most is None else most)
        )

    @property
    def may_be_worse(self) -> bool:
        """Whether no labels say that the outputs are class scores, and as values they would lose more."""
        as_values = 100 * min(self.output_error**2, 1)
        return self.after == Score() and as_values > self.points + USUAL_LIMIT

    def summary(self) -> str:
        parts = []
        if self.after.accuracy is not None:
            parts.append(f"accuracy {self.before.accuracy:.2%} to {self.after.accuracy:.2%}")
        if self.after.mse is not None:
            parts.append(f"MSE {self.before.mse:.4g} to {self.after.mse:.4g}")
        if self.after.r2 is not None:
            parts.append(f"R² {self.before.r2:.4f} to {self.after.r2:.4f}")
        if self.agreement is not None:
            parts.append(f"{self.agreement:.2%} of predictions equal")
        return ", ".join([*parts, f"output error {self.output_error:.2%} of the standard deviation"])


def loss_between(
    graph: ir.Graph | None, scoring: Scoring, expected: np.ndarray, found: np.ndarray, y: np.ndarray | None
) -> Loss:
    before, after = score(scoring, expected, y), score(scoring, found, y)
    agreement = equal_predictions(scoring, expected, found)
    # Single spikes move in time without harm to a classifier, so its steps are averaged.
    gives_spikes = graph is not None and graph.signals[graph.output] is ir.Signal.SPIKES
    by_scores = after.accuracy is not None or (after.mse is None and gives_spikes)
    wanted, given = (_rows(scoring, output, by_scores) for output in (expected, found))
    unexplained = _unexplained(wanted, given, own_units=not by_scores)
    if before.accuracy is not None and after.accuracy is not None:
        fall = before.accuracy - after.accuracy
    elif before.r2 is not None and after.r2 is not None:
        fall = (before.r2 - after.r2) / max(1 - before.r2, 1)  # R² has no floor, so a bad fit magnifies it
    elif agreement is not None and (by_scores or _share_a_unit(wanted)):
        fall = _fall_without_labels(scoring.scores(expected), scoring.scores(found), unexplained)
    else:
        fall = min(unexplained, 1)
    return Loss(len(found), before, after, agreement, unexplained**0.5, round(100 * fall, 9))


def _share_a_unit(rows: np.ndarray) -> bool:
    """As class scores do."""
    spreads = rows.std(0)
    varying = spreads[spreads > LEAST_SPREAD * np.abs(rows).mean(0)]
    return not varying.size or bool(varying.max() < UNITS_APART * varying.min())


def _fall_without_labels(wanted: np.ndarray, given: np.ndarray, unexplained: float) -> float:
    """Accuracy cannot fall by more than the predictions that change. A tie in the model is none."""
    chosen = np.take_along_axis(wanted, given.argmax(1)[:, None], 1)[:, 0]
    changed = float(np.mean(wanted.max(1) - chosen > LEAST_SPREAD * np.abs(wanted).max(1)))
    fall = max(changed / 2, min(unexplained, changed))
    if len(np.unique(wanted.argmax(1))) > 1:
        return fall
    # One prediction for all samples shows little, so the error is also held against the spread of all scores.
    return max(fall, min(float(np.square(given - wanted).mean() / (wanted.var() or 1)), 1))


def _unexplained(wanted: np.ndarray, given: np.ndarray, own_units: bool) -> float:
    """The squared error over the variance. With `own_units`, a large value hides no error in a small one."""
    errors, spreads, sizes = np.square(given - wanted).mean(0), wanted.var(0), np.square(wanted).mean(0)
    varying = spreads > LEAST_SPREAD**2 * sizes
    if not varying.any():
        return float(errors.mean() / (sizes.mean() or 1))
    apart = np.minimum(errors[varying] / spreads[varying], 1).mean() if own_units else 0
    return float(max(errors.mean() / spreads.mean(), apart))


def equal_predictions(scoring: Scoring, expected: np.ndarray, found: np.ndarray) -> float | None:
    if not scoring.classifies:
        return None
    return float(np.mean(scoring.predictions(expected) == scoring.predictions(found)))


def report_loss(loss: Loss, what: str, where: str, most: float | None, by_default: bool = False) -> None:
    """Warn of a loss that is past what is usual, and stop at one that is past the `most` that was allowed.

    A limit that holds only `by_default` lets one prediction pass, which is many points of few samples.
    """
    if not loss.is_past(most):
        return
    text = f"{what} costs {loss.points:.1f} points on {counted(loss.samples, where)}: {loss.summary()}."
    if loss.may_be_worse:
        text += " That takes the outputs as class scores; if they are values, give their targets as labels."
    if loss.at_fault:
        shares = ", ".join(f"{fault.path} ({fault.share:.0%})" for fault in loss.at_fault)
        text += f" The layers at fault, by their share of the error: {shares}."
    is_one_sample = loss.agreement is not None and round(loss.points * loss.samples) <= 100
    if most is not None and loss.points > most and not (by_default and is_one_sample):
        if loss.after == Score():
            text += " Without labels this is an estimate; with them it is measured."
        raise VerificationError(f"{text} That is past --max-loss {most:g}; --max-loss inf lifts the limit.")
    warn(text)


def outputs(graph: ir.Graph, trace: Callable[[np.ndarray], ir.Trace], x: np.ndarray) -> np.ndarray:
    size = default_batch_size(graph)
    return np.concatenate([trace(x[first : first + size]).output for first in range(0, len(x), size)])


def _rows(scoring: Scoring, output: np.ndarray, by_scores: bool) -> np.ndarray:
    rows = scoring.scores(output) if by_scores else scoring.by_step(output).reshape(-1, scoring.classes)
    return rows.astype(float)
