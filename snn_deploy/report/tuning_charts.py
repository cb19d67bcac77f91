"""The charts of a run of tuning, for a page or as PDF."""

from collections.abc import Callable, Iterator

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from snn_deploy.report.charts import BLUE, GREY, INK, MAX_BARS, Chart, as_label, energy_axis, new_axes
from snn_deploy.tuning.budgets import Resource
from snn_deploy.tuning.result import Point, Tuning


def charts_of(result: Tuning) -> Iterator[Chart]:
    note = "Each point was measured on the held-out samples."
    for resource in result.resources:
        axes = _against(result, lambda point, r=resource: point.of(r) or 0)  # type: ignore[misc]
        axes.axvline(result.budget[resource], color=GREY, linestyle="--", linewidth=1, label="budget")
        axes.set_xlim(left=0)
        _cost_axis(axes, resource, result)
        yield Chart(f"accuracy_against_{resource}", f"Accuracy against {resource}", note, _with_legend(axes))
    if not result.resources:
        axes = _against(result, lambda point: point.update)
        axes.set_xlabel("Update")
        yield Chart("accuracy_by_update", "Accuracy along the way", note, _with_legend(axes))
    note = "The costliest layers, in the network's order."
    yield Chart("savings_by_layer", "What each layer gave", note, _with_legend(_by_layer(result)))


def _against(result: Tuning, across: Callable[[Point], float]) -> Axes:
    axes, original = new_axes(), result.original
    name = "accuracy" if original.accuracy is not None else "r2" if original.r2 is not None else "points"
    axes.plot([*map(across, result.way)], [getattr(each, name) for each in result.way], "o-", color=INK, ms=3)
    for point, label, colour in ((original, "original", GREY), (result.chosen, "chosen", BLUE)):
        axes.plot(across(point), getattr(point, name), "o", color=colour, label=label, ms=8)
    axes.margins(0.1)
    axes.set_ylabel({"accuracy": "Accuracy", "r2": "R²", "points": "Points lost"}[name])
    if name == "accuracy":
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))
    return axes


def _by_layer(result: Tuning) -> Axes:
    resource = (result.resources or [Resource.ENERGY])[0]
    dearest = sorted(result.layers, key=lambda layer: -(layer.before.of(resource) or 0))[:MAX_BARS]
    layers = [layer for layer in result.layers if layer in dearest and layer.before.of(resource)]
    axes, rows = new_axes(max(3.0, 0.25 * len(layers) + 0.8)), np.arange(len(layers))
    for offset, when, colour in ((-0.2, "before", GREY), (0.2, "after", BLUE)):
        costs = [getattr(layer, when).of(resource) or 0 for layer in layers]
        axes.barh(rows + offset, costs, 0.4, color=colour, label=when, linewidth=0)
    axes.set_yticks(rows, [as_label(layer.path) for layer in layers], parse_math=False)
    axes.invert_yaxis()
    _cost_axis(axes, resource, result)
    return axes


def _cost_axis(axes: Axes, resource: Resource, result: Tuning) -> None:
    if resource is Resource.ENERGY:
        energy_axis(axes, f"{result.convention}, {result.tech}")
        return
    axes.set_xlabel("Flash" if resource is Resource.FLASH else "Instructions per sample")
    axes.xaxis.set_major_formatter(EngFormatter("B" if resource is Resource.FLASH else ""))
    axes.xaxis.set_major_locator(MaxNLocator(5))


def _with_legend(axes: Axes) -> Axes:
    axes.legend(frameon=False, fontsize=9, ncols=3, loc="lower right", bbox_to_anchor=(1, 1), borderpad=0)
    return axes
