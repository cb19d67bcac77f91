"""ATen calls written in simpler ones, which the tracer then sees in their place.

Each takes the call's arguments by name, and gives None to leave the call as it is. The values that they
compute need only be close: nothing that is captured rests on them.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import inf, prod, sqrt
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from snn_deploy.watch.aten import CONVOLUTIONS, OBSERVING_QUANTISER, Arguments, each_axis

aten = torch.ops.aten


def _transposed_convolution(a: Arguments) -> Tensor | None:
    """An ordinary convolution, with the kernel flipped, over an input with zeros between its elements."""
    if not a["transposed"]:
        return None
    x, weight, groups, rank = a["input"], a["weight"], a["groups"], a["weight"].ndim - 2
    stride, padding, dilation, extra = (
        each_axis(a[name], rank) for name in ("stride", "padding", "dilation", "output_padding")
    )
    spread = x.new_zeros(*x.shape[:2], *((n - 1) * s + 1 for n, s in zip(x.shape[2:], stride, strict=True)))
    spread[(..., *(slice(None, None, s) for s in stride))] = x
    margins = [d * (k - 1) - p for d, k, p in zip(dilation, weight.shape[2:], padding, strict=True)]
    rest = [n for m, e in zip(margins[::-1], extra[::-1], strict=True) for n in (min(m, 0), min(m, 0) + e)]
    weight = weight.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1).flip(list(range(2, rank + 2)))
    convolve = (F.conv1d, F.conv2d, F.conv3d)[rank - 1]
    return convolve(F.pad(spread, rest), weight, a["bias"], 1, [max(m, 0) for m in margins], dilation, groups)


def _normalised(rows: Tensor, epsilon: float) -> Tensor:
    return aten.native_layer_norm(rows, rows.shape[-1:], None, None, epsilon)[0]


def _affine(x: Tensor, a: Arguments, shape: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    """With empty statistics, which only a backward pass reads."""
    if a["weight"] is not None:
        x = x * a["weight"].reshape(shape)
    return x if a["bias"] is None else x + a["bias"].reshape(shape), torch.empty(0), torch.empty(0)


def _layer_norm(a: Arguments) -> object:
    x, shape = a["input"], a["normalized_shape"]
    if len(shape) == 1 and a["weight"] is None and a["bias"] is None:
        return None
    return _affine(_normalised(x.flatten(-len(shape)), a["eps"]).reshape(x.shape), a, shape)


def _group_norm(a: Arguments) -> object:
    x = a["input"]
    y = _normalised(x.reshape(len(x), a["group"], -1), a["eps"]).reshape(x.shape)
    return _affine(y, a, (-1, *[1] * (x.ndim - 2)))


def _variance(a: Arguments) -> Tensor:
    x, dims = a["self"], a.get("dim") or list(range(a["self"].ndim))
    correction = 1 if a.get("correction") is None else a["correction"]
    centred = x - x.mean(dims, keepdim=True)
    return (centred * centred).sum(dims, a.get("keepdim", False)) / (
        prod(x.shape[d] for d in dims) - correction
    )


def _mean(a: Arguments) -> Tensor:
    return a["self"].mean(a.get("dim"), a.get("keepdim", False))


def _vector_norm(a: Arguments) -> Tensor:
    x, order, over = a["self"], a["ord"], (a["dim"] or list(range(a["self"].ndim)), a["keepdim"])
    if abs(order) == inf:
        return x.abs().amax(*over) if order > 0 else x.abs().amin(*over)
    if order == 2:
        return (x * x).sum(*over).sqrt()
    return (x != 0).float().sum(*over) if order == 0 else x.abs().pow(order).sum(*over).pow(1 / order)


def _logsumexp(a: Arguments) -> Tensor:
    x, dims = a["self"], a["dim"]
    top = x.amax(dims, True)
    result = (x - top).exp().sum(dims, True).log() + top
    return result if a["keepdim"] else result.squeeze(dims)


def _any(a: Arguments) -> Tensor:
    dims = [] if a.get("dim") is None else a["dim"]
    return a["self"].bool().float().amax(dims, a.get("keepdim", False)).bool()


def _running_sum(a: Arguments) -> Tensor:
    """Along time this is an integrator."""
    x = a["self"]
    totals = [torch.zeros((), dtype=a["dtype"] or (x.dtype if x.is_floating_point() else torch.int64))]
    for part in x.unbind(a["dim"]):
        totals.append(totals[-1] + part)
    return torch.stack(totals[1:], a["dim"])


def _product(a: Arguments) -> Tensor | None:
    if a.get("dim") is None:
        return None
    result = reduce(torch.mul, a["self"].split(1, a["dim"])).clone()
    return result if a["keepdim"] else result.squeeze(a["dim"])


def _gated(a: Arguments) -> Tensor:
    values, gates = a["self"].chunk(2, a["dim"])
    return values * gates.sigmoid()


def _random_leak(a: Arguments) -> Tensor | None:
    return None if a["training"] else F.leaky_relu(a["self"], (a["lower"] + a["upper"]) / 2)


def _observing_quantiser(a: Arguments) -> tuple[Tensor, Tensor] | None:
    if a["observer_on"].any():
        return None
    x = a["self"]
    if not a["fake_quant_on"].any():
        return x.clone(), torch.empty(0)
    aten._fused_moving_avg_obs_fq_helper(**a | {"self": torch.zeros_like(x)})  # it sets the scale
    return _quantised(a | {"axis": a["ch_axis"] if a["per_row_fake_quant"] else None}), torch.empty(0)


def _quantised(a: Arguments) -> Tensor:
    """With one scale, or one for each place on an `axis`."""
    x, shape = a["self"], [1] * a["self"].ndim
    if a.get("axis") is not None:
        shape[a["axis"]] = -1
    scale, zero = (torch.as_tensor(a[name]).float().reshape(shape) for name in ("scale", "zero_point"))
    low, high = a["quant_min"], a["quant_max"]
    zero = zero.round().clamp(low, high)
    return (x * (1 / scale)).round().clamp(low - zero, high - zero) * scale


def _masked_quantiser(a: Arguments) -> tuple[Tensor, Tensor]:
    enabled = a.get("fake_quant_enabled", torch.ones(())).any()
    return _quantised(a) if enabled else a["self"].clone(), torch.empty(0)


def _attention(a: Arguments) -> tuple[Tensor, Tensor]:
    query, mask = a["query"], a["attn_mask"]
    key, value = (a[k].repeat_interleave(query.shape[-3] // a[k].shape[-3], -3) for k in ("key", "value"))
    scores = query @ key.mT * (1 / sqrt(query.shape[-1]) if a["scale"] is None else a["scale"])
    if a["is_causal"]:
        mask = torch.full(scores.shape[-2:], -inf).triu(1)
    if mask is not None:  # minus infinity would turn into NaN wherever it meets a zero
        scores = scores + mask.clamp(min=-1e30)
    return scores.softmax(-1) @ value, torch.empty(0)


def _added(product: Callable[[Arguments], Tensor], a: Arguments) -> Tensor:
    return a["alpha"] * product(a) + a["beta"] * a["self"] if a["beta"] else a["alpha"] * product(a)


def _taps(x: Tensor, axis: int, matrix: Tensor) -> list[tuple[Tensor, Tensor]]:
    """`matrix` is [outputs, inputs]. The k-th pair is each output's k-th input, and the weight on that."""
    used = matrix != 0
    order = used.to(torch.int8).argsort(dim=1, descending=True, stable=True)[:, : int(used.sum(1).max())]
    weights = matrix.gather(1, order)
    order = order.where(weights != 0, order[:, :1])
    shape = (-1, *[1] * (-1 - axis))
    return [(x.index_select(axis, i), w.reshape(shape)) for i, w in zip(order.T, weights.T, strict=True)]


