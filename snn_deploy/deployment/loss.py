"""What integers or an approximation cost against the model."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from snn_deploy import ir
from snn_deploy.data.scoring import Score, predictions, score
from snn_deploy.deployment.blame import Fault
from snn_deploy.engine.batching import default_batch_size
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import VerificationError
from snn_deploy.messages.words import counted

TOLERATED_POINTS = 2
LEAST_AGREEMENT = 0.8  # below this it is another network, whatever it scores
LEAST_SPREAD = 1e-5  # of an output's size: less is rounding, as between copies of one sample


@dataclass(frozen=True)
class Loss:
    """The deployed network (`after`) beside the model (`before`), on the same samples.

    `agreement` is the share of equal predictions; one output value, or a regression, has none.
    `output_error` is the root mean square of the difference, over the standard deviation of the model's
    outputs. Unless they are class scores, it is also taken for each output alone, and the worse counts.
    `points` is the fall in accuracy or in R², in hundredths. Without labels it is the larger of the squared
    `output_error` and half the share of predictions that change. `at_fault` is measured past 2 points.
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
        return changed or self.points > TOLERATED_POINTS or (most is not None and self.points > most)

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


def loss_between(graph: ir.Graph, expected: np.ndarray, found: np.ndarray, y: np.ndarray | None) -> Loss:
    before, after = score(graph, expected, y), score(graph, found, y)
    agreement = equal_predictions(graph, expected, found) if after.mse is None else None
    # Single spikes move in time without harm to a classifier, so its steps are averaged.
    by_scores = after.accuracy is not None or (y is None and graph.signals[graph.output] is ir.Signal.SPIKES)
    wanted, given = (_rows(graph, output, by_scores) for output in (expected, found))
    unexplained = _unexplained(wanted, given, own_units=not by_scores)
    if before.accuracy is not None and after.accuracy is not None:
        fall = before.accuracy - after.accuracy
    elif before.r2 is not None and after.r2 is not None:
        fall = before.r2 - after.r2
    else:
        fall = max(unexplained, 0 if agreement is None else (1 - agreement) / 2)
    return Loss(len(found), before, after, agreement, unexplained**0.5, round(100 * fall, 9))


def _unexplained(wanted: np.ndarray, given: np.ndarray, own_units: bool) -> float:
    """The squared error over the variance. With `own_units`, a large value hides no error in a small one."""
    errors, spreads, sizes = np.square(given - wanted).mean(0), wanted.var(0), np.square(wanted).mean(0)
    varying = spreads > LEAST_SPREAD**2 * sizes
    if not varying.any():
        return float(errors.mean() / (sizes.mean() or 1))
    apart = np.minimum(errors[varying] / spreads[varying], 1).mean() if own_units else 0
    return float(max(errors.mean() / spreads.mean(), apart))


def equal_predictions(graph: ir.Graph, expected: np.ndarray, found: np.ndarray) -> float | None:
    if graph.classes == 1:
        return None
    return float(np.mean(predictions(graph, expected) == predictions(graph, found)))


def report_loss(loss: Loss, what: str, where: str, most: float | None) -> None:
    """Warn of a loss that is past what is usual, and stop at one that is past the `most` that was allowed."""
    if not loss.is_past(most):
        return
    text = f"{what} costs {loss.points:.1f} points on {counted(loss.samples, where)}: {loss.summary()}."
    if loss.at_fault:
        shares = ", ".join(f"{fault.path} ({fault.share:.0%})" for fault in loss.at_fault)
        text += f" The layers at fault, by their share of the error: {shares}."
    if most is not None and loss.points > most:
        raise VerificationError(f"{text} That is past --max-loss {most:g}.")
    warn(text)


def outputs(graph: ir.Graph, trace: Callable[[np.ndarray], ir.Trace], x: np.ndarray) -> np.ndarray:
    size = default_batch_size(graph)
    return np.concatenate([trace(x[first : first + size]).output for first in range(0, len(x), size)])


def _rows(graph: ir.Graph, output: np.ndarray, by_scores: bool) -> np.ndarray:
    if by_scores:
        return graph.scores(output).astype(float)
    if graph.readout is ir.Readout.STEPS and graph.output_layout is ir.Layout.TIME_LAST and not graph.head:
        output = np.moveaxis(output, -1, 1)
    return output.reshape(-1, graph.classes).astype(float)
