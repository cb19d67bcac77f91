"""From results and their files to the tables and figures of a paper."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from snn_deploy.files import check_output
from snn_deploy.ir import Names
from snn_deploy.messages.diagnostics import collecting, warn
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.keywords import public
from snn_deploy.messages.validation import described, type_checked
from snn_deploy.profiler.result import Profile
from snn_deploy.report import markup, run_charts
from snn_deploy.report.charts import write_pdf
from snn_deploy.report.groups import RunGroup, doubts, grouped
from snn_deploy.report.runs import layer_grids, run_grids
from snn_deploy.report.stored import StoredRun, as_stored, read_run
from snn_deploy.robustness.findings import Robustness

SCHEMA_VERSION = 1
WRITERS = {"markdown": markup.as_markdown, "latex": markup.as_latex, "csv": markup.as_csv}

Result = Profile | Robustness | str | Path


@dataclass(frozen=True)
class Tables:
    """`text` holds the tables, and `figures` the files that were written."""

    format: str
    text: str
    figures: tuple[Path, ...]
    warnings: tuple[str, ...]

    def __str__(self) -> str:
        return self.text

    def to_dict(self) -> dict[str, Any]:
        listed = {"figures": list(map(str, self.figures)), "warnings": list(self.warnings)}
        return {"schema_version": SCHEMA_VERSION, "format": self.format, "text": self.text, **listed}


@public
@type_checked
def table(
    runs: Mapping[str, Result | Sequence[Result]] | Sequence[str | Path],
    *,
    format: Literal["markdown", "latex", "csv"] = "markdown",
    columns: Sequence[str] | None = None,
    convention: str | None = None,
    layers: bool | None = None,
    figures: str | Path | None = None,
    force: bool = False,
) -> Tables:
    """Compare results of `profile` and `attack`, or files of their JSON.

        table({"plain": [seed_0, seed_1], "shift": "shift.json"}, columns=["accuracy", "energy_j"])

    `runs` maps the name of a row to its result, or to several, which give their mean and deviation. In a
    list of files, each is a row. `convention` puts every profile under one rule. `layers` adds the energy
    by layer, or in CSV takes the place of the runs. `figures` is a folder for the charts, as PDF.
    """
    if format not in WRITERS:
        raise DeployError(f"there is no format {format!r}; choose from {', '.join(WRITERS)}")
    rows = _rows(runs)
    groups = grouped({name: _read(name, results) for name, results in rows.items()}, convention)
    exact = format == "csv"
    by_layer = not exact if layers is None else bool(layers)
    chosen = columns.split(",") if isinstance(columns, str) else columns
    grids = [] if exact and by_layer else run_grids(groups, chosen, exact)
    grids += layer_grids(groups, exact) if by_layer else []
    if not grids:
        raise DeployError(
            "these runs hold no energy by layer; give profiles, under a convention that they hold"
        )
    with collecting() as warnings:
        for doubt in doubts(groups, by_layer):
            warn(doubt)
        inputs = [result for results in rows.values() for result in results]
        written = () if figures is None else _write_figures(groups, Path(figures), inputs, force)
    return Tables(format, "\n".join(map(WRITERS[format], grids)), written, tuple(warnings))


def named_by_file(paths: Sequence[str | Path], taken: Sequence[str] = ()) -> list[str]:
    """By their stems, or by their whole paths where two share a stem."""
    stems, names = [Path(path).stem for path in paths], Names(taken)
    return [names.fresh(str(name)) for name in (stems if len(set(stems)) == len(stems) else paths)]


def _rows(runs: object) -> dict[str, Sequence[object]]:
    if isinstance(runs, list | tuple) and all(isinstance(path, str | os.PathLike) for path in runs):
        runs = dict(zip(named_by_file(runs), runs, strict=True))
    if not isinstance(runs, Mapping) or not runs:
        raise DeployError("give the runs by name, as {'plain': result, 'shift': [a, b]}, or a list of files")
    return {str(name): each if isinstance(each, list | tuple) else [each] for name, each in runs.items()}


def _read(name: str, results: Sequence[object]) -> list[StoredRun]:
    files = [os.path.realpath(each) for each in results if isinstance(each, str | os.PathLike)]
    if not results:
        raise DeployError(f"the row {name} has no runs")
    if len(set(files)) < len(files):
        raise DeployError(f"the row {name} names one file twice, which would shrink its deviation")
    return [_stored(result) for result in results]


def _stored(result: object) -> StoredRun:
    if isinstance(result, str | os.PathLike):
        return read_run(Path(result), "make a table of")
    if isinstance(result, Profile | Robustness):
        return as_stored(result)
    raise DeployError(
        f"a run is a result of profile or attack, or a file of its JSON, not {described(result)}"
    )


def _write_figures(
    groups: Sequence[RunGroup], folder: Path, inputs: Sequence[object], force: bool
) -> tuple[Path, ...]:
    drawn = {folder / f"{name}.pdf": axes for name, axes in run_charts.charts_of(groups)}
    if not drawn:
        warn("There are no figures to draw: the runs have neither firing rates nor accuracies.")
    for path in drawn:
        check_output(path, inputs, force=force)
    for path, axes in drawn.items():
        write_pdf(axes, path, force)
    return tuple(drawn)
