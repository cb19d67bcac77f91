"""What is known of each tensor that depends on the data, judged by what produced it and not by its values."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from snn_deploy.ir import Signal
from snn_deploy.ir.nodes.base import widest
from snn_deploy.profiler.live import spike_sums
from snn_deploy.profiler.live.batch_axis import LOST, BatchDims, BatchStrides, dims_of, either, strides_of
from snn_deploy.profiler.live.records import InputFacts, LayerRecord
from snn_deploy.profiler.live.spike_sums import StorageView, StoredTerm, SumTerm, storage_size, storage_view


@dataclass(slots=True, eq=False)
class SpikeCandidate:
    """The result of a comparison or a rounding. Resets compare too, so it is not yet known to be spikes."""

    record: LayerRecord
    is_sign: bool = False  # it is -1 below the threshold, which adding 1 turns into no spike
    confirmed: bool = False  # it reached a layer or left its module, and `record` is among the call's
    fed_back: bool = False  # its one-to-one recurrence has been counted


class StraightThrough(NamedTuple):
    """Spikes that were added to analog values, as in `(s - p).detach() + p`, and may come out again."""

    spikes: Tensor
    tag: "TensorTag"
    sign: int
    sums_left: int


class Decays(NamedTuple):
    """How often one module has scaled a sum of spikes and then added to it."""

    path: str = ""
    times: int = 0


NO_DECAYS = Decays()


class Feedback(NamedTuple):
    """Scaled spikes. If the module at `path`, which fired them, adds them to a potential, `record` that."""

    path: str
    record: Callable[[], None]


class WeightedOutput(NamedTuple):
    """The layer that made a tensor. A bias or a batch norm that comes next still belongs to it."""

    record: LayerRecord
    fold_norm: Callable[[Tensor], None]  # takes which channels have a scale other than zero


class Padded(NamedTuple):
    source: "TaggedTensor"
    widths: list[int]  # of zeros, as `F.pad` takes them


class BroadcastProduct(NamedTuple):
    source: "TaggedTensor"
    weights: Tensor


@dataclass(slots=True, eq=False)
class TensorTag:
    """It holds for a whole storage, and so for all its views."""

    signal: Signal = Signal.ANALOG
    batch_strides: BatchStrides = LOST
    call: int = 0  # the number of the model call that made it

    # Where it comes from
    made_of_spikes: bool = False  # no weights, potentials or analog data stand between it and spikes
    is_data: bool = False  # no weights or neurons stand between it and the input
    before_neurons: bool = False  # no neuron or noise does, so it is static if the input is
    repeated: bool = False  # it is before the neurons, and has been copied, perhaps for each step
    broadcast: bool = (
        False  # it is before the neurons, and a larger constant has spread it, perhaps over time
    )
    potential: Hashable = None  # stands for the tensor of which this is a scaling or an offset
    is_state: bool = False  # it is a trace or a potential that spikes drive
    inexact: bool = False  # a straight-through estimator may have left rounding errors in it

    # For spikes and their sums
    binary: bool = False
    whole: bool = False
    counts_itself: bool = False  # each value is its own number of addends
    holds_events: bool = False  # some of its spikes are the input's
    origins: frozenset[SpikeCandidate] = frozenset()
    stored_terms: tuple[StoredTerm, ...] = ()
    unread: bool = False  # a module has returned it, and nothing has read it since
    scaled: bool = False
    decays: Decays = NO_DECAYS

    # The first half of a pattern, which a later call may complete
    negates: "TensorTag | None" = None  # it is 1 - s, for the spikes s with this tag
    straight_through: StraightThrough | None = None
    feedback: Feedback | None = None
    weighted_output: WeightedOutput | None = None
    padded: Padded | None = None
    product: BroadcastProduct | None = None
    overwritten: dict[StorageView, "TensorTag"] | None = field(default=None, repr=False)  # slices, by spikes

    @property
    def spiking(self) -> bool:
        return self.signal is not Signal.ANALOG


class TaggedTensor:
    """A tensor as one operation reads it. `held` has its values from before an in-place call."""

    __slots__ = ("held", "tag", "tensor")

    def __init__(self, tensor: Tensor, tag: TensorTag) -> None:
        self.tensor = self.held = tensor
        self.tag = tag

    @property
    def batch_dims(self) -> BatchDims:
        return dims_of(self.tensor.shape, self.tensor.stride(), self.tag.batch_strides)

    @property
    def repeated(self) -> bool:
        sizes_and_strides = zip(self.tensor.shape, self.tensor.stride(), strict=True)
        return self.tag.repeated or any(size > 1 and not stride for size, stride in sizes_and_strides)

    @property
    def may_hold_steps(self) -> bool:
        """Whether any time axis that it has is the data's own, and no copy of a static sample."""
        return self.tag.before_neurons and not (self.tag.broadcast or self.repeated)

    @property
    def is_slice(self) -> bool:
        return self.tensor.numel() < storage_size(self.tensor)

    def potential(self) -> Hashable:
        """The same for all tensors that differ only by a constant's scaling or offset."""
        if self.tag.potential is None:
            self.tag.potential = object()
        return (self.tag.potential, self.tensor.storage_offset()) if self.is_slice else self.tag.potential

    def terms(self, counted: bool = True) -> list[SumTerm]:
        """The terms of its sum. Spikes that stay spikes need not be `counted`, which copies them."""
        found = [stored.read(self.tensor) for stored in self.tag.stored_terms]
        found = found or [spike_sums.fresh(self.tensor)]
        if counted and self.tag.signal is Signal.SPIKES:
            return [spike_sums.with_counts(found[0], self.held.float().abs())]
        return found

    def addends(self) -> Tensor:
        """How many spikes make up each element."""
        if self.tag.counts_itself:
            return self.held
        if self.tag.signal is Signal.SPIKES:
            return self.held.float().abs()
        return spike_sums.total(self.terms(), self.tensor)

    def facts(self) -> InputFacts:
        tag = self.tag
        return InputFacts(
            signal=tag.signal,
            elements=self.tensor.numel(),
            made_of_spikes=tag.made_of_spikes,
            is_data=tag.is_data,
            before_neurons=tag.before_neurons,
            holds_events=tag.holds_events,
            is_state=tag.is_state,
            repeated=tag.before_neurons and self.repeated,
            broadcast=tag.broadcast,
        )


