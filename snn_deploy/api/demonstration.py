"""The shipped network, taken through every stage on the shipped images."""

from dataclasses import asdict, dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import numpy as np

from snn_deploy.api.capturing import load
from snn_deploy.api.exporting import export
from snn_deploy.api.profiling import profile
from snn_deploy.api.simulation import simulate
from snn_deploy.data import open_samples
from snn_deploy.data.feeding import checked_batches
from snn_deploy.messages.errors import DeployError, VerificationError
from snn_deploy.messages.progress import log
from snn_deploy.profiler.result import Profile
from snn_deploy.settling.scores import scoring_of
from snn_deploy.targets import load_target

SCHEMA_VERSION = 1
NEED_TOOLS = {"c": "C", "verilog": "Verilog"}  # left out where their compiler is missing
FEW_SAMPLES = 32  # for the slow simulators
RUNS = (
    ("reference", "float"),
    ("stream", "float"),
    ("nir", "float"),
    ("onnx", "float"),
    ("reference", "fixed"),
    ("c", "fixed"),
    ("verilog", "fixed"),
    ("lava", "float"),
    ("lava", "fixed"),
)


@dataclass(frozen=True)
class Row:
    """`agreement` is the share of predictions equal to PyTorch's."""

    backend: str
    precision: str
    samples: int
    accuracy: float
    agreement: float


@dataclass(frozen=True)
class Demonstration:
    """Where Lava cannot run, its rows are missing. If it was tried, `lava_error` says why."""

    rows: tuple[Row, ...]
    pytorch_on_few_samples: Row
    profile: Profile
    lava_error: DeployError | None

    def to_dict(self) -> dict[str, Any]:
        rows = [asdict(row) for row in self.rows]
        return {
            "schema_version": SCHEMA_VERSION,
            "backends": rows,
            "energy_j": self.profile.per_sample.energy_j,
        }


def demonstrate(folder: Path, force: bool = False) -> Demonstration:
    if unavailable := load_target("lava").unavailable:
        log.warning("Leaving out Lava: %s", unavailable)
    shipped = Path(str(files("snn_deploy"))) / "demo_files"
    samples = open_samples(shipped / "images.npz")
    log.info("Capturing the network")
    graph = load(shipped / "demo.safetensors", samples)
    [images] = checked_batches(graph, samples, samples.count or 1)
    assert graph.source and images.y is not None
    labels, expected = images.y, scoring_of(graph, None).predictions(graph.source.trace(images.x).output)

    def row(backend: str, precision: str, found: np.ndarray) -> Row:
        accuracy, agreement = (float(np.mean(found == other[: len(found)])) for other in (labels, expected))
        return Row(backend, precision, len(found), accuracy, agreement)

    for target in ("nir", "onnx"):
        log.info("Wrote %s", export(graph, samples, target, folder / f"demo.{target}", force=force).path)
    log.info("Counting operations")
    energy = profile(graph, samples)
    rows, lava_error = [row("pytorch", "float", expected)], None
    for backend, precision in RUNS:
        if backend == "lava" and unavailable:
            continue
        data = images.x[:FEW_SAMPLES] if backend in ("lava", "verilog") else images.x
        log.info("Running %d images on %s in %s precision", len(data), backend, precision)
        try:
            rows.append(
                row(backend, precision, simulate(graph, data, backend, precision=precision).predictions)
            )
        except DeployError as error:
            if backend in NEED_TOOLS and not isinstance(error, VerificationError):
                log.info("Leaving out %s: %s", NEED_TOOLS[backend], error)
                continue
            if backend != "lava":
                raise
            lava_error = error
            break
    return Demonstration(tuple(rows), row("pytorch", "float", expected[:FEW_SAMPLES]), energy, lava_error)
