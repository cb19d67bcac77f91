"""What integers or an approximation cost against the model, and which layers are to blame."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.api.approximating import Change
from snn_deploy.data.scoring import Score, predictions, score
from snn_deploy.doubts import warn
from snn_deploy.engine.batching import default_batch_size
from snn_deploy.engine.cells import CellRun, Fire
from snn_deploy.engine.judge import layer_of
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.errors import VerificationError
from snn_deploy.integers import IntegerNetwork
from snn_deploy.words import counted

TOLERATED_POINTS = 2
LEAST_AGREEMENT = 0.8  # below this it is another network, whatever it scores
BLAME_SAMPLES = 64
LEAST_SHARE = 0.05
LEAST_SPREAD = 1e-5  # of an output's size: less is rounding, as between copies of one sample


@dataclass(frozen=True)
class Fault:
    """`share` is the squared error of the output with only this layer changed, over the sum for all."""

    path: str
    share: float


@dataclass(frozen=True)
class Loss:
    """The deployed network (`after`) beside the model (`before`), on the same samples.

    `agreement` is the share of equal predictions; one output value, or a regression, has none.
    `output_error` is the root mean square of the difference, over the spread of the model's outputs: of all
    together or, unless they are class scores, of each by itself, if that is worse.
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
        return changed or self.points > min(TOLERATED_POINTS, TOLERATED_POINTS if most is None else most)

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
        return ", ".join([*parts, f"output error {self.output_error:.2%} of its spread"])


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


def tell(loss: Loss, what: str, where: str, most: float | None) -> None:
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


def blame(
    graph: ir.Graph, changes: Sequence[Change], network: IntegerNetwork | None, x: np.ndarray
) -> tuple[Fault, ...]:
    """Run the network with one layer changed at a time. `network` holds the graph after all the `changes`."""
    x = x[:: max(len(x) // BLAME_SAMPLES, 1)]
    size, errors = default_batch_size(graph), dict[str, float]()
    for batch in (x[first : first + size] for first in range(0, len(x), size)):
        for path, error in _errors_alone(graph, changes, network, batch):
            errors[path] = errors.get(path, 0) + error
    total = sum(errors.values()) or 1
    faults = sorted((Fault(path, error / total) for path, error in errors.items()), key=lambda f: -f.share)
    return tuple(fault for rank, fault in enumerate(faults) if fault.share >= (LEAST_SHARE if rank else 1e-9))


def _errors_alone(
    graph: ir.Graph, changes: Sequence[Change], network: IntegerNetwork | None, batch: np.ndarray
) -> Iterator[tuple[str, float]]:
    def error(one: ir.Graph, found: np.ndarray, expected: np.ndarray) -> float:
        """Before any head, which a target may not have been given."""
        return float(np.square(one.without_head().read_out(found - expected), dtype=float).sum())

    exact = _steps(SequenceEngine(graph), batch)
    for change in changes:
        changed = _steps(SequenceEngine(change.applied(graph)), batch)
        yield layer_of(graph, change.node), error(graph, changed, exact)
    if network is None:
        return
    rounded, engine = network.graph, SequenceEngine(network.graph)
    exact, spikes = _steps(engine, batch), engine.trace(batch, record=True).spikes
    alone = network.run(batch, forced=spikes)
    for name, own in alone.spikes.items():
        if not np.array_equal(own, spikes[name]):
            replayed = _steps(_Replaying(rounded, name, own), batch)
            yield layer_of(rounded, rounded[name]), error(rounded, replayed, exact)
    if rounded.output not in alone.spikes:
        yield layer_of(rounded, rounded[rounded.output]), error(rounded, alone.output, exact)


def _steps(engine: SequenceEngine, batch: np.ndarray) -> np.ndarray:
    with torch.no_grad():
        return engine.run(torch.tensor(batch)).numpy()


def _rows(graph: ir.Graph, output: np.ndarray, by_scores: bool) -> np.ndarray:
    if by_scores:
        return graph.scores(output).astype(float)
    if graph.readout is ir.Readout.STEPS and graph.output_layout is ir.Layout.TIME_LAST and not graph.head:
        output = np.moveaxis(output, -1, 1)
    return output.reshape(-1, graph.classes).astype(float)


class _Replaying(SequenceEngine):
    """One layer gives the `spikes` that it is told to, and all the others run freely."""

    def __init__(self, graph: ir.Graph, name: str, spikes: np.ndarray) -> None:
        super().__init__(graph)
        self._name, self._spikes = name, torch.tensor(spikes).float()

    def start(self, node: ir.Stateful, fire: Fire) -> CellRun:
        if node.name != self._name:
            return super().start(node, fire)
        spikes = self._spikes

        class Replay(CellRun):
            def step(self, step: int, inputs: Sequence[Tensor]) -> Tensor:
                within = 0 <= step - node.lag < len(spikes)
                return spikes[step - node.lag] if within else torch.zeros_like(spikes[0])

        return Replay(node, self.parameters[node.name], fire)
