"""`snn-deploy attack`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from snn_deploy.cli.data_options import DataOptions
from snn_deploy.cli.model_options import ModelOptions, load
from snn_deploy.cli.options import BatchSize, Device, Force, Json, ScalingData, number, one_of, option
from snn_deploy.cli.output import refuse_overwriting, show
from snn_deploy.plugins.options import files_among


def attack(
    model: ModelOptions,
    data: DataOptions,
    eps: Annotated[
        str, option("RADIUS", "The most that an input value may change, before --mean and --std.")
    ] = "8/255",
    attacks: Annotated[
        str | None,
        option(
            "NAMES",
            "Any of fgsm,pgd,apgd-ce,apgd-dlr,square. By default all. A name may carry its own "
            "iterations: pgd-10,pgd-50.",
        ),
    ] = None,
    gradients: Annotated[
        str, option("NAMES", "How gradients pass through spikes. Each gradient attack runs once with each.")
    ] = "surrogate,rate",
    precision: Annotated[
        Literal["float", "fixed"], option(None, "fixed attacks the network as rounded to integers.")
    ] = "float",
    target: Annotated[
        str | None,
        option(
            "NAME", "With --precision fixed, whose integers: loihi2 (the default) or c.", callback=one_of()
        ),
    ] = None,
    calibration: ScalingData = None,
    iterations: Annotated[int, option("N", "The steps of pgd, apgd-ce and apgd-dlr.", min=1)] = 50,
    queries: Annotated[int, option("N", "The inputs that square may try for each sample.", min=1)] = 1000,
    transfer: Annotated[
        bool | None,
        option(None, "Measure how an attack on one time step moves the others. By default, up to 16 steps."),
    ] = None,
    transfer_metric: Annotated[
        Literal["kl", "l2"], option(None, "The distance between predictions that --transfer measures.")
    ] = "kl",
    valid_range: Annotated[
        tuple[float, float] | None,
        typer.Option(
            "--range",
            metavar="LOW HIGH",
            help="The bounds of a valid input. By default 0 1 for images, and 0 inf for events.",
        ),
    ] = None,
    html: Annotated[Path | None, option("FILE", "Write a report as one self-contained page.")] = None,
    batch_size: BatchSize = None,
    device: Device = "cpu",
    force: Force = False,
    json: Json = False,
    **options: Any,
) -> None:
    """Measure accuracy and energy under adversarial attacks.

    The data needs class labels. A sample counts as robust only if it survives every attack.

    \b
      snn-deploy attack model.py:Net --weights best.pth --data test.npz --limit 1000 --eps 8/255
    """
    refuse_overwriting([html], [*model.files, *data.files, calibration, *files_among(options)], force)
    radius = number(eps, "--eps")
    mean, std = data.normalisation()

    from snn_deploy.api import attacking
    from snn_deploy.data.distributed import rank
    from snn_deploy.messages.progress import log
    from snn_deploy.report.attack import attack_report, write_attack_page

    graph, samples = load(model, data)
    result = attacking.attack(
        graph,
        data.unnormalised().open(model.steps) if mean or std else samples,
        eps=radius,
        attacks=attacks,
        gradients=gradients,
        precision=precision,
        iterations=iterations,
        queries=queries,
        transfer=transfer,
        valid_range=valid_range,
        mean=mean,
        std=std,
        batch_size=batch_size,
        seed=model.seed,
        device=device,
        target=target,
        calibration=data.unnormalised().open(model.steps, calibration) if calibration else None,
        transfer_metric=transfer_metric,
        **options,
    )
    result = replace(result, model=model.model, checkpoint=model.checkpoint, data=data.data)
    # The figures first: they may have taken hours, and the page can fail to be written.
    show(json, result.to_dict(), lambda: attack_report(result))
    if html and rank() == 0:
        write_attack_page(result, html, force)
        log.info("Wrote %s", html)
