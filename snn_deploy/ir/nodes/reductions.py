"""Operations across the elements of one step."""

from collections.abc import Sequence
from enum import StrEnum
from math import prod

import torch.nn.functional as F
from torch import Tensor

from snn_deploy.ir.bounds import ANY, Bounds
from snn_deploy.ir.nodes.base import Node, Parameters, Signal, operation, spikes_if, widest
from snn_deploy.ir.windows import Shape


class Reduction(StrEnum):
    SUM = "sum"
    MAX = "max"
    MIN = "min"


@operation
class Reduce(Node):
    """Over the last axis, which stays with length 1."""

    reduction: Reduction

    @property
    def words(self) -> str:
        return f"takes the {self.reduction} over the last axis"

    def fits(self, given: Sequence[Shape]) -> bool:
        return self.shape == (*given[0][:-1], 1)

    def bounds(self, given: Sequence[Bounds]) -> Bounds:
        return given[0].times(Bounds(1, ANY.high, True)) if self.reduction is Reduction.SUM else given[0]

    def gives(self, incoming: Signal, whole: bool) -> Signal:
        if self.reduction is Reduction.SUM:
            return widest(incoming, Signal.SPIKE_SUM)
        return spikes_if(incoming, whole)

    def evaluate(self, parameters: Parameters, given: Sequence[Tensor], first_step: int = 0) -> Tensor:
        if self.reduction is Reduction.SUM:
            return given[0].sum(-1, True)
        return given[0].amax(-1, True) if self.reduction is Reduction.MAX else given[0].amin(-1, True)

    def elementwise_operations(self, given: Sequence[Shape]) -> int:
        return prod(given[0])

    def describe(self) -> str:
        return self.reduction.value


@operation
class Softmax(Node):
    """exp(x) over its sum along the last axis, or the logarithm of that if `log`."""

    log: bool = False

    @property
    def words(self) -> str:
        return f"takes the {'log-softmax' if self.log else 'softmax'} over the last axis"

    def bounds(self, given: Sequence[Bounds]) -> Bounds:
        return Bounds(high=0) if self.log else Bounds(0, 1)

    def evaluate(self, parameters: Parameters, given: Sequence[Tensor], first_step: int = 0) -> Tensor:
        return given[0].log_softmax(-1) if self.log else given[0].softmax(-1)

    def elementwise_operations(self, given: Sequence[Shape]) -> int:
        return 3 * prod(self.shape)  # an exponential, a sum and a division

    def describe(self) -> str:
        return "log" if self.log else ""


@operation
class Normalise(Node):
    """(x - mean) / sqrt(variance + `epsilon`) along the last axis: layer, group and instance norm."""

    epsilon: float

    words = "normalises by the mean and variance of each sample"

    def evaluate(self, parameters: Parameters, given: Sequence[Tensor], first_step: int = 0) -> Tensor:
        return F.layer_norm(given[0], self.shape[-1:], eps=self.epsilon)

    def elementwise_operations(self, given: Sequence[Shape]) -> int:
        return 5 * prod(self.shape)  # two sums, a difference, a square and a product
