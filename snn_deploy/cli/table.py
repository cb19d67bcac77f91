"""`snn-deploy table`."""

import os
from glob import glob
from pathlib import Path
from typing import Annotated, Literal

import typer

from snn_deploy.cli.options import Force, Json, option
from snn_deploy.cli.output import print_text, show
from snn_deploy.messages.progress import log


def table(
    runs: Annotated[
        list[str],
        typer.Argument(
            help="Outputs of profile --json or attack --json. Each is a row, named as its file. "
            "NAME=a.json,b.json or 'NAME=runs/*.json' is one row, as mean and deviation."
        ),
    ],
    format: Annotated[Literal["markdown", "latex", "csv"], typer.Option(help="What to print.")] = "markdown",
    columns: Annotated[
        str | None, option("NAMES", "These columns, in this order, as accuracy,energy_j,pgd-10,worst_case.")
    ] = None,
    convention: Annotated[
        Literal["events", "sop", "paper", "neurobench"] | None,
        typer.Option(help="The counting rule for all runs; by default each run's own."),
    ] = None,
    layers: Annotated[
        bool | None,
        typer.Option(
            "--layers/--no-layers", help="The energy by layer. CSV holds one table: by default, the runs."
        ),
    ] = None,
    figures: Annotated[Path | None, option("DIR", "Write charts that compare the runs, as PDF.")] = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Compare profiles and attacks in the tables and figures of a paper.

    \b
      snn-deploy table plain=p0.json,p1.json shift=s0.json,s1.json --format latex --figures figures
    """
    from snn_deploy.report import tables

    parsed = [_name_and_files(run) for run in runs]
    unnamed = [files[0] for name, files in parsed if name is None]
    names = iter(tables.named_by_file(unnamed, [name for name, _ in parsed if name is not None]))
    rows: dict[str, list[str]] = {}
    for name, files in parsed:  # a shell makes a=0.json a=1.json of a={0,1}.json
        rows.setdefault(next(names) if name is None else name, []).extend(files)
    result = tables.table(
        rows,
        format=format,
        columns=columns,
        convention=convention,
        layers=layers,
        figures=figures,
        force=force,
    )
    for path in result.figures:
        log.info("Wrote %s", path)
    if json:
        show(True, result.to_dict(), lambda: result.text)
    else:
        print_text(result.text)


def _name_and_files(argument: str) -> tuple[str | None, list[str]]:
    """Names and files may both hold "=", so a name ends at the first one that files follow."""
    if "=" not in argument or os.path.exists(argument):  # noqa: PTH110 (never raises)
        return None, [argument]
    cuts = [index for index, sign in enumerate(argument) if sign == "=" and index > 0]
    splits = [(argument[:cut], _files(argument[cut + 1 :])) for cut in cuts]
    whole = (split for split in splits if all(map(os.path.exists, split[1])))
    begun = (split for split in splits if any(map(os.path.exists, split[1])))
    return next(whole, None) or next(begun, (None, [argument]))


def _files(text: str) -> list[str]:
    """A pattern that matches nothing stays, so that reading it fails by its name."""
    if os.path.exists(text):  # noqa: PTH110
        return [text]
    parts = [os.path.expanduser(part.strip()) for part in text.split(",") if part.strip()]  # noqa: PTH111
    found = ([part] if os.path.exists(part) else sorted(glob(part)) or [part] for part in parts)  # noqa: PTH110, PTH207
    return [file for files in found for file in files] or [text]
