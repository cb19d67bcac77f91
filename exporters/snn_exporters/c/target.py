"""The C target."""

from collections.abc import Callable, Generator, Iterable
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from snn_deploy import ir
from snn_deploy.messages.errors import Blocker, DeployError, Refusal
from snn_deploy.passes.lower_shifts import lags_of
from snn_deploy.passes.pipeline import TO_STREAM
from snn_deploy.targets import IntegerNetwork, Job, Target, Written
from snn_exporters.c import fixed, folder, footprint, host
from snn_exporters.c.emit.network import NetworkCode
from snn_exporters.c.engine import as_recorded
from snn_exporters.c.fixed.formats import INT16_MAX, InterfaceScales
from snn_exporters.c.fixed.network import CNetwork
from snn_exporters.c.lowering import float_program
from snn_exporters.options import COptions

MAX_CONSTANTS = 2**24  # compilers need about 100 bytes of memory for each
MAX_STATE_VALUES = 2**27


class CTarget(COptions, Target):
    precisions = ("float", "fixed")
    operations = (*Target.operations, ir.Cell, ir.Elementwise, ir.Reduce, ir.Softmax, ir.Normalise, ir.Conv3d)
    passes = TO_STREAM
    holds_head = True

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        folder.checked_name(self.name)

    def blockers(self, graph: ir.Graph) -> list[Blocker]:
        try:
            lags_of(graph)
        except Refusal as refusal:
            return list(refusal.blockers)
        too_many_constants = _past_limit(graph, _constants, MAX_CONSTANTS, "constants")
        return too_many_constants + _past_limit(graph, _state_values, MAX_STATE_VALUES, "values of state")

    def quantise(self, graph: ir.Graph, calibration: np.ndarray, precision: str) -> IntegerNetwork:
        return fixed.quantise(graph, calibration)

    def write(self, job: Job, path: Path) -> Written:
        host.compiler()  # refuses early if there is none
        code, network, samples = _code(job, self.name), _network(job), folder.samples_to_store(job.examples)
        scales = network.scales if network else None
        folder.write_network(path, code, job, scales)
        if network:
            vectors = folder.StoredVectors(network.encode(samples), network.integers(samples)[0])
        else:
            # Not the model's outputs: one spike that rounding flips would fail a right build.
            with host.compiled(code, path, record=False) as executable:
                vectors = folder.StoredVectors(samples.astype(np.float32), executable.run(samples)[0])
        if not np.isfinite(vectors.outputs).all():
            raise DeployError("the output has NaN or infinite values; the input may be far out of range")
        folder.write_checks(path, code, job.graph, scales, vectors)
        if scales is None:
            return Written()
        return Written((_how_to_scale(scales),), {"input_scale": scales.input, "output_scale": scales.output})

    def measure(self, job: Job, path: Path) -> Written:
        return footprint.measured(_code(job, self.name), path)

    def run(
        self, job: Job, path: Path, batches: Iterable[np.ndarray], record: bool
    ) -> Generator[ir.Trace, None, None]:
        graph, network = job.graph, _network(job)
        with host.compiled(_code(job, self.name), path, record) as executable:
            for batch in batches:
                if network:
                    yield network.decode(*executable.run(network.encode(batch)))
                else:
                    output, spikes = executable.run(batch)
                    yield ir.Trace(
                        output.reshape(len(batch), *graph.output_shape), as_recorded(graph, spikes)
                    )


def _network(job: Job) -> CNetwork | None:
    if job.fixed is None or isinstance(job.fixed, CNetwork):
        return job.fixed
    raise DeployError("these integers are another target's; take them from CTarget.quantise")


def _code(job: Job, name: str) -> NetworkCode:
    network = _network(job)
    return NetworkCode(network.program if network else float_program(job.graph), name)


def _how_to_scale(scales: InterfaceScales) -> str:
    return (
        f"Give inputs times {scales.input:.10g} as 16-bit integers, so up to "
        f"{INT16_MAX / scales.input:.5g} in size; clip any beyond that. "
        f"Outputs are the model's times {scales.output:.10g}."
    )


def _past_limit(graph: ir.Graph, count: Callable[[ir.Node], int], limit: int, what: str) -> list[Blocker]:
    if sum(map(count, graph.nodes)) <= limit:
        return []
    reason = f"is the largest layer of a network with over {limit:,} {what}, which is too much for C source."
    return [Blocker(max(graph.nodes, key=count).path, f"{reason} Use --target onnx.")]


def _constants(node: ir.Node) -> int:
    return sum(values.size for values in node.arrays().values())


def _state_values(node: ir.Node) -> int:
    return prod(node.shape) * (node.steps if isinstance(node, ir.Delay) else 1)
