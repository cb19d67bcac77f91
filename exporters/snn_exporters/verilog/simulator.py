"""Builds the written files with Verilator, and runs samples through their test bench."""

import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from snn_deploy.program import Program
from snn_deploy.targets import DeployError, VerificationError, log
from snn_exporters.verilog import bench
from snn_exporters.verilog.emit.design import Design
from snn_exporters.verilog.emit.layers import INPUT_BITS

# The test bench mixes widths freely. `make lint` holds the design to every warning.
FLAGS = (
    *("--cc", "--exe", "--build", "-j", "2", "-O3", "--Mdir", "build", "--prefix", "Vbench"),
    *("--default-language", "1364-2005", "-Wno-lint"),
    *("-MAKEFLAGS", "OPT_FAST=-O2", "-MAKEFLAGS", "OPT_GLOBAL=-O0"),
    *("-MAKEFLAGS", "CURDIR=."),  # Verilator's makefile refuses a space in it, though all paths are relative
)
SHOWN_CHARACTERS = 2000  # of a tool's output
SLOWEST = 10_000  # cycles a second; a run that takes longer has hung where the test bench cannot see it


def check_installed() -> None:
    if missing := [tool for tool in ("verilator", "make") if not shutil.which(tool)]:
        raise DeployError(
            f"Verilog is checked in Verilator, and {missing[0]} was not found; install Verilator 5, make and "
            "a C++ compiler (Debian, also in WSL: apt install verilator build-essential; "
            "macOS: brew install verilator)"
        )


def last_words(result: subprocess.CompletedProcess[str]) -> str:
    return (result.stderr.strip() or result.stdout.strip())[
        -SHOWN_CHARACTERS:
    ] or f"status {result.returncode}"


class Simulator:
    """It works on a copy of the folder, so that an export holds no build."""

    def __init__(self, folder: Path, design: Design, program: Program) -> None:
        self.folder, self._design, self._program = folder, design, program
        self._scratch = TemporaryDirectory(prefix="snn-deploy-")
        self._copy = Path(shutil.copytree(folder, Path(self._scratch.name, "design")))
        self._command = self._build(sorted(path.name for path in self._copy.glob("*.v")))

    def _build(self, design: list[str]) -> list[str]:
        """The command that runs what was built."""
        log.info("Building the design with Verilator")
        top = f"{self._design.prefix}_bench"
        result = self._call(
            ["verilator", *FLAGS, "--top-module", top, *design, f"bench/{top}.v", "../bench/main.cpp"]
        )
        if result.returncode:
            raise DeployError(
                "Verilator could not build the design; it needs version 5 and a C++ compiler.\n"
                f"{last_words(result)}"
            )
        return [str(self._copy / "build" / "Vbench")]

    def run(self, samples: np.ndarray, spikes: bool = False, stalls: int = 0) -> bench.BenchRun:
        """`samples` are integers. `stalls` is a seed for random pauses of both streams, or 0 for none."""
        design, trace = self._design, self._copy / "trace.txt"
        bench.write_values(self._copy / "run.hex", samples, INPUT_BITS)
        trace.write_text("")
        arguments = [
            "+samples=run.hex",
            f"+count={len(samples)}",
            f"+stalls={stalls}",
            f"+trace={trace.name}",
        ]
        most_cycles = len(samples) * design.plan.steps * len(design.layers) * bench.patience(design)
        seconds = min(60 + most_cycles * max(int(np.abs(samples).max()), 1) / SLOWEST, 10**6)
        try:
            result = self._call([*self._command, *arguments, *["+spikes"] * spikes], seconds)
        except subprocess.TimeoutExpired:
            raise VerificationError(f"the simulator hung, and was ended after {seconds:.0f} s") from None
        run = (
            None
            if result.returncode
            else bench.read_trace(trace, design, self._program, len(samples), spikes)
        )
        if run is None:
            raise VerificationError(f"the simulation of the design failed: {last_words(result)}")
        return run

    def _call(self, command: list[str], seconds: float | None = None) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            command,
            cwd=self._copy,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
            check=False,
        )
