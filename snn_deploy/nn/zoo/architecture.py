"""Everything that decides the structure of a zoo network."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, model_validator

from snn_deploy.nn.settings import CheckedSettings, CommaSeparated
from snn_deploy.nn.surrogates import Surrogate

Name = Literal[
    "demo",
    "resnet18",
    "resnet19",
    "resnet20",
    "resnet34",
    "sew-resnet18",
    "sew-resnet19",
    "sew-resnet20",
    "sew-resnet19-rte",
    "sew-resnet20-rte",
    "vgg9",
    "spikformer",
]
Extent = Annotated[int, Field(gt=0, le=4096)]


class Architecture(CheckedSettings):
    """An option left at None takes the value that the network has in its paper."""

    name: Name
    input_shape: tuple[Extent, Extent, Extent] = (3, 32, 32)
    classes: int = Field(10, ge=2, le=100_000)
    steps: int = Field(4, gt=0, le=10_000)
    temporal: bool = False
    width: float = Field(1.0, gt=0, le=8)
    mean: Annotated[tuple[float, ...] | None, CommaSeparated] = None
    std: Annotated[tuple[PositiveFloat, ...] | None, CommaSeparated] = None

    decay: float | None = Field(None, ge=0, le=1)
    threshold: PositiveFloat | None = None
    surrogate: Surrogate | None = None
    surrogate_width: PositiveFloat | None = None
    detach_reset: bool = True

    shift: Literal["none", "paper", "past"] = "none"
    shift_on: Literal["spikes", "currents"] = "spikes"
    shift_folds: int = Field(32, ge=3, le=4096)
    shift_alpha: float = 0.5
    shift_order: str = Field("LR0", pattern="^[LR0]{3}$")
    shift_random: bool = True
    shift_training_only: bool = False

    @model_validator(mode="after")
    def _statistics_match_channels(self) -> Self:
        channels = self.input_shape[0]
        if any(values is not None and len(values) not in (1, channels) for values in (self.mean, self.std)):
            raise ValueError(f"mean and std take one value, or one for each of the {channels} channels")
        return self
