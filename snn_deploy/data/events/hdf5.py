"""Events in HDF5: one recording, or ragged `spikes/times` and `spikes/units` as SHD and SSC have them."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod
from pathlib import Path

import h5py
import numpy as np

from snn_deploy.data import arrays, hdf5
from snn_deploy.data.events.recording import (
    COLUMNS,
    Labelled,
    Recordings,
    check_events,
    numbered,
    recording_of,
)
from snn_deploy.data.store import EVENT_LABEL_KEYS
from snn_deploy.messages.errors import DeployError

_MOST_RECORDINGS_A_BYTE = 64  # each has two ragged entries of 16 bytes, and deflate packs about 1,000 to 1


def open_hdf5(path: Path) -> Recordings:
    name = str(path)
    with hdf5.opened(path) as file:
        is_ragged = file.id.links.exists(b"spikes")
    if not is_ragged:
        return _one_recording(path)

    def read(columns: list[h5py.Dataset], index: int) -> Labelled:
        own = f"recording {index} of {name}"
        for column in columns:
            check_events(_declared_length(column, index, path), own)
        times, units, *labels = (column[index] for column in columns)
        return recording_of({"t": times, "x": units}, own), next(iter(labels), None)

    def at(index: int) -> Labelled:
        with hdf5.opened(path) as file:
            return read(_columns(file, name), index)

    def each() -> Iterator[Labelled]:
        with hdf5.opened(path) as file:
            columns = _columns(file, name)
            yield from (read(columns, index) for index in range(count))

    with hdf5.opened(path) as file:
        count, *others = map(len, _columns(file, name))
    if set(others) != {count}:
        raise DeployError(f"the times, units and labels of {name} differ in their number of recordings")
    if count > min(arrays.MAX_SAMPLES, path.stat().st_size * _MOST_RECORDINGS_A_BYTE):
        raise DeployError(f"{name} declares {count:,} recordings, which is over the limit for its size")
    return Recordings(name, count, each, at)


def _one_recording(path: Path) -> Recordings:
    """Columns side by side in one group, or one array of rows with named fields."""
    name, held = str(path), hdf5.arrays_in(path)
    known = {each for names in COLUMNS.values() for each in names}
    places = [key.rpartition("/") for key in held if held[key].shape]
    groups = {group for group, _, leaf in places if leaf.lower() in COLUMNS["t"]}
    groups &= {group for group, _, leaf in places if leaf.lower() in COLUMNS["x"]}
    rows = [key for key, array in held.items() if {"x", "t"} <= set(array.dtype.names or ())]
    if len(groups) + len(rows) != 1:
        raise DeployError(
            f"{name} has no spikes/times of its own; HDF5 events must be laid out as in SHD, "
            "or be one recording with the columns or fields x, y, t and p"
        )
    columns = {
        leaf: "".join((group, slash, leaf))
        for group, slash, leaf in places
        if group in groups and leaf.lower() in known
    }
    for key in (*rows, *columns.values()):
        check_events(prod(held[key].shape), name)

    def at(_: int) -> Labelled:
        events = (
            held[rows[0]].read(name)
            if rows
            else {leaf: held[key].read(name) for leaf, key in columns.items()}
        )
        return recording_of(events, name), None

    label = next((key for key in held if key.lower() in EVENT_LABEL_KEYS), None)
    labels = None if label is None else held[label].read(name).reshape(-1)
    return replace(numbered(name, 1, at), labels=labels)


def _columns(file: h5py.File, name: str) -> list[h5py.Dataset]:
    keys = ["spikes/times", "spikes/units"]
    if file.id.links.exists(b"labels"):  # `in` would follow the link
        keys.append("labels")
    return [_column(file, key, name) for key in keys]


def _column(file: h5py.File, key: str, name: str) -> h5py.Dataset:
    """No link is followed, as one could lead to another file."""
    found = file
    for part in key.split("/"):
        link = found.get(part, getlink=True) if isinstance(found, h5py.Group) else None
        if not isinstance(link, h5py.HardLink):
            raise DeployError(f"{name} has no {key} of its own; HDF5 events must be laid out as in SHD")
        found = found[part]
    if not isinstance(found, h5py.Dataset) or found.is_virtual or found.external or not found.shape:
        raise DeployError(f"{key} in {name} must be an array in that file, with one entry a recording")
    # HDF5 crashes on a ragged type of no known kind, which is in the low bits of its encoding's fourth byte.
    if found.dtype.hasobject and found.id.get_type().encode()[3] & 0x0F:
        raise DeployError(f"{key} in {name} is damaged, or holds no numbers")
    check_events(prod(found.shape[1:]) * max(1, found.dtype.itemsize // 8), f"{key} in {name}")
    return found


def _declared_length(column: h5py.Dataset, index: int, path: Path) -> int:
    """The length that a ragged entry claims, which HDF5 would allocate unchecked; 0 if it cannot be read.

    h5py does not give it, so it is read from the file, unless that is compressed.
    An entry is a length of 4 bytes, the address of a heap, and an index of 4 bytes into that heap.
    """
    if not column.dtype.hasobject or column.ndim != 1 or column.id.get_create_plist().get_nfilters():
        return 0
    if column.chunks:
        first = index - index % column.chunks[0]
        start, index = column.id.get_chunk_info_by_coord((first,)).byte_offset, index - first
    else:
        start = column.id.get_offset()
    if start is None:
        return 0
    address_bytes, _ = column.file.id.get_create_plist().get_sizes()
    return int(np.fromfile(path, "<u4", 1, offset=start + index * (address_bytes + 8)).sum())
