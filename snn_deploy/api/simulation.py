"""Run a graph over data, on our engines or through a target."""

import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, field, replace
from math import ceil
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from snn_deploy import ir
from snn_deploy.api.arguments import graph_of, refuse_hidden_options
from snn_deploy.api.showing import Shown
from snn_deploy.data import Batch, Samples, distributed, open_samples
from snn_deploy.data.feeding import checked_batches, spread
from snn_deploy.data.scoring import predictions
from snn_deploy.deployment.approximation import Approximation
from snn_deploy.deployment.blame import MOST_SAMPLES, blame
from snn_deploy.deployment.chain import Chain
from snn_deploy.deployment.loss import Loss, loss_between, report_loss
from snn_deploy.deployment.model_check import Checked, ModelCheck, Verify
from snn_deploy.deployment.options import checked_request
from snn_deploy.deployment.preparation import Prepared, measure_loss, prepare
from snn_deploy.engine.batching import default_batch_size, kernel_batch_size, samples_to_keep
from snn_deploy.engine.fastest import fastest_engine
from snn_deploy.engine.sequence import SequenceEngine, choose_device
from snn_deploy.engine.stream import StreamEngine
from snn_deploy.files import atomic_output
from snn_deploy.integers import IntegerNetwork, QuantisedLayer
from snn_deploy.messages.argument_types import type_checked
from snn_deploy.messages.diagnostics import collecting, warn
from snn_deploy.messages.errors import DeployError, VerificationError
from snn_deploy.messages.progress import track
from snn_deploy.passes.pipeline import TO_STREAM, run_passes
from snn_deploy.plugins.registry import target_names
from snn_deploy.targets import Target

SCHEMA_VERSION = 1
ENGINES = ("reference", "stream")
TARGET_BATCH = 32  # a simulator may be slow, and progress shows only between batches


