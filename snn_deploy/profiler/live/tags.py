"""What is known of each tensor that depends on the data, judged by what produced it."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from snn_deploy.ir import Signal
from snn_deploy.ir.nodes.base import widest
from snn_deploy.profiler.live import spike_sums
from snn_deploy.profiler.live.batch_axis import LOST, BatchDims, BatchStrides, dims_of, either, strides_of
from snn_deploy.profiler.live.records import InputFacts, LayerRecord, LayerSite
from snn_deploy.profiler.live.spike_sums import StorageView, StoredTerm, SumTerm


@dataclass(slots=True, eq=False)
class SpikeCandidate:
    """The result of a comparison. It is a layer's spikes only if it travels: resets compare too."""

    site: LayerSite
    spikes: Tensor | None
    batch_dims: BatchDims
    falling: bool = False  # true below the threshold, so its complement may be the spikes
    heard: bool = False  # by the same neurons, through one-to-one weights
    record: LayerRecord | None = None


class StraightThrough(NamedTuple):
    """Spikes that went into a sum with analog values, which the next sum may take out again."""

    spikes: Tensor
    tag: "TensorTag"
    sign: int
    sums_left: int


@dataclass(slots=True, eq=False)
class TensorTag:
    """It holds for a whole storage."""

    signal: Signal = Signal.ANALOG
    made_of_spikes: bool = False
    is_data: bool = False  # no weights or neurons stand between it and the input
    before_neurons: bool = False  # nor anything random: if the input is static, it may be
    repeated: bool = False  # and has been copied for each step
    holds_events: bool = False  # some of its spikes are the input's
    whole: bool = False
    counts_itself: bool = False  # each value is its own number of addends
    binary: bool = False
    origins: frozenset[SpikeCandidate] = frozenset()
    stored_terms: tuple[StoredTerm, ...] = ()
    batch_strides: BatchStrides = LOST
    call: int = 0
    left_module: bool = False
    scaled: bool = False
    decays: tuple[str, int] = ("", 0)  # a module, and how often it scaled this sum and added to it
    is_state: bool = False  # a trace or a potential that spikes drive
    negates: "TensorTag | None" = None  # it is 1 - s
    hidden: StraightThrough | None = None
    feeds_back: tuple[str, Callable[[], None]] | None = None  # in which module a sum makes it a synapse
    made_by: LayerRecord | None = None  # weights, to which a bias or a batch norm may still belong
    prune: Callable[[Tensor], None] | None = None  # tells those which outputs a batch norm keeps
    pads: "tuple[TaggedTensor, list[int]] | None" = None  # it is that value, with zeros as `F.pad` adds them
    factors: "tuple[TaggedTensor, Tensor] | None" = None  # it is that value, broadcast over those constants
    overwritten: dict[StorageView, "TensorTag"] | None = field(default=None, repr=False)

    @property
    def spiking(self) -> bool:
        return self.signal is not Signal.ANALOG


class TaggedTensor:
    """A tagged tensor as one operation reads it. `held` has its values from before an in-place call."""

    __slots__ = ("held", "tag", "tensor")

    def __init__(self, tensor: Tensor, tag: TensorTag) -> None:
        self.tensor = self.held = tensor
        self.tag = tag

    @property
    def batch_dims(self) -> BatchDims:
        return dims_of(self.tensor.shape, self.tensor.stride(), self.tag.batch_strides)

    @property
    def repeated(self) -> bool:
        shape, strides = self.tensor.shape, self.tensor.stride()
        return self.tag.repeated or any(
            n > 1 and not stride for n, stride in zip(shape, strides, strict=True)
        )

    def terms(self, counted: bool = True) -> list[SumTerm]:
        """Its terms. Spikes that stay spikes need not be `counted`, which copies them."""
        found = [stored.read(self.tensor) for stored in self.tag.stored_terms] or [
            spike_sums.fresh(self.tensor)
        ]
        if counted and self.tag.signal is Signal.SPIKES:
            return [spike_sums.with_counts(found[0], self.held.float().abs())]
        return found

    def addends(self) -> Tensor:
        if self.tag.counts_itself:
            return self.held
        if self.tag.signal is Signal.SPIKES:
            return self.held.float().abs()
        return spike_sums.total(self.terms(), self.tensor)

    def facts(self) -> InputFacts:
        tag = self.tag
        return InputFacts(
            tag.signal,
            self.tensor.numel(),
            tag.made_of_spikes,
            tag.is_data,
            tag.before_neurons,
            tag.holds_events,
            tag.is_state,
            tag.before_neurons and self.repeated,
        )


