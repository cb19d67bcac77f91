"""Files of events: N-MNIST's .bin, NumPy's .npy and .npz, and HDF5 as SHD has it."""

import zipfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from snn_deploy.data import arrays
from snn_deploy.data.events.hdf5 import open_hdf5
from snn_deploy.data.events.recording import (
    COLUMNS,
    Labelled,
    Recording,
    Recordings,
    check_events,
    numbered,
    recording_of,
)
from snn_deploy.data.labels import is_text
from snn_deploy.data.store import EVENT_LABEL_KEYS, LABEL_KEYS
from snn_deploy.messages.errors import DeployError

_EVENT_BYTES = 5
_OVERFLOW_ROW, _OVERFLOW_MICROSECONDS = 240, 2**13
# An extra array beside the columns may be the sensor's size. A longer one may say where recordings start.
_MOST_EXTRA_VALUES = 3


def open_bin(path: Path) -> Recordings:
    """Each event is x, y, a polarity bit and 23 bits of microseconds."""
    count, rest = divmod(path.stat().st_size, _EVENT_BYTES)
    if rest:
        raise DeployError(f"{path} is truncated, or is no N-MNIST recording, which has 5 bytes an event")
    check_events(count, str(path))

    def at(_: int) -> Labelled:
        with arrays.reading(str(path), "N-MNIST"):
            rows = np.fromfile(path, np.dtype([("x", "u1"), ("y", "u1"), ("high", "u1"), ("low", ">u2")]))
        marks = rows["y"] == _OVERFLOW_ROW  # these rows are not events: the camera's clock overflowed
        times = (rows["high"] & 0x7F) * 65536.0 + rows["low"] + np.cumsum(marks) * _OVERFLOW_MICROSECONDS
        rows = rows[~marks]
        return Recording(str(path), times[~marks], rows["x"], rows["y"], rows["high"] >> 7, "us"), None

    return numbered(str(path), 1, at)


def open_npy(path: Path) -> Recordings:
    return _array(str(path), ".npy", partial(path.open, "rb"))


def open_npz(path: Path) -> Recordings:
    """The columns of one recording, an array `events`, or an array for each recording."""
    name, members = str(path), arrays.npz_members(path)

    def whole(key: str, file: IO[bytes]) -> np.ndarray:
        header = _header(file, f"{key} in {name}")
        check_events(max(header.shape, default=1), f"{key} in {name}")
        return arrays.read_whole(file, header, f"{key} in {name}")

    def read(key: str) -> np.ndarray:
        with arrays.reading(name, ".npz"), arrays.npz_member(path, members[key]) as file:
            return whole(key, file)

    has_columns = any(key.lower() in COLUMNS["t"] for key in members)
    label_keys = EVENT_LABEL_KEYS if has_columns else LABEL_KEYS
    label = next((key for key in members if key.lower() in label_keys), None)
    keys = [key for key in members if key != label]
    if has_columns:
        found = numbered(name, 1, lambda _: (_from_columns({key: read(key) for key in keys}, name), None))
    elif len(keys) == 1:
        found = _array(name, ".npz", partial(arrays.npz_member, path, members[keys[0]]))
    else:

        def each() -> Iterator[Labelled]:
            with arrays.reading(name, ".npz"), zipfile.ZipFile(path) as archive:
                for key in keys:
                    with archive.open(members[key].filename) as file:
                        yield recording_of(whole(key, file), f"{key} in {name}"), None

        found = Recordings(name, len(keys), each)
    return found if label is None else labelled(found, read(label))


def labelled(recordings: Recordings, labels: np.ndarray) -> Recordings:
    """One recording may have its label or targets without an axis of recordings."""
    if recordings.count == 1 and labels.shape[:1] != (1,):
        labels = labels[None]
    if is_text(labels.dtype):
        return replace(recordings, labels=labels)
    if labels.shape[:1] != (recordings.count,):
        raise DeployError(
            f"{recordings.name} has {recordings.count} recordings, but labels of shape {labels.shape}"
        )

    def each() -> Iterator[Labelled]:
        return zip((recording for recording, _ in recordings.each()), labels, strict=False)

    return replace(recordings, each=each, at=None)


READERS: dict[str, Callable[[Path], Recordings]] = {
    ".bin": open_bin,
    ".npy": open_npy,
    ".npz": open_npz,
    ".h5": open_hdf5,
    ".hdf5": open_hdf5,
}


def _header(file: IO[bytes], name: str) -> arrays.Header:
    header = arrays.npy_header(file)
    if header.dtype.hasobject:
        raise DeployError(
            f"{name} holds pickled objects, and loading those could run code. "
            "Save an array for each recording: np.savez(path, *recordings, labels=labels)"
        )
    return header


def _array(name: str, form: str, opener: arrays.Opener) -> Recordings:
    """One recording, or several of one length."""
    with arrays.reading(name, form), opener() as file:
        header = _header(file, name)
    stacked = len(header.shape) == (2 if header.dtype.names else 3)
    count, one = 1, header
    if stacked:
        count, one = header.shape[0], replace(header, shape=header.shape[1:])
    check_events(max(one.shape, default=0), name)
    if stacked and (header.fortran_order or 0 in header.shape or count > arrays.MAX_SAMPLES):
        raise DeployError(f"{name} must hold from 1 to {arrays.MAX_SAMPLES:,} recordings, in C order")
    if stacked:
        with arrays.reading(name, form), opener() as file:
            arrays.verify_checksum(file)

    def each() -> Iterator[Labelled]:
        with arrays.reading(name, form), opener() as file:
            arrays.npy_header(file)
            for index in range(count):
                own = f"recording {index} of {name}" if stacked else name
                yield recording_of(arrays.read_whole(file, one, name), own), None

    return Recordings(name, count, each)


def _from_columns(columns: dict[str, np.ndarray], name: str) -> Recording:
    known = {key for names in COLUMNS.values() for key in names}
    for key, values in columns.items():
        if key.lower() not in known and values.size > _MOST_EXTRA_VALUES:
            raise DeployError(f"{name} holds {key} beside x, y, t and p, which must be a single recording")
    return recording_of(columns, name)
