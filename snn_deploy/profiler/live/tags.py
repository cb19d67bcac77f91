"""What is known of each tensor that depends on the data, judged by what produced it and not by its values.

A `TensorTag` has three parts: its `Lineage`, the `Spikes` in it unless it is analog, and any `Pattern` that
it begins.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import inf
from typing import NamedTuple

from torch import Tensor

from snn_deploy.ir import Signal
from snn_deploy.profiler.live import spike_sums
from snn_deploy.profiler.live.batch_axis import LOST, BatchDims, BatchStrides, dims_of
from snn_deploy.profiler.live.records import InputFacts, LayerRecord, LayerSite, Sources, mean_shares
from snn_deploy.profiler.live.spike_sums import StoredTerm, SumTerm
from snn_deploy.watch.storage import StorageView, is_slice


@dataclass(slots=True)
class Lineage:
    """What stands between a tensor and the model's input, or the last neurons."""

    made_of_spikes: bool = False  # no weights, potentials or analog data stand between it and spikes
    is_data: bool = False  # no weights or neurons stand between it and the input
    before_neurons: bool = False  # no neuron or noise does, so it is static if the input is
    repeated: bool = False  # before the neurons, it has been copied, perhaps for each step
    broadcast: bool = False  # before the neurons, a larger constant has spread it, perhaps over time
    is_state: bool = False  # it is a trace or a potential that spikes drive
    inexact: bool = False  # a straight-through estimator may have left rounding errors in it
    padded: bool = False  # it was joined with constants, such as an initial state
    rounded_by: frozenset[LayerSite] = frozenset()  # `before_neurons` takes these roundings for quantisers
    reset_by: frozenset[LayerSite] = frozenset()  # the roundings whose results were taken off it

    @classmethod
    def of(cls, tags: Iterable["TensorTag"]) -> "Lineage":
        """That of any per-element function of tensors with these tags."""
        common = cls(True, True, True)
        for tag in tags:
            own = tag.lineage
            common.made_of_spikes &= own.made_of_spikes
            common.is_data &= own.is_data
            common.before_neurons &= own.before_neurons
            common.is_state |= own.is_state
            common.repeated |= own.repeated
            common.inexact |= own.inexact
            common.padded |= own.padded
            if own.rounded_by or own.reset_by:
                common.rounded_by |= own.rounded_by
                common.reset_by |= own.reset_by
        return common


@dataclass(slots=True, eq=False)
class SpikeCandidate:
    """The result of a comparison or a rounding. Resets compare too, so it is not yet known to be spikes."""

    record: LayerRecord
    is_sign: bool = False  # it is -1 below the threshold, which adding 1 turns into no spike
    confirmed: bool = False  # it reached a layer or left its module, and `record` is among the call's
    fed_back: bool = False  # its one-to-one recurrence has been counted


class Decays(NamedTuple):
    """How many `times` the module at `path` has scaled a sum of spikes and then added to it."""

    path: str = ""
    times: int = 0
    scaled: bool = False  # again, since the last of those
    begun_at: LayerSite | None = None  # the line that added these spikes to zero

    def after_adding(self, path: str) -> int:
        return (self.times if path == self.path else 0) + self.scaled


class Feedback(NamedTuple):
    """Scaled spikes. If the module at `path`, which fired them, adds them to a potential, `record` that."""

    path: str
    record: Callable[[], None]


NO_DECAYS = Decays()