def _along(x: Tensor, axis: int, line: Callable[[Tensor], Tensor], maximum: bool = False) -> Tensor:
    """`line` works on the last axis of [rows, 1, length]. Its weights are its response to an identity."""
    matrix = line(torch.eye(x.shape[axis])[:, None])[:, 0].T
    taps = _taps(x, axis, matrix)
    if maximum:
        return reduce(torch.maximum, (picked for picked, _ in taps))
    return reduce(torch.add, (picked * weight for picked, weight in taps))


def _interpolation(plane: Any, a: Arguments) -> Tensor:
    """`plane` is the call's 2-D form. Each axis is interpolated by itself."""
    x, sizes = a["self"], a["output_size"]
    scales = [value for name, value in a.items() if name.startswith("scales")]

    def line(size: int, scale: float | None, rows: Tensor) -> Tensor:
        return plane(rows[:, None].expand(-1, 1, 2, -1), [2, size], a["align_corners"], None, scale)[:, :, 0]

    for axis, size, scale in zip(range(-len(sizes), 0), sizes, scales, strict=True):
        x = _along(x, axis, partial(line, size, scale))
    return x


class _AxisWindow(NamedTuple):
    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def is_identity(self) -> bool:
        return self.kernel == self.stride == 1


def _windows(a: Arguments, rank: int) -> list[_AxisWindow]:
    names = ("kernel_size", "stride" if a["stride"] else "kernel_size", "padding", "dilation")
    return list(map(_AxisWindow, *(each_axis(a.get(name, [1]), rank) for name in names)))


