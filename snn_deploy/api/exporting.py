"""Write an artefact, run it, and put it in place only if it is the network that was trained."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from torch import nn

from snn_deploy import ir
from snn_deploy.api.arguments import prepared_for, refuse_hidden_options
from snn_deploy.api.profiling import counting_hints
from snn_deploy.data import open_samples
from snn_deploy.data.classes import Classes
from snn_deploy.data.scoring import Predict
from snn_deploy.deployment.approximation import Approximation
from snn_deploy.deployment.driver import Verification, exported
from snn_deploy.deployment.loss import USUAL_LIMIT, Loss
from snn_deploy.deployment.model_check import Verify
from snn_deploy.deployment.preparation import Prepared
from snn_deploy.deployment.request import target_request
from snn_deploy.deployment.streaming import checked_stream, told_of_stream
from snn_deploy.engine.torch_settings import torch_defaults
from snn_deploy.files import atomic_output, check_output
from snn_deploy.integers import QuantisedLayer
from snn_deploy.messages.diagnostics import collecting, warn
from snn_deploy.messages.errors import VerificationError
from snn_deploy.messages.keywords import public
from snn_deploy.messages.progress import log
from snn_deploy.messages.showing import Shown
from snn_deploy.messages.validation import type_checked
from snn_deploy.plugins.options import files_among
from snn_deploy.reading import Reading
from snn_deploy.targets import Written

SCHEMA_VERSION = 1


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
    reading: Reading | None = None

    def to_dict(self) -> dict[str, Any]:
        return {"schema_version": SCHEMA_VERSION} | asdict(self) | {"path": str(self.path)}


@public
@torch_defaults()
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
    classes: Classes = None,
    predict: Predict | str | None = None,
    force: bool = False,
    **options: Any,
) -> Export:
    """Write `graph` for a target: nir, onnx, c, verilog, loihi2 or netx. Samples from `data` verify it.

    Raises `Refusal` for layers that the target cannot express, and `VerificationError` if the artefact does
    not compute what the model does, or loses more than `max_loss` points; `path` is then untouched. That
    limit is 5 unless it is given, and `math.inf` lifts it. `classes` and `predict` are as for `simulate`.
    `verify` is a number of samples, or "all". Scales come from `calibration`, by default from `data`.
    `approximate` allows a reset to zero in place of a subtracting one, and a max pool behind its neurons.
    `force` also replaces a file that snn-deploy did not write, but never an input.
    `options` are the target's own, named as its flags are, such as `streaming=True` for onnx.
    """
    refuse_hidden_options(target, export)
    request = target_request(
        target, options, precision, approximate=approximate, verify=verify, max_loss=max_loss
    )
    if max_loss is None:
        request = replace(request, max_loss=USUAL_LIMIT, limited_by_default=True)
    check_output(path, [data, calibration, predict, *files_among(vars(request.runner))], force=force)
    with collecting() as warnings:
        samples = open_samples(data, classes=classes, predict=predict)
        prepared = prepared_for(request, graph, samples, calibration, scored=False)
        if request.runner.stores_original:
            original = replace(prepared.exact, hints=counting_hints(prepared.model, prepared.samples))
            prepared = replace(prepared, job=replace(prepared.job, original=original))
        if request.runner.stepped:
            checked = checked_stream(prepared.model, prepared.job)
            prepared = replace(prepared, job=replace(prepared.job, checked_stream=checked))
        try:
            with atomic_output(path, force) as draft:
                log.info("Checking the %s export", target)
                verification, verdict, written, measured = exported(prepared, draft)
        except VerificationError as error:
            raise VerificationError(f"{error}\n{path} was not written.") from error
        stream = told_of_stream(prepared.job) if request.runner.stepped else Written()
        for warning in (*written.warnings, *measured.warnings, *stream.warnings):
            warn(warning)
    return Export(
        target=target,
        path=Path(path),
        precision=request.precision,
        verification=verification,
        notes=(*prepared.caveats, *written.notes, *measured.notes, *stream.notes, *_for_the_host(prepared)),
        details={**written.details, **measured.details, **stream.details},
        quantisation=prepared.quantisation,
        approximation=verdict.approximation,
        loss=verdict.loss,
        reading=prepared.scoring.within(prepared.model.reading),
        warnings=tuple(dict.fromkeys((*prepared.model.warnings, *warnings))),
    )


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
