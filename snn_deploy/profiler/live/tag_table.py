"""Keeps the tags, by storage, through writes to a whole tensor or to a slice of it."""

from collections.abc import Iterable
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from snn_deploy.ir import Signal
from snn_deploy.profiler.live import spike_sums
from snn_deploy.profiler.live.batch_axis import BatchDims, either, strides_of
from snn_deploy.profiler.live.spike_sums import StoredTerm, SumTerm
from snn_deploy.profiler.live.tags import Spikes, TaggedTensor, TensorTag, mixture
from snn_deploy.watch.sites import modules_of
from snn_deploy.watch.storage import has_storage, is_slice, storage_size, storage_view, whole_storage

_SEQUENCES = (list, tuple)


class TagTable:
    """The tag of each storage. A tag goes when its storage does."""

    def __init__(self) -> None:
        self._by_storage: WeakKeyDictionary[torch.UntypedStorage, TensorTag] = WeakKeyDictionary()

    def read(self, x: object) -> TaggedTensor | None:
        if not isinstance(x, Tensor) or not has_storage(x):
            return None
        tag = self._by_storage.get(x.untyped_storage())
        if tag is None:
            return None
        if tag.joined and is_slice(x):
            spiking = tag.joined.where.read(x).values(False)
            tag = tag.joined.spikes if spiking.all() else tag if spiking.any() else tag.joined.analog
        return TaggedTensor(x, tag.overwritten.get(storage_view(x), tag) if tag.overwritten else tag)

    def overwritten_by_constants(self, x: Tensor) -> None:
        if has_storage(x) and x.numel() == storage_size(x):
            self.drop(x)

    def drop(self, x: Tensor) -> None:
        self._by_storage.pop(x.untyped_storage(), None)

    def put(self, x: Tensor, tag: TensorTag, batch_dims: BatchDims, terms: Iterable[SumTerm] = ()) -> None:
        """`tag` then holds for all of `x`'s storage."""
        if has_storage(x):
            tag.batch_strides = strides_of(x.shape, x.stride(), batch_dims)
            if tag.spikes:
                tag.spikes.stored_terms = tuple([spike_sums.EMPTY.written(x, term) for term in terms])
            self._by_storage[x.untyped_storage()] = tag

    def put_part(self, x: Tensor, tag: TensorTag, batch_dims: BatchDims, terms: list[SumTerm]) -> None:
        """After a write to the slice `x`. The rest of a storage without a tag is taken to hold zeros."""
        storage = x.untyped_storage()
        old = self._by_storage.get(storage)
        tag.batch_strides = strides_of(x.shape, x.stride(), batch_dims)
        earlier = min(old.written or storage_size(x), storage_size(x) - x.numel()) if old else 0
        merged = mixture([old, tag], [earlier, x.numel()]) if old else mixture([tag])
        merged.written = earlier + x.numel()
        merged.batch_strides = either(old.batch_strides, tag.batch_strides) if old else tag.batch_strides
        merged.call = tag.call
        merged.lineage.repeated |= old is not None and merged.lineage.before_neurons
        if merged.spikes:
            merged.spikes.stored_terms = _terms_after_write(x, old, tag, merged.spikes, terms)
        elif old and tag.signal is Signal.SPIKES:
            merged = _spikes_over_analog(x, old, tag, merged)
        self._by_storage[storage] = merged


def _terms_after_write(
    x: Tensor, old: TensorTag | None, new: TensorTag, merged: Spikes, terms: list[SumTerm]
) -> tuple[StoredTerm, ...]:
    """Plain spikes store no counts, so they get them here if the storage as a whole becomes a sum."""
    earlier = list(old.spikes.stored_terms) if old and old.spikes else []
    if merged.is_sum and old and old.signal is Signal.SPIKES:
        everything = whole_storage(x)
        earlier = [spike_sums.EMPTY.written(everything, TaggedTensor(everything, old).terms()[0])]
    if merged.is_sum and new.signal is Signal.SPIKES:
        terms = [spike_sums.with_counts(terms[0], x.float().abs())]
    earlier += [spike_sums.EMPTY] * (len(terms) - len(earlier))
    terms = terms + [spike_sums.zeros(x)] * (len(earlier) - len(terms))
    return tuple(stored.written(x, term) for stored, term in zip(earlier, terms, strict=True))


def _spikes_over_analog(x: Tensor, old: TensorTag, new: TensorTag, merged: TensorTag) -> TensorTag:
    """A neuron may put each step's spikes where its currents were. After the last step, all are spikes."""
    view = storage_view(x)
    alike = {
        other: tag
        for other, tag in (old.overwritten or {}).items()
        if (other.shape, other.strides) == (view.shape, view.strides)
    }
    merged.overwritten = alike | {view: new}
    if len(merged.overwritten) * x.numel() != storage_size(x):
        return merged
    spikes = mixture(list(merged.overwritten.values()))
    spikes.batch_strides, spikes.call = new.batch_strides, new.call
    return spikes


class HeldState:
    """The tagged tensors that a model's modules hold after a call, with a checksum of each.

    That shows a reset in place between two calls, such as `v.zero_()`, which no dispatch mode sees.
    """

    def __init__(self, model: nn.Module, tags: TagTable) -> None:
        self._tags = tags
        held = [
            x
            for module in modules_of(model).values()
            for x in (*vars(module).values(), *module._buffers.values())
        ]
        held += [x for each in held if isinstance(each, _SEQUENCES) for x in each]
        self._checksums = [(x, _checksum(x)) for x in held if isinstance(x, Tensor) and tags.read(x)]

    def forget_if_reset(self) -> None:
        """Untag what has changed since. A state that was already zero goes with the rest."""
        changed = [_checksum(x) != before for x, before in self._checksums]
        if any(changed):
            for (x, _), differs in zip(self._checksums, changed, strict=True):
                if differs or not x.any():
                    self._tags.drop(x)


def _checksum(x: Tensor) -> str:
    return repr(x.detach().sum().item())  # as text, a NaN equals itself
