"""The lowered network that back ends print: no shifts, no lags and no head. docs/program.md explains it."""

from snn_deploy.program.fusing import fused
from snn_deploy.program.interpreter import Domain, FloatProgram, Interpreter, Outcome
from snn_deploy.program.lowering import lower
from snn_deploy.program.nodes import (
    ALWAYS,
    COPY,
    FOREVER,
    Collect,
    Pointwise,
    Synapses,
    copy_of,
    local_name,
)
from snn_deploy.program.program import Phase, Program, Statement
from snn_deploy.program.tables import TABLES
from snn_deploy.program.widths import Widths

__all__ = [
    "ALWAYS",
    "COPY",
    "FOREVER",
    "TABLES",
    "Collect",
    "Domain",
    "FloatProgram",
    "Interpreter",
    "Outcome",
    "Phase",
    "Pointwise",
    "Program",
    "Statement",
    "Synapses",
    "Widths",
    "copy_of",
    "fused",
    "local_name",
    "lower",
]
