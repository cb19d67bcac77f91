"""A profile in each of its forms: terminal, notebook, page, PDF charts and CSV."""

import csv
from dataclasses import fields
from pathlib import Path

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from snn_deploy.files import atomic_output
from snn_deploy.messages.words import counted
from snn_deploy.profiler.result import SCHEMA_VERSION, Figures, Profile
from snn_deploy.report import figures
from snn_deploy.report.comparison import Comparison, comparison_grid
from snn_deploy.report.console import summary, table
from snn_deploy.report.html import rendered, write_page
from snn_deploy.report.markup import inert

_FIRING = ("firing_rate", "neurons", "silent", "saturated")
_COLUMNS = (
    "name",
    "path",
    "kind",
    *(f.name for f in fields(Figures)),
    *_FIRING,
    "non_spiking_mac",
    "non_spiking_energy_j",
    "dense_operations",
    "input_firing_rate",
)


def profile_report(
    profile: Profile, change: Comparison | None = None, details: bool = False
) -> RenderableType:
    """The tables first, so that the summary is what stays on the screen."""
    grids = [figures.layer_grid(profile)]
    if details:
        grids += [*figures.detail_grids(profile), figures.convention_grid(profile)]
    parts: list[RenderableType] = [_table(grid) for grid in grids if grid.rows]
    if details:
        parts.append(Text(profile.difference + "\n"))
    parts += [Text(line, style="dim") for line in profile.assumptions]
    size = f"{counted(profile.samples, 'sample')} of {counted(profile.timesteps, 'step')}"
    if profile.rates_assumed:
        size = f"{counted(profile.timesteps, 'step')} at assumed firing rates"
    heading = f"Estimate for {size}, convention {profile.convention}, cost table {profile.tech.name}"
    parts += [Text(), Text(heading, style="bold")]
    parts.append(summary([*figures.subject(profile), *figures.headline(profile), figures.citing(profile)]))
    if change:
        parts += [Text(), _table(comparison_grid(change)), *map(Text, change.warnings)]
    return Group(*parts)


def _table(grid: figures.Grid) -> Table:
    return table(grid.title, grid.columns, grid.rows, range(grid.labels))


def profile_view(profile: Profile) -> str:
    """For a notebook."""
    title = f"Estimate under convention {profile.convention} and cost table {profile.tech.name}"
    head = figures.Grid(title, ("", ""), [*figures.subject(profile), *figures.headline(profile)], labels=2)
    grids = (
        figures.convention_grid(profile),
        figures.size_grid(profile),
        figures.layer_grid(profile),
        figures.neuron_grid(profile),
    )
    return rendered("notebook.html", grids=[head, *grids], warnings=profile.warnings)


def write_profile_page(
    profile: Profile, path: str | Path, force: bool = False, change: Comparison | None = None
) -> None:
    from snn_deploy.report import charts  # matplotlib is slow to import

    changes = comparison_grid(change) if change else None
    warnings = [*profile.warnings, *(change.warnings if change else ())]
    shown = {"profile": profile, "changes": changes, "warnings": warnings}
    write_page("profile.html", path, force, figures=figures, charts=charts, **shown)


def write_figures(profile: Profile, folder: str | Path, force: bool = False) -> None:
    from snn_deploy.report import charts

    for chart in charts.charts_of(profile):
        charts.write_pdf(chart.axes, Path(folder, f"{chart.name}.pdf"), force)


def write_profile_csv(profile: Profile, path: str | Path, force: bool = False) -> None:
    """One row for each layer."""
    settings = {"convention": profile.convention, "tech": profile.tech.name, "schema_version": SCHEMA_VERSION}
    with atomic_output(path, force) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*_COLUMNS, *settings])
        for layer in profile.layers:
            writer.writerow(
                map(inert, [*(getattr(layer, column) for column in _COLUMNS), *settings.values()])
            )
