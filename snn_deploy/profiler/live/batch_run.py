"""The conventions, applied to a batch once it has run all its steps."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from math import gcd

import numpy as np
import torch

from snn_deploy.engine.kernels.census import Census
from snn_deploy.ir import Layout, Signal
from snn_deploy.ir.nodes.base import widest
from snn_deploy.profiler import rules
from snn_deploy.profiler.live.batch_axis import CANDIDATES, POOLED, by_sample
from snn_deploy.profiler.live.hooks import InputSpec
from snn_deploy.profiler.live.records import CountRow, LayerRecord, LayerSite, ModelCall
from snn_deploy.profiler.tally import COLUMNS

WEIGHTED = ("conv", "linear", "mat_mul")
SAME_FRAME = 1e-5  # equal rows of a batch may be rounded differently

Records = list[LayerRecord]


@dataclass
class LayerCounts:
    """What a layer cost. `columns` is [column, sample]; the rest is summed over the samples."""

    path: str
    kind: str
    columns: np.ndarray
    sums: Counter[str] = field(default_factory=Counter)


class BatchRun:
    """One or more calls of a model on the same samples. Without a batch `axis`, they are charged as one."""

    def __init__(self, calls: list[ModelCall], spec: InputSpec) -> None:
        self.calls, self._spec = calls, spec
        self._sites: dict[LayerSite, Records] = {}
        for call in calls:
            for record in call.records:
                if record.used:
                    self._sites.setdefault(record.site, []).append(record)
        self._sites = {
            site: records for site, records in self._sites.items() if any(record.counts for record in records)
        }
        self.fires = any(site.kind == "neuron" for site in self._sites)
        self.axis = next(filter(self._reaches_all, range(CANDIDATES)), None)
        self.samples = calls[0].samples[self.axis or 0] if calls[0].samples else 1
        self._width = 1 if self.axis is None else self.samples

    def _reaches_all(self, axis: int) -> bool:
        samples = self.calls[0].samples[axis] if self.calls[0].samples else 0
        records = (v for site, each in self._sites.items() if site.kind != "reduce" for v in each if v.counts)
        return samples == 1 or (samples > 1 and all(record.counts[axis] is not None for record in records))

    @property
    def widest(self) -> int:
        """The most elements that a layer reads or fires from, over all steps."""
        sizes = (
            sum(
                record.inputs[0].elements if record.inputs else record.dense
                for record in records
                if record.counts
            )
            for records in self._sites.values()
        )
        return max(sizes, default=1)

    @property
    def stepped(self) -> set[str]:
        """The modules whose weights are called once for each step."""
        weighted = ((site, records) for site, records in self._sites.items() if site.kind in WEIGHTED)
        return {site.path for site, records in weighted if len(records) > max(self.steps // 2, 1)}

    @cached_property
    def repeats(self) -> int:
        """How often its layers ran."""
        layers = (records for site, records in self._sites.items() if site.kind in (*WEIGHTED, "neuron"))
        counts = self._unbroken_firing() or {len(records) for records in layers} - {1}
        if not counts:
            return 1
        # A neuron that fires before it integrates sees no data at its first step.
        return gcd(*counts) if gcd(*counts) > 1 else max(n for n in counts if n < 2 * min(counts))

    def _unbroken_firing(self) -> set[int]:
        """Where each layer runs all its steps before the next, one line of code may fire for several."""
        if any(len(records) > 1 for site, records in self._sites.items() if site.kind in WEIGHTED):
            return set()
        records = (record for call in self.calls for record in call.records if record.site in self._sites)
        stretches = groupby(records, lambda record: record.site.kind in WEIGHTED)
        fired = (Counter(v.site for v in each if v.site.kind == "neuron") for _, each in stretches)
        counts = {count for each in fired for count in each.values()}
        return counts if len(counts) == 1 and 1 not in counts else set()

    @cached_property
    def shown_steps(self) -> int:
        copies, repeats = self.calls[0].copies, self.repeats
        if len(self.calls) > 1:
            return max(repeats, len(self.calls))
        shape, batch = self.calls[0].input_shape, self.axis or 0
        if not self.fires and (len(shape) < 3 or repeats not in shape[:batch] + shape[batch + 1 :]):
            return 1
        if self.calls[0].copies_channels and repeats > 1:
            return repeats
        if copies > 1 and (repeats in (1, copies - 1) or repeats % copies == 0):
            return copies
        return self.calls[0].input_shape[0] if self.axis == 1 else repeats

    @cached_property
    def steps(self) -> int:
        return self._spec.steps or self.shown_steps

    @cached_property
    def _given_time(self) -> bool:
        """Whether the model was given every step, as opposed to one static sample."""
        if self._spec.layout is not None:
            return self._spec.layout is not Layout.BATCH or bool(self._spec.temporal)
        if len(self.calls) > 1 or self.axis != 0:
            return True
        shape, first = self.calls[0].input_shape, next(iter(self._weighing_data()), [])
        rows = sum(record.frames.numbers.numel() for record in first if record.frames)
        return (
            self.steps > 1
            and self.steps in shape[1:2] + shape[2:][-1:]
            and rows % (self.steps * self.samples) == 0
        )

    def _weighing_data(self) -> Iterator[Records]:
        for site, records in self._sites.items():
            if site.kind in WEIGHTED and all(v.inputs[0].before_neurons for v in records if v.inputs):
                yield records

    @cached_property
    def temporal(self) -> bool:
        """Whether the input differs from step to step."""
        if self._spec.temporal is not None:
            return self._spec.temporal
        first = next(self._weighing_data(), None)
        return self._given_time and self.steps > 1 and (first is None or not self._repeats_frames(first))

    def _over_time(self, records: Records) -> bool:
        """Of several inputs, one may differ from step to step, and another not."""
        several = all(call.inputs > 1 for call in self.calls) and self._spec.temporal is None
        if not several or self.steps == 1 or not all(record.frames for record in records):
            return self.temporal
        rows = sum(record.frames.numbers.numel() for record in records if record.frames)
        return rows % (self.steps * self.samples) == 0 and not self._repeats_frames(records)

    def _may_be_events(self, temporal: bool) -> bool:
        """Whole numbers are events only if they come over time: an image may be black and white."""
        return temporal or self._spec.signal is Signal.SPIKES

    @property
    def spiking_input(self) -> bool:
        return self._may_be_events(self.temporal) and all(call.spiking_input for call in self.calls)

    @property
    def unfollowed(self) -> set[str]:
        """The modules whose weights met values, but never any that could be traced to the data."""
        records = (record for call in self.calls for record in call.records)
        return {
            record.site.path for record in records if record.unfollowed and record.site not in self._sites
        }

    def _repeats_frames(self, records: Records) -> bool:
        """Whether each sample gave it every one of its inputs once for each step."""
        rows, scale = [], 0.0
        for record in records:
            if record.frames is None:
                return False
            numbers, batch_dims, _ = record.frames
            scale = max(scale, record.frames.scale)
            batch_dim = POOLED if self.axis is None else batch_dims[self.axis] or POOLED
            rows.append(by_sample(numbers.view(numbers.shape or (1,)), batch_dim).transpose(0, 1).flatten(1))
        frames = torch.cat(rows, 1).sort(1).values
        if frames.shape[1] % self.steps:
            return False
        frames = frames.view(-1, self.steps)
        return bool((frames[:, -1] - frames[:, 0] <= SAME_FRAME * scale).all())

    def charges(self) -> Iterator[LayerCounts]:
        order = list(self._sites)
        last_firing = max((index for index, site in enumerate(order) if site.kind == "neuron"), default=0)
        readout = [site for site in order[last_firing:] if self._sites[site][0].reduces == self.steps]
        for site, records in self._sites.items():
            if site.kind == "neuron":
                yield self._neurons(site, records)
            elif site not in readout and all(
                self._own(record) is not None for record in records if record.counts
            ):
                yield from (self._layer(site, group) for group in _by_signal(records))
        firing = {site.path for site in self._sites if site.kind == "neuron"}
        firing |= {record.site.path for call in self.calls for record in call.records if not record.used}
        firing |= {site.path for site in self._sites if site.kind == "self_synapse"}
        for path, size in sum((call.elementwise for call in self.calls), Counter[str]()).items():
            if path not in firing:
                charge = self._charge(path, "elementwise", elementwise=size)
                charge.sums["rival_elementwise"] = size // (1 if self.temporal else self.steps)
                yield charge

    def _own(self, record: LayerRecord) -> np.ndarray | None:
        return record.counts[-1 if self.axis is None or self.samples == 1 else self.axis]

    def _counts(self, records: Records) -> np.ndarray:
        """[row, visit, sample]."""
        return np.stack([self._own(record) for record in records if record.counts], axis=1)  # type: ignore[misc]

    def _charge(self, path: str, kind: str, **batch_totals: int) -> LayerCounts:
        columns = np.zeros((len(COLUMNS), self._width), np.int64)
        for column, total in batch_totals.items():
            columns[COLUMNS.index(column)] = total // self._width
        return LayerCounts(path, kind, columns)

    def _neurons(self, site: LayerSite, records: Records) -> LayerCounts:
        updates = sum(record.dense for record in records)
        siblings = (
            len(each) for other, each in self._sites.items() if other[:2] == site[:2] and other != site
        )
        if self.steps / 2 < len(records) < self.steps and self.steps - len(records) not in siblings:
            updates = updates * self.steps // len(records)  # its first steps saw no data yet
        charge = self._charge(site.path, site.kind, neuron_updates=updates, paper_ac=updates)
        charge.columns[COLUMNS.index("spikes")] = self._counts(records)[CountRow.PRODUCTS].sum(0)
        charge.sums.update(chances=updates, dense=updates, neurons=updates // self.steps)
        return charge

    def _layer(self, site: LayerSite, records: Records) -> LayerCounts:
        sizes = Counter[str]()
        for record in records:
            sizes.update({name: getattr(record, name) for name in _SIZES})
        measured, steps = [record for record in records if record.inputs], self.steps
        inputs = [facts for record in measured for facts in record.inputs]
        temporal = self._over_time(records)
        stem = not temporal and all(facts.before_neurons for facts in inputs)
        # A stem costs `events` one step and the other conventions every step, however the model computes it.
        once = stem and self.fires and len(records) == 1 and self._reads_one_frame(records[0])
        repeated = (
            stem and not once and (self._repeats_frames(records) or site.kind not in ("conv", "linear"))
        )
        times, share = steps if once else 1, steps if repeated and (self.fires or self._spec.steps) else 1
        counts = self._counts(records) * times
        operands = [
            self._operand(measured, len(records), k, counts, times, temporal)
            for k in range(len(measured[0].inputs))
        ]
        dense = np.zeros(len(measured), np.int64)
        dense[0] = sizes["dense"] * times // self._width + measured[0].bias_once * (
            self.samples // self._width
        )
        beside = {name: sizes[name] // share for name in ("bias_adds", "elementwise")}
        charge = self._charge(site.path, site.kind, **beside)
        found = [] if site.kind == "self_synapse" else list(rules.paper(operands, dense))
        if site.kind in (*WEIGHTED, "self_synapse"):
            widened = any(r.signal is not Signal.ANALOG for r in inputs) and not any(
                o.spiking for o in operands
            )
            products = counts[CountRow.REACHED if widened else CountRow.PRODUCTS].sum(0, keepdims=True)
            found += rules.events(operands, products // (times * share))
        if site.kind in WEIGHTED:
            found += rules.neurobench(operands, counts[CountRow.REACHED], each_step=True)
        for column, values in found:
            charge.columns[COLUMNS.index(column)] += np.broadcast_to(values, (len(values), self._width)).sum(
                0
            )
        passes = 1 if once or temporal or not (self.fires or share > 1) else steps
        if site.kind == "self_synapse":  # it has nothing to hear at the first step
            sizes["synapses"] = measured[0].synapses * steps
        charge.sums.update(
            dense=int(dense.sum()) * self._width,
            connections=sizes["connections"] * times,
            rival_mac=sizes["synapses"] // passes,
            rival_bias_adds=sizes["bias_adds"] // passes,
            rival_elementwise=sizes["elementwise"] // passes,
            static=once or share > 1,
            takes_spikes=any(operand.spiking for operand in operands),
            takes_events=any(facts.holds_events for facts in inputs),
            whole_as_analog=self._spec.signal is None
            and any(r.is_data and r.signal is not Signal.ANALOG for r in inputs)
            and not self._may_be_events(temporal),
        )
        return charge

    def _reads_one_frame(self, record: LayerRecord) -> bool:
        """Whether a static layer that ran once was given no copy of its input for each step."""
        if record.frames and (self.calls[0].inputs > 1 or self.calls[0].copies_channels):
            return not self._repeats_frames([record])
        return not self._given_time and not record.inputs[0].repeated

    def _operand(
        self,
        measured: list[LayerRecord],
        records: int,
        k: int,
        counts: np.ndarray,
        times: int,
        temporal: bool,
    ) -> rules.LayerInput:
        inputs = [record.inputs[k] for record in measured]
        nonzero, graded, negative = counts[k * CountRow.SECOND :][:3]
        is_data = all(facts.is_data for facts in inputs)
        analog = is_data and not self._may_be_events(temporal)
        return rules.LayerInput(
            signal=Signal.ANALOG if analog else widest(*(facts.signal for facts in inputs)),
            seen=Census(nonzero, counts[CountRow.REACHED], counts[CountRow.PRODUCTS], graded, negative),
            elements=sum(facts.elements for facts in inputs)
            * times
            * records
            // len(measured)
            // self._width,
            made_of_spikes=not analog and all(r.made_of_spikes and not r.is_state for r in inputs),
            is_data=is_data,
            static=not temporal,
        )


_SIZES = ("dense", "connections", "synapses", "bias_adds", "elementwise")


def _by_signal(records: Records) -> list[Records]:
    """One line of code may give its weights the input, and then spikes. A trace is spikes only at first."""
    if any(facts.is_state for record in records for facts in record.inputs):
        return [records]

    def kind(record: LayerRecord) -> tuple[bool, bool]:
        is_data = all(facts.is_data for facts in record.inputs)
        return is_data, is_data or all(facts.signal is Signal.ANALOG for facts in record.inputs)

    groups: dict[tuple[bool, bool], Records] = {}
    first = next(record for record in records if record.inputs)
    for record in records:
        groups.setdefault(kind(record if record.inputs else first), []).append(record)
    return list(groups.values())
