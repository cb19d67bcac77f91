"""Operations that only copy elements, so that they can be run again on a sum's terms."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from snn_deploy.profiler.live import spike_sums
from snn_deploy.profiler.live.batch_axis import LOST, BatchDims, either, shifted
from snn_deploy.profiler.live.rules import arithmetic, joins
from snn_deploy.profiler.live.tagged_call import TaggedCall
from snn_deploy.profiler.live.tags import Padded, TaggedTensor, analog, mixture
from snn_deploy.watch.aten import MOVES

# A move takes its values first, as a tensor or a list. These take more at this position.
_SECOND_SOURCES = {"slice_scatter": 1, "select_scatter": 1, "index_put": 2, "index_copy": 3}


def move(call: TaggedCall) -> None:
    args, second = call.args, _SECOND_SOURCES.get(call.name, 0)
    mask = call.value(args[1][0]) if call.name == "index_put" and len(args[1]) == 1 else None
    if mask and mask.tensor.dtype is torch.bool and mask.tensor.shape == args[0].shape:
        return arithmetic.choose(call)
    sources = list(args[0]) if isinstance(args[0], list | tuple) else [args[0]]
    if second:
        sources.append(args[second])
    by_identity = {id(value.tensor): value for value in call.values}
    values = [by_identity.get(id(source)) for source in sources]
    tagged = [value for value in values if value]
    if not tagged:  # the data chooses from a table
        return call.store(
            analog([value.tag for value in call.values]), batch_dims=call.kept_batch_dims(call.result)
        )
    for value in tagged:
        call.tracker.confirm_spikes(value.tag)
    tag = mixture([value.tag for value in tagged], [value.tensor.numel() for value in tagged])
    batch_dims = _batch_dims(call, tagged)
    joins_itself = len(tagged) > 1 and len({value.tensor.data_ptr() for value in tagged}) == 1
    if call.name == "repeat" or (call.name in ("cat", "stack") and joins_itself):
        tag.lineage.repeated = True
    others = [call.constant(source) for source, value in zip(sources, values, strict=True) if not value]
    brings_other_values = call.argument("value") or call.argument("accumulate")  # as `F.pad(s, value=1)` does
    if brings_other_values or (tag.spikes and any(map(torch.any, others))):
        tag = analog([tag])
    elif call.name == "constant_pad_nd" and min(args[1], default=0) >= 0:
        tag.pattern = Padded(tagged[0], args[1])
    tag.lineage.padded |= bool(others)
    if not tag.spikes:
        call.store(tag, batch_dims=batch_dims)
        if not brings_other_values:
            joins.keep_apart(call, tag, list(zip(sources, values, strict=True)), _replay(call, second))
        return None
    each = [value.terms(counted=tag.spikes.is_sum) if value else [] for value in values]
    return call.store(tag, spike_sums.moved(_replay(call, second), each, sources), batch_dims)


def _replay(call: TaggedCall, second: int) -> Callable[..., Tensor]:
    """The same move on other values. It keeps none of the data alive."""
    takes_list = isinstance(call.args[0], list | tuple)
    in_place, func, kwargs = call.in_place, call.func, call.kwargs
    rest = [None if position in (0, second) else each for position, each in enumerate(call.args)]

    def replay(*sources: Tensor) -> Any:
        args = list(rest)
        args[second] = sources[-1]
        if takes_list:
            args[0] = list(sources)
        else:
            args[0] = sources[0].clone() if in_place else sources[0]
        return func(*args, **(kwargs | {"out": sources[0].new_empty(0)} if "out" in kwargs else kwargs))

    return replay


def _batch_dims(call: TaggedCall, values: list[TaggedTensor]) -> BatchDims:
    if call.name not in ("cat", "stack", "repeat"):
        return call.kept_batch_dims(call.result)
    batch_dims: BatchDims = LOST
    for value in values:
        batch_dims = either(batch_dims, value.batch_dims)
    added = call.result.ndim - values[0].tensor.ndim
    return shifted(batch_dims, added, call.argument("dim", 0) % call.result.ndim)


MOVE_RULES = dict.fromkeys(MOVES, move)
