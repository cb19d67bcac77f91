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
from snn_deploy.frontends.nir_reader import metadata
from snn_deploy.frontends.nir_reader.literal import DEFAULT_DT, read_literal
from snn_deploy.passes.pipeline import run_passes
from snn_deploy.targets import Job, Target, Written
from snn_exporters.nir.circuit import Circuit
from snn_exporters.nir.importers import importer_notes
from snn_exporters.nir.prepare import PASSES
from snn_exporters.nir.translate import Translation


class NirTarget(Target):
    options = ("dt",)
    passes = PASSES
    bounded_input = True

    def blockers(self, graph: ir.Graph) -> list[Blocker]:
        try:
            _translated(graph, DEFAULT_DT)
        except Refusal as refusal:
            return list(refusal.blockers)
        return []

    def write(self, job: Job, path: Path) -> Written:
        dt = DEFAULT_DT if job.dt is None else job.dt
        if not (isfinite(dt) and dt > 0):
            raise DeployError(f"--dt must be a number of seconds above zero, not {dt}")
        graph, circuit = _translated(job.graph, dt)
        facts = {metadata.KEY: _metadata(graph, circuit).model_dump_json(exclude_none=True)}
        # HDF5 cannot be relied on to report a full disk, so the file is made in memory.
        nir.write(contents := BytesIO(), nir.NIRGraph(circuit.nodes, circuit.edges, facts, type_check=False))
        path.write_bytes(contents.getbuffer())
        strict = any(not neuron.inclusive for neuron in graph.neurons)
        notes = (*_how_to_run(graph, circuit), *importer_notes(circuit, strict))
        return Written(notes, {"nodes": len(circuit.nodes), "dt": dt})

    def run(
        self, job: Job, path: Path, batches: Iterable[np.ndarray], record: bool
    ) -> Generator[ir.Trace, None, None]:
        literal = read_literal(path)
        engine = SequenceEngine(literal.graph)
        for batch in batches:
            trace = literal.trace(engine, batch, record)
            # The file may hold a layer flattened.
            spikes = {k: v.reshape(*v.shape[:2], *job.graph[k].shape) for k, v in trace.spikes.items()}
            yield ir.Trace(trace.output, spikes)


def _translated(graph: ir.Graph, dt: float) -> tuple[ir.Graph, Circuit]:
    graph = run_passes(graph, NirTarget.passes)
    translation = Translation(graph, dt)
    if translation.blockers:
        raise Refusal("be exported to NIR", translation.blockers)
    return graph, translation.circuit


def _metadata(graph: ir.Graph, circuit: Circuit) -> metadata.Metadata:
    return metadata.Metadata(
        dt=circuit.dt,
        steps=graph.steps,
        latency=graph.latency,
        readout=graph.readout,
        temporal=graph.temporal,
        input_kind=graph.input.signal,
        input_shape=graph.input.shape,
        output_shape=graph[graph.output].shape,
        layout=graph.layout,
        output_layout=graph.output_layout,
        nodes=circuit.origins,
    )


def _how_to_run(graph: ir.Graph, circuit: Circuit) -> Iterator[str]:
    if metadata.VALID in circuit.nodes:
        yield f"Hold the input `valid` at 1 for a sample's {graph.steps} steps, then set both inputs to 0."
    if graph.latency:
        yield f"Run {graph.steps + graph.latency} steps: the model's step t comes out at t + {graph.latency}."
    for port, own in ((metadata.INPUT, graph.input), (metadata.OUTPUT, graph[graph.output])):
        if (shape := tuple(circuit.nodes[port].input_type["input"].tolist())) != own.shape:
            yield f"The file's {port} has shape {shape}: the model's {own.shape}, in the same order."
    if _gates_the_input(graph):
        yield "The file gates or pools its input as spikes: it is right for 0 and 1, not for counts."


def _gates_the_input(graph: ir.Graph) -> bool:
    raw = {graph.input.name}
    for node in graph.nodes:
        if raw.intersection(node.inputs) and graph.signals[node.name] is ir.Signal.SPIKES:
            if isinstance(node, ir.MaxPool | ir.Product) or (isinstance(node, ir.Window) and node.lag):
                return True
            raw.update([] if isinstance(node, ir.Neuron) else [node.name])
    return False
