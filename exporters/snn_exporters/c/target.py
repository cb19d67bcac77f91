"""The C target."""

from collections.abc import Generator, Iterable
from math import prod
from pathlib import Path

import numpy as np

from snn_deploy import ir
from snn_deploy.errors import Blocker, DeployError, Refusal
from snn_deploy.ir.nodes import OPERATIONS
from snn_deploy.passes.lower_shifts import lags_of
from snn_deploy.targets import Job, Target, Written
from snn_exporters.c import folder, footprint, host
from snn_exporters.c.emit.network import Code
from snn_exporters.c.lowering import PASSES, float_program

MAX_CONSTANTS = 2**24  # compilers need about 100 bytes of memory for each
MAX_STATE_VALUES = 2**27


class CTarget(Target):
    precisions = ("float",)
    options = ("name",)
    operations = tuple(OPERATIONS)
    passes = PASSES
    holds_head = True

    def blockers(self, graph: ir.Graph) -> list[Blocker]:
        try:
            lags_of(graph)
        except Refusal as refusal:
            return list(refusal.blockers)
        limits = (
            (_constants, MAX_CONSTANTS, "constants"),
            (_state_values, MAX_STATE_VALUES, "values of state"),
        )
        return [
            Blocker(
                max(graph.nodes, key=count).path,
                f"is the largest layer of a network with over {limit:,} {what}, which is too much for C "
                "source. Use --target onnx.",
            )
            for count, limit, what in limits
            if sum(map(count, graph.nodes)) > limit
        ]

    def write(self, job: Job, path: Path) -> Written:
        code, samples = _code(job), folder.samples_to_store(job.examples).astype(np.float32)
        host.compiler()
        folder.write_network(path, code, job.graph, None)
        with host.compiled(code, path, record=False) as executable:
            outputs, _ = executable.run(samples)
        if not np.isfinite(outputs).all():
            raise DeployError("the output has NaN or infinite values; the input may be far out of range")
        folder.write_checks(path, code, job.graph, None, folder.Vectors(samples, outputs))
        return footprint.measured(code, path)

    def run(
        self, job: Job, path: Path, batches: Iterable[np.ndarray], record: bool
    ) -> Generator[ir.Trace, None, None]:
        graph = job.graph
        with host.compiled(_code(job), path, record) as executable:
            for batch in batches:
                output, spikes = executable.run(batch)
                spikes = {
                    name: values.astype(bool if graph.bounds[name].binary else np.float32)
                    for name, values in spikes.items()
                }
                yield ir.Trace(output.reshape(len(batch), *graph.output_shape), spikes)


def _code(job: Job) -> Code:
    return Code(float_program(job.graph), folder.checked_name(job.name))


def _constants(node: ir.Node) -> int:
    return sum(values.size for values in node.arrays().values())


def _state_values(node: ir.Node) -> int:
    return prod(node.shape) * (node.steps if isinstance(node, ir.Delay) else 1)
