"""The JSON of `profile` and of `attack`, read back. Keys that later releases added have defaults."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Discriminator, Field, Tag, TypeAdapter, ValidationError, model_validator

from snn_deploy.messages.errors import DeployError
from snn_deploy.profiler.result import Profile
from snn_deploy.robustness.attacks import Metric, kind_and_steps
from snn_deploy.robustness.findings import Robustness
from snn_energy import CostTable

MAX_BYTES = 2**28

Amount = Annotated[float, Field(ge=0, le=1e30, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, le=1)]
Signed = Annotated[float, Field(ge=-1e30, le=1e30)]


class Amounts(BaseModel):
    ac: Amount
    mac: Amount
    energy_j: Amount


class StoredLayer(Amounts):
    name: str
    firing_rate: Amount | None = None
    conventions: dict[str, Amounts] = {}


class StoredRun(BaseModel):
    schema_version: Literal[1]
    samples: int | None = None
    timesteps: Annotated[int, Field(ge=0, le=2**31)] | None = None
    model: str | None = None
    data: str | None = None
    precision: str = "float"
    target: str | None = None  # the first release had only Loihi's integers
    warnings: list[str] = []


class StoredProfile(StoredRun):
    convention: str
    tech: CostTable
    per_sample: Amounts
    layers: list[StoredLayer]
    conventions: dict[str, Amounts] = {}
    static_layers: dict[str, str] = {"paper": "each-step"}
    draw: str | None = None
    rates_assumed: bool = False
    input_kind: str | None = None
    counted_on: str | None = None  # the first release wrote none
    unpriced: list[object] = []
    accuracy: Amount | None = None
    mse: Amount | None = None
    r2: Signed | None = None
    firing_rate: Amount | None = None
    parameters: Amount | None = None
    footprint_bytes: Amount | None = None
    connection_sparsity: Amount | None = None
    activation_sparsity: Amount | None = None
    dense_synaptic_operations: Amount | None = None
    step_time_s: Amount | None = None
    latency_s: Amount | None = None
    mean_power_w: Amount | None = None
    latency_steps: Amount | None = None
    buffer_bits: Amount | None = None
    layers_convention: str | None = Field(None, exclude=True)  # set where `under` could not reprice them

    def under(self, convention: str) -> "StoredProfile":
        """With the totals of another of its `conventions`, and the layers too where it holds them."""
        spent = self.conventions[convention]
        power = spent.energy_j / self.latency_s if self.latency_s else None
        changed: dict[str, Any] = {"convention": convention, "per_sample": spent, "mean_power_w": power}
        if all(convention in layer.conventions for layer in self.layers):
            changed["layers"] = [
                layer.model_copy(update=dict(layer.conventions[convention])) for layer in self.layers
            ]
        else:
            changed["layers_convention"] = self.convention
        return self.model_copy(update=changed)


class StoredEffort(BaseModel):
    eps: Amount
    gradients: list[str] = Field(min_length=1)
    iterations: int
    queries: int
    transfer_metric: Metric = "kl"
    valid_range: tuple[float | None, float | None] | None = None


class StoredAttack(StoredRun):
    settings: StoredEffort
    clean: Share
    worst_case: Share
    clean_plus_robust: Amount
    attacks: dict[str, Share] = Field(min_length=1)
    transferability: list[list[Signed]] | None = None
    energy_j: dict[str, Amount] = {}

    @model_validator(mode="after")
    def _well_formed(self) -> Self:
        if any(len(row) != len(self.transferability or ()) for row in self.transferability or ()):
            raise ValueError("the transferability matrix is not square")
        self.by_strength()
        return self

    def by_strength(self) -> dict[str, float]:
        """`attacks`, each named with its iterations or queries, as pgd-50. FGSM has neither."""
        named: dict[str, float] = {}
        for name, accuracy in self.attacks.items():
            kind, steps = kind_and_steps(name)
            effort = self.settings.queries if kind == "square" else steps or self.settings.iterations
            key = kind if kind == "fgsm" else f"{kind}-{effort}"
            named[key] = min(accuracy, named.get(key, 1))
        return named


def _command(content: Any) -> str:
    return "attack" if isinstance(content, dict) and "worst_case" in content else "profile"


EITHER: TypeAdapter[StoredProfile | StoredAttack] = TypeAdapter(
    Annotated[
        Annotated[StoredProfile, Tag("profile")] | Annotated[StoredAttack, Tag("attack")],
        Discriminator(_command),
    ]
)


def as_stored(result: Profile | Robustness) -> StoredProfile | StoredAttack:
    return EITHER.validate_json(json.dumps(result.to_dict()))


def read_run(path: Path, action: str) -> StoredProfile | StoredAttack:
    """`action` completes "cannot ..." in an error."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
        if len(text) <= MAX_BYTES:
            return EITHER.validate_json(text)
        fault = f"it is larger than the limit of {MAX_BYTES // 2**20} MB"
    except OSError as error:
        fault = str(error.strerror)
    except UnicodeDecodeError:
        fault = "it is not UTF-8 text; save the output of --json as UTF-8"
    except ValidationError as error:
        first = error.errors()[0]
        command, *keys = first["loc"] or ["profile or attack"]
        where = ".".join(map(str, keys)) or "file"
        fault = f"it is not version 1 of the output of {command} --json ({where}: {first['msg']})"
    raise DeployError(f"cannot {action} {path}: {fault}")


def prices(table: CostTable) -> dict[str, float]:
    return {action: cost.joules for action, cost in table.costs.items()}
