"""`snn-deploy profile`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from snn_deploy.cli.data_options import DataOptions
from snn_deploy.cli.model_options import ModelOptions, load
from snn_deploy.cli.options import BatchSize, Device, Json
from snn_deploy.cli.output import refuse_overwriting, show


def profile(
    model: ModelOptions,
    data: DataOptions,
    convention: Annotated[
        Literal["events", "paper", "neurobench"], typer.Option(help="The counting rule to break down.")
    ] = "events",
    tech: Annotated[
        str,
        typer.Option(help="A TOML cost table, or 45nm-fp32, -fp16, -int32, -int8, -memory, rolls or loihi1."),
    ] = "45nm-fp32",
    csv: Annotated[Path | None, typer.Option(help="Write one row for each layer.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write a self-contained report.")] = None,
    compare: Annotated[
        Path | None, typer.Option(help="Show the change from an earlier run's --json output.")
    ] = None,
    batch_size: BatchSize = None,
    device: Device = "cpu",
    json: Json = False,
) -> None:
    """Count operations and spikes, and estimate energy."""
    refuse_overwriting([csv, html], [*model.files, *data.files, tech, compare])

    from snn_deploy.api import profiling
    from snn_deploy.distributed import rank
    from snn_deploy.progress import log
    from snn_deploy.report import comparison, terminal
    from snn_deploy.report.html import write_profile_page
    from snn_deploy.report.spreadsheet import write_profile_csv

    table = profiling.cost_table(tech)
    earlier = comparison.read_earlier(compare) if compare else None
    graph, samples = load(model, data)
    result = profiling.profile(
        graph, samples, convention=convention, tech=table, batch_size=batch_size, device=device
    )
    change = comparison.compare(earlier, result) if earlier else None
    for path, write in ((csv, write_profile_csv), (html, write_profile_page)):
        if path and rank() == 0:
            write(result, path)
            log.info("Wrote %s", path)
    printed = result.to_dict() | ({"comparison": asdict(change)} if change else {})
    show(json, printed, lambda: terminal.profile_report(result, change))
