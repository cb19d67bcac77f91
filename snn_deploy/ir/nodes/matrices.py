"""Matrix products."""

from collections.abc import Sequence
from math import prod

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from snn_deploy.ir.nodes.base import Node, Parameters, operation
from snn_deploy.ir.windows import Shape


@operation
class Linear(Node):
    """y = x weight^T + bias, on the last axis."""

    weight: np.ndarray
    bias: np.ndarray | None = None

    words = "is a linear layer"

    def fits(self, given: Sequence[Shape]) -> bool:
        return self.weight.shape == (self.shape[-1], given[0][-1]) and self.shape[:-1] == given[0][:-1]

    def holds(self, name: str, shape: Shape, steps: int) -> bool:
        return name != "bias" or shape == self.weight.shape[:1]

    def evaluate(self, parameters: Parameters, given: Sequence[Tensor], first_step: int = 0) -> Tensor:
        return F.linear(given[0], parameters["weight"], parameters.get("bias"))

    def dense_operations(self, given: Sequence[Shape]) -> int:
        return prod(self.shape) * self.weight.shape[1]


@operation
class MatMul(Node):
    """(heads, n, k) times (heads, k, m)."""

    arity = range(2, 3)
    words = "multiplies two signals as matrices"

    def fits(self, given: Sequence[Shape]) -> bool:
        left, right = given
        inner = len(left) == len(right) == 3 and right[:2] == (left[0], left[2])
        return inner and self.shape == (*left[:2], right[2])

    def evaluate(self, parameters: Parameters, given: Sequence[Tensor], first_step: int = 0) -> Tensor:
        return given[0] @ given[1]

    def dense_operations(self, given: Sequence[Shape]) -> int:
        return prod(given[0]) * self.shape[-1]
