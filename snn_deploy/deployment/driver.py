"""Takes a prepared network through the chain: for an export on chosen samples, for a simulation on all."""

import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from math import ceil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, TypeVar

import numpy as np

from snn_deploy import ir
from snn_deploy.data import Batch, distributed
from snn_deploy.data.feeding import checked_batches
from snn_deploy.deployment import judging
from snn_deploy.deployment.calibration import scanned
from snn_deploy.deployment.chain import Chain
from snn_deploy.deployment.engines import BuiltIn, ReferenceBackend
from snn_deploy.deployment.loss import Loss, equal_predictions, loss_between
from snn_deploy.deployment.model_check import FEWEST, Checked, ModelCheck
from snn_deploy.deployment.preparation import Prepared
from snn_deploy.engine.batching import default_batch_size, samples_to_keep
from snn_deploy.engine.fastest import fastest_engine
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import DeployError, VerificationError
from snn_deploy.messages.progress import track
from snn_deploy.targets import Written

FLOAT_SAMPLES = 32  # the fewest that a float export is checked on; integers may run in a slow simulator
TARGET_BATCH = 32  # a simulator may be slow, and progress shows only between batches


@dataclass(frozen=True)
class Verification(Checked):
    """Every link has held. The rest is how the artefact, left to run freely, compares with the model."""

    spike_agreement: float | None
    prediction_agreement: float | None
    max_output_error: float


class Vetted(NamedTuple):
    """Samples on which every link before the artefact has held, and the model's run of them."""

    x: np.ndarray
    model: ir.Trace


class Outputs(NamedTuple):
    """Of some samples, sample axis first. `reference` is the float engine's output."""

    output: np.ndarray
    labels: np.ndarray | None
    reference: np.ndarray
    spikes: Mapping[str, np.ndarray]


class Exported(NamedTuple):
    verification: Verification
    verdict: judging.Verdict
    written: Written
    measured: Written


class Simulated(NamedTuple):
    verification: Checked
    verdict: judging.Verdict
    outputs: Outputs
    whole: Loss  # the back end beside the float reference, on all the data


Sent = TypeVar("Sent", Batch, Vetted)


class Driver:
    """The steps that both are made of: vet samples, run them on the back end, and compare that run."""

    def __init__(
        self, prepared: Prepared, model_check: ModelCheck, last_form: str | None, path: Path
    ) -> None:
        """`last_form` names the artefact, which is or will be at `path`. None leaves it unjudged."""
        self._prepared, self._model_check, self._path = prepared, model_check, path
        self._chain = Chain(prepared, last_form)

    def vetted(self, x: np.ndarray) -> Vetted:
        self._prepared.check_levels(x)
        model = self._model_check.check(x)
        self._chain.check_forms(x)
        return Vetted(x, model)

    def run(self, batches: Iterable[Sent], record: bool) -> Generator[tuple[Sent, ir.Trace], None, None]:
        """Each batch with its trace. A back end may take several batches before it gives the first trace."""
        waiting: deque[Sent] = deque()
        unsent = iter(batches)

        def inputs() -> Iterator[np.ndarray]:
            for batch in unsent:
                waiting.append(batch)
                yield batch.x

        runner, job = self._prepared.request.runner, self._prepared.job
        with closing(runner.run(job, self._path, inputs(), record)) as traces:
            for trace in traces:
                yield waiting.popleft(), trace
        if waiting or next(unsent, None) is not None:
            raise VerificationError("the target did not run all the samples that it was given")

    def compare(self, batch: Vetted, artefact: ir.Trace) -> None:
        self._chain.check_artefact(batch.x, artefact)

    def result(self) -> Checked:
        return self._model_check.result(self._chain.links)


def exported(prepared: Prepared, path: Path) -> Exported:
    """The first samples are vetted, and the loss is measured, before anything is written."""
    request, job = prepared.request, prepared.job
    model_check = ModelCheck(prepared.model, request.verify, FEWEST if job.fixed else FLOAT_SAMPLES)
    driver = Driver(prepared, model_check, f"{request.backend} artefact", path)
    batches = map(driver.vetted, _to_check(prepared, model_check))
    first = next(batches)
    verdict = judging.on_calibration(prepared)
    judging.on_other_data(prepared)
    written = request.runner.write(job, path)
    end_to_end = _EndToEnd(prepared)
    with closing(driver.run(itertools.chain([first], batches), record=True)) as runs:
        for batch, artefact in runs:
            driver.compare(batch, artefact)
            end_to_end.add(batch.model, artefact)
    verification = end_to_end.verification(driver.result())
    return Exported(verification, verdict, written, request.runner.measure(job, path))


def _to_check(prepared: Prepared, model_check: ModelCheck) -> Iterable[np.ndarray]:
    graph, samples = prepared.model, prepared.samples
    if model_check.checks_all:
        return (batch.x for batch in checked_batches(graph, samples, samples_to_keep(graph, FLOAT_SAMPLES)))
    for batch in scanned(graph, samples):
        model_check.see(batch.x)
    return model_check.chosen()


