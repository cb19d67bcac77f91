"""Class labels."""

from collections.abc import Iterator

import numpy as np

from snn_deploy.data.store import Chunk, Store
from snn_deploy.errors import DeployError


def check_labels(y: np.ndarray, classes: int) -> None:
    if (outside := y[(y < 0) | (y >= classes)]).size:
        raise DeployError(
            f"the data has label {outside[0]}, but the model has {classes} classes; "
            f"labels must be from 0 to {classes - 1}"
        )


def class_indices(y: np.ndarray, name: str) -> np.ndarray:
    """From whole numbers, a column of them or one-hot rows."""
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and y.size and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all():
        y = y.argmax(axis=1)
    if y.ndim != 1:
        raise DeployError(f"the labels of {name} have shape {y.shape}; give one class number a sample")
    with np.errstate(invalid="ignore"):
        indices = y.astype(np.int64)
    if (wrong := y[indices != y]).size:
        raise DeployError(f"the labels of {name} must be whole numbers, not {wrong[0]}")
    return indices


def with_labels(store: Store, labels: Store) -> Store:
    """The samples of `store`, with the values of `labels` as their labels."""
    if store.count not in (None, labels.count):
        raise DeployError(f"{store.name} has {store.count:,} samples but {labels.count:,} labels")

    def chunks(size: int) -> Iterator[Chunk]:
        parts = (class_indices(values, store.name) for values, _ in labels.chunks(4096))
        y = np.concatenate([np.empty(0, np.int64), *parts])
        done = 0
        for x, _ in store.chunks(size):
            yield x, y[done : done + len(x)]
            done += len(x)

    return Store(store.name, store.count, chunks)