def analog(tags: Iterable[TensorTag]) -> TensorTag:
    """A per-element function of these."""
    result = TensorTag(Signal.ANALOG, True, True, True)
    for tag in tags:
        result.made_of_spikes &= tag.made_of_spikes
        result.is_data &= tag.is_data
        result.before_neurons &= tag.before_neurons
        result.is_state |= tag.is_state
        result.repeated |= tag.repeated
    return result


def mixture(tags: list[TensorTag]) -> TensorTag:
    """Each element is one of theirs, or zero."""
    result = analog(tags)
    result.signal = widest(*(tag.signal for tag in tags))
    if result.spiking:
        result.holds_events = any(tag.holds_events for tag in tags)
        result.whole = all(tag.whole for tag in tags)
        result.counts_itself = all(tag.counts_itself for tag in tags)
        result.binary = all(tag.binary for tag in tags)
        result.origins = tags[0].origins.union(*(tag.origins for tag in tags[1:]))
    return result


class TagTable:
    """TensorTags go when their storage does."""

    def __init__(self) -> None:
        self._by_storage: WeakKeyDictionary[Any, TensorTag] = WeakKeyDictionary()

    def read(self, x: object) -> TaggedTensor | None:
        if not isinstance(x, Tensor) or x.layout is not torch.strided or x.is_nested:
            return None
        tag = self._by_storage.get(x.untyped_storage())
        if tag is None:
            return None
        return TaggedTensor(
            x, tag.overwritten.get(spike_sums.storage_view(x), tag) if tag.overwritten else tag
        )

    def forget(self, x: Tensor) -> None:
        if x.layout is torch.strided and x.numel() == spike_sums.storage_size(x):
            self.drop(x)

    def drop(self, x: Tensor) -> None:
        self._by_storage.pop(x.untyped_storage(), None)

    def put(self, x: Tensor, tag: TensorTag, batch_dims: BatchDims, terms: Iterable[SumTerm] = ()) -> None:
        """`tag` then holds for all of `x`'s storage."""
        if x.layout is torch.strided and not x.is_nested:
            tag.batch_strides = strides_of(x.shape, x.stride(), batch_dims)
            tag.stored_terms = tuple(spike_sums.EMPTY.written(x, term) for term in terms)
            self._by_storage[x.untyped_storage()] = tag

    def put_part(self, x: Tensor, tag: TensorTag, batch_dims: BatchDims, terms: list[SumTerm]) -> None:
        """After a write to the slice `x`. What the rest of a storage without a tag holds is taken as zero."""
        storage = x.untyped_storage()
        old, tag.batch_strides = self._by_storage.get(storage), strides_of(x.shape, x.stride(), batch_dims)
        merged = mixture([tag] if old is None else [old, tag])
        merged.batch_strides, merged.call = (
            tag.batch_strides if old is None else either(old.batch_strides, tag.batch_strides),
            tag.call,
        )
        merged.repeated |= old is not None and merged.before_neurons
        if merged.spiking:
            earlier = list(old.stored_terms) if old else []
            if old and old.signal is Signal.SPIKES and merged.signal is Signal.SPIKE_SUM:
                everything = x.as_strided((spike_sums.storage_size(x),), (1,), 0)
                earlier = [spike_sums.EMPTY.written(everything, TaggedTensor(everything, old).terms()[0])]
            if tag.signal is Signal.SPIKES and merged.signal is Signal.SPIKE_SUM:
                terms = [spike_sums.with_counts(terms[0], x.float().abs())]
            earlier += [spike_sums.EMPTY] * (len(terms) - len(earlier))
            terms = terms + [spike_sums.zeros(x)] * (len(earlier) - len(terms))
            merged.stored_terms = tuple(
                stored.written(x, term) for stored, term in zip(earlier, terms, strict=True)
            )
        elif old and tag.signal is Signal.SPIKES:
            merged = self._overwrite(x, old, tag, merged)
        self._by_storage[storage] = merged

    def _overwrite(self, x: Tensor, old: TensorTag, tag: TensorTag, merged: TensorTag) -> TensorTag:
        """A neuron may put each step's spikes where its currents were."""
        view = spike_sums.storage_view(x)
        parts = {other: part for other, part in (old.overwritten or {}).items() if other[:2] == view[:2]}
        merged.overwritten = parts | {view: tag}
        if len(merged.overwritten) * x.numel() != spike_sums.storage_size(x):
            return merged
        spikes = mixture(list(merged.overwritten.values()))
        spikes.batch_strides, spikes.call = tag.batch_strides, tag.call
        return spikes
