"""One ATen call that is being translated, and the operations that its translation may emit."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from snn_deploy.frontends.pytorch.tracing.identities import (
    applied,
    is_binary,
    is_minus_infinity,
    is_scalar,
    left_by_cancelling,
)
from snn_deploy.frontends.pytorch.tracing.labels import LabelStore, constant
from snn_deploy.frontends.pytorch.tracing.positions import Positions
from snn_deploy.frontends.pytorch.tracing.program import (
    ELEMENTWISE,
    Attributes,
    CallResult,
    OpKind,
    TracedProgram,
    TracedTensor,
    latest_move,
)
from snn_deploy.frontends.pytorch.tracing.sites import CallNumber, OpSite
from snn_deploy.ir import Shape
from snn_deploy.ir.functions import FUNCTIONS

ONE = constant(1.0)
_broadcast = lru_cache(maxsize=256)(np.broadcast_shapes)

# On constants these leave no operation. A threshold or a norm does, as it may be step 0 of a layer.
_FOLDED = frozenset({OpKind.SUM, OpKind.PRODUCT, OpKind.FUNCTION})


class Unsupported(Exception):
    """This form of the call has no node. That matters only if the model's output depends on it."""


class AtenCall:
    """`arguments` are by their names in the ATen schema and in its order, with defaults filled in."""

    def __init__(
        self,
        program: TracedProgram,
        label_store: LabelStore,
        site: OpSite,
        arguments: dict[str, Any],
        number: CallNumber | None,
    ) -> None:
        self.program, self.label_store, self.site = program, label_store, site
        self.arguments = arguments
        self.number = number
        self.result: Tensor  # the first output; of an in-place call, as it was before
        self._emitted = 0

    def __getitem__(self, name: str) -> TracedTensor:
        return self.label_store.read(self.arguments[name])

    def parameter(self, name: str) -> np.ndarray | None:
        """A weight, which must not depend on the data."""
        tensor = self.arguments[name]
        if self.label_store.holds_data(tensor):
            raise Unsupported(f"computes its {name} from the data; only fixed weights can be deployed.")
        return None if tensor is None else tensor.detach().float().numpy()

    def emit(
        self,
        kind: OpKind,
        operands: Sequence[TracedTensor],
        evaluate: Callable[..., ArrayLike],
        attributes: Attributes,
        shape: Shape | None = None,
    ) -> TracedTensor:
        """Add an operation. `evaluate` gives its result from the operands' values, if none holds data."""
        if shape is None:
            shape = _broadcast(*(operand.shape for operand in operands))
        self._emitted += 1
        known = None
        if not any(operand.holds_data for operand in operands):
            with np.errstate(all="ignore"):
                known = np.asarray(evaluate(*(operand.value for operand in operands)), float)
            if kind in _FOLDED and all(operand.labels is None for operand in operands):
                return TracedTensor(shape, value=known)
        site = self.site._replace(function=f"{self.site.function}/{self._emitted}")
        result = self.program.add(kind, shape, operands, site, known, attributes).result
        moved = latest_move([operand.last_move for operand in operands])
        if moved and kind in ELEMENTWISE and kind is not OpKind.THRESHOLD:
            return replace(result, last_move=moved)
        return result

    def layer(
        self, kind: OpKind, operands: Sequence[TracedTensor], shape: Shape, attributes: Attributes
    ) -> TracedTensor:
        """An operation whose result, on constants, is what torch has just computed."""

        def computed(*_: np.ndarray) -> np.ndarray:
            return self.result.detach().double().numpy().reshape(shape).copy()

        return self.emit(kind, operands, computed, attributes, shape)

    def sum(self, *terms: tuple[float, TracedTensor]) -> TracedTensor:
        weights, operands = zip(*terms, strict=True)
        if len(terms) > 1 and (left := left_by_cancelling(self.program, list(terms))):
            return left

        def total(*values: np.ndarray) -> ArrayLike:
            return sum(weight * value for weight, value in zip(weights, values, strict=True))

        return self.emit(OpKind.SUM, operands, total, Attributes(weights=weights))

    def product(
        self, left: TracedTensor, right: TracedTensor, divisor: TracedTensor | None = None
    ) -> TracedTensor:
        return self.emit(OpKind.PRODUCT, [left, right], np.multiply, Attributes(divisor=divisor))

    def apply(self, function: str, *operands: TracedTensor) -> TracedTensor:
        """One of the element-wise functions that formulas are written in."""

        def evaluate(*values: np.ndarray) -> np.ndarray:
            return FUNCTIONS[function].evaluate(*map(torch.tensor, values)).numpy()

        simpler = self._as_spikes(function, *operands)
        return simpler or self.emit(OpKind.FUNCTION, operands, evaluate, Attributes(function=function))

    def _as_spikes(self, function: str, x: TracedTensor, *others: TracedTensor) -> TracedTensor | None:
        """Functions that leave spikes as they are, and thresholds that are written without a comparison."""
        program = self.program
        rectifies = function == "max" and is_scalar(others[0], 0)
        rounds = function in ("floor", "ceil", "trunc", "round", "sign")
        caps = function == "min" and is_scalar(others[0], 1)
        if not (rectifies or rounds or caps):
            return None
        if is_binary(program, x):
            return x
        if rectifies and (inner := applied(program, x, "sign")):  # relu(sign(v))
            return self.threshold(inner, inclusive=False)
        capped = applied(program, x, "min", 1)
        inner = applied(program, capped or x, "max", 0)
        if inner and (function == "sign" or (capped and function == "ceil")):  # sign(relu(v))
            return self.threshold(inner, inclusive=False)
        if inner and capped and function == "round":  # round(clamp(v, 0, 1)); a half goes to the even 0
            return self.threshold(self.sum((1, inner), (-1, constant(0.5))), inclusive=False)
        if inner and capped and rounds:  # floor(clamp(v, 0, 1))
            return self.threshold(self.sum((1, inner), (-1, ONE)), inclusive=True)
        return None

    def complement(self, binary: TracedTensor) -> TracedTensor:
        return self.sum((1, ONE), (-1, binary))

    def blend(self, share: TracedTensor, chosen: TracedTensor, otherwise: TracedTensor) -> TracedTensor:
        kept = self.product(self.complement(share), otherwise)
        return self.sum((1, self.product(share, chosen)), (1, kept))

    def choose(self, condition: TracedTensor, chosen: TracedTensor, otherwise: TracedTensor) -> TracedTensor:
        """`torch.where`. With a constant condition it is linear, and is written as a sum."""
        if condition.labels is not None:
            return self.apply("where", condition, chosen, otherwise)
        return self.blend(condition, _finite(chosen), _finite(otherwise))

    def threshold(self, excess: TracedTensor, inclusive: bool) -> TracedTensor:
        if is_minus_infinity(self.program, excess):
            return TracedTensor(excess.shape, value=np.zeros(()))
        compare = np.greater_equal if inclusive else np.greater
        return self.emit(OpKind.THRESHOLD, [excess], lambda x: compare(x, 0), Attributes(inclusive=inclusive))

    def gives(self, result: TracedTensor, inverted: bool = False) -> TracedTensor:
        """This call gives `result`, or 1 - `result`. If those are spikes, the check reads them here."""
        op = self.program.producer(result)
        # Whether torch makes a clone depends on the batch size.
        if op and self.number and self.number.name != "clone" and op.size == self.result.numel():
            self.program.results.setdefault(op, CallResult(self.number, tuple(self.result.shape), inverted))
        return result

    def arranged(
        self, operand: TracedTensor, shape: Shape, axes: tuple[int, ...] | None = None
    ) -> TracedTensor:
        """`operand`, transposed by `axes`, then reshaped."""
        labels, value = operand.labels, operand.value
        axes = axes or tuple(range(len(operand.shape)))
        long_axes = [axis for axis in axes if operand.shape[axis] > 1]
        if labels is not None and long_axes != sorted(long_axes):
            labels = Positions.of(labels.array().reshape(operand.shape).transpose(axes))
        if value is not None and value.size > 1:
            value = np.broadcast_to(value, operand.shape).transpose(axes).reshape(shape)
        assert prod(shape) == prod(operand.shape)
        return TracedTensor(shape, labels, value, operand.last_move)


def _finite(operand: TracedTensor) -> TracedTensor:
    """A mask of -inf must give 0 where it is not chosen."""
    if operand.value is None or np.isfinite(operand.value).all():
        return operand
    return replace(operand, value=np.nan_to_num(operand.value.astype(np.float32)).astype(float))
