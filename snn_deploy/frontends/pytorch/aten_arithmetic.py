"""Element-wise ATen calls, as sums, products and steps."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from snn_deploy.frontends.pytorch.call import Call, Unsupported
from snn_deploy.frontends.pytorch.program import Kind, Operand
from snn_deploy.frontends.pytorch.shadows import constant

COMPARISONS = frozenset({"gt", "ge", "lt", "le", "heaviside", "sign"})
"""The calls whose results may be spikes."""


def _add(sign: int, call: Call) -> Operand:
    if call.result.dtype is torch.bool:
        return _either(call)
    return call.sum((1, call["self"]), (sign * call.arguments.get("alpha", 1), call["other"]))


def _divide(call: Call) -> Operand:
    divisor = call["other"]
    if divisor.value is None or call.arguments.get("rounding_mode"):
        return nonlinear(call)
    with np.errstate(divide="ignore"):
        return call.product(call["self"], Operand(divisor.shape, value=np.asarray(1 / divisor.value)))


def _compare(greater: bool, inclusive: bool, call: Call) -> Operand:
    left, right = call["self"], call["other"]
    if right.live and not left.live:
        left, right, greater = right, left, not greater
    excess = call.sum((1, left), (-1, right))
    # "Below the threshold" is recorded as "does not fire".
    fires = call.step(excess, inclusive == greater, comparison=call.comparison, inverted=not greater)
    return fires if greater else call.complement(fires)


def _heaviside(call: Call) -> Operand:
    at_zero = call["values"].value
    if at_zero is None or at_zero.size > 1 or at_zero.item() not in (0, 1):
        return nonlinear(call)
    return call.step(call["self"], bool(at_zero), comparison=call.comparison, inverted=False)


def _rectify(call: Call) -> Operand:
    """relu(sign(x)) is a step."""
    x, upper = call["self"], call.arguments.get("max")
    rectifies = (
        call["min"].value == 0 if call.arguments.get("min") is not None else "min" not in call.arguments
    )
    if x.labels is not None and np.all(rectifies) and upper in (None, 1):
        frame, _ = next(call.program.frames(x.labels), (None, None))
        if frame and frame == frame.op.whole and frame.op.settings.get("function") == "sign":
            comparison = frame.op.settings["comparison"]
            return call.step(frame.op.operands[0], False, comparison=comparison, inverted=False)
    return nonlinear(call)


def _equal(call: Call) -> Operand:
    excess = call.sum((1, call["self"]), (-1, call["other"]))
    return call.sum((1, call.step(excess, True)), (-1, call.step(excess, False)))


def truth(call: Call, name: str) -> Operand:
    if call.arguments[name].dtype is torch.bool:
        return call[name]
    return call.sum((1, call.step(call[name], False)), (1, call.step(call.sum((-1, call[name])), False)))


def cast(call: Call, source: str) -> Operand:
    """The argument `source` in the type of the result."""
    given, wanted = call.arguments[source], call.result.dtype
    if not call.shadows.labelled(given):
        return call[source]
    if wanted is torch.bool:
        return truth(call, source)
    if given.is_floating_point() and not wanted.is_floating_point:
        return call.apply("trunc", call[source])
    return call[source]


def _either(call: Call) -> Operand:
    return call.step(call.sum((1, truth(call, "self")), (1, truth(call, "other"))), False)


def _on_booleans(translate: Callable[[Call], Operand]) -> Callable[[Call], Operand]:
    return lambda call: translate(call) if call.result.dtype is torch.bool else nonlinear(call)


def _both(call: Call) -> Operand:
    return call.product(truth(call, "self"), truth(call, "other"))


def _negation(call: Call) -> Operand:
    return call.complement(truth(call, "self"))


def masked_assignment(call: Call) -> Operand:
    """x[mask] = c, where the mask depends on the data."""
    mask, *others = call.arguments["indices"]
    whole = not others and mask.dtype is torch.bool and mask.shape == call.result.shape
    if not whole or call.arguments["values"].numel() > 1 or call.arguments["accumulate"]:
        raise Unsupported("picks elements by the data; use torch.where or a product with the mask.")
    return call.choose(call.shadows.read(mask), call["values"], call["self"])


def _batch_norm(call: Call) -> Operand:
    if call.arguments.get("training"):
        raise Unsupported("normalises by the statistics of each batch; give it running statistics.")
    x = call["input"]
    mean, variance, weight, bias = (
        default if (values := call.parameter(name)) is None else values.astype(float)
        for name, default in (("running_mean", 0.0), ("running_var", 1.0), ("weight", 1.0), ("bias", 0.0))
    )
    # The sum is rounded as torch rounds it, so that a variance of 1 - eps gives a scale of exactly 1.
    scale = weight / np.sqrt(np.float32(variance + call.arguments["eps"])).astype(float)
    per_channel = (-1, *[1] * (len(x.shape) - 2))
    operands = [x, constant(scale.reshape(per_channel)), constant((bias - mean * scale).reshape(per_channel))]
    return call.emit(Kind.NORM, operands, value=lambda x, scale, offset: x * scale + offset)


def nonlinear(call: Call) -> Operand:
    operands = [call[name] for name, value in call.arguments.items() if call.shadows.labelled(value)]
    if not any(operand.live for operand in operands):
        return Operand(tuple(call.result.shape), value=np.asarray(np.nan))  # the recorder reads the true one
    shape = tuple(call.result.shape)
    return call.emit(Kind.NONLINEAR, operands, shape, function=call.site.function, comparison=call.comparison)


ARITHMETIC_CALLS: dict[str, Callable[[Call], Operand]] = {
    "add": partial(_add, 1),
    "sub": partial(_add, -1),
    "rsub": lambda call: call.sum((1, call["other"]), (-call.arguments["alpha"], call["self"])),
    "neg": lambda call: call.sum((-1, call["self"])),
    "mul": lambda call: call.product(call["self"], call["other"]),
    "div": _divide,
    "addcmul": lambda call: call.sum(
        (1, call["self"]), (call.arguments["value"], call.product(call["tensor1"], call["tensor2"]))
    ),
    "lerp": lambda call: call.choose(call["weight"], call["end"], call["self"]),
    "where": lambda call: call.choose(call["condition"], call["self"], call["other"]),
    "masked_fill": lambda call: call.choose(call["mask"], call["value"], call["self"]),
    "gt": partial(_compare, True, False),
    "ge": partial(_compare, True, True),
    "lt": partial(_compare, False, False),
    "le": partial(_compare, False, True),
    "eq": _equal,
    "ne": lambda call: call.complement(_equal(call)),
    "heaviside": _heaviside,
    "relu": _rectify,
    "clamp": _rectify,
    "clamp_min": _rectify,
    "logical_not": _negation,
    "logical_and": _both,
    "logical_or": _either,
    "bitwise_not": _on_booleans(_negation),
    "bitwise_and": _on_booleans(_both),
    "bitwise_or": _on_booleans(_either),
    "native_batch_norm": _batch_norm,
    "_native_batch_norm_legit": _batch_norm,
    "_native_batch_norm_legit_no_training": _batch_norm,
}
