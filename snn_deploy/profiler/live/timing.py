"""The time of a batch: T, and what is static. A settled reading says so; for `Profiler`, the run does."""

from functools import cached_property

import torch

from snn_deploy.ir import Layout, Signal
from snn_deploy.profiler.live.batch_axis import WHOLE_BATCH, by_sample
from snn_deploy.profiler.live.batch_run import BatchRun, Records
from snn_deploy.profiler.live.inputs import InputSpec
from snn_deploy.profiler.live.records import LayerRecord, ModelCall
from snn_deploy.watch.steps import time_of

SAME_FRAME = 1e-5  # equal rows of a batch may be rounded differently


class TimedRun(BatchRun):
    """What `spec` states holds, and the rest is inferred.

    `beside_series` if another batch differs from step to step. Equal frames are then a coincidence.
    """

    def __init__(self, calls: list[ModelCall], spec: InputSpec, beside_series: bool = False) -> None:
        super().__init__(calls, spec)
        self._beside_series = beside_series
        self.time = time_of([call.carried for call in calls if call.carried])
        self.steps = spec.steps or max(self.time.steps, len(calls))
        # Axis 0 of [T * B, ...] and [B * T, ...] was cut into frames, and so is no batch axis.
        if spec.layout is None and self.axis is None and self.samples % self._frames_a_call == 0:
            self.samples //= self._frames_a_call

    @property
    def _frames_a_call(self) -> int:
        time = self.time
        if time.slices > 1 and time.steps % time.slices == 0:
            return time.slices
        return max(time.steps // len(self.calls), 1) if time.steps_over_data else 1

    @property
    def stepped(self) -> set[str]:
        """The modules whose weights are called once for each step."""
        return {site.path for site, each in self.weighted.items() if len(each) > max(self.steps // 2, 1)}

    @property
    def steps_over_data(self) -> bool:
        """Whether each step reads its own slice, so that the layers before have covered all steps."""
        return self.spec.sliced or (len(self.calls) == 1 and self.time.steps_over_data)

    @property
    def runs_layer_by_layer(self) -> bool:
        return all(len(records) == 1 for records in self.weighted.values())

    @cached_property
    def _given_time(self) -> bool:
        """Whether the model was given every step, as opposed to one static sample."""
        if self.spec.temporal is None and self.time.slices > 1 and self._reads_an_axis:
            return True
        if self.spec.layout is not None:
            return self.spec.layout is not Layout.BATCH or bool(self.spec.temporal)
        if len(self.calls) > 1 or self.axis != 0:
            return True
        shape = self.calls[0].input_shape
        may_be_time = shape[1:2] + shape[2:][-1:]  # the axis after the batch, or the last
        has_such_an_axis = self.steps > 1 and self.steps in may_be_time
        return has_such_an_axis and self._has_rows_for_each_step(self._first_layer)

    @property
    def _reads_an_axis(self) -> bool:
        """Whether the steps read the slices of an axis of the input, one or several steps to each."""
        time, shape = self.time, self.calls[0].input_shape
        several_a_frame = time.slices in shape and time.steps % time.slices == 0
        if several_a_frame or not self.steps_over_data:
            return several_a_frame
        # The model may have cut or padded its input before the first weights.
        is_resized = bool(self._first_layer) and self._has_rows_for_each_step(self._first_layer)
        return self.steps in shape or is_resized

    @property
    def may_hide_a_series(self) -> bool:
        """Whether the steps read different parts of the data, though no axis of the input explains them."""
        if self.steps == 1 or self.spec.layout is not None or self._given_time:
            return False
        first = self._first_layer
        runs_each_step = bool(first) and (len(first) > 1 or self._has_rows_for_each_step(first))
        return self.steps_over_data or (runs_each_step and not self.repeats_frames(first))

    @cached_property
    def _first_layer(self) -> Records:
        """Of the weights that the data meets before any neuron."""
        for records in self.weighted.values():
            if all(record.inputs[0].before_neurons for record in records if record.inputs):
                return records
        return []

    def _has_rows_for_each_step(self, records: Records) -> bool:
        rows = sum(record.row_hashes.numbers.numel() for record in records if record.row_hashes)
        return rows % (self.steps * self.samples) == 0

    @cached_property
    def temporal(self) -> bool:
        """Whether the input differs from step to step."""
        if self.spec.temporal is not None:
            return self.spec.temporal
        if not self._given_time or self.steps == 1:
            return False
        return self._beside_series or not (self._first_layer and self.repeats_frames(self._first_layer))

    def is_temporal(self, records: Records) -> bool:
        """The same for the data that one layer meets: of several inputs, only some may be static."""
        several = all(call.inputs > 1 for call in self.calls) and self.spec.temporal is None
        if not several or self.steps == 1 or not all(record.row_hashes for record in records):
            return self.temporal
        return self._has_rows_for_each_step(records) and not self.repeats_frames(records)

    def may_be_events(self, temporal: bool) -> bool:
        """Whole numbers are events only if they come over time: an image may be black and white."""
        return temporal or self.spec.signal is Signal.SPIKES

    @property
    def spiking_input(self) -> bool:
        return self.may_be_events(self.temporal) and all(call.spiking_input for call in self.calls)

    def repeats_frames(self, records: Records) -> bool:
        """Whether each sample gave a layer every one of its input rows once for each step."""
        rows, scale = [], 0.0
        for record in records:
            if (hashes := record.row_hashes) is None:
                return False
            scale = max(scale, hashes.scale)
            batch = WHOLE_BATCH if self.axis is None else hashes.batch_dims[self.axis] or WHOLE_BATCH
            rows.append(by_sample(hashes.numbers, batch).transpose(0, 1).flatten(1))
        ordered = torch.cat(rows, 1).sort(1).values
        if ordered.shape[1] % self.steps:
            return False
        ordered = ordered.view(-1, self.steps)
        return bool((ordered[:, -1] - ordered[:, 0] <= SAME_FRAME * scale).all())

    def reads_one_frame(self, record: LayerRecord) -> bool:
        """Whether a static layer that ran once was given no copy of its input for each step."""
        given = record.inputs[0]
        may_be_widened = given.is_data and given.repeated and not self.steps_over_data  # as grey is to RGB
        if record.row_hashes and (self.calls[0].inputs > 1 or may_be_widened):
            return not self.repeats_frames([record])
        a_row_for_each_step = record.rows > 0 and record.rows % (self.steps * self.samples) == 0
        if given.broadcast and a_row_for_each_step:
            return False
        return not (self._given_time or self.steps_over_data or given.repeated)
