"""`snn-deploy tune`."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from snn_deploy.cli.data_options import DataOptions
from snn_deploy.cli.model_options import ModelOptions, output_path
from snn_deploy.cli.options import (
    Convention,
    Device,
    Force,
    Json,
    StaticLayers,
    Tech,
    UsageError,
    number,
    one_of,
    option,
)
from snn_deploy.cli.output import refuse_overwriting, show
from snn_deploy.cli.target_options import TargetCommand
from snn_deploy.plugins.options import files_among

if TYPE_CHECKING:
    from snn_deploy.tuning.result import Tuning

BUDGET, TRAINING = "Budget", "Training"
CHARTS = (
    "accuracy_against_energy",
    "accuracy_against_flash",
    "accuracy_against_instructions",
    "accuracy_by_update",
    "savings_by_layer",
)  # what --figures may write


class TuneCommand(TargetCommand):
    also_ours = ("bits",)  # tuned weights lie on their grid already


@dataclass(frozen=True, kw_only=True)
class BudgetOptions:
    energy: Annotated[
        str | None,
        option("SIZE", "Energy a sample: a size, as 250nJ, or a share of today's, as 0.3x.", BUDGET),
    ] = None
    flash: Annotated[
        str | None, option("SIZE", "Flash, as 16KB (16,000 bytes), 16KiB or 0.5x. By default of c.", BUDGET)
    ] = None
    instructions: Annotated[
        str | None, option("SIZE", "Instructions a sample, as 1.2M or 0.5x. By default of c.", BUDGET)
    ] = None
    bits: Annotated[int | None, option("N", "The most bits of a weight, 2 to 8.", BUDGET, min=2, max=8)] = (
        None
    )
    target: Annotated[
        str | None,
        option(
            "NAME",
            "Tune for this target's integers. With no other budget, win back what they lose.",
            BUDGET,
            callback=one_of(),
        ),
    ] = None
    max_loss: Annotated[
        float | None,
        option(
            "POINTS",
            "Exit 3 and write no weights if the budget costs more points of accuracy. By default 2.",
            BUDGET,
            min=0,
        ),
    ] = None
    convention: Convention = None
    static_layers: StaticLayers = None
    tech: Tech = "45nm-fp32"


def tune(
    model: ModelOptions,
    data: DataOptions,
    budget: BudgetOptions,
    output: Annotated[
        Path | None,
        typer.Option(
            "-o",
            metavar="FILE",
            help="The weights to write: .safetensors or .pt. Without -o, --output means this.",
        ),
    ] = None,
    test_data: Annotated[
        str | None, option("DATA", "Report the figures on this data. It takes no part in any choice.")
    ] = None,
    method: Annotated[
        Literal["distil", "rte"], option(None, "rte also trains against attacks, and is slower.", TRAINING)
    ] = "distil",
    eps: Annotated[
        str | None,
        option("RADIUS", "The most that rte's attack changes a value. By default 8/255.", TRAINING),
    ] = None,
    epochs: Annotated[
        int | None,
        option("N", "Passes over the data. By default enough for 2,000 updates, up to 100.", TRAINING, min=1),
    ] = None,
    batch_size: Annotated[
        int | None,
        option("N", "Samples in a batch, over all processes. By default up to 64 each.", TRAINING, min=2),
    ] = None,
    lr: Annotated[
        float | None,
        option(
            "RATE", "The first step, as a share of a weight's size. By default it suits the budget.", TRAINING
        ),
    ] = None,
    resume: Annotated[
        bool,
        typer.Option(
            "--resume", help="Continue an interrupted run of the same command.", rich_help_panel=TRAINING
        ),
    ] = False,
    device: Device = "cpu",
    html: Annotated[Path | None, typer.Option(help="Write a self-contained report.")] = None,
    figures: Annotated[Path | None, typer.Option(help="Write the charts into this folder, as PDF.")] = None,
    force: Force = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Make the model cheaper, to fit a budget.

    A copy learns from the original on --data, with fewer spikes, fewer weights and fewer bits. The result is
    new weights for the same class. --set changes the copy alone, so --set T=2 teaches it to need two steps.

    \b
      snn-deploy tune model.py:Net --weights best.pth --data train.npz --energy 0.25x -o small.safetensors
    """
    output, model = output_path(output, model, "give the file for the new weights, as -o small.safetensors")
    if not (
        budget.energy or budget.flash or budget.instructions or budget.bits or budget.target or model.set
    ):
        raise UsageError("give a budget: --energy, --flash, --instructions or --bits; or --target or --set")
    if figures and figures.exists() and not figures.is_dir():
        raise typer.BadParameter(f"{figures} is a file; give a folder", param_hint="--figures")
    charts = [figures / f"{name}.pdf" for name in CHARTS] if figures else []
    inputs = [*model.files, *data.files, test_data, budget.tech, *files_among(options)]
    refuse_overwriting([output, html, *charts], inputs, force, weights=output)

    from snn_deploy.api import tuning
    from snn_deploy.frontends.readers import reader_of
    from snn_deploy.report.tuning import tuning_report
    from snn_deploy.tuning.result import BudgetMissed

    if reader_of(Path(model.model).suffix.lower()):
        raise UsageError(
            f"{model.model} holds no PyTorch model to train; give the model that it was made from"
        )
    module = replace(model, set=None).build()
    is_checkpoint = model.checkpoint == model.model  # its file also says how the data is read
    try:
        result = tuning.tune(
            model.model if is_checkpoint else module,
            data.open(model.steps),
            output,
            **asdict(budget),
            settings=model.set or (),
            test_data=None if test_data is None else data.open(model.steps, test_data),
            method=method,
            eps=None if eps is None else number(eps, "--eps"),
            epochs=epochs,
            batch_size=batch_size,
            lr=lr,
            device=device,
            resume=resume,
            force=force,
            steps=model.steps,
            layout=model.layout,
            temporal=data.temporal,
            input_kind=model.input_kind,
            seed=model.seed,
            output=model.pick,
            call=model.call or (),
            **options,
        )
    except BudgetMissed as missed:
        reached = missed.result
        _write_charts(reached, html, figures, force)
        if not json:
            show(False, {}, lambda: tuning_report(reached))
        raise
    _write_charts(result, html, figures, force)
    show(json, result.to_dict(), lambda: tuning_report(result))


def _write_charts(result: "Tuning", html: Path | None, figures: Path | None, force: bool) -> None:
    from snn_deploy.data.distributed import rank
    from snn_deploy.messages.progress import log
    from snn_deploy.report.tuning import write_tuning_figures, write_tuning_page

    for path, write in ((html, write_tuning_page), (figures, write_tuning_figures)):
        if path and rank() == 0:
            write(result, path, force)
            log.info("Wrote %s", path)
