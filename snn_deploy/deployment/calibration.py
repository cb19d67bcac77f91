"""The samples that scales and limits come from. `--limit` plays no part in them."""

from collections.abc import Iterator
from itertools import islice
from math import ceil, floor, prod

import numpy as np

from snn_deploy import ir
from snn_deploy.data import Batch, Samples
from snn_deploy.data.feeding import checked_batches, spread_batch
from snn_deploy.engine.batching import samples_to_keep

CALIBRATION_SAMPLES = 256
FEWEST_FOR_LARGE_NETWORKS = 64
VALUES_HELD = 2**27
VALUES_A_BATCH = 2**22
VALUES_SCANNED = 2**32
UNSIZED_SAMPLES_SCANNED = 100_000  # a loader without a length may never end


def scanned(graph: ir.Graph, samples: Samples) -> Iterator[Batch]:
    """The data from its start, for a look at its values, up to a limit that few data sets reach."""
    values = prod(graph.sample_shape)
    size = min(ceil(VALUES_A_BATCH / values), 1024)
    most = min(VALUES_SCANNED // values, samples.count or UNSIZED_SAMPLES_SCANNED)
    return islice(checked_batches(graph, samples, size), ceil(most / size))


def calibration_batch(graph: ir.Graph, samples: Samples) -> Batch:
    """Samples from all over the data, among them those with its largest and its least value."""
    wanted = max(samples_to_keep(graph, CALIBRATION_SAMPLES), FEWEST_FOR_LARGE_NETWORKS)
    wanted = max(min(wanted, VALUES_HELD // prod(graph.sample_shape)), 2)
    batch = spread_batch(graph, samples.unlimited(), wanted)
    if len(batch.x) == wanted:  # otherwise it is all the data
        for other in scanned(graph, samples.unlimited()):
            for sign in (1, -1):
                _take_extreme(batch, other, sign)
    return batch


def _take_extreme(batch: Batch, other: Batch, sign: int) -> None:
    """Copy in the sample of `other` with the largest value, or the least, if it beats those in `batch`."""
    found = _peaks(other.x, sign)
    if found.max() <= _peaks(batch.x, sign).max():
        return
    last = len(batch.x) - 1
    holds_opposite_extreme = _peaks(batch.x, -sign).argmax() == last
    place = last - 1 if holds_opposite_extreme else last
    batch.x[place] = other.x[found.argmax()]
    if batch.y is not None and other.y is not None:
        batch.y[place] = other.y[found.argmax()]


def event_levels(graph: ir.Graph, *data: Samples) -> tuple[int, int]:
    """The least and the most events in a bin."""
    low, high = 0, 1
    for samples in data:
        for batch in scanned(graph, samples.unlimited()):
            low, high = min(low, floor(batch.x.min())), max(high, ceil(batch.x.max()))
    return low, high


def _peaks(x: np.ndarray, sign: int) -> np.ndarray:
    flat = x.reshape(len(x), -1)
    return np.asarray(flat.max(1) if sign > 0 else -flat.min(1))
