"""The NIR target."""

from collections.abc import Generator, Iterable, Iterator
from io import BytesIO
from math import isfinite
from pathlib import Path

import nir
import numpy as np

from snn_deploy import ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.errors import Blocker, DeployError, Refusal
from snn_deploy.frontends.nir_reader import metadata, source
from snn_deploy.frontends.nir_reader.habits import DEFAULT_DT
from snn_deploy.frontends.nir_reader.hdf5 import Tree
from snn_deploy.frontends.nir_reader.literal import Place, Request, read_literal
from snn_deploy.frontends.nir_reader.netlist import read_netlist
from snn_deploy.passes.pipeline import each_form, run_passes
from snn_deploy.targets import Job, Target, Written
from snn_exporters.nir.circuit import Circuit, spiking_names
from snn_exporters.nir.importers import importer_notes
from snn_exporters.nir.prepare import PASSES
from snn_exporters.nir.translate import Translation, translate


class NirTarget(Target):
    options = ("dt",)
    operations = (*Target.operations, ir.Cell, ir.Elementwise, ir.Reduce, ir.Conv3d)
    passes = PASSES
    bounded_input = True

    def blockers(self, graph: ir.Graph) -> list[Blocker]:
        try:
            _translated(run_passes(graph, self.passes), DEFAULT_DT, sketch=True)
        except Refusal as refusal:
            return list(refusal.blockers)
        return []

    def write(self, job: Job, path: Path) -> Written:
        folded, *_, graph = (form for _, form in each_form(job.graph, self.passes))
        translation = _translated(graph, _time_step(job))
        circuit = translation.circuit
        layers = folded if translation.relies_on_levels else folded.with_input(levels=None)
        facts = _facts(graph, circuit.dt).model_copy(update={"nodes": circuit.origins})
        attached = _attachments(circuit, facts, layers)
        file = nir.NIRGraph(circuit.nodes, circuit.edges, attached, type_check=False)
        # HDF5 cannot be relied on to report a full disk, so the file is made in memory.
        nir.write(contents := BytesIO(), file)
        path.write_bytes(contents.getbuffer())
        strict = any(not neuron.inclusive for neuron in graph.neurons)
        notes = (*_how_to_run(graph, translation), *importer_notes(file, circuit.dt, strict))
        return Written(notes, {"nodes": len(circuit.nodes), "dt": circuit.dt})

    def run(
        self, job: Job, path: Path, batches: Iterable[np.ndarray], record: bool
    ) -> Generator[ir.Trace, None, None]:
        """Only nodes and edges are read. How to run them, and where each layer's spikes are, the job says."""
        graph = run_passes(job.graph, self.passes)
        literal = read_literal(read_netlist(path, _facts(graph, _time_step(job))), Request())
        places = {name: Place(node, graph[name].lag) for name, node in spiking_names(graph).items()}
        engine = SequenceEngine(literal.graph)
        for batch in batches:
            yield literal.trace(engine, batch, job.graph, places if record else {})


def _time_step(job: Job) -> float:
    dt = DEFAULT_DT if job.dt is None else job.dt
    if not (isfinite(dt) and dt > 0):
        raise DeployError(f"--dt must be a number of seconds above zero, not {dt}")
    return dt


def _translated(graph: ir.Graph, dt: float, sketch: bool = False) -> Translation:
    translation = translate(graph, dt, sketch)
    if translation.blockers:
        raise Refusal("be exported to NIR", translation.blockers)
    return translation


def _facts(graph: ir.Graph, dt: float) -> metadata.Metadata:
    return metadata.Metadata(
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


def _attachments(circuit: Circuit, facts: metadata.Metadata, layers: ir.Graph) -> Tree:
    text, nodes = facts.model_dump_json(exclude_none=True), sorted(circuit.nodes.items())
    held = {
        f"{name}/{key}": value
        for name, node in nodes
        for key, value in vars(node).items()
        if isinstance(value, np.ndarray)
    }
    stored = source.packed(layers, held)
    stored["digest"] = source.digest(
        ((name, node.to_dict()) for name, node in nodes), circuit.edges, text, stored
    )
    return {metadata.KEY: text, source.KEY: stored}


def _how_to_run(graph: ir.Graph, translation: Translation) -> Iterator[str]:
    nodes = translation.circuit.nodes
    if metadata.VALID in nodes:
        yield f"Hold the input `valid` at 1 for a sample's {graph.steps} steps, then set both inputs to 0."
    if graph.latency:
        yield f"Run {graph.steps + graph.latency} steps: the model's step t comes out at t + {graph.latency}."
    for port, own in ((metadata.INPUT, graph.input), (metadata.OUTPUT, graph[graph.output])):
        if (shape := tuple(nodes[port].input_type["input"].tolist())) != own.shape:
            yield f"The file's {port} has shape {shape}: the model's {own.shape}, in the same order."
    if translation.relies_on_levels and graph.input.levels:
        low, high = graph.input.levels
        yield (
            f"The file has a threshold for each event count in the data: it is right for {low} to {high} "
            "events in a bin, and not for counts beyond."
        )
