"""Settle the reading of data for a model, once, before it is captured or counted."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor, nn

from snn_deploy.data import Batch, Samples
from snn_deploy.ir import Layout, Shape, Signal
from snn_deploy.messages.errors import DeployError
from snn_deploy.reading import Ambiguous, Choice, Evidence, Part, Reading
from snn_deploy.settling.batch_sizes import fixed_batches, holds_at_its_own_size
from snn_deploy.settling.draws import refuse_draws_that_matter
from snn_deploy.settling.entries import entry_by_labels
from snn_deploy.settling.labels import AT_A_TIME, Rival, best_by_labels
from snn_deploy.settling.outputs import SampleAxis, sample_axis
from snn_deploy.settling.runnables import Output, Runnable
from snn_deploy.settling.said import Said
from snn_deploy.settling.scale import divisor_of, signal_of
from snn_deploy.settling.time import NoWay, TimeSearch, example_of
from snn_deploy.settling.trials import Trial
from snn_deploy.watch.batch_size import FixedBatch
from snn_deploy.watch.compiled import forward_signature
from snn_deploy.watch.feeding import ASK_FOR_STEPS, Feeding, Way
from snn_deploy.watch.harness import Harness
from snn_deploy.watch.steps import Carrier

EXACT_IN_FLOAT32 = 2**24
MOST_ENTRIES = 8


@dataclass(frozen=True)
class Settled:
    """A model that is ready to be run on `samples`, which are read as `reading` says."""

    harness: Harness
    way: Way
    samples: Samples
    reading: Reading
    returns: SampleAxis | None
    takes_raw_values: bool

    def batches(self, samples: Samples, size: int, outputs: int | None = None) -> Iterator[Batch]:
        example = self.way.example
        return samples.batches(size, temporal=example.temporal, shape=example.sample_shape, outputs=outputs)

    def sample_first(self, output: Tensor, samples: int) -> np.ndarray:
        """The model's output for so many samples, with those on axis 0."""
        return _sample_first(self.returns, output, samples)


def settle(model: nn.Module, samples: Samples, said: Said, shape: Shape | None = None) -> Settled:
    """`shape` is that of a sample as the model takes it, if that is known."""
    samples = samples.divided_by(said.divide_by)
    search = TimeSearch(samples, said.steps, said.given_layout, said.temporal, shape)
    trials = _search(search, said.harness(model), samples)
    found = [_Found(trial, samples, said) for trial in trials]
    best = best_by_labels(samples, [each.rival for each in found], not search.doubt) if found[1:] else None
    if best is None and search.doubt:
        raise Ambiguous("the model runs on this data in two ways", [each.choice for each in found])
    settled = found[best or 0].settled(Evidence.LABELS if best else Evidence.MODEL)
    if said.output is not None or (entry := other_entry(settled)) is None:
        return settled
    settled = settle(model, samples, replace(said, output=entry), shape)
    output = Part(entry, Evidence.LABELS, "it fits them, and the first entry does not")
    return replace(settled, reading=replace(settled.reading, output=output))


def other_entry(settled: Settled) -> str | None:
    """Of those that the model returns, the one that the labels prefer to the first."""
    harness, samples = settled.harness, settled.samples
    others = harness.picker.passed_over[:MOST_ENTRIES]
    if not others or harness.returned_state or not samples.labelled or samples.predict:
        return None
    first = harness.picker.taken, settled.returns and _runnable(settled, harness, settled.returns)
    return entry_by_labels(samples, first, ((key, _entry(settled, key)) for key in others))


def _entry(settled: Settled, key: str) -> Runnable | None:
    harness, (example, feeding) = settled.harness.apart(key), settled.way
    with suppress(DeployError):
        if harness.fixed_batch == FixedBatch(1):
            single = harness.run(feeding, example.batch[:1])
            return _runnable(settled, harness, SampleAxis.of_single(single.shape, feeding.layout))
        few, more = (harness.run(feeding, example.batch_of(count)) for count in (2, 3))
        returns = sample_axis(few, more, 2, feeding.layout)
        return returns and _runnable(settled, harness, returns)
    return None


