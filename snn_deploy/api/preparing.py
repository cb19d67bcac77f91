"""What simulation and export share: the user's data, and the network as a target will get it."""

from dataclasses import dataclass
from math import ceil, floor
from typing import Any

import numpy as np

from snn_deploy import ir
from snn_deploy.api.admitting import as_given_to, blockers_of
from snn_deploy.data import Batch, Samples
from snn_deploy.data.feeding import checked_batches
from snn_deploy.data.scoring import predictions
from snn_deploy.engine.batching import default_batch_size, samples_to_keep
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.errors import DeployError, Refusal
from snn_deploy.integers import IntegerNetwork, QuantisedLayer
from snn_deploy.passes.approximate import approximate
from snn_deploy.progress import log
from snn_deploy.targets import DEFAULT_INTEGERS, Job, Target, load_target

CALIBRATION_SAMPLES = 256


@dataclass(frozen=True)
class Approximation:
    """The measured effect of resetting to zero in `layers`, which reset by subtraction."""

    layers: tuple[str, ...]
    samples: int
    agreement: float  # the share of predictions that stay the same
    accuracy_before: float | None
    accuracy_after: float | None


@dataclass(frozen=True)
class Prepared:
    job: Job
    precision: str
    approximation: Approximation | None
    quantisation: tuple[QuantisedLayer, ...]


def prepare(
    graph: ir.Graph,
    samples: Samples,
    name: str,
    target: Target | None,
    precision: str | None,
    inexact: bool,
    **options: Any,
) -> Prepared:
    """`target` is None for our own engines. `options` are the optional fields of `Job`."""
    precisions = target.precisions if target else ("float", "fixed")
    precision = precision or precisions[0]
    if precision not in precisions:
        raise DeployError(f"{name} has no precision {precision!r}; choose {' or '.join(precisions)}")
    if unheeded := [
        key for key, value in options.items() if value and not (target and key in target.options)
    ]:
        raise DeployError(f"--{unheeded[0]} does not apply to {name}")
    first = next(checked_batches(graph, samples, samples_to_keep(graph, CALIBRATION_SAMPLES)))
    deployed, changed = approximate(graph) if inexact else (graph, ())
    approximation = _effect(graph, deployed, changed, first) if changed else None
    if target is None and precision != "float":
        name, target = DEFAULT_INTEGERS, load_target(DEFAULT_INTEGERS)
    if target:
        deployed = admitted(deployed, name, target, samples)
    if precision == "float":
        return Prepared(Job(graph=deployed, examples=first.x, **options), precision, approximation, ())
    log.info("Calibrating on %d samples", len(first.x))
    assert target
    network = target.quantise(deployed, first.x, precision)
    job = Job(graph=deployed, examples=first.x, fixed=network, **options)
    return Prepared(job, precision, approximation, network.layers)


def admitted(graph: ir.Graph, name: str, target: Target, samples: Samples) -> ir.Graph:
    """The graph as `target` gets it, or a `Refusal`."""
    low, high = 0, 1
    if target.bounded_input and graph.input.signal is ir.Signal.SPIKES:
        for batch in checked_batches(graph, samples, default_batch_size(graph)):
            low, high = min(low, floor(batch.x.min())), max(high, ceil(batch.x.max()))
    graph = as_given_to(target, graph, (low, high))
    if blockers := blockers_of(target, graph):
        raise Refusal(f"run on {name}", blockers)
    return graph


def in_integers(graph: ir.Graph, name: str, samples: Samples, calibration: np.ndarray) -> IntegerNetwork:
    """The network that the target `name` writes in fixed precision."""
    target = load_target(name)
    return target.quantise(admitted(graph, name, target, samples), calibration, "fixed")


def share_equal(found: np.ndarray, wanted: np.ndarray | None) -> float | None:
    return None if wanted is None else float(np.mean(found == wanted))


def _effect(exact: ir.Graph, changed: ir.Graph, layers: tuple[str, ...], batch: Batch) -> Approximation:
    def predict(graph: ir.Graph) -> np.ndarray:
        engine, size = SequenceEngine(graph), default_batch_size(graph)
        parts = (engine.trace(batch.x[start : start + size]).output for start in range(0, len(batch.x), size))
        return predictions(graph, np.concatenate(list(parts)))

    before, after = predict(exact), predict(changed)
    agreement = float(np.mean(before == after))
    log.warning(
        "note: this is not the network you trained: %s reset to zero, and %.1f%% of %d predictions change.",
        ", ".join(layers),
        100 * (1 - agreement),
        len(batch.x),
    )
    return Approximation(
        layers, len(batch.x), agreement, share_equal(before, batch.y), share_equal(after, batch.y)
    )
