"""The NIR target: find blockers, write the file, and run it back."""

from collections.abc import Generator, Iterable, Iterator
from io import BytesIO
from pathlib import Path
from typing import Any

import nir
import numpy as np

from snn_deploy import ir
from snn_deploy.targets import Blocker, Job, Refusal, SequenceEngine, Target, Written, run_passes
from snn_exporters.nir.builder import spiking_names
from snn_exporters.nir.importers import importer_note
from snn_exporters.nir.prepare import SPIKES_ONLY, TO_LAYERS
from snn_exporters.nir.provenance import file_metadata
from snn_exporters.nir.reader import metadata
from snn_exporters.nir.reader.dialects import DEFAULT_DT, check_time_step
from snn_exporters.nir.reader.literal import LayerOutput, ReadOptions, read_literal
from snn_exporters.nir.reader.netlist import read_netlist
from snn_exporters.nir.translate import NirTranslation, translate
from snn_exporters.options import NirOptions


class NirTarget(NirOptions, Target):
    operations = (*Target.operations, ir.Cell, ir.Elementwise, ir.Reduce, ir.Conv3d)
    passes = (*TO_LAYERS, SPIKES_ONLY.as_pass)
    bounded_input = True
    stores_original = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        check_time_step(self.dt)

    def blockers(self, graph: ir.Graph) -> list[Blocker]:
        try:
            _translated(run_passes(graph, TO_LAYERS), DEFAULT_DT, dry_run=True)
        except Refusal as refusal:
            return list(refusal.blockers)
        return []

    def write(self, job: Job, path: Path) -> Written:
        graph = run_passes(job.graph, TO_LAYERS)
        translation = _translated(graph, self.dt or DEFAULT_DT)
        builder = translation.builder
        additions = {"nodes": builder.origins} | job.for_the_host
        facts = metadata.ExportMetadata.model_validate(dict(_facts(graph, builder.dt)) | additions)
        levels = graph.input.levels if translation.needs_input_levels else None
        original = (job.original or job.graph).with_input(levels=levels)
        attached = file_metadata(builder, facts, original)
        file = nir.NIRGraph(builder.nodes, builder.edges, attached, type_check=False)
        # HDF5 cannot be relied on to report a full disk, so the file is made in memory.
        nir.write(contents := BytesIO(), file)
        path.write_bytes(contents.getbuffer())
        strict = any(not neuron.inclusive for neuron in graph.neurons)
        notes = (*_how_to_run(graph, translation), importer_note(file, builder.dt, strict))
        return Written(notes, {"nodes": len(builder.nodes), "dt": builder.dt})

    def run(
        self, job: Job, path: Path, batches: Iterable[np.ndarray], record: bool
    ) -> Generator[ir.Trace, None, None]:
        """Run the file's nodes and edges alone: a fault in them must not hide behind the metadata."""
        graph = run_passes(job.graph, TO_LAYERS)
        literal = read_literal(read_netlist(path, _facts(graph, self.dt or DEFAULT_DT)), ReadOptions())
        outputs = {name: LayerOutput(node, graph[name].lag) for name, node in spiking_names(graph).items()}
        engine = SequenceEngine(literal.graph)
        for batch in batches:
            yield literal.trace(engine, batch, job.graph, outputs if record else {})


def _translated(graph: ir.Graph, dt: float, dry_run: bool = False) -> NirTranslation:
    translation = translate(graph, dt, dry_run)
    if translation.blockers:
        raise Refusal("be exported to NIR", translation.blockers)
    return translation


def _facts(graph: ir.Graph, dt: float) -> metadata.ExportMetadata:
    return metadata.ExportMetadata(
        version=metadata.VERSION,
        dt=dt,
        steps=graph.steps,
        latency=graph.latency,
        readout=graph.readout,
        temporal=graph.temporal,
        input_kind=graph.input.signal,
        input_shape=graph.input.shape,
        output_shape=graph[graph.output].shape,
        layout=graph.layout,
        output_layout=graph.output_layout,
    )


def _how_to_run(graph: ir.Graph, translation: NirTranslation) -> Iterator[str]:
    nodes = translation.builder.nodes
    if metadata.VALID in nodes:
        yield f"Hold the input `valid` at 1 for a sample's {graph.steps} steps, then set both inputs to 0."
    if graph.latency:
        yield f"Run {graph.steps + graph.latency} steps: the model's step t comes out at t + {graph.latency}."
    for port, own in ((metadata.INPUT, graph.input), (metadata.OUTPUT, graph[graph.output])):
        if (shape := tuple(nodes[port].input_type["input"].tolist())) != own.shape:
            yield f"The file's {port} has shape {shape}: the model's {own.shape}, in the same order."
    if translation.needs_input_levels and graph.input.levels:
        low, high = graph.input.levels
        yield (
            f"The file has a threshold for each event count in the data: it is right for {low} to {high} "
            "events in a bin, and not for counts beyond."
        )
