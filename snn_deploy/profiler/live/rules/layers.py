"""Pooling, reductions, normalisation, and what has no rule."""

from collections.abc import Callable, Iterable
from functools import partial
from math import prod

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from snn_deploy.profiler.live import measuring, spike_sums
from snn_deploy.profiler.live.batch_axis import BatchDim, BatchDims, before
from snn_deploy.profiler.live.records import LayerRecord
from snn_deploy.profiler.live.rules import arithmetic
from snn_deploy.profiler.live.tagged_call import TaggedCall
from snn_deploy.profiler.live.tags import (
    Lineage,
    TaggedTensor,
    TensorTag,
    WeightedOutput,
    analog,
    mixture,
    opaque,
)
from snn_deploy.watch.aten import BATCH_NORMS, OBSERVING_QUANTISER, SOFTMAXES, adaptive_windows, reduced_axes
from snn_deploy.watch.storage import has_storage

_FAKE_QUANTISERS = (
    "fake_quantize_per_tensor_affine_cachemask",
    "fake_quantize_per_channel_affine_cachemask",
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
    "_fake_quantize_learnable_per_tensor_affine",
    "_fake_quantize_learnable_per_channel_affine",
    OBSERVING_QUANTISER,
)
# Element-wise operations for each value that they read, as the graph's like operations state them.
_ACROSS_ELEMENTS = {
    **dict.fromkeys((*SOFTMAXES, "_log_softmax", "logsumexp"), 3),
    **dict.fromkeys(("native_layer_norm", "native_group_norm", "_fused_rms_norm"), 5),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean", "linalg_vector_norm"), 3),
    **dict.fromkeys(("argmax", "argmin", "any", "all", "aminmax", "prod", "glu"), 1),
    **dict.fromkeys(("_prelu_kernel", "hardswish", "log_sigmoid_forward", "native_dropout"), 1),
    **dict.fromkeys(_FAKE_QUANTISERS, 4),
    **dict.fromkeys(("embedding", "nonzero", "masked_select", "count_nonzero"), 0),
}


def _charge(
    call: TaggedCall, kind: str, value: TaggedTensor, batch_dims: BatchDims, each: int = 1
) -> LayerRecord:
    """`paper` charges `each` operations for every element that it reads."""
    call.tracker.confirm_spikes(value.tag)
    measure = partial(measuring.layer_input, value) if value.tag.lineage.made_of_spikes else measuring.nothing
    record = LayerRecord(
        call.tracker.site(kind), measuring.for_each_candidate(batch_dims, measure), (value.facts(),)
    )
    record.dense = each * value.tensor.numel()
    return call.tracker.add(record)


def _store_sums(
    call: TaggedCall,
    value: TaggedTensor,
    batch_dims: BatchDims,
    averages: bool,
    add_up: Callable[[Tensor], Tensor],
    lengths: Iterable[int] = (),
) -> None:
    tag = mixture([value.tag])
    if not (total := tag.spikes):
        return call.store(tag, batch_dims=batch_dims)
    total.is_sum, total.binary, total.scaled_only = True, False, False
    total.summed_lengths |= frozenset(lengths)
    total.whole &= not averages
    total.counts_itself &= not averages
    counts = add_up(value.addends().float()).reshape(call.result.shape)
    return call.store(tag, [spike_sums.fresh(call.result, counts)], batch_dims)


def _store_extremes(call: TaggedCall, value: TaggedTensor, batch_dims: BatchDims) -> None:
    resized = not value.tag.whole and _is_spikes_of_one_size(value)
    tag = mixture([value.tag]) if value.tag.whole or resized else analog([value.tag])
    fired = call.result != 0 if resized else call.result
    if tag.spikes:
        tag.spikes.sources = call.own_train([tag.spikes], batch_dims, fired)
        tag.spikes.is_sum, tag.spikes.addends = resized, 1
    call.store(tag, [spike_sums.fresh(call.result, fired.float())] if resized else (), batch_dims)
    _tag_the_rest(call)


def _is_spikes_of_one_size(value: TaggedTensor) -> bool:
    """As a quantiser leaves them. The largest of several is then such a spike too."""
    spikes, x = value.tag.spikes, value.tensor
    return bool(spikes and spikes.scaled_only and ((x == 0) | (x == x.max())).all())


def pool(call: TaggedCall) -> None:
    [value], rank, largest = call.values, 3 if "3d" in call.name else 2, "max" in call.name
    batch_dims = before(value.batch_dims, value.tensor.ndim - rank)
    record = _charge(call, "max_pool" if largest else "avg_pool", value, batch_dims)
    if largest or not value.tag.spikes:
        record.elementwise = value.tensor.numel()
    if largest:
        return _store_extremes(call, value, batch_dims)

    def add_up(addends: Tensor) -> Tensor:
        if "adaptive" not in call.name:
            window = [call.argument(name) for name in ("kernel_size", "stride", "padding", "ceil_mode")]
            kernel, _, padding, ceil_mode = window
            full_windows = len(kernel) == rank and not any(padding) and not ceil_mode
            if full_windows and value.known_spikes.counts_itself:  # the result has the sums, but for a factor
                return (call.result.float() * (call.argument("divisor_override") or prod(kernel))).round_()
            return call.func(addends, *window, True, 1)
        means = call.func(addends, call.args[1])
        for dim in range(-rank, 0):
            starts, stops = adaptive_windows(addends.shape[dim], means.shape[dim])
            means = means * torch.tensor(stops - starts, device=means.device).view(-1, *[1] * (-1 - dim))
        return means.round()

    return _store_sums(call, value, batch_dims, call.argument("divisor_override") != 1, add_up)


