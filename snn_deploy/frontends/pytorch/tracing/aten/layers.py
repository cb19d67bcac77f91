"""ATen calls that connect elements: convolution, matrix products, pooling and reductions.

Each becomes an operation whose first `free` axes are independent of each other, in its operands and in its
result. Time, if the call covers all steps, is somewhere among those.
"""

from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np
import torch
import torch.nn.functional as F

from snn_deploy import ir
from snn_deploy.frontends.pytorch.tracing.aten.arithmetic import cast
from snn_deploy.frontends.pytorch.tracing.call import AtenCall
from snn_deploy.frontends.pytorch.tracing.labels import constant
from snn_deploy.frontends.pytorch.tracing.positions import Positions
from snn_deploy.frontends.pytorch.tracing.program import OpKind, TracedTensor


def _each_axis(values: list[int], rank: int) -> ir.Shape:
    return tuple(values) * (rank // len(values))


def _convolution(call: AtenCall) -> TracedTensor:
    weight = call.parameter("weight")
    assert weight is not None
    x, shape, rank = call["input"], tuple(call.result.shape), weight.ndim - 2
    stride, padding, dilation = (
        _each_axis(call.arguments[k], rank) for k in ("stride", "padding", "dilation")
    )
    fields = {
        "weight": weight,
        "bias": call.parameter("bias"),
        "stride": stride,
        "padding": tuple((width, width) for width in padding),
        "dilation": dilation,
        "groups": call.arguments["groups"],
    }
    node = ir.Conv3d if rank == 3 else ir.Conv
    return call.layer(OpKind.CONV, [x], shape, free=1, node=node, fields=fields)


def _matrix_product(left: str, right: str, call: AtenCall, bias: np.ndarray | None = None) -> TracedTensor:
    holds_data = call.label_store.holds_data
    shape = tuple(call.result.shape)
    if holds_data(call.arguments[left]) and holds_data(call.arguments[right]):
        operands = [call.arranged(x, (prod(x.shape[:-2]), *x.shape[-2:])) for x in (call[left], call[right])]
        return call.layer(
            OpKind.MATMUL, operands, (prod(shape[:-2]), *shape[-2:]), free=1, node=ir.MatMul, fields={}
        )
    if not holds_data(call.arguments[right]):
        return _linear(call, call[left], call.arguments[right].mT, shape, bias)
    axes = (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2)
    x = call[right]
    x = call.arranged(x, tuple(x.shape[axis] for axis in axes), axes)
    flipped = tuple(shape[axis] for axis in axes)
    return call.arranged(
        call.arranged(_linear(call, x, call.arguments[left], flipped, None), flipped), shape, axes
    )


def _linear(
    call: AtenCall, x: TracedTensor, weight: torch.Tensor, shape: ir.Shape, bias: np.ndarray | None
) -> TracedTensor:
    if weight.ndim == 3:  # all alike: different ones were taken apart
        weight = weight[0]
    fields = {"weight": weight.detach().float().numpy(), "bias": bias}
    return call.layer(OpKind.LINEAR, [x], shape, free=len(shape) - 1, node=ir.Linear, fields=fields)


def _addmm(call: AtenCall) -> TracedTensor:
    added, beta, alpha = (call.arguments[name] for name in ("self", "beta", "alpha"))
    plain = not call.label_store.holds_data(added) and not call.label_store.holds_data(call.arguments["mat2"])
    if plain and added.shape == call.result.shape[1:] and beta == alpha == 1:
        return _matrix_product("mat1", "mat2", call, call.parameter("self"))
    return call.sum((beta, call["self"]), (alpha, _matrix_product("mat1", "mat2", call)))


def _pool(node: type[ir.Pool], rank: int, call: AtenCall) -> TracedTensor:
    x, shape, arguments = call["self"], tuple(call.result.shape), call.arguments
    kernel, padding = _each_axis(arguments["kernel_size"], rank), _each_axis(arguments["padding"], rank)
    stride = _each_axis(arguments["stride"] or arguments["kernel_size"], rank)
    kernel, stride, padding = kernel[-2:], stride[-2:], padding[-2:]
    axes = zip(x.shape[-2:], shape[-2:], kernel, stride, padding, strict=True)
    # With ceil_mode the last window may hang over the end.
    padded = tuple((pad, max((out - 1) * step + k - size - pad, 0)) for size, out, k, step, pad in axes)
    fields: dict[str, object] = {"kernel": kernel, "stride": stride, "padding": padded}
    if node is ir.AvgPool:
        window = (kernel, stride, padding, arguments["ceil_mode"], arguments["count_include_pad"])
        average = partial(F.avg_pool2d, torch.ones(1, *x.shape[-2:], dtype=torch.float64), *window)
        divisor = (average(1) / average(arguments["divisor_override"])).round().numpy()
        fields["divisor"] = ir.per_element(divisor, divisor.shape)
    return call.layer(OpKind.POOL, [x], shape, free=len(shape) - 2, node=node, fields=fields)


def _adaptive_pool(node: type[ir.Pool], call: AtenCall) -> TracedTensor:
    """Each window is gathered whole, since they may overlap and differ in size."""
    x, shape = call["self"], tuple(call.result.shape)
    labels, kernel, counts = call.label_store.labels_of(x), [], []
    for axis in (-2, -1):
        size, out = x.shape[axis], np.arange(shape[axis])
        starts, stops = out * size // len(out), -(-(out + 1) * size // len(out))
        kernel.append(int((stops - starts).max()))
        counts.append(stops - starts)
        wanted = starts[:, None] + np.arange(kernel[-1])
        labels = labels.take(np.minimum(wanted, stops[:, None] - 1).ravel(), axis)
        if node is ir.AvgPool:  # a repeated element would count twice
            labels = labels * (wanted < stops[:, None]).reshape(-1, *[1] * (-1 - axis))
    fields: dict[str, object] = {
        "kernel": tuple(kernel),
        "stride": tuple(kernel),
        "padding": ((0, 0), (0, 0)),
    }
    if node is ir.AvgPool:
        fields["divisor"] = ir.per_element(np.outer(*counts), (1, *shape[-2:]))
    windows = TracedTensor(labels.shape, Positions.of(labels), None, x.moved_by)
    return call.layer(OpKind.POOL, [windows], shape, free=len(shape) - 2, node=node, fields=fields)


def _reduce(how: str, call: AtenCall) -> TracedTensor:
    x, dims = cast(call, "self") if call.arguments.get("dtype") else call["self"], call.arguments.get("dim")
    listed = [dims] if isinstance(dims, int) else dims or range(len(x.shape))
    reduced = sorted({axis % len(x.shape) for axis in listed if x.shape})
    kept = [axis for axis in range(len(x.shape)) if axis not in reduced]
    x = call.arranged(x, tuple(x.shape[axis] for axis in kept + reduced), tuple(kept + reduced))
    if how != "min":
        return call.layer(OpKind.REDUCE, [x], x.shape[: len(kept)], free=len(kept), how=how)
    negated = call.sum((-1, x))
    return call.sum(
        (-1, call.layer(OpKind.REDUCE, [negated], x.shape[: len(kept)], free=len(kept), how="max"))
    )


def _softmax(log: bool, call: AtenCall) -> TracedTensor:
    x = call["self"]
    if not x.shape:
        return constant(0.0 if log else 1.0)
    last, axis = len(x.shape) - 1, call.arguments["dim"] % len(x.shape)
    axes = [*range(axis), *range(axis + 1, last + 1), axis]
    moved = tuple(x.shape[each] for each in axes)
    y = call.layer(
        OpKind.LAYER,
        [call.arranged(x, moved, tuple(axes))],
        moved,
        free=last,
        node=ir.Softmax,
        fields={"log": log},
    )
    return call.arranged(y, x.shape, tuple(map(axes.index, range(last + 1))))


def _normalise(call: AtenCall) -> TracedTensor:
    """Over the last axis, without weights. The other forms were written in this one."""
    x, fields = call["input"], {"epsilon": call.arguments["eps"]}
    return call.layer(OpKind.LAYER, [x], x.shape, free=len(x.shape) - 1, node=ir.Normalise, fields=fields)


LAYER_CALLS: dict[str, Callable[[AtenCall], TracedTensor]] = {
    "convolution": _convolution,
    "_convolution": _convolution,
    "mm": partial(_matrix_product, "self", "mat2"),
    "bmm": partial(_matrix_product, "self", "mat2"),
    "addmm": _addmm,
    "max_pool2d_with_indices": partial(_pool, ir.MaxPool, 2),
    "max_pool3d_with_indices": partial(_pool, ir.MaxPool, 3),
    "avg_pool2d": partial(_pool, ir.AvgPool, 2),
    "avg_pool3d": partial(_pool, ir.AvgPool, 3),
    "_adaptive_avg_pool2d": partial(_adaptive_pool, ir.AvgPool),
    "adaptive_max_pool2d": partial(_adaptive_pool, ir.MaxPool),
    "mean": partial(_reduce, "mean"),
    "sum": partial(_reduce, "sum"),
    "amax": partial(_reduce, "max"),
    "max": partial(_reduce, "max"),
    "amin": partial(_reduce, "min"),
    "min": partial(_reduce, "min"),
    "_softmax": partial(_softmax, False),
    "_safe_softmax": partial(_softmax, False),
    "_log_softmax": partial(_softmax, True),
    "native_layer_norm": _normalise,
}
STARTS_A_LAYER = frozenset(
    name for name in LAYER_CALLS if "conv" in name or "pool" in name or "mm" in name or "norm" in name
)
"""Those that are a layer's step 0 when they meet a fresh state, and so no data yet."""
