"""Element-wise ATen calls that are sums, products or thresholds."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from snn_deploy.frontends.pytorch.tracing.aten.functions import FUNCTION_CALLS
from snn_deploy.frontends.pytorch.tracing.call import ONE, AtenCall, Unsupported
from snn_deploy.frontends.pytorch.tracing.identities import is_binary, is_count
from snn_deploy.frontends.pytorch.tracing.labels import constant
from snn_deploy.frontends.pytorch.tracing.program import Attributes, OpKind, TracedTensor
from snn_deploy.watch.aten import BATCH_NORMS

ZERO = constant(0.0)
_TESTS = {"gt": np.greater, "ge": np.greater_equal, "lt": np.less, "le": np.less_equal}
_MIRRORED = {"gt": "lt", "ge": "le", "lt": "gt", "le": "ge"}


def _add(sign: int, call: AtenCall) -> TracedTensor:
    if call.result.dtype is torch.bool:
        return _either(call)
    return call.sum((1, call["self"]), (sign * call.arguments.get("alpha", 1), call["other"]))


def _divide(call: AtenCall) -> TracedTensor:
    x, divisor = call["self"], call["other"]
    if rounding := call.arguments.get("rounding_mode"):
        return call.apply(rounding, call.apply("div", x, divisor))
    if divisor.value is None:
        return call.apply("div", x, divisor)
    with np.errstate(divide="ignore"):
        return call.product(
            x, TracedTensor(divisor.shape, value=np.asarray(1 / divisor.value)), divisor=divisor
        )


def _test_of_spikes(
    call: AtenCall, x: TracedTensor, other: TracedTensor, test: np.ufunc
) -> TracedTensor | None:
    """`s > 0.5` and `s == 1` are the spikes themselves."""
    if other.value is None or other.value.size > 1:  # it must be one number
        return None
    if x.labels is None or not is_binary(call.program, x):
        return None
    silent, firing = test([0, 1], other.value.item())
    if silent == firing:
        return None
    return x if firing else call.complement(x)


def _compare(test: str, call: AtenCall) -> TracedTensor:
    left, right = call["self"], call["other"]
    if right.holds_data and not left.holds_data:
        left, right, test = right, left, _MIRRORED[test]
    if spikes := _test_of_spikes(call, left, right, _TESTS[test]):
        return spikes
    fires = call.threshold(call.sum((1, left), (-1, right)), inclusive=test in ("ge", "lt"))
    if test in ("gt", "ge"):
        return fires
    # "Below the threshold" is traced as "does not fire".
    return call.complement(call.gives(fires, inverted=True))


def _heaviside(call: AtenCall) -> TracedTensor:
    x, at_zero = call["self"], call["values"]
    if at_zero.value is not None and at_zero.value.size == 1 and at_zero.value.item() in (0, 1):
        return call.threshold(x, inclusive=bool(at_zero.value))
    return call.apply("where", call.apply("eq", x, ZERO), at_zero, call.apply("gt", x, ZERO))


def _equal(call: AtenCall, left: TracedTensor, right: TracedTensor) -> TracedTensor:
    return _test_of_spikes(call, left, right, np.equal) or call.apply("eq", left, right)


def _differ(call: AtenCall, left: TracedTensor, right: TracedTensor) -> TracedTensor:
    spikes = _test_of_spikes(call, left, right, np.not_equal)
    return spikes or call.apply("sub", ONE, call.apply("eq", left, right))


def _truth(call: AtenCall, name: str) -> TracedTensor:
    """Whether each element of the argument `name` is other than zero."""
    x = call[name]
    if call.arguments[name].dtype is torch.bool or is_binary(call.program, x):
        return x
    return call.threshold(x if is_count(call.program, x) else call.apply("abs", x), inclusive=False)


def cast(call: AtenCall, source: str) -> TracedTensor:
    """The argument `source` in the type of the result."""
    given, wanted = call.arguments[source], call.result.dtype
    if not call.label_store.labelled(given):
        return call[source]
    if wanted is torch.bool:
        return _truth(call, source)
    if given.is_floating_point() and not wanted.is_floating_point:
        return call.apply("trunc", call[source])
    return call[source]


def _either(call: AtenCall) -> TracedTensor:
    return call.threshold(call.sum((1, _truth(call, "self")), (1, _truth(call, "other"))), inclusive=False)


def _on_booleans(translate: Callable[[AtenCall], TracedTensor]) -> Callable[[AtenCall], TracedTensor]:
    return lambda call: translate(call) if call.result.dtype is torch.bool else unknown_function(call)


def _both(call: AtenCall) -> TracedTensor:
    return call.product(_truth(call, "self"), _truth(call, "other"))


def _one_of_two(call: AtenCall) -> TracedTensor:
    return _differ(call, _truth(call, "self"), _truth(call, "other"))


def _negation(call: AtenCall) -> TracedTensor:
    return call.complement(_truth(call, "self"))


def _batch_norm(call: AtenCall) -> TracedTensor:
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
    return call.emit(OpKind.NORM, operands, lambda x, scale, offset: x * scale + offset, Attributes())


def unknown_function(call: AtenCall) -> TracedTensor:
    raise Unsupported(f"applies {call.site.function.strip('_')}, which no graph can compute.")


ARITHMETIC_CALLS: dict[str, Callable[[AtenCall], TracedTensor]] = {
    **FUNCTION_CALLS,
    "add": partial(_add, 1),
    "sub": partial(_add, -1),
    "rsub": lambda call: call.sum((1, call["other"]), (-call.arguments["alpha"], call["self"])),
    "neg": lambda call: call.sum((-1, call["self"])),
    "mul": lambda call: call.product(call["self"], call["other"]),
    "div": _divide,
    "addcmul": lambda call: call.sum(
        (1, call["self"]), (call.arguments["value"], call.product(call["tensor1"], call["tensor2"]))
    ),
    "lerp": lambda call: call.blend(call["weight"], call["end"], call["self"]),
    "where": lambda call: call.choose(call["condition"], call["self"], call["other"]),
    "masked_fill": lambda call: call.choose(call["mask"], call["value"], call["self"]),
    **{test: partial(_compare, test) for test in _TESTS},
    "eq": lambda call: _equal(call, call["self"], call["other"]),
    "ne": lambda call: _differ(call, call["self"], call["other"]),
    "heaviside": _heaviside,
    "logical_xor": _one_of_two,
    "bitwise_xor": _on_booleans(_one_of_two),
    "logical_not": _negation,
    "logical_and": _both,
    "logical_or": _either,
    "bitwise_not": _on_booleans(_negation),
    "bitwise_and": _on_booleans(_both),
    "bitwise_or": _on_booleans(_either),
    **dict.fromkeys(BATCH_NORMS, _batch_norm),
}
