"""Find the way in which a model takes its data: the one in which it carries state along the time axis.

The data is tried as it is stored, then as a series in each layout, then as a static sample that is repeated.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NoReturn

from snn_deploy.data import Samples
from snn_deploy.ir import Layout, Shape, Signal
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.words import counted
from snn_deploy.reading import Ambiguous, Choice
from snn_deploy.settling.trials import SAMPLES, Crash, Trial
from snn_deploy.watch.feeding import ASK_FOR_STEPS, CALLS_ARE_STEPS, Example, Feeding, Way
from snn_deploy.watch.harness import Harness

EXAMPLES = 4
WITH_TIME = (
    Layout.BATCH_TIME,
    Layout.TIME_BATCH,
    Layout.MERGED,
    Layout.BATCH_MERGED,
    Layout.TIME_LAST,
    Layout.STEP,
)
_AS_STORED = (Layout.BATCH, Layout.BATCH_TIME)


class NoWay(DeployError):
    """The model failed in every way, or carried its state from one sample to the next."""


def example_of(samples: Samples, temporal: bool, shape: Shape, signal: Signal = Signal.ANALOG) -> Example:
    return Example(next(samples.batches(EXAMPLES, temporal=temporal, shape=shape)).x, temporal, signal)


class TimeSearch:
    """`steps`, `layout` and `temporal` are what the user or a file said. `shape` is that of a sample."""

    def __init__(
        self,
        samples: Samples,
        steps: int | None,
        layout: Layout | None,
        temporal: bool | None,
        shape: Shape | None = None,
    ) -> None:
        self._samples, self._steps, self._layout, self._shape = samples, steps, layout, shape
        self._temporal = samples.temporal or temporal
        stored = samples.sample_shape
        self._length = stored[0] if self._temporal or len(stored) > 1 else 0
        if self._temporal and layout is Layout.BATCH and not samples.temporal:
            self._temporal = None  # the data is given as it is stored, wherever its time is
        self._time_promised = bool(temporal)

    def ways(self, whole: bool = False) -> tuple[list[Way], list[Way], list[Way]]:
        """As stored, as a series, and repeated. The model is given int64 if `whole`."""
        steps, layout, temporal, length = self._steps, self._layout, self._temporal, self._length
        errors: list[DeployError] = []
        static = [] if temporal else list(self._examples(False, errors))
        may_be_series = temporal or (temporal is None and length > 1)
        series = list(self._examples(True, errors)) if may_be_series else []
        if not static and not series:
            raise errors[0]
        layouts = WITH_TIME if layout is None else () if layout is Layout.BATCH else (layout,)
        if temporal and layout is Layout.BATCH:
            layouts = (Layout.BATCH_TIME,)
        as_is = layout in (None, Layout.BATCH) or (layout is Layout.TIME_LAST and temporal is None)
        # A model may take several steps a frame, so `steps` need not be the length of a series.
        fitting = series if temporal or steps in (None, length) else []
        return (
            [Way(x, Feeding(Layout.BATCH, False, None, whole=whole)) for x in static if as_is],
            [Way(x, Feeding(each, True, length, whole=whole)) for x in fitting for each in layouts],
            [Way(x, Feeding(each, False, steps, whole=whole)) for x in static for each in layouts if steps],
        )

    def _examples(self, temporal: bool, errors: list[DeployError]) -> Iterator[Example]:
        for shape in [self._shape] if self._shape else self._samples.likely_shapes(temporal):
            try:
                yield example_of(self._samples, temporal, shape)
            except DeployError as error:  # a mean for each channel fits only some of the readings
                errors.append(error)

    def run(self, harness: Harness, whole: bool = False) -> list[Trial]:
        """The trial whose way holds. With `doubt`, the rivals that follow it are as likely."""
        self._harness, self.doubt = harness, False
        self.crashes: list[Crash] = []
        self.across_samples = False  # in some way, its state went from one sample to the next
        self._timeless: list[Trial] = []
        self._mixing: list[Trial] = []  # they fit, but a sample's output changes with its batch
        self._contrary: list[Trial] = []  # they show other steps, or another time axis, than their way has
        stored, series, repeated = self.ways(whole)
        if not (stored or series or repeated):
            raise DeployError(
                f"with --layout {self._layout} and static data, give --steps; for event data, --temporal"
            )
        if first := self._first_confirmed(stored):
            # Bytes on two axes are first tried as a grey image. A series needs no axis for its channel.
            unchanged = [way for way in stored if way.example.sample_shape == self._samples.sample_shape]
            is_reshaped = unchanged and first.way is not unchanged[0]
            if is_reshaped and (as_is := self._first_confirmed(unchanged)):
                first = as_is if first.time_axis or as_is.time_axis else first
            return self._beside_stored(first, series)
        if self._mixing and self._mixing[0].harness.draw is not None:  # noise explains it
            return self._mixing[:1]
        if self._is_plain_network():
            return self._timeless[:1]
        if first := self._first_confirmed(series) or self._with_several_steps_a_frame(whole):
            return self._beside_series(first, repeated)
        if first := self._first_confirmed(repeated):
            return [first]
        return self._mixing[:1] or [self._without_state()]

    def _with_several_steps_a_frame(self, whole: bool) -> Trial | None:
        """The series, if the model takes just the given steps for it."""
        steps, length = self._steps or 0, self._length
        if self._temporal is None and 1 < length < steps and steps % length == 0:
            search = TimeSearch(self._samples, steps, self._layout, True, self._shape)
            with suppress(DeployError):
                first, *_ = search.run(self._harness, whole)
                return first if (first.time.steps, first.time_axis) == (steps, 1) else None
        return None

    def _trials(self, ways: list[Way]) -> Iterator[Trial]:
        for way in ways:
            with self._noting_crashes():
                trial = Trial(self._harness, way)
                if trial.time_axis == SAMPLES:
                    self.across_samples = True
                    continue
                _ = trial.returns
                yield trial

    @contextmanager
    def _noting_crashes(self) -> Iterator[None]:
        try:
            yield
        except Crash as crash:
            self.crashes.append(crash)

    def _first_confirmed(self, ways: list[Way]) -> Trial | None:
        """One whose time axis a change of the data confirms comes before one that only fits in length."""
        fitting = None
        for trial in self._trials(ways):
            example, feeding = trial.way
            if fitting and fitting.way.example is not example:  # reshaped, it is another network
                break
            if feeding.layout is Layout.STEP:
                if self._steps_by_calls(trial) and not fitting:
                    return trial
            elif trial.time.steps == 1:
                self._timeless.append(trial)
            elif not self._agrees(trial):
                self._contrary.append(trial)
            elif not (trial.time.moments and trial.time_axis) and not trial.keeps_samples_apart:
                self._mixing.append(trial)
            elif feeding.layout is Layout.BATCH or trial.time_axis == 1:
                return trial
            else:
                fitting = fitting or trial
        takes_it_as_stored = any(each.way.feeding.layout is Layout.BATCH for each in self._mixing)
        return None if takes_it_as_stored else fitting

    def _agrees(self, trial: Trial) -> bool:
        """Whether the time that the model shows is the one that it was given, or said to have."""
        feeding, steps, axis = trial.way.feeding, trial.time.steps, trial.time_axis
        if feeding.layout is Layout.BATCH:
            shape = trial.way.example.batch.shape
            if self._layout is Layout.TIME_LAST and axis != len(shape) - 1:
                return False
            return self._steps in (None, steps, axis and shape[axis]) and bool(
                axis or not self._time_promised
            )
        if axis not in (None, 1):
            return False
        if not feeding.temporal:
            return steps == feeding.steps or (axis == 1 and steps > feeding.model_steps)
        if self._steps not in (None, steps, feeding.steps):
            raise self._other_length()
        if axis == 1:
            return True
        # A layer in front of the neurons may let each step see all the frames.
        return trial.time.steps_over_data if steps == feeding.steps else trial.steps_follow_frames

    def _other_length(self) -> DeployError:
        return DeployError(
            f"the samples have {self._length} time steps on axis 1, but --steps is {self._steps}"
        )

    def _steps_by_calls(self, trial: Trial) -> bool:
        """A model that loops by itself is not cut into steps too, unless it merely passes the frames by."""
        feeding = trial.way.feeding
        if self._steps not in (None, feeding.steps, trial.time.steps):
            raise self._other_length()
        if self._layout is Layout.STEP:
            return True
        if not trial.carries_between_calls:
            return False
        self._refuse_if_broadcast(trial)
        if not feeding.temporal:
            return trial.time.steps <= feeding.model_steps
        if self._temporal and trial.time.steps <= feeding.model_steps:
            return True
        whole = (
            each
            for each in self._contrary + self._timeless + self._mixing
            if each.way.feeding.layout in _AS_STORED
        )
        stored = self._samples.sample_shape
        as_stored = (each for each in whole if each.way.example.sample_shape == stored)
        reshaped = trial.way.example.sample_shape != stored
        return all(_passes_frames_by(each, trial) and not reshaped for each in as_stored)

    def _refuse_if_broadcast(self, trial: Trial) -> None:
        """A further axis lets frames be broadcast against what an earlier batch left in the model."""
        stored, (example, feeding) = self._samples.sample_shape, trial.way
        for crash in self.crashes:
            as_stored = crash.way.feeding == feeding and crash.way.example.sample_shape == stored
            if as_stored and crash.passed_weights and len(example.sample_shape) > len(stored):
                raise DeployError(
                    f"{crash}\nIts first layer takes the samples as they are. If the model holds state from "
                    f"an earlier call, reset it; if not, store them in the shape {example.sample_shape}."
                )

    def _is_plain_network(self) -> bool:
        """It takes the data as stored, as one step that nothing remembers: no other way could show time."""
        if not self._timeless or self._steps not in (None, 1) or self._time_promised:
            return False
        first = self._timeless[0]
        return first.time.rows <= first.samples and first.keeps_samples_apart and not first.waits_for_steps()

    def _beside_stored(self, stored: Trial, series: list[Way]) -> list[Trial]:
        """A model that takes the data as it is stored gets it so. Only the labels can speak against that."""
        if stored.time_axis is None and stored.keeps_data and self._layout is None:
            calls = [way for way in series if way.feeding.layout is Layout.STEP]
            for trial in self._trials(calls[:1]):
                if trial.carries_between_calls and _passes_frames_by(stored, trial):
                    self.doubt = True
                    return [stored, trial]
        if stored.time_axis == stored.way.example.batch.ndim - 1 > 1 and self._samples.labelled:
            moved = self._first_confirmed([way for way in series if way.feeding.layout is Layout.TIME_LAST])
            return [stored, moved] if moved else [stored]
        return [stored]

    def _beside_series(self, series: Trial, repeated: list[Way]) -> list[Trial]:
        as_stored = [
            each for each in self._contrary if each.way.feeding.layout is Layout.BATCH_TIME and each.time_axis
        ]
        if as_stored and series.way.feeding.layout is Layout.TIME_LAST and not self._samples.temporal:
            self.doubt = True  # axis 1 was said to be time, and the model finds it on another
            return [series, *self._as_stored()]
        static = self._first_confirmed(
            [each for each in repeated if each.feeding.layout is series.way.feeding.layout]
        )
        if static is None:
            return [series]
        self.doubt = (
            static.output.numel() * series.samples != series.output.numel() * static.samples * self._length
        )
        return [series, static]

    def _as_stored(self) -> list[Trial]:
        search = TimeSearch(self._samples, None, Layout.BATCH, None, self._shape)
        with suppress(DeployError):
            return search.run(self._harness)[:1]
        return []

    def _without_state(self) -> Trial:
        """No way shows the time that it has. The model has none, then, or it was told wrong."""
        steps = self._length if self._temporal else self._steps
        if self._contrary and not (steps == 1 and self._timeless):
            self._refuse(self._contrary[0])
        # One that is written for a single sample has yet to show how many steps it takes for a frame.
        if self._temporal and self._steps not in (None, self._length) and not self.across_samples:
            raise self._other_length()
        ranked = sorted(self._timeless, key=lambda each: (not each.keeps_samples_apart, not each.returns))
        if not ranked or (self.across_samples and steps != 1 and self._layout is None):
            raise NoWay
        best = ranked[0]
        self._refuse_if_broadcast(best)
        if best.way.feeding.layout is not Layout.BATCH:
            return best
        if steps is None and best.waits_for_steps():
            raise DeployError(f"{CALLS_ARE_STEPS}, or --temporal if axis 1 of the data is time")
        if self._layout is Layout.BATCH and steps and best.time.rows % (steps * best.samples) == 0:
            return best
        if steps not in (None, 1):
            self._refuse(best)
        if steps is None and best.time.rows:
            self._ask_if_steps_hide(best)
        return best

    def _ask_if_steps_hide(self, trial: Trial) -> None:
        """Spikes for several rows a sample may be those of tokens, or of steps that each stand alone."""
        if trial.returns is None and self._layout is None:
            raise DeployError(
                f"the model returns shape {tuple(trial.output.shape)} for {trial.samples} samples, so it "
                f"has no batch axis. {ASK_FOR_STEPS}"
            )
        if (rows := trial.time.rows // trial.samples) < 2:
            return
        choices = [Choice("they are parts of one step, such as tokens", {"steps": 1})]
        if self._length > 1 and rows % self._length == 0 and self._temporal is None:
            choices.append(Choice(f"axis 1 of the data is {self._length} steps", {"temporal": True}))
        else:
            choices.append(Choice(f"they are {rows} steps", {"steps": rows, "layout": "b"}))
        raise Ambiguous(f"the model fires on {rows} rows a sample, and carries no state along them", choices)

    def _refuse(self, trial: Trial) -> NoReturn:
        feeding, axis, own = trial.way.feeding, trial.time_axis, trial.time.steps
        if feeding.temporal and axis and feeding.layout is Layout.BATCH_TIME:
            raise DeployError(
                f"the model steps along axis {axis} of the data, not along axis 1; leave out --temporal to "
                "give it the data as it is stored"
            )
        if self._temporal or (self._time_promised and self._steps is None):
            given, cure = self._length, "axis 1 of the data is not its time, so leave out --temporal"
        elif self._steps is None:
            raise DeployError(f"the model does not step along the time axis of --layout {self._layout}")
        else:
            given, cure = self._steps, "leave out --steps"
        layout = "" if own > 1 else ". If forward does take a time axis, give --layout"
        raise DeployError(
            f"the model runs {counted(own, 'time step')} by itself, not {given}; {cure}, or change the "
            f"model's own setting with --set, --arg or --call{layout}"
        )


def _passes_frames_by(whole: Trial, stepped: Trial) -> bool:
    """Whether one call on all the frames gives as much as a call for each, as a linear layer does."""
    return whole.output.numel() * stepped.samples == stepped.output.numel() * whole.samples
