"""The result of tuning, in the terminal and as a page."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from snn_deploy.messages.words import counted, percent
from snn_deploy.report.console import summary, table
from snn_deploy.report.figures import Grid, count, joules
from snn_deploy.report.html import write_page
from snn_deploy.tuning.budgets import Resource
from snn_deploy.tuning.result import Costs, Point, Tuning

BAR = 20  # signs, for the original's cost
ARROW = " -> "
_TITLES = {Resource.ENERGY: "Energy", Resource.FLASH: "Flash bytes", Resource.INSTRUCTIONS: "Instructions"}


def tuning_report(result: Tuning) -> RenderableType:
    layers, way = _layer_grid(result), _way_grid(result, with_bars=True)
    written = [f"Wrote {result.output}"] if result.output else []
    return Group(
        table(layers.title, layers.columns, layers.rows),
        table(way.title, way.columns, way.rows, text_columns=(0, len(way.columns) - 1)),
        summary(_headline(result)),
        *map(Text, (*result.notes, *written)),
    )


def write_tuning_page(result: Tuning, path: str | Path, force: bool = False) -> None:
    from snn_deploy.report import charts, tuning_charts  # matplotlib is slow to import

    pictures = [(chart, charts.data_uri(chart.axes)) for chart in tuning_charts.charts_of(result)]
    grids = _layer_grid(result), _way_grid(result, with_bars=False)
    write_page(
        "tuning.html", path, force, result=result, headline=_headline(result), pictures=pictures, grids=grids
    )


def write_tuning_figures(result: Tuning, folder: str | Path, force: bool = False) -> None:
    from snn_deploy.report import charts, tuning_charts

    for chart in tuning_charts.charts_of(result):
        charts.write_pdf(chart.axes, Path(folder, f"{chart.name}.pdf"), force)


def _amount(resource: Resource) -> Callable[[Any], str]:
    return joules if resource is Resource.ENERGY else count


def _both(before: Any, after: Any, words: Callable[[Any], str]) -> str:
    return "" if before is None or after is None else f"{words(before)}{ARROW}{words(after)}"


def _change(before: Any, after: Any, words: Callable[[Any], str]) -> str:
    """What stayed as it was is given once."""
    stayed = before is not None and after is not None and words(before) == words(after)
    return words(before) if stayed else _both(before, after, words)


def _measured(costs: Costs) -> list[Resource]:
    return [resource for resource in reversed(Resource) if costs.of(resource) is not None]


def _headline(result: Tuning) -> list[tuple[str, str]]:
    before, after = result.before, result.after
    where = counted(result.samples[result.measured_on], f"{result.measured_on.replace('_', '-')} sample")
    lines = [("Measured on", where)]
    for resource in _measured(after):
        was, now = before.of(resource) or 0, after.of(resource) or 0
        share = f" ({now / was:.2f}x)" if was else ""
        rule = f", estimated by {result.convention} and {result.tech}" if resource is Resource.ENERGY else ""
        lines.append((_TITLES[resource], f"{_change(was, now, _amount(resource))}{share}{rule}"))
    lines += _scores(before, after, "")
    if after.in_integers:
        lines += _scores(before.in_integers, after.in_integers, f" in {result.target}")
    lines += [
        ("Firing rate", _change(before.firing_rate, after.firing_rate, percent)),
        ("Zero weights", _change(before.zeros, after.zeros, percent)),
        ("Bits", _change(before.bits, after.bits, str)),
        ("Steps", _change(before.timesteps, after.timesteps, str)),
        (
            "Held out",
            f"{result.chosen.points:.1f} points lost on {counted(result.samples['held_out'], 'sample')}",
        ),
    ]
    return [(label, text) for label, text in lines if text]


def _scores(before: Any, after: Any, where: str) -> Iterator[tuple[str, str]]:
    yield f"Accuracy{where}", _both(before.accuracy, after.accuracy, lambda x: percent(x, 2))
    yield f"MSE{where}", _both(before.mse, after.mse, "{:.4g}".format)
    yield f"R²{where}", _both(before.r2, after.r2, "{:.4f}".format)


def _layer_grid(result: Tuning) -> Grid:
    resources = _measured(result.after)
    rows = [
        (
            layer.path,
            _change(layer.before.firing_rate, layer.after.firing_rate, percent),
            percent(layer.after.zeros, 0),
            count(layer.after.bits),
            *(
                _change(layer.before.of(each), layer.after.of(each), _amount(each))
                if layer.before.of(each)
                else ""
                for each in resources
            ),
        )
        for layer in result.layers
    ]
    columns = ("Layer", "Firing rate", "Zeros", "Bits", *(_TITLES[each] for each in resources))
    return Grid("What each layer gave", columns, list(rows))


def _way_grid(result: Tuning, with_bars: bool) -> Grid:
    """The bar is the first cost, so that each row sets it beside the accuracy."""
    original, resources = result.original, result.resources or [Resource.ENERGY]
    scored = "Accuracy" if original.accuracy is not None else "R²" if original.r2 is not None else None

    def row(point: Point) -> tuple[str, ...]:
        name = (
            "original" if point is original else f"{point.update:,}{' (chosen)' * (point is result.chosen)}"
        )
        score = percent(point.accuracy) if point.r2 is None else f"{point.r2:.4f}"
        share = (point.of(resources[0]) or 0) / (original.of(resources[0]) or 1)
        return (
            name,
            *(_amount(each)(point.of(each)) for each in resources),
            *([score] if scored else []),
            f"{point.points:.1f}",
            *([f"{'#' * round(BAR * min(share, 1.5))} {share:.2f}x"] if with_bars else []),
        )

    costs = (_TITLES[each] for each in resources)
    columns = ("Update", *costs, *filter(None, [scored]), "Points lost", *(["Cost"] if with_bars else []))
    where = f", in the integers of {result.target}" if result.target else ""
    return Grid(f"The way, on the held-out samples{where}", columns, list(map(row, (original, *result.way))))
