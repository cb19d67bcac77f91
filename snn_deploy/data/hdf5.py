"""The arrays of an HDF5 file, read in parts. MATLAB's files of version 7.3 are such files too."""

import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from snn_deploy.data import arrays
from snn_deploy.data.named import StoredArray
from snn_deploy.data.store import Chunk, Store
from snn_deploy.files.trial import try_reading
from snn_deploy.files.trial_reader import MOST_OBJECTS
from snn_deploy.messages.errors import DeployError

SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5")

_BLOCK_BYTES, _MOST_BLOCK_BYTES = 2**22, 2**28
_MOST_BYTES_A_BYTE = 2**12  # deflate packs about 1,000 to 1
_MOST_TEXTS = 2**24


@contextmanager
def opened(path: Path) -> Iterator[h5py.File]:
    try_reading([path], "HDF5")
    with arrays.reading(str(path), "HDF5"), h5py.File(path, locking=False) as file:
        yield file


def arrays_in(path: Path, from_matlab: bool = False) -> dict[str, StoredArray]:
    """Only a link straight to an array of this file is followed. MATLAB stores the axes in reverse order."""
    found: dict[str, StoredArray] = {}
    with opened(path) as file:
        keys: list[str] = []

        def note(key: bytes) -> bool | None:
            keys.append(key.decode())
            return len(keys) > MOST_OBJECTS or None

        if file.id.links.visit(note):
            raise DeployError(
                f"{path} has over {MOST_OBJECTS:,} arrays and groups, which is the limit; "
                "stack its samples in one array, or give a Dataset as --data file.py:function"
            )
        links = {key: file.get(key, getlink=True) for key in keys}
        for key in (key for key in keys if isinstance(links[key], h5py.HardLink)):
            is_own = isinstance(item := file[key], h5py.Dataset) and not item.is_virtual and not item.external
            if is_own and item.shape is not None and not key.startswith("#"):  # as MATLAB's #refs# does
                found[key] = _matlab_array(path, key, item) if from_matlab else _array(path, key, item, False)
    soft = {key: link.path for key, link in links.items() if isinstance(link, h5py.SoftLink)}
    targets = {key: posixpath.join(posixpath.dirname(key), to).lstrip("/") for key, to in soft.items()}
    return found | {key: found[target] for key, target in targets.items() if target in found}


def _array(path: Path, key: str, item: h5py.Dataset, is_reversed: bool, dtype: Any = None) -> StoredArray:
    name, shape, chunks = f"{key} in {path}", item.shape, item.chunks
    is_text, is_written = bool(h5py.check_string_dtype(item.dtype)), bool(item.id.get_storage_size())
    dtype = np.dtype(dtype or item.dtype)
    size = prod(shape) * dtype.itemsize
    absent = _absent_filter(item)

    def check() -> None:
        if absent:
            raise DeployError(f"{name} is compressed with {absent}, which h5py lacks; save it with gzip")
        if size and (not is_written or size > _MOST_BYTES_A_BYTE * path.stat().st_size):
            raise DeployError(f"{name} declares shape {shape}, but its values were not written")
        if dtype.hasobject and (not is_text or prod(shape) > _MOST_TEXTS):
            raise DeployError(
                f"{name} must hold numbers in rows of one length, or up to {_MOST_TEXTS:,} texts"
            )

    def typed(values: np.ndarray) -> np.ndarray:
        return (values.T if is_reversed else values).astype(dtype, copy=False)

    def whole() -> np.ndarray:
        check()
        with opened(path) as file:
            if is_text:
                return np.asarray(file[key].asstr("utf-8", "replace")[()], object)
            return typed(np.asarray(file[key][()]))

    def along(axis: int) -> Store:
        check()
        stored = (-1 - axis if is_reversed else axis) % len(shape)
        count, sample_bytes = shape[stored], size // shape[stored]
        arrays.check_header(name, arrays.Header((count, *shape[:stored], *shape[stored + 1 :]), dtype), None)
        together = chunks[stored] if chunks else 1  # so many samples are unpacked for any one of them
        if together * sample_bytes > _MOST_BLOCK_BYTES:
            together = max(_MOST_BLOCK_BYTES // sample_bytes, 1)
        block = max(_BLOCK_BYTES // sample_bytes // together, 1) * together

        def part(file: h5py.File, start: int, stop: int) -> Chunk:
            values = file[key][(slice(None),) * stored + (slice(start, stop),)]
            return np.moveaxis(typed(values), axis, 0), None

        def parts(_: int) -> Iterator[Chunk]:
            with opened(path) as file:
                yield from (part(file, start, start + block) for start in range(0, count, block))

        def at(index: int) -> Chunk:
            with opened(path) as file:
                return part(file, index, index + 1)

        return Store(str(path), count, parts, at if together == 1 and stored == 0 else None)

    return StoredArray(shape[::-1] if is_reversed else shape, dtype, whole, along)


def _absent_filter(item: h5py.Dataset) -> str | None:
    settings = item.id.get_create_plist()
    filters = (settings.get_filter(index)[0] for index in range(settings.get_nfilters()))
    return next((f"filter {code}" for code in filters if not h5py.h5z.filter_avail(code)), None)


def _matlab_array(path: Path, key: str, item: h5py.Dataset) -> StoredArray:
    """Only numbers and truth values are stored as they are meant."""
    kind = np.asarray(item.attrs.get("MATLAB_class", b"double")).astype(str).item()
    if kind in ("double", "single", "logical") or "int" in kind:
        return _array(path, key, item, True, bool if kind == "logical" else None)

    def refuse() -> np.ndarray:
        raise DeployError(
            f"{key} in {path} is a {kind} in a file of version 7.3; "
            "save it with -v7, as numbers or a cell array"
        )

    return StoredArray(item.shape[::-1], np.dtype(object), refuse)
