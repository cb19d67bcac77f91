"""NIR files as graphs: those of other tools, and snn-deploy's exports."""

from dataclasses import replace
from pathlib import Path

from snn_deploy import ir
from snn_deploy.frontends.nir_reader.literal import ReadOptions, read_literal
from snn_deploy.frontends.nir_reader.netlist import read_netlist
from snn_deploy.frontends.nir_reader.restore import restored
from snn_deploy.messages.diagnostics import collecting

__all__ = ["read_nir"]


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

    `reset` (hard, subtract or subtract-next) is what another tool's neurons were trained with, and
    `sample_shape` is that of the data.
    """
    with collecting() as warnings:
        net = read_netlist(Path(path))
        options = ReadOptions(steps, temporal, dt, reset, sample_shape)
        graph = restored(net, read_literal(net, options))
    stored = net.metadata.preprocessing if net.metadata else None
    return replace(graph, warnings=tuple(warnings), statistics=stored.statistics() if stored else None)
