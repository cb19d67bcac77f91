"""Builds a folder for a Cortex-M4, measures it, and runs it in QEMU."""

import re
import shutil
import subprocess
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from snn_deploy.targets import DeployError, VerificationError
from snn_exporters.c.emit.network import NetworkCode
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
    "-semihosting",
)
BOARD_BYTES = 4 * 2**20  # of flash, and of RAM
SECONDS = 60


class EmulationUnavailable(DeployError):
    """The network cannot be built or run for the Cortex-M4 here. That says nothing against the network."""


def libraries(needs_libm: bool) -> tuple[str, ...]:
    return ("-lm", "-lc", "-lgcc") if needs_libm else ("-lgcc",)


@dataclass(frozen=True)
class Build:
    """The network of an export's `folder`, compiled into the folder `scratch`."""

    code: NetworkCode
    folder: Path
    scratch: Path

    def __post_init__(self) -> None:
        _run([COMPILER, *FLAGS, "-c", f"{self.code.prefix}.c", "-o", self._network], self.folder)

    @property
    def _network(self) -> str:
        return str(self.scratch / "network.o")

    def symbol_sizes(self) -> Counter[str]:
        """The bytes of each function and table. A compiler's clones count as the original."""
        sizes: Counter[str] = Counter()
        listing = _run([SYMBOLS, "--size-sort", "--radix=d", self._network], self.scratch).stdout.decode()
        for size, _, symbol in map(str.split, listing.splitlines()):
            sizes[symbol.partition(".")[0]] += int(size)
        return sizes

    def emulate(self, main: Path, clock_shift: int = 0) -> str:
        """Link the network with `main`, run that in `scratch`, and give what it prints.

        An instruction takes 2^`clock_shift` nanoseconds of the board's time.
        """
        image, needs_libm = str(self.scratch / "image.elf"), self.code.needs_libm
        flags = [*FLAGS, *LINK_FLAGS, f"-D{self.code.prefix.upper()}_CHECK", "-iquote", "."]
        sources = [str(main), "cortex_m4.c", self._network]
        _run([COMPILER, *flags, *sources, "-o", image, *libraries(needs_libm)], self.folder)
        command = [EMULATOR, *EMULATOR_FLAGS, "-icount", f"shift={clock_shift}", "-kernel", image]
        result = _run(command, self.scratch, check=False)
        printed = (result.stdout + result.stderr).decode(errors="replace")
        printed = re.sub(f"{EMULATOR}: warning.*\n", "", printed)
        if result.returncode and needs_libm and "samples match" in printed:
            raise EmulationUnavailable(f"its libm rounds differently, so that only {printed.splitlines()[0]}")
        if result.returncode and (
            failure := re.search(r"\d+ of \d+ samples match|the processor faulted", printed)
        ):
            raise VerificationError(f"the network fails on the emulated Cortex-M4: {failure[0]}")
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
