"""One ATen call with tagged arguments, as its rule sees it, and the ways to tag its result."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor

from snn_deploy.profiler.live import measuring, spike_sums
from snn_deploy.profiler.live.batch_axis import LOST, BatchDim, BatchDims, either, shifted
from snn_deploy.profiler.live.records import LayerRecord
from snn_deploy.profiler.live.spike_sums import SumTerm
from snn_deploy.profiler.live.tags import Lineage, SpikeCandidate, Spikes, TaggedTensor, TensorTag, analog
from snn_deploy.profiler.live.tracker import TagTracker
from snn_deploy.watch.storage import is_slice


@dataclass(slots=True, eq=False)
class TaggedCall:
    tracker: TagTracker
    func: Any
    name: str  # without the underscore of an in-place form
    args: Sequence[Any]
    kwargs: dict[str, Any]
    values: list[TaggedTensor]  # the arguments that depend on the data
    in_place: bool
    old_target: Tensor | None = None  # what an in-place call found in a target without a tag
    outputs: Any = None
    result: Tensor = field(init=False)  # the first of the outputs

    def value(self, argument: object) -> TaggedTensor | None:
        for value in self.values:
            if value.tensor is argument:
                return value
        return None

    def constant(self, argument: Any) -> Any:
        """An argument without a tag, as it was before the call."""
        return self.old_target if self.old_target is not None and argument is self.args[0] else argument

    def other_operand(self, value: TaggedTensor) -> Any:
        """Of a call with two."""
        return self.args[1] if value.tensor is self.args[0] else self.args[0]

    def argument(self, name: str, default: Any = None) -> Any:
        for position, declared in enumerate(self.func._schema.arguments):
            if declared.name == name:
                given = position < len(self.args)
                return self.args[position] if given else self.kwargs.get(name, declared.default_value)
        return default

    def broadcast_batch_dims(self) -> BatchDims:
        """Those of the result of a per-element operation."""
        found, rank = None, self.result.ndim
        for value in self.values:
            own, added = value.batch_dims, rank - value.tensor.ndim
            if added:
                own = shifted(own, added)
            found = own if found is None else either(found, own)
        return found or LOST

    def kept_batch_dims(self, output: Tensor) -> BatchDims:
        """For any operation: the batch axis stays where the leading or the trailing axes do."""
        if not self.values or output.is_nested:
            return LOST
        given, shape = self.values[0].tensor.shape, output.shape

        def kept(batch: BatchDim) -> BatchDim | None:
            if shape[: batch.dim + 1] == given[: batch.dim + 1]:
                return batch
            dim = batch.dim + len(shape) - len(given)
            return batch.at(dim) if dim >= 0 and shape[dim] == given[batch.dim] else None

        return tuple(batch and kept(batch) for batch in self.values[0].batch_dims)

    def store(
        self, tag: TensorTag, terms: Iterable[SumTerm] = (), batch_dims: BatchDims | None = None
    ) -> None:
        """Tag the result. Spikes without `terms` are new ones. By default, the batch axis broadcasts."""
        tracker, result = self.tracker, self.result
        tag.call = tracker.call.number
        if (lineage := tag.lineage).before_neurons:
            # As in `x * torch.ones(T, 1, 1)`.
            grew = batch_dims is None and all(value.tensor.numel() < result.numel() for value in self.values)
            lineage.repeated |= any(value.repeated for value in self.values)
            lineage.broadcast |= grew or any(value.tag.lineage.broadcast for value in self.values)
        if batch_dims is None:
            batch_dims = self.broadcast_batch_dims()
        if tag.spikes:
            terms = [spike_sums.expanded(term, result) for term in terms] or [spike_sums.fresh(result)]
        if self.in_place and is_slice(result):
            tracker.confirm_spikes(tag)
            tracker.tags.put_part(result, tag, batch_dims, list(terms))
        else:
            tracker.tags.put(result, tag, batch_dims, terms)

    def store_analog(self) -> TensorTag:
        """The result is some per-element function of the arguments."""
        self.tracker.call.elementwise[self.tracker.paths[-1]] += self.result.numel()
        tag = analog([value.tag for value in self.values])
        if len(self.values) == 1:
            tag.potential = self.values[0].potential()
        self.store(tag)
        return tag

    def store_firing(self, binary: bool, below_threshold: bool = False, encodes: bool = False) -> None:
        """The result is whole numbers from a threshold. If it `encodes` the data, they count as the input."""
        spikes = Spikes(whole=True, counts_itself=binary, binary=binary, holds_events=encodes)
        if not encodes:
            spikes.origins = self.spike_candidate(self.result, below_threshold)
        self.store(TensorTag(Lineage(made_of_spikes=True), spikes))

    def spike_candidate(self, spikes: Tensor, below_threshold: bool = False) -> frozenset[SpikeCandidate]:
        """The `origins` of new `spikes`, which have the result's shape."""
        fired = measuring.for_each_candidate(self.broadcast_batch_dims(), partial(measuring.firings, spikes))
        record = LayerRecord(self.tracker.site("neuron"), fired, dense=spikes.numel(), used=False)
        record.potential, record.below_threshold = self.values[0].potential(), below_threshold
        return frozenset([SpikeCandidate(record, is_sign=self.name in ("sign", "sgn"))])
