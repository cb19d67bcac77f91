"""The output of `profile --json`, read back. Keys that later releases added have defaults."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from snn_deploy.messages.errors import DeployError
from snn_energy import CostTable

MAX_BYTES = 2**28

Amount = Annotated[float, Field(ge=0, le=1e30, allow_inf_nan=False)]


class Amounts(BaseModel):
    ac: Amount
    mac: Amount
    energy_j: Amount


class StoredLayer(Amounts):
    name: str


class StoredProfile(BaseModel):
    schema_version: Literal[1]
    convention: str
    tech: CostTable
    per_sample: Amounts
    layers: list[StoredLayer]
    conventions: dict[str, Amounts] = {}
    samples: int | None = None
    timesteps: int | None = None
    input_kind: str | None = None
    counted_on: str | None = None  # the first release wrote none
    model: str | None = None
    data: str | None = None
    unpriced: list[object] = []
    warnings: list[str] = []
    accuracy: Amount | None = None
    mse: Amount | None = None
    r2: Annotated[float, Field(allow_inf_nan=False)] | None = None
    firing_rate: Amount | None = None
    parameters: Amount | None = None
    footprint_bytes: Amount | None = None
    connection_sparsity: Amount | None = None
    activation_sparsity: Amount | None = None
    dense_synaptic_operations: Amount | None = None
    step_time_s: Amount | None = None
    latency_s: Amount | None = None
    mean_power_w: Amount | None = None


def read_profile(path: Path, action: str) -> StoredProfile:
    """`action` completes "cannot ..." in an error."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) <= MAX_BYTES:
            return StoredProfile.model_validate_json(text)
        fault = f"it is larger than the limit of {MAX_BYTES // 2**20} MB"
    except OSError as error:
        fault = str(error.strerror)
    except UnicodeDecodeError:
        fault = "it is not UTF-8 text; save the output of profile --json as UTF-8"
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "file"
        fault = f"it is not version 1 of the output of profile --json ({where}: {first['msg']})"
    raise DeployError(f"cannot {action} {path}: {fault}")


def prices(table: CostTable) -> dict[str, float]:
    return {action: cost.joules for action, cost in table.costs.items()}
