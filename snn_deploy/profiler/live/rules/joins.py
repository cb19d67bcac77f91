"""Spikes that `cat` or `stack` has put beside analog values stay spikes, for weights and for slices."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from snn_deploy.profiler.live import spike_sums
from snn_deploy.profiler.live.spike_sums import SumTerm
from snn_deploy.profiler.live.tagged_call import TaggedCall
from snn_deploy.profiler.live.tags import Joined, TaggedTensor, TensorTag, analog, mixture
from snn_deploy.watch.storage import is_slice

Piece = tuple[Tensor, TaggedTensor | None]
"""What a call copies from. A constant has no tag."""


def keep_apart(
    call: TaggedCall, tag: TensorTag, pieces: Sequence[Piece], replay: Callable[..., Tensor]
) -> None:
    """The result has been stored with `tag`. `replay` moves other values as the call moved the `pieces`."""
    result, spiking = call.result, [value and _spikes_of(value) for _, value in pieces]
    if tag.spikes or not any(spiking) or is_slice(result):
        return
    if _are_steps_of_a_trace([value.tag for _, value in pieces if value]):
        return
    masks = [_where(x, value) for x, value in pieces]
    sizes = [int(mask.values(False).sum()) for mask, value in zip(masks, spiking, strict=True) if value]
    spikes = mixture([value.tag for value in spiking if value], sizes)
    assert spikes.spikes
    each = [value.terms(counted=spikes.spikes.is_sum) if value else [] for value in spiking]
    terms = spike_sums.moved(replay, each, [x for x, _ in pieces])
    spikes.spikes.stored_terms = tuple(spike_sums.EMPTY.written(result, term) for term in terms)
    others = [value.tag for _, value in pieces if value and not value.tag.spikes]
    rest = analog(other.joined.analog if other.joined else other for other in others)
    rest.lineage.made_of_spikes = False
    rest.lineage.repeated |= any(value.repeated for _, value in pieces if value and not value.tag.spikes)
    for part in (spikes, rest):
        part.call, part.batch_strides = tag.call, tag.batch_strides
    tag.joined = Joined(spikes, rest, spike_sums.EMPTY.written(result, spike_sums.mapped(replay, *masks)))


def _are_steps_of_a_trace(tags: Sequence[TensorTag]) -> bool:
    """Its first steps are still sums of spikes, and only the later ones show what it is."""
    begun = any(tag.spikes and (tag.spikes.decays.begun_at or tag.spikes.decays.times) for tag in tags)
    return begun and any(tag.lineage.is_state for tag in tags)


def _spikes_of(value: TaggedTensor) -> TaggedTensor | None:
    if value.tag.joined:
        return TaggedTensor(value.tensor, value.tag.joined.spikes)
    return value if value.tag.spikes else None


def _where(x: Tensor, value: TaggedTensor | None) -> SumTerm:
    if value and value.tag.joined:
        return value.tag.joined.where.read(x)
    mask = torch.full((), float(bool(value and value.tag.spikes)), device=x.device).expand(x.shape)
    return SumTerm(frozenset(), lambda _: mask)
