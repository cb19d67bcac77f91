"""lava-dl's NetX files as graphs that keep their integers."""

from snn_exporters.netx.reading import read_netx

__all__ = ["read_netx"]
