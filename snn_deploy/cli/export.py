"""`snn-deploy export`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from snn_deploy.cli.data_options import DataOptions
from snn_deploy.cli.model_options import ModelOptions, load
from snn_deploy.cli.options import Approximate, Calibration, Json, MaxLoss, OwnPrecision, Verify, one_of
from snn_deploy.cli.output import refuse_overwriting, show


def export(
    model: ModelOptions,
    data: DataOptions,
    target: Annotated[str, typer.Option(help="nir, onnx, c, loihi2 or netx.", callback=one_of())],
    output: Annotated[
        Path | None,
        typer.Option("-o", help="The file, or for c and loihi2 the folder. Without -o, --output names it."),
    ] = None,
    precision: OwnPrecision = None,
    streaming: Annotated[
        bool, typer.Option("--streaming", help="ONNX: one time step, with the state as ports.")
    ] = False,
    chip: Annotated[Path | None, typer.Option(help="loihi2: a TOML chip description for the fit.")] = None,
    name: Annotated[
        str | None, typer.Option(help="c: the prefix of files and names; snn by default.")
    ] = None,
    approximate: Approximate = False,
    verify: Verify = None,
    max_loss: MaxLoss = None,
    calibration: Calibration = None,
    json: Json = False,
) -> None:
    """Write the network for a target, after checking that what is written computes the same."""
    if output is None:
        if model.pick is None:
            raise typer.BadParameter("give the file or folder to write", param_hint="-o")
        output, model = Path(model.pick), replace(model, pick=None)
    refuse_overwriting([output], [*model.files, *data.files, chip, calibration])

    from snn_deploy.api import exporting
    from snn_deploy.report.deployment import export_report
    from snn_deploy.targets import load_target

    dt = model.dt if "dt" in load_target(target).options else None  # it may be meant for reading MODEL
    result = exporting.export(
        *load(model, data),
        target,
        output,
        streaming=streaming,
        approximate=approximate,
        chip=chip,
        dt=dt,
        precision=precision,
        name=name,
        verify=verify,
        max_loss=max_loss,
        calibration=data.open(model.steps, calibration) if calibration else None,
    )
    show(json, result.to_dict(), lambda: export_report(result))
