"""The result of an attack run, in the terminal and as a page."""

from pathlib import Path

import numpy as np
from matplotlib.ticker import MaxNLocator, PercentFormatter
from rich import box
from rich.console import Group, RenderableType
from rich.table import Column, Table

from snn_deploy.messages.words import counted, percent
from snn_deploy.report import charts
from snn_deploy.report.figures import Grid, joules
from snn_deploy.report.html import write_page
from snn_deploy.robustness.findings import Robustness

MOST_STEPS_IN_A_TABLE = 16


def attack_report(result: Robustness) -> RenderableType:
    grids = [_step_grid(result)] if result.timesteps <= MOST_STEPS_IN_A_TABLE else []
    tables = []
    for grid in (*grids, _attack_grid(result)):
        columns = (Column(name, justify="right" if i else "left") for i, name in enumerate(grid.columns))
        tables.append(
            Table(*columns, title=grid.title, title_justify="left", box=box.SIMPLE_HEAD, pad_edge=False)
        )
        for row in grid.rows:
            tables[-1].add_row(*row)
    summary = Table.grid(padding=(0, 2))
    for line in _headline(result):
        summary.add_row(*line)
    return Group(*tables, *result.notes, _scope(result), summary)


def write_attack_page(result: Robustness, path: str | Path, force: bool = False) -> None:
    write_page(
        "attack.html",
        path,
        force,
        result=result,
        scope=_scope(result),
        headline=_headline(result),
        attacks=_attack_grid(result),
        steps_chart=_steps_chart(result),
        transfer_chart=_transfer_chart(result),
    )


def _scope(result: Robustness) -> str:
    eps = result.settings["eps"]
    arithmetic = f"the integers of {result.target}" if result.target else "float"
    return f"{counted(result.samples, 'sample')}, eps {eps:.4g} ({eps * 255:.4g}/255), run in {arithmetic}"


def _metric(result: Robustness) -> str:
    return result.settings["transfer_metric"].upper()


def _headline(result: Robustness) -> list[tuple[str, str]]:
    energy = result.energy_j
    return [
        ("Clean accuracy", percent(result.clean)),
        ("Worst case", percent(result.worst_case)),
        ("Clean + worst case", f"{100 * result.clean_plus_robust:.1f} of 200 points"),
        (
            "Energy a sample",
            f"{joules(energy['clean'])} clean, {joules(energy['attacked'])} attacked (estimates)",
        ),
    ]


def _attack_grid(result: Robustness) -> Grid:
    gradients = list(next(iter(result.by_gradient.values()), ()))
    rows = [
        (
            name,
            *(percent(result.by_gradient.get(name, {}).get(kind)) for kind in gradients),
            percent(accuracy),
        )
        for name, accuracy in result.attacks.items()
    ]
    return Grid("Accuracy under attack", ("Attack", *map(str.capitalize, gradients), "Worst"), list(rows))


def _step_grid(result: Robustness) -> Grid:
    """Each step's own accuracy, and its row of the transferability matrix."""
    matrix = result.transferability or [[]] * result.timesteps
    columns = (
        "Step",
        "Clean",
        "Attacked",
        *(f"{_metric(result)} at {step + 1}" for step in range(len(matrix[0]))),
    )
    accuracies = zip(result.per_step["clean"], result.per_step["attacked"], strict=True)
    rows = [
        (str(step + 1), *map(percent, pair), *(f"{value:.3f}" for value in matrix[step]))
        for step, pair in enumerate(accuracies)
    ]
    return Grid("Each step alone", columns, list(rows))


def _steps_chart(result: Robustness) -> str:
    axes = charts.new_axes()
    marker = "o" if result.timesteps <= MOST_STEPS_IN_A_TABLE else None
    for (label, values), colour in zip(result.per_step.items(), (charts.BLUE, charts.ORANGE), strict=True):
        axes.plot(range(1, len(values) + 1), values, color=colour, marker=marker, label=label, clip_on=False)
    axes.set(xlabel="Step", ylabel="Accuracy", ylim=(0, 1))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False, fontsize=9)
    return charts.data_uri(axes)


def _transfer_chart(result: Robustness) -> str | None:
    matrix = result.transferability
    if matrix is None:
        return None
    axes, edge = charts.new_axes(), len(matrix) + 0.5
    extent = (0.5, edge, edge, 0.5)
    image = axes.imshow(
        np.array(matrix), cmap="Oranges", vmin=0, aspect="auto", interpolation="none", extent=extent
    )
    axes.figure.colorbar(image, label="KL divergence" if _metric(result) == "KL" else "L2 distance")
    axes.set(xlabel="Step observed", ylabel="Step attacked")
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return charts.data_uri(axes)
