"""The reading of data for a network that is a graph already."""

from dataclasses import replace

from snn_deploy import ir
from snn_deploy.data import Samples
from snn_deploy.data.feeding import as_read
from snn_deploy.ir.graph import StoredInput
from snn_deploy.reading import Evidence, Part, Reading
from snn_deploy.settling.labels import Rival
from snn_deploy.settling.runnables import Runnable
from snn_deploy.settling.scale import divisor_of


def with_reading(graph: ir.Graph, samples: Samples | None) -> ir.Graph:
    """What was settled of the model stays. The parts on the data are those of `samples`."""
    known = graph.reading or _of_file(graph)
    if samples is None:
        return replace(graph, reading=known)
    divisor = _divisor(graph, samples)
    known = replace(known, stored_as=Part(samples.dtype.name, Evidence.FILE), divide_by=divisor)
    read = as_read(replace(graph, reading=known), samples)
    source = Evidence.FILE if graph.stored_input else Evidence.GIVEN
    time_axis = replace(known.time_axis, value=read.time_axis if graph.temporal else None)
    return replace(graph, reading=replace(known, time_axis=time_axis, **read.statistics_as_parts(source)))


def _of_file(graph: ir.Graph) -> Reading:
    stored = graph.stored_input or StoredInput(why="")
    return Reading(
        stored_as=Part(stored.stored_as, Evidence.FILE),
        time_axis=Part(stored.time_axis if graph.temporal else None, Evidence.FILE),
        divide_by=Part(stored.divisor, Evidence.FILE if graph.stored_input else Evidence.CONVENTION),
        mean=Part(stored.mean, Evidence.FILE),
        std=Part(stored.std, Evidence.FILE),
        shape=Part(graph.sample_shape, Evidence.FILE),
        input_kind=Part(graph.input.signal.value, Evidence.FILE),
        layout=Part(graph.layout.value, Evidence.FILE),
        steps=Part(graph.steps, Evidence.FILE),
    )


def _divisor(graph: ir.Graph, samples: Samples) -> Part[float]:
    stored, earlier, dtype = graph.stored_input, graph.reading, samples.dtype.name
    if stored and stored.stored_as == dtype:
        return Part(stored.divisor, Evidence.FILE)
    if earlier and earlier.stored_as.value == dtype:
        known = earlier.divide_by
        # These samples may have labels, which outrank a convention.
        if samples.divide_by == known.value or (
            not samples.divide_by and known.source is not Evidence.CONVENTION
        ):
            return known
    is_series = graph.temporal and not (earlier and earlier.time_axis.source is Evidence.MODEL)
    network = Runnable.of(graph)
    return divisor_of(samples, Rival(network.batches, network.run), is_series, graph.takes_raw_values)
