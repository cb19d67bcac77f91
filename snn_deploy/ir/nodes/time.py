"""Operations that move values between steps."""

from collections.abc import Sequence
from functools import reduce
from math import prod

import numpy as np
import torch
from torch import Tensor

from snn_deploy.ir.bounds import ZERO, Bounds
from snn_deploy.ir.nodes.base import Node, Parameters, Signal, broadcasts, operation, selects, widest
from snn_deploy.ir.nodes.wiring import Wiring
from snn_deploy.ir.windows import Shape


@operation
class Shift(Node):
    """y[t] = sum over k of weights[k] x[t + offsets[k]], with x zero beyond both ends.

    Each weights[k] is per-element. The TS-SNN residual shift is one such node, alpha included.
    """

    offsets: tuple[int, ...]
    weights: np.ndarray

    words = "shifts values in time"
    varies_in_time = True

    def holds(self, name: str, shape: Shape, steps: int) -> bool:
        return shape[:1] == (len(self.offsets),) and broadcasts(shape[1:], self.shape)

    def bounds(self, given: Sequence[Bounds]) -> Bounds:
        x, parts = given[0].either(ZERO), (np.maximum(self.weights, 0), np.minimum(self.weights, 0))
        low, high, _ = reduce(Bounds.plus, (x.times(Bounds.of(part.sum(0))) for part in parts))
        return Bounds(low, high, x.whole and Bounds.of(self.weights).whole)

    def gives(self, incoming: Signal, whole: bool) -> Signal:
        return incoming if selects(self.weights) else widest(incoming, Signal.SPIKE_SUM)

    def evaluate(self, parameters: Parameters, given: Sequence[Tensor], first_step: int = 0) -> Tensor:
        taps = zip(self.offsets, parameters["weights"], strict=True)
        return reduce(torch.add, (weight * shifted(given[0], offset) for offset, weight in taps))

    def elementwise_operations(self, given: Sequence[Shape]) -> int:
        return int(np.count_nonzero(self.weights)) * prod(self.shape) // self.weights[0].size

    def describe(self) -> str:
        return "reads " + ", ".join(f"t{offset:+}" if offset else "t" for offset in self.offsets)


@operation
class Delay(Wiring):
    """y[t] = x[t - steps], zero at first. The one node that may read a later node, closing a loop.

    `used`, if given, is a per-element mask of what the readers need, and so of what takes memory.
    """

    steps: int
    used: np.ndarray | None = None

    words = "is a delay"
    varies_in_time = True

    def holds(self, name: str, shape: Shape, steps: int) -> bool:
        return broadcasts(shape, self.shape)

    def evaluate(self, parameters: Parameters, given: Sequence[Tensor], first_step: int = 0) -> Tensor:
        """Like a shift, it must be given every step."""
        return shifted(given[0], -self.steps)

    def describe(self) -> str:
        return f"reads t-{self.steps}"


@operation
class Window(Wiring):
    """y[t] = x[t] if start <= t < stop, else zero. Lowering puts one on each tap of a shift."""

    start: int
    stop: int

    varies_in_time = True

    def evaluate(self, parameters: Parameters, given: Sequence[Tensor], first_step: int = 0) -> Tensor:
        [x] = given
        steps = torch.arange(len(x), device=x.device) + first_step
        # Not a product: outside its own steps a layer may give NaN.
        return x.where(((self.start <= steps) & (steps < self.stop)).view(-1, *[1] * (x.ndim - 1)), 0)


def shifted(x: Tensor, offset: int) -> Tensor:
    """y[t] = x[t + offset], and zero beyond both ends."""
    if offset == 0:
        return x
    zeros = torch.zeros_like(x[: abs(offset)])
    return torch.cat([x[offset:], zeros] if offset > 0 else [zeros, x[:offset]])
