"""Find the recordings in a path or a Python object."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from snn_deploy.data import text
from snn_deploy.data.contents import all_labels
from snn_deploy.data.events import formats
from snn_deploy.data.events.recording import Labelled, Recordings, numbered, recording_of
from snn_deploy.data.events.text import read_event_table
from snn_deploy.data.folders import SORTED, FileOrder, files_by_class, suffixes_in
from snn_deploy.data.objects import repeatably, text_labels
from snn_deploy.data.opening import folders_and_files, with_its_name
from snn_deploy.data.readers import arrays_in, labels_beside, try_files
from snn_deploy.data.selection import FileSelection
from snn_deploy.data.store import EVENT_LABEL_KEYS, LABEL_KEYS, as_array
from snn_deploy.files.user_code import running
from snn_deploy.messages.errors import DeployError

# The first that a folder has is read: notes and lists of labels lie beside recordings.
_KINDS_IN_A_FOLDER = ((".bin", ".npy", ".npz"), (".h5", ".hdf5"), (".csv", ".tsv", ".tab"), (".txt",))


def open_recordings(source: Any, order: FileOrder = SORTED) -> Recordings:
    if not isinstance(source, FileSelection):
        return _object(*with_its_name(source))
    folders, files = folders_and_files(Path(source.source), order)
    if folders:
        return _folder(folders, order, source)
    try_files(files)
    parts = [_with_labels_beside(each, source) for each in files]
    if len(parts) == 1:
        return parts[0]
    count = sum(part.count or 0 for part in parts)
    found = Recordings(source.source, count, lambda: chain.from_iterable(part.each() for part in parts))
    if all(part.keys for part in parts):
        found = replace(found, keys=tuple(key for part in parts for key in part.keys or ()))
    if order.pairs or all(part.labels is None for part in parts):
        return found
    return replace(found, labels=all_labels({part.name: part.labels for part in parts}))


def _file(path: Path, selection: FileSelection) -> Recordings:
    suffix = path.suffix.lower()
    if path.is_file() and suffix in text.SUFFIXES:
        return read_event_table(path, selection)
    if not path.is_file() or suffix not in formats.READERS:
        raise DeployError(
            f"cannot read events from {path}: they are {', '.join([*formats.READERS, *text.SUFFIXES])} or a "
            "folder of those, unpacked. For a camera's format, give a Dataset as --data file.py:function"
        )
    selection.allow(f"a file of events such as {path.name}")
    found = formats.READERS[suffix](path)
    return replace(found, keys=(str(path),)) if found.count == 1 else found


def _with_labels_beside(path: Path, selection: FileSelection) -> Recordings:
    found = _file(path, selection)
    if path.suffix.lower() != ".npy" or (beside := labels_beside(path)) is None:
        return found
    return formats.labelled(found, arrays_in(beside)["x"].read(str(beside)))


def _folder(folders: Sequence[Path], order: FileOrder, selection: FileSelection) -> Recordings:
    name, present = selection.source, suffixes_in(folders)
    suffixes = next((kind for kind in _KINDS_IN_A_FOLDER if present & set(kind)), ())
    listing = files_by_class(folders, suffixes, order, name).without(selection.labels_file)
    files = listing.files
    if not files:
        raise DeployError(
            f"{name} holds no .bin, .npy or .npz recordings, nor tables or HDF5; name a file in it instead"
        )
    try_files(files)

    def one(index: int) -> Recordings:
        found = _file(files[index], selection)
        if found.count != 1:
            raise DeployError(
                f"{found.name} holds {found.count} recordings; in a folder, each file holds one"
            )
        return found

    def stored(index: int) -> Labelled:
        [item] = one(index).each()
        return item

    labels = listing.labels
    found = replace(
        numbered(name, len(files), stored), warnings=listing.warnings, keys=tuple(map(str, files))
    )
    if not order.pairs and one(0).labels is not None:
        return replace(found, labels=all_labels({str(file): one(n).labels for n, file in enumerate(files)}))
    if labels is None or stored(0)[1] is not None:
        return found

    def by_folder(index: int) -> Labelled:
        recording, own = stored(index)
        if own is not None:
            raise DeployError(
                f"{files[index]} holds a label, and {files[0]} none; store one in all or in none"
            )
        return recording, labels[index]

    found = numbered(name, len(files), by_folder)
    return replace(found, warnings=listing.warnings, class_names=listing.class_names)


def _object(source: Any, name: str) -> Recordings:
    if isinstance(source, DataLoader):
        raise DeployError(
            f"{name} is a DataLoader; events are read a recording at a time, so give its dataset"
        )
    if _is_recording(source):
        source = [source]
    elif _is_pair(source) and not _is_item(source[0]):  # (recordings, labels)
        if text_labels(source[1], name):
            return formats.labelled(_object(source[0], name), np.array(list(source[1])))
        return formats.labelled(_object(source[0], name), as_array(source[1], f"the labels of {name}"))
    elif _is_item(source):
        source = [source]

    def read(index: int, item: Any) -> Labelled:
        events, label = _events_and_label(item)
        return recording_of(events, f"recording {index} of {name}"), label

    def at(index: int) -> Labelled:
        return read(index, next(repeatably(lambda: [source[index]], name)))

    def streamed() -> Iterator[Labelled]:
        return (read(*pair) for pair in enumerate(repeatably(lambda: source, name)))

    if isinstance(source, IterableDataset):
        return Recordings(name, None, streamed)
    if isinstance(source, Mapping) or not (hasattr(source, "__getitem__") and hasattr(source, "__len__")):
        raise DeployError(f"{name} is a {type(source).__name__}; give a Dataset or a list of recordings")
    with running(f"read {name}"):
        return numbered(name, len(source), at)


def _is_recording(value: Any) -> bool:
    if isinstance(value, np.ndarray) and (value.dtype.names or value.dtype.hasobject):
        return bool(value.dtype.names) and value.ndim == 1
    return isinstance(value, Mapping) or (isinstance(value, np.ndarray | torch.Tensor) and value.ndim == 2)


def _is_pair(value: Any) -> bool:
    return isinstance(value, tuple) and len(value) == 2


def _is_item(value: Any) -> bool:
    """A recording or (recording, label), and not a collection of recordings."""
    return _is_recording(value) or (_is_pair(value) and np.isscalar(value[1]))


def _events_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        keys = LABEL_KEYS if "events" in item else EVENT_LABEL_KEYS
        return item.get("events", item), next((item[key] for key in keys if key in item), None)
    if isinstance(item, Sequence) and item and _is_recording(item[0]):
        return _events_and_label(item[0])[0], item[1] if len(item) > 1 else None
    return item, None
