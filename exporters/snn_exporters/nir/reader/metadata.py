"""What an snn-deploy export records under `metadata["snn_deploy"]`, as JSON."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, JsonValue, ValidationError, field_serializer

from snn_deploy import ir
from snn_deploy.targets import DeployError, StoredPreprocessing

KEY = "snn_deploy"
VERSION = 2
INPUT, VALID, OUTPUT = "input", "valid", "output"

Steps = Annotated[int, Field(ge=0, le=ir.MAX_STEPS)]


class NodeRole(StrEnum):
    """What a node does that only helps to build a layer."""

    GATE = "gate"  # a Threshold that passes spikes while `valid` is 1
    MAX = "max"  # a Threshold after a sum pool
    AND = "and"  # a Threshold on the sum of two spike trains
    LEVEL = "level"  # a Threshold that tells one of a signal's possible values from the next
    WIRING = "wiring"  # weights that only move values
    POOL = "pool"  # a kernel of ones on each channel
    SCALE = "scale"  # diagonal weights
    CONSTANT = "constant"  # what makes a constant from `valid`


class NodeOrigin(BaseModel):
    """Where a NIR node came from. It computes the model's step t at step t + `lag`.

    `path` is the model's module. `name` is the layer's, on the one node that stands for the layer itself.
    """

    path: str
    name: str | None = None
    lag: Steps = 0
    role: NodeRole | None = None


class _Versioned(BaseModel):
    version: int = 1


class ExportMetadata(_Versioned):
    """How to run the file; docs/nir.md describes the fields."""

    dt: Annotated[float, Field(gt=0, allow_inf_nan=False)]
    steps: Steps
    latency: Steps
    readout: ir.Readout
    temporal: bool | None = None
    input_kind: ir.Signal | None = None
    input_shape: ir.Shape | None = None
    output_shape: ir.Shape | None = None
    layout: ir.Layout | None = None
    output_layout: ir.Layout = ir.Layout.BATCH_TIME
    preprocessing: StoredPreprocessing | None = None
    host_readout: list[str] = []
    nodes: dict[str, NodeOrigin] = {}

    @field_serializer("preprocessing")
    def _with_its_nulls(self, preprocessing: StoredPreprocessing) -> JsonValue:
        """As every other format holds it."""
        return preprocessing.model_dump()


def parse_metadata(text: str, path: Path) -> ExportMetadata:
    try:
        if not 1 <= (version := _Versioned.model_validate_json(text).version) <= VERSION:
            raise DeployError(f"{path} has export version {version}, not {VERSION}; upgrade snn-deploy")
        return ExportMetadata.model_validate_json(text)
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, (KEY, *fault["loc"])))
        raise DeployError(f"{path} has damaged metadata; {place}: {fault['msg']}") from error
