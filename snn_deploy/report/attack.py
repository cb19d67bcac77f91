"""The result of an attack run, in the terminal and as a page."""

from pathlib import Path

from matplotlib.ticker import MaxNLocator, PercentFormatter
from rich.console import Group, RenderableType
from rich.text import Text

from snn_deploy.messages.words import counted, percent
from snn_deploy.report import charts
from snn_deploy.report.console import summary, table
from snn_deploy.report.figures import Grid, joules, origin, radius
from snn_deploy.report.html import write_page
from snn_deploy.robustness.findings import Robustness

MOST_STEPS_IN_A_TABLE = 16


def attack_report(result: Robustness) -> RenderableType:
    grids = [_step_grid(result)] if result.timesteps <= MOST_STEPS_IN_A_TABLE else []
    tables = [table(grid.title, grid.columns, grid.rows) for grid in (*grids, _attack_grid(result))]
    lines = map(Text, (*result.notes, _scope(result)))
    return Group(*tables, *lines, summary([*origin(result), *_headline(result)]))


def write_attack_page(result: Robustness, path: str | Path, force: bool = False) -> None:
    write_page(
        "attack.html",
        path,
        force,
        result=result,
        scope=_scope(result),
        origin=origin(result),
        headline=_headline(result),
        attacks=_attack_grid(result),
        steps_chart=_steps_chart(result),
        transfer_chart=_transfer_chart(result),
    )


def _scope(result: Robustness) -> str:
    eps = radius(result.settings["eps"])
    arithmetic = f"the integers of {result.target}" if result.target else "float"
    return f"{counted(result.samples, 'sample')}, eps {eps}, run in {arithmetic}"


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
    for (label, values), colour in zip(result.per_step.items(), (charts.INK, charts.RED), strict=True):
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
    axes = charts.new_axes()
    image = charts.show_transfer(axes, matrix, max(map(max, matrix)))
    axes.figure.colorbar(image, label=charts.DISTANCES[result.settings["transfer_metric"]])
    axes.set(xlabel="Step observed", ylabel="Step attacked")
    return charts.data_uri(axes)
