"""Places and routes the design on a Lattice ECP5 with yosys and nextpnr, to learn its size and its speed."""

import json
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from snn_deploy.targets import DeployError, log
from snn_exporters.verilog.simulator import last_words

GOAL_MHZ = 50
# By nextpnr's names. Its count of LUTs includes those of carry chains and of small memories.
RESOURCES = {
    "TRELLIS_COMB": ("luts", "LUTs"),
    "TRELLIS_FF": ("flip_flops", "flip-flops"),
    "DP16KD": ("block_rams", "block RAMs"),
    "MULT18X18D": ("dsp_blocks", "18 x 18 multipliers"),
}


class Use(NamedTuple):
    key: str
    words: str
    used: int
    available: int


class Fit(NamedTuple):
    """`fmax_mhz` is None if the design was not routed, and `failure` then says why."""

    uses: list[Use]
    fmax_mhz: float | None
    failure: str = ""


def tools() -> list[str]:
    """yosys and nextpnr, from the wheels if they are there, as distributions have old ones."""
    found = []
    for tool in ("yosys", "nextpnr-ecp5"):
        wheel = f"yowasp-{tool}"
        if not (
            path := shutil.which(wheel, path=sysconfig.get_path("scripts"))
            or shutil.which(wheel)
            or shutil.which(tool)
        ):
            raise DeployError(f"--part needs {tool}, which was not found; pip install 'snn-deploy[fpga]'")
        found.append(path)
    return found


def fitted(folder: Path, prefix: str, part: str) -> Fit:
    """The ports go to any pins."""
    yosys, nextpnr = tools()
    with TemporaryDirectory(prefix="snn-deploy-") as scratch:
        copy = Path(shutil.copytree(folder, Path(scratch, "design")))  # the wheels see only relative paths

        def call(*command: str) -> subprocess.CompletedProcess[str]:
            return subprocess.run(
                command, cwd=copy, capture_output=True, text=True, errors="replace", check=False
            )

        log.info("Synthesising with yosys")
        files = " ".join(sorted(path.name for path in copy.glob("*.v")))
        result = call(
            yosys, "-q", "-p", f"read_verilog -defer {files}; synth_ecp5 -top {prefix}_top -json net.json"
        )
        if result.returncode:
            raise DeployError(f"yosys could not synthesise the design.\n{last_words(result)}")
        log.info("Placing and routing with nextpnr")
        device = ("--" + part.removeprefix("ecp5-"), "--package", "CABGA381", "--lpf-allow-unconstrained")
        timing = ("--freq", str(GOAL_MHZ), "--timing-allow-fail", "--seed", "1")
        result = call(nextpnr, *device, *timing, "--json", "net.json", "--report", "report.json")
        uses = _uses(result.stderr)
        if not uses:
            raise DeployError(f"nextpnr could not read the design.\n{last_words(result)}")
        if result.returncode:
            return Fit(uses, None, _failure(uses, result))
        clocks = json.loads((copy / "report.json").read_text(encoding="utf-8"))["fmax"].values()
        return Fit(uses, min(clock["achieved"] for clock in clocks))


def _uses(log_text: str) -> list[Use]:
    """From the log, which has them also for a design that does not fit."""
    found = {
        name: (int(used), int(most)) for name, used, most in re.findall(r"(\w+): +(\d+)/ *(\d+) ", log_text)
    }
    return [Use(*names, *found[kind]) for kind, names in RESOURCES.items() if kind in found]


def _failure(uses: list[Use], result: subprocess.CompletedProcess[str]) -> str:
    over = [f"{use.used:,} {use.words} of its {use.available:,}" for use in uses if use.used > use.available]
    errors = re.findall("^ERROR: (.*)", result.stderr, re.MULTILINE) or [last_words(result)]
    return f"it needs {' and '.join(over)}" if over else f"nextpnr says: {errors[0]}"
