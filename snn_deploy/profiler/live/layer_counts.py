"""Applies the conventions to the records of a batch, layer by layer."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from snn_deploy.engine.kernels.census import Census
from snn_deploy.ir import Signal
from snn_deploy.ir.nodes.base import widest
from snn_deploy.profiler import conventions
from snn_deploy.profiler.live.batch_run import Records
from snn_deploy.profiler.live.records import WEIGHTED, InputFacts, LayerRecord, LayerSite, Sources
from snn_deploy.profiler.live.sources import FiringRates, neuron_updates
from snn_deploy.profiler.live.timing import TimedRun
from snn_deploy.profiler.tally import COLUMNS, INPUT, LayerOutline, Words


@dataclass
class LayerCounts:
    """What a layer cost. `columns` is [column, sample]; the rest is as in `LayerOutline`, for all samples."""

    path: str
    kind: str
    columns: np.ndarray
    neurons: int = 0
    neuron_steps: int = 0
    graded: bool = False
    dense: int = 0
    connections: int = 0
    steps: int = 0
    passes: int = 0
    operations: float = 0
    spiking_operations: float = 0
    samples: int = 0  # those for which it has `steps` and `passes`
    input_rates: np.ndarray | None = None  # [sample]
    sites: tuple[LayerSite, ...] = ()  # of its neurons
    operands: tuple[Sources, ...] = ()
    words: Words | None = None
    without_spikes: Counter[str] = field(default_factory=Counter)
    static: bool = False
    takes_spikes: bool = False
    takes_events: bool = False
    whole_as_analog: bool = False  # its input is whole numbers that showed no time steps
    partly_binary: bool = False  # its input is not binary, though that of a single sample may be

    def add(self, other: "LayerCounts") -> None:
        """Take in the same layer's counts for further samples. `columns` then has one sum for all."""
        self.columns = self.columns.sum(1, keepdims=True) + other.columns.sum(1, keepdims=True)
        self.neurons += other.neurons
        self.neuron_steps += other.neuron_steps
        self.dense += other.dense
        self.connections += other.connections
        self.steps += other.steps
        self.passes += other.passes
        self.operations += other.operations
        self.spiking_operations += other.spiking_operations
        self.samples += other.samples
        self.sites = tuple({*self.sites, *other.sites})
        self.operands, self.words = self.operands or other.operands, self.words or other.words
        self.without_spikes = self.without_spikes + other.without_spikes
        self.graded |= other.graded
        self.static |= other.static
        self.takes_spikes |= other.takes_spikes
        self.takes_events |= other.takes_events
        self.whole_as_analog |= other.whole_as_analog

    def outline(self, samples: int, name: str = "", names: Mapping[LayerSite, str] = {}) -> LayerOutline:
        """`names` are those of the layers of neurons."""
        operands = [Counter[str]() for _ in self.operands]
        for shares, sources in zip(operands, self.operands, strict=True):
            for site, share in sources.items():
                shares.update({names.get(site, site.path) if site.kind == "neuron" else INPUT: share})
        return LayerOutline(
            name=name or self.path,
            path=self.path,
            kind=self.kind,
            neurons=round(self.neurons / samples),
            graded=self.graded,
            weighted=self.kind in WEIGHTED,
            static=self.static,
            takes_spikes=self.takes_spikes,
            takes_events=self.takes_events,
            dense=round(self.dense / samples),
            connections=round(self.connections / samples),
            steps=self.steps / self.samples if self.samples else 1,
            passes=self.passes / self.samples if self.samples else 1,
            operations=self.operations / samples,
            spiking_operations=self.spiking_operations / samples,
            operands=tuple(operands),
            words=self.words,
            without_spikes={action: count / samples for action, count in self.without_spikes.items()},
        )


def _is_partly_binary(given: conventions.LayerInput) -> bool:
    return given.made_of_spikes and bool((given.seen.graded + given.seen.negative).any())


