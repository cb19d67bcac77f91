"""Array files that are read front to back, so that they may be larger than memory."""

import gzip
import lzma
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np

from snn_deploy.data.store import AS_EVENTS, Chunk, Store, check_numeric
from snn_deploy.messages.errors import DeployError

MAX_SAMPLE_BYTES = 2**31
MAX_SAMPLES = 2**28

_IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_CIFAR_IMAGE = (3, 32, 32)
_PIECE_BYTES = 2**24
_DAMAGE = (
    ValueError,
    EOFError,
    KeyError,
    TypeError,
    SyntaxError,
    RuntimeError,
    OverflowError,
    struct.error,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
)

Opener = Callable[[], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Header:
    shape: tuple[int, ...]
    dtype: np.dtype
    fortran_order: bool = False


def open_npy(path: Path) -> Store:
    return array_file(str(path), ".npy", partial(path.open, "rb"), npy_header, path.stat().st_size)


def open_npz_member(path: Path, member: zipfile.ZipInfo) -> Store:
    return array_file(str(path), ".npz", partial(npz_member, path, member), npy_header, member.file_size)


def open_idx(path: Path) -> Store:
    if path.suffix.lower() == ".gz":
        return array_file(str(path), "gzipped IDX", partial(gzip.open, path), _idx_header, None)
    return array_file(str(path), "IDX", partial(path.open, "rb"), _idx_header, path.stat().st_size)


def open_cifar(path: Path) -> Store:
    """Each record is one label byte (CIFAR-10) or two (CIFAR-100, the fine one last), then an image."""
    size, pixels = path.stat().st_size, prod(_CIFAR_IMAGE)
    width = next((width for width in (pixels + 1, pixels + 2) if size % width == 0), None)
    if width is None:
        raise DeployError(f"{path} is truncated, or is no binary batch of CIFAR-10 or 100; {AS_EVENTS}")
    header = Header((size // width, width), np.dtype(np.uint8))
    records = array_file(str(path), "CIFAR", partial(path.open, "rb"), lambda _: header, size)

    def chunks(count: int) -> Iterator[Chunk]:
        for rows, _ in records.chunks(count):
            yield rows[:, -pixels:].reshape(-1, *_CIFAR_IMAGE), rows[:, -pixels - 1]

    return Store(records.name, records.count, chunks)


def npz_members(path: Path) -> dict[str, zipfile.ZipInfo]:
    with reading(str(path), ".npz"), zipfile.ZipFile(path) as archive:
        for member in archive.infolist():  # the directory has no checksum, but each member repeats its name
            archive.open(member).close()
        return {member.filename.removesuffix(".npy"): member for member in archive.infolist()}


@contextmanager
def npz_member(path: Path, member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(member.filename) as file:
        yield file


def read_whole(file: IO[bytes], header: Header, name: str) -> np.ndarray:
    if prod(header.shape) * header.dtype.itemsize > MAX_SAMPLE_BYTES:
        raise DeployError(f"{name} declares shape {header.shape}; the limit is {MAX_SAMPLE_BYTES >> 30} GiB")
    if header.fortran_order:
        return _read(file, header.shape[::-1], header.dtype).T
    return _read(file, header.shape, header.dtype)


def npy_header(file: IO[bytes]) -> Header:
    major, _ = np.lib.format.read_magic(file)
    read = np.lib.format.read_array_header_1_0 if major == 1 else np.lib.format.read_array_header_2_0
    shape, fortran_order, dtype = read(file)
    return Header(shape, dtype, fortran_order)


def _idx_header(file: IO[bytes]) -> Header:
    zero, code, rank = struct.unpack(">HBB", file.read(4))
    if zero or code not in _IDX_TYPES:
        raise ValueError("no IDX header")
    return Header(struct.unpack(f">{rank}I", file.read(4 * rank)), np.dtype(_IDX_TYPES[code]))


@contextmanager
def reading(name: str, form: str) -> Iterator[None]:
    try:
        yield
    except (OSError, *_DAMAGE) as error:
        cause = getattr(error, "strerror", None) or f"it is truncated or damaged, or is no {form} file"
        raise DeployError(f"cannot read {name}: {cause}") from error


def array_file(
    name: str, form: str, opener: Opener, read_header: Callable[[IO[bytes]], Header], size: int | None
) -> Store:
    with reading(name, form), opener() as file:
        header = read_header(file)
        check_header(name, header, None if size is None else size - file.tell())
        verify_checksum(file)
    total, *sample = header.shape

    def chunks(count: int) -> Iterator[Chunk]:
        with reading(name, form), opener() as file:
            read_header(file)
            if header.fortran_order:
                whole = read_whole(file, header, name)
                yield from ((whole[start : start + count], None) for start in range(0, total, count))
                return
            for start in range(0, total, count):
                yield _read(file, (min(count, total - start), *sample), header.dtype), None

    return Store(name, total, chunks)


def verify_checksum(file: IO[bytes]) -> None:
    """zip and gzip test theirs at the end of the values, which a run on the first samples never reaches."""
    while isinstance(file, zipfile.ZipExtFile | gzip.GzipFile) and file.read(2**18):
        pass


def check_header(name: str, header: Header, bytes_left: int | None) -> None:
    shape, width = header.shape, header.dtype.itemsize
    check_numeric(header.dtype, name)
    if not shape or min(shape) < 1:
        raise DeployError(f"{name} holds no samples: an array in it has shape {shape}")
    if shape[0] > MAX_SAMPLES or prod(shape[1:]) * width > MAX_SAMPLE_BYTES:
        raise DeployError(
            f"{name} declares an array of shape {shape}; "
            f"the limits are {MAX_SAMPLES:,} samples and {MAX_SAMPLE_BYTES >> 30} GiB a sample"
        )
    if bytes_left is not None and prod(shape) * width > bytes_left:
        raise DeployError(f"{name} is truncated: it is too short for its array of shape {shape}")
    if header.fortran_order and prod(shape) * width > MAX_SAMPLE_BYTES:
        raise DeployError(
            f"{name} is in Fortran order, which must be read whole, and is over "
            f"{MAX_SAMPLE_BYTES >> 30} GiB; save np.ascontiguousarray(x)"
        )


def _read(file: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    # In pieces, so that memory follows what the file holds and not what it declares.
    data, size = bytearray(), prod(shape) * dtype.itemsize
    while len(data) < size and (piece := file.read(min(size - len(data), _PIECE_BYTES))):
        data += piece
    return np.frombuffer(data, dtype).reshape(shape)
