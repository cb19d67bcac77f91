"""A chip's limits, for the fit estimate. `loihi2.toml` explains each field."""

import tomllib
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt, ValidationError

from snn_deploy.targets import DeployError

DEFAULT_CHIP = Path(__file__).with_name("loihi2.toml")
MAX_FILE_BYTES = 2**16


class Chip(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True)

    version: Literal[1, 2] = 1
    name: str
    cores: PositiveInt
    neurons_per_core: int = Field(gt=0, le=2**24)
    bytes_per_core: int = Field(gt=0, le=2**50)
    longest_delay: NonNegativeInt
    bytes_per_neuron: int = Field(ge=0, le=1024)
    weight_bits: int = Field(gt=0, le=64)
    index_bits: int = Field(ge=0, le=64)
    delay_bits: int = Field(ge=0, le=64)
    shared_kernels: bool
    packing: Literal["tight", "tiles"] = "tight"
    word_bits: int = Field(default=64, gt=0, le=1024)
    row_bits: int = Field(default=0, ge=0, le=1024)
    sparse_below: float = Field(default=0.1, ge=0, le=1)


def load_chip(path: Path | None) -> Chip:
    path = Path(path or DEFAULT_CHIP)
    try:
        with path.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
        if len(data) > MAX_FILE_BYTES:
            raise DeployError(f"{path} is not a chip description: it is over {MAX_FILE_BYTES:,} bytes")
        return Chip.model_validate(tomllib.loads(data.decode("utf-8-sig")))
    except OSError as error:
        raise DeployError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise DeployError(f"{path} is not UTF-8 text; save it as UTF-8") from error
    except ValidationError as error:
        faults = "; ".join(f"{fault['loc'][0]}: {fault['msg'].lower()}" for fault in error.errors())
        raise DeployError(f"{path}: {faults}. {DEFAULT_CHIP} is an example.") from error
    except (ValueError, RecursionError) as error:
        raise DeployError(f"{path} is not valid TOML: {error}") from error
