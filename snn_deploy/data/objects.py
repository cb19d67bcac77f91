"""Data that is already in Python: arrays, tensors, a Dataset or a DataLoader."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import replace
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from snn_deploy.data.labels import label_store, with_labels
from snn_deploy.data.store import Chunk, Store, as_array, choose_keys
from snn_deploy.files.user_code import running
from snn_deploy.messages.errors import DeployError

_ARRAYS = (np.ndarray, torch.Tensor)
_END = object()


def open_object(source: Any, name: str) -> Store:
    if type(source) is TensorDataset:
        source = source.tensors
    if isinstance(source, _ARRAYS):
        return _array_store(source, name)
    if isinstance(source, Mapping) or _is_pair(source):
        x, y = _split(source, name)
        store = _array_store(x, name)
        if y is None:
            return store
        return with_labels(store, text_labels(y, name) or _array_store(y, f"the labels of {name}"))
    if isinstance(source, DataLoader):
        return _loader(source, name)
    if isinstance(source, IterableDataset):
        return _streamed(name, None, lambda: source, batched=False)
    if hasattr(source, "__getitem__") and hasattr(source, "__len__"):
        with running(f"read {name}"):
            count = len(source)
        return _dataset(name, count, source)
    raise DeployError(
        f"{name} is a {type(source).__name__}; give an array, a tensor, (x, y), a Dataset or a DataLoader"
    )


def text_labels(source: Any, name: str) -> Store | None:
    is_listed = isinstance(source, list | tuple) or getattr(source, "ndim", None) == 1
    if is_listed and isinstance(next(iter(source), None), str | bytes):
        return label_store(np.array(list(source), object), name)
    return None


def _is_pair(source: Any) -> bool:
    """Tells (x, y) from a list of two samples."""
    if not isinstance(source, tuple | list) or not source or not isinstance(source[0], _ARRAYS):
        return False
    if isinstance(source, tuple):
        return len(source) <= 2
    return len(source) == 2 and source[0].shape != getattr(source[1], "shape", None)


def _split(item: Any, name: str) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        x, y = choose_keys(item.keys(), name)
        return item[x], None if y is None else item[y]
    if isinstance(item, tuple | list) and item and not np.isscalar(item[0]):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _array_store(values: Any, name: str) -> Store:
    values = values if isinstance(values, _ARRAYS) else as_array(values, name)
    if values.ndim == 0:
        raise DeployError(f"{name} is a single number; it needs a sample axis")

    def chunks(size: int) -> Iterator[Chunk]:
        for start in range(0, len(values), size):
            yield as_array(values[start : start + size], name), None

    return Store(name, len(values), chunks)


def _loader(loader: DataLoader, name: str) -> Store:
    """A `collate_fn` of the user's may put time first, as Tonic's can."""
    batched = loader.batch_sampler is not None
    store = _streamed(name, _count(loader), lambda: loader, batched)
    if not batched or loader.collate_fn is default_collate:
        return store
    axis, labels_axis = _sample_axes(loader, name)
    if axis == 1:

        def swapped(size: int) -> Iterator[Chunk]:
            for x, y in store.chunks(size):
                yield x.swapaxes(0, 1), y.swapaxes(0, 1) if labels_axis == 1 and y is not None else y

        text = f"{name} gives time-first batches, [T, B, ...]; axis 1 was read as the samples."
        return replace(store, chunks=swapped, warnings=(text,))
    if axis is None and _has_second_axis(store, loader.batch_size):
        raise DeployError(
            f"{name} may give time-first batches, as axis 1 has the batch's size, and its collate_fn "
            "does not show it; give its dataset, or a sample-first loader with another batch size"
        )
    return store


def _has_second_axis(store: Store, size: int | None) -> bool:
    """Whether axis 1 of the first chunk has that size."""
    return any(x.shape[1:2] == (size,) for x, _ in islice(store.chunks(1), 1))


def _sample_axes(loader: DataLoader, name: str) -> list[int | None]:
    """The axes of x and y that grow when the loader's `collate_fn` gets one more sample, where that shows."""
    data: Any = loader.dataset

    def collated() -> Iterator[Any]:
        item = next(iter(data)) if isinstance(data, IterableDataset) else data[0]
        return (loader.collate_fn([deepcopy(item) for _ in range(size)]) for size in (2, 3))

    def grown(two: Any, three: Any) -> int | None:
        sizes = list(zip(np.shape(two), np.shape(three), strict=False))
        return sizes.index((2, 3)) if (2, 3) in sizes else None

    try:
        return list(map(grown, *(_split(batch, name) for batch in repeatably(collated, name))))
    except (DeployError, ValueError):  # it may take only batches of the loader's own size
        return [None, None]


def _count(loader: DataLoader) -> int | None:
    if isinstance(loader.dataset, IterableDataset) or loader.batch_size is None:
        return None
    try:
        return min(len(loader.sampler), len(loader) * loader.batch_size)  # type: ignore[arg-type]
    except TypeError:
        return None


def _streamed(name: str, count: int | None, items: Callable[[], Iterable[Any]], batched: bool) -> Store:
    def array(values: Any) -> np.ndarray:
        found = as_array(values, name)
        return np.atleast_1d(found) if batched else found[None].copy()  # a Dataset may reuse its buffer

    def chunks(size: int) -> Iterator[Chunk]:
        for item in repeatably(items, name):
            x, y = _split(item, name)
            yield array(x), None if y is None else array(y)

    return Store(name, count, chunks)


def _dataset(name: str, count: int, source: Any) -> Store:
    def part(indices: Iterable[int]) -> Store:
        return _streamed(name, count, lambda: map(source.__getitem__, indices), batched=False)

    return Store(name, count, part(range(count)).chunks, lambda index: next(part([index]).chunks(1)))


def repeatably(items: Callable[[], Iterable[Any]], name: str) -> Iterator[Any]:
    """Iterate on a random state of our own, so that a shuffled loader gives every pass and rank one order."""
    state, iterator = torch.Generator().manual_seed(0).get_state(), None
    while True:
        with running(f"read {name}"), torch.random.fork_rng(devices=[]):
            torch.set_rng_state(state)
            iterator = iter(items()) if iterator is None else iterator
            item = next(iterator, _END)
            state = torch.get_rng_state()
        if item is _END:
            return
        yield item
