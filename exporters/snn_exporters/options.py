"""The options of our targets, each of which inherits its own.

They stand apart so that `--help` and a usage error need not import the targets, and with them torch.
"""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field


class COptions:
    name: Annotated[str, Field(title="PREFIX", description="What files and identifiers begin with.")] = "snn"
    bits: Annotated[
        int | None,
        Field(ge=2, le=8, description="In fixed precision, round weights that lie on no grid. By default 8."),
    ] = None


class VerilogOptions(COptions):
    lanes: Annotated[int, Field(ge=1, le=64, description="The adders of each layer with weights.")] = 8
    part: Annotated[
        Literal["ecp5-25k", "ecp5-45k", "ecp5-85k"] | None,
        Field(description="Also place and route on this FPGA, for LUTs, block RAMs and the clock rate."),
    ] = None


class OnnxOptions:
    streaming: Annotated[
        bool, Field(description="One time step a call, with the state as inputs and outputs.")
    ] = False


class NirOptions:
    dt: Annotated[float | None, Field(description="The time step in seconds. By default 0.0001.")] = None


class LavaOptions:
    stock: Annotated[bool, Field(description="Use only Lava's stock process models (slower).")] = False


class Loihi2Options(LavaOptions):
    chip: Annotated[
        Path | None,
        Field(title="FILE", description="Another chip's limits, in TOML, for the estimate of cores."),
    ] = None
