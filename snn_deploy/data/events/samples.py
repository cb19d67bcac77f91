"""Recordings as samples."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from snn_deploy.data.classes import Classes
from snn_deploy.data.events.binning import Binning, bin_microseconds
from snn_deploy.data.events.opening import open_recordings
from snn_deploy.data.events.recording import Labelled, Recordings
from snn_deploy.data.events.timing import checked_times
from snn_deploy.data.folders import FileOrder
from snn_deploy.data.labels import label_store, with_labels
from snn_deploy.data.opening import file_errors, open_labelled
from snn_deploy.data.preprocessing import EventBins
from snn_deploy.data.samples import MOST_UNSIZED, Batch, Numbers, Samples
from snn_deploy.data.store import Chunk, Store, as_array
from snn_deploy.ir import Shape
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.keywords import public


class Events(Samples):
    """Event recordings as data: each sample is `[steps, *sensor]` counts of events.

    `source` is a path, a Dataset of (events, label) as Tonic's are, a list of recordings or (recordings,
    labels). `sensor` is (polarities, height, width), or a number of channels. `bin` is the time of one step,
    as "1ms" or in seconds; later events are dropped. Without it, each recording is cut into equal bins.
    Times count from 0 or `from_first_event`, in `time_unit`: "s", "ms" or "us". Without that, integers are
    microseconds and floats seconds, unless most events would then be dropped or fall into one step.
    `classes` is as for `simulate`.
    """

    temporal = True

    @public
    def __init__(
        self,
        source: Any,
        sensor: int | Sequence[int],
        steps: int,
        *,
        bin: str | float | None = None,
        from_first_event: bool = False,
        time_unit: str | None = None,
        labels: Any = None,
        limit: int | None = None,
        mean: Numbers | None = None,
        std: Numbers | None = None,
        classes: Classes = None,
    ) -> None:
        sizes = tuple(np.ravel(sensor).tolist())
        if not all(isinstance(size, int | np.integer) for size in (*sizes, steps)):
            raise DeployError(f"the sensor and the steps must be whole numbers, not {sensor!r} and {steps!r}")
        width = None if bin is None else bin_microseconds(bin)
        binning = Binning(sizes, int(steps), width, from_first_event, time_unit)
        opened: list[Recordings] = []

        def opener(source: Any, order: FileOrder) -> Store:
            opened.append(open_recordings(source, order))
            return _frames(opened[-1], binning)

        super().__init__(open_labelled(source, labels, classes, opener), limit, mean, std)
        recordings = opened[-1]
        self._set_classes(classes)
        most = limit or recordings.count or MOST_UNSIZED
        self.event_bins = EventBins(binning.width, from_first_event)
        self._binning_warnings = cache(lambda: checked_times(recordings, binning, most))

    def batches(
        self, batch_size: int, *, temporal: bool, shape: Shape | None = None, outputs: int | None = None
    ) -> Iterator[Batch]:
        if not temporal:
            raise DeployError(
                "event recordings have a time axis, but the model takes the same input each step"
            )
        for text in self._binning_warnings():  # first, since an export reads only as far as it needs
            warn(text)
        yield from super().batches(batch_size, temporal=True, shape=shape, outputs=outputs)


def _frames(recordings: Recordings, binning: Binning) -> Store:
    def chunk(item: Labelled) -> Chunk:
        recording, label = item
        y = None if label is None else as_array(label, f"the label of {recording.name}")[None].copy()
        return binning.frames(recording)[None], y

    def chunks(_: int) -> Iterator[Chunk]:
        with file_errors():
            yield from map(chunk, recordings.each())

    def at(index: int) -> Chunk:
        assert recordings.at
        with file_errors():
            return chunk(recordings.at(index))

    store = Store(recordings.name, recordings.count, chunks, at if recordings.at else None)
    store = replace(
        store, warnings=recordings.warnings, class_names=recordings.class_names, keys=recordings.keys
    )
    return (
        store if recordings.labels is None else with_labels(store, label_store(recordings.labels, store.name))
    )
