"""NIR files as graphs: those of other tools, and snn-deploy's exports."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from snn_deploy import ir
from snn_deploy.targets import Samples, SequenceEngine, apart, collecting, samples_to_keep, spread_batch
from snn_exporters.nir.reader.dialects import OpenReset
from snn_exporters.nir.reader.literal import ReadOptions, read_literal
from snn_exporters.nir.reader.netlist import read_netlist
from snn_exporters.nir.reader.restore import restored

__all__ = ["read_for_data", "read_nir"]

TRIED_SAMPLES = 64
ANY_RESET = "The file cannot show its reset. Every reset gave the same spikes on the samples tried."


def read_nir(
    path: str | Path,
    *,
    steps: int | None = None,
    temporal: bool | None = None,
    dt: float | None = None,
    reset: str | None = None,
    sample_shape: ir.Shape | None = None,
) -> ir.Graph:
    """What is None comes from the file. An snn-deploy export comes back as the graph that it was made from.

    `reset`, a key of `RESETS`, is what another tool's neurons were trained with, and
    `sample_shape` is that of the data.
    """
    with collecting() as warnings:
        net = read_netlist(Path(path))
        options = ReadOptions(steps, temporal, dt, reset, sample_shape)
        graph = restored(net, read_literal(net, options))
    stored = net.metadata.preprocessing if net.metadata else None
    return replace(graph, warnings=tuple(warnings), stored_input=stored.stored_input() if stored else None)


def read_for_data(
    path: Path,
    samples: Samples | None,
    *,
    steps: int | None,
    temporal: bool | None,
    signal: ir.Signal | None,
    dt: float | None = None,
    nir_reset: str | None = None,
) -> ir.Graph:
    """The plug-in: `read_nir`, with the steps, the shape and the kind of input that the data shows."""
    shape = None if samples is None else samples.sample_shape
    if temporal and shape:
        steps = steps or shape[0]
    read = partial(read_nir, path, steps=steps, temporal=temporal, dt=dt, sample_shape=shape)
    try:
        graph = read(reset=nir_reset)
    except OpenReset as question:
        if samples is None or not _resets_agree(read, question, samples):
            raise
        graph = read(reset="hard")
        graph = replace(graph, notes=(*graph.notes, ANY_RESET))
    exported_for = graph.input.signal if graph.stored_input else None
    if signal is None and samples is not None and exported_for is not ir.Signal.ANALOG:
        counts = graph.temporal and samples.holds_counts(if_open=True if exported_for else None)
        signal = ir.Signal.SPIKES if counts else ir.Signal.ANALOG
    return graph.with_input(signal=signal) if signal else graph


def _resets_agree(read: Callable[..., ir.Graph], question: OpenReset, samples: Samples) -> bool:
    with apart():
        graphs = [read(reset=each.keywords["nir_reset"]) for each in question.choices]
    x = spread_batch(graphs[0], samples, samples_to_keep(graphs[0], TRIED_SAMPLES)).x
    first, *others = (SequenceEngine(graph).trace(x, True).spikes for graph in graphs)
    shows_a_reset = len(x) == samples.count or all(spikes.any() for spikes in first.values())
    return shows_a_reset and all(np.array_equal(first[name], each[name]) for each in others for name in first)
