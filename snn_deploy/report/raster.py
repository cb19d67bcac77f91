"""A picture of one sample's spike trains."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from snn_deploy.files import atomic_output
from snn_deploy.files.authorship import PICTURE_METADATA
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.words import percent

FORMATS = (".png", ".svg", ".pdf")
MOST_LAYERS = 12
MOST_NEURONS = 100


def check_picture_name(path: Path) -> None:
    if path.suffix.lower() not in FORMATS:
        raise DeployError(f"cannot plot to {path}; its name must end in {', '.join(FORMATS)}")


def write_raster(spikes: Mapping[str, np.ndarray], path: Path, force: bool = False) -> None:
    """`spikes` are [samples, T, ...] by layer. Layers and neurons are thinned evenly where there are many."""
    if not spikes:
        raise DeployError("there are no spikes to plot: the network has no spiking layer")
    names = [list(spikes)[index] for index in _evenly(len(spikes), MOST_LAYERS)]
    figure = Figure(figsize=(7, 0.6 + 1.4 * len(names)), layout="constrained")
    for name, axes in zip(names, figure.subplots(len(names), sharex=True, squeeze=False)[:, 0], strict=True):
        trains = spikes[name][0].reshape(spikes[name].shape[1], -1).T
        extent = (-0.5, trains.shape[1] - 0.5, len(trains), 0)
        shown = trains[_evenly(len(trains), MOST_NEURONS)]
        axes.imshow(shown, aspect="auto", cmap="Greys", vmin=0, vmax=1, interpolation="none", extent=extent)
        axes.set_title(
            f"{name}: {percent(float(trains.mean()))} firing", loc="left", fontsize=9, parse_math=False
        )
        axes.set_ylabel("Neuron")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.axes[-1].set_xlabel("Step")
    with atomic_output(path, force) as draft:
        figure.savefig(draft, format=path.suffix[1:].lower(), metadata=dict(PICTURE_METADATA))


def _evenly(count: int, most: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, most)).astype(int)
