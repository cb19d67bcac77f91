"""Run a graph over data, on our engines or through a target."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from snn_deploy import ir
from snn_deploy.api.arguments import prepared_for, refuse_hidden_options
from snn_deploy.data import open_samples
from snn_deploy.data.classes import Classes
from snn_deploy.data.scoring import Predict
from snn_deploy.deployment.approximation import Approximation
from snn_deploy.deployment.driver import simulated
from snn_deploy.deployment.loss import Loss
from snn_deploy.deployment.model_check import Checked, Verify
from snn_deploy.deployment.request import backend_request
from snn_deploy.engine.torch_settings import torch_defaults
from snn_deploy.files import atomic_output
from snn_deploy.integers import QuantisedLayer
from snn_deploy.messages.diagnostics import collecting
from snn_deploy.messages.keywords import public
from snn_deploy.messages.showing import Shown
from snn_deploy.messages.validation import type_checked
from snn_deploy.plugins.registry import target_names
from snn_deploy.reading import Reading

SCHEMA_VERSION = 1
_RUN_STORED_INTEGERS = ("reference", "lava")  # by default; their float is only near such a network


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
    reading: Reading | None = None
    notes: tuple[str, ...] = ()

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
            "reading": asdict(self.reading) if self.reading else None,
            "notes": list(self.notes),
            "warnings": list(self.warnings),
            "quantisation": [asdict(layer) for layer in self.quantisation],
            "approximation": asdict(self.approximation) if self.approximation else None,
        }

    def save(self, path: str | Path, *, force: bool = False) -> None:
        """An .npz file of `output`, `predictions` and `spikes/<layer>`. `force` is as for `export`."""
        arrays: dict[str, Any] = {f"spikes/{name}": spikes for name, spikes in self.spikes.items()}
        arrays |= {"schema_version": SCHEMA_VERSION, "output": self.output, "predictions": self.predictions}
        with atomic_output(path, force) as draft, draft.open("wb") as file:
            np.savez_compressed(file, **arrays)


@public
@torch_defaults()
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
    classes: Classes = None,
    predict: Predict | str | None = None,
    **options: Any,
) -> Simulation:
    """Run `graph` on `data` with a back end: reference, stream, nir, onnx, c, verilog, lava, loihi2 or netx.

    `precision` is "float" or "fixed": the back end's own integers, or Loihi's. The spike trains of the first
    `spikes` samples are kept. `approximate`, `verify`, `max_loss`, `calibration` and the target's `options`
    are as for `export`, but no loss is too large by default. `classes` numbers the classes that the data
    knows by name: "text", "number", or their names in the order of the model's outputs. `predict` is a
    function from the output, sample axis first, to class scores. Under torchrun each rank takes a share,
    and all return the whole result.
    """
    if backend in target_names():
        refuse_hidden_options(backend, simulate)
    if (
        precision is None
        and backend in _RUN_STORED_INTEGERS
        and isinstance(graph, ir.Graph)
        and graph.stores_integers
    ):
        precision = "fixed"
    checks = {"approximate": approximate, "verify": verify, "max_loss": max_loss}
    request = backend_request(backend, options, precision, device, **checks)
    with collecting() as warnings:
        samples = open_samples(data, classes=classes, predict=predict)
        prepared = prepared_for(request, graph, samples, calibration, scored=True)
        verification, verdict, outputs, whole = simulated(prepared, batch_size, spikes)
    graph, scoring = prepared.model, prepared.scoring
    return Simulation(
        backend=backend,
        precision=request.precision,
        timesteps=graph.steps,
        accuracy=whole.after.accuracy,
        agreement=whole.agreement,
        reference_accuracy=whole.before.accuracy,
        quantisation=prepared.quantisation,
        approximation=verdict.approximation,
        output=outputs.output,
        predictions=scoring.predictions(outputs.output) if scoring.classifies else np.empty(0, np.int64),
        spikes=outputs.spikes,
        verification=verification,
        mse=whole.after.mse,
        r2=whole.after.r2,
        reference_mse=whole.before.mse,
        reference_r2=whole.before.r2,
        loss=verdict.loss,
        notes=prepared.caveats,
        reading=scoring.within(graph.reading),
        warnings=tuple(dict.fromkeys((*graph.warnings, *warnings))),
    )
