"""Which layers cause a loss: the float network is run with one layer changed at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
import torch

from snn_deploy import ir
from snn_deploy.deployment.approximation import Change
from snn_deploy.engine.batching import samples_to_keep
from snn_deploy.engine.fastest import fastest_engine
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.engine.verify import layer_of
from snn_deploy.integers import IntegerNetwork

FEWEST_SAMPLES, MOST_SAMPLES = 8, 64
NEURON_UPDATES = 2**27  # there is a run for each layer, so a large network gets fewer samples
LEAST_SHARE = 0.05


@dataclass(frozen=True)
class Fault:
    """`share` is the squared error of the output with only this layer changed, over the sum for all."""

    path: str
    share: float


def blame(
    graph: ir.Graph, changes: Sequence[Change], network: IntegerNetwork | None, x: np.ndarray
) -> tuple[Fault, ...]:
    """The worst layer, and any other with a notable share. `network` holds the graph after the `changes`."""
    updates = graph.steps * sum(prod(node.shape) for node in graph.spiking) * len(graph.spiking)
    count = min(max(NEURON_UPDATES // max(updates, 1), FEWEST_SAMPLES), MOST_SAMPLES)
    x = x[:: max(len(x) // count, 1)]
    size, errors = samples_to_keep(graph, len(x)), dict[str, float]()
    for first in range(0, len(x), size):
        batch = x[first : first + size]
        for path, error in (*_errors_of_changes(graph, changes, batch), *_errors_of_integers(network, batch)):
            errors[path] = errors.get(path, 0) + error
    total = sum(errors.values())
    if not total:
        return ()
    worst, *others = (Fault(path, error / total) for path, error in Counter(errors).most_common())
    return (worst, *(fault for fault in others if fault.share >= LEAST_SHARE))


def _errors_of_changes(
    graph: ir.Graph, changes: Sequence[Change], batch: np.ndarray
) -> Iterator[tuple[str, float]]:
    if not changes:
        return
    exact = _steps(fastest_engine(graph), batch)
    for change in changes:
        found = _steps(fastest_engine(change.applied(graph)), batch)
        yield layer_of(graph, change.node), _error(graph, found, exact)


def _errors_of_integers(network: IntegerNetwork | None, batch: np.ndarray) -> Iterator[tuple[str, float]]:
    """Each layer in turn gives what its integers make of the float spikes, and the later ones run freely."""
    if network is None:
        return
    graph, engine = network.graph, fastest_engine(network.graph)
    exact, spikes = _steps(engine, batch), engine.trace(batch, record=True).spikes
    alone = network.run(batch, forced=spikes)
    for name, own in alone.spikes.items():
        if not np.array_equal(own, spikes[name]):
            unaffected = {other: spikes[other] for other in spikes.keys() - graph.downstream_of(name)}
            found = _steps(engine, batch, unaffected | {name: own})
            yield layer_of(graph, graph[name]), _error(graph, found, exact)
    if graph.output not in alone.spikes:
        yield layer_of(graph, graph[graph.output]), _error(graph, alone.output, exact)


def _steps(engine: SequenceEngine, batch: np.ndarray, forced: ir.Spikes | None = None) -> np.ndarray:
    with torch.no_grad():
        return engine.run(torch.tensor(batch), forced=forced).numpy()


def _error(graph: ir.Graph, found: np.ndarray, expected: np.ndarray) -> float:
    """It is taken before any head, which a target may not have been given."""
    return float(np.square(graph.without_head().read_out(found - expected), dtype=float).sum())
