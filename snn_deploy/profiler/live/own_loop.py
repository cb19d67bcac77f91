"""The reading of a run in the user's own loop. The model cannot be run again, so that run must show it."""

from copy import deepcopy
from dataclasses import dataclass, field, replace

from snn_deploy.ir import Layout, Signal
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.words import counted
from snn_deploy.profiler.live.inputs import InputSpec
from snn_deploy.profiler.live.records import ModelCall
from snn_deploy.profiler.live.timing import TimedRun
from snn_deploy.profiler.live.totals import LiveTotals
from snn_deploy.reading import Ambiguous, Choice, Evidence, Part, Reading


@dataclass
class Counted:
    totals: LiveTotals = field(default_factory=LiveTotals)
    doubt: DeployError | None = None
    reading: Reading | None = None

    def add(self, run: TimedRun) -> None:
        self.totals.add(run)
        self.doubt = self.doubt or _open_question(run)
        self.reading = self.reading or _reading_of(run)


class OwnLoop:
    """Batches whose frames are all equal are counted both ways, until one shows that the data is a series."""

    def __init__(self, spec: InputSpec) -> None:
        self.counted, self._spec, self._saw_series = Counted(), spec, False
        self._if_series: Counted | None = None

    def add(self, calls: list[ModelCall]) -> None:
        run = TimedRun(calls, self._spec, self._saw_series)
        if run.temporal:
            self.counted, self._if_series, self._saw_series = self._if_series or self.counted, None, True
        elif not self._saw_series:
            as_series = TimedRun(calls, self._spec, beside_series=True)
            if as_series.temporal and not self._if_series:
                self._if_series = replace(self.counted, totals=deepcopy(self.counted.totals))
            if self._if_series:
                self._if_series.add(as_series)
        self.counted.add(run)


def _open_question(run: TimedRun) -> DeployError | None:
    """What the run leaves open, or contradicts, where the counts depend on it."""
    spec, time, first = run.spec, run.time, run.calls[0]
    if first.unsure_of_events and run.temporal and spec.signal is None:
        return first.unsure_of_events.which_signal()
    if len(run.calls) > 1:
        return None
    if first.spiking_input and spec.signal is None and run.may_hide_a_series:
        choices = [
            Choice("they are events, each of which costs an addition", {"input_kind": "spikes"}),
            Choice("they are an image or a signal, whose values are multiplied", {"input_kind": "analog"}),
        ]
        return Ambiguous(
            f"the input is whole numbers, and none of its axes has the {run.steps} steps", choices
        )
    rows = time.rows // run.samples
    if spec.steps is None and time.steps == 1 and rows > 1:
        choices = [
            Choice("they are parts of one step, such as tokens", {"steps": 1}),
            Choice(f"they are {rows} steps", {"steps": rows}),
        ]
        return Ambiguous(f"the model fires on {rows} rows a sample, and carries no state along them", choices)
    fires_once = time.rows == run.samples and spec.layout in (None, Layout.BATCH)
    if spec.steps not in (None, time.steps) and (time.steps > 1 or fires_once):
        own = counted(time.steps, "time step")
        return DeployError(f"the model runs {own} by itself, not {spec.steps}; leave out steps")
    return None


def _reading_of(run: TimedRun) -> Reading:
    """The caller prepares the data, so nothing is done to it."""
    spec, nothing = run.spec, Part(None, Evidence.GIVEN)
    signal = Signal.SPIKES if run.spiking_input else Signal.ANALOG
    static = run.steps > 1 and not run.temporal and spec.temporal is None
    return Reading(
        stored_as=nothing,
        time_axis=Part(None, Evidence.LABELS, "each sample is the same at every step") if static else nothing,
        divide_by=Part(1, Evidence.GIVEN),
        mean=nothing,
        std=nothing,
        shape=Part(run.calls[0].input_shape, Evidence.GIVEN, "of the first call, with its batch"),
        input_kind=Part(signal.value, Evidence.GIVEN if spec.signal else Evidence.LABELS),
        layout=Part(spec.layout and spec.layout.value, Evidence.GIVEN),
        steps=Part(run.steps, Evidence.GIVEN if spec.steps else Evidence.MODEL),
    )
