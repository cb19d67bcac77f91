"""Operations that only copy elements, so that they can be run again on a sum's terms."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from snn_deploy.ir import Signal
from snn_deploy.profiler.live import arithmetic, spike_sums
from snn_deploy.profiler.live.batch_axis import LOST, BatchDims, either, shifted
from snn_deploy.profiler.live.records import ModelCall
from snn_deploy.profiler.live.tagged_call import TaggedCall
from snn_deploy.profiler.live.tags import Padded, TaggedTensor, analog, mixture

# Each takes the values first, as a tensor or a list; a number is the position of a second source.
_SOURCES = dict.fromkeys(
    """cat stack roll flip repeat constant_pad_nd reflection_pad1d reflection_pad2d reflection_pad3d
    replication_pad1d replication_pad2d replication_pad3d index index_select gather pixel_shuffle
    pixel_unshuffle channel_shuffle upsample_nearest1d upsample_nearest2d upsample_nearest3d im2col tril
    triu""".split(),  # noqa: SIM905
    0,
) | {"slice_scatter": 1, "select_scatter": 1, "index_put": 2, "index_copy": 3}


def move(call: TaggedCall) -> None:
    args, second = call.args, _SOURCES[call.name]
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
    tag, batch_dims = mixture([value.tag for value in tagged]), _batch_dims(call, tagged)
    joins_itself = len(tagged) > 1 and len({value.tensor.data_ptr() for value in tagged}) == 1
    if call.name == "repeat" or (call.name in ("cat", "stack") and joins_itself):
        tag.repeated = True
        note_copies(call.tracker.call, tagged[0], call.result)
    others = [call.constant(source) for source, value in zip(sources, values, strict=True) if not value]
    fills = (
        call.argument("value") or call.argument("accumulate") or (tag.spiking and any(map(torch.any, others)))
    )
    if fills:
        tag = analog([tag])
    elif call.name == "constant_pad_nd" and min(args[1], default=0) >= 0:
        tag.padded = Padded(tagged[0], args[1])
    if not tag.spiking:
        return call.store(tag, batch_dims=batch_dims)
    counted = tag.signal is Signal.SPIKE_SUM
    each = [value.terms(counted) if value else [] for value in values]
    replay = _replay(call, second)
    columns = (
        [terms[k] if k < len(terms) else spike_sums.zeros(x) for terms, x in zip(each, sources, strict=True)]
        for k in range(max(map(len, each)))
    )
    return call.store(tag, [spike_sums.mapped(replay, *column) for column in columns], batch_dims)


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


def note_copies(model_call: ModelCall, value: TaggedTensor, result: Tensor) -> None:
    """A static input is repeated for each step, before or after the layers that need not know of time."""
    if not value.tag.before_neurons or result.numel() <= value.tensor.numel():
        return
    channels = result.ndim == len(model_call.input_shape) and result.shape[:1] == model_call.input_shape[:1]
    if not model_call.copies or (model_call.copies_channels and not channels):
        model_call.copies, model_call.copies_channels = result.numel() // value.tensor.numel(), channels


MOVES = dict.fromkeys(_SOURCES, move)