def count_layers(run: TimedRun) -> Iterator[LayerCounts]:
    sites, rates = list(run.layers), FiringRates(run)
    last_firing = max((index for index, site in enumerate(sites) if site.kind == "neuron"), default=0)
    for index, (site, records) in enumerate(run.layers.items()):
        behind_neurons = index >= last_firing
        is_readout = behind_neurons and records[0].reduced_length == run.steps
        mixes_the_batch = any(_own(run, record) is None for record in records if record.measured)
        if site in run.further_thresholds:
            continue
        if site.kind == "neuron":
            yield _neurons(run, site, records)
        elif not is_readout and not mixes_the_batch:
            for group in _by_signal(records):
                yield _LayerCounter(run, rates, site, group, behind_neurons).counts()
    yield from _elementwise(run)


def _told_apart(run: TimedRun) -> int:
    """The number of samples that have counts of their own."""
    return 1 if run.axis is None else run.samples


def _own(run: TimedRun, record: LayerRecord) -> np.ndarray | None:
    assert record.measured
    return record.measured.under(None if run.samples == 1 else run.axis)


def _censuses(run: TimedRun, records: Records, times: int = 1) -> list[Census]:
    """One for each input of a layer, with integers [execution, sample]."""
    measured = (_own(run, record) for record in records if record.measured)
    stacked = np.stack([counts for counts in measured if counts is not None], axis=2) * times
    return [Census(*fields) for fields in stacked]


def _columns(run: TimedRun, **batch_totals: int) -> np.ndarray:
    """[column, sample], with each total shared out evenly."""
    columns = np.zeros((len(COLUMNS), _told_apart(run)), np.int64)
    for column, total in batch_totals.items():
        columns[COLUMNS.index(column)] = total // _told_apart(run)
    return columns


def _neurons(run: TimedRun, site: LayerSite, records: Records) -> LayerCounts:
    updates = neuron_updates(run, site)
    columns = _columns(run, neuron_updates=updates, paper_ac=updates)
    further = [run.layers[other] for other, owner in run.further_thresholds.items() if owner == site]
    for each in (records, *further):
        columns[COLUMNS.index("spikes")] += _censuses(run, each)[0].weighted.sum(0)
    return LayerCounts(
        site.path,
        site.kind,
        columns,
        neurons=updates // run.steps,
        neuron_steps=updates,
        graded=bool(further) or any(record.rounding for record in records),
        dense=updates,
        sites=tuple(each[0].site for each in (records, *further)),
    )