@dataclass(slots=True, eq=False)
class Spikes:
    """Spikes, or a weighted sum of them. What is `binary` counts itself, and what does that is `whole`."""

    is_sum: bool = False
    whole: bool = False
    counts_itself: bool = False  # each value is its own number of addends
    binary: bool = False
    holds_events: bool = False  # some of them are the input's
    origins: frozenset[SpikeCandidate] = frozenset()
    sources: Sources = field(default_factory=dict)
    addends: int = 1  # the tensors of spikes that were added up
    summed_lengths: frozenset[int] = frozenset()  # of the axes that were summed over
    unread: bool = False  # a module has returned them, and nothing has read them since
    stored_terms: tuple[StoredTerm, ...] = ()
    decays: Decays = NO_DECAYS
    feedback: Feedback | None = None
    scaled_only: bool = False  # each value is one spike or none, times a constant
    zeroed: bool = False  # that constant is 0, as in `(1 - s) * v + s * v_reset`

    @classmethod
    def mixed(cls, parts: Sequence["Spikes"], sizes: Sequence[int] = ()) -> "Spikes":
        """Each element is zero, or comes from one of `parts`. With `sizes`, so many come from each."""
        first = parts[0]
        mix = cls(
            first.is_sum, first.whole, first.counts_itself, first.binary, first.holds_events, first.origins
        )
        mix.sources = _shared_out([part.sources for part in parts], sizes)
        mix.addends, mix.summed_lengths = first.addends, first.summed_lengths
        for part in parts[1:]:
            mix.addends = max(mix.addends, part.addends)
            mix.summed_lengths |= part.summed_lengths
            mix.is_sum |= part.is_sum
            mix.whole &= part.whole
            mix.counts_itself &= part.counts_itself
            mix.binary &= part.binary
            mix.holds_events |= part.holds_events
            mix.origins |= part.origins
        return mix

    @property
    def fresh(self) -> bool:
        """Whether a comparison gave them and they have gone nowhere yet, so may be only part of a spike."""
        return not self.is_sum and bool(self.origins) and not any(each.confirmed for each in self.origins)

    @property
    def roundings(self) -> frozenset[LayerSite]:
        """Those that made them, and may be quantisers."""
        return frozenset(each.record.rounding for each in self.origins if each.record.rounding)


def _shared_out(parts: Sequence[Sources], sizes: Sequence[int]) -> Sources:
    """Parts without `sizes` lie over each other, as in a sum, and a source that is in several counts once."""
    if all(part == parts[0] for part in parts):
        return parts[0]
    if sizes:
        return mean_shares(parts, sizes)
    return {site: max(part.get(site, 0) for part in parts) for each in parts for site in each}


class Complement(NamedTuple):
    """1 - s, for the spikes s that have this `tag`. A product with other spikes is spikes again."""

    tag: "TensorTag"


class StraightThrough(NamedTuple):
    """Spikes that were added to analog values, as in `(s - p).detach() + p`, and may come out again."""

    spikes: Tensor
    tag: "TensorTag"
    sign: int
    sums_left: int


class WeightedOutput(NamedTuple):
    """The layer that made a tensor. A bias or a batch norm that comes next still belongs to it."""

    record: LayerRecord
    fold_norm: Callable[[Tensor], None]  # takes which channels have a scale other than zero


class Padded(NamedTuple):
    """Zeros round `source`. To a convolution that comes next they are padding."""

    source: "TaggedTensor"
    widths: list[int]  # as `F.pad` takes them


class BroadcastProduct(NamedTuple):
    """`source[:, None] * weights`. A sum that comes next makes it a linear layer."""

    source: "TaggedTensor"
    weights: Tensor


Pattern = Complement | StraightThrough | WeightedOutput | Padded | BroadcastProduct
"""The first half of something that a later call may complete."""


class Joined(NamedTuple):
    """Spikes and analog values side by side in one storage, each with the tag that they would have alone."""

    spikes: "TensorTag"
    analog: "TensorTag"
    where: StoredTerm  # 1 at the spikes


