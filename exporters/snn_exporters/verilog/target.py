"""The Verilog target."""

import re
from collections.abc import Generator, Iterable
from pathlib import Path
from typing import Any

import numpy as np

from snn_deploy import ir
from snn_deploy.integers import IntegerProgram, integer_program
from snn_deploy.program import Widths
from snn_deploy.targets import Blocker, DeployError, Job, ProgramTarget, Target, Written
from snn_exporters.options import VerilogOptions
from snn_exporters.verilog import limits, report, simulator, synthesis
from snn_exporters.verilog.emit.design import Design
from snn_exporters.verilog.folder import write_folder
from snn_exporters.verilog.plan.layers import planned

MOST_REPEATS = 64  # a whole number that can be larger is multiplied, unless it counts the input's events
MEASURED_SAMPLES = 16


class VerilogTarget(VerilogOptions, ProgramTarget):
    precisions = ("fixed",)
    operations = (
        *(kind for kind in Target.operations if kind is not ir.MatMul),
        ir.Cell,
        ir.Elementwise,
        ir.Reduce,
    )

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,63}", self.name):
            raise DeployError(
                f"--name {self.name!r} cannot begin Verilog identifiers; "
                "use a letter, then up to 63 letters, digits or _"
            )
        self._simulator: simulator.Simulator | None = None

    @property
    def stepped(self) -> bool:
        return False  # the design takes whole samples

    def blockers(self, graph: ir.Graph) -> list[Blocker]:
        return [*limits.blockers(graph)] or super().blockers(graph)

    def quantise(self, graph: ir.Graph, calibration: np.ndarray, precision: str) -> IntegerProgram:
        """The integers of `--target c`."""
        return integer_program(graph, calibration, Widths(rounded=self.bits), limits.CURE)

    def design(self, job: Job) -> Design:
        network = _network(job)
        takes_events = job.graph.input.signal is ir.Signal.SPIKES
        counts = {
            name
            for name, values in network.record.formats.items()
            if values.whole and (takes_events or values.magnitude <= MOST_REPEATS)
        }
        return Design(planned(network.program, self.lanes, counts), self.name)

    def write(self, job: Job, path: Path) -> Written:
        simulator.check_installed()
        if self.part:
            synthesis.tools()
        network, self._simulator = _network(job), None
        write_folder(path, self.design(job), job, network)
        scales = network.scales
        details = {"input_scale": np.asarray(scales.input).tolist(), "output_scale": scales.output}
        return Written(("README.md in the folder gives the ports, their timing and their scales.",), details)

    def run(
        self, job: Job, path: Path, batches: Iterable[np.ndarray], record: bool
    ) -> Generator[ir.Trace, None, None]:
        network = _network(job)
        for seed, batch in enumerate(batches, start=1):
            run = self._built(job, path).run(network.encode(batch), spikes=record, stalls=seed)
            yield network.decode(run.results, run.spikes)

    def measure(self, job: Job, path: Path) -> Written:
        # The examples are in the data's order, which may be by class.
        stretches = np.array_split(job.examples, min(len(job.examples), MEASURED_SAMPLES))
        rng = np.random.default_rng(0)
        run = self._built(job, path).run(_network(job).encode(np.stack([*map(rng.choice, stretches)])))
        fit = synthesis.fitted(path, self.name, self.part) if self.part else None
        return report.measured(self.design(job), run, self.part, fit)

    def _built(self, job: Job, path: Path) -> simulator.Simulator:
        """A build takes seconds, so one serves all the runs of what was last written."""
        if self._simulator is None or self._simulator.folder != path:
            self._simulator = simulator.Simulator(path, self.design(job), _network(job).program)
        return self._simulator


def _network(job: Job) -> IntegerProgram:
    if not isinstance(job.fixed, IntegerProgram):
        raise DeployError("Verilog needs the integers that VerilogTarget.quantise gives")
    return job.fixed
