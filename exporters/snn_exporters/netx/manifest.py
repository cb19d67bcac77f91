"""What our own exports say beside their layers, in the file's attribute `snn_deploy`."""

from pathlib import Path
from typing import Annotated, Literal

import h5py
from pydantic import BaseModel, Field, PositiveInt, ValidationError

from snn_deploy import ir
from snn_deploy.targets import DeployError, StoredPreprocessing

Scale = Annotated[float, Field(gt=1e-30, lt=1e30)]
Shape = Annotated[tuple[PositiveInt, ...], Field(min_length=1, max_length=16)]


class Interface(BaseModel):
    input_shape: Shape
    input_scale: Scale
    input_limit: int = Field(gt=0, lt=2**23)
    output_shape: Shape
    output_scale: Scale
    output_first_step: Literal[0]
    readout: ir.Readout
    preprocessing: StoredPreprocessing | None = None


class LayerSource(BaseModel):
    """Where in the model a layer came from."""

    path: str = Field(min_length=1)
    role: str


class NetxManifest(BaseModel):
    version: Literal[1]
    steps: PositiveInt
    interface: Interface
    neurons: dict[str, LayerSource]


def manifest_in(path: Path) -> NetxManifest | None:
    """Call it after `read_tree`, which refuses the files that hang the HDF5 library."""
    try:
        with h5py.File(path, "r") as file:
            if "snn_deploy" not in file.attrs:
                return None
            if not h5py.check_string_dtype(file.attrs.get_id("snn_deploy").dtype):
                raise TypeError("not text")
            return NetxManifest.model_validate_json(file.attrs["snn_deploy"])
    except ValidationError as error:
        fault = error.errors()[0]
        if fault["loc"] == ("version",):
            raise DeployError(f"{path} is of a version that this snn-deploy cannot read; upgrade") from error
        where = ".".join(map(str, fault["loc"])) or "text"
        raise DeployError(f"{path} has a damaged snn_deploy attribute: {where}: {fault['msg']}") from error
    except (OSError, KeyError, ValueError, TypeError, RuntimeError) as error:
        raise DeployError(f"{path} has a damaged snn_deploy attribute") from error
