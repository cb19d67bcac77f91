"""The charts of a profile, for a page or as PDF, and what all charts share."""

import base64
import io
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from snn_deploy.files import atomic_output
from snn_deploy.files.authorship import PICTURE_METADATA
from snn_deploy.profiler.result import Profile

# Each colour has one meaning.
BLUE, ORANGE, GREY = "#2563a8", "#e08a1e", "#9aa3ad"  # ACs, MACs and other actions
GREEN = "#1b7837"  # spikes
INK, RED = "#1c2430", "#c0392b"  # accuracy, and accuracy under attack
DISTANCES = {"kl": "KL divergence", "l2": "L2 distance"}
MAX_LABELS = 20
MAX_BARS = 24
RASTER_LAYERS = 6
LABEL_LENGTH = 32


def new_axes(height: float = 3.0, width: float = 5.6) -> Axes:
    axes = Figure(figsize=(width, height), layout="constrained").subplots()
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=9)
    return axes


def data_uri(axes: Axes) -> str:
    """Text stays text, so the browser's fonts draw any script."""
    picture = io.BytesIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "snn-deploy"}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        axes.figure.canvas.print_figure(picture, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(picture.getvalue()).decode()


def write_pdf(axes: Axes, path: Path, force: bool) -> None:
    """With TrueType fonts, since publishers refuse Type 3."""
    with atomic_output(path, force) as draft, rc_context({"pdf.fonttype": 42}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        axes.figure.canvas.print_figure(
            draft, format="pdf", metadata={**PICTURE_METADATA, "CreationDate": None}
        )


class Chart(NamedTuple):
    name: str
    title: str
    note: str
    axes: Axes


def charts_of(profile: Profile) -> Iterator[Chart]:
    """Those that the profile has the figures for."""
    note = "The costliest layers, in the network's order."
    yield Chart("energy_by_layer", "Energy by layer", note, energy_by_layer(profile))
    if profile.steps:
        note = "What stopping after step t would cost and score, look-ahead included."
        yield Chart("stopping_early", "Energy and accuracy over time steps", note, stopping_curve(profile))
    if profile.raster:
        note = "The mean over all neurons and samples."
        yield Chart("firing_rates", "Firing rate by layer and step", note, firing_map(profile))
        note = "The first sample; each row is one of a few evenly spaced neurons."
        yield Chart("spike_raster", "Spike raster", note, spike_raster(profile))
    elif profile.firing_rate is not None:
        note = "The mean over all neurons, steps and samples."
        yield Chart("firing_rates", "Firing rate by layer", note, firing_bars(profile))


def firing_bars(profile: Profile) -> Axes:
    layers = [layer for layer in profile.layers if layer.neurons]
    axes, rows = new_axes(max(3.0, 0.2 * min(len(layers), MAX_LABELS) + 0.8)), np.arange(len(layers))
    axes.barh(rows, [layer.firing_rate or 0 for layer in layers], color=GREEN, linewidth=0)
    _name_rows(axes, rows, [layer.name for layer in layers])
    axes.invert_yaxis()
    axes.set_xlabel("Firing rate")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return axes


def energy_by_layer(profile: Profile) -> Axes:
    """The costliest layers, in the network's order."""
    dearest = {layer.name for layer in sorted(profile.layers, key=lambda layer: -layer.energy_j)[:MAX_BARS]}
    layers = [layer for layer in profile.layers if layer.energy_j and layer.name in dearest]
    axes, rows = new_axes(max(3.0, 0.2 * len(layers) + 0.8)), np.arange(len(layers))
    ac, mac = (
        np.array([profile.tech.price({kind: getattr(layer, kind)}) for layer in layers])
        for kind in ("ac", "mac")
    )
    rest = np.array([layer.energy_j for layer in layers]) - ac - mac
    for label, colour, width, left in (
        ("AC", BLUE, ac, 0 * ac),
        ("MAC", ORANGE, mac, ac),
        ("other", GREY, rest, ac + mac),
    ):
        # A PDF viewer draws a bar of no width as a sliver.
        if (drawn := width > 1e-9 * profile.per_sample.energy_j).any():
            axes.barh(rows[drawn], width[drawn], left=left[drawn], color=colour, label=label, linewidth=0)
    _name_rows(axes, rows, [layer.name for layer in layers], MAX_BARS)
    axes.invert_yaxis()
    axes.use_sticky_edges = False
    axes.set_xlim(left=0)
    _energy_axis(axes, profile)
    if layers:
        axes.legend(frameon=False, fontsize=9, ncols=3, loc="lower right", bbox_to_anchor=(1, 1), borderpad=0)
    return axes


def firing_map(profile: Profile) -> Axes:
    layers = [layer for layer in profile.layers if layer.neurons]
    rates = np.array([[step.firing_rate for step in layer.steps] for layer in layers])
    axes = new_axes(max(3.0, 0.2 * min(len(layers), MAX_LABELS) + 0.8))
    image = _show_steps(axes, rates, cmap="Greens", vmin=0, vmax=max(rates.max(), 1e-3))
    axes.figure.colorbar(image, format=PercentFormatter(1), label="Firing rate").ax.tick_params(labelsize=9)
    _name_rows(axes, np.arange(len(layers)), [layer.name for layer in layers])
    return axes


def spike_raster(profile: Profile) -> Axes:
    names = list(profile.raster)
    names = [names[i] for i in np.linspace(0, len(names) - 1, min(len(names), RASTER_LAYERS)).astype(int)]
    bands = [profile.raster[name].T for name in names]
    ends, axes = np.cumsum([len(band) for band in bands]) - 0.5, new_axes()
    spikes = np.concatenate(bands)
    image = _show_steps(axes, spikes, cmap=ListedColormap(["white", GREEN]), vmin=0, vmax=1)
    if len(profile.steps) <= MAX_LABELS:
        image.set_data(np.kron(spikes, [[0, 1, 0]]))  # parts successive spikes
    for end in ends[:-1]:
        axes.axhline(end, color=INK, linewidth=0.6)
    _name_rows(axes, ends - [len(band) / 2 for band in bands], names)
    return axes


def stopping_curve(profile: Profile) -> Axes:
    axes, stops = new_axes(), profile.curve
    x = [stop.energy_j for stop in stops]
    by_steps = any(stop.accuracy is None for stop in stops)
    y = [stop.steps if by_steps else stop.accuracy or 0 for stop in stops]
    axes.plot(x, y, color=INK, marker="o" if len(stops) <= MAX_LABELS else None)
    axes.margins(0.12)
    _energy_axis(axes, profile)
    if by_steps:
        axes.set_ylabel("Steps")
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
        return axes
    axes.set_ylabel("Accuracy")
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=1))
    free_below = np.inf
    for i in reversed(range(len(stops))):
        if x[i] < free_below:
            axes.annotate(
                f"t={i + 1}", (x[i], y[i]), (-4, 7), textcoords="offset points", ha="center", size=9
            )
            free_below = x[i] - (x[-1] - x[0]) / 7
    return axes


