"""NIR files as graphs: those of other tools, and our own exports."""

from pathlib import Path

from snn_deploy import ir
from snn_deploy.frontends.nir_reader.literal import read_literal
from snn_deploy.frontends.nir_reader.netlist import read_netlist
from snn_deploy.frontends.nir_reader.restore import restored

__all__ = ["read_nir"]


def read_nir(
    path: str | Path, *, steps: int | None = None, temporal: bool | None = None, dt: float | None = None
) -> ir.Graph:
    """What is None comes from the file's metadata. Our own exports come back with their shifts."""
    net = read_netlist(Path(path))
    return restored(net, read_literal(net, steps, temporal, dt))
