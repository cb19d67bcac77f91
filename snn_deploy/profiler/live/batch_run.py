"""Sorts the records of a batch into layers, and infers from them which axis is the batch."""

from collections import Counter
from functools import cached_property

from snn_deploy.profiler.live.batch_axis import CANDIDATES
from snn_deploy.profiler.live.inputs import InputSpec
from snn_deploy.profiler.live.records import WEIGHTED, LayerRecord, LayerSite, ModelCall

Records = list[LayerRecord]


class BatchRun:
    """One or more calls of a model on the same samples.

    `layers` are those that met the data, in the order of their first use. `axis` is the candidate for the
    batch axis that reaches them all. If none does, it is None, and the samples cannot be told apart.
    """

    def __init__(self, calls: list[ModelCall], spec: InputSpec) -> None:
        self.calls, self.spec = calls, spec
        records = _with_unread_steps(calls)
        neurons = {site for call in calls for site in call.firing_roundings}
        self.quantisers = {each.site for each in records if each.rounding and each.rounding not in neurons}
        self.records = [record for record in records if record.site not in self.quantisers]
        for record in self.records if neurons else ():
            record.inputs = tuple(
                facts if neurons.isdisjoint(facts.rounded_by) else facts._replace(before_neurons=False)
                for facts in record.inputs
            )
        by_site: dict[LayerSite, Records] = {}
        for record in self.records:
            if record.used:
                by_site.setdefault(record.site, []).append(record)
        self.layers = {site: each for site, each in by_site.items() if any(r.measured for r in each)}
        self.fires = any(site.kind == "neuron" for site in self.layers)
        self.axis = next(filter(self._reaches_all, range(CANDIDATES)), None)
        self.samples = calls[0].samples[self.axis or 0] if calls[0].samples else 1

    def _reaches_all(self, axis: int) -> bool:
        """A reduction may run over the batch: it is then a statistic, and no layer."""
        samples = self.calls[0].samples[axis] if self.calls[0].samples else 0
        if samples <= 1:
            return samples == 1
        records = (record for site, each in self.layers.items() if site.kind != "reduce" for record in each)
        return all(record.measured.under(axis) is not None for record in records if record.measured)

    @cached_property
    def weighted(self) -> dict[LayerSite, Records]:
        return {site: records for site, records in self.layers.items() if site.kind in WEIGHTED}

    @property
    def widest(self) -> int:
        """The most elements that a layer reads or fires from, over all steps."""

        def size(record: LayerRecord) -> int:
            return record.inputs[0].elements if record.inputs else record.dense

        return max((sum(size(r) for r in each if r.measured) for each in self.layers.values()), default=1)

    @property
    def unread_neurons(self) -> list[str]:
        """The modules that returned spikes which nothing read."""
        return list(dict.fromkeys(record.site.path for record in self.records if not record.used))

    @property
    def untraced(self) -> Counter[tuple[str, str]]:
        """By module and kind, the values read by weights that never met any traceable to the data."""
        found = Counter[tuple[str, str]]()
        for record in self.records:
            if record.untraced and record.site not in self.layers:
                found[record.site.path, record.site.kind] += record.untraced
        return found

    @cached_property
    def further_thresholds(self) -> dict[LayerSite, LayerSite]:
        """Those that look at the potentials of an earlier one at every step, each with that one."""
        first: dict[object, LayerSite] = {}
        neurons = {site: records for site, records in self.layers.items() if site.kind == "neuron"}
        owners = {
            site: first.setdefault((site.path, *(record.potential for record in records)), site)
            for site, records in neurons.items()
        }
        return {site: owner for site, owner in owners.items() if owner != site}


def _with_unread_steps(calls: list[ModelCall]) -> Records:
    """Neurons fire at every step, though a model may read only their last, or the first sees no data."""
    used = [record for call in calls for record in call.records if record.used]
    read, sizes, found = {each.site for each in used}, {(each.site, each.dense) for each in used}, []
    for call in calls:
        records, known = list(call.records), set(map(id, call.records))
        for place, record in reversed(call.comparisons):
            record.used |= record.site in read if record.measured else (record.site, record.dense) in sizes
            if record.used and id(record) not in known:
                records.insert(place, record)
        found += records
    return found
