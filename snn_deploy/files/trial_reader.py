"""A script that reads the structure of the HDF5 and MATLAB files named on its input, and may die of it.

It prints a line before each file. It imports nothing of snn-deploy, so that it starts quickly.
"""

import faulthandler
import importlib
import json
import mmap
import struct
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

SECONDS_A_STEP = 30
MOST_OBJECTS = 2**14
HDF5, MATLAB = "HDF5", "MATLAB"

_HEAP_SIGNATURE = b"GCOL\x01\0\0\0"
_HEAP_HEADER, _HEAP_OBJECT = struct.Struct("<8xQ"), struct.Struct("<H6xQ")
_ALWAYS_SCANNED = 2**28  # bytes. A larger file is searched for heaps only if an array of it uses one
_SMALL_ARRAY = 2**20  # bytes. Of a larger one, only the first value is tried
_MOST_MEMORY = 2**33
_SECONDS_A_CHUNK = 1e-4


def check_heaps(path: Path) -> None:
    """The HDF5 library loops for ever, deaf to Ctrl-C, on a global heap whose sizes do not add up."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        end = 0
        while (start := data.find(_HEAP_SIGNATURE, end)) >= 0:
            position = start + _HEAP_HEADER.size
            end = max(start + _HEAP_HEADER.unpack_from(data, start)[0], position)
            while position + _HEAP_OBJECT.size <= end:
                index, size = _HEAP_OBJECT.unpack_from(data, position)
                # Object 0 is the free space, and its size includes its header.
                length = _HEAP_OBJECT.size + -(-size // 8) * 8 if index else size
                if not 0 < length <= end - position:
                    raise ValueError("damaged global heap")
                position += length


def _next_step(seconds: float = SECONDS_A_STEP) -> None:
    """This timer ends the process from a thread of C, which no loop in a library can hold up."""
    faulthandler.dump_traceback_later(seconds, exit=True)


def _try_hdf5(path: Path) -> None:
    import h5py

    if is_scanned := (is_small := path.stat().st_size <= _ALWAYS_SCANNED):
        check_heaps(path)
    _next_step()
    with h5py.File(path, locking=False) as file:
        keys: list[bytes] = []

        def note(key: bytes) -> bool | None:
            keys.append(key)
            return len(keys) > MOST_OBJECTS or None  # which ends the visit

        h5py.h5o.visit(file.id, note)  # it follows no link to another file
        for key in [b"/", *keys]:
            _next_step()
            item = file[key]
            is_array = isinstance(item, h5py.Dataset) and not item.is_virtual and not item.external
            if is_array and item.id.get_type().detect_class(h5py.h5t.VLEN) and not is_scanned:
                faulthandler.cancel_dump_traceback_later()
                check_heaps(path)
                is_scanned = True
                _next_step()
            if is_array and item.chunks:
                _check_chunks(item, is_small)
            # An error here may be of a type or a filter that h5py lacks, in a part that no one reads.
            with suppress(OSError, TypeError, ValueError, KeyError, RuntimeError):
                if is_array:
                    _try_array(item)
            with suppress(OSError, TypeError, ValueError, KeyError, RuntimeError):
                dict(item.attrs)


def _check_chunks(array: Any, is_small: bool) -> None:
    """HDF5 takes a chunk that its damaged index cannot find for one never written, and gives zeros."""
    find_each = is_small and None not in array.maxshape[1:]  # else HDF5 may list them in the wrong places

    def check(chunk: Any) -> None:
        if not (chunk.size and chunk.byte_offset):
            raise ValueError("damaged index of chunks")
        if find_each:
            array.id.read_direct_chunk(chunk.chunk_offset)

    _next_step(SECONDS_A_STEP + array.id.get_num_chunks() * _SECONDS_A_CHUNK)
    array.id.chunk_iter(check)


def _try_array(array: Any) -> None:
    if array.size and array.dtype.itemsize * array.size <= _SMALL_ARRAY and array.dtype.kind != "O":
        array[()]
    elif array.size:
        array[(0,) * array.ndim]


def _try_matlab(path: Path) -> None:
    from scipy.io import loadmat

    _next_step(SECONDS_A_STEP + path.stat().st_size / 2**20)
    with path.open("rb") as file:
        loadmat(file)


def main() -> None:
    kind, paths = json.load(sys.stdin)
    with suppress(ImportError, ValueError, OSError):  # Windows has no such limits
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY, _MOST_MEMORY))
    importlib.import_module("h5py" if kind == HDF5 else "scipy.io")  # before any file can be blamed
    for path in paths:
        print(flush=True)
        (_try_hdf5 if kind == HDF5 else _try_matlab)(Path(path))
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main()
