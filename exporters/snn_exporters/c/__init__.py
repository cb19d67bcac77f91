"""Event-driven C99 for microcontrollers, in float or in integers."""

from snn_exporters.c.target import CTarget

__all__ = ["CTarget"]
