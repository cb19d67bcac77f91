"""The ONNX target."""

from collections.abc import Generator, Iterable
from pathlib import Path

import numpy as np

from snn_deploy import ir
from snn_deploy.messages.errors import Blocker, Refusal
from snn_deploy.passes.pipeline import TO_STREAM, run_passes
from snn_deploy.targets import Job, Target, Written
from snn_exporters.onnx.model import sequence_model, streaming_model
from snn_exporters.onnx.runtime import OnnxRunner
from snn_exporters.options import OnnxOptions

MAX_BYTES = 2_000_000_000  # a protocol buffer holds 2 GiB


class OnnxTarget(OnnxOptions, Target):
    operations = (*Target.operations, ir.Cell, ir.Elementwise, ir.Reduce, ir.Softmax, ir.Normalise, ir.Conv3d)
    passes = TO_STREAM
    holds_head = True

    def blockers(self, graph: ir.Graph) -> list[Blocker]:
        try:
            _lowered(graph)
        except Refusal as refusal:
            return list(refusal.blockers)
        return []

    def write(self, job: Job, path: Path) -> Written:
        graph = _lowered(job.graph)
        if self.streaming:
            model = streaming_model(graph, **job.for_the_host | {"host_readout": graph.head_words})
        else:
            model = sequence_model(graph, **job.for_the_host)
        path.write_bytes(model.SerializeToString())
        ports = {
            "inputs": [given.name for given in model.graph.input],
            "outputs": [given.name for given in model.graph.output],
        }
        return Written((_how_to_stream(graph), *_left_to_the_host(graph)) if self.streaming else (), ports)

    def run(
        self, job: Job, path: Path, batches: Iterable[np.ndarray], record: bool
    ) -> Generator[ir.Trace, None, None]:
        yield from map(OnnxRunner(path, job.graph, record).trace, batches)


def _lowered(graph: ir.Graph) -> ir.Graph:
    graph = run_passes(graph, OnnxTarget.passes)
    if sum(map(_stored_bytes, graph.nodes)) > MAX_BYTES:
        reason = "is the largest layer of a network of over 2 GB, which one ONNX file cannot hold."
        raise Refusal("be exported to ONNX", [Blocker(max(graph.nodes, key=_stored_bytes).path, reason)])
    return graph


def _stored_bytes(node: ir.Node) -> int:
    return sum(4 * value.size for value in node.arrays().values())


def _left_to_the_host(graph: ir.Graph) -> list[str]:
    if graph.head is None:
        return []
    if graph.readout is ir.Readout.STEPS:
        readout = "all the steps"
    elif graph.readout is ir.Readout.LAST:
        readout = "the last step"
    else:
        readout = f"the {graph.readout} of the steps"
    layers = "; ".join(dict.fromkeys(f"{node.path} {node.words}" for node in graph.head.nodes if node.inputs))
    return [f"One step cannot hold the model's readout. The host must take {readout}, and then: {layers}."]


def _how_to_stream(graph: ir.Graph) -> str:
    start = "Start each sample with all state at zero, and feed each next.* output back to its state.* input."
    if not graph.latency:
        return start
    return (
        f"{start} Call it {graph.steps + graph.latency} times a sample: "
        f"step t comes out of call t + {graph.latency}."
    )
