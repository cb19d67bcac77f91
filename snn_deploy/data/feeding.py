"""Samples as a graph takes them."""

from collections.abc import Iterator

import numpy as np

from snn_deploy import ir
from snn_deploy.data.preprocessing import Preprocessing
from snn_deploy.data.samples import Batch, Samples
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import DeployError


def checked_batches(graph: ir.Graph, samples: Samples, size: int) -> Iterator[Batch]:
    """The labels are as they are stored: a `Scoring` says how they meet the output."""
    shape, outputs = _shape_to_read(graph, samples), graph.classes
    for batch in samples.batches(size, temporal=graph.temporal, shape=shape, outputs=outputs):
        if graph.input.levels:
            _check_levels(batch.x, *graph.input.levels)
        if graph.input.empty_steps:
            batch = Batch(_with_empty_steps(graph, batch.x), batch.y)
        yield batch


def preprocessing_for(graph: ir.Graph, samples: Samples) -> Preprocessing:
    """What `checked_batches` does to the stored values."""
    return samples.preprocessing(temporal=graph.temporal, shape=_shape_to_read(graph, samples))


def check_statistics(graph: ir.Graph, samples: Samples) -> None:
    """Warn if the data is not normalised as the network's file says that it must be."""
    if (wanted := graph.statistics) is None:
        return
    applied = preprocessing_for(graph, samples)
    for found, expected, plain in ((applied.mean, wanted.mean, 0), (applied.std, wanted.std, 1)):
        values = np.ravel(plain if found is None else found)
        comparable = 1 in (len(values), len(expected)) or len(values) == len(expected)
        if not comparable or not np.allclose(values, expected, rtol=1e-5):
            warn(f"{wanted.why}, but this run has other values. Match them, unless the data makes up for it.")


def spread_batch(graph: ir.Graph, samples: Samples, count: int) -> Batch:
    """At most `count` samples from all over the data, in order; the same ones on every call."""
    [batch] = checked_batches(graph, samples.spread(count), count)
    return batch


def _shape_to_read(graph: ir.Graph, samples: Samples) -> ir.Shape:
    """The data may lack the empty steps that the model appends."""
    shape, empty = graph.sample_shape, graph.input.empty_steps
    if empty and samples.sample_shape[:1] != shape[:1]:
        return (shape[0] - empty, *shape[1:])
    return shape


def _check_levels(x: np.ndarray, low: int, high: int) -> None:
    """An exported file may equal its source network only on whole counts within the range it records."""
    if (others := x[x != np.rint(x).clip(low, high)]).size:
        raise DeployError(
            f"the network's file is right only for whole counts of {low} to {high} events a bin, but a "
            f"sample has {others[0]:g}; export its model again with this data"
        )


def _with_empty_steps(graph: ir.Graph, x: np.ndarray) -> np.ndarray:
    given = graph.steps - graph.input.empty_steps
    if x[:, given:].any():
        raise DeployError(
            f"the model takes {given} steps and appends {graph.input.empty_steps} empty ones, "
            f"but the data has values in all {graph.steps}; give it {given} steps"
        )
    return np.pad(x, [(0, 0), (0, graph.steps - x.shape[1]), *[(0, 0)] * (x.ndim - 2)])
