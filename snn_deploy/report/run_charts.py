"""The figures that compare runs. A row of the table has one colour and one marker in all of them."""

from collections.abc import Iterator, Sequence
from math import ceil
from textwrap import wrap
from typing import Any, NamedTuple

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter, PercentFormatter

from snn_deploy.report import charts
from snn_deploy.report.groups import (
    CONVENTION,
    COST_TABLE,
    EPS,
    RATES,
    TRANSFER_METRIC,
    Average,
    Kind,
    RunGroup,
    average,
    differing,
    full_name,
)
from snn_deploy.report.runs import ACCURACY, CLEAN, ENERGY, WORST_CASE, Measure, either
from snn_deploy.report.stored import StoredAttack, StoredProfile

NAMES = (
    "firing_rate_by_layer",
    "accuracy_against_energy",
    "clean_against_robust",
    *(f"transferability_{metric}" for metric in charts.DISTANCES),
)
# Paul Tol's "muted" scheme, which the colour-blind can tell apart.
COLOURS = ("#332288", "#CC6677", "#117733", "#88CCEE", "#882255", "#DDCC77", "#44AA99", "#AA4499", "#999933")
MARKERS = "os^Dv<>pP"
NAME_LENGTH = 60
PANELS_A_LINE = 4
WIDEST_LINEAR_RATIO = 30  # of energies; a wider range gets a log axis


class _Series(NamedTuple):
    group: RunGroup
    name: str
    style: dict[str, Any]
    averaged: bool


def charts_of(groups: Sequence[RunGroup]) -> Iterator[tuple[str, Axes]]:
    """Those that the runs have the figures for, each with its name among `NAMES`."""
    profiled, attacked = _series(groups, StoredProfile), _series(groups, StoredAttack)
    if firing := [each for each in profiled if _firing_rates(each.group)]:
        yield "firing_rate_by_layer", _firing_by_layer(firing)
    if scored := [each for each in profiled if ACCURACY.of(each.group)]:
        yield "accuracy_against_energy", _accuracy_against_energy(scored)
    if attacked:
        yield "clean_against_robust", _clean_against_robust(attacked)
    for metric in charts.DISTANCES:  # two metrics cannot share a scale
        measured = [each for each in attacked if TRANSFER_METRIC.among([each.group]) == [metric]]
        if whole := [each for each in measured if _has_one_size_of_matrix(each.group)]:
            yield f"transferability_{metric}", _transfer_matrices(whole, metric)


def _series(groups: Sequence[RunGroup], kind: Kind) -> list[_Series]:
    many = len(groups) > len(COLOURS)
    colours = list(colormaps["viridis"](np.linspace(0, 0.95, len(groups)))) if many else COLOURS
    aspects = differing(groups, [kind])
    return [
        _Series(
            group,
            charts.as_label(full_name(group, aspects), NAME_LENGTH),
            {"color": colours[index], "marker": MARKERS[index % len(MARKERS)], "markersize": 5},
            len(group.of(kind)) > 1,
        )
        for index, group in enumerate(groups)
        if group.of(kind)
    ]


def _firing_rates(group: RunGroup) -> dict[str, Average]:
    runs = [{layer.name: layer.firing_rate for layer in run.layers} for run in group.of(StoredProfile)]
    return {name: rate for name in runs[0] if (rate := average([run.get(name) for run in runs]))}


def _firing_by_layer(series: Sequence[_Series]) -> Axes:
    """TS-SNN's Fig. 7."""
    rates = [_firing_rates(each.group) for each in series]
    places = {name: place for place, name in enumerate(dict.fromkeys(n for each in rates for n in each))}
    axes = _with_legend(series, height=3.8)
    offsets = (np.arange(len(series)) - (len(series) - 1) / 2) * min(0.06, 0.4 / len(series))
    for each, by_layer, offset in zip(series, rates, offsets, strict=True):  # so that no bar hides another
        names = sorted(by_layer, key=places.__getitem__)
        means, deviations = zip(*(by_layer[name] for name in names), strict=True)
        errors = None if None in deviations else deviations
        axes.errorbar(
            [places[name] + offset for name in names], means, errors, linewidth=1.2, capsize=2, **each.style
        )
    named = list(places)[:: ceil(len(places) / charts.MAX_LABELS)]
    slanted: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor", "size": 8}
    axes.set_xticks(
        [places[n] for n in named], list(map(charts.as_label, named)), parse_math=False, **slanted
    )
    assumed = RATES.among(each.group for each in series) == ["assumed"]
    axes.set(xlabel="Layer", ylabel="Assumed firing rate" if assumed else "Firing rate")
    axes.set_ylim(0, 1.05 * axes.get_ylim()[1])
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    return axes


