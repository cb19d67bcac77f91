"""Compiles the written files with this machine's compiler, and runs them."""

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path

import numpy as np

from snn_deploy.targets import DeployError, VerificationError
from snn_exporters.c.emit.network import NetworkCode, RecordedLayer
from snn_exporters.c.rendering import render

FLAGS = ("-std=c99", "-O2")
SHOWN_CHARACTERS = 2000  # of a tool's error output


def compiler() -> list[str]:
    """The command in `CC`, or else the first of the usual ones."""
    chosen = os.environ.get("CC", "").strip()
    try:
        commands = [_words(chosen)] if chosen else [["cc"], ["gcc"], ["clang"]]
    except ValueError as error:
        raise DeployError(f"CC is not a command: {error}") from error
    for command in commands:
        if found := shutil.which(command[0]):
            return [str(Path(found).absolute()), *command[1:]]
    missing = f"CC is {chosen!r}, which was not found" if chosen else "no C compiler was found"
    raise DeployError(
        f"{missing}; install gcc or clang (Debian: apt install build-essential), "
        "or set CC to one that builds for this machine"
    )


def _words(command: str) -> list[str]:
    """A path may hold spaces without quotes. On Windows a backslash is no escape."""
    if shutil.which(command):
        return [command]
    return shlex.split(command.replace("\\", "\\\\") if os.name == "nt" else command)


def error_text(result: subprocess.CompletedProcess[bytes]) -> str:
    return result.stderr.decode(errors="replace").strip()[:SHOWN_CHARACTERS] or f"status {result.returncode}"


@dataclass(frozen=True)
class Executable:
    """The network as a program that takes samples on its standard input."""

    code: NetworkCode
    path: Path
    recorded: Sequence[RecordedLayer]

    def run(self, samples: np.ndarray) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The outputs [B, size], and each recorded layer's values [T, B, *shape], as the C holds them."""
        code, steps = self.code, self.code.program.steps
        sent = samples.astype(code.input_type).tobytes()
        try:
            result = subprocess.run([self.path], input=sent, capture_output=True, check=False)
        except OSError as error:
            raise DeployError(
                f"what CC built does not run here ({error.strerror}); set CC to a compiler for this machine"
            ) from error
        sizes = [code.output_size * code.dtype.itemsize, *(steps * p.bytes for p in self.recorded)]
        if result.returncode or len(result.stdout) != len(samples) * sum(sizes):
            raise VerificationError(f"the compiled network failed: {error_text(result)}")
        rows = np.frombuffer(result.stdout, np.uint8).reshape(len(samples), -1)
        output, *parts = (part.copy() for part in np.split(rows, list(accumulate(sizes))[:-1], axis=1))
        spikes = {}
        for layer, part in zip(self.recorded, parts, strict=True):
            values = part.view(layer.view.dtype).reshape(len(samples), steps, -1).swapaxes(0, 1)
            places = np.tensordot(layer.view.strides, np.indices(layer.node.shape), 1)
            spikes[layer.node.name] = values[:, :, places]
        return output.view(code.dtype), spikes


@contextmanager
def compiled(code: NetworkCode, folder: Path, record: bool) -> Iterator[Executable]:
    recorded = code.recorded if record else []
    starts = list(accumulate((code.program.steps * layer.bytes for layer in recorded), initial=0))
    with tempfile.TemporaryDirectory(prefix="snn-deploy-") as scratch:
        source, path = Path(scratch, "run-network.c"), Path(scratch, "run-network.exe")
        source.write_text(render("runner.c", code, recorded=recorded, starts=starts), encoding="ascii")
        command = [*compiler(), *FLAGS, "-iquote", str(folder), str(source), "-o", str(path), "-lm"]
        result = subprocess.run(command, capture_output=True, check=False)
        if result.returncode:
            raise DeployError(
                f"{command[0]} could not compile the network. CC must be a C compiler for this machine, "
                f"where export runs its checks, and not the firmware's.\n{error_text(result)}"
            )
        yield Executable(code, path, recorded)
