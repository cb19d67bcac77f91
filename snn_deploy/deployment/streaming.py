"""Whether a stream past the captured steps is still the model: both are run on one, and compared.

A graph cannot show what never acted in its steps, such as a longer delay or a reset every so often.
"""

from collections.abc import Iterator
from dataclasses import replace
from math import ceil

import numpy as np
import torch

from snn_deploy import ir
from snn_deploy.engine.batching import samples_to_keep
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.engine.verify import Mismatch, find_mismatch
from snn_deploy.frontends.pytorch.longer import longer_run
from snn_deploy.integers import IntegerProgram
from snn_deploy.messages.errors import Blocker
from snn_deploy.messages.progress import log
from snn_deploy.program.streams import STREAM_SAMPLES, streams_from
from snn_deploy.targets import Job, Written
from snn_deploy.targets.streams import Stream, looking_ahead

FEWEST_STEPS = 100  # of a stream, where memory allows
STREAMS = 3  # at most


def checked_stream(graph: ir.Graph, job: Job) -> Stream:
    """`graph` is as it was captured."""
    by_graph = job.stream
    if graph.source is None or looking_ahead(graph):
        return by_graph
    length = max(samples_to_keep(graph, ceil(FEWEST_STEPS / graph.steps)), STREAM_SAMPLES)
    steps, examples = length * graph.steps, job.examples
    log.info("Checking a stream of %d steps", steps)
    streams = streams_from(examples, STREAMS, length) if graph.temporal else examples[:STREAMS]
    engine, doubted = SequenceEngine(lengthened(graph, steps)), False
    for stream in streams:
        run = longer_run(graph, stream, steps)
        if run is None or not (run.spikes or _output_compares(graph)):
            return by_graph
        all_found = len(run.spikes) == len(graph.spiking)
        if mismatch := _mismatch(graph, engine, stream[None], run):
            # In a layer that runs freely, rounding may flip a spike; but hardly in two streams.
            if all_found or doubted:
                return Stream(graph.steps, _limit(graph, mismatch), steps, differs=True)
            doubted = True
        elif not doubted and steps >= STREAMS * FEWEST_STEPS:  # one so long is evidence enough
            break
    # Neurons that have fallen silent agree with the model, whatever its constants have become.
    limit = next(_still_changing(graph), None)
    return Stream(graph.steps, limit, steps, differs=limit is not None)


def told_of_stream(job: Job) -> Written:
    stream = job.stream
    details = {"streams": stream.endless}
    if stream.differs:
        return Written(details=details, warnings=(stream.words,))
    notes = []
    if stream.endless and isinstance(job.fixed, IntegerProgram) and (filling := job.fixed.filling):
        roughly = float(f"{filling.steps:.2g}")
        notes.append(
            f"A value of layer {filling.path} keeps growing in a stream. If it goes on at that rate, it "
            f"saturates after about {roughly:,.0f} steps; reset the network before then."
        )
    return Written((stream.words, *notes), details)


def lengthened(graph: ir.Graph, steps: int) -> ir.Graph:
    """What its program computes when it is stepped on: the last step's constants serve from then on."""

    def padded(rows: np.ndarray) -> np.ndarray:
        return rows[np.arange(steps).clip(max=len(rows) - 1)] if len(rows) > 1 else rows

    def longer(node: ir.Node) -> ir.Node:
        match node:
            case ir.Window() if node.stop >= graph.steps:
                return replace(node, stop=steps)
            case ir.Affine():
                return replace(node, scale=padded(node.scale), offset=padded(node.offset))
            case ir.Cell() | ir.Elementwise():
                constants = {name: padded(rows) for name, rows in node.formula.constants.items()}
                return replace(node, formula=replace(node.formula, constants=constants))
        return node

    head = graph.head if _output_compares(graph) else None
    return replace(graph, nodes=tuple(map(longer, graph.nodes)), steps=steps, head=head, source=None)


def _still_changing(graph: ir.Graph) -> Iterator[Blocker]:
    for node in (each for each in graph.nodes if isinstance(each, ir.Affine | ir.Cell | ir.Elementwise)):
        if any((rows[-2:] != rows[-1]).any() for rows in node.formula.constants.values()):
            yield Blocker(node.path, "differs from step to step, up to the last that was captured.")


def _output_compares(graph: ir.Graph) -> bool:
    """A head that takes all the steps has their number in its shapes."""
    return not (graph.head and graph.readout is ir.Readout.STEPS)


def _mismatch(graph: ir.Graph, engine: SequenceEngine, batch: np.ndarray, run: ir.Trace) -> Mismatch | None:
    if not _output_compares(graph):
        with torch.no_grad():
            own = engine.graph.read_out(engine.run(torch.tensor(batch), forced=run.spikes))
        return find_mismatch(engine, batch, replace(run, output=own.numpy()))
    mismatch = find_mismatch(engine, batch, run)
    if mismatch and graph.readout is ir.Readout.MEAN and not graph.head:
        # The model may divide its sum by a T that it has stored. Each step is then right all the same.
        mean = run.output * np.float32(graph.steps / engine.graph.steps)
        return find_mismatch(engine, batch, replace(run, output=mean)) and mismatch
    return mismatch


def _limit(graph: ir.Graph, mismatch: Mismatch) -> Blocker:
    named = [n for n in (*graph.spiking, graph[graph.output]) if mismatch.path in (n.path, n.name)]
    feeding = dict.fromkeys(each.path for n in named for each in _feeding(graph, n) if each.path != n.path)
    suspects = f"It, or what feeds it ({', '.join(feeding)})," if feeding else "It"
    return Blocker(
        mismatch.path,
        f"{mismatch.detail}, when the model runs on. {suspects} depends on the step's number, or reaches "
        "further back than a sample is long; for that, export with longer samples.",
    )


def _feeding(graph: ir.Graph, node: ir.Node) -> Iterator[ir.Node]:
    """The nodes between it and the neurons or the input that it reads."""
    seen, waiting = {graph.input.name, *(each.name for each in graph.spiking)}, list(node.inputs)
    while waiting:
        if (name := waiting.pop(0)) not in seen:
            seen.add(name)
            yield graph[name]
            waiting += graph[name].inputs