def show_transfer(axes: Axes, matrix: Sequence[Sequence[float]] | np.ndarray, highest: float) -> AxesImage:
    edge = len(matrix) + 0.5
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    axes.spines[:].set_visible(True)
    scale: dict[str, Any] = {"cmap": "Purples", "vmin": 0, "vmax": max(highest, 1e-6)}
    return axes.imshow(np.asarray(matrix), interpolation="none", extent=(0.5, edge, edge, 0.5), **scale)


def as_label(name: str, most: int = LABEL_LENGTH) -> str:
    """Draw it with `parse_math=False`, or a dollar sign starts a formula."""
    name = "".join(sign if sign.isprintable() else " " for sign in name)
    return name if len(name) <= most else f"{name[: most // 2]}…{name[-most // 2 :]}"


def _energy_axis(axes: Axes, profile: Profile) -> None:
    energy_axis(axes, f"{profile.convention}, {profile.tech.name}")


def energy_axis(axes: Axes, rule: str) -> None:
    axes.set_xlabel(f"Estimated energy per sample ({as_label(rule)})", parse_math=False)
    axes.xaxis.set_major_formatter(EngFormatter("J"))
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10], min_n_ticks=3))


def _show_steps(axes: Axes, values: np.ndarray, **colours: Any) -> AxesImage:
    axes.set_xlabel("Step")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    extent = (0.5, values.shape[1] + 0.5, len(values) - 0.5, -0.5)
    axes.set_xlim(extent[:2])
    return axes.imshow(values, aspect="auto", interpolation="none", extent=extent, **colours)


def _name_rows(axes: Axes, positions: np.ndarray, names: list[str], most: int = MAX_LABELS) -> None:
    every = max(len(names) - 1, 0) // most + 1
    axes.set_yticks(positions[::every], [as_label(name) for name in names[::every]], parse_math=False)