def _runnable(settled: Settled, harness: Harness, returns: SampleAxis) -> Runnable:
    (example, feeding), size = settled.way, 1 if harness.fixed_batch == FixedBatch(1) else AT_A_TIME

    def run(x: np.ndarray) -> np.ndarray:
        parts = np.split(x, range(size, len(x), size))
        return np.concatenate([returns.first(harness.run(feeding, part), len(part)) for part in parts])

    shape = run(example.batch[:1].repeat(2, axis=0)).shape[1:]
    return Runnable(Output.guessed(shape, feeding.model_steps, feeding.layout), settled.batches, run)


def _search(search: TimeSearch, harness: Harness, samples: Samples) -> list[Trial]:
    """A model that fails in every way may want integers, or be written for one batch size."""
    with suppress(NoWay):
        return search.run(harness)
    crashes, across_samples = search.crashes, search.across_samples
    if samples.dtype.kind in "iu" and not across_samples:
        with suppress(NoWay):
            trials = search.run(harness, whole=True)
            if samples.values.high > EXACT_IN_FLOAT32:
                raise DeployError(f"the data has ids above {EXACT_IN_FLOAT32:,}, our limit")
            return trials
    ways = [way for group in search.ways() for way in group]
    for fixed_batch in fixed_batches(harness, ways):
        harness.fixed_batch = fixed_batch
        with suppress(DeployError):
            first, *_ = trials = search.run(harness)
            # A single sample also passes for one step of a model that takes time first.
            if fixed_batch == FixedBatch(1) and across_samples and first.time.steps == 1:
                break
            if holds_at_its_own_size(first):
                return trials
    if across_samples:
        raise DeployError(f"the model carries its state from one sample to the next. {ASK_FOR_STEPS}")
    # The way that got furthest is the likeliest.
    crash = max(crashes, key=lambda each: (each.returned_nothing, each.calls))
    raise DeployError(samples.advised(f"{crash}\n{_advice(harness, crash.way)}"))


def _refuse_doubtful_state(trial: Trial) -> None:
    if trial.reads_doubtful_state():
        names = (f"{each.path}.{each.name}".lstrip(".") for each in trial.harness.start.doubtful)
        raise DeployError(
            f"the model starts from the values in {', '.join(names)}, and overwrites them as it runs. If an "
            "earlier call left them there, clear them or build the model anew. If every sample starts from "
            "them, give the model a method reset() that sets them."
        )


def _advice(harness: Harness, way: Way) -> str:
    sample = way.example.sample_shape
    advice = [f"It was given shape {way.feeding.shape(sample)}, for one sample of shape {sample}."]
    if way.feeding.steps is None or way.feeding.temporal:
        advice.append(ASK_FOR_STEPS)
    if len(forward_signature(harness.pristine).parameters) > 1:
        advice.append("If forward needs more than the data, give the rest with --call KEY=VALUE.")
    if harness.half_precision:
        advice.append("Its weights are in half precision, and it is run so; model.float() widens them.")
    return " ".join(advice)


def _sample_first(returns: SampleAxis | None, output: Tensor, samples: int) -> np.ndarray:
    if returns is None and output.numel() % samples == 0:
        return output.detach().float().cpu().reshape(samples, -1).numpy()
    return (returns or SampleAxis(None)).first(output, samples)


