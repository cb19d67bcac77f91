"""Random access to data that can only be read in order, and that may be larger than memory."""

import tempfile
import weakref
import zlib
from collections.abc import Iterable
from math import inf, prod

import numpy as np
import torch
from torch import Tensor

from snn_deploy.data import Batch, Samples
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.progress import track

VALUES_A_READ = 2**22


class SampleCache:
    """Samples and any labels, decoded once into a nameless temporary file.

    It is read, not mapped: the pages of a mapped file would count as the process's memory.
    """

    def __init__(self, batches: Iterable[Batch]) -> None:
        self.lowest, self.highest, self.checksum, self._count = inf, -inf, 0, 0
        try:
            self._file = tempfile.TemporaryFile()  # noqa: SIM115 (it lasts as long as the cache)
            weakref.finalize(self, self._file.close)
            for batch in track(batches, "reading the data"):
                self._append({"x": batch.x} if batch.y is None else {"x": batch.x, "y": batch.y})
            self._file.flush()
        except OSError as error:
            raise DeployError(
                f"cannot keep the decoded data in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a disk with room for 4 bytes a value"
            ) from error

    def _append(self, arrays: dict[str, np.ndarray]) -> None:
        self._row = np.dtype([(name, values.dtype, values.shape[1:]) for name, values in arrays.items()])
        rows = np.empty(len(arrays["x"]), self._row)
        for name, values in arrays.items():
            rows[name] = values
        self._file.write(content := rows.view(np.uint8).data)
        self.checksum = zlib.crc32(content, self.checksum)
        self.lowest = min(self.lowest, float(arrays["x"].min()))
        self.highest = max(self.highest, float(arrays["x"].max()))
        self._count += len(rows)

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, indices: Tensor) -> tuple[Tensor, ...]:
        rows = np.empty(len(indices), self._row)
        for place, index in zip(rows.view(np.uint8).reshape(len(rows), -1), indices.tolist(), strict=True):
            self._file.seek(index * self._row.itemsize)
            self._file.readinto(place.data)
        return tuple(torch.from_numpy(rows[name].copy()) for name in self._row.names or ())


class ClassifiedSamples(SampleCache):
    """Samples of `shape` with one class each, which are also in `labels`."""

    def __init__(self, samples: Samples, shape: tuple[int, ...], temporal: bool) -> None:
        if not samples.labelled:
            raise DeployError("the data has no labels; store them as y, or give --labels")
        if samples.regression:
            raise DeployError("the data has float targets, but train fits only classes; give whole numbers")
        if not samples.one_class_each:
            raise DeployError("the data has several labels a sample, but train fits one class for each")
        self._labels: list[np.ndarray] = []
        super().__init__(samples.batches(samples_a_read(shape), temporal=temporal, shape=shape))
        self.labels = np.concatenate(self._labels)

    def _append(self, arrays: dict[str, np.ndarray]) -> None:
        super()._append(arrays)
        self._labels.append(arrays["y"])


def samples_a_read(shape: tuple[int, ...]) -> int:
    return max(1, VALUES_A_READ // prod(shape))
