"""What each counted action costs on one technology."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

DEFAULT_TABLE = "45nm-fp32"
MAX_CHARACTERS = 20_000
JOULES = {"fJ": 1e-15, "pJ": 1e-12, "nJ": 1e-9, "J": 1.0}

Action = Literal[
    "ac", "mac", "neuron_updates", "spikes", "bias_adds", "elementwise", "delay_events", "memory_accesses"
]

_BUILT_IN = Path(__file__).with_name("tables")


class TableError(ValueError):
    """A cost table that cannot be found or read. The message gives the cause."""


class Cost(BaseModel):
    """The energy of one action, and where the figure comes from."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    value: float = Field(ge=0, le=1e9, allow_inf_nan=False)
    unit: Literal["fJ", "pJ", "nJ", "J"]
    source: str = Field(min_length=1)

    @property
    def joules(self) -> float:
        return self.value * JOULES[self.unit]


class Sram(BaseModel):
    """Memory that costs more as it grows: the energy of one access to a memory of each of `sizes` bytes.

    Spikes wait in queues of `queue_words`. A word is `word_bytes`.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    sizes: list[Annotated[int, Field(gt=0, le=2**60)]] = Field(min_length=1)
    values: list[Annotated[float, Field(ge=0, le=1e9, allow_inf_nan=False)]]
    unit: Literal["fJ", "pJ", "nJ", "J"]
    word_bytes: int = Field(gt=0, le=1024)
    queue_words: int = Field(gt=0, le=2**40)
    source: str = Field(min_length=1)

    @model_validator(mode="after")
    def _is_a_curve(self) -> Self:
        if len(self.sizes) != len(self.values) or self.sizes != sorted(set(self.sizes)):
            raise ValueError("sizes must rise, and have one of the values each")
        return self

    def joules(self, words: float) -> float:
        """One access to a memory of so many words: linear between zero and the sizes, then level."""
        value = np.interp(words * self.word_bytes, [0, *self.sizes], [0, *self.values])
        return float(value) * JOULES[self.unit]


class CostTable(BaseModel):
    """`ac` and `mac` must have a cost. Any other action that is left out is free.

    A table for a chip names the `target` that runs on it, so that the neurons of its export are priced.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    schema_version: Literal[1]
    name: str = Field(min_length=1)
    description: str = ""
    target: str | None = None
    costs: dict[Action, Cost]
    sram: Sram | None = None

    @model_validator(mode="after")
    def _prices_arithmetic(self) -> Self:
        if not {"ac", "mac"} <= self.costs.keys():
            raise ValueError("a table needs both [costs.ac] and [costs.mac]")
        return self

    def price(self, counts: Mapping[str, Any]) -> Any:
        """The joules of `counts`, which maps actions to numbers or to arrays of one shape."""
        return sum(cost.joules * counts[action] for action, cost in self.costs.items() if action in counts)


def table_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def load_table(name: str | Path = DEFAULT_TABLE) -> CostTable:
    """A built-in table by its name, or a TOML file."""
    path = _BUILT_IN / f"{name}.toml" if name in table_names() else Path(name)
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_CHARACTERS + 1)
        if len(text) <= MAX_CHARACTERS:
            return CostTable.model_validate(tomllib.loads(text))
        fault = f"it is longer than the limit of {MAX_CHARACTERS:,} characters"
    except OSError as error:
        fault = f"{error.strerror}; give a TOML file or one of {', '.join(table_names())}"
    except UnicodeDecodeError:
        fault = "it is not UTF-8 text; save it as UTF-8"
    except ValidationError as error:
        fault = "; ".join(f"{'.'.join(map(str, e['loc'])) or 'costs'}: {e['msg']}" for e in error.errors())
    except (ValueError, RecursionError) as error:
        fault = f"it is not valid TOML: {error}"
    raise TableError(f"cannot use cost table {name}: {fault}")