def analog(tags: Iterable[TensorTag]) -> TensorTag:
    """The tag of any per-element function of tensors with these tags."""
    result = TensorTag(made_of_spikes=True, is_data=True, before_neurons=True)
    for tag in tags:
        result.made_of_spikes &= tag.made_of_spikes
        result.is_data &= tag.is_data
        result.before_neurons &= tag.before_neurons
        result.is_state |= tag.is_state
        result.repeated |= tag.repeated
        result.inexact |= tag.inexact
    return result


def mixture(tags: list[TensorTag]) -> TensorTag:
    """The tag of a tensor whose every element is zero, or comes from a tensor with one of these tags."""
    result = analog(tags)
    result.signal = widest(*(tag.signal for tag in tags))
    if result.spiking:
        result.holds_events = any(tag.holds_events for tag in tags)
        result.whole = all(tag.whole for tag in tags)
        result.counts_itself = all(tag.counts_itself for tag in tags)
        result.binary = all(tag.binary for tag in tags)
        result.origins = tags[0].origins.union(*(tag.origins for tag in tags[1:]))
    return result


def has_storage(x: Tensor) -> bool:
    """Sparse and nested tensors have no single one, and so no tag."""
    return x.layout is torch.strided and not x.is_nested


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
            tag.stored_terms = tuple([spike_sums.EMPTY.written(x, term) for term in terms])
            self._by_storage[x.untyped_storage()] = tag

    def put_part(self, x: Tensor, tag: TensorTag, batch_dims: BatchDims, terms: list[SumTerm]) -> None:
        """After a write to the slice `x`. The rest of a storage without a tag is taken to hold zeros."""
        storage = x.untyped_storage()
        old = self._by_storage.get(storage)
        tag.batch_strides = strides_of(x.shape, x.stride(), batch_dims)
        merged = mixture([old, tag] if old else [tag])
        merged.batch_strides = either(old.batch_strides, tag.batch_strides) if old else tag.batch_strides
        merged.call = tag.call
        merged.repeated |= old is not None and merged.before_neurons
        if merged.spiking:
            merged.stored_terms = _terms_after_write(x, old, tag, merged.signal, terms)
        elif old and tag.signal is Signal.SPIKES:
            merged = _spikes_over_analog(x, old, tag, merged)
        self._by_storage[storage] = merged


def _terms_after_write(
    x: Tensor, old: TensorTag | None, new: TensorTag, signal: Signal, terms: list[SumTerm]
) -> tuple[StoredTerm, ...]:
    """Plain spikes store no counts, so they get them here if the storage as a whole becomes a sum."""
    earlier = list(old.stored_terms) if old else []
    if signal is Signal.SPIKE_SUM and old and old.signal is Signal.SPIKES:
        everything = x.as_strided((storage_size(x),), (1,), 0)
        earlier = [spike_sums.EMPTY.written(everything, TaggedTensor(everything, old).terms()[0])]
    if signal is Signal.SPIKE_SUM and new.signal is Signal.SPIKES:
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
