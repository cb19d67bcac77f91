"""`snn-deploy table`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from snn_deploy.cli.options import Json
from snn_deploy.cli.output import print_text, show, show_warnings


def table(
    runs: Annotated[
        list[Path], typer.Argument(help="Outputs of profile --json; each is a row, named as its file.")
    ],
    format: Annotated[Literal["markdown", "latex", "csv"], typer.Option(help="What to print.")] = "markdown",
    convention: Annotated[
        Literal["events", "paper", "neurobench"] | None,
        typer.Option(help="The rule of the totals; by default each run's own."),
    ] = None,
    layers: Annotated[
        bool | None,
        typer.Option(
            "--layers/--no-layers", help="The energy by layer. CSV holds one table: by default, the runs."
        ),
    ] = None,
    json: Json = False,
) -> None:
    """Join profiles into a table for a paper."""
    from snn_deploy.ir import Names
    from snn_deploy.report import markup
    from snn_deploy.report import runs as tables
    from snn_deploy.report.stored import read_profile

    names, distinct = Names(), len({path.stem for path in runs}) == len(runs)
    stored = {
        names.fresh(path.stem if distinct else str(path)): read_profile(path, "make a table of")
        for path in runs
    }
    exact = format == "csv"
    grids = [] if exact and layers else [tables.run_grid(stored, convention, exact)]
    if by_layer := layers or (layers is None and not exact):
        grids.append(tables.layer_grid(stored, exact))
    write = {"markdown": markup.as_markdown, "latex": markup.as_latex, "csv": markup.as_csv}[format]
    text, warnings = "\n".join(map(write, grids)), list(tables.doubts(stored, convention, by_layer))
    if json:
        show(True, {"schema_version": 1, "format": format, "text": text, "warnings": warnings}, lambda: text)
    else:
        print_text(text)
        show_warnings(warnings)