def _elementwise(run: TimedRun) -> Iterator[LayerCounts]:
    """The per-element arithmetic of each module. In one that fires, it is the neurons' update instead."""
    neurons = {site.path for site in run.layers if site.kind in ("neuron", "self_synapse")}
    neurons.update(run.unread_neurons)
    for path, size in sum((call.elementwise for call in run.calls), Counter[str]()).items():
        if path not in neurons:
            one_pass = Counter(elementwise=size if run.temporal else size // run.steps)
            yield LayerCounts(path, "elementwise", _columns(run, elementwise=size), without_spikes=one_pass)


def _by_signal(records: Records) -> Iterable[Records]:
    """One line of code may give its weights the input, and later spikes: those are counted as two layers.

    A trace is spikes only at its first step, and stays one layer.
    """
    if any(facts.is_state for record in records for facts in record.inputs):
        return [records]

    def source(record: LayerRecord) -> str:
        if any(facts.padded for facts in record.inputs):  # as `cat([x, spikes])` is before the first spikes
            record = next(each for each in reversed(records) if each.inputs)
        if all(facts.is_data for facts in record.inputs):
            return "data"
        return "analog" if all(facts.signal is Signal.ANALOG for facts in record.inputs) else "spikes"

    groups: dict[str, Records] = {}
    first = next(record for record in records if record.inputs)
    for record in records:
        groups.setdefault(source(record if record.inputs else first), []).append(record)
    return groups.values()


class _LayerCounter:
    """Counts a layer other than neurons.

    A layer whose input is the same at every step costs `events` one step, and the other conventions every
    step, whether the model runs it `once` or repeats it. So the measurements are scaled up by `_times` to
    cover all steps, and the work that was done is `_share` times that of `events`.
    """

    def __init__(
        self, run: TimedRun, rates: FiringRates, site: LayerSite, records: Records, behind_neurons: bool
    ) -> None:
        self._rates = rates
        self._parts = [record.spiking_part for record in records if record.spiking_part]
        self._parts = [part for part in self._parts if not self._is_analog(run, [part.facts], run.temporal)]
        self._run, self._site, self._records, self._behind_neurons = run, site, records, behind_neurons
        self._measured = [record for record in records if record.inputs]
        self._facts = [facts for record in self._measured for facts in record.inputs]
        self._temporal = run.is_temporal(records)
        static = not self._temporal and all(facts.before_neurons for facts in self._facts)
        runs_once = len(records) == 1 and not self._parts
        self._once = static and run.fires and runs_once and run.reads_one_frame(records[0])
        shows_its_rows = site.kind in ("conv", "linear")  # any other layer is taken on trust
        repeated = static and not self._once and (not shows_its_rows or run.repeats_frames(records))
        self._times = run.steps if self._once else 1
        self._share = run.steps if repeated and (run.fires or run.spec.steps) else 1

    def counts(self) -> LayerCounts:
        run, records = self._run, self._records
        bias_adds = sum(record.bias_adds for record in records)
        elementwise = sum(record.elementwise for record in records)
        synapses = sum(record.synapses for record in records)
        if self._site.kind == "self_synapse":  # at the first step it has no spikes to read, and does not run
            synapses = self._measured[0].synapses * run.steps
        share = 1 if self._parts else self._share
        columns = _columns(run, bias_adds=bias_adds // share, elementwise=elementwise // share)
        for column, values in self._under_each_convention():
            columns[COLUMNS.index(column)] += values.sum(0)
        whole_data = any(facts.is_data and facts.signal is not Signal.ANALOG for facts in self._facts)
        passes = self._passes()
        counts = LayerCounts(
            self._site.path,
            self._site.kind,
            columns,
            dense=self._dense * _told_apart(run),
            connections=sum(record.connections for record in records) * self._times,
            without_spikes=Counter(
                mac=synapses // passes, bias_adds=bias_adds // passes, elementwise=elementwise // passes
            ),
            steps=self._steps * run.samples,
            passes=passes * self._times * run.samples,
            samples=run.samples,
            static=self._static,
            takes_spikes=bool(self._parts) or any(each.spiking for each in self._inputs),
            takes_events=any(facts.holds_events for facts in self._facts),
            whole_as_analog=whole_data and run.spec.signal is None and not run.may_be_events(self._temporal),
            partly_binary=any(map(_is_partly_binary, self._inputs)),
        )
        if self._static:
            paper, bias = columns[COLUMNS.index("paper_mac")], self._measured[0].linear_bias
            one_step = (paper - bias * run.samples // _told_apart(run)).clip(0) // run.steps
            columns[COLUMNS.index("paper_repeats")] = 0 if self._parts else one_step * (run.steps - 1)
        return self._with_sop(counts) if self._site.kind in WEIGHTED else counts

    def _with_sop(self, counts: LayerCounts) -> LayerCounts:
        run, columns = self._run, counts.columns
        operations = sum(record.operations for record in self._records) * self._times
        if self._parts:
            operands, share = [[part.facts for part in self._parts]], max(part.share for part in self._parts)
        else:
            spiking = [position for position, each in enumerate(self._inputs) if each.spiking]
            operands = [[record.inputs[position] for record in self._measured] for position in spiking]
            share = 1 if operands else 0
        macs = round(operations * (1 - share)) // _told_apart(run)
        columns[COLUMNS.index("sop_mac")] = macs
        columns[COLUMNS.index("sop_repeats")] = macs - macs // run.steps if self._static else 0
        counts = replace(counts, operations=operations / self._steps, words=self._words())
        if not operands:
            return counts
        # A sum or a mean over time brings it the spikes of all steps, though it runs once.
        sums_time = any(run.steps in facts.summed_lengths for facts in self._facts)
        at_rate = operations * share * (run.steps if sums_time and self._steps == 1 else 1)
        sources = [self._rates.steady([facts.sources for facts in each]) for each in operands]
        by_operand = [self._rates.of(each) for each in sources]
        for index, position in enumerate(() if self._parts else spiking):
            if self._is_slice(position, sources[index]):
                by_operand[index] = (
                    self._inputs[position].seen.nonzero.sum(0) / self._inputs[position].elements
                )
        rates, ac = conventions.sop([each[None] for each in by_operand], at_rate / _told_apart(run))
        columns[COLUMNS.index("sop_ac")] = ac[0]
        origins = tuple(map(self._rates.origins, sources))
        return replace(counts, spiking_operations=at_rate, input_rates=rates, operands=origins)

    def _is_slice(self, position: int, sources: Sources) -> bool:
        """Whether an input is binary spikes, and over all steps has fewer elements than its sources."""
        binary = all(record.inputs[position].binary for record in self._measured)
        return binary and self._inputs[position].elements < sum(map(self._rates.chances, sources))

    def _words(self) -> Words | None:
        first, frames = self._measured[0], self._run.samples * self._steps / self._times
        if not first.words:
            return None
        each = [record.words for record in self._records if record.words]
        return first.words._replace(
            inputs=sum(words.inputs for words in each) / frames,
            outputs=sum(words.outputs for words in each) / frames,
            parameters=first.words.parameters + first.linear_bias,
            biased=first.words.biased or first.linear_bias > 0,
        )

    @property
    def _static(self) -> bool:
        return self._once or self._share > 1

    @cached_property
    def _steps(self) -> int:
        """At how many it runs, or is taken to."""
        return 1 if self._outside_the_loop and not self._once else self._run.steps

    def _is_analog(self, run: TimedRun, facts: list[InputFacts], temporal: bool) -> bool:
        """Whole numbers that were measured as spikes may have turned out to be an image, or a quantiser's."""
        if all(each.is_data for each in facts) and not run.may_be_events(temporal):
            return True
        return bool(run.quantisers) and any(self._rates.is_quantised(each.sources) for each in facts)

    def _under_each_convention(self) -> conventions.Counts:
        kind, inputs = self._site.kind, self._inputs
        seen = inputs[0].seen
        if kind != "self_synapse":
            dense = np.zeros(len(self._measured), np.int64)
            dense[0] = self._dense
            yield from conventions.paper(inputs, dense)
        if kind in (*WEIGHTED, "self_synapse"):
            # Whole numbers that were measured as spikes may have turned out to be analog.
            products = seen.weighted if any(each.spiking for each in inputs) else seen.reached
            if all(facts.signal is Signal.ANALOG for facts in self._facts):
                products = seen.weighted  # the same, but for what batch norm prunes
            products = products.sum(0, keepdims=True)
            for part in self._parts:
                of_spikes = Census(*self._rates.own(part.measured)[0, :, None])
                products = products - of_spikes.reached
                yield "events_ac", of_spikes.weighted
            yield from conventions.events(inputs, products // (self._times * self._share))
        if kind in WEIGHTED:
            yield from conventions.neurobench(inputs, seen.reached, each_step=True)

    @cached_property
    def _dense(self) -> int:
        """What `paper` charges each of the samples that are told apart."""
        run, dense = self._run, sum(record.dense for record in self._records)
        return (dense * self._times + self._measured[0].linear_bias * run.samples) // _told_apart(run)

    def _passes(self) -> int:
        """How many times the work that was done exceeds that of a network without spikes."""
        if self._once or self._temporal or self._outside_the_loop:
            return 1
        return self._run.steps if self._run.fires or self._share > 1 else 1

    @property
    def _outside_the_loop(self) -> bool:
        run, rows = self._run, sum(record.rows for record in self._records)
        in_front = run.steps_over_data and all(facts.before_neurons for facts in self._facts)
        return (self._behind_neurons or in_front) and rows % (run.steps * run.samples) != 0

    @cached_property
    def _inputs(self) -> list[conventions.LayerInput]:
        run, inputs = self._run, []
        for position, seen in enumerate(_censuses(run, self._records, self._times)):
            facts = [record.inputs[position] for record in self._measured]
            is_data = all(each.is_data for each in facts)
            analog = self._is_analog(run, facts, self._temporal)
            # An execution on an initial state was not measured, and has as many elements as the others.
            elements = sum(each.elements for each in facts) * len(self._records) // len(self._measured)
            inputs.append(
                conventions.LayerInput(
                    signal=Signal.ANALOG if analog else widest(*(each.signal for each in facts)),
                    seen=seen,
                    elements=elements * self._times // _told_apart(run),
                    made_of_spikes=not analog and all(f.made_of_spikes and not f.is_state for f in facts),
                    is_data=is_data,
                    static=not self._temporal,
                )
            )
        return inputs
