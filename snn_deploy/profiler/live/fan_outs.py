"""How many non-zero weights each input element of a running layer reaches."""

from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from snn_deploy.ir import Shape
from snn_deploy.ir.windows import window_sources
from snn_deploy.profiler.weights import nonzero_count, sliding_fan_out


class FanOut(NamedTuple):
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
        return cls(reach[:, None].double(), float(reach.sum()) / len(reach))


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
        # Every output channel of a group is connected alike, so one stands for all.
        one_each = torch.ones(self.groups, *self.weight_shape[1:], dtype=torch.bool, device=device)
        return FanOut.of(self.fan_out_of_used(one_each).reach * (self.weight_shape[0] // self.groups))

    def fan_out_of_used(self, used: Tensor) -> FanOut:
        kernel = self.weight_shape[2:]
        if self.transposed:  # each input reaches the outputs that an ordinary convolution would read
            convolve = getattr(F, f"conv{len(kernel)}d")
            ones = torch.ones(1, self.groups, *self.shape[1:], dtype=torch.float64)
            by_tap = used.sum(1, keepdim=True).cpu().double()
            sums = convolve(ones, by_tap, None, self.stride, self.padding, self.dilation, self.groups)
            return FanOut.of(sums[(0, *map(slice, self.given))].to(used.device))
        sources = window_sources(
            self.given[1:], self.shape[1:], kernel, self.stride, self.padding, self.dilation
        )
        reach = sliding_fan_out(used.cpu().numpy(), self.groups, sources, self.given)
        return FanOut.of(torch.tensor(reach, device=used.device))
