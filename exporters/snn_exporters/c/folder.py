"""Writes the files of an export."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from snn_deploy import ir
from snn_deploy.integers import Scales
from snn_deploy.targets import DeployError, Job
from snn_exporters.c import cortex_m4, host
from snn_exporters.c.counting import spread
from snn_exporters.c.emit.network import NetworkCode
from snn_exporters.c.emit.rewrites import MOST_EVENTS
from snn_exporters.c.rendering import render

DEFAULT_NAME = "snn"
TAKEN_NAMES = ("main", "cortex_m4", "math", "stdint", "stddef", "stdio", "string")  # other files of a build
# CMake, Zephyr or the linker have a target or a library of each of these names.
TAKEN_LIBRARIES = ("all", "app", "c", "clean", "help", "install", "kernel", "m", "package", "test", "zephyr")
BUILD_FILES = ("CMakeLists.txt", "zephyr/module.yml", "library.properties", "library.json", "Makefile")
STORED_SAMPLES, STORED_VALUES = 4, 2**16
FLOAT_TOLERANCE = 1e-4  # of the largest stored output


@dataclass(frozen=True)
class StoredVectors:
    """Samples with the outputs that they must give, as the C code holds them."""

    samples: np.ndarray
    outputs: np.ndarray

    @property
    def tolerance(self) -> np.float32:
        return np.float32(FLOAT_TOLERANCE * np.abs(self.outputs).max())


def checked_name(name: str | None) -> str:
    name = DEFAULT_NAME if name is None else name
    if not re.fullmatch("[A-Za-z][A-Za-z0-9_]{0,63}", name):
        raise DeployError(
            f"--name {name!r} cannot begin C identifiers; use a letter, then up to 63 letters, digits or _"
        )
    if name.lower() in TAKEN_NAMES:
        raise DeployError(f"--name {name} is that of another file in the build; choose another")
    return name


def samples_to_store(examples: np.ndarray) -> np.ndarray:
    return spread(examples, int(np.clip(STORED_VALUES // examples[0].size, 1, STORED_SAMPLES)))


def write_network(folder: Path, code: NetworkCode, job: Job, scales: Scales | None) -> None:
    """The two files that firmware needs."""
    folder.mkdir(exist_ok=True)
    preprocessing = job.preprocessing.instructions() if job.preprocessing else []
    values = {"graph": job.graph, "examples": job.examples, "scales": scales, "preprocessing": preprocessing}
    values |= {"stream": job.stream, "exponents": _input_exponents(code, scales) if scales else None}
    values["most_events"] = MOST_EVENTS
    for suffix in ("h", "c"):
        text = render(f"network.{suffix}", code, **values)
        _write(folder / f"{code.prefix}.{suffix}", text)


def _input_exponents(code: NetworkCode, scales: Scales) -> np.ndarray:
    """Of the inputs' scales, which are powers of two: one for all, or one for each value of a frame."""
    mantissas, exponents = np.frexp(np.broadcast_to(scales.input, code.program.input.shape).ravel())
    assert (mantissas == 0.5).all()
    return (exponents[:1] if (exponents == exponents[0]).all() else exponents) - 1


def write_builds(
    folder: Path, code: NetworkCode, graph: ir.Graph, scales: Scales | None, vectors: StoredVectors
) -> None:
    """What makes the folder a library, and its own checks."""
    values = {
        "graph": graph,
        "scales": scales,
        "vectors": vectors,
        "arm": cortex_m4,
        "host_flags": host.FLAGS,
        "library": f"{code.prefix}_network" if code.prefix.lower() in TAKEN_LIBRARIES else code.prefix,
        "mixed_units": scales and _input_exponents(code, scales).size > 1,
    }
    (folder / "zephyr").mkdir(exist_ok=True)
    for name in (*BUILD_FILES, "README.md", "main.c", "cortex_m4.c", "cortex_m4.ld"):
        _write(folder / name, render(name, code, **values))
    _write(folder / ".gitignore", "build\n")  # what it lists does not stand in the way of a new export


def _write(path: Path, text: str) -> None:
    path.write_text(text, encoding="ascii", newline="")
