"""One ATen call with tagged arguments, as its rule sees it, and the ways to tag its result."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any

from torch import Tensor

from snn_deploy.ir.signals import MOST_SPIKES
from snn_deploy.profiler.live import spike_sums
from snn_deploy.profiler.live.batch_axis import LOST, BatchDim, BatchDims, either, shifted
from snn_deploy.profiler.live.records import LayerRecord, LayerSite, Sources, mean_shares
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
            [value] = self.values
            tag.potential, tag.limit = value.potential(), value.tag.limit
            scales = self.name in ("mul", "div") and not _is_one(self.other_operand(value))
            tag.scaled = value.tag.scaled or scales
        self.store(tag)
        return tag

    def store_firing(
        self, binary: bool, below_threshold: bool = False, encodes: bool = False, joins: Sequence[Spikes] = ()
    ) -> None:
        """The result is whole numbers from a threshold, or from the conditions that it `joins`.

        If it `encodes` the data, they count as the input.
        """
        spikes = Spikes(whole=True, counts_itself=binary, binary=binary, holds_events=encodes)
        lineage = Lineage(made_of_spikes=True)
        for value in self.values:  # as in `v * (s == 0)`
            lineage.reset_by |= value.tag.lineage.reset_by
            lineage.reset_by |= value.tag.spikes.roundings if binary and value.tag.spikes else frozenset()
        if encodes:
            spikes.sources = self.own_train()
        else:
            self.add_candidate(spikes, self.result, below_threshold)
            if len(joins) > 1:
                self._continue_layer(spikes, joins)
        self.store(TensorTag(lineage, spikes))

    def _continue_layer(self, joined: Spikes, conditions: Sequence[Spikes]) -> None:
        """In `(v > 1) & (pause <= 0)` the gate is a constant at step 0, so `v > 1` fires alone.

        The later steps are the same layer, so their spikes and that condition trade sites.
        """
        unjoined, fired_alone, alone = self.tracker.unjoined, self.tracker.fired_alone, {}
        for condition in conditions:
            record, *others = (each.record for each in condition.origins)
            if not others and unjoined.get(record.site) is record:
                del unjoined[record.site]
                if record.site in fired_alone:
                    alone[fired_alone[record.site]] = condition, record
        if alone:
            (condition, record), [own] = alone[min(alone)], [each.record for each in joined.origins]
            own.site, record.site, own.potential = record.site, own.site, record.potential
            joined.sources, condition.sources = condition.sources, joined.sources
            unjoined[own.site] = own

    def store_rounding(self, site: LayerSite | None = None, limit: float = inf) -> None:
        """The result is whole numbers from a rounding, or from a `limit` on those of the one at `site`.

        It is a neuron's spikes if it resets what it rounds, which shows only at the next step, or if it is at
        most a few and its input was not scaled. Until then it is followed both as spikes and as static data.
        """
        tracker, given = self.tracker, self.values[0].tag
        site, limit = site or tracker.site("neuron"), min(limit, given.limit)
        if site in given.lineage.reset_by or (limit <= MOST_SPIKES and not given.scaled):
            tracker.call.firing_roundings.add(site)
        spikes, lineage = Spikes(whole=True), Lineage(made_of_spikes=True, reset_by=given.lineage.reset_by)
        if given.lineage.before_neurons and site not in tracker.call.firing_roundings:
            lineage.before_neurons, lineage.rounded_by = True, given.lineage.rounded_by | {site}
        self.add_candidate(spikes, self.result).rounding = site
        self.store(TensorTag(lineage, spikes, scaled=given.scaled, limit=limit))

    def add_candidate(self, spikes: Spikes, fired: Tensor, below_threshold: bool = False) -> LayerRecord:
        """Make this call the origin of new `spikes`. What was `fired` has the result's shape."""
        record = self.tracker.firings(self.tracker.site("neuron"), fired, self.broadcast_batch_dims())
        if record.site in self.tracker.unjoined:
            self.tracker.fired_alone.setdefault(record.site, len(self.tracker.fired_alone))
        self.tracker.unjoined[record.site] = record
        record.used, record.below_threshold = False, below_threshold
        record.potential = self.values[0].potential()
        self.tracker.call.comparisons.append((len(self.tracker.call.records), record))
        spikes.origins = frozenset([SpikeCandidate(record, is_sign=self.name in ("sign", "sgn"))])
        record.fed_by = self.tracker.last_weights
        spikes.sources = {record.site._replace(fed_by=record.fed_by): 1}
        return record

    def own_train(
        self,
        made_from: Sequence[Spikes] = (),
        batch_dims: BatchDims | None = None,
        fired: Tensor | None = None,
    ) -> Sources:
        """The result is spikes at a rate of their own, though no neuron fired them."""
        call, site = self.tracker.call, self.tracker.site("train")
        fired = self.result if fired is None else fired
        call.trains.append(self.tracker.firings(site, fired, batch_dims or self.broadcast_batch_dims()))
        if made_from:
            call.made_from[site] = mean_shares([spikes.sources for spikes in made_from])
        return {site: 1}


def _is_one(factor: Any) -> bool:
    return not isinstance(factor, Tensor) and factor == 1
