"""Checked, normalised batches from a store."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from functools import cache
from itertools import islice
from math import isfinite, prod
from typing import Any

import numpy as np
import torch

from snn_deploy.data import shapes
from snn_deploy.data.classes import TEXT, Classes, ClassNames, Numbering, parsed_classes
from snn_deploy.data.labels import as_classes, class_indices, float_targets
from snn_deploy.data.preprocessing import EventBins, Preprocessing
from snn_deploy.data.scoring import Predict, predict_function
from snn_deploy.data.store import Chunk, Sound, Store, check_paired, picked, rebatched, remembered
from snn_deploy.data.values import BYTE, Values
from snn_deploy.engine.kernels.buffers import BufferPool
from snn_deploy.ir import Shape, Signal
from snn_deploy.ir.validity import check_steps
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import DeployError
from snn_deploy.reading import Evidence, Part

Numbers = float | Sequence[float] | np.ndarray

_SCAN_ELEMENTS = 2**22
MOST_BYTES_IN_MEMORY = 2**29
MOST_UNSIZED = 20_000  # samples looked at in data that does not tell its length
_VALUES_INSPECTED = 64  # samples, to tell events from signals and pixels from both
_LABELS_INSPECTED = 256  # to tell classes that are stored as floats from the targets of a regression


@dataclass(frozen=True)
class Batch:
    """`x` is float32 and sample-first, and belongs to the receiver. `y` is int64, or float32 targets."""

    x: np.ndarray
    y: np.ndarray | None


class Samples:
    """Data that can be read any number of times. `sample_shape` is as stored."""

    temporal = False  # whether axis 1 is known to be time
    classes: str | tuple[str, ...] | None = None  # as the user gave them
    predict: Predict | None = None
    class_names: ClassNames | None  # while they are not numbered, a label is a place among them
    _numbering: Numbering | None
    event_bins: EventBins | None = None
    time_axis = 1  # where a series has it, with the samples on axis 0
    divide_by: float | None = None  # once the user has said it, or it is settled
    in_raw_units = False  # the caller normalises them

    def __init__(
        self, store: Store, limit: int | None = None, mean: Numbers | None = None, std: Numbers | None = None
    ) -> None:
        _check_limit(limit)
        self._store, self._limit = store, limit
        self._set_statistics(mean, std)
        x, y = next(store.chunks(1), (np.empty(0), None))
        if x.size == 0:
            raise DeployError(f"{store.name} holds no samples")
        self.count = store.count if store.count is None else min(store.count, limit or store.count)
        self.labelled = y is not None
        self._float_labels = y is not None and y.dtype.kind == "f"
        self._label_shape = () if y is None else y.shape[1:]
        self.sample_shape: Shape = x.shape[1:]
        self.dtype = x.dtype.newbyteorder("=")
        self._values = cache(self._inspect)  # shared with its copies, so that a part is read as the whole is
        self.class_names, self._numbering = store.class_names, None
        # The limit is left out, as it must not change what the labels are.
        may_be_more = self._float_labels or prod(self._label_shape) > 1
        self.one_class_each = not may_be_more or self._over(store, _LABELS_INSPECTED)._has_classes()
        self.regression = self._float_labels and not self.one_class_each

    def batches(
        self, batch_size: int, *, temporal: bool, shape: Shape | None = None, outputs: int | None = None
    ) -> Iterator[Batch]:
        """The data after its `preprocessing`. `shape` is that of one sample, as the model takes it.

        For a model whose number of `outputs` is 1, float labels are targets even if they are whole.
        """
        if batch_size < 1:
            raise DeployError(f"the batch size must be at least 1, not {batch_size}")
        wanted = self._in_order(temporal) if shape is None else tuple(shape)
        if temporal and self.sample_shape:
            check_steps(self._steps_and_frame(temporal)[0][0])
        preprocessing = self.preprocessing(temporal=temporal, shape=shape)
        are_targets = self.regression or (self._float_labels and outputs == 1)
        typed = float_targets if are_targets else self._as_classes
        for text in self._store.warnings:
            warn(text)
        buffers = BufferPool()
        for index, (stored, y) in enumerate(rebatched(self._chunks(batch_size), batch_size)):
            x = _preprocessed(stored, preprocessing, buffers)
            if not _is_finite(x):
                sample = index * batch_size + np.argwhere(~np.isfinite(x))[0, 0]
                raise DeployError(f"sample {sample} of {self._store.name} holds NaN or infinite values")
            yield Batch(x.reshape(len(x), *wanted), None if y is None else typed(y, self._store.name))

    def preprocessing(self, *, temporal: bool, shape: Shape | None = None) -> Preprocessing:
        """What `batches` does to the stored values, given the same arguments."""
        transposed = self._needs_transposing(
            self._in_order(temporal) if shape is None else tuple(shape), temporal
        )
        _, frame = self._steps_and_frame(temporal)
        if transposed:
            frame = shapes.channels_first(frame)
        return Preprocessing(
            frame=frame,
            stored_as=self.dtype.name,
            event_bins=self.event_bins,
            time_axis=self.time_axis if temporal else 1,
            channels_moved_first=transposed,
            divisor=self.divide_by or self.usual_divisor(temporal),
            mean=_per_channel(self._mean, frame, "mean"),
            std=_per_channel(self._std, frame, "std"),
        )

    def scored_by(self, classes: Classes = None, predict: Predict | str | None = None) -> "Samples":
        """The same data, with what the user says of how a model's output meets its labels."""
        if classes is None and predict is None:
            return self
        other = copy(self)
        if predict is not None:
            other.predict = predict_function(predict)
        other._set_classes(classes)
        return other

    def names_for_training(self) -> Classes:
        """The `classes` by which other data gets the numbers that this has, if no model gives them."""
        names = self._store.class_names
        if names and self.classes is None:
            return names.for_training()
        return names.names if names and self.classes == TEXT else self.classes

    @property
    def sound(self) -> Sound | None:
        return self._store.sound

    def advised(self, message: str) -> str:
        """With how the file was read, for samples that the model does not take."""
        return self._store.advised(message)

    def usual_divisor(self, temporal: bool) -> int:
        if self.sound:
            return self.sound.full_scale
        return BYTE if self.dtype == np.uint8 and not temporal and not self.values.binary else 1

    def divided_by(self, divisor: float | None) -> "Samples":
        if divisor is None:
            return self
        if not (isfinite(divisor) and divisor > 0):
            raise DeployError(f"--divide-by must be a number above zero, not {divisor}")
        if self.divide_by not in (None, divisor):
            raise DeployError(f"{self._store.name} is divided by {self.divide_by:g} already, not {divisor:g}")
        other = copy(self)
        other.divide_by = divisor
        return other

    def with_time_on(self, axis: int) -> "Samples":
        other = copy(self)
        other.time_axis = axis
        return other

    @property
    def statistics(self) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The mean and the deviation, flat."""
        return self._mean, self._std

    def statistics_as_parts(self, source: Evidence = Evidence.GIVEN) -> dict[str, Any]:
        return {
            name: Part(None, Evidence.CONVENTION) if x is None else Part(tuple(x.tolist()), source)
            for name, x in (("mean", self._mean), ("std", self._std))
        }

    def unnormalised(self, for_good: bool = False) -> "Samples":
        """`for_good`, a network's file does not bring its own mean and deviation either."""
        other = copy(self)
        other._mean, other._std, other.in_raw_units = None, None, for_good
        return other

    def normalised(self, mean: Numbers | None, std: Numbers | None) -> "Samples":
        if self._mean is not None or self._std is not None:
            raise DeployError(f"{self._store.name} is normalised already; give mean and std in one place")
        other = copy(self)
        other._set_statistics(mean, std)
        return other

    def in_memory(self) -> "Samples":
        """For many passes: the same data, read only once if it is known to fit."""
        size = prod(self.sample_shape) * self.dtype.itemsize + prod(self._label_shape) * 8
        if self.count is None or self.count * size > MOST_BYTES_IN_MEMORY:
            return self
        other = copy(self)
        other._store = remembered(self._store, self._chunks(self._scan_size))
        return other

    def limited(self, limit: int | None) -> "Samples":
        """Its first `limit` samples."""
        if limit is None:
            return self
        _check_limit(limit)
        other = copy(self)
        other._limit = min(limit, self._limit or limit)
        other.count = self.count and min(self.count, limit)
        return other

    def unlimited(self) -> "Samples":
        """The same data without its limit. A loader may then never end."""
        return self._over(self._store)

    def spread(self, most: int) -> "Samples":
        """One sample from each of `most` equal stretches of the data, or all of them if there are no more.

        Data that does not tell its length counts as its first MOST_UNSIZED samples.
        """
        count = self.count
        if count is None:
            start = self._over(self._store, self._limit or max(most, MOST_UNSIZED))
            count = sum(len(x) for x, _ in start._chunks(self._scan_size))
        edges = np.arange(min(most, count) + 1) * count // min(most, count)
        # Not at a fixed stride, which could meet only one class of labels that take turns.
        indices = np.random.default_rng(0).integers(edges[:-1], edges[1:])
        return self._over(picked(self._store, indices, self._scan_size))

    def _set_classes(self, classes: Classes) -> None:
        if given := parsed_classes(classes):
            self.classes = given
            if names := self._store.class_names:
                self.class_names, self._numbering = None, names.numbering(given)

    def _set_statistics(self, mean: Numbers | None, std: Numbers | None) -> None:
        self._mean, self._std = _statistic(mean, "mean"), _statistic(std, "std")
        if self._std is not None and (self._std <= 0).any():
            raise DeployError("--std must be above zero")

    def _over(self, store: Store, limit: int | None = None) -> "Samples":
        """Another store, read with these settings."""
        other = copy(self)
        other._store, other._limit, other.count = store, limit, store.count
        return other

    @property
    def _scan_size(self) -> int:
        return max(1, _SCAN_ELEMENTS // prod(self.sample_shape))

    def likely_shapes(self, temporal: bool) -> list[Shape]:
        """The shapes of one sample that a model may take this data in, best first."""
        steps, frame = self._steps_and_frame(temporal)
        picture = self.dtype == np.uint8 and not temporal
        return [(*steps, *shape) for shape in shapes.likely_shapes(frame, picture)]

    @property
    def values(self) -> Values:
        """What the first samples hold, as they are stored."""
        return self._values()

    def _inspect(self) -> Values:
        size = min(_VALUES_INSPECTED, self._scan_size)
        chunks = (x for x, _ in rebatched(self._chunks(size), size))
        found = Values.of(next(chunks))
        # Blank samples, or a quiet start, do not show that all values are 0 or 1.
        for x in islice(chunks, _VALUES_INSPECTED if found.binary and self.dtype.kind in "iu" else 0):
            if x.max() > 1:
                return Values.of(x)
        return found

    def holds_counts(self, if_open: bool | None = None) -> bool:
        """Whether a series of these values is events. If they may be, `if_open` says, or it asks."""
        shifted = self._mean is not None and self._mean.any()
        if shifted or (self._std is not None and (self._std != 1).any()):
            return False
        if (divisor := self.divide_by) not in (None, 1):  # spikes may be stored as black and white pictures
            return all(((x == 0) | (x == divisor)).all() for x, _ in self._chunks(self._scan_size))
        if self.event_bins:
            return True
        if self.sound or self.values.signal is Signal.ANALOG:
            return False
        if self.dtype.kind == "f" and any((x != np.floor(x)).any() for x, _ in self._chunks(self._scan_size)):
            return False
        if self.values.signal is None and if_open is None:
            raise self.values.which_signal()
        return bool(self.values.signal or if_open)

    def _as_classes(self, y: np.ndarray, name: str) -> np.ndarray:
        classes = class_indices(y, name) if self.one_class_each else y.astype(np.int64)
        return np.array(self._numbering)[classes] if self._numbering else classes

    def _has_classes(self) -> bool:
        return all(y is None or as_classes(y) is not None for _, y in self._chunks(self._scan_size))

    def _in_order(self, temporal: bool) -> Shape:
        steps, frame = self._steps_and_frame(temporal)
        return (*steps, *frame)

    def _steps_and_frame(self, temporal: bool) -> tuple[Shape, Shape]:
        """The stored shape, cut after its time axis."""
        if not temporal:
            return (), self.sample_shape
        if not self.sample_shape:
            raise DeployError(f"{self._store.name} has one number a sample, and so no time axis")
        shape, axis = self.sample_shape, self.time_axis - 1
        return shape[axis : axis + 1], (*shape[:axis], *shape[axis + 1 :])

    def _needs_transposing(self, wanted: Shape, temporal: bool) -> bool:
        steps, frame = self._steps_and_frame(temporal)
        wanted_steps, wanted_frame = wanted[: len(steps)], wanted[len(steps) :]
        if wanted_steps == steps and shapes.can_reshape(frame, wanted_frame):
            return False
        if wanted_steps == steps and shapes.can_transpose(frame, wanted_frame):
            return True
        if temporal:
            cure = f"each sample needs {wanted[0]} steps on its first axis"
        elif self.sample_shape[1:] == wanted:
            cure = "if their first axis is time, add --temporal"
        else:
            cure = "store them in that shape"
        held = f"{self._store.name} holds samples of shape {self.sample_shape}"
        raise DeployError(self.advised(f"{held}, but the model takes {wanted}; {cure}"))

    def _chunks(self, size: int) -> Iterator[Chunk]:
        name, left = self._store.name, self._limit
        for x, y in self._store.chunks(min(size, left or size)):
            if x.shape[1:] != self.sample_shape:
                message = f"{name} holds samples of shapes {self.sample_shape} and {x.shape[1:]}"
                if x.shape[2:] == self.sample_shape[1:]:
                    message += "; pad or cut all to one length, or give the events with --sensor and --steps"
                raise DeployError(message)
            if (x.dtype == np.uint8) != (self.dtype == np.uint8) or (y is not None) != self.labelled:
                raise DeployError(f"the samples of {name} differ in their type, or only some have labels")
            check_paired(x, y, name)
            if y is not None and y.shape[1:] != self._label_shape:
                raise DeployError(f"{name} holds labels of shapes {self._label_shape} and {y.shape[1:]}")
            yield x[:left], None if y is None else y[:left]
            if left is not None:
                left -= len(x)
                if left <= 0:
                    return


def _check_limit(limit: int | None) -> None:
    if limit is not None and limit < 1:
        raise DeployError(f"the limit must be at least 1, not {limit}")


def _is_finite(x: np.ndarray) -> bool:
    """A sum is the quickest look, but it may overflow."""
    return bool(torch.from_numpy(x).sum().isfinite() or np.isfinite(x).all())


def _preprocessed(stored: np.ndarray, preprocessing: Preprocessing, buffers: BufferPool) -> np.ndarray:
    if preprocessing.time_axis != 1:
        stored = np.moveaxis(stored, preprocessing.time_axis, 1)
    if preprocessing.channels_moved_first:
        stored = np.moveaxis(stored, -1, -3)
    has_mean = preprocessing.mean is not None
    with np.errstate(over="ignore", invalid="ignore"):  # the caller names the sample that is not finite
        # float32 would lose the digits that are left once a large mean is taken off.
        x = buffers.array(
            stored.shape, np.promote_types(stored.dtype if has_mean else np.float32, np.float32)
        )
        x[...] = stored
        if preprocessing.divisor != 1:
            x /= preprocessing.divisor
        if preprocessing.mean is not None:
            x -= preprocessing.mean.astype(x.dtype)
        if preprocessing.std is not None:
            x /= preprocessing.std.astype(x.dtype)
        return x.astype(np.float32, copy=False)


def _statistic(values: Numbers | None, flag: str) -> np.ndarray | None:
    if values is None:
        return None
    try:
        array = np.asarray(values, np.float64).ravel()
    except (TypeError, ValueError):
        array = np.empty(0)
    if not array.size or not np.isfinite(array).all():
        raise DeployError(f"--{flag} must be one finite number, or one for each channel")
    return array


def _per_channel(values: np.ndarray | None, frame: Shape, flag: str) -> np.ndarray | None:
    """Shaped to broadcast along the frame's first axis or, failing that, its last."""
    if values is None:
        return None
    if len(values) == 1 or frame[:1] == values.shape:
        return values.reshape(-1, *[1] * (len(frame) - 1))
    if frame[-1:] == values.shape:
        return values
    raise DeployError(
        f"--{flag} has {len(values)} values, but samples have shape {frame}; give one a channel"
    )
