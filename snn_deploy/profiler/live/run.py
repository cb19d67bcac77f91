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
from snn_deploy.profiler.live.axes import CANDIDATES, POOLED, by_sample
from snn_deploy.profiler.live.visits import ModelCall, Row, Site, Visit
from snn_deploy.profiler.live.watcher import Calling
from snn_deploy.profiler.tally import COLUMNS

WEIGHTED = ("conv", "linear", "mat_mul")
SAME_FRAME = 1e-5  # equal rows of a batch may be rounded differently

Visits = list[Visit]


@dataclass
class Charge:
    """What a layer cost. `columns` is [column, sample]; the rest is summed over the samples."""

    path: str
    kind: str
    columns: np.ndarray
    sums: Counter[str] = field(default_factory=Counter)


class Run:
    """One or more calls of a model on the same samples. Without a batch `axis`, they are charged as one."""

    def __init__(self, calls: list[ModelCall], calling: Calling) -> None:
        self.calls, self._calling = calls, calling
        self._sites: dict[Site, Visits] = {}
        for call in calls:
            for visit in call.visits:
                if visit.used:
                    self._sites.setdefault(visit.site, []).append(visit)
        self._sites = {
            site: visits for site, visits in self._sites.items() if any(visit.counts for visit in visits)
        }
        self.fires = any(site.kind == "neuron" for site in self._sites)
        self.axis = next(filter(self._reaches_all, range(CANDIDATES)), None)
        self.samples = calls[0].samples[self.axis or 0] if calls[0].samples else 1
        self._width = 1 if self.axis is None else self.samples

    def _reaches_all(self, axis: int) -> bool:
        samples = self.calls[0].samples[axis] if self.calls[0].samples else 0
        visits = (v for site, each in self._sites.items() if site.kind != "reduce" for v in each if v.counts)
        return samples == 1 or (samples > 1 and all(visit.counts[axis] is not None for visit in visits))

    @property
    def widest(self) -> int:
        """The most elements that a layer reads or fires from, over all steps."""
        sizes = (
            sum(
                visit.readings[0].elements if visit.readings else visit.dense
                for visit in visits
                if visit.counts
            )
            for visits in self._sites.values()
        )
        return max(sizes, default=1)

    @property
    def stepped(self) -> set[str]:
        """The modules whose weights are called once for each step."""
        weighted = ((site, visits) for site, visits in self._sites.items() if site.kind in WEIGHTED)
        return {site.path for site, visits in weighted if len(visits) > max(self.steps // 2, 1)}

    @cached_property
    def repeats(self) -> int:
        """How often its layers ran."""
        layers = (visits for site, visits in self._sites.items() if site.kind in (*WEIGHTED, "neuron"))
        counts = self._unbroken_firing() or {len(visits) for visits in layers} - {1}
        if not counts:
            return 1
        # A neuron that fires before it integrates sees no data at its first step.
        return gcd(*counts) if gcd(*counts) > 1 else max(n for n in counts if n < 2 * min(counts))

    def _unbroken_firing(self) -> set[int]:
        """Where each layer runs all its steps before the next, one line of code may fire for several."""
        if any(len(visits) > 1 for site, visits in self._sites.items() if site.kind in WEIGHTED):
            return set()
        visits = (visit for call in self.calls for visit in call.visits if visit.site in self._sites)
        stretches = groupby(visits, lambda visit: visit.site.kind in WEIGHTED)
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
        return self._calling.steps or self.shown_steps

    @cached_property
    def _given_time(self) -> bool:
        """Whether the model was given every step, as opposed to one static sample."""
        if self._calling.layout is not None:
            return self._calling.layout is not Layout.BATCH or bool(self._calling.temporal)
        if len(self.calls) > 1 or self.axis != 0:
            return True
        shape, first = self.calls[0].input_shape, next(iter(self._weighing_data()), [])
        rows = sum(visit.frames.numbers.numel() for visit in first if visit.frames)
        return (
            self.steps > 1
            and self.steps in shape[1:2] + shape[2:][-1:]
            and rows % (self.steps * self.samples) == 0
        )

    def _weighing_data(self) -> Iterator[Visits]:
        for site, visits in self._sites.items():
            if site.kind in WEIGHTED and all(v.readings[0].before_neurons for v in visits if v.readings):
                yield visits

    @cached_property
    def temporal(self) -> bool:
        """Whether the input differs from step to step."""
        if self._calling.temporal is not None:
            return self._calling.temporal
        first = next(self._weighing_data(), None)
        return self._given_time and self.steps > 1 and (first is None or not self._repeats_frames(first))

    def _over_time(self, visits: Visits) -> bool:
        """Of several inputs, one may differ from step to step, and another not."""
        several = all(call.inputs > 1 for call in self.calls) and self._calling.temporal is None
        if not several or self.steps == 1 or not all(visit.frames for visit in visits):
            return self.temporal
        rows = sum(visit.frames.numbers.numel() for visit in visits if visit.frames)
        return rows % (self.steps * self.samples) == 0 and not self._repeats_frames(visits)

    def _may_be_events(self, temporal: bool) -> bool:
        """Whole numbers are events only if they come over time: an image may be black and white."""
        return temporal or self._calling.signal is Signal.SPIKES

    @property
    def spiking_input(self) -> bool:
        return self._may_be_events(self.temporal) and all(call.spiking_input for call in self.calls)

    @property
    def unfollowed(self) -> set[str]:
        """The modules whose weights met values, but never any that could be traced to the data."""
        visits = (visit for call in self.calls for visit in call.visits)
        return {visit.site.path for visit in visits if visit.unfollowed and visit.site not in self._sites}

    def _repeats_frames(self, visits: Visits) -> bool:
        """Whether each sample gave it every one of its inputs once for each step."""
        rows, scale = [], 0.0
        for visit in visits:
            if visit.frames is None:
                return False
            numbers, places, _ = visit.frames
            scale = max(scale, visit.frames.scale)
            place = POOLED if self.axis is None else places[self.axis] or POOLED
            rows.append(by_sample(numbers.view(numbers.shape or (1,)), place).transpose(0, 1).flatten(1))
        frames = torch.cat(rows, 1).sort(1).values
        if frames.shape[1] % self.steps:
            return False
        frames = frames.view(-1, self.steps)
        return bool((frames[:, -1] - frames[:, 0] <= SAME_FRAME * scale).all())

    def charges(self) -> Iterator[Charge]:
        order = list(self._sites)
        last_firing = max((index for index, site in enumerate(order) if site.kind == "neuron"), default=0)
        readout = [site for site in order[last_firing:] if self._sites[site][0].reduces == self.steps]
        for site, visits in self._sites.items():
            if site.kind == "neuron":
                yield self._neurons(site, visits)
            elif site not in readout and all(
                self._own(visit) is not None for visit in visits if visit.counts
            ):
                yield from (self._layer(site, group) for group in _by_signal(visits))
        firing = {site.path for site in self._sites if site.kind == "neuron"}
        firing |= {visit.site.path for call in self.calls for visit in call.visits if not visit.used}
        firing |= {site.path for site in self._sites if site.kind == "self_synapse"}
        for path, size in sum((call.elementwise for call in self.calls), Counter[str]()).items():
            if path not in firing:
                charge = self._charge(path, "elementwise", elementwise=size)
                charge.sums["rival_elementwise"] = size // (1 if self.temporal else self.steps)
                yield charge

    def _own(self, visit: Visit) -> np.ndarray | None:
        return visit.counts[-1 if self.axis is None or self.samples == 1 else self.axis]

    def _counts(self, visits: Visits) -> np.ndarray:
        """[row, visit, sample]."""
        return np.stack([self._own(visit) for visit in visits if visit.counts], axis=1)  # type: ignore[misc]

    def _charge(self, path: str, kind: str, **batch_totals: int) -> Charge:
        columns = np.zeros((len(COLUMNS), self._width), np.int64)
        for column, total in batch_totals.items():
            columns[COLUMNS.index(column)] = total // self._width
        return Charge(path, kind, columns)

    def _neurons(self, site: Site, visits: Visits) -> Charge:
        updates = sum(visit.dense for visit in visits)
        siblings = (
            len(each) for other, each in self._sites.items() if other[:2] == site[:2] and other != site
        )
        if self.steps / 2 < len(visits) < self.steps and self.steps - len(visits) not in siblings:
            updates = updates * self.steps // len(visits)  # its first steps saw no data yet
        charge = self._charge(site.path, site.kind, neuron_updates=updates, paper_ac=updates)
        charge.columns[COLUMNS.index("spikes")] = self._counts(visits)[Row.PRODUCTS].sum(0)
        charge.sums.update(chances=updates, dense=updates, neurons=updates // self.steps)
        return charge

    def _layer(self, site: Site, visits: Visits) -> Charge:
        sizes = Counter[str]()
        for visit in visits:
            sizes.update({name: getattr(visit, name) for name in _SIZES})
        measured, steps = [visit for visit in visits if visit.readings], self.steps
        readings = [reading for visit in measured for reading in visit.readings]
        temporal = self._over_time(visits)
        stem = not temporal and all(reading.before_neurons for reading in readings)
        # A stem costs `events` one step and the other conventions every step, however the model computes it.
        once = stem and self.fires and len(visits) == 1 and self._reads_one_frame(visits[0])
        repeated = stem and not once and (self._repeats_frames(visits) or site.kind not in ("conv", "linear"))
        times, share = steps if once else 1, steps if repeated and (self.fires or self._calling.steps) else 1
        counts = self._counts(visits) * times
        operands = [
            self._operand(measured, len(visits), k, counts, times, temporal)
            for k in range(len(measured[0].readings))
        ]
        dense = np.zeros(len(measured), np.int64)
        dense[0] = sizes["dense"] * times // self._width + measured[0].bias_once * (
            self.samples // self._width
        )
        beside = {name: sizes[name] // share for name in ("bias_adds", "elementwise")}
        charge = self._charge(site.path, site.kind, **beside)
        found = [] if site.kind == "self_synapse" else list(rules.paper(operands, dense))
        if site.kind in (*WEIGHTED, "self_synapse"):
            widened = any(r.signal is not Signal.ANALOG for r in readings) and not any(
                o.spiking for o in operands
            )
            products = counts[Row.REACHED if widened else Row.PRODUCTS].sum(0, keepdims=True)
            found += rules.events(operands, products // (times * share))
        if site.kind in WEIGHTED:
            found += rules.neurobench(operands, counts[Row.REACHED], each_step=True)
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
            takes_events=any(reading.holds_events for reading in readings),
            whole_as_analog=self._calling.signal is None
            and any(r.is_data and r.signal is not Signal.ANALOG for r in readings)
            and not self._may_be_events(temporal),
        )
        return charge

    def _reads_one_frame(self, visit: Visit) -> bool:
        """Whether a static layer that ran once was given no copy of its input for each step."""
        if visit.frames and (self.calls[0].inputs > 1 or self.calls[0].copies_channels):
            return not self._repeats_frames([visit])
        return not self._given_time and not visit.readings[0].repeated

    def _operand(
        self, measured: list[Visit], visits: int, k: int, counts: np.ndarray, times: int, temporal: bool
    ) -> rules.Operand:
        readings = [visit.readings[k] for visit in measured]
        nonzero, graded, negative = counts[k * Row.SECOND :][:3]
        is_data = all(reading.is_data for reading in readings)
        analog = is_data and not self._may_be_events(temporal)
        return rules.Operand(
            signal=Signal.ANALOG if analog else widest(*(reading.signal for reading in readings)),
            seen=Census(nonzero, counts[Row.REACHED], counts[Row.PRODUCTS], graded, negative),
            elements=sum(reading.elements for reading in readings)
            * times
            * visits
            // len(measured)
            // self._width,
            made_of_spikes=not analog and all(r.made_of_spikes and not r.is_state for r in readings),
            is_data=is_data,
            static=not temporal,
        )


_SIZES = ("dense", "connections", "synapses", "bias_adds", "elementwise")


def _by_signal(visits: Visits) -> list[Visits]:
    """One line of code may give its weights the input, and then spikes. A trace is spikes only at first."""
    if any(reading.is_state for visit in visits for reading in visit.readings):
        return [visits]

    def kind(visit: Visit) -> tuple[bool, bool]:
        is_data = all(reading.is_data for reading in visit.readings)
        return is_data, is_data or all(reading.signal is Signal.ANALOG for reading in visit.readings)

    groups: dict[tuple[bool, bool], Visits] = {}
    first = next(visit for visit in visits if visit.readings)
    for visit in visits:
        groups.setdefault(kind(visit if visit.readings else first), []).append(visit)
    return list(groups.values())
