"""Class labels, and the float targets of a regression."""

import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import numpy as np

from snn_deploy.data.classes import ClassNames
from snn_deploy.data.store import Chunk, Store, array_store, check_numeric
from snn_deploy.messages.errors import DeployError

MOST_NUMBERED_CLASSES = 10**5
_LABELS_A_READ = 256


def check_labels(y: np.ndarray, classes: int) -> None:
    if (outside := y[(y < 0) | (y >= classes)]).size:
        cure = f"labels must be from 0 to {classes - 1}"
        if classes == 1:
            cure += ". Store a regression's targets as floats, or make class scores with --predict"
            cure += ". If the model returns more than this, --output picks another part"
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


def is_text(dtype: np.dtype) -> bool:
    return dtype.kind in "US"


def label_store(
    values: np.ndarray, name: str, counts_from_one: bool = False, rows: np.ndarray | None = None
) -> Store:
    """Those at `rows`, if given. The others still show which classes there are."""
    numbered, names = _numbered(values, name, counts_from_one)
    return replace(array_store(numbered if rows is None else numbered[rows], name), class_names=names)


def _numbered(values: np.ndarray, name: str, counts_from_one: bool) -> tuple[np.ndarray, ClassNames | None]:
    """Text names its classes. So do numbers that may not count from 0, as 1, 2, 3 and -1, 1."""
    if values.dtype.kind in "buif":
        classes = as_classes(values) if values.size == len(values) > 0 else None
        if classes is None:
            return values, None
        lowest, kinds = classes.min(), set(np.unique(classes).tolist())
        lacks_zero = lowest == 1 or (counts_from_one and lowest > 1) or kinds == {-1, 1}
        if not lacks_zero or classes.max() > MOST_NUMBERED_CLASSES:
            return classes.astype(float), None  # as floats, they may be a regression's targets
        values = classes
    if values.dtype.names:
        check_numeric(values.dtype, name)
    if values.size == len(values):
        values = values.ravel()
    texts = [_as_name(value) for value in values.ravel().tolist()]
    names = tuple(sorted(set(texts)))
    _check_names(names, name)
    places = {text: place for place, text in enumerate(names)}
    numbered = np.array([places[text] for text in texts], np.int64).reshape(values.shape)
    return numbered, ClassNames(name, names, names)


def _as_name(value: object) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return unicodedata.normalize("NFKC", text).strip()


def _check_names(names: tuple[str, ...], where: str) -> None:
    """A slip of typing would be a class of its own, and move the numbers of those behind it."""
    seen: dict[str, str] = {}
    for name in names:
        if not name or "\ufffd" in name:
            raise DeployError(
                f"{where} has a label that is empty or not UTF-8 text, {name!r}; save it in UTF-8"
            )
        twin = seen.setdefault(name.casefold().rstrip("."), name)
        if twin != name and max(len(twin), len(name)) > 1:  # a and A may be two letters
            raise DeployError(
                f"{where} has the labels {twin!r} and {name!r}; if they are one class, spell them alike"
            )


def check_count(store: Store, labels: int | None) -> None:
    if store.count not in (None, labels):
        raise DeployError(store.advised(f"{store.name} has {store.count:,} samples but {labels:,} labels"))


def with_labels(store: Store, labels: Store) -> Store:
    """The samples of `store`, with the values of `labels` as their labels."""
    check_count(store, labels.count)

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
