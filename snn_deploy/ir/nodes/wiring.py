"""Operations that only move values."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from snn_deploy.ir.bounds import ZERO, Bounds
from snn_deploy.ir.nodes.base import ANY_NUMBER, Node, Parameters, Signal, operation
from snn_deploy.ir.windows import Shape


@dataclass(frozen=True, kw_only=True, eq=False)
class Wiring(Node):
    """Each element is one of its inputs' elements, of this step or another, or zero."""

    @property
    def words(self) -> str:
        return "moves values"

    def bounds(self, given: Sequence[Bounds]) -> Bounds:
        return reduce(Bounds.either, given, ZERO)

    def gives(self, incoming: Signal, whole: bool) -> Signal:
        return incoming


@operation
class Reshape(Wiring):
    """The same elements in the same order."""

    def fits(self, given: Sequence[Shape]) -> bool:
        return prod(self.shape) == prod(given[0])

    def evaluate(self, parameters: Parameters, given: Sequence[Tensor], first_step: int = 0) -> Tensor:
        return given[0].reshape(*given[0].shape[:2], *self.shape)


@operation
class Gather(Wiring):
    """Concatenation, slicing, transposition, broadcasting or padding.

    `index` has the node's shape and points into the inputs, flattened and joined; -1 gives zero.
    """

    index: np.ndarray

    arity = ANY_NUMBER

    @property
    def words(self) -> str:
        turned = np.arange(self.index.size).reshape(self.shape[-1], -1).T
        return (
            "moves the first axis last"
            if np.array_equal(self.index.ravel(), turned.ravel())
            else super().words
        )

    def fits(self, given: Sequence[Shape]) -> bool:
        within = self.index.min() >= -1 and self.index.max() < sum(map(prod, given))
        return self.index.shape == self.shape and bool(within)

    def evaluate(self, parameters: Parameters, given: Sequence[Tensor], first_step: int = 0) -> Tensor:
        steps = max(map(len, given))
        parts = [part.flatten(2).expand(steps, -1, -1) for part in given]
        # Index -1 reads the zero at the end.
        return F.pad(torch.cat(parts, dim=2), (0, 1))[:, :, parameters["index"].long()]
