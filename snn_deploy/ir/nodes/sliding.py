"""Convolution and pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from snn_deploy.ir.bounds import ZERO, Bounds
from snn_deploy.ir.formula import span
from snn_deploy.ir.nodes.base import Node, Parameters, Signal, broadcasts, by, operation, spikes_if, widest
from snn_deploy.ir.windows import Padding, Shape, window_sources, windowed_shape


@operation
class Conv(Node):
    """Cross-correlation over (C, L) or (C, H, W), with `weight` as (out, in / groups, *kernel)."""

    weight: np.ndarray
    bias: np.ndarray | None = None
    stride: Shape
    padding: Padding
    dilation: Shape
    groups: int = 1

    ranks: ClassVar[Shape] = (1, 2)
    words = "is a convolution"

    def sources(self, given: Shape) -> np.ndarray:
        """[taps, output positions]: the position that each tap reads in an input of shape `given`, or -1."""
        before, kernel = tuple(width for width, _ in self.padding), self.weight.shape[2:]
        return window_sources(given[1:], self.shape[1:], kernel, self.stride, before, self.dilation)

    def fits(self, given: Sequence[Shape]) -> bool:
        outputs, inputs, *kernel = self.weight.shape
        grouped = self.groups >= 1 and outputs % self.groups == 0
        channels = grouped and (given[0][0], self.shape[0]) == (inputs * self.groups, outputs)
        return (
            channels and len(kernel) in self.ranks and _slides(self, given[0], tuple(kernel), self.dilation)
        )

    def holds(self, name: str, shape: Shape, steps: int) -> bool:
        return name != "bias" or shape == self.weight.shape[:1]

    def evaluate(self, parameters: Parameters, given: Sequence[Tensor], first_step: int = 0) -> Tensor:
        x, rank = given[0].flatten(0, 1), len(self.stride)
        before, after = zip(*self.padding, strict=True)
        if before != after:
            x, before = _padded(x, self.padding, 0.0), (0,) * rank
        convolve = (F.conv1d, F.conv2d, F.conv3d)[rank - 1]
        y = convolve(
            x, parameters["weight"], parameters.get("bias"), self.stride, before, self.dilation, self.groups
        )
        return y.unflatten(0, given[0].shape[:2])

    def dense_operations(self, given: Sequence[Shape]) -> int:
        return prod(self.shape) * (self.weight[0].size + (self.bias is not None))

    def describe(self) -> str:
        text = f"{by(self.weight.shape[2:])}, stride {by(self.stride)}"
        return f"{text}, {self.groups} groups" if self.groups > 1 else text


@operation
class Conv3d(Conv):
    """The same over (C, D, H, W). It is an operation of its own, since a target may lack it."""

    ranks = (3,)
    words = "is a 3-D convolution"


@dataclass(frozen=True, kw_only=True, eq=False)
class Pool(Node):
    """Windows over (C, L) or (C, H, W)."""

    kernel: Shape
    stride: Shape
    padding: Padding

    def fits(self, given: Sequence[Shape]) -> bool:
        rank = len(self.kernel)
        same_channels = self.shape[0] == given[0][0]
        return same_channels and rank in (1, 2) and _slides(self, given[0], self.kernel, (1,) * rank)

    def elementwise_operations(self, given: Sequence[Shape]) -> int:
        return prod(self.shape) * prod(self.kernel)

    def dense_operations(self, given: Sequence[Shape]) -> int:
        return prod(given[0])

    def describe(self) -> str:
        return f"{by(self.kernel)}, stride {by(self.stride)}"


@operation
class MaxPool(Pool):
    """The largest value in each window; padding never wins."""

    @property
    def words(self) -> str:
        return f"takes the maximum of each window of {by(self.kernel)}"

    def bounds(self, given: Sequence[Bounds]) -> Bounds:
        return given[0]

    def gives(self, incoming: Signal, whole: bool) -> Signal:
        return spikes_if(incoming, whole)

    def evaluate(self, parameters: Parameters, given: Sequence[Tensor], first_step: int = 0) -> Tensor:
        pool = F.max_pool1d if len(self.kernel) == 1 else F.max_pool2d
        x = _padded(given[0].flatten(0, 1), self.padding, -torch.inf)
        return pool(x, self.kernel, self.stride).unflatten(0, given[0].shape[:2])


@operation
class AvgPool(Pool):
    """The sum of each window over a per-element `divisor`, which is 1 for sum pooling."""

    divisor: np.ndarray

    @property
    def words(self) -> str:
        return f"sums each window of {by(self.kernel)} and divides by {span(self.divisor)}"

    def holds(self, name: str, shape: Shape, steps: int) -> bool:
        return broadcasts(shape, self.shape)

    def bounds(self, given: Sequence[Bounds]) -> Bounds:
        return given[0].either(ZERO).times(Bounds.of(prod(self.kernel))).times(Bounds.of(1 / self.divisor))

    def gives(self, incoming: Signal, whole: bool) -> Signal:
        return widest(incoming, Signal.SPIKE_SUM)

    def evaluate(self, parameters: Parameters, given: Sequence[Tensor], first_step: int = 0) -> Tensor:
        x = _padded(given[0].flatten(0, 1), self.padding, 0.0)
        lift = (1,) * (2 - len(self.kernel))  # only the 2-D pooling can leave out its divisor
        x = x.unsqueeze(2) if lift else x
        sums = F.avg_pool2d(x, lift + self.kernel, lift + self.stride, divisor_override=1)
        return sums.reshape(*given[0].shape[:2], *self.shape) / parameters["divisor"]


def _slides(node: Conv | Pool, given: Shape, kernel: Shape, dilation: Shape) -> bool:
    ranks = {len(given) - 1, len(kernel), len(node.stride), len(node.padding), len(dilation)}
    if len(ranks) > 1 or min(*kernel, *node.stride, *dilation) < 1 or np.min(node.padding) < 0:
        return False
    return node.shape[1:] == windowed_shape(given[1:], kernel, node.stride, node.padding, dilation)


def _padded(x: Tensor, padding: Padding, value: float) -> Tensor:
    widths = [width for axis in reversed(padding) for width in axis]
    return F.pad(x, widths, value=value) if any(widths) else x
