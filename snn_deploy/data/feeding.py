"""Samples as a graph takes them."""

from collections.abc import Iterator

from snn_deploy import ir
from snn_deploy.data.labels import check_labels
from snn_deploy.data.samples import Batch, Samples


def checked_batches(graph: ir.Graph, samples: Samples, size: int) -> Iterator[Batch]:
    for batch in samples.batches(size, temporal=graph.temporal, shape=graph.sample_shape):
        if batch.y is not None:
            check_labels(batch.y, graph.classes)
        yield batch


def spread(graph: ir.Graph, samples: Samples, count: int) -> Batch:
    """At most `count` samples from all over the data, in order; the same ones on every call."""
    return next(checked_batches(graph, samples.spread(count), count))
