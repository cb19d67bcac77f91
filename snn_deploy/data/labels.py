"""Class labels, and the float targets of a regression."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from snn_deploy.data.store import Chunk, Store
from snn_deploy.messages.errors import DeployError

_LABELS_A_READ = 256


def check_labels(y: np.ndarray, classes: int) -> None:
    if (outside := y[(y < 0) | (y >= classes)]).size:
        cure = f"labels must be from 0 to {classes - 1}"
        if classes == 1:
            cure += ". Store a regression's targets as floats, or make class scores with --predict"
        raise DeployError(f"the data has label {outside[0]}, but the model has {classes} classes; {cure}")


def as_classes(y: np.ndarray) -> np.ndarray | None:
    """From whole numbers, a column of them or one-hot rows; None for anything else."""
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif y.ndim == 2 and is_one_hot(y, 1):
        y = y.argmax(axis=1)
    with np.errstate(invalid="ignore"):
        indices = y.astype(np.int64)
    return indices if y.ndim == 1 and (indices == y).all() else None


def is_one_hot(y: np.ndarray, axis: int) -> bool:
    return bool(y.size and y.shape[axis] > 1 and np.isin(y, (0, 1)).all() and (y.sum(axis) == 1).all())


def class_indices(y: np.ndarray, name: str) -> np.ndarray:
    if (indices := as_classes(y)) is not None:
        return indices
    if y.size == len(y):
        raise DeployError(f"the labels of {name} must be whole numbers, as its first ones are")
    raise DeployError(f"the labels of {name} must be one-hot rows, as its first ones are")


def float_targets(y: np.ndarray, name: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        targets = y.astype(np.float32)
    if not np.isfinite(targets).all():
        raise DeployError(f"the targets of {name} hold NaN or infinite values")
    return targets


def with_labels(store: Store, labels: Store) -> Store:
    """The samples of `store`, with the values of `labels` as their labels."""
    if store.count not in (None, labels.count):
        raise DeployError(f"{store.name} has {store.count:,} samples but {labels.count:,} labels")

    def parts() -> Iterator[np.ndarray]:
        return (values for values, _ in labels.chunks(_LABELS_A_READ))

    def chunks(size: int) -> Iterator[Chunk]:
        # Labels are read in step with the samples, as the targets of a regression can be as large as those.
        coming, held = parts(), list[np.ndarray]()
        for x, _ in store.chunks(size):
            while sum(map(len, held)) < len(x) and (part := next(coming, None)) is not None:
                held.append(part)
            y = held[0] if len(held) == 1 else np.concatenate(held or [np.empty(0)])
            yield x, y[: len(x)]
            held = [y[len(x) :]]

    whole = cache(lambda: np.concatenate(list(parts())))

    def at(index: int) -> Chunk:
        assert store.at
        return store.at(index)[0], whole()[index : index + 1]

    return replace(store, chunks=chunks, at=at if store.at else None, class_names=labels.class_names)
