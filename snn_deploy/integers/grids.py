"""The one rounding of weights: whole numbers times a step for each output channel.

It is in torch, so that training can round a user's weight exactly as an export will.
"""

from typing import NamedTuple

import torch
from torch import Tensor

GRID_BITS = 8  # the widest grid that is looked for
TOLERANCE = 1e-6  # of a channel's largest weight: a few roundings to float32, as in folding a batch norm
REACHES = 41  # that are tried, from a channel's largest weight down to a fifth of it


class Levels(NamedTuple):
    """By output channel, `integers` [channels, weights] times `steps` [channels, 1] stand for the weights.

    They are the weights where `exact`. A step is negative where that saves a bit, as for the levels -7 to 8.
    """

    integers: Tensor
    steps: Tensor
    exact: Tensor


def rounded(weight: Tensor, bits: int) -> Tensor:
    """What an export with `--bits` makes of a weight whose first axis is the output channel. No gradient."""
    integers, steps, _ = levels_of(weight.detach().cpu(), bits)
    return (integers * steps).reshape(weight.shape).to(weight)


def levels_of(weight: Tensor, bits: int, grid_bits: int = GRID_BITS) -> Levels:
    """A channel on a grid of up to `grid_bits` keeps it. Any other is rounded to `bits`. Zeros stay zeros."""
    rows = weight.reshape(len(weight), -1).double()
    most = 2 ** (bits - 1) - 1
    steps = _grid_steps(rows, 2 ** (min(grid_bits, GRID_BITS) - 1), most + 1)
    exact = steps[:, 0] != 0
    steps[~exact] = _fitted_steps(rows[~exact], most, search=bits < GRID_BITS)
    integers = (rows / steps).round()
    return Levels(torch.where(exact[:, None], integers, integers.clamp(-most, most)), steps, exact)


def _grid_steps(rows: Tensor, reach: int, usual_reach: int) -> Tensor:
    """For each row, the coarsest step whose levels from -`reach` to `reach` - 1 hold it, or else zero."""
    sizes = rows.abs()
    largest = sizes.amax(1, keepdim=True)
    smallest = sizes.where(sizes > 0, largest).amin(1, keepdim=True)
    empty = largest == 0
    usual_step = float(largest.max() or 1) / reach
    steps = torch.where(empty, usual_step, torch.zeros_like(largest))
    tops = torch.arange(1, reach + 1)  # the level of the largest weight
    # The smallest weight rules out nearly every level, at no cost.
    possible = _is_level(smallest / largest * tops, tops)
    # One row in fifty with only two sizes lies on some fine grid by chance, and must not widen its layer.
    two_sizes = ((sizes == 0) | (sizes == smallest) | (sizes == largest)).all(1, keepdim=True)
    possible &= ~(two_sizes & (tops > usual_reach))
    for top in tops[possible.any(0)].tolist():
        [tried] = torch.where(possible[:, top - 1] & (steps[:, 0] == 0))
        levels = rows[tried] / largest[tried] * top
        on_grid = (_is_level(levels.abs(), top) | (levels == 0)).all(1, keepdim=True)
        has_top, has_bottom = ((levels.round() == end).any(1, keepdim=True) for end in (top, -top))
        is_power_of_two = top > 1 and top & top - 1 == 0
        sign = torch.where(has_top & ~has_bottom & is_power_of_two, -1, 1)
        fits = ~(has_top & has_bottom) | (top < reach)
        steps[tried] = torch.where(on_grid & fits, sign * largest[tried] / top, 0)
    return steps


def _is_level(values: Tensor, top: Tensor | int) -> Tensor:
    """Whether each is a whole number from 1 up."""
    return (values - values.round().clamp(min=1)).abs() <= TOLERANCE * top


def _fitted_steps(rows: Tensor, most: int, search: bool) -> Tensor:
    """The step that reaches each row's largest weight or, with `search`, the one of least squared error."""
    whole = rows.abs().amax(1, keepdim=True) / most
    if not search:
        return whole
    candidates = whole * torch.linspace(1, 0.2, REACHES)
    errors = [
        ((rows / step).round_().clamp_(-most, most) * step - rows).square_().sum(1)
        for step in candidates.split(1, dim=1)
    ]
    return candidates.gather(1, torch.stack(errors, dim=1).argmin(1, keepdim=True))