@dataclass(frozen=True)
class Simulation(Shown):
    """`output` is what the model's `forward` returns, sample axis first. `spikes` are [samples, T, ...].

    `agreement` is the share of predictions equal to those of the reference engine in float, which scores
    `reference_accuracy`; one output value has no predictions. Float targets give `mse` and `r2` in place of
    `accuracy`. `loss` is that of integers or an approximation, on the calibration samples.
    """

    backend: str
    precision: str
    timesteps: int
    accuracy: float | None
    agreement: float | None
    reference_accuracy: float | None
    quantisation: tuple[QuantisedLayer, ...]
    approximation: Approximation | None
    output: np.ndarray = field(repr=False)
    predictions: np.ndarray = field(repr=False)
    spikes: Mapping[str, np.ndarray] = field(repr=False)
    verification: Checked
    mse: float | None = None
    r2: float | None = None
    reference_mse: float | None = None
    reference_r2: float | None = None
    loss: Loss | None = None
    warnings: tuple[str, ...] = ()

    _report = "simulation_report"

    @property
    def samples(self) -> int:
        return len(self.output)

    def to_dict(self) -> dict[str, Any]:
        return {
            "schema_version": SCHEMA_VERSION,
            "backend": self.backend,
            "precision": self.precision,
            "samples": self.samples,
            "timesteps": self.timesteps,
            "accuracy": self.accuracy,
            "agreement": self.agreement,
            "reference_accuracy": self.reference_accuracy,
            "mse": self.mse,
            "r2": self.r2,
            "reference_mse": self.reference_mse,
            "reference_r2": self.reference_r2,
            "verification": asdict(self.verification),
            "loss": asdict(self.loss) if self.loss else None,
            "warnings": list(self.warnings),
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
    reference: np.ndarray  # the float engine's output
    spikes: Mapping[str, np.ndarray]


Run = Callable[[Iterable[np.ndarray], bool], Generator[ir.Trace, None, None]]


@type_checked
def simulate(
    graph: ir.Graph | nn.Module,
    data: Any,
    backend: str = "reference",
    *,
    precision: str | None = None,
    spikes: int = 0,
    batch_size: int | None = None,
    device: str | torch.device = "cpu",
    approximate: bool = False,
    verify: Verify = None,
    max_loss: float | None = None,
    calibration: Any = None,
    **options: Any,
) -> Simulation:
    """Run `graph` on `data` with a back end: reference, stream, nir, onnx, c, lava, loihi2 or netx.

    `precision` is "float" or "fixed": the back end's own integers, or Loihi's. The spike trains of the first
    `spikes` samples are kept. `approximate`, `verify`, `max_loss`, `calibration` and the target's `options`
    are as for `export`. Under torchrun each rank takes a share, and all return the whole result.
    """
    if backend not in (names := (*ENGINES, *target_names())):
        raise DeployError(f"there is no back end {backend!r}; choose from {', '.join(names)}")
    if backend not in ENGINES:
        refuse_hidden_options(backend, simulate)
    request = checked_request(backend, options, precision, approximate, max_loss, backend in ENGINES)
    target = request.target
    with collecting() as warnings:
        samples = open_samples(data)
        graph = graph_of(graph, samples)
        scales = None if calibration is None else open_samples(calibration)
        prepared = prepare(graph, samples, request, scales)
        if choose_device(device).type != "cpu" and (target or prepared.job.fixed):
            raise DeployError(f"{backend} in {prepared.precision} precision runs only on the CPU")
        if verify is None and target and (samples.count or TARGET_BATCH + 1) <= TARGET_BATCH:
            verify = "all"  # quicker than to start a simulator twice
        with _running(prepared, backend, target, device) as run:
            sweep = _Sweep(prepared, backend, target, run, ModelCheck(graph, verify), device)
            parts = distributed.unshard(list(sweep.parts(samples, batch_size, spikes)))
            checked = sweep.finish()
        loss, approximation = measure_loss(prepared, max_loss)
        outputs, labels, references, trains = zip(*parts, strict=True)
        output, truth = np.concatenate(outputs), np.concatenate(labels) if samples.labelled else None
        whole = loss_between(graph, np.concatenate(references), output, truth)
        if not prepared.keeps_its_integers:
            _judge_whole_run(prepared, backend, samples, whole, loss if scales is None else None, max_loss)
    return Simulation(
        backend=backend,
        precision=prepared.precision,
        timesteps=graph.steps,
        accuracy=whole.after.accuracy,
        agreement=whole.agreement,
        reference_accuracy=whole.before.accuracy,
        quantisation=prepared.quantisation,
        approximation=approximation,
        output=output,
        predictions=predictions(graph, output) if whole.agreement is not None else np.empty(0, np.int64),
        spikes={name: np.concatenate([part[name] for part in trains]) for name in trains[0]},
        verification=checked,
        mse=whole.after.mse,
        r2=whole.after.r2,
        reference_mse=whole.before.mse,
        reference_r2=whole.before.r2,
        loss=loss,
        warnings=tuple(dict.fromkeys((*graph.warnings, *warnings))),
    )


def _judge_whole_run(
    prepared: Prepared, backend: str, samples: Samples, whole: Loss, known: Loss | None, most: float | None
) -> None:
    """`known` is the loss on calibration samples from the same data, which the user has been told."""
    fails = most is not None and whole.points > most
    is_news = known is None or whole.samples > known.samples
    if not fails and not (is_news and whole.is_past(most)):
        return
    if known and known.at_fault:
        faults = known.at_fault
    else:
        x = spread(prepared.model, samples, MOST_SAMPLES).x
        faults = blame(prepared.model, prepared.changes, prepared.job.fixed, x)
    what = f"Against the float reference, {backend} in {prepared.precision}"
    report_loss(replace(whole, at_fault=faults), what, "sample", most)


class _Sweep:
    """One pass of a back end over the data, and the checks of it."""

    def __init__(
        self,
        prepared: Prepared,
        backend: str,
        target: Target | None,
        run: Run,
        model_check: ModelCheck,
        device: str | torch.device,
    ) -> None:
        self._prepared, self._backend, self._run, self._model_check = prepared, backend, run, model_check
        graph, job = prepared.model, prepared.job
        self._size = _batch_size(graph, backend, device)
        is_reference = backend == "reference" and job.graph is graph and not job.fixed
        self._reference = None if is_reference else fastest_engine(graph, device)
        self._judged = backend != "reference" or not job.fixed  # the kernels are a form of their own
        own_passes = TO_STREAM if backend == "stream" else ()
        passes = target.passes if target else own_passes
        self._chain = Chain(prepared, passes, f"{backend} run" if self._judged else None)

    def parts(self, samples: Samples, batch_size: int | None, spikes: int) -> Iterator[_Part]:
        graph, model_check = self._prepared.model, self._model_check
        size = samples_to_keep(graph, self._size) if model_check.checks_all else self._size
        size = size if batch_size is None else batch_size
        sent: deque[tuple[int, Batch]] = deque()

        def batches() -> Iterator[np.ndarray]:
            for index, batch in distributed.shard(enumerate(checked_batches(graph, samples, size))):
                self._prepared.check_levels(batch.x)
                sent.append((index, batch))
                yield batch.x

        total = ceil(samples.count / size / distributed.world_size()) if samples.count and size > 0 else None
        with closing(self._run(batches(), spikes > 0 or (model_check.checks_all and self._judged))) as traces:
            for trace in track(traces, f"Simulating on {self._backend}", total):
                index, batch = sent.popleft()
                if not np.isfinite(trace.output).all():
                    raise DeployError(
                        "the output has NaN or infinite values; the input may be far out of range"
                    )
                if model_check.checks_all:
                    self._check_or_fail_later(batch.x, trace)
                else:
                    model_check.see(batch.x)
                wanted, recorded = max(spikes - index * size, 0), trace.spikes if spikes else {}
                kept = {name: train[:, :wanted].swapaxes(0, 1).copy() for name, train in recorded.items()}
                output = self._prepared.finished(trace.output)
                expected = self._reference.trace(batch.x).output if self._reference else output
                yield _Part(output, batch.y, expected, kept)

    def finish(self) -> Checked:
        chosen = list(self._model_check.chosen())
        if self._judged and chosen:
            with closing(self._run(chosen, True)) as traces:
                for batch, trace in zip(chosen, traces, strict=True):
                    self._check(batch, trace)
        else:
            for batch in chosen:
                self._check(batch, None)
        return self._model_check.result(self._chain.links)

    def _check(self, batch: np.ndarray, trace: ir.Trace | None) -> None:
        self._model_check.check(batch)
        self._chain.check_forms(batch)
        if trace:
            self._chain.check_artefact(batch, trace)

    def _check_or_fail_later(self, batch: np.ndarray, trace: ir.Trace) -> None:
        try:
            self._check(batch, trace)
        except VerificationError as error:
            if distributed.world_size() == 1:
                raise
            self._model_check.fail(error)


def _batch_size(graph: ir.Graph, backend: str, device: str | torch.device) -> int:
    if backend not in ENGINES:
        return min(default_batch_size(graph), TARGET_BATCH)
    if backend == "reference" and choose_device(device).type == "cpu":
        return kernel_batch_size(graph)
    return default_batch_size(graph)


@contextmanager
def _running(
    prepared: Prepared, backend: str, target: Target | None, device: str | torch.device
) -> Iterator[Run]:
    job = prepared.job
    if target:
        with tempfile.TemporaryDirectory(prefix="snn-deploy-") as folder:
            for warning in target.write(job, path := Path(folder, "network")).warnings:
                warn(warning)
            yield lambda batches, record: target.run(job, path, batches, record)
        return
    engine: IntegerNetwork | SequenceEngine
    if job.fixed and backend == "stream":
        raise DeployError("stream runs in float only; for fixed precision use --backend reference or lava")
    if job.fixed:
        engine = job.fixed
    elif backend == "stream":
        engine = StreamEngine(run_passes(job.graph, TO_STREAM), device)
    else:
        engine = fastest_engine(job.graph, device)
    yield lambda batches, record: (engine.trace(batch, record) for batch in batches)
