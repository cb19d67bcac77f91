"""Samples as a graph takes them."""

from collections.abc import Iterator

import numpy as np

from snn_deploy import ir
from snn_deploy.data.preprocessing import Preprocessing
from snn_deploy.data.samples import Batch, Samples
from snn_deploy.ir.graph import StoredInput
from snn_deploy.messages.errors import DeployError


def checked_batches(graph: ir.Graph, samples: Samples, size: int) -> Iterator[Batch]:
    """The labels are as they are stored: a `Scoring` says how they meet the output."""
    samples = as_read(graph, samples)
    shape, outputs = _shape_to_read(graph, samples), graph.classes
    for batch in samples.batches(size, temporal=graph.temporal, shape=shape, outputs=outputs):
        if graph.input.levels:
            _check_levels(batch.x, *graph.input.levels)
        if graph.input.empty_steps:
            batch = Batch(_with_empty_steps(graph, batch.x), batch.y)
        yield batch


def preprocessing_for(graph: ir.Graph, samples: Samples) -> Preprocessing:
    """What `checked_batches` does to the stored values."""
    samples = as_read(graph, samples)
    return samples.preprocessing(temporal=graph.temporal, shape=_shape_to_read(graph, samples))


def as_read(graph: ir.Graph, samples: Samples) -> Samples:
    """With the graph's reading, and the preprocessing that its file stores. A contrary flag is an error."""
    reading, stored = graph.reading, graph.stored_input
    if reading and samples.divide_by is None and reading.stored_as.value == samples.dtype.name:
        samples = samples.divided_by(reading.divide_by.value)
    axis = reading.time_axis.value if reading else stored and stored.time_axis
    if graph.temporal and axis and not samples.temporal and _fits_with_time_on(axis, graph, samples):
        samples = samples.with_time_on(axis)
    return as_stored(stored, samples)


def as_stored(stored: StoredInput | None, samples: Samples) -> Samples:
    if stored is None or samples.in_raw_units:
        return samples
    _check_bins(stored, samples)
    if stored.stored_as == samples.dtype.name:
        if samples.divide_by not in (None, stored.divisor):
            applied = f"the network's file has {stored.stored_as} divided by {stored.divisor:g}"
            raise DeployError(f"{applied}, and that is applied; leave out --divide-by")
        samples = samples.divided_by(stored.divisor)
    if any(each is not None for each in samples.statistics):
        _check_statistics(stored, samples)
        return samples.unnormalised() if stored.built_in else samples
    # Bytes that were made floats are never negative before they are normalised.
    done_already = stored.stored_as == "uint8" and samples.dtype.kind == "f" and samples.values.low < 0
    return samples if stored.built_in or done_already else samples.normalised(stored.mean, stored.std)


def _fits_with_time_on(axis: int, graph: ir.Graph, samples: Samples) -> bool:
    frames = (graph.steps, graph.steps - graph.input.empty_steps)
    return axis <= len(samples.sample_shape) and samples.sample_shape[axis - 1] in frames


def _check_bins(stored: StoredInput, samples: Samples) -> None:
    bins = samples.event_bins
    if bins is None or stored.event_bins in (None, (bins.microseconds, bins.from_first_event)):
        return
    assert stored.event_bins
    length, from_first_event = stored.event_bins
    flags = f"--bin {length:.10g}us" if length else "no --bin"
    if from_first_event or bins.from_first_event:
        flags += f", {'and' if from_first_event else 'but without'} --from-first-event"
    raise DeployError(f"{stored.why} with {flags}; give the same here")


def _check_statistics(stored: StoredInput, samples: Samples) -> None:
    for flag, given, expected, plain in zip(
        ("--mean", "--std"), samples.statistics, (stored.mean, stored.std), (0, 1), strict=True
    ):
        ours, theirs = (np.ravel(plain if each is None else each) for each in (given, expected))
        comparable = 1 in (len(ours), len(theirs)) or len(ours) == len(theirs)
        if not comparable or not np.allclose(ours, theirs, rtol=1e-5):
            used = f"{flag} {','.join(f'{value:.8g}' for value in expected)}" if expected else f"no {flag}"
            raise DeployError(f"{stored.why} with {used}, and that is applied; leave out --mean and --std")


def spread_batch(graph: ir.Graph, samples: Samples, count: int) -> Batch:
    """At most `count` samples from all over the data, in order; the same ones on every call."""
    [batch] = checked_batches(graph, samples.spread(count), count)
    return batch


def _shape_to_read(graph: ir.Graph, samples: Samples) -> ir.Shape:
    """The data may lack the empty steps that the model appends."""
    shape, empty = graph.sample_shape, graph.input.empty_steps
    if empty and samples.sample_shape[samples.time_axis - 1 :][:1] != shape[:1]:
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
