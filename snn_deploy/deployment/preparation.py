"""What simulation and export share: the network as a target will get it, and what that costs."""

from dataclasses import dataclass, replace
from functools import reduce

import numpy as np

from snn_deploy import ir
from snn_deploy.data import Batch, Samples
from snn_deploy.data.feeding import check_statistics, checked_batches, preprocessing_for
from snn_deploy.deployment import loss as losses
from snn_deploy.deployment.approximation import Approximation, Change, changes_for
from snn_deploy.deployment.blame import blame
from snn_deploy.deployment.blockers import as_given_to, blockers_of
from snn_deploy.deployment.calibration import CALIBRATION_SAMPLES, calibration_batch, event_levels
from snn_deploy.deployment.options import LOIHI, Request
from snn_deploy.engine.batching import samples_to_keep
from snn_deploy.engine.fastest import fastest_engine
from snn_deploy.engine.verify import layer_of
from snn_deploy.integers import IntegerNetwork, QuantisedLayer
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import DeployError, Refusal
from snn_deploy.messages.progress import log
from snn_deploy.messages.words import counted
from snn_deploy.targets import Job, Target, load_target


@dataclass(frozen=True)
class Prepared:
    """`model` is the graph as captured, and `exact` is that graph after the `changes` of `--approximate`.

    `job.graph` computes the same as `exact`, in the form that the target takes.
    """

    model: ir.Graph
    changes: tuple[Change, ...]
    exact: ir.Graph
    target: Target | None
    job: Job
    precision: str
    calibration: Batch | None

    @property
    def quantisation(self) -> tuple[QuantisedLayer, ...]:
        return self.job.fixed.layers if self.job.fixed else ()

    @property
    def keeps_its_integers(self) -> bool:
        return bool(self.job.fixed and self.job.fixed.original and not self.changes)

    def finished(self, output: np.ndarray) -> np.ndarray:
        """A target's output as the model gives it: the host computes a head that the target lacks."""
        return output if self.job.graph.head else self.model.through_head(output)

    def check_levels(self, x: np.ndarray) -> None:
        if (levels := self.job.graph.input.levels) and not levels[0] <= x.min() <= x.max() <= levels[1]:
            raise DeployError(
                f"the network was built for {levels[0]} to {levels[1]} events a bin, but a sample has "
                f"{x.min():g} to {x.max():g}; give such samples as --calibration"
            )


def prepare(graph: ir.Graph, samples: Samples, request: Request, calibration: Samples | None) -> Prepared:
    check_statistics(graph, samples)
    name, target, precision = request.backend, request.target, request.precision
    if target is None and precision != "float":
        name, target = LOIHI, load_target(LOIHI)
    examples = next(checked_batches(graph, samples, samples_to_keep(graph, CALIBRATION_SAMPLES))).x
    changes = tuple(changes_for(graph, target)) if request.approximate else ()
    given = exact = reduce(lambda changed, change: change.applied(changed), changes, graph)
    if target:
        given = _admitted(exact, name, target, *filter(None, (samples, calibration)))
    batch = calibration_batch(graph, calibration or samples) if changes or precision != "float" else None
    network = None
    if target and batch and precision != "float":
        log.info("Calibrating on %s", counted(len(batch.x), "sample"))
        network = target.quantise(given, batch.x, precision)
    job = Job(
        graph=given,
        examples=examples,
        fixed=network,
        preprocessing=preprocessing_for(graph, samples),
        original=exact,
    )
    return Prepared(graph, changes, exact, target, job, precision, batch)


def in_integers(
    graph: ir.Graph, request: Request, samples: Samples, calibration: np.ndarray
) -> IntegerNetwork:
    """The network that an export to the request's target holds."""
    assert request.target
    given = _admitted(graph, request.backend, request.target, samples)
    return request.target.quantise(given, calibration, request.precision)


def _admitted(graph: ir.Graph, name: str, target: Target, *data: Samples) -> ir.Graph:
    """The graph as `target` gets it, or a `Refusal`."""
    needs_levels = graph.input.signal is ir.Signal.SPIKES and target.bounded_input
    graph = as_given_to(target, graph, event_levels(graph, *data) if needs_levels else (0, 1))
    if blockers := blockers_of(target, graph):
        raise Refusal(f"run on {name}", blockers)
    return graph


def measure_loss(prepared: Prepared, most: float | None) -> tuple[losses.Loss | None, Approximation | None]:
    """On all the calibration samples. Raises `VerificationError` past `most` points."""
    if prepared.calibration is None or prepared.keeps_its_integers:
        return None, None
    return _measured(prepared, prepared.calibration, "calibration sample", most)


def check_loss_on(prepared: Prepared, samples: Samples, most: float | None) -> None:
    """For data other than the calibration's, which may have larger values, or alone have labels."""
    if prepared.calibration is not None and not prepared.keeps_its_integers:
        _measured(prepared, calibration_batch(prepared.model, samples), "data sample", most)


def _measured(
    prepared: Prepared, batch: Batch, where: str, most: float | None
) -> tuple[losses.Loss, Approximation | None]:
    graph, network = prepared.model, prepared.job.fixed
    expected = losses.outputs(graph, (graph.source or fastest_engine(graph)).trace, batch.x)
    approximation, causes = None, []
    if prepared.changes:
        changed = losses.outputs(graph, fastest_engine(prepared.exact).trace, batch.x)
        loss = losses.loss_between(graph, expected, changed, batch.y)
        approximation = _approximation(prepared, loss)
        causes.append("--approximate")
    if network:
        rounded = prepared.finished(losses.outputs(graph, network.trace, batch.x))
        loss = losses.loss_between(graph, expected, rounded, batch.y)
        causes.append("fixed point")
    if loss.is_past(most):
        loss = replace(loss, at_fault=blame(graph, prepared.changes, network, batch.x))
    judge = "the model" if graph.source else "the graph"
    losses.report_loss(loss, f"Against {judge}, {' with '.join(causes)}", where, most)
    return loss, approximation


def _approximation(prepared: Prepared, loss: losses.Loss) -> Approximation:
    nodes = [change.node for change in prepared.changes]
    resets, pools = (
        tuple(dict.fromkeys(layer_of(prepared.model, node) for node in nodes if isinstance(node, kind)))
        for kind in (ir.Neuron, ir.MaxPool)
    )
    effect = Approximation(
        resets, loss.samples, loss.agreement, loss.before.accuracy, loss.after.accuracy, pools
    )
    warn(f"This is not the network you trained: {effect.words}.")
    return effect
