"""Run a graph over data, on our engines or through a target."""

import tempfile
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, field
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from snn_deploy import distributed, ir
from snn_deploy.api.preparing import Approximation, prepare, share_equal
from snn_deploy.data import Batch, open_samples
from snn_deploy.data.feeding import checked_batches
from snn_deploy.data.scoring import predictions
from snn_deploy.engine.batching import default_batch_size
from snn_deploy.engine.sequence import SequenceEngine, choose_device
from snn_deploy.engine.stream import StreamEngine
from snn_deploy.errors import DeployError
from snn_deploy.files import atomic_output
from snn_deploy.integers import IntegerNetwork, QuantisedLayer
from snn_deploy.passes.pipeline import TO_STREAM, run_passes
from snn_deploy.progress import track
from snn_deploy.targets import Job, Target, load_target, target_names

SCHEMA_VERSION = 1
ENGINES = ("reference", "stream")
TARGET_BATCH = 32  # a simulator may be slow, and progress shows only between batches


@dataclass(frozen=True)
class Simulation:
    """`output` is what the model's `forward` returns, sample axis first. `spikes` are [samples, T, ...].

    `agreement` is the share of predictions equal to those of the reference engine in float, which scores
    `reference_accuracy`.
    """

    backend: str
    precision: str
    timesteps: int
    accuracy: float | None
    agreement: float
    reference_accuracy: float | None
    quantisation: tuple[QuantisedLayer, ...]
    approximation: Approximation | None
    output: np.ndarray = field(repr=False)
    predictions: np.ndarray = field(repr=False)
    spikes: Mapping[str, np.ndarray] = field(repr=False)

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema_version": SCHEMA_VERSION,
            "backend": self.backend,
            "precision": self.precision,
            "samples": len(self.output),
            "timesteps": self.timesteps,
            "accuracy": self.accuracy,
            "agreement": self.agreement,
            "reference_accuracy": self.reference_accuracy,
            "quantisation": [asdict(layer) for layer in self.quantisation],
            "approximation": asdict(self.approximation) if self.approximation else None,
        }

    def save(self, path: str | Path) -> None:
        """An .npz file of `output`, `predictions` and `spikes/<layer>`."""
        arrays: dict[str, Any] = {f"spikes/{name}": spikes for name, spikes in self.spikes.items()}
        arrays |= {"schema_version": SCHEMA_VERSION, "output": self.output, "predictions": self.predictions}
        with atomic_output(path) as draft, draft.open("wb") as file:
            np.savez_compressed(file, **arrays)


class _Part(NamedTuple):
    output: np.ndarray
    labels: np.ndarray | None
    reference: np.ndarray  # its predictions
    spikes: Mapping[str, np.ndarray]


def simulate(
    graph: ir.Graph,
    data: Any,
    backend: str = "reference",
    *,
    precision: str | None = None,
    spikes: int = 0,
    batch_size: int | None = None,
    device: str = "cpu",
    stock: bool = False,
    approximate: bool = False,
) -> Simulation:
    """Run `graph` on `data` with a back end: reference, stream, nir, onnx, lava or netx.

    `precision` is "float" or "fixed" (Loihi's arithmetic). The spike trains of the first `spikes` samples
    are kept. `stock` keeps Lava to its own process models. `approximate` allows a reset to zero in place of
    a subtracting one. Under torchrun each rank takes a share, and all return the whole result.
    """
    if backend not in (names := (*ENGINES, *target_names())):
        raise DeployError(f"there is no back end {backend!r}; choose from {', '.join(names)}")
    samples, target = open_samples(data), None if backend in ENGINES else load_target(backend)
    prepared = prepare(graph, samples, backend, target, precision, approximate, stock=stock)
    job = prepared.job
    if choose_device(device).type != "cpu" and (target or job.fixed):
        raise DeployError(f"{backend} in {prepared.precision} precision runs only on the CPU")
    size = default_batch_size(graph)
    size = batch_size if batch_size is not None else min(size, TARGET_BATCH) if target else size
    reference = SequenceEngine(graph, device)
    is_reference = backend == "reference" and job.graph is graph and not job.fixed
    sent: deque[tuple[int, Batch]] = deque()

    def batches() -> Iterator[np.ndarray]:
        for numbered in distributed.shard(enumerate(checked_batches(graph, samples, size))):
            sent.append(numbered)
            yield numbered[1].x

    parts = []
    total = ceil(samples.count / size / distributed.world_size()) if samples.count else None
    with closing(_traces(job, backend, target, device, batches(), spikes > 0)) as traces:
        for trace in track(traces, f"Simulating on {backend}", total):
            index, batch = sent.popleft()
            if not np.isfinite(trace.output).all():
                raise DeployError("the output has NaN or infinite values; the input may be far out of range")
            wanted = max(spikes - index * size, 0)
            kept = {name: train[:, :wanted].swapaxes(0, 1).copy() for name, train in trace.spikes.items()}
            expected = trace if is_reference else reference.trace(batch.x)
            parts.append(_Part(trace.output, batch.y, predictions(graph, expected.output), kept))
    outputs, labels, references, trains = zip(*distributed.unshard(parts), strict=True)
    output, expected_classes = np.concatenate(outputs), np.concatenate(references)
    classes, truth = predictions(graph, output), np.concatenate(labels) if samples.labelled else None
    return Simulation(
        backend=backend,
        precision=prepared.precision,
        timesteps=graph.steps,
        accuracy=share_equal(classes, truth),
        agreement=float(np.mean(classes == expected_classes)),
        reference_accuracy=share_equal(expected_classes, truth),
        quantisation=prepared.quantisation,
        approximation=prepared.approximation,
        output=output,
        predictions=classes,
        spikes={name: np.concatenate([part[name] for part in trains]) for name in trains[0]},
    )


def _traces(
    job: Job, backend: str, target: Target | None, device: str, batches: Iterable[np.ndarray], record: bool
) -> Generator[ir.Trace, None, None]:
    if target:
        with tempfile.TemporaryDirectory(prefix="snn-deploy-") as folder:
            target.write(job, path := Path(folder, "network"))
            yield from target.run(job, path, batches, record)
        return
    engine: IntegerNetwork | SequenceEngine
    if job.fixed and backend == "stream":
        raise DeployError("stream runs in float only; for fixed precision use --backend reference or lava")
    if job.fixed:
        engine = job.fixed
    elif backend == "stream":
        engine = StreamEngine(run_passes(job.graph, TO_STREAM), device)
    else:
        engine = SequenceEngine(job.graph, device)
    yield from (engine.trace(batch, record) for batch in batches)
