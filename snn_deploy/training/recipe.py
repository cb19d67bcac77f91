"""How to train, and the TOML presets that hold the papers' recipes."""

import tomllib
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeFloat, PositiveFloat, PositiveInt

from snn_deploy.messages.errors import DeployError
from snn_deploy.nn.settings import CheckedSettings, CommaSeparated
from snn_deploy.training.augment import Augmentation

PRESETS = Path(__file__).with_name("presets")
MAX_PRESET_BYTES = 64 * 1024


def _divide(value: Any) -> Any:
    if not (isinstance(value, str) and "/" in value):
        return value
    try:
        return float(Fraction(value))
    except (ValueError, ZeroDivisionError, OverflowError):
        raise ValueError("expected a number or a fraction such as 8/255") from None


Distance = Annotated[NonNegativeFloat, BeforeValidator(_divide)]
Seed = Annotated[int, Field(ge=0, lt=2**63)]


class Recipe(CheckedSettings):
    """The learning rate falls to zero along a cosine. `batch_size` is the total over all ranks."""

    method: Literal["ce", "tet", "at", "rat", "mppd", "trades", "rte"] = "tet"
    epochs: PositiveInt = 10
    batch_size: int = Field(64, ge=2)
    optimiser: Literal["sgd", "adamw"] = "adamw"
    learning_rate: PositiveFloat = 3e-3
    momentum: float = Field(0.9, ge=0, lt=1)
    weight_decay: NonNegativeFloat = 5e-4
    augment: Annotated[tuple[Augmentation, ...], CommaSeparated] = ()
    seed: Seed = 0

    eps: Distance = 8 / 255
    attack_steps: PositiveInt = 7
    attack_step_size: Distance | None = None
    gamma: NonNegativeFloat = 6.0
    rat_beta: float = Field(0.004, gt=0, le=0.5)
    mppd_rho: NonNegativeFloat = 1.0
    mppd_chi: float = Field(0.5, ge=0, le=1)
    sr: NonNegativeFloat = 0.0
    sr_step: PositiveFloat = 0.01

    @property
    def adversarial(self) -> bool:
        return self.method in ("at", "rat", "mppd", "trades", "rte")


class Preset(CheckedSettings):
    """Options of the zoo network and of the recipe; each is checked once the flags are merged in."""

    version: Literal[1] = 1
    model: dict[str, Any] = Field(default_factory=dict)
    training: dict[str, Any] = Field(default_factory=dict)


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def load_preset(name_or_path: str) -> Preset:
    path = PRESETS / f"{name_or_path}.toml" if name_or_path in preset_names() else Path(name_or_path)
    if not path.is_file():
        raise DeployError(f"no preset {name_or_path}; give a TOML file or one of {', '.join(preset_names())}")
    if path.stat().st_size > MAX_PRESET_BYTES:
        raise DeployError(f"{path} is too large for a preset; the limit is {MAX_PRESET_BYTES // 1024} KB")
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise DeployError(f"cannot read {path} as UTF-8 TOML: {error}") from error
    return Preset.checked(fields, f"preset {path}")
