"""Calls that are something simpler for every input: a straight-through estimator, or a test of a spike."""

from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.frontends.pytorch.tracing.positions import Positions
from snn_deploy.frontends.pytorch.tracing.program import ELEMENTWISE, Op, OpKind, TracedProgram, TracedTensor

DEPTH = 8  # how many operations back a proof may look


def applied(
    program: TracedProgram, operand: TracedTensor, function: str, *scalars: float
) -> TracedTensor | None:
    """x, if `operand` is function(x, *scalars)."""
    op = program.producer(operand)
    if op is None or op.kind is not OpKind.FUNCTION or op.attributes.function != function:
        return None
    x, *others = op.operands
    fits = x.shape == operand.shape and all(map(is_scalar, others, scalars))
    return x if fits else None


def is_scalar(operand: TracedTensor, value: float) -> bool:
    return operand.value is not None and operand.value.size == 1 and operand.value.item() == value


def is_binary(program: TracedProgram, operand: TracedTensor, depth: int = DEPTH) -> bool:
    if operand.labels is None:
        return operand.value is not None and bool(np.isin(operand.value, (0, 1)).all())
    return depth > 0 and all(_gives_binary(program, op, depth - 1) for op in program.sources(operand))


def is_count(program: TracedProgram, operand: TracedTensor, depth: int = DEPTH) -> bool:
    """Whether it is a sum of spikes."""
    op = program.producer(operand)
    if op and depth and op.kind is OpKind.SUM and set(op.attributes.weights) == {1}:
        return all(is_count(program, x, depth - 1) for x in op.operands)
    return is_binary(program, operand)


def _gives_binary(program: TracedProgram, op: Op, depth: int) -> bool:
    if op.kind is OpKind.THRESHOLD:
        return True
    attributes = op.attributes
    complements = attributes.weights == (1, -1) and is_scalar(op.operands[0], 1)
    picks = attributes.function in ("min", "max", "where") or isinstance(attributes.node, ir.MaxPool)
    keeps_binary = complements or picks or op.kind is OpKind.PRODUCT
    return keeps_binary and all(is_binary(program, x, depth) for x in op.operands)


def is_minus_infinity(program: TracedProgram, operand: TracedTensor, depth: int = 2) -> bool:
    """True of a potential minus an infinite threshold, which is how some models make a readout."""
    op = program.producer(operand)
    if op is None or op.kind is not OpKind.SUM or not depth:
        return False
    terms = zip(op.attributes.weights, op.operands, strict=True)
    return any(
        is_scalar(x, -np.inf * weight) or (weight > 0 and is_minus_infinity(program, x, depth - 1))
        for weight, x in terms
    )


def left_by_cancelling(
    program: TracedProgram, terms: list[tuple[float, TracedTensor]]
) -> TracedTensor | None:
    """What the sum comes to, if that is one earlier result or zero: (spike - soft) + soft is the spike."""
    shape, weights = terms[0][1].shape, dict[Op, float]()
    size = prod(shape)
    for _ in range(3):  # each round opens the latest sum among the terms
        for weight, operand in terms:
            op = program.producer(operand)
            if op is None or not operand.holds_data:
                return None
            is_broadcast = operand.shape != terms[0][1].shape or op.size != size
            if is_broadcast:
                return None
            op = next((other for other in weights if _same_result(program, op, other, DEPTH)), op)
            weights[op] = weights.get(op, 0) + weight
        weights = {op: weight for op, weight in weights.items() if weight}
        if not weights:
            return TracedTensor(shape, value=np.zeros(()))
        if list(weights.values()) == [1]:
            return TracedTensor(shape, Positions(next(iter(weights)).first_label, size))
        latest = max((op for op in weights if op.kind is OpKind.SUM), key=lambda op: op.index, default=None)
        if latest is None:
            break
        factor = weights.pop(latest)
        terms = [(factor * w, x) for w, x in zip(latest.attributes.weights, latest.operands, strict=True)]
    return None


def same_values(program: TracedProgram, a: TracedTensor, b: TracedTensor, depth: int = DEPTH) -> bool:
    """Whether they are equal for every input: the same elements, or computed alike from the same elements."""
    if a.value is not None and b.value is not None:
        return np.array_equal(a.value, b.value)
    if a.shape != b.shape or a.labels is None or b.labels is None:
        return False
    if a.labels == b.labels:
        return True
    ours, theirs = program.sources(a), program.sources(b)
    if len(ours) != 1 or len(theirs) != 1:
        return False
    same_elements = a.labels.moved(-ours[0].first_label) == b.labels.moved(-theirs[0].first_label)
    return same_elements and _same_result(program, ours[0], theirs[0], depth)


def _same_result(program: TracedProgram, left: Op, right: Op, depth: int) -> bool:
    if left is right:
        return True
    if not depth or left.kind not in ELEMENTWISE | {OpKind.REDUCE}:
        return False
    if (left.kind, left.shape, left.attributes) != (right.kind, right.shape, right.attributes):
        return False
    return all(
        same_values(program, a, b, depth - 1) for a, b in zip(left.operands, right.operands, strict=True)
    )
