"""One ATen call on its way into the program, with the arithmetic that its translations are written in."""

from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snn_deploy.frontends.pytorch.tracing.identities import (
    applied,
    is_binary,
    is_minus_infinity,
    is_scalar,
    left_by_cancelling,
    producer,
)
from snn_deploy.frontends.pytorch.tracing.labels import LabelStore, constant
from snn_deploy.frontends.pytorch.tracing.positions import Positions
from snn_deploy.frontends.pytorch.tracing.program import (
    ELEMENTWISE,
    CallNumber,
    CallResult,
    OpKind,
    OpSite,
    TracedProgram,
    TracedTensor,
)
from snn_deploy.ir import Shape
from snn_deploy.ir.functions import FUNCTIONS

ONE = constant(1.0)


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
        operands: list[TracedTensor],
        shape: Shape | None = None,
        value: Any = None,
        **settings: Any,
    ) -> TracedTensor:
        """`value` computes the result from the operands' values, should none of them be live."""
        if shape is None:
            shape = np.broadcast_shapes(*(operand.shape for operand in operands))
        self._emitted += 1
        known = None
        if not any(operand.holds_data for operand in operands):
            with np.errstate(all="ignore"):
                known = np.asarray(value(*(operand.value for operand in operands)), float)
            if kind in ELEMENTWISE - {OpKind.STEP, OpKind.NORM} and all(o.labels is None for o in operands):
                return TracedTensor(shape, value=known)
        site = self.site._replace(function=f"{self.site.function}/{self._emitted}")
        op = self.program.add(kind, shape, operands, site, known, **settings)
        moves = [
            operand.moved_by
            for operand in operands
            if operand.moved_by and kind in ELEMENTWISE - {OpKind.STEP}
        ]
        return TracedTensor(shape, Positions(op.first_label, op.size), known, max(moves, default=None))

    def layer(
        self, kind: OpKind, operands: list[TracedTensor], shape: Shape, **settings: Any
    ) -> TracedTensor:
        def recorded(*_: np.ndarray) -> np.ndarray:
            return self.result.detach().double().numpy().reshape(shape).copy()

        return self.emit(kind, operands, shape, recorded, **settings)

    def sum(self, *terms: tuple[float, TracedTensor]) -> TracedTensor:
        weights, operands = zip(*terms, strict=True)
        if len(terms) > 1 and (left := left_by_cancelling(self.program, list(terms))):
            return left

        def total(*values: np.ndarray) -> Any:
            return sum(weight * value for weight, value in zip(weights, values, strict=True))

        return self.emit(OpKind.SUM, list(operands), value=total, weights=weights)

    def product(self, left: TracedTensor, right: TracedTensor, **settings: Any) -> TracedTensor:
        return self.emit(OpKind.PRODUCT, [left, right], value=np.multiply, **settings)

    def apply(self, function: str, *operands: TracedTensor) -> TracedTensor:
        """One of the element-wise functions that formulas are written in."""

        def evaluate(*values: np.ndarray) -> np.ndarray:
            return FUNCTIONS[function].evaluate(*map(torch.tensor, values)).numpy()

        simpler = self._as_spikes(function, *operands)
        return simpler or self.emit(OpKind.FUNCTION, list(operands), value=evaluate, function=function)

    def _as_spikes(self, function: str, x: TracedTensor, *others: TracedTensor) -> TracedTensor | None:
        """Functions that leave spikes as they are, and thresholds that are written without a comparison."""
        program = self.program
        rectifies = function == "max" and is_scalar(others[0], 0)
        rounds = function in ("floor", "ceil", "trunc", "round", "sign")
        if not (rectifies or rounds or (function == "min" and is_scalar(others[0], 1))):
            return None
        if is_binary(program, x):
            return x
        if rectifies and (inner := applied(program, x, "sign")):
            return self.step(inner, False)
        capped = applied(program, x, "min", 1)
        inner = applied(program, capped or x, "max", 0)
        if inner and (function == "sign" or (capped and function == "ceil")):
            return self.step(inner, False)
        if inner and capped and rounds:
            half = function == "round"
            return self.step(self.sum((1, inner), (-1, constant(0.5 if half else 1))), not half)
        return None

    def complement(self, binary: TracedTensor) -> TracedTensor:
        return self.sum((1, ONE), (-1, binary))

    def blend(self, share: TracedTensor, chosen: TracedTensor, otherwise: TracedTensor) -> TracedTensor:
        kept = self.product(self.complement(share), otherwise)
        return self.sum((1, self.product(share, chosen)), (1, kept))

    def choose(self, condition: TracedTensor, chosen: TracedTensor, otherwise: TracedTensor) -> TracedTensor:
        """It is linear if the condition is fixed."""
        if condition.labels is not None:
            return self.apply("where", condition, chosen, otherwise)
        return self.blend(condition, _finite(chosen), _finite(otherwise))

    def step(self, excess: TracedTensor, inclusive: bool) -> TracedTensor:
        if is_minus_infinity(self.program, excess):
            return TracedTensor(excess.shape, value=np.zeros(()))
        compare = np.greater_equal if inclusive else np.greater
        return self.emit(OpKind.STEP, [excess], value=lambda x: compare(x, 0), inclusive=inclusive)

    def gives(self, result: TracedTensor, inverted: bool = False) -> TracedTensor:
        """Note where a plain run shows `result`, or 1 - `result`, should that be a neuron's output."""
        op = producer(self.program, result)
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
        if labels is not None and [a for a in axes if operand.shape[a] > 1] != sorted(
            a for a in axes if operand.shape[a] > 1
        ):
            labels = Positions.of(labels.array().reshape(operand.shape).transpose(axes))
        if value is not None and value.size > 1:
            value = np.broadcast_to(value, operand.shape).transpose(axes).reshape(shape)
        assert prod(shape) == prod(operand.shape)
        return TracedTensor(shape, labels, value, operand.moved_by)


def _finite(operand: TracedTensor) -> TracedTensor:
    """A mask of -inf must give 0 where it is not chosen."""
    if operand.value is None or np.isfinite(operand.value).all():
        return operand
    return replace(operand, value=np.nan_to_num(operand.value.astype(np.float32)).astype(float))
