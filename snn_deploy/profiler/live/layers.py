"""Pooling, reductions, normalisation, and what has no rule."""

from collections.abc import Callable
from functools import partial
from math import prod

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from snn_deploy.ir import Signal
from snn_deploy.profiler.live import measuring, terms
from snn_deploy.profiler.live.axes import Place, Places, before
from snn_deploy.profiler.live.flow import Call
from snn_deploy.profiler.live.tags import Tag, Value, analog, mixture
from snn_deploy.profiler.live.visits import Visit

# Element-wise operations for each value that they read, as the graph's like operations state them.
_ACROSS_ELEMENTS = {
    **dict.fromkeys(("_softmax", "_safe_softmax", "_log_softmax", "logsumexp"), 3),
    **dict.fromkeys(("native_layer_norm", "native_group_norm", "_fused_rms_norm"), 5),
    **dict.fromkeys(("var", "std", "var_mean", "std_mean", "linalg_vector_norm"), 3),
    **dict.fromkeys(("argmax", "argmin", "any", "all", "aminmax", "prod", "cumsum", "cummax", "glu"), 1),
    **dict.fromkeys(("_prelu_kernel", "hardswish", "log_sigmoid_forward", "native_dropout"), 1),
    **dict.fromkeys(("embedding", "nonzero", "masked_select", "count_nonzero"), 0),
}


def _charge(call: Call, kind: str, value: Value, places: Places, each: int = 1) -> Visit:
    """`paper` charges `each` operations for every element that it reads."""
    call.flow.travels(value.tag)
    measure = partial(measuring.census, value) if value.tag.made_of_spikes else lambda *_: None
    visit = Visit(call.flow.site(kind), measuring.for_each_candidate(places, measure), (value.reading(),))
    visit.dense = each * value.tensor.numel()
    return call.flow.record(visit)


def _store_sums(
    call: Call, value: Value, places: Places, averages: bool, add_up: Callable[[Tensor], Tensor]
) -> None:
    tag = mixture([value.tag])
    if not tag.spiking:
        return call.store(tag, places=places)
    tag.signal, tag.binary = Signal.SPIKE_SUM, False
    tag.whole &= not averages
    tag.counts_itself &= not averages
    counts = add_up(value.addends().float()).reshape(call.result.shape)
    return call.store(tag, [terms.fresh(call.result, counts)], places)


def _store_extremes(call: Call, value: Value, places: Places) -> None:
    tag = mixture([value.tag]) if value.tag.whole else analog([value.tag])
    if tag.spiking:
        tag.signal = Signal.SPIKES
    call.store(tag, places=places)
    _tag_the_rest(call)


def pool(call: Call) -> None:
    [value], rank, largest = call.values, 3 if "3d" in call.name else 2, "max" in call.name
    places = before(value.places, value.tensor.ndim - rank)
    visit = _charge(call, "max_pool" if largest else "avg_pool", value, places)
    if largest or not value.tag.spiking:
        visit.elementwise = value.tensor.numel()
    if largest:
        return _store_extremes(call, value, places)

    def add_up(addends: Tensor) -> Tensor:
        if "adaptive" not in call.name:
            window = [call.argument(name) for name in ("kernel_size", "stride", "padding", "ceil_mode")]
            if value.tag.counts_itself and not any(window[2]) and not window[3] and len(window[0]) == rank:
                return (call.result.float() * (call.argument("divisor_override") or prod(window[0]))).round_()
            return call.func(addends, *window, True, 1)
        means = call.func(addends, call.args[1])
        for dim in range(-rank, 0):
            size, out = addends.shape[dim], torch.arange(means.shape[dim], device=means.device)
            lengths = -(-(out + 1) * size // len(out)) - out * size // len(out)
            means = means * lengths.view(-1, *[1] * (-1 - dim))
        return means.round()

    return _store_sums(call, value, places, call.argument("divisor_override") != 1, add_up)


def reduced(call: Call) -> tuple[list[int], Places]:
    """The axes that a reduction runs over, and where it leaves the batch."""
    value = call.values[0]
    x, given = value.tensor, call.argument("dim")
    dims = sorted(
        {dim % max(x.ndim, 1) for dim in ([given] if isinstance(given, int) else given or range(x.ndim))}
    )

    def kept(place: Place) -> Place | None:
        if place.dim in dims:
            return None
        return place if call.result.ndim == x.ndim else place.at(place.dim - sum(d < place.dim for d in dims))

    return dims, tuple(place and kept(place) for place in value.places)


def reduce(call: Call) -> None:
    value, (dims, places) = call.values[0], reduced(call)
    x = value.tensor
    measured = tuple(after and own for own, after in zip(value.places, places, strict=True))
    if call.result.numel() > 1 or call.result.ndim:  # one number for a whole batch is a statistic
        visit = _charge(call, "reduce", value, measured)
        visit.reduces = x.shape[dims[0]] if len(dims) == 1 else 0
        visit.elementwise = 0 if value.tag.spiking else x.numel()
    if call.name in ("sum", "mean"):
        _store_sums(call, value, places, call.name == "mean", lambda addends: addends.sum(dims))
    else:
        _store_extremes(call, value, places)


def batch_norm(call: Call) -> None:
    value, scale = call.values[0], call.args[1]
    if call.argument("training") and call.argument("running_mean") is None:
        return across_elements(call, _ACROSS_ELEMENTS["native_layer_norm"])
    visit = _charge(call, "batch_norm", value, value.places, each=2)
    if value.tag.prune:
        value.tag.prune(torch.ones(1, dtype=torch.bool) if scale is None else scale != 0)
    else:
        visit.elementwise = value.tensor.numel()
    return call.store(analog([value.tag]), places=value.places)


def across_elements(call: Call, each: int | None = None) -> None:
    each = _ACROSS_ELEMENTS[call.name] if each is None else each
    call.flow.call.elementwise[call.flow.paths[-1]] += each * call.values[0].tensor.numel()
    _store_opaque(call, analog(value.tag for value in call.values))


def unpriced(call: Call) -> None:
    size = sum(value.tensor.numel() for value in call.values)
    call.flow.call.unpriced[call.flow.paths[-1], call.name.lstrip("_")] += size
    _store_opaque(call, Tag(before_neurons=all(value.tag.before_neurons for value in call.values)))


def _store_opaque(call: Call, tag: Tag) -> None:
    for value in call.values:
        call.flow.travels(value.tag)
    call.store(tag, places=call.kept_places(call.result))
    _tag_the_rest(call)


def _tag_the_rest(call: Call) -> None:
    for other in tree_leaves(call.outputs)[1:]:
        if isinstance(other, Tensor):
            call.flow.tags.put(other, Tag(call=call.flow.call.number), call.kept_places(other))


_POOLS = ("avg_pool{}d", "_adaptive_avg_pool{}d", "max_pool{}d_with_indices", "adaptive_max_pool{}d")
_NORMS = """native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training cudnn_batch_norm
miopen_batch_norm _batch_norm_with_update _batch_norm_no_update"""
LAYERS: dict[str, Callable[[Call], None]] = {
    **{name.format(rank): pool for name in _POOLS for rank in (2, 3)},
    **dict.fromkeys(("amax", "amin", "max", "min"), reduce),
    **dict.fromkeys(_NORMS.split(), batch_norm),
    **dict.fromkeys(_ACROSS_ELEMENTS, across_elements),
}
