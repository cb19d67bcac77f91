"""How many non-zero weights each input element of a layer reaches."""

from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from snn_deploy.ir import Shape
from snn_deploy.ir.windows import window_sources


def nonzero_count(weights: Tensor) -> int:
    values = weights.detach().to_dense()
    if values.is_cpu and values.dtype is torch.float32:  # NumPy is several times as fast as torch here
        return int(np.count_nonzero(values.numpy() != 0))
    return int(torch.count_nonzero(values))


def sliding_fan_out(used: np.ndarray, groups: int, sources: np.ndarray, given: Shape) -> np.ndarray:
    """How many of a convolution's `used` weights each element of an input of shape `given` reaches."""
    grouped = used.reshape(groups, len(used) // groups, -1)
    by_tap = grouped.sum(1, dtype=np.int32).reshape(given[0], -1).T
    reached = np.zeros((prod(given[1:]), given[0]), np.int32)
    for read, weights in zip(sources, by_tap, strict=True):
        reached[read[read >= 0]] += weights
    return reached.T.reshape(given)


def full_fan_out(weight_shape: Shape, groups: int, sources: np.ndarray, given: Shape) -> np.ndarray:
    """The same if no weight is zero. Every output channel of a group is then alike, so one stands for all."""
    one_each = np.ones((groups, *weight_shape[1:]), bool)
    return sliding_fan_out(one_each, groups, sources, given) * (weight_shape[0] // groups)


class FanOut(NamedTuple):
    """Of a running layer, on the model's device."""

    reach: Tensor  # as `measuring.layer_input` takes it
    synapses: float  # its sum for one row of the input, or the mean of that over a batch of matrices

    @classmethod
    def of(cls, reach: Tensor) -> "FanOut":
        return cls(reach.int().flatten(), float(reach.sum()))

    @classmethod
    def of_matrix(cls, used: Tensor) -> "FanOut":
        """`used` is [inputs, outputs], or a batch of those."""
        reach = used.sum(-1)
        if used.ndim == 2:
            return cls.of(reach)
        return cls(reach[:, None], float(reach.sum()) / len(reach))


class ConvGeometry(NamedTuple):
    """All that a convolution's connections depend on, except the values of its weights."""

    given: Shape
    shape: Shape
    weight_shape: Shape
    stride: Shape
    padding: Shape
    dilation: Shape
    transposed: bool
    groups: int

    def fan_out(self, weight: Tensor) -> FanOut:
        if nonzero_count(weight) == weight.numel():
            return self.fully_connected(weight.device)
        return self.fan_out_of_used(weight != 0)

    @lru_cache(maxsize=256)  # noqa: B019 (it holds only numbers)
    def fully_connected(self, device: torch.device) -> FanOut:
        if self.transposed:
            return self.fan_out_of_used(torch.ones(self.weight_shape, dtype=torch.bool, device=device))
        reach = full_fan_out(self.weight_shape, self.groups, self._sources(), self.given)
        return FanOut.of(torch.tensor(reach, device=device))

    def fan_out_of_used(self, used: Tensor) -> FanOut:
        if self.transposed:  # each input reaches the outputs that an ordinary convolution would read
            convolve = getattr(F, f"conv{used.ndim - 2}d")
            ones = torch.ones(1, self.groups, *self.shape[1:], dtype=torch.float64, device="cpu")
            by_tap = used.sum(1, keepdim=True).cpu().double()
            sums = convolve(ones, by_tap, None, self.stride, self.padding, self.dilation, self.groups)
            return FanOut.of(sums[(0, *map(slice, self.given))].long().to(used.device))
        reach = sliding_fan_out(used.cpu().numpy(), self.groups, self._sources(), self.given)
        return FanOut.of(torch.tensor(reach, device=used.device))

    def _sources(self) -> np.ndarray:
        window = self.weight_shape[2:], self.stride, self.padding, self.dilation
        return window_sources(self.given[1:], self.shape[1:], *window)
