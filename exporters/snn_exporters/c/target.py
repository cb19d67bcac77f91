"""The C target."""

from collections.abc import Callable, Generator, Iterable
from dataclasses import replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np

from snn_deploy import ir
from snn_deploy.integers import IntegerProgram, Scales, integer_program
from snn_deploy.program import Program, Widths, fused, lower
from snn_deploy.targets import (
    Blocker,
    DeployError,
    Job,
    ProgramTarget,
    Savings,
    WeightCost,
    WeightedLayer,
    Written,
)
from snn_exporters.c import costs, folder, footprint, host
from snn_exporters.c.emit.network import NetworkCode
from snn_exporters.options import COptions

WIDTHS = Widths(weight=8, input=16, state=30)
MAX_CONSTANTS = 2**24  # compilers need about 100 bytes of memory for each
MAX_STATE_VALUES = 2**27


def _weight_cost(layer: WeightedLayer) -> WeightCost:
    inputs, density = costs.InputKind.SPIKES, costs.USUAL_DENSITY
    if not layer.takes_spikes:
        inputs, density = costs.InputKind.ANALOG, layer.density
    return WeightCost(*costs.cheapest(layer.integers, inputs, layer.groups, density)[1:])


class CTarget(COptions, ProgramTarget):
    precisions = ("float", "fixed")
    savings = Savings(bits=costs.PACKED_BITS, block=costs.BLOCK, estimate=_weight_cost)

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        folder.checked_name(self.name)

    def blockers(self, graph: ir.Graph) -> list[Blocker]:
        return [
            *super().blockers(graph),
            *_past_limit(graph, _constants, MAX_CONSTANTS, "constants"),
            *_past_limit(graph, _state_values, MAX_STATE_VALUES, "values of state"),
        ]

    def quantise(self, graph: ir.Graph, calibration: np.ndarray, precision: str) -> IntegerProgram:
        return integer_program(graph, calibration, replace(WIDTHS, rounded=self.bits))

    def code(self, job: Job) -> NetworkCode:
        density = np.count_nonzero(job.examples) / job.examples.size
        if network := _network(job):
            return NetworkCode(_program(network), self.name, job.graph.readout is ir.Readout.MEAN, density)
        return NetworkCode(fused(lower(job.graph)), self.name, input_density=density)

    def write(self, job: Job, path: Path) -> Written:
        if self.bits and not job.fixed:
            raise DeployError("--bits rounds weights to integers, so it needs --precision fixed")
        host.compiler()  # refuses early if there is none
        code, network, samples = self.code(job), _network(job), folder.samples_to_store(job.examples)
        scales = network.scales if network else None
        folder.write_network(path, code, job, scales)
        if network:
            vectors = folder.StoredVectors(
                network.encode(samples).astype(code.input_type), network.integers(samples)[0]
            )
        else:
            # Not the model's outputs: one spike that rounding flips would fail a right build.
            with host.compiled(code, path, record=False) as executable:
                vectors = folder.StoredVectors(samples.astype(np.float32), executable.run(samples)[0])
        if not np.isfinite(vectors.outputs).all():
            raise DeployError("the output has NaN or infinite values; the input may be far out of range")
        folder.write_builds(path, code, job.graph, scales, vectors)
        if scales is None:
            return Written()
        return Written(
            (_how_to_scale(scales, code.prefix),),
            {"input_scale": np.asarray(scales.input).tolist(), "output_scale": scales.output},
        )

    def measure(self, job: Job, path: Path) -> Written:
        network = _network(job)
        samples = network.encode(job.examples) if network else job.examples
        return footprint.measured(self.code(job), path, samples)

    def run(
        self, job: Job, path: Path, batches: Iterable[np.ndarray], record: bool
    ) -> Generator[ir.Trace, None, None]:
        graph, network = job.graph, _network(job)
        with host.compiled(self.code(job), path, record) as executable:
            for batch in batches:
                if network:
                    yield network.decode(*executable.run(network.encode(batch)))
                else:
                    yield graph.trace_of(*executable.run(batch))


def _network(job: Job) -> IntegerProgram | None:
    if job.fixed is None or isinstance(job.fixed, IntegerProgram):
        return job.fixed
    raise DeployError("these integers are another target's; take them from CTarget.quantise")


def _program(network: IntegerProgram) -> Program:
    """Counts too large for the input are scaled. An integer is then no event, and so there are no lists."""
    program = network.program
    if np.all(network.scales.input == 1):
        return program
    assert isinstance(program.input, ir.Input)
    return program.with_nodes((replace(program.input, signal=ir.Signal.ANALOG), *program.nodes[1:]))


def _how_to_scale(scales: Scales, prefix: str) -> str:
    if isinstance(scales.input, np.ndarray):
        inputs = f"{prefix}_to_input_at: they differ so much in size that each has a scale of its own"
    else:
        inputs = f"{prefix}_to_input, which clips them at {WIDTHS.input_range[1] / scales.input:.5g} in size"
    return f"Convert inputs with {inputs}. Outputs are the model's times {scales.output:.10g}."


def _past_limit(graph: ir.Graph, count: Callable[[ir.Node], int], limit: int, what: str) -> list[Blocker]:
    if sum(map(count, graph.nodes)) <= limit:
        return []
    reason = f"is the largest layer of a network with over {limit:,} {what}, which is too much for C source."
    return [Blocker(max(graph.nodes, key=count).path, f"{reason} Use --target onnx.")]


def _constants(node: ir.Node) -> int:
    return sum(values.size for values in node.arrays().values())


def _state_values(node: ir.Node) -> int:
    return prod(node.shape) * (node.steps if isinstance(node, ir.Delay) else 1)
