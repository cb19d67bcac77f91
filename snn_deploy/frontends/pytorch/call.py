"""One ATen call on its way into the program, with the arithmetic that its translations are written in."""

from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snn_deploy.frontends.pytorch.positions import Positions
from snn_deploy.frontends.pytorch.program import ELEMENTWISE, Kind, Operand, Program, Site
from snn_deploy.frontends.pytorch.shadows import Shadows, constant
from snn_deploy.ir import Shape
from snn_deploy.ir.functions import FUNCTIONS

ONE = constant(1.0)


class Unsupported(Exception):
    """This form of the call has no node. That matters only if the model's output depends on it."""


class Call:
    """`arguments` are by their names in the ATen schema, with defaults filled in."""

    def __init__(
        self, program: Program, shadows: Shadows, site: Site, arguments: dict[str, Any], comparison: int
    ) -> None:
        self.program, self.shadows, self.site = program, shadows, site
        self.arguments = arguments
        self.comparison = comparison  # how many calls that may be spikes came before
        self.result: Tensor  # the first output; of an in-place call, as it was before
        self._emitted = 0

    def __getitem__(self, name: str) -> Operand:
        return self.shadows.read(self.arguments[name])

    def parameter(self, name: str) -> np.ndarray | None:
        """A weight, which must not depend on the data."""
        tensor = self.arguments[name]
        if self.shadows.live(tensor):
            raise Unsupported(f"computes its {name} from the data; only fixed weights can be deployed.")
        return None if tensor is None else tensor.detach().float().numpy()

    def emit(
        self,
        kind: Kind,
        operands: list[Operand],
        shape: Shape | None = None,
        value: Any = None,
        **settings: Any,
    ) -> Operand:
        """`value` computes the result from the operands' values, should none of them be live."""
        if shape is None:
            shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        self._emitted += 1
        known = None
        if not any(operand.live for operand in operands):
            with np.errstate(all="ignore"):
                known = np.asarray(value(*(operand.value for operand in operands)), float)
            if kind in ELEMENTWISE - {Kind.STEP, Kind.NORM} and all(o.labels is None for o in operands):
                return Operand(shape, value=known)
        site = self.site._replace(function=f"{self.site.function}/{self._emitted}")
        op = self.program.add(kind, shape, operands, site, known, **settings)
        movers = [
            operand.mover for operand in operands if operand.mover and kind in ELEMENTWISE - {Kind.STEP}
        ]
        return Operand(shape, Positions(op.first_label, op.size), known, max(movers, default=None))

    def layer(self, kind: Kind, operands: list[Operand], shape: Shape, **settings: Any) -> Operand:
        def recorded(*_: np.ndarray) -> np.ndarray:
            return self.result.detach().double().numpy().reshape(shape).copy()

        return self.emit(kind, operands, shape, recorded, **settings)

    def sum(self, *terms: tuple[float, Operand]) -> Operand:
        weights, operands = zip(*terms, strict=True)

        def total(*values: np.ndarray) -> Any:
            return sum(weight * value for weight, value in zip(weights, values, strict=True))

        return self.emit(Kind.SUM, list(operands), value=total, weights=weights)

    def product(self, left: Operand, right: Operand) -> Operand:
        return self.emit(Kind.PRODUCT, [left, right], value=np.multiply)

    def apply(self, function: str, *operands: Operand) -> Operand:
        """One of the element-wise functions that formulas are written in."""

        def evaluate(*values: np.ndarray) -> np.ndarray:
            return FUNCTIONS[function].evaluate(*map(torch.tensor, values)).numpy()

        return self.emit(Kind.FUNCTION, list(operands), value=evaluate, function=function)

    def complement(self, binary: Operand) -> Operand:
        return self.sum((1, ONE), (-1, binary))

    def choose(self, condition: Operand, chosen: Operand, otherwise: Operand) -> Operand:
        kept = self.product(self.complement(condition), otherwise)
        return self.sum((1, self.product(condition, chosen)), (1, kept))

    def step(self, excess: Operand, inclusive: bool, **settings: Any) -> Operand:
        compare = np.greater_equal if inclusive else np.greater
        return self.emit(Kind.STEP, [excess], value=lambda x: compare(x, 0), inclusive=inclusive, **settings)

    def arranged(self, operand: Operand, shape: Shape, axes: tuple[int, ...] | None = None) -> Operand:
        """`operand`, transposed by `axes`, then reshaped."""
        labels, value = operand.labels, operand.value
        axes = axes or tuple(range(len(operand.shape)))
        if labels is not None and [a for a in axes if operand.shape[a] > 1] != sorted(
            a for a in axes if operand.shape[a] > 1
        ):
            labels = Positions.of(labels.array().reshape(operand.shape).transpose(axes))
        if value is not None and value.size > 1:
            value = np.broadcast_to(value, operand.shape).transpose(axes).reshape(shape)
        assert prod(shape) == prod(operand.shape)
        return Operand(shape, labels, value, operand.mover)
