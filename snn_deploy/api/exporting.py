"""Write an artefact, run it, and put it in place only if it is the network that was trained."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np

from snn_deploy import ir
from snn_deploy.api.preparing import Approximation, prepare
from snn_deploy.data import open_samples
from snn_deploy.data.scoring import predictions
from snn_deploy.engine.batching import samples_to_keep
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.engine.verify import find_mismatch, require_equal
from snn_deploy.errors import VerificationError
from snn_deploy.files import atomic_output
from snn_deploy.integers import QuantisedLayer
from snn_deploy.progress import log
from snn_deploy.targets import Job, load_target

SCHEMA_VERSION = 1
VERIFIED_SAMPLES = {"float": 32, "fixed": 4}  # fixed-point artefacts run in Lava, which is slow


@dataclass(frozen=True)
class Verification:
    """How the artefact, left to run freely, compares with the source model. Every layer has passed."""

    samples: int
    spike_agreement: float | None
    prediction_agreement: float
    max_output_error: float


@dataclass(frozen=True)
class Export:
    """`details` is what the target has to add, such as the fit on a chip."""

    target: str
    path: Path
    precision: str
    verification: Verification
    notes: tuple[str, ...]
    details: Mapping[str, Any]
    quantisation: tuple[QuantisedLayer, ...]
    approximation: Approximation | None

    def to_dict(self) -> dict[str, Any]:
        return {"schema_version": SCHEMA_VERSION} | asdict(self) | {"path": str(self.path)}


def export(
    graph: ir.Graph,
    data: Any,
    target: str,
    path: str | Path,
    *,
    streaming: bool = False,
    approximate: bool = False,
    chip: str | Path | None = None,
    dt: float | None = None,
) -> Export:
    """Write `graph` for a target: nir, onnx, loihi2 or netx. The first samples of `data` verify it.

    Raises `Refusal` for layers that the target cannot express, and `VerificationError` if the artefact does
    not compute what the model does; `path` is then untouched. `streaming` (onnx) gives one step with state
    ports, `chip` (loihi2) is a TOML chip description, and `dt` (nir) is in seconds. `approximate` allows a
    reset to zero in place of a subtracting one.
    """
    writer, options = load_target(target), {"streaming": streaming, "chip": chip and Path(chip), "dt": dt}
    prepared = prepare(graph, open_samples(data), target, writer, None, approximate, **options)
    job = prepared.job
    batch = job.examples[: samples_to_keep(graph, VERIFIED_SAMPLES[prepared.precision])]
    source = _checked_source(graph, batch)
    with atomic_output(path) as draft:
        written = writer.write(job, draft)
        log.info("Verifying the %s export on %d samples", target, len(batch))
        with closing(writer.run(job, draft, [batch], record=True)) as traces:
            [artefact] = traces
        _check_artefact(
            job, batch, artefact, f"the {target} export differs from the model, so {path} was not written"
        )
    notes = (*written.notes, *_silence(graph, source))
    verification = _compared(graph, source, artefact)
    return Export(
        target,
        Path(path),
        prepared.precision,
        verification,
        notes,
        written.details,
        prepared.quantisation,
        prepared.approximation,
    )


def _checked_source(graph: ir.Graph, batch: np.ndarray) -> ir.Trace:
    """The model itself, if there is one: capture saw other samples than these."""
    engine = SequenceEngine(graph)
    if graph.source is None:
        return engine.trace(batch, record=True)
    source = graph.source.trace(batch)
    if mismatch := find_mismatch(engine, batch, source):
        raise VerificationError(f"the graph differs from the model on this data: {mismatch}")
    return source


def _check_artefact(job: Job, batch: np.ndarray, artefact: ir.Trace, failure: str) -> None:
    if job.fixed:
        mismatch = require_equal(job.graph, job.fixed.trace(batch, record=True), artefact)
    else:
        mismatch = find_mismatch(SequenceEngine(job.graph), batch, artefact)
    if mismatch:
        raise VerificationError(f"{failure}: {mismatch}")


def _silence(graph: ir.Graph, source: ir.Trace) -> list[str]:
    silent = list(
        dict.fromkeys(graph[name].path for name, spikes in source.spikes.items() if not spikes.any())
    )
    if not silent:
        return []
    return [f"No neuron of {', '.join(silent)} fired on these samples, so what follows is barely tested."]


def _compared(graph: ir.Graph, source: ir.Trace, artefact: ir.Trace) -> Verification:
    matches = [
        spikes == artefact.spikes[name] for name, spikes in source.spikes.items() if name in artefact.spikes
    ]
    equal = int(sum(map(np.count_nonzero, matches)))
    same_class = predictions(graph, source.output) == predictions(graph, artefact.output)
    return Verification(
        samples=len(source.output),
        spike_agreement=equal / sum(map(np.size, matches)) if matches else None,
        prediction_agreement=float(same_class.mean()),
        max_output_error=float(np.abs(source.output - artefact.output).max()),
    )
