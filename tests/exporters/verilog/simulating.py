"""Small designs run in Icarus Verilog, which builds at once and sees unknown values."""

import subprocess

import numpy as np

from snn_deploy.targets import Job
from snn_exporters.verilog import VerilogTarget
from snn_exporters.verilog.folder import write_folder
from snn_exporters.verilog.simulator import Simulator
from tests.exporters.c.building import needs
from tests.support.graphs import batch_for

needs_simulators = needs("verilator", "iverilog", "make")


class Icarus(Simulator):
    def _build(self, design):
        result = self._call(["make", "build/bench.vvp"])
        assert (result.returncode, result.stderr) == (0, "")
        return ["vvp", "-n", "build/bench.vvp"]


def make(folder, *arguments):
    return subprocess.run(["make", "-s", *arguments], cwd=folder, capture_output=True, text=True, check=False)


def written(graph, path, batch=None, **options):
    target, batch = VerilogTarget(**options), batch_for(graph, 2) if batch is None else batch
    job = Job(graph=graph, examples=batch, fixed=target.quantise(graph, batch, "fixed"))
    design = target.design(job)
    write_folder(path, design, job, job.fixed)
    return job, design


def assert_equals_the_program(job, design, path, batch=None, stalls=1):
    """Bit for bit, in every layer of neurons, and with no warning of Verilator's."""
    network, batch = job.fixed, job.examples if batch is None else batch
    lint = make(path, "lint")
    assert (lint.returncode, lint.stderr) == (0, ""), lint.stderr
    samples = network.encode(batch)
    run = Icarus(path, design, network.program).run(samples, spikes=True, stalls=stalls)
    results, spikes = network.integers(batch)
    assert run.spikes.keys() == spikes.keys()
    for name, values in spikes.items():
        np.testing.assert_array_equal(run.spikes[name], values, name)
    np.testing.assert_array_equal(run.results, results)
    clipped = np.isin(samples, (-32768, 32767)).reshape(len(batch), -1).any(1)
    saturated = [bool(network.saturations(sample[None])) for sample in batch]
    np.testing.assert_array_equal(run.saturated, clipped | saturated)
    return run
