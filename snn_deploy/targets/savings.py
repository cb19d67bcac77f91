"""What a target can make of cheaper weights, so that `tune` takes away only what it pays for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class WeightedLayer(NamedTuple):
    """`integers` are [outputs, inputs of a group, *kernel]. `density` of its inputs are not zero."""

    integers: np.ndarray
    groups: int
    takes_spikes: bool
    density: float


class WeightCost(NamedTuple):
    """`instructions` are for one input that is not zero, at one tap. Only their ratios are used."""

    flash_bytes: float
    instructions: float


@dataclass(frozen=True, kw_only=True)
class Savings:
    """It stores weights in any of `bits`, and skips the zeros of `block` neighbouring outputs at once.

    A target with an `estimate` can be given budgets of flash and instructions. The `details` from its `write`
    or `measure` must then hold `flash_bytes` and `emulated_instructions`, and as `layers` the `path`,
    `flash_bytes` and `instructions` of each. Those are what is reported: the estimate only steers.
    """

    bits: tuple[int, ...] = (8,)
    block: int = 1
    estimate: Callable[[WeightedLayer], WeightCost] | None = None