def _max_pool(rank: int, a: Arguments) -> tuple[Tensor, Tensor] | None:
    """The graph's own pooling is over two axes, without dilation."""
    windows, x = _windows(a, rank), a["self"]
    if all(window.dilation == 1 for window in windows) and (rank == 2 or windows[0].is_identity):
        return None
    for axis, (kernel, stride, padding, dilation) in enumerate(windows, -rank):
        line = partial(F.max_pool1d, kernel_size=kernel, stride=stride, padding=padding, dilation=dilation)
        x = _along(x, axis, partial(line, ceil_mode=a["ceil_mode"]), maximum=True)
    return x, torch.empty(0)


def _average_pool_3d(a: Arguments) -> Tensor | None:
    (depth, *plane), x = _windows(a, 3), a["self"]
    if depth.is_identity:
        return None
    kernel, stride, padding, _ = zip(*plane, strict=True)
    counting, divisor = (a["ceil_mode"], a["count_include_pad"]), a["divisor_override"]
    y = F.avg_pool2d(x.flatten(0, -4), kernel, stride, padding, *counting, divisor).unflatten(0, x.shape[:-3])
    window = ((1, depth.kernel), (1, depth.stride), (0, depth.padding), *counting, 1 if divisor else None)
    return _along(y, -3, lambda rows: F.avg_pool2d(rows, *window))


def _adaptive_pool_3d(a: Arguments, maximum: bool = False) -> object:
    x, (depth, *plane) = a["self"], a["output_size"]
    pool = F.adaptive_max_pool2d if maximum else F.adaptive_avg_pool2d
    y = pool(x.flatten(0, -4), plane).unflatten(0, x.shape[:-3])
    if depth == 1:
        y = y.amax(-3, True) if maximum else y.mean(-3, True)
    elif depth != x.shape[-3]:
        y = _along(y, -3, partial(F.adaptive_avg_pool1d, output_size=depth), maximum)
    return (y, torch.empty(0)) if maximum else y


