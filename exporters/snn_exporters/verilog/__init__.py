"""Event-driven Verilog for FPGAs, printed from the integer program."""

from snn_exporters.verilog.target import VerilogTarget

__all__ = ["VerilogTarget"]
