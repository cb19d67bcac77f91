"""Random access to data that can only be read in order, and that may be larger than memory."""

import tempfile
from math import inf, prod

import numpy as np
import torch
from torch import Tensor

from snn_deploy.data import Samples
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.progress import track

VALUES_A_READ = 2**22


class SampleCache:
    """Labelled samples, decoded once into a nameless temporary file that is mapped into memory."""

    def __init__(self, samples: Samples, shape: tuple[int, ...], temporal: bool) -> None:
        if not samples.labelled:
            raise DeployError("the data has no labels; store them as y, or give --labels")
        if samples.regression:
            raise DeployError("the data has float targets, but train fits only classes; give whole numbers")
        if not samples.one_class_each:
            raise DeployError("the data has several labels a sample, but train fits one class for each")
        batches = samples.batches(max(1, VALUES_A_READ // prod(shape)), temporal=temporal, shape=shape)
        labels = []
        self.lowest, self.highest = inf, -inf
        try:
            with tempfile.TemporaryFile() as file:
                for batch in track(batches, "reading the data"):
                    assert batch.y is not None
                    file.write(batch.x.data)
                    labels.append(batch.y)
                    self.lowest = min(self.lowest, float(batch.x.min()))
                    self.highest = max(self.highest, float(batch.x.max()))
                file.flush()
                self._x = np.memmap(file, np.float32, "r").reshape(-1, *shape)
        except OSError as error:
            raise DeployError(
                f"cannot keep the decoded data in {tempfile.gettempdir()}: {error.strerror}; "
                "set TMPDIR to a disk with room for 4 bytes a value"
            ) from error
        self.labels = np.concatenate(labels)

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, indices: Tensor) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(self._x[indices.numpy()]), torch.from_numpy(self.labels[indices.numpy()])