DECOMPOSITIONS: dict[str, Callable[[Arguments], object]] = {
    **dict.fromkeys(CONVOLUTIONS, _transposed_convolution),
    "native_layer_norm": _layer_norm,
    "native_group_norm": _group_norm,
    "var": _variance,
    "std": lambda a: _variance(a).sqrt(),
    "var_mean": lambda a: (_variance(a), _mean(a)),
    "std_mean": lambda a: (_variance(a).sqrt(), _mean(a)),
    "linalg_vector_norm": _vector_norm,
    "logsumexp": _logsumexp,
    "any": _any,
    "all": lambda a: ~_any(a | {"self": ~a["self"].bool()}),
    "count_nonzero": lambda a: a["self"].bool().sum(a.get("dim")),
    "cumsum": _running_sum,
    "prod": _product,
    "glu": _gated,
    "rrelu_with_noise": _random_leak,
    "_scaled_dot_product_flash_attention_for_cpu": _attention,
    OBSERVING_QUANTISER: _observing_quantiser,
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams": _masked_quantiser,
    "fake_quantize_per_channel_affine_cachemask": _masked_quantiser,
    "_fake_quantize_learnable_per_tensor_affine": _quantised,
    "_fake_quantize_learnable_per_channel_affine": _quantised,
    "mv": lambda a: (a["self"] @ a["vec"][:, None])[:, 0],
    "dot": lambda a: (a["self"] * a["tensor"]).sum(),
    "addmv": partial(_added, lambda a: a["mat"] @ a["vec"]),
    "baddbmm": partial(_added, lambda a: a["batch1"] @ a["batch2"]),
    "addbmm": partial(_added, lambda a: (a["batch1"] @ a["batch2"]).sum(0)),
    "upsample_linear1d": partial(_interpolation, aten.upsample_bilinear2d.default),
    "upsample_bilinear2d": partial(_interpolation, aten.upsample_bilinear2d.default),
    "upsample_trilinear3d": partial(_interpolation, aten.upsample_bilinear2d.default),
    "upsample_bicubic2d": partial(_interpolation, aten.upsample_bicubic2d.default),
    "_upsample_bilinear2d_aa": partial(_interpolation, aten._upsample_bilinear2d_aa.default),
    "_upsample_bicubic2d_aa": partial(_interpolation, aten._upsample_bicubic2d_aa.default),
    "max_pool2d_with_indices": partial(_max_pool, 2),
    "max_pool3d_with_indices": partial(_max_pool, 3),
    "avg_pool3d": _average_pool_3d,
    "_adaptive_avg_pool3d": _adaptive_pool_3d,
    "adaptive_max_pool3d": partial(_adaptive_pool_3d, maximum=True),
}


def matrix_by_matrix(a: Arguments, fixed: str) -> Tensor | None:
    """A `bmm` whose `fixed` operand holds several matrices, such as one for each head, is several layers."""
    weights, x = a[fixed], a["mat2" if fixed == "self" else "self"]
    periods = (n for n in range(1, len(weights) + 1) if len(weights) % n == 0)
    period = next(n for n in periods if bool((weights.unflatten(0, (-1, n)) == weights[:n]).all()))
    if period == 1:
        return None
    parts = zip(weights[:period], x.unflatten(0, (-1, period)).unbind(1), strict=True)
    return torch.stack([w @ part if fixed == "self" else part @ w for w, part in parts], 1).flatten(0, 1)


def _instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    return F.group_norm(input, input.shape[1], weight, bias, eps) if use_input_stats else None


def _sum_pool(
    rank: int, input: Tensor, norm_type: float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False
) -> Tensor | None:
    if norm_type != 1:
        return None
    if ceil_mode or rank == 1:  # torch scales the mean of a window that hangs over the end
        size = kernel_size**rank if isinstance(kernel_size, int) else prod(kernel_size)
        average = (F.avg_pool1d, F.avg_pool2d, F.avg_pool3d)[rank - 1]
        return average(input, kernel_size, stride or kernel_size, 0, ceil_mode) * size
    return (F.avg_pool2d, F.avg_pool3d)[rank - 2](
        input, kernel_size, stride or kernel_size, divisor_override=1
    )


FUNCTION_DECOMPOSITIONS: dict[object, Callable[..., Tensor | None]] = {
    F.instance_norm: _instance_norm,
    F.lp_pool1d: partial(_sum_pool, 1),
    F.lp_pool2d: partial(_sum_pool, 2),
    F.lp_pool3d: partial(_sum_pool, 3),
}
"""Functions whose ATen calls hide what they are. These take the function's own arguments."""
