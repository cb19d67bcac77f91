"""What a file was found to hold, and several files as one store."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from snn_deploy.data.arrays import MAX_SAMPLE_BYTES
from snn_deploy.data.labels import check_count, label_store, with_labels
from snn_deploy.data.selection import FileSelection
from snn_deploy.data.store import Chunk, Store, array_store
from snn_deploy.messages.errors import DeployError


@dataclass(frozen=True)
class Contents:
    """`labels` may be text. They are numbered once those of all the files are known.

    Their classes may start at any number if the program that wrote them `counts_from_one`.
    """

    samples: Store
    labels: np.ndarray | None = None
    counts_from_one: bool = False


def joined(name: str, parts: Sequence[Contents], labelled: bool) -> Store:
    """One after another, and if they are to be `labelled`, with any labels that they have."""
    stores = [part.samples for part in parts]
    store = stores[0] if len(stores) == 1 else _chained(name, stores)
    if not labelled or all(part.labels is None for part in parts):
        return store
    for part in parts:
        if part.labels is not None:
            check_count(part.samples, len(part.labels))
    labels = all_labels({part.samples.name: part.labels for part in parts})
    return with_labels(store, label_store(labels, name, parts[0].counts_from_one))


def all_labels(by_file: Mapping[str, np.ndarray | None]) -> np.ndarray:
    found = {name: labels for name, labels in by_file.items() if labels is not None}
    first = next(iter(found))
    for name, labels in by_file.items():
        if labels is None:
            raise DeployError(f"{first} holds labels, and {name} none; store them in all or in none")
        if labels.shape[1:] != found[first].shape[1:]:
            raise DeployError(f"{name} and {first} hold labels of different shapes")
    has_text = any(labels.dtype.kind not in "buif" for labels in found.values())
    return np.concatenate([labels.astype(object) if has_text else labels for labels in found.values()])


def _chained(name: str, stores: list[Store]) -> Store:
    counts = [store.count for store in stores if store.count is not None]
    for store in stores:
        store.check_like(stores[0])

    def chunks(size: int) -> Iterator[Chunk]:
        return (chunk for store in stores for chunk in store.chunks(size))

    return Store(
        name,
        sum(counts) if len(counts) == len(stores) else None,
        chunks,
        warnings=tuple(text for store in stores for text in store.warnings),
        keys=tuple(key for store in stores for key in store.keys or ())
        if all(s.keys for s in stores)
        else None,
        sound=stores[0].sound,
        advice=stores[0].advice,
    )


def one_sample(x: np.ndarray, name: str, selection: FileSelection) -> Store:
    return replace(array_store(cut_or_padded(x, selection)[None], name), keys=(name,))


def cut_or_padded(steps: np.ndarray, selection: FileSelection, count: int = 1) -> np.ndarray:
    """To the `length` that the user gave, with zeros at the end. `count` such samples will be held."""
    if (said := selection.get("length")) is None or not steps.ndim:
        return steps
    length = int(said)
    if count * length * steps[:1].nbytes > MAX_SAMPLE_BYTES:
        raise DeployError(
            f"{selection.spelled()} would take over {MAX_SAMPLE_BYTES >> 30} GiB, which is the limit"
        )
    return np.pad(steps[:length], [(0, max(length - len(steps), 0)), *[(0, 0)] * (steps.ndim - 1)])