@dataclass(slots=True, eq=False)
class TensorTag:
    """It holds for a whole storage, and so for all its views."""

    lineage: Lineage
    spikes: Spikes | None = None
    pattern: Pattern | None = None
    potential: Hashable = None  # stands for the tensor of which this is a scaling or an offset
    call: int = 0  # the number of the model call that made it
    batch_strides: BatchStrides = LOST
    overwritten: dict[StorageView, "TensorTag"] | None = field(default=None, repr=False)  # slices, by spikes
    written: int = 0  # its elements, if they were written a slice at a time
    joined: Joined | None = field(default=None, repr=False)
    scaled: bool = False  # since it was last a function of several tensors
    limit: float = inf  # the size that it was clamped to

    @property
    def signal(self) -> Signal:
        if self.spikes is None:
            return Signal.ANALOG
        return Signal.SPIKE_SUM if self.spikes.is_sum else Signal.SPIKES

    @property
    def binary(self) -> bool:
        return self.spikes is not None and self.spikes.binary

    @property
    def whole(self) -> bool:
        return self.spikes is not None and self.spikes.whole

    def copied(self) -> "TensorTag":
        """The tag of the same values in another storage, which may lie otherwise."""
        pattern = None if isinstance(self.pattern, Padded) else self.pattern
        tag = TensorTag(replace(self.lineage), self.spikes and replace(self.spikes), pattern, self.potential)
        tag.scaled, tag.limit = self.scaled, self.limit
        return tag


def analog(tags: Iterable[TensorTag]) -> TensorTag:
    """The tag of any per-element function of tensors with these tags."""
    return TensorTag(Lineage.of(tags))


def mixture(tags: Sequence[TensorTag], sizes: Sequence[int] = ()) -> TensorTag:
    """The tag of a tensor whose every element is zero, or comes from a tensor with one of these tags."""
    parts = [tag.spikes for tag in tags if tag.spikes]
    if len(parts) < len(tags):
        return analog(tags)
    spikes = Spikes.mixed(parts, sizes)
    spikes.scaled_only = not spikes.binary and all(part.binary or part.scaled_only for part in parts)
    return TensorTag(Lineage.of(tags), spikes)


def opaque(values: Iterable["TaggedTensor"]) -> TensorTag:
    """The tag of what weights, or an operation that has no rule, make of these."""
    given = Lineage.of(value.tag for value in values)
    return TensorTag(Lineage(before_neurons=given.before_neurons, rounded_by=given.rounded_by))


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
        return self.tag.lineage.repeated or any(size > 1 and not stride for size, stride in sizes_and_strides)

    def potential(self) -> Hashable:
        """The same for all tensors that differ only by a constant's scaling or offset."""
        if self.tag.potential is None:
            self.tag.potential = object()
        if is_slice(self.tensor):
            return self.tag.potential, self.tensor.storage_offset()
        return self.tag.potential

    @property
    def known_spikes(self) -> Spikes:
        """For a caller that has seen that it is not analog."""
        assert self.tag.spikes
        return self.tag.spikes

    def terms(self, counted: bool = True) -> list[SumTerm]:
        """The terms of its sum. Spikes that stay spikes need not be `counted`, which copies them."""
        spikes = self.known_spikes
        found = [stored.read(self.tensor) for stored in spikes.stored_terms]
        found = found or [spike_sums.fresh(self.tensor)]
        if counted and not spikes.is_sum:
            return [spike_sums.with_counts(found[0], self.held.float().abs())]
        return found

    def addends(self) -> Tensor:
        """How many spikes make up each element."""
        spikes = self.known_spikes
        if spikes.counts_itself:
            return self.held
        return spike_sums.total(self.terms(), self.tensor) if spikes.is_sum else self.held.float().abs()

    def facts(self) -> InputFacts:
        tag, lineage, spikes = self.tag, self.tag.lineage, self.tag.spikes
        return InputFacts(
            signal=tag.signal,
            elements=self.tensor.numel(),
            made_of_spikes=lineage.made_of_spikes,
            is_data=lineage.is_data,
            before_neurons=lineage.before_neurons,
            holds_events=tag.spikes is not None and tag.spikes.holds_events,
            is_state=lineage.is_state,
            repeated=lineage.before_neurons and self.repeated,
            broadcast=lineage.broadcast,
            sources=spikes.sources if spikes else {},
            summed_lengths=spikes.summed_lengths | {spikes.addends} if spikes else frozenset(),
            rounded_by=lineage.rounded_by,
            padded=lineage.padded,
            binary=tag.binary,
        )
