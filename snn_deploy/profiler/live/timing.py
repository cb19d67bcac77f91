"""Infers from the records of a batch what the caller did not say about time: T, and what is static."""

from collections import Counter
from functools import cached_property
from itertools import groupby
from math import gcd

import torch

from snn_deploy.ir import Layout, Signal
from snn_deploy.profiler.live.batch_axis import WHOLE_BATCH, by_sample
from snn_deploy.profiler.live.batch_run import BatchRun, Records
from snn_deploy.profiler.live.records import WEIGHTED, LayerRecord

SAME_FRAME = 1e-5  # equal rows of a batch may be rounded differently


class TimedRun(BatchRun):
    """What `spec` states holds, and the rest is inferred."""

    @cached_property
    def steps(self) -> int:
        return self.spec.steps or self.shown_steps

    @cached_property
    def shown_steps(self) -> int:
        """T as the model shows it: by its calls, its loops, its copies of the input, or a leading axis."""
        clues, repeats = self.calls[0].clues, self.repeats
        if len(self.calls) > 1:
            return max(repeats, len(self.calls))
        shape, batch = self.calls[0].input_shape, self.axis or 0
        loops_over_input = len(shape) >= 3 and repeats in shape[:batch] + shape[batch + 1 :]
        if not self.fires and not loops_over_input:
            return 1
        if clues.copies_channels and repeats > 1:
            return repeats
        # Over 4 copies, a layer runs once for all of them, 3 times if it skips step 0, or 4, 8, ... times.
        if clues.copies > 1 and (repeats in (1, clues.copies - 1) or repeats % clues.copies == 0):
            return clues.copies
        if self.axis == 1:
            return shape[0]
        return clues.mixed_steps if repeats == 1 and clues.mixed_steps else repeats

    @property
    def shows_time(self) -> bool:
        """Whether the model finds time where the layout of `spec` puts it."""
        if self.spec.layout is Layout.STEP:
            loops_by_itself = self.repeats > len(self.calls)
            return any(call.reads_state for call in self.calls[1:]) and not loops_by_itself
        if self.spec.layout is not Layout.BATCH:
            return self.repeats % self.steps == 0
        first = self.calls[0]
        takes_axis_1_as_time = first.input_shape[1:2] == (self.repeats,) and not first.clues.copies
        if takes_axis_1_as_time and self.repeats > 1:
            return False
        return self.shown_steps > 1 or not (self.fires or self.quantisers)

    @property
    def stepped(self) -> set[str]:
        """The modules whose weights are called once for each step."""
        return {site.path for site, each in self.weighted.items() if len(each) > max(self.steps // 2, 1)}

    @cached_property
    def repeats(self) -> int:
        """How often its layers ran."""
        layers = (records for site, records in self.layers.items() if site.kind in (*WEIGHTED, "neuron"))
        counts = self._firings_in_a_row() or {len(records) for records in layers} - {1}
        if not counts:
            return 1
        # A convolution along time leaves later neurons other numbers of steps. Step 0 may be written apart.
        if self.runs_layer_by_layer and (sliced := counts & {self._slices, self._slices + 1}):
            return max(sliced)
        # A module that serves two layers runs twice a step: counts of 4 and 8 give 4.
        if (common := gcd(*counts)) > 1:
            return common
        # A neuron that fires before it integrates sees no data at step 0: counts of 3, 4 and 8 give 4.
        once_a_step = [count for count in counts if count < 2 * min(counts)]
        return max(once_a_step)

    @cached_property
    def _slices(self) -> int:
        """The most slices that one line of code read of the data, or of what layers made of it."""
        return max(map(len, self.calls[0].clues.slices.values()), default=0)

    @property
    def steps_over_data(self) -> bool:
        """Whether each step reads its own slice, so that the layers before have covered all steps."""
        enough = max(self.steps - 1, 2)  # step 0 may be written apart
        return len(self.calls) == 1 and self._slices >= enough and self.steps > 1

    @property
    def runs_layer_by_layer(self) -> bool:
        return all(len(records) == 1 for records in self.weighted.values())

    def _firings_in_a_row(self) -> set[int]:
        """T, where each layer runs all its steps before the next: one line of code may fire for several."""
        if not self.runs_layer_by_layer:
            return set()
        records = (record for record in self.records if record.site in self.layers)
        counts: set[int] = set()
        for _, between_weights in groupby(records, lambda record: record.site.kind in WEIGHTED):
            counts.update(Counter(r.site for r in between_weights if r.site.kind == "neuron").values())
        return counts if len(counts) == 1 and 1 not in counts else set()

    @cached_property
    def _given_time(self) -> bool:
        """Whether the model was given every step, as opposed to one static sample."""
        if self.steps_over_data and self.steps in self.calls[0].input_shape:
            return True
        if self.spec.layout is not None:
            return self.spec.layout is not Layout.BATCH or bool(self.spec.temporal)
        if len(self.calls) > 1 or self.axis != 0:
            return True
        shape = self.calls[0].input_shape
        may_be_time = shape[1:2] + shape[2:][-1:]  # the axis after the batch, or the last
        has_such_an_axis = self.steps > 1 and self.steps in may_be_time
        return has_such_an_axis and self._has_rows_for_each_step(self._first_layer)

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
        return not (self._first_layer and self.repeats_frames(self._first_layer))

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
        if record.row_hashes and (self.calls[0].inputs > 1 or self.calls[0].clues.copies_channels):
            return not self.repeats_frames([record])
        given = record.inputs[0]
        a_row_for_each_step = record.rows > 0 and record.rows % (self.steps * self.samples) == 0
        if given.broadcast and a_row_for_each_step:
            return False
        return not (self._given_time or self.steps_over_data or given.repeated)
