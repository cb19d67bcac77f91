"""The model behind a graph, on other data than it was captured with."""

from dataclasses import replace

from snn_deploy import ir
from snn_deploy.data import Samples
from snn_deploy.data.feeding import as_read, checked_batches
from snn_deploy.frontends.pytorch.source import InBatches, TorchSource
from snn_deploy.reading import Ambiguous, Choice, Evidence
from snn_deploy.settling.graphs import with_reading
from snn_deploy.settling.models import Settled, other_entry
from snn_deploy.watch.feeding import Example, Way


def read_with(graph: ir.Graph, samples: Samples | None) -> ir.Graph:
    """`with_reading`, unless the labels refute the entry of the model's outputs that the graph computes."""
    graph, source = with_reading(graph, samples), source_of(graph)
    taken = graph.reading.output if graph.reading else None
    if not (
        source and taken and taken.source is Evidence.CONVENTION and samples is not None and samples.labelled
    ):
        return graph
    is_judged = source.settled.samples.labelled and source.settled.samples.count == samples.count
    settled = None if is_judged else model_on(graph, samples)
    if settled and (entry := other_entry(settled)):
        choices = [
            Choice(f"capture it again with entry {entry}", {"output": entry}),
            Choice("capture it again with the first", {"output": taken.value}),
        ]
        raise Ambiguous("the graph gives the model's first output, but another fits the labels", choices)
    return graph


def model_on(graph: ir.Graph, samples: Samples) -> Settled | None:
    """The model that `graph` was captured from, with these samples in place of those."""
    if (source := source_of(graph)) is None:
        return None
    batch = next(checked_batches(graph, samples, 2)).x
    if graph.input.empty_steps:
        batch = batch[:, : -graph.input.empty_steps]
    way = Way(Example(batch, graph.temporal, graph.input.signal), source.feeding)
    reading = graph.reading or source.settled.reading
    return replace(source.settled, way=way, samples=as_read(graph, samples), reading=reading)


def source_of(graph: ir.Graph) -> TorchSource | None:
    source = graph.source.source if isinstance(graph.source, InBatches) else graph.source
    return source if isinstance(source, TorchSource) else None
