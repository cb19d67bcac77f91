"""`snn-deploy export`."""

from pathlib import Path
from typing import Annotated

import typer

from snn_deploy.cli.data_options import DataOptions
from snn_deploy.cli.model_options import ModelOptions, load
from snn_deploy.cli.options import Approximate, Json, one_of
from snn_deploy.cli.output import refuse_overwriting, show


def export(
    model: ModelOptions,
    data: DataOptions,
    target: Annotated[str, typer.Option(help="nir, onnx, loihi2 or netx.", callback=one_of())],
    output: Annotated[Path, typer.Option("--output", "-o", help="The file, or for loihi2 the folder.")],
    streaming: Annotated[
        bool, typer.Option("--streaming", help="ONNX: one time step, with the state as ports.")
    ] = False,
    chip: Annotated[Path | None, typer.Option(help="loihi2: a TOML chip description for the fit.")] = None,
    approximate: Approximate = False,
    json: Json = False,
) -> None:
    """Write the network for a target, after checking that what is written computes the same."""
    refuse_overwriting([output], [*model.files, *data.files, chip])

    from snn_deploy.api import exporting
    from snn_deploy.report.deployment import export_report
    from snn_deploy.targets import load_target

    dt = model.dt if "dt" in load_target(target).options else None  # it may be meant for reading MODEL
    result = exporting.export(
        *load(model, data), target, output, streaming=streaming, approximate=approximate, chip=chip, dt=dt
    )
    show(json, result.to_dict(), lambda: export_report(result))