class _Found:
    """A trial's way, with the time that it showed put into its `feeding`."""

    def __init__(self, trial: Trial, samples: Samples, said: Said) -> None:
        self._trial, self._said, self._samples = trial, said, samples
        example, feeding = trial.way
        self._shape, self._stored_axis, steps = example.sample_shape, 1, trial.time.steps
        if feeding.layout is Layout.BATCH:
            feeding = self._as_stored(feeding, said.steps if steps == 1 and said.steps else steps)
        frames = feeding.model_steps
        # A filter along time may lose a few steps, which a graph keeps, and leaves empty.
        if feeding.layout is not Layout.BATCH and steps > 1 and not frames / 2 < steps <= frames:
            feeding = replace(feeding, other_steps=steps)
        self._feeding = feeding

    def _as_stored(self, feeding: Feeding, steps: int) -> Feeding:
        """The data is a series if the model takes one of its axes a frame at a time."""
        axis, shape, stored = self._trial.time_axis, self._shape, self._samples.sample_shape
        sliced = axis is not None or self._trial.time.steps_over_data
        keeps_its_axes = shape in (stored, (1, *stored))
        if not (axis and keeps_its_axes and steps > shape[axis - 1] / 2) or self._said.temporal is False:
            return replace(feeding, steps=steps, sliced=sliced)
        self._stored_axis = axis - (len(shape) - len(stored))
        self._shape = (shape[axis - 1], *shape[: axis - 1], *shape[axis:])
        if axis == len(shape) > 1:
            return replace(feeding, layout=Layout.TIME_LAST, temporal=True, steps=shape[axis - 1])
        return replace(feeding, layout=Layout.BATCH_TIME, temporal=True, steps=shape[axis - 1], axis=axis)

    @property
    def choice(self) -> Choice:
        feeding, steps = self._feeding, self._feeding.model_steps
        if self._trial.way.feeding.layout is Layout.BATCH:
            where = f", along axis {self._stored_axis}" if feeding.temporal else " of its own"
            return Choice(f"it takes the data as it is stored, for {steps} steps{where}", {"layout": "b"})
        if not feeding.temporal:
            return Choice(f"each sample is static, and repeated for {steps} steps", {"temporal": False})
        keywords = {"temporal": True, "layout": feeding.layout.value}
        return Choice(f"axis 1 of the data is time, for {steps} steps", keywords)

    @property
    def rival(self) -> Rival:
        return Rival(self._batches, self._output)

    def _batches(self, samples: Samples, size: int) -> Iterator[Batch]:
        if samples.divide_by is None and not self._said.temporal:
            divisor = 1 if self._trial.takes_raw_values else samples.usual_divisor(temporal=False)
            samples = samples.divided_by(divisor)
        series = samples.with_time_on(self._stored_axis)
        return series.batches(size, temporal=self._feeding.temporal, shape=self._shape)

    def _output(self, x: np.ndarray) -> np.ndarray:
        trial = self._trial
        parts = np.split(x, len(x)) if trial.samples == 1 else [x]
        outputs = (
            _sample_first(trial.returns, trial.harness.run(self._feeding, each), len(each)) for each in parts
        )
        return np.concatenate(list(outputs))

    def settled(self, source: Evidence) -> Settled:
        trial, said, feeding, samples = self._trial, self._said, self._feeding, self._samples
        _refuse_doubtful_state(trial)
        refuse_draws_that_matter(trial)
        # Bytes that the model steps through may be the rows of an image, unless they are few events a bin.
        holds_events = (
            feeding.temporal and samples.dtype == np.uint8 and samples.values.signal is Signal.SPIKES
        )
        divisor = divisor_of(samples, self.rival, bool(said.temporal or holds_events), trial.takes_raw_values)
        samples = samples.divided_by(divisor.value).with_time_on(self._stored_axis)
        has_time = not feeding.whole and (
            feeding.temporal or (trial.time_axis is not None and feeding.sliced)
        )
        signal = signal_of(samples, said.signal, has_time)
        example = example_of(samples, feeding.temporal, self._shape, signal.value)
        carrier = trial.time.carrier
        why = "" if carrier is Carrier.NOTHING else f"the model {carrier.value} them"
        steps_given = said.steps == feeding.model_steps
        time_given = said.temporal is not None and said.given_layout is not Layout.BATCH
        time_source = Evidence.FILE if samples.temporal else Evidence.GIVEN if time_given else source
        reading = Reading(
            stored_as=Part(samples.dtype.name, Evidence.FILE),
            time_axis=Part(self._stored_axis if feeding.temporal else None, time_source),
            divide_by=divisor,
            **samples.statistics_as_parts(),
            shape=Part(self._shape, Evidence.MODEL),
            input_kind=Part(signal.value.value, signal.source, signal.why),
            layout=Part(feeding.layout.value, Evidence.GIVEN if said.layout else source),
            steps=Part(feeding.model_steps, Evidence.GIVEN)
            if steps_given
            else Part(feeding.model_steps, source, why),
            output=Part(taken, Evidence.CONVENTION if said.output is None else Evidence.GIVEN)
            if (taken := trial.harness.picker.taken)
            else None,
        )
        if trial.harness.squeezes and trial.samples > 1:  # several samples show what `squeeze()` is to drop
            trial.harness.run(feeding, example.batch[:1].repeat(2, axis=0))
        return Settled(
            trial.harness, Way(example, feeding), samples, reading, trial.returns, trial.takes_raw_values
        )
