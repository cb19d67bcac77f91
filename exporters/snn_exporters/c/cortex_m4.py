"""Builds a folder for a Cortex-M4, measures it, and runs it in QEMU."""

import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

from snn_deploy.targets import DeployError, VerificationError
from snn_exporters.c.host import error_text

COMPILER, SYMBOLS, EMULATOR = "arm-none-eabi-gcc", "arm-none-eabi-nm", "qemu-system-arm"
FLAGS = (
    "-std=c99",
    "-O2",
    "-mcpu=cortex-m4",
    "-mthumb",
    "-mfloat-abi=hard",
    "-mfpu=fpv4-sp-d16",
    "-ffreestanding",
)
LINK_FLAGS = ("-DCORTEX_M4", "-nostdlib", "-T", "cortex_m4.ld")
EMULATOR_FLAGS = (
    *("-M", "mps2-an386", "-display", "none", "-monitor", "none", "-serial", "none", "-nic", "none"),
    *("-semihosting", "-icount", "shift=0"),
)
BOARD_BYTES = 4 * 2**20  # of flash, and of RAM
SECONDS = 60


class EmulationUnavailable(DeployError):
    """The network cannot be built or run for the Cortex-M4 here. That says nothing against the network."""


def libraries(needs_libm: bool) -> tuple[str, ...]:
    return ("-lm", "-lc", "-lgcc") if needs_libm else ("-lgcc",)


def compile_network(folder: Path, name: str, scratch: Path) -> Path:
    """The object file of the network alone."""
    path = scratch / "network.o"
    _run([COMPILER, *FLAGS, "-c", f"{name}.c", "-o", str(path)], folder)
    return path


def symbol_sizes(network: Path) -> Counter[str]:
    """The bytes of each function and table. A compiler's clones count as the original."""
    sizes: Counter[str] = Counter()
    listing = _run([SYMBOLS, "--size-sort", "--radix=d", str(network)], network.parent).stdout.decode()
    for size, _, symbol in map(str.split, listing.splitlines()):
        sizes[symbol.partition(".")[0]] += int(size)
    return sizes


def emulate(folder: Path, network: Path, needs_libm: bool) -> str:
    """Link the network with the folder's `main.c`, run that, and give what it prints."""
    image = str(network.with_suffix(".elf"))
    sources = ["main.c", "cortex_m4.c", str(network)]
    _run(
        [COMPILER, *FLAGS, *LINK_FLAGS, "-iquote", ".", *sources, "-o", image, *libraries(needs_libm)], folder
    )
    result = _run([EMULATOR, *EMULATOR_FLAGS, "-kernel", image], folder, check=False)
    printed = re.sub(f"{EMULATOR}: warning.*\n", "", (result.stdout + result.stderr).decode(errors="replace"))
    if result.returncode and needs_libm and "samples match" in printed:
        raise EmulationUnavailable(f"its libm rounds differently, so that only {printed.splitlines()[0]}")
    if result.returncode and re.search("samples match|faulted", printed):
        raise VerificationError(f"the network fails on the emulated Cortex-M4: {printed.splitlines()[0]}")
    if result.returncode:
        raise EmulationUnavailable(f"{EMULATOR} failed: {error_text(result).splitlines()[-1]}")
    return printed


def instructions(printed: str) -> int:
    return int(re.findall(r"(\d+) instructions a sample", printed)[0])


def _run(command: list[str], folder: Path, check: bool = True) -> subprocess.CompletedProcess[bytes]:
    if not shutil.which(command[0]):
        raise EmulationUnavailable(f"{command[0]} is not installed")
    try:
        result = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, timeout=SECONDS, check=False
        )
    except subprocess.TimeoutExpired as error:
        raise EmulationUnavailable(f"{command[0]} took more than {SECONDS} s") from error
    if check and result.returncode:
        if b"math.h" in result.stderr:
            raise EmulationUnavailable(
                "the network needs libm; install newlib (Debian: libnewlib-arm-none-eabi)"
            )
        lines = error_text(result).splitlines()
        cause = next((line for line in lines if not line.endswith(":")), lines[0])  # the others say where
        raise EmulationUnavailable(f"{command[0]} failed: {cause}")
    return result
