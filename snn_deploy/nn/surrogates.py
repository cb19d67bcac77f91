"""Stand-ins for the derivative of a spike, as functions of potential - threshold.

Each has unit area and the value 1 at the threshold.
"""

import math
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

Surrogate = Literal["rectangular", "triangle", "sigmoid", "arctan", "gaussian"]


def _sigmoid(excess: Tensor) -> Tensor:
    value = torch.sigmoid(4 * excess)
    return 4 * value * (1 - value)


SURROGATES: dict[str, Callable[[Tensor], Tensor]] = {
    "rectangular": lambda excess: excess.abs().lt_(0.5),
    "triangle": lambda excess: excess.abs().neg_().add_(1).clamp_min_(0),
    "sigmoid": _sigmoid,
    "arctan": lambda excess: excess.square().mul_(math.pi**2).add_(1).reciprocal_(),
    "gaussian": lambda excess: excess.square().mul_(-math.pi).exp_(),
}


def spike_slope(excess: Tensor, surrogate: Surrogate, width: float) -> Tensor:
    """The surrogate, made `width` times as wide and as many times lower."""
    slope = SURROGATES[surrogate]
    return slope(excess) if width == 1 else slope(excess / width).div_(width)
