"""`snn-deploy simulate`."""

from pathlib import Path
from typing import Annotated

import typer

from snn_deploy.cli.data_options import DataOptions
from snn_deploy.cli.model_options import ModelOptions, load
from snn_deploy.cli.options import (
    Approximate,
    BatchSize,
    Calibration,
    Device,
    Json,
    MaxLoss,
    OwnPrecision,
    Verify,
    one_of,
)
from snn_deploy.cli.output import refuse_overwriting, show


def simulate(
    model: ModelOptions,
    data: DataOptions,
    backend: Annotated[
        str,
        typer.Option(
            help="reference, stream, nir, onnx, c, lava or netx.", callback=one_of("reference", "stream")
        ),
    ] = "reference",
    precision: OwnPrecision = None,
    save: Annotated[Path | None, typer.Option(help="Write the outputs to an .npz file.")] = None,
    spikes: Annotated[
        int, typer.Option(min=0, help="Also save the spike trains of the first N samples.")
    ] = 0,
    plot: Annotated[
        Path | None, typer.Option(help="Draw the first sample's spikes: .png, .svg or .pdf.")
    ] = None,
    stock: Annotated[bool, typer.Option("--stock", help="Use only Lava's own process models.")] = False,
    approximate: Approximate = False,
    verify: Verify = None,
    max_loss: MaxLoss = None,
    calibration: Calibration = None,
    batch_size: BatchSize = None,
    device: Device = "cpu",
    json: Json = False,
) -> None:
    """Run the network on data, on our engine, from an exported file, or in Lava."""
    if spikes and not save:
        raise typer.BadParameter("give --save too, for the file to put them in", param_hint="--spikes")
    refuse_overwriting([save, plot], [*model.files, *data.files, calibration])

    from snn_deploy.api import simulation
    from snn_deploy.distributed import rank
    from snn_deploy.report import raster
    from snn_deploy.report.deployment import simulation_report

    if plot:
        raster.check_picture_name(plot)
    result = simulation.simulate(
        *load(model, data),
        backend,
        precision=precision,
        spikes=spikes or int(plot is not None),
        batch_size=batch_size,
        device=device,
        stock=stock,
        approximate=approximate,
        verify=verify,
        max_loss=max_loss,
        calibration=data.open(model.steps, calibration) if calibration else None,
    )
    if save and rank() == 0:
        result.save(save)
    if plot and rank() == 0:
        raster.write_raster(result.spikes, plot)
    show(json, result.to_dict(), lambda: simulation_report(result))
