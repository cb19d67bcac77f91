"""`snn-deploy attack`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

import typer

from snn_deploy.cli.data_options import DataOptions
from snn_deploy.cli.model_options import ModelOptions, load
from snn_deploy.cli.options import BatchSize, Device, Json, number
from snn_deploy.cli.output import refuse_overwriting, show


def attack(
    model: ModelOptions,
    data: DataOptions,
    eps: Annotated[str, typer.Option(help="The L-infinity radius, before --mean and --std.")] = "8/255",
    attacks: Annotated[
        str | None, typer.Option(help="Any of fgsm,pgd,apgd-ce,apgd-dlr,square; all by default.")
    ] = None,
    gradients: Annotated[str, typer.Option(help="Each gradient attack runs with each.")] = "surrogate,rate",
    precision: Annotated[
        Literal["float", "fixed"], typer.Option(help="fixed judges the integers of --target.")
    ] = "float",
    target: Annotated[
        str | None,
        typer.Option(help="With --precision fixed, a target that has integers; loihi2 by default."),
    ] = None,
    iterations: Annotated[int, typer.Option(min=1, help="Of PGD and AutoPGD.")] = 50,
    queries: Annotated[int, typer.Option(min=1, help="Of Square, for each sample.")] = 1000,
    transfer: Annotated[
        bool | None, typer.Option(help="The transferability matrix; by default, up to 16 steps get one.")
    ] = None,
    transfer_metric: Annotated[
        Literal["kl", "l2"], typer.Option(help="The distance between predictions in that matrix.")
    ] = "kl",
    valid_range: Annotated[
        tuple[float, float] | None,
        typer.Option("--range", help="Lowest and highest valid input: 0 1 for images, 0 inf for events."),
    ] = None,
    html: Annotated[Path | None, typer.Option(help="Write a self-contained report.")] = None,
    batch_size: BatchSize = None,
    device: Device = "cpu",
    json: Json = False,
) -> None:
    """Measure accuracy and energy under adversarial attacks."""
    refuse_overwriting([html], [*model.files, *data.files])
    radius = number(eps)
    mean, std = (None if text is None else [*map(number, text.split(","))] for text in (data.mean, data.std))

    from snn_deploy.api import attacking
    from snn_deploy.distributed import rank
    from snn_deploy.progress import log
    from snn_deploy.report.attack import attack_report, write_attack_page

    graph, samples = load(model, data)
    result = attacking.attack(
        graph,
        replace(data, mean=None, std=None).open(model.steps) if mean or std else samples,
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
        transfer_metric=transfer_metric,
    )
    # The figures first: they may have taken hours, and the page can fail to be written.
    show(json, result.to_dict(), lambda: attack_report(result))
    if html and rank() == 0:
        write_attack_page(result, html)
        log.info("Wrote %s", html)
