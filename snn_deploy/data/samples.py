"""Checked, normalised batches from a store."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from math import prod

import numpy as np

from snn_deploy.data import shapes
from snn_deploy.data.classes import TEXT, Classes, ClassNames, Numbering, parsed_classes
from snn_deploy.data.labels import as_classes, class_indices, float_targets
from snn_deploy.data.preprocessing import Preprocessing
from snn_deploy.data.scoring import Predict, predict_function
from snn_deploy.data.store import Chunk, Store, check_paired, picked, rebatched, remembered
from snn_deploy.ir import Shape
from snn_deploy.ir.validity import check_steps
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import DeployError

Numbers = float | Sequence[float] | np.ndarray

_SCAN_ELEMENTS = 2**22
MOST_BYTES_IN_MEMORY = 2**29
MOST_UNSIZED = 20_000  # samples looked at in data that does not tell its length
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

    def __init__(
        self, store: Store, limit: int | None = None, mean: Numbers | None = None, std: Numbers | None = None
    ) -> None:
        if limit is not None and limit < 1:
            raise DeployError(f"the limit must be at least 1, not {limit}")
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
        wanted = self.sample_shape if shape is None else tuple(shape)
        if temporal and self.sample_shape:
            check_steps(self.sample_shape[0])
        preprocessing = self.preprocessing(temporal=temporal, shape=shape)
        are_targets = self.regression or (self._float_labels and outputs == 1)
        typed = float_targets if are_targets else self._as_classes
        may_be_unscaled = not temporal and self.dtype != np.uint8 and self._std is None
        for text in self._store.warnings:
            warn(text)
        for index, (stored, y) in enumerate(rebatched(self._chunks(batch_size), batch_size)):
            if index == 0 and may_be_unscaled:
                self._warn_of_pixels(stored)
            x = _preprocessed(stored, preprocessing)
            if not np.isfinite(x).all():
                sample = index * batch_size + np.argwhere(~np.isfinite(x))[0, 0]
                raise DeployError(f"sample {sample} of {self._store.name} holds NaN or infinite values")
            yield Batch(x.reshape(len(x), *wanted), None if y is None else typed(y, self._store.name))

    def preprocessing(self, *, temporal: bool, shape: Shape | None = None) -> Preprocessing:
        """What `batches` does to the stored values, given the same arguments."""
        transposed = self._needs_transposing(self.sample_shape if shape is None else tuple(shape), temporal)
        _, frame = self._steps_and_frame(temporal)
        if transposed:
            frame = shapes.channels_first(frame)
        return Preprocessing(
            frame=frame,
            channels_moved_first=transposed,
            divisor=255 if self.dtype == np.uint8 and not temporal else 1,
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

    def holds_counts(self) -> bool:
        """Whether the values are event counts: not normalised, and integers, or whole floats from 0 up."""
        if self._mean is not None and self._mean.any():
            return False
        if self._std is not None and (self._std != 1).any():
            return False
        chunks = self._chunks(self._scan_size)
        return self.dtype.kind != "f" or all(((x >= 0) & (x == np.floor(x))).all() for x, _ in chunks)

    def _as_classes(self, y: np.ndarray, name: str) -> np.ndarray:
        classes = class_indices(y, name) if self.one_class_each else y.astype(np.int64)
        return np.array(self._numbering)[classes] if self._numbering else classes

    def _has_classes(self) -> bool:
        return all(y is None or as_classes(y) is not None for _, y in self._chunks(self._scan_size))

    def _warn_of_pixels(self, x: np.ndarray) -> None:
        """Pixels that were saved in a wider type score badly, and nothing else would say why."""
        if x.min() >= 0 and 128 <= x.max() <= 255 and (x == np.floor(x)).all():
            warn(
                f"{self._store.name} holds whole numbers from 0 to 255 as {self.dtype}, and only uint8 is "
                "divided by 255. If the model takes pixels from 0 to 1, store them as uint8 "
                "or give --std 255."
            )

    def _steps_and_frame(self, temporal: bool) -> tuple[Shape, Shape]:
        """The stored shape, cut after its time axis."""
        if not temporal:
            return (), self.sample_shape
        if not self.sample_shape:
            raise DeployError(f"{self._store.name} has one number a sample, and so no time axis")
        return self.sample_shape[:1], self.sample_shape[1:]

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
        raise DeployError(
            f"{self._store.name} holds samples of shape {self.sample_shape}, "
            f"but the model takes {wanted}; {cure}"
        )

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


def _preprocessed(stored: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
    if preprocessing.channels_moved_first:
        stored = np.moveaxis(stored, -1, -3)
    with np.errstate(over="ignore", invalid="ignore"):  # the caller names the sample that is not finite
        x = stored.astype(np.float32, "C")
        if preprocessing.divisor != 1:
            x /= preprocessing.divisor
        if preprocessing.mean is not None:
            x -= preprocessing.mean
        if preprocessing.std is not None:
            x /= preprocessing.std
    return x


def _statistic(values: Numbers | None, flag: str) -> np.ndarray | None:
    if values is None:
        return None
    try:
        array = np.asarray(values, np.float32).ravel()
    except (TypeError, ValueError):
        array = np.empty(0, np.float32)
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
