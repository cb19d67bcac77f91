"""`snn-deploy simulate`."""

from pathlib import Path
from typing import Annotated, Any

from snn_deploy.cli.data_options import DataOptions
from snn_deploy.cli.model_options import ModelOptions, load
from snn_deploy.cli.options import (
    Approximate,
    BatchSize,
    Calibration,
    Device,
    Force,
    Json,
    MaxLoss,
    OwnPrecision,
    UsageError,
    Verify,
    one_of,
    option,
)
from snn_deploy.cli.output import refuse_overwriting, show
from snn_deploy.plugins.options import files_among

ENGINES = ("reference", "stream")


def simulate(
    model: ModelOptions,
    data: DataOptions,
    backend: Annotated[
        str,
        option(
            "NAME",
            "reference or stream, the built-in engines; nir, onnx, c, verilog or netx, which export it and "
            "run the file; or lava, Intel's simulator.",
            callback=one_of(*ENGINES),
        ),
    ] = "reference",
    precision: OwnPrecision = None,
    save: Annotated[Path | None, option("FILE", "Write the outputs and predictions to an .npz file.")] = None,
    spikes: Annotated[int, option("N", "Also save the spike trains of the first N samples.", min=0)] = 0,
    plot: Annotated[
        Path | None, option("FILE", "Draw the first sample's spikes, as .png, .svg or .pdf.")
    ] = None,
    approximate: Approximate = False,
    verify: Verify = None,
    max_loss: MaxLoss = None,
    calibration: Calibration = None,
    batch_size: BatchSize = None,
    device: Device = "cpu",
    force: Force = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Run the network on data, and report its accuracy.

    Any back end but the float reference is also compared with that reference. To see what Loihi's integers
    cost on a whole test set:

    \b
      snn-deploy simulate model.py:Net --weights best.pth --data test.npz --precision fixed
    """
    if spikes and not save:
        raise UsageError("--spikes needs --save FILE, to put the spike trains in")
    refuse_overwriting([save, plot], [*model.files, *data.files, calibration, *files_among(options)], force)

    from snn_deploy.api import simulation
    from snn_deploy.data.distributed import rank
    from snn_deploy.deployment.request import backend_request
    from snn_deploy.messages.progress import log
    from snn_deploy.report import raster
    from snn_deploy.report.deployment import simulation_report

    # A bad option fails here, before the slow capture.
    backend_request(backend, options, precision, device, max_loss=max_loss)
    if plot:
        raster.check_picture_name(plot)
    result = simulation.simulate(
        *load(model, data),
        backend,
        precision=precision,
        spikes=spikes or int(plot is not None),
        batch_size=batch_size,
        device=device,
        approximate=approximate,
        verify=verify,
        max_loss=max_loss,
        calibration=data.open(model.steps, calibration) if calibration else None,
        **options,
    )
    if save and rank() == 0:
        result.save(save, force=force)
    if plot and rank() == 0:
        raster.write_raster(result.spikes, plot, force)
    show(json, result.to_dict(), lambda: simulation_report(result))
    for path in filter(None, (save, plot)):
        log.info("Wrote %s", path)
