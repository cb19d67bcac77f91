"""A profile as tables in the terminal."""

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from snn_deploy.profiler.result import Profile
from snn_deploy.report import figures
from snn_deploy.report.comparison import Comparison, comparison_grid
from snn_deploy.words import counted


def profile_report(profile: Profile, change: Comparison | None = None) -> RenderableType:
    """Detail first, so that the summary is what stays on the screen."""
    grids = (
        figures.layer_grid,
        figures.neuron_grid,
        figures.beside_grid,
        figures.shift_grid,
        figures.curve_grid,
        figures.size_grid,
        figures.convention_grid,
    )
    parts: list[RenderableType] = [_table(grid) for make in grids if (grid := make(profile)).rows]
    parts += [Text(profile.difference + "\n"), *(Text(line, style="dim") for line in profile.assumptions)]
    summary = Table.grid(padding=(0, 2))
    for label, text in (*figures.subject(profile), *figures.headline(profile)):
        summary.add_row(Text(label, style="bold"), Text(text))
    size = f"{counted(profile.samples, 'sample')}, {counted(profile.timesteps, 'step')}"
    scope = f"{size}, {profile.convention}, {profile.tech.name}"
    parts += [Text(f"\nEstimate: {scope}", style="bold"), summary]
    if change:
        parts += [Text(), _table(comparison_grid(change)), *map(Text, change.warnings)]
    return Group(*parts)


def _table(grid: figures.Grid) -> Table:
    table = Table(
        title=grid.title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True
    )
    for index, column in enumerate(grid.columns):
        if index < grid.labels:
            table.add_column(column, overflow="fold")
        else:
            widest = max(len(text) for text in (*column.split(), *(row[index] for row in grid.rows)))
            table.add_column(column, justify="right", width=widest, min_width=widest)
    for row in grid.rows:
        table.add_row(*map(Text, row))
    return table
