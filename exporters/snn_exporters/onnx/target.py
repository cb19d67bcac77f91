"""The ONNX target."""

from collections.abc import Generator, Iterable
from pathlib import Path

import numpy as np

from snn_deploy import ir
from snn_deploy.program import Program, lower
from snn_deploy.targets import Blocker, Job, ProgramTarget, Refusal, Written
from snn_exporters.onnx.model import sequence_model, streaming_model
from snn_exporters.onnx.runtime import OnnxRunner
from snn_exporters.options import OnnxOptions

MAX_BYTES = 2_000_000_000  # a protocol buffer holds 2 GiB


class OnnxTarget(OnnxOptions, ProgramTarget):
    @property
    def stepped(self) -> bool:
        return self.streaming

    def blockers(self, graph: ir.Graph) -> list[Blocker]:
        blockers = super().blockers(graph)
        if sum(map(_stored_bytes, graph.nodes)) > MAX_BYTES:
            reason = "is the largest layer of a network of over 2 GB, which one ONNX file cannot hold."
            blockers.append(Blocker(max(graph.nodes, key=_stored_bytes).path, reason))
        return blockers

    def write(self, job: Job, path: Path) -> Written:
        graph, program = job.graph, lower(job.graph)
        if self.streaming:
            _require_the_model(job)
            facts = job.for_the_host | {"host_readout": graph.head_words, "streams": job.stream.endless}
            model = streaming_model(program, **facts)
        else:
            model = sequence_model(program, graph.layout, graph.output_layout, **job.for_the_host)
        path.write_bytes(model.SerializeToString())
        ports = {
            "inputs": [given.name for given in model.graph.input],
            "outputs": [given.name for given in model.graph.output],
        }
        return Written((_how_to_stream(program), *_left_to_the_host(graph)) if self.streaming else (), ports)

    def run(
        self, job: Job, path: Path, batches: Iterable[np.ndarray], record: bool
    ) -> Generator[ir.Trace, None, None]:
        yield from map(OnnxRunner(path, job.graph, record).trace, batches)


def _require_the_model(job: Job) -> None:
    """Nothing in a file of one step can stop its user from stepping on."""
    if job.stream.differs and (limit := job.stream.limit):
        reason = f"{limit.reason} Or leave out --streaming, for whole samples of {job.graph.steps} steps."
        raise Refusal("stream in onnx", [Blocker(limit.path, reason)])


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


def _how_to_stream(program: Program) -> str:
    start = "Start each sample with all state at zero, and feed each next.* output back to its state.* input."
    if not program.latency:
        return start
    return (
        f"{start} Call it {program.steps + program.latency} times a sample: "
        f"step t comes out of call t + {program.latency}."
    )
