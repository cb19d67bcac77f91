"""`snn-deploy export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from snn_deploy.cli.data_options import DataOptions
from snn_deploy.cli.model_options import ModelOptions, load, output_path
from snn_deploy.cli.options import (
    Approximate,
    Calibration,
    Force,
    Json,
    MaxLoss,
    OwnPrecision,
    Verify,
    one_of,
    option,
)
from snn_deploy.cli.output import refuse_overwriting, show
from snn_deploy.plugins.options import files_among


def export(
    model: ModelOptions,
    data: DataOptions,
    target: Annotated[str, option("NAME", "c, verilog, onnx, nir, loihi2 or netx.", callback=one_of())],
    output: Annotated[
        Path | None,
        typer.Option(
            "-o",
            metavar="PATH",
            help="The file to write, or for c and loihi2 the folder. Without -o, --output means this.",
        ),
    ] = None,
    precision: OwnPrecision = None,
    approximate: Approximate = False,
    verify: Verify = None,
    max_loss: MaxLoss = None,
    calibration: Calibration = None,
    force: Force = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Write the network as C, Verilog, ONNX or NIR, or for Loihi.

    What is written is read back, run on some of the data, and compared with the model layer by layer. If
    it fails that check, nothing is written.

    \b
      snn-deploy export model.py:Net --weights best.pth --data test.npz --target c -o firmware
    """
    output, model = output_path(output, model, "give the file or folder to write, as -o PATH")
    refuse_overwriting([output], [*model.files, *data.files, calibration, *files_among(options)], force)

    from snn_deploy.api import exporting
    from snn_deploy.deployment.request import target_request
    from snn_deploy.report.deployment import export_report

    target_request(
        target, options, precision, max_loss=max_loss
    )  # a bad option fails before the slow capture
    result = exporting.export(
        *load(model, data),
        target,
        output,
        approximate=approximate,
        precision=precision,
        verify=verify,
        max_loss=max_loss,
        calibration=data.open(model.steps, calibration) if calibration else None,
        force=force,
        **options,
    )
    show(json, result.to_dict(), lambda: export_report(result))
