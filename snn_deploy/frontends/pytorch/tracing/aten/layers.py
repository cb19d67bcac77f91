"""ATen calls that connect elements: convolution, matrix products, pooling and reductions.

Each becomes an operation that does not mix the first `batch_axes` axes of its operands. If the call covers
all time steps at once, time is somewhere among those.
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
from snn_deploy.frontends.pytorch.tracing.program import UNNAMED, Attributes, OpKind, Reduction, TracedTensor
from snn_deploy.watch.aten import CONVOLUTIONS, SOFTMAXES, adaptive_windows, each_axis, reduced_axes


def _convolution(call: AtenCall) -> TracedTensor:
    weight = call.parameter("weight")
    assert weight is not None
    x, shape, rank = call["input"], tuple(call.result.shape), weight.ndim - 2
    stride, padding, dilation = (
        each_axis(call.arguments[k], rank) for k in ("stride", "padding", "dilation")
    )
    node = (ir.Conv3d if rank == 3 else ir.Conv)(
        **UNNAMED,
        weight=weight,
        bias=call.parameter("bias"),
        stride=stride,
        padding=tuple((width, width) for width in padding),
        dilation=dilation,
        groups=call.arguments["groups"],
    )
    return call.layer(OpKind.CONV, [x], shape, Attributes(node=node, batch_axes=1))


def _matrix_product(left: str, right: str, call: AtenCall, bias: np.ndarray | None = None) -> TracedTensor:
    """`left` and `right` name the arguments. With one of them fixed, it is a linear layer."""
    holds_data, shape = call.label_store.holds_data, tuple(call.result.shape)
    if not holds_data(call.arguments[right]):
        return _linear(call, call[left], call.arguments[right].mT, shape, bias)
    if holds_data(call.arguments[left]):
        operands = [call.arranged(x, (prod(x.shape[:-2]), *x.shape[-2:])) for x in (call[left], call[right])]
        attributes = Attributes(node=ir.MatMul(**UNNAMED), batch_axes=1)
        return call.layer(OpKind.MATMUL, operands, (prod(shape[:-2]), *shape[-2:]), attributes)
    # W x is the transpose of a linear layer on the transpose of x.
    axes = (*range(len(shape) - 2), len(shape) - 1, len(shape) - 2)
    x = call[right]
    x = call.arranged(x, tuple(x.shape[axis] for axis in axes), axes)
    transposed = _linear(call, x, call.arguments[left], tuple(shape[axis] for axis in axes), None)
    return call.arranged(transposed, shape, axes)


def _linear(
    call: AtenCall, x: TracedTensor, weight: torch.Tensor, shape: ir.Shape, bias: np.ndarray | None
) -> TracedTensor:
    if weight.ndim == 3:  # the matrices are equal, or `matrix_by_matrix` would have taken the call apart
        weight = weight[0]
    node = ir.Linear(**UNNAMED, weight=weight.detach().float().numpy(), bias=bias)
    return call.layer(OpKind.LINEAR, [x], shape, Attributes(node=node, batch_axes=len(shape) - 1))


def _addmm(call: AtenCall) -> TracedTensor:
    added, beta, alpha = (call.arguments[name] for name in ("self", "beta", "alpha"))
    plain = not call.label_store.holds_data(added) and not call.label_store.holds_data(call.arguments["mat2"])
    if plain and added.shape == call.result.shape[1:] and beta == alpha == 1:
        return _matrix_product("mat1", "mat2", call, call.parameter("self"))
    return call.sum((beta, call["self"]), (alpha, _matrix_product("mat1", "mat2", call)))


def _pool(kind: type[ir.Pool], rank: int, call: AtenCall) -> TracedTensor:
    x, shape, arguments = call["self"], tuple(call.result.shape), call.arguments
    kernel, padding = each_axis(arguments["kernel_size"], rank), each_axis(arguments["padding"], rank)
    stride = each_axis(arguments["stride"] or arguments["kernel_size"], rank)
    kernel, stride, padding = kernel[-2:], stride[-2:], padding[-2:]
    axes = zip(x.shape[-2:], shape[-2:], kernel, stride, padding, strict=True)
    # With ceil_mode the last window may hang over the end.
    padded = tuple((pad, max((out - 1) * step + k - size - pad, 0)) for size, out, k, step, pad in axes)
    divisor = None
    if kind is ir.AvgPool:  # torch's rule for the borders is read off a map of ones
        window = (kernel, stride, padding, arguments["ceil_mode"], arguments["count_include_pad"])
        average = partial(F.avg_pool2d, torch.ones(1, *x.shape[-2:], dtype=torch.float64), *window)
        counts = (average(1) / average(arguments["divisor_override"])).round().numpy()
        divisor = ir.per_element(counts, counts.shape)
    node = pool_node(kernel, stride, padded, divisor)
    return call.layer(OpKind.POOL, [x], shape, Attributes(node=node, batch_axes=len(shape) - 2))


def pool_node(
    kernel: ir.Shape, stride: ir.Shape, padding: tuple[tuple[int, int], ...], divisor: np.ndarray | None
) -> ir.Pool:
    """The sum of each window over `divisor`; without one, its maximum."""
    if divisor is None:
        return ir.MaxPool(**UNNAMED, kernel=kernel, stride=stride, padding=padding)
    return ir.AvgPool(**UNNAMED, kernel=kernel, stride=stride, padding=padding, divisor=divisor)


def _adaptive_pool(kind: type[ir.Pool], call: AtenCall) -> TracedTensor:
    """Each window is gathered whole, since they may overlap and differ in size."""
    x, shape = call["self"], tuple(call.result.shape)
    labels, kernel, counts = call.label_store.labels_of(x), [], []
    for axis in (-2, -1):
        starts, stops = adaptive_windows(x.shape[axis], shape[axis])
        kernel.append(int((stops - starts).max()))
        counts.append(stops - starts)
        wanted = starts[:, None] + np.arange(kernel[-1])
        labels = labels.take(np.minimum(wanted, stops[:, None] - 1).ravel(), axis)
        if kind is ir.AvgPool:  # a repeated element would count twice
            labels = labels * (wanted < stops[:, None]).reshape(-1, *[1] * (-1 - axis))
    divisor = ir.per_element(np.outer(*counts), (1, *shape[-2:])) if kind is ir.AvgPool else None
    node = pool_node(tuple(kernel), tuple(kernel), ((0, 0), (0, 0)), divisor)
    windows = TracedTensor(labels.shape, Positions.of(labels), None, x.last_move)
    return call.layer(OpKind.POOL, [windows], shape, Attributes(node=node, batch_axes=len(shape) - 2))


def _reduce(reduction: Reduction, call: AtenCall, negated: bool = False) -> TracedTensor:
    """The reduced axes are moved to the end. A minimum is the `negated` maximum of the negated values."""
    x = cast(call, "self") if call.arguments.get("dtype") else call["self"]
    reduced = reduced_axes(call.arguments.get("dim"), len(x.shape))
    kept = [axis for axis in range(len(x.shape)) if axis not in reduced]
    x = call.arranged(x, tuple(x.shape[axis] for axis in kept + reduced), tuple(kept + reduced))
    shape, attributes = x.shape[: len(kept)], Attributes(reduction=reduction, batch_axes=len(kept))
    if not negated:
        return call.layer(OpKind.REDUCE, [x], shape, attributes)
    x = call.sum((-1, x))
    axes = tuple(range(len(kept), len(x.shape)))
    top = call.emit(OpKind.REDUCE, [x], lambda v: np.broadcast_to(v, x.shape).max(axes), attributes, shape)
    return call.sum((-1, top))


def _softmax(call: AtenCall, log: bool = False) -> TracedTensor:
    """Its axis is moved to the end, and back."""
    x = call["self"]
    if not x.shape:
        return constant(0.0 if log else 1.0)
    last, axis = len(x.shape) - 1, call.arguments["dim"] % len(x.shape)
    axes = (*range(axis), *range(axis + 1, last + 1), axis)
    moved = call.arranged(x, tuple(x.shape[each] for each in axes), axes)
    attributes = Attributes(node=ir.Softmax(**UNNAMED, log=log), batch_axes=last)
    y = call.layer(OpKind.LAYER, [moved], moved.shape, attributes)
    return call.arranged(y, x.shape, tuple(map(axes.index, range(last + 1))))


def _normalise(call: AtenCall) -> TracedTensor:
    """Over the last axis, without weights. `decompositions` writes the other norms as this one."""
    x, node = call["input"], ir.Normalise(**UNNAMED, epsilon=call.arguments["eps"])
    return call.layer(OpKind.LAYER, [x], x.shape, Attributes(node=node, batch_axes=len(x.shape) - 1))


LAYER_CALLS: dict[str, Callable[[AtenCall], TracedTensor]] = {
    **dict.fromkeys(CONVOLUTIONS, _convolution),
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
    "amin": partial(_reduce, "max", negated=True),
    "min": partial(_reduce, "max", negated=True),
    **dict.fromkeys(SOFTMAXES, _softmax),
    "_log_softmax": partial(_softmax, log=True),
    "native_layer_norm": _normalise,
}
STARTS_A_LAYER = frozenset(
    name for name in LAYER_CALLS if "conv" in name or "pool" in name or "mm" in name or "norm" in name
)
"""These are traced on zeros too, since that may be step 0 of a layer that reads a neuron's state."""
