"""A profile as tables in the terminal."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from snn_deploy.messages.words import counted
from snn_deploy.profiler.result import Profile
from snn_deploy.report import figures
from snn_deploy.report.comparison import Comparison, comparison_grid
from snn_deploy.report.console import summary, table


def profile_report(profile: Profile, change: Comparison | None = None) -> RenderableType:
    """Detail first, so that the summary is what stays on the screen."""
    grids = (
        figures.layer_grid(profile),
        figures.neuron_grid(profile),
        figures.beside_grid(profile),
        figures.shift_grid(profile),
        figures.curve_grid(profile),
        figures.size_grid(profile),
        figures.convention_grid(profile),
    )
    parts: list[RenderableType] = [grid_table(grid) for grid in grids if grid.rows]
    parts += [Text(profile.difference + "\n"), *(Text(line, style="dim") for line in profile.assumptions)]
    size = f"{counted(profile.samples, 'sample')} of {counted(profile.timesteps, 'step')}"
    heading = f"Estimate for {size}, convention {profile.convention}, cost table {profile.tech.name}"
    parts += [Text(), Text(heading, style="bold")]
    parts.append(summary([*figures.subject(profile), *figures.headline(profile)]))
    if change:
        parts += [Text(), grid_table(comparison_grid(change)), *map(Text, change.warnings)]
    return Group(*parts)


def grid_table(grid: figures.Grid) -> Table:
    return table(grid.title, grid.columns, grid.rows, range(grid.labels))