class _EndToEnd:
    """Tallies how the artefact, left to run freely, compares with the model."""

    def __init__(self, prepared: Prepared) -> None:
        self._prepared = prepared
        self._expected: list[np.ndarray] = []
        self._found: list[np.ndarray] = []
        self._equal_spikes = self._spikes = 0

    def add(self, model: ir.Trace, artefact: ir.Trace) -> None:
        self._expected.append(model.output)
        self._found.append(self._prepared.finished(artefact.output))
        for layer, spikes in model.spikes.items():
            given = artefact.spikes.get(layer)
            both_recorded = given is not None and given.shape == spikes.shape
            if both_recorded and self._prepared.model.bounds[layer].whole:  # real numbers are no spikes
                self._equal_spikes += int(np.count_nonzero(given == spikes))
                self._spikes += spikes.size

    def verification(self, checked: Checked) -> Verification:
        expected, found = np.concatenate(self._expected), np.concatenate(self._found)
        return Verification(
            **vars(checked),
            spike_agreement=self._equal_spikes / self._spikes if self._spikes else None,
            prediction_agreement=equal_predictions(self._prepared.scoring, expected, found),
            max_output_error=float(np.abs(expected - found).max()),
        )


def simulated(prepared: Prepared, batch_size: int | None, spikes: int) -> Simulated:
    """All the data, with the spike trains of the first `spikes` samples. Each rank runs a share."""
    with TemporaryDirectory(prefix="snn-deploy-") as folder:
        path = Path(folder, "network")
        for warning in prepared.request.runner.write(prepared.job, path).warnings:
            warn(warning)
        sweep = _Sweep(prepared, path)
        outputs = _joined(distributed.unshard(list(sweep.outputs(batch_size, spikes))))
        checked = sweep.finish()
    verdict = judging.on_calibration(prepared)
    whole = loss_between(prepared.model, prepared.scoring, outputs.reference, outputs.output, outputs.labels)
    judging.on_whole_run(prepared, whole, verdict.loss)
    return Simulated(checked, verdict, outputs, whole)


class _Sweep:
    """One pass of a back end over the data. Samples are checked on the way if all are, and else after it."""

    def __init__(self, prepared: Prepared, path: Path) -> None:
        request, graph, job = prepared.request, prepared.model, prepared.job
        runner, count = request.runner, prepared.samples.count
        built_in = runner if isinstance(runner, BuiltIn) else None
        is_reference = isinstance(runner, ReferenceBackend)
        # It is quicker to check them all than to start a simulator twice.
        one_batch_of_a_target = not built_in and count is not None and count <= TARGET_BATCH
        verify = "all" if request.verify is None and one_batch_of_a_target else request.verify
        # The integers' engine is what others are judged by. The float kernels are a form of their own.
        self._judged = not (is_reference and job.fixed)
        self._prepared, self._model_check = prepared, ModelCheck(graph, verify, count=count)
        self._driver = Driver(
            prepared, self._model_check, f"{request.backend} run" if self._judged else None, path
        )
        self._size = built_in.batch_size(graph) if built_in else min(default_batch_size(graph), TARGET_BATCH)
        is_float_reference = is_reference and job.graph is graph and not job.fixed
        device = built_in.device if built_in else "cpu"
        self._reference = None if is_float_reference else fastest_engine(graph, device)

    def outputs(self, batch_size: int | None, spikes: int) -> Iterator[Outputs]:
        """One for each of this rank's batches."""
        prepared, checks_all = self._prepared, self._model_check.checks_all
        size = samples_to_keep(prepared.model, self._size) if checks_all else self._size
        size = size if batch_size is None else batch_size
        count, ranks = prepared.samples.count, distributed.world_size()
        total = ceil(count / size / ranks) if count and size > 0 else None
        record = spikes > 0 or (checks_all and self._judged)
        with closing(self._driver.run(self._batches(size), record)) as runs:
            for own, (batch, trace) in enumerate(
                track(runs, f"Simulating on {prepared.request.backend}", total)
            ):
                if not np.isfinite(trace.output).all():
                    raise DeployError(
                        "the output has NaN or infinite values; the input may be far out of range"
                    )
                if checks_all:
                    self._check_or_fail_later(batch.x, trace)
                else:
                    self._model_check.see(batch.x)
                samples_before = (own * ranks + distributed.rank()) * size
                wanted, recorded = max(spikes - samples_before, 0), trace.spikes if spikes else {}
                kept = {name: train[:, :wanted].swapaxes(0, 1).copy() for name, train in recorded.items()}
                output = prepared.finished(trace.output)
                expected = self._reference.trace(batch.x).output if self._reference else output
                yield Outputs(output, batch.y, expected, kept)

    def finish(self) -> Checked:
        chosen = [Batch(x, None) for x in self._model_check.chosen()]
        if self._judged and chosen:
            with closing(self._driver.run(chosen, record=True)) as runs:
                for batch, trace in runs:
                    self._driver.compare(self._driver.vetted(batch.x), trace)
        else:
            for batch in chosen:
                self._driver.vetted(batch.x)
        return self._driver.result()

    def _batches(self, size: int) -> Iterator[Batch]:
        batches = checked_batches(self._prepared.model, self._prepared.samples, size)
        for batch in distributed.shard(self._prepared.scoring.checked(batches)):
            self._prepared.check_levels(batch.x)
            yield batch

    def _check_or_fail_later(self, x: np.ndarray, trace: ir.Trace) -> None:
        try:
            self._driver.compare(self._driver.vetted(x), trace)
        except VerificationError as error:
            if distributed.world_size() == 1:
                raise
            self._model_check.fail(error)


def _joined(parts: list[Outputs]) -> Outputs:
    outputs, labels, references, trains = zip(*parts, strict=True)
    return Outputs(
        np.concatenate(outputs),
        None if labels[0] is None else np.concatenate(labels),
        np.concatenate(references),
        {name: np.concatenate([part[name] for part in trains]) for name in trains[0]},
    )