def _accuracy_against_energy(series: Sequence[_Series]) -> Axes:
    axes, groups = _scatter(series, ENERGY, ACCURACY), [each.group for each in series]
    axes.set_ylabel("Accuracy")
    charts.energy_axis(axes, f"{either(CONVENTION, groups)}, {either(COST_TABLE, groups)}")
    energies = [energy.mean for group in groups if (energy := ENERGY.of(group))]
    if 0 < WIDEST_LINEAR_RATIO * min(energies) < max(energies):
        axes.set_xscale("log")
        axes.xaxis.set(major_locator=LogLocator(), major_formatter=EngFormatter("J"))
        axes.xaxis.set_minor_formatter(NullFormatter())
    return axes


def _clean_against_robust(series: Sequence[_Series]) -> Axes:
    """RTE's Figs. 1 and 4. Along a dashed line, clean and robust accuracy have one sum."""
    axes = _scatter(series, CLEAN, WORST_CASE, dashes="equal sum")
    axes.set_xlabel("Clean accuracy")
    axes.set_ylabel(f"Worst-case accuracy (eps {either(EPS, [each.group for each in series])})")
    axes.xaxis.set(major_formatter=PercentFormatter(1), major_locator=MaxNLocator(5, steps=[1, 2, 5, 10]))
    (left, right), (bottom, top) = np.clip([axes.get_xlim(), axes.get_ylim()], -0.02, 1.02)
    for total in MaxNLocator(6).tick_values(left + bottom, right + top):
        axes.plot([left, right], [total - left, total - right], "--", color=charts.GREY, lw=0.7, zorder=0)
    axes.set(xlim=(left, right), ylim=(bottom, top))
    return axes


def _scatter(series: Sequence[_Series], across: Measure, up: Measure, dashes: str | None = None) -> Axes:
    """`up` is an accuracy."""
    axes = _with_legend(series, height=3.2, dashes=dashes)
    for each in series:
        x, y = across.of(each.group), up.of(each.group)
        assert x and y
        axes.errorbar(x.mean, y.mean, y.deviation, x.deviation, linewidth=0.9, capsize=2, **each.style)
        axes.containers[-1][0].set_zorder(3)  # over the bars of other rows
    axes.margins(0.12)
    axes.yaxis.set(major_formatter=PercentFormatter(1), major_locator=MaxNLocator(6, steps=[1, 2, 5, 10]))
    return axes


def _with_legend(series: Sequence[_Series], height: float, dashes: str | None = None) -> Axes:
    """The legend is beside the plot, which keeps its size whatever the names."""
    names = [each.name for each in series]
    handles = [Line2D([], [], linestyle="none", **each.style) for each in series]
    if any(each.averaged for each in series):
        names.append("± 1 s.d.")
        handles.append(Line2D([], [], linestyle="none", marker="|", markersize=10, color=charts.INK))
    if dashes:
        names.append(dashes)
        handles.append(Line2D([], [], linestyle="--", color=charts.GREY, linewidth=0.7))
    width = 5.2 + 0.08 * max(map(len, names))
    axes = charts.new_axes(max(height, 0.2 * len(names) + 0.6), width)
    # The names come afterwards, as a legend drops one that starts with an underscore.
    legend = axes.figure.legend(handles, ["run"] * len(names), loc="outside right upper", frameon=False)
    for text, name in zip(legend.get_texts(), names, strict=True):
        text.set(text=name, parse_math=False, size=9)
    return axes


def _has_one_size_of_matrix(group: RunGroup) -> bool:
    return len({len(run.transferability or ()) for run in group.of(StoredAttack)}) == 1


def _transfer_matrices(series: Sequence[_Series], metric: str) -> Axes:
    """RTE's Fig. 6: each row's mean matrix, all on one scale."""
    matrices = [np.mean([run.transferability for run in each.group.of(StoredAttack)], 0) for each in series]
    lines = ceil(len(series) / PANELS_A_LINE)
    columns, highest = ceil(len(series) / lines), max(matrix.max() for matrix in matrices)
    figure = Figure(figsize=(1.9 * columns + 1.3, 2.0 * lines + 0.4), layout="constrained")
    for index, (each, matrix) in enumerate(zip(series, matrices, strict=True)):
        axes = figure.add_subplot(lines, columns, index + 1)
        image = charts.show_transfer(axes, matrix, highest)
        axes.set_title("\n".join(wrap(each.name, 24)), size=9, parse_math=False)
        axes.tick_params(labelsize=9)
    figure.colorbar(image, ax=figure.axes, label=charts.DISTANCES[metric]).ax.tick_params(labelsize=9)
    figure.supxlabel("Step observed", size=10)
    figure.supylabel("Step attacked", size=10)
    return axes
