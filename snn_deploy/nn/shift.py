"""The temporal shift module of TS-SNN (Algorithm 1 and Eq. 7)."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.validation import type_checked

# The step that a direction reads, relative to the one it writes: a left shift reads the future.
OFFSETS = {"L": 1, "R": -1, "0": 0}


class _Band(NamedTuple):
    channels: slice
    offset: int


class TemporalShift(nn.Module):
    """`x + alpha * z` on [T, B, C, ...], where z is x with bands of channels moved one step in time.

    The channels form `folds` groups, and split points 0 < g1 < g2 < folds cut those into three bands.
    `order` moves each band: L reads step t + 1, R reads t - 1, and 0 stays; z is zero past both ends.
    An order without L, such as "RR0", adds no latency when deployed.

    With `random`, training draws new split points at each call. Otherwise, and always in evaluation,
    the stored `split` is used; it defaults to the mean draw, at one and two thirds. With
    `training_only`, evaluation returns x. `alpha` is learned.
    """

    split: Tensor

    @type_checked
    def __init__(
        self,
        folds: int = 32,
        alpha: float = 0.5,
        *,
        order: str = "LR0",
        split: tuple[int, int] | None = None,
        random: bool = True,
        training_only: bool = False,
    ) -> None:
        super().__init__()
        if len(order) != 3 or set(order) - set(OFFSETS):
            raise DeployError(f"order takes three of L, R and 0, such as LR0; got {order!r}")
        first, second = split or (round(folds / 3), round(2 * folds / 3))
        if not 0 < first < second < folds:
            raise DeployError(f"split points need 0 < g1 < g2 < folds; got {first}, {second} and {folds}")
        self.folds = folds
        self.order = order
        self.random = random
        self.training_only = training_only
        self.alpha = nn.Parameter(torch.tensor(float(alpha)))
        self.register_buffer("split", torch.tensor([first, second]))

    def forward(self, x: Tensor) -> Tensor:
        if self.training_only and not self.training:
            return x
        split = self.split
        if self.training and self.random:
            split = torch.randperm(self.folds - 1)[:2] + 1
        # With fewer channels than folds, the first band still gets one.
        first, second = (max(1, point * x.shape[2] // self.folds) for point in sorted(split.tolist()))
        channels = slice(0, first), slice(first, second), slice(second, None)
        bands = [_Band(band, OFFSETS[letter]) for band, letter in zip(channels, self.order, strict=True)]
        return x + self.alpha * _MoveBands.apply(x, bands)

    def extra_repr(self) -> str:
        return f"folds={self.folds}, order={self.order!r}"


class _MoveBands(torch.autograd.Function):
    """Moves each band in time. Its gradient is the opposite move, which is cheaper than autograd's slices."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bands: list[_Band]) -> Tensor:
        ctx.bands = bands
        moved = torch.zeros_like(x)
        for channels, offset in bands:
            if offset > 0:
                moved[:-1, :, channels] = x[1:, :, channels]
            elif offset < 0:
                moved[1:, :, channels] = x[:-1, :, channels]
            else:
                moved[:, :, channels] = x[:, :, channels]
        return moved

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _MoveBands.apply(gradient, [_Band(channels, -offset) for channels, offset in ctx.bands]), None
