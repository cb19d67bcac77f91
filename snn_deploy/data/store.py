"""What every form of data is reduced to: a way to read it from the start, in chunks."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import zip_longest

import numpy as np
import torch

from snn_deploy.data.classes import ClassNames
from snn_deploy.messages.errors import DeployError

Chunk = tuple[np.ndarray, np.ndarray | None]  # samples and their labels, as they are stored

AS_EVENTS = "for event recordings give --sensor and --steps, or use snn_deploy.Events"

_SAMPLE_KEYS = ("x", "data", "images", "image", "img", "inputs", "input", "frames", "spikes", "x_test")
EVENT_LABEL_KEYS = ("labels", "label", "targets", "target", "y_test")  # beside x and t, y is a coordinate
LABEL_KEYS = ("y", *EVENT_LABEL_KEYS)


@dataclass(frozen=True)
class Sound:
    """`rate` is in hertz. The stored values divided by `full_scale` lie from -1 to 1."""

    rate: int
    full_scale: int

    def __str__(self) -> str:
        return f"{self.rate:,} Hz and a full scale of {self.full_scale:,}"


@dataclass(frozen=True)
class Store:
    """`chunks(size)` reads all the data, in chunks of about that size or of any other.

    `at(index)` gives a chunk of that one sample, where this is cheaper than reading up to it.
    With `class_names`, a label is a place among them. `keys` are the samples' names, by which a table of
    labels finds them. `columns` are a table's names for the inputs. `advice` says how a file was read,
    for the message if the samples do not fit.
    """

    name: str
    count: int | None
    chunks: Callable[[int], Iterator[Chunk]]
    at: Callable[[int], Chunk] | None = None
    warnings: tuple[str, ...] = ()
    class_names: ClassNames | None = None
    keys: tuple[str, ...] | None = None
    sound: Sound | None = None
    columns: tuple[str, ...] = ()
    advice: str = ""

    def check_like(self, other: "Store") -> None:
        if self.sound != other.sound:
            raise DeployError(
                f"{self.name} has {self.sound or 'no sound'}, but {other.name} has "
                f"{other.sound or 'no sound'}; convert all to what the model was trained on"
            )
        if self.columns and other.columns and self.columns != other.columns:
            pairs = zip_longest(self.columns, other.columns, fillvalue="none")
            own, others = next(pair for pair in pairs if pair[0] != pair[1])
            raise DeployError(
                f"{self.name} has the column {own} where {other.name} has {others}; "
                "name the inputs in the model's order, by adding :x=FIRST,SECOND,... to the data's name"
            )

    def advised(self, message: str) -> str:
        return f"{message.removesuffix('.')}. {self.advice}" if self.advice else message


def array_store(x: np.ndarray, name: str) -> Store:
    check_numeric(x.dtype, name)

    def chunks(size: int) -> Iterator[Chunk]:
        return ((x[start : start + size], None) for start in range(0, len(x), size))

    return Store(name, len(x), chunks)


def indexed(name: str, count: int, at: Callable[[int], Chunk], warnings: tuple[str, ...] = ()) -> Store:
    return Store(name, count, lambda _: map(at, range(count)), at, warnings)


def picked(store: Store, indices: np.ndarray, scan: int) -> Store:
    """The samples at the rising `indices`. Without `at`, those between are read too, `scan` at a time."""
    if (at := store.at) is not None:
        return indexed(store.name, len(indices), lambda index: at(int(indices[index])), store.warnings)

    def chunks(_: int) -> Iterator[Chunk]:
        done = 0
        for x, y in store.chunks(scan):
            check_paired(x, y, store.name)
            first, last = np.searchsorted(indices, (done, done + len(x)))
            if (rows := indices[first:last] - done).size:
                yield x[rows], None if y is None else y[rows]
            done += len(x)
            if last == len(indices):
                return

    return Store(store.name, len(indices), chunks, warnings=store.warnings)


def remembered(store: Store, start: Iterable[Chunk]) -> Store:
    """The same data. Its first chunks, `start`, are kept, and the source is read only by who goes on."""
    kept = [(x.copy(), None if y is None else y.copy()) for x, y in start]  # a loader may reuse its buffers
    held = sum(len(x) for x, _ in kept)

    def chunks(size: int) -> Iterator[Chunk]:
        yield from rebatched(kept, size)
        if held == store.count:
            return
        skip = held
        for x, y in store.chunks(size):
            if skip < len(x):
                yield x[skip:], None if y is None else y[skip:]
            skip = max(skip - len(x), 0)

    return replace(store, chunks=chunks, at=None if held == store.count else store.at)


def check_paired(x: np.ndarray, y: np.ndarray | None, name: str) -> None:
    if y is not None and y.shape[:1] != x.shape[:1]:
        raise DeployError(
            f"{name} gives samples of shape {x.shape} with labels of shape {y.shape}; "
            "both must have the sample axis first"
        )


def as_array(values: object, name: str) -> np.ndarray:
    if isinstance(values, torch.Tensor):
        tensor = values.detach().cpu().to_dense()
        values = (tensor.float() if tensor.dtype is torch.bfloat16 else tensor).numpy()
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise DeployError(f"{name} holds samples of different shapes") from error
    check_numeric(array.dtype, name)
    return array


def check_numeric(dtype: np.dtype, name: str) -> None:
    if dtype.names:
        raise DeployError(f"{name} holds rows of {', '.join(dtype.names)}; {AS_EVENTS}")
    if dtype.kind not in "buif":
        raise DeployError(f"{name} holds values of type {dtype}; it must hold real numbers")


def choose_keys(keys: Collection[str], name: str, other_cure: str = "") -> tuple[str, str | None]:
    """Which of several named arrays are the samples, and which the labels."""
    by_lower = {str(key).lower(): key for key in keys}
    x = next((by_lower[key] for key in _SAMPLE_KEYS if key in by_lower), None)
    y = next((by_lower[key] for key in LABEL_KEYS if key in by_lower), None)
    if x is None and len(keys) == 1:
        return next(iter(keys)), None
    holds_both_splits = str(x).lower() == "x_test" and "x_train" in by_lower
    if x is None or holds_both_splits:
        held = ", ".join(map(str, keys)) or "nothing"
        raise DeployError(f"{name} holds {held}; save the samples as x and the labels as y{other_cure}")
    if {"x", "t", "p"} <= by_lower.keys():
        raise DeployError(f"{name} holds the columns x, t and p; {AS_EVENTS}")
    return x, y


def rebatched(chunks: Iterable[Chunk], size: int) -> Iterator[Chunk]:
    """The same samples in chunks of `size`, and a last one with the rest."""
    waiting: list[Chunk] = []
    held = 0
    for x, y in chunks:
        start = 0
        while start < len(x):
            part = slice(start, start + size - held)
            waiting.append((x[part], None if y is None else y[part]))
            held, start = held + len(waiting[-1][0]), part.stop
            if held == size:
                yield _joined(waiting)
                waiting, held = [], 0
    if waiting:
        yield _joined(waiting)


def _joined(chunks: list[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    labels = [y for _, y in chunks if y is not None]
    return np.concatenate([x for x, _ in chunks]), np.concatenate(labels) if labels else None
