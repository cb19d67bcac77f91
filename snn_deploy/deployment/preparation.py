"""What simulation and export share: the network as a target will get it."""

from dataclasses import dataclass
from functools import reduce

import numpy as np

from snn_deploy import ir
from snn_deploy.data import Batch, Samples
from snn_deploy.data.feeding import checked_batches, preprocessing_for, spread_batch
from snn_deploy.data.scoring import Scoring
from snn_deploy.deployment.approximation import Change, changes_for
from snn_deploy.deployment.blockers import as_given_to, blockers_of
from snn_deploy.deployment.calibration import CALIBRATION_SAMPLES, calibration_batch, event_levels
from snn_deploy.deployment.request import Request
from snn_deploy.engine.batching import samples_to_keep
from snn_deploy.integers import IntegerNetwork, QuantisedLayer
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import DeployError, Refusal
from snn_deploy.messages.progress import log
from snn_deploy.messages.words import counted
from snn_deploy.settling.scores import scoring_of
from snn_deploy.targets import Job, Target


@dataclass(frozen=True)
class Prepared:
    """`model` is the graph as captured, and `exact` is that graph after the `changes` of `--approximate`.

    `job.graph` computes the same as `exact`, in the form that the target takes.
    """

    request: Request
    samples: Samples
    model: ir.Graph
    changes: tuple[Change, ...]
    exact: ir.Graph
    job: Job
    calibration: Batch | None  # in float and without changes, nothing needs one
    calibrated_apart: bool  # on other data than `samples`
    scoring: Scoring
    calibration_scoring: Scoring

    @property
    def quantisation(self) -> tuple[QuantisedLayer, ...]:
        return self.job.fixed.layers if self.job.fixed else ()

    @property
    def caveats(self) -> tuple[str, ...]:
        return self.request.target.caveats(self.job.graph) if self.request.target else ()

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


def prepare(
    graph: ir.Graph, samples: Samples, request: Request, calibration: Samples | None, scored: bool
) -> Prepared:
    """Only a run that is `scored` asks how. Otherwise labels in doubt are left out of the loss."""
    target, precision = request.target, request.precision
    kept = samples_to_keep(graph, CALIBRATION_SAMPLES)
    examples = (spread_batch(graph, samples, kept) if target else next(checked_batches(graph, samples, 1))).x
    scoring = for_calibration = scoring_of(graph, samples, needed=scored)
    if calibration:
        calibration = calibration.scored_by(calibration.classes or samples.classes, samples.predict)
        for_calibration = scoring_of(graph, calibration, needed=False)
    changes = tuple(changes_for(graph, target)) if request.approximate else ()
    given = exact = reduce(lambda changed, change: change.applied(changed), changes, graph)
    if target:
        given = _admitted(exact, request.target_name, target, *filter(None, (samples, calibration)))
    may_lose = changes or precision != "float" or graph.stores_integers
    batch = calibration_batch(graph, calibration or samples) if may_lose else None
    network = None
    if target and batch and precision != "float":
        log.info("Calibrating on %s", counted(len(batch.x), "sample"))
        network = target.quantise(given, batch.x, precision)
    warn_of_floats(graph, network)
    job = Job(
        graph=given,
        examples=examples,
        fixed=network,
        preprocessing=preprocessing_for(graph, samples),
        original=exact,
    )
    return Prepared(
        request, samples, graph, changes, exact, job, batch, calibration is not None, scoring, for_calibration
    )


def job_for_counting(graph: ir.Graph, request: Request, samples: Samples, calibration: Samples | None) -> Job:
    """What an export to the request's target holds, calibrated as that is."""
    assert request.target
    given = _admitted(graph, request.target_name, request.target, *filter(None, (samples, calibration)))
    examples = next(checked_batches(graph, samples, 1)).x
    if request.precision == "float":
        return Job(graph=given, examples=examples)
    if calibration:
        calibration = calibration.scored_by(calibration.classes or samples.classes)
    batch = calibration_batch(graph, calibration or samples)
    network = request.target.quantise(given, batch.x, request.precision)
    warn_of_floats(graph, network)
    return Job(graph=given, examples=examples, fixed=network)


def warn_of_floats(graph: ir.Graph, network: IntegerNetwork | None = None) -> None:
    for warning in () if network and network.original else graph.float_warnings:
        warn(warning)


def _admitted(graph: ir.Graph, name: str, target: Target, *data: Samples) -> ir.Graph:
    """The graph as `target` gets it, or a `Refusal`."""
    needs_levels = graph.input.signal is ir.Signal.SPIKES and target.bounded_input
    graph = as_given_to(target, graph, event_levels(graph, *data) if needs_levels else (0, 1))
    if blockers := blockers_of(target, graph):
        raise Refusal(f"run on {name}", blockers)
    return graph
