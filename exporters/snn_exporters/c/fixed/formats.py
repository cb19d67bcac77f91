"""How integers stand for the model's values."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Scales:
    """Integers for each unit of the model, at the interface. Inputs are clamped to `input_limit` in size."""

    input: float
    input_limit: int
    step_output: float
    output: float
