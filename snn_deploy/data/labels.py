"""Class labels, and the float targets of a regression."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache

import numpy as np

from snn_deploy.data.store import Chunk, Store
from snn_deploy.ir import Shape
from snn_deploy.messages.errors import DeployError

_AS_FLOATS = "Targets of a regression must be stored as floats"
_LABELS_A_READ = 256


def check_labels(y: np.ndarray, classes: int) -> None:
    if (outside := y[(y < 0) | (y >= classes)]).size:
        cure = f"labels must be from 0 to {classes - 1}"
        if classes == 1:
            cure += f". {_AS_FLOATS}"
        raise DeployError(f"the data has label {outside[0]}, but the model has {classes} classes; {cure}")


def as_classes(y: np.ndarray) -> np.ndarray | None:
    """From whole numbers, a column of them or one-hot rows; None for anything else."""
    if y.ndim == 2 and y.shape[1] == 1:
        y = y[:, 0]
    elif _is_one_hot(y):
        y = y.argmax(axis=1)
    with np.errstate(invalid="ignore"):
        indices = y.astype(np.int64)
    return indices if y.ndim == 1 and (indices == y).all() else None


def _is_one_hot(y: np.ndarray) -> bool:
    return bool(y.ndim == 2 and y.size and np.isin(y, (0, 1)).all() and (y.sum(axis=1) == 1).all())


def class_indices(y: np.ndarray, name: str) -> np.ndarray:
    if (indices := as_classes(y)) is not None:
        return indices
    if y.size == len(y):
        raise DeployError(f"the labels of {name} must be whole numbers, as its first ones are")
    cure = "Its first labels are one-hot rows" if y.dtype.kind == "f" else _AS_FLOATS
    raise DeployError(f"the labels of {name} have shape {y.shape}; give one class number a sample. {cure}")


def float_targets(y: np.ndarray, name: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        targets = y.astype(np.float32)
    if not np.isfinite(targets).all():
        raise DeployError(f"the targets of {name} hold NaN or infinite values")
    return targets


def fitted_targets(y: np.ndarray, shapes: Sequence[Shape]) -> np.ndarray:
    """`y` in the first of the model's `shapes` that it has, axes of length 1 apart."""
    for shape in shapes:
        if [n for n in shape if n != 1] == [n for n in y.shape[1:] if n != 1]:
            return y.reshape(len(y), *shape)
    cure = "class labels must be whole numbers" if y.size == len(y) else "store them in that shape"
    raise DeployError(
        f"the data has float targets of shape {y.shape[1:]} a sample, but the model gives {shapes[0]}; {cure}"
    )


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

    return replace(store, chunks=chunks, at=at if store.at else None)
