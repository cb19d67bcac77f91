"""Write an artefact, run it, and put it in place only if it is the network that was trained."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from snn_deploy import ir
from snn_deploy.api.arguments import graph_of, refuse_hidden_options
from snn_deploy.api.profiling import counting_hints
from snn_deploy.api.showing import Shown
from snn_deploy.data import Samples, open_samples
from snn_deploy.data.feeding import checked_batches
from snn_deploy.deployment.approximation import Approximation
from snn_deploy.deployment.calibration import scanned
from snn_deploy.deployment.chain import Chain
from snn_deploy.deployment.loss import Loss, equal_predictions
from snn_deploy.deployment.model_check import FEWEST, Checked, ModelCheck, Verify
from snn_deploy.deployment.options import checked_request
from snn_deploy.deployment.preparation import Prepared, check_loss_on, measure_loss, prepare
from snn_deploy.engine.batching import samples_to_keep
from snn_deploy.files import atomic_output
from snn_deploy.integers import QuantisedLayer
from snn_deploy.messages.argument_types import type_checked
from snn_deploy.messages.diagnostics import collecting, warn
from snn_deploy.messages.errors import VerificationError
from snn_deploy.messages.progress import log
from snn_deploy.targets import Target

SCHEMA_VERSION = 1
FLOAT_SAMPLES = 32  # an artefact in integers may run in a slow simulator, and gets the fewest


@dataclass(frozen=True)
class Verification(Checked):
    """Every link has held. The rest is how the artefact, left to run freely, compares with the model."""

    spike_agreement: float | None
    prediction_agreement: float | None
    max_output_error: float


@dataclass(frozen=True)
class Export(Shown):
    """`details` is what the target has to add, such as the fit on a chip. An exact export has no `loss`."""

    target: str
    path: Path
    precision: str
    verification: Verification
    notes: tuple[str, ...]
    details: Mapping[str, Any]
    quantisation: tuple[QuantisedLayer, ...]
    approximation: Approximation | None
    loss: Loss | None = None
    warnings: tuple[str, ...] = ()

    _report = "export_report"

    def to_dict(self) -> dict[str, Any]:
        return {"schema_version": SCHEMA_VERSION} | asdict(self) | {"path": str(self.path)}


@type_checked
def export(
    graph: ir.Graph | nn.Module,
    data: Any,
    target: str,
    path: str | Path,
    *,
    precision: str | None = None,
    approximate: bool = False,
    verify: Verify = None,
    max_loss: float | None = None,
    calibration: Any = None,
    **options: Any,
) -> Export:
    """Write `graph` for a target: nir, onnx, c, loihi2 or netx. Samples chosen from `data` verify it.

    Raises `Refusal` for layers that the target cannot express, and `VerificationError` if the artefact does
    not compute what the model does, or loses more than `max_loss` points; `path` is then untouched.
    `verify` is a number of samples, or "all". Scales come from `calibration`, by default from `data`.
    `approximate` allows a reset to zero in place of a subtracting one, and a max pool behind its neurons.
    `options` are the target's own, named as its flags are, such as `streaming=True` for onnx.
    """
    refuse_hidden_options(target, export)
    request = checked_request(target, options, precision, approximate, max_loss)
    writer = request.target
    assert writer
    with collecting() as warnings:
        samples = open_samples(data)
        graph = graph_of(graph, samples)
        scales = None if calibration is None else open_samples(calibration)
        prepared = prepare(graph, samples, request, scales)
        if writer.stores_original:
            original = replace(prepared.exact, hints=counting_hints(graph, samples))
            prepared = replace(prepared, job=replace(prepared.job, original=original))
        model_check = ModelCheck(graph, verify, FEWEST if prepared.job.fixed else FLOAT_SAMPLES)
        try:
            with atomic_output(path) as draft:
                log.info("Checking the %s export", target)
                verifier = _Verifier(prepared, writer, target, model_check, samples)
                loss, approximation = measure_loss(prepared, max_loss)
                if scales is not None:
                    check_loss_on(prepared, samples, max_loss)
                written = writer.write(prepared.job, draft)
                verification = verifier.run(draft)
                measured = writer.measure(prepared.job, draft)
        except VerificationError as error:
            raise VerificationError(f"{error}\n{path} was not written.") from error
        for warning in (*written.warnings, *measured.warnings):
            warn(warning)
    return Export(
        target=target,
        path=Path(path),
        precision=prepared.precision,
        verification=verification,
        notes=(*written.notes, *measured.notes, *_for_the_host(prepared)),
        details={**written.details, **measured.details},
        quantisation=prepared.quantisation,
        approximation=approximation,
        loss=loss,
        warnings=tuple(dict.fromkeys((*graph.warnings, *warnings))),
    )


class _Verifier:
    """The links before the artefact are checked on the first batch before anything is written."""

    def __init__(
        self, prepared: Prepared, writer: Target, name: str, model_check: ModelCheck, samples: Samples
    ) -> None:
        self._prepared, self._writer, self._model_check = prepared, writer, model_check
        y = next(checked_batches(prepared.model, samples, 1)).y
        self._classifies = y is None or y.dtype.kind != "f"
        self._chain = Chain(prepared, writer.passes, f"{name} artefact")
        self._sent: deque[tuple[np.ndarray, ir.Trace]] = deque()
        batches = map(self._checked, _to_check(prepared.model, model_check, samples))
        self._batches = itertools.chain([next(batches)], batches)

    def _checked(self, batch: np.ndarray) -> np.ndarray:
        self._prepared.check_levels(batch)
        self._sent.append((batch, self._model_check.check(batch)))
        self._chain.check_forms(batch)
        return batch

    def run(self, draft: Path) -> Verification:
        expected, found, equal, compared = [], [], 0, 0
        with closing(self._writer.run(self._prepared.job, draft, self._batches, record=True)) as traces:
            for artefact in traces:
                batch, model = self._sent.popleft()
                self._chain.check_artefact(batch, artefact)
                expected.append(model.output)
                found.append(self._prepared.finished(artefact.output))
                for wanted, given in self._comparable(model, artefact):
                    equal += int(np.count_nonzero(given == wanted))
                    compared += wanted.size
        if self._sent or next(self._batches, None) is not None:
            raise VerificationError("the target did not run all the samples that it was given")
        outputs = np.concatenate(expected), np.concatenate(found)
        predictions = equal_predictions(self._prepared.model, *outputs) if self._classifies else None
        return Verification(
            **vars(self._model_check.result(self._chain.links)),
            spike_agreement=equal / compared if compared else None,
            prediction_agreement=predictions,
            max_output_error=float(np.abs(outputs[0] - outputs[1]).max()),
        )

    def _comparable(self, model: ir.Trace, artefact: ir.Trace) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The spikes of each layer that both recorded. A cell that gives real numbers has none."""
        for layer, spikes in model.spikes.items():
            given = artefact.spikes.get(layer)
            if given is not None and given.shape == spikes.shape and self._prepared.model.bounds[layer].whole:
                yield spikes, given


def _to_check(graph: ir.Graph, model_check: ModelCheck, samples: Samples) -> Iterable[np.ndarray]:
    if model_check.checks_all:
        return (batch.x for batch in checked_batches(graph, samples, samples_to_keep(graph, FLOAT_SAMPLES)))
    for batch in scanned(graph, samples):
        model_check.see(batch.x)
    return model_check.chosen()


def _for_the_host(prepared: Prepared) -> Iterator[str]:
    """What the host must do before the artefact runs, and after."""
    if (preprocessing := prepared.job.preprocessing) and (steps := preprocessing.instructions()):
        yield f"The artefact takes what the model takes. First: {'; '.join(steps)}."
    if work := prepared.job.host_readout:
        given = prepared.job.graph
        gives = (
            "each step's output"
            if given.readout is ir.Readout.STEPS
            else f"the {given.readout} over the steps"
        )
        start = f"From {gives}, of shape {given.readout_shape}"
        yield f"The host must finish the readout. {start}: {'; '.join(work)}."