def reduced(call: TaggedCall) -> tuple[list[int], BatchDims]:
    """The axes that a reduction runs over, and where it leaves the batch."""
    value = call.values[0]
    x = value.tensor
    dims = reduced_axes(call.argument("dim"), x.ndim)

    def kept(batch: BatchDim) -> BatchDim | None:
        if batch.dim in dims:
            return None
        if call.result.ndim == x.ndim:
            return batch
        return batch.at(batch.dim - sum(dim < batch.dim for dim in dims))

    return dims, tuple(batch and kept(batch) for batch in value.batch_dims)


def reduce(call: TaggedCall) -> None:
    value, (dims, batch_dims) = call.values[0], reduced(call)
    x = value.tensor
    measured = tuple(after and own for own, after in zip(value.batch_dims, batch_dims, strict=True))
    if call.result.numel() > 1 or call.result.ndim:  # one number for a whole batch is a statistic
        record = _charge(call, "reduce", value, measured)
        record.reduced_length = x.shape[dims[0]] if len(dims) == 1 else 0
        record.elementwise = 0 if value.tag.spikes else x.numel()
    if call.name in ("sum", "mean"):
        lengths = [x.shape[dim] for dim in dims]
        _store_sums(call, value, batch_dims, call.name == "mean", lambda addends: addends.sum(dims), lengths)
    else:
        _store_extremes(call, value, batch_dims)


def batch_norm(call: TaggedCall) -> None:
    value, scale = call.values[0], call.args[1]
    if call.argument("training") and call.argument("running_mean") is None:
        return across_elements(call, _ACROSS_ELEMENTS["native_layer_norm"])
    record = _charge(call, "batch_norm", value, value.batch_dims, each=2)
    if isinstance(value.tag.pattern, WeightedOutput):
        value.tag.pattern.fold_norm(torch.ones(1, dtype=torch.bool) if scale is None else scale != 0)
    else:
        record.elementwise = value.tensor.numel()
    return call.store(analog([value.tag]), batch_dims=value.batch_dims)


def across_elements(call: TaggedCall, each: int | None = None) -> None:
    each = _ACROSS_ELEMENTS[call.name] if each is None else each
    call.tracker.call.elementwise[call.tracker.paths[-1]] += each * call.values[0].tensor.numel()
    _store_all_outputs(call, analog(value.tag for value in call.values))


def scan(call: TaggedCall) -> None:
    """The axis that it runs along is no batch axis."""
    value = call.values[0]
    axis = call.argument("dim") % max(value.tensor.ndim, 1)
    call.tracker.call.elementwise[call.tracker.paths[-1]] += value.tensor.numel()
    call.tracker.confirm_spikes(value.tag)
    batch_dims = tuple(None if batch and batch.dim == axis else batch for batch in value.batch_dims)
    call.store(analog([value.tag]), batch_dims=batch_dims)
    _tag_the_rest(call)


def quantise(call: TaggedCall) -> None:
    if len(call.values) > 1 or not arithmetic.resizes_spikes(call, call.values[0]):
        across_elements(call)


def unpriced(call: TaggedCall) -> None:
    size = sum(value.tensor.numel() for value in call.values)
    tracker, key = call.tracker, (call.tracker.paths[-1], call.name.lstrip("_"))
    tracker.call.unpriced[key] += size
    weights = (x for x in tree_leaves(call.args) if isinstance(x, Tensor) and not call.value(x))
    packed = any(isinstance(each, torch.ScriptObject) for each in call.args)  # quantised weights
    if size and (packed or any(x.ndim > 1 and (not has_storage(x) or tracker.owner(x)) for x in weights)):
        tracker.call.uncounted_weights.add(key)
    _store_all_outputs(call, opaque(call.values))


def _store_all_outputs(call: TaggedCall, tag: TensorTag) -> None:
    for value in call.values:
        call.tracker.confirm_spikes(value.tag)
    call.store(tag, batch_dims=call.kept_batch_dims(call.result))
    _tag_the_rest(call)


def _tag_the_rest(call: TaggedCall) -> None:
    for other in tree_leaves(call.outputs)[1:]:
        if isinstance(other, Tensor):
            tag = TensorTag(Lineage(), call=call.tracker.call.number)
            call.tracker.tags.put(other, tag, call.kept_batch_dims(other))


_POOLS = ("avg_pool{}d", "_adaptive_avg_pool{}d", "max_pool{}d_with_indices", "adaptive_max_pool{}d")
_OTHER_NORMS = ("cudnn_batch_norm", "miopen_batch_norm", "_batch_norm_with_update", "_batch_norm_no_update")
LAYER_RULES: dict[str, Callable[[TaggedCall], None]] = {
    **{name.format(rank): pool for name in _POOLS for rank in (2, 3)},
    **dict.fromkeys(("amax", "amin", "max", "min"), reduce),
    **dict.fromkeys((*BATCH_NORMS, *_OTHER_NORMS), batch_norm),
    **dict.fromkeys(_ACROSS_ELEMENTS, across_elements),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"), scan),
    **dict.fromkeys(_FAKE_QUANTISERS, quantise),
}
