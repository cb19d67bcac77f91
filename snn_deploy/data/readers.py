"""The reader for each kind of file."""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from snn_deploy.data import arrays, hdf5, matlab, text
from snn_deploy.data.audio import read_wav
from snn_deploy.data.contents import Contents
from snn_deploy.data.labels import is_text, with_labels
from snn_deploy.data.named import StoredArray, contents_of, in_memory, labels_in
from snn_deploy.data.objects import open_object
from snn_deploy.data.selection import FileSelection
from snn_deploy.data.store import AS_EVENTS, Store, as_array, choose_keys
from snn_deploy.data.text.labels import read_labels
from snn_deploy.data.text.samples import read_table
from snn_deploy.files.torch_files import load_torch_file
from snn_deploy.files.trial import try_reading
from snn_deploy.messages.errors import DeployError

TORCH = (".pt", ".pth")
_NAMED = (".npy", ".npz", ".mat", *TORCH, *hdf5.SUFFIXES)
_LABEL_WORDS = {"images": "labels", "data": "labels", "inputs": "targets", "x": "y", "X": "y", "idx3": "idx1"}
_SAMPLE_WORD = re.compile(rf"(?<![A-Za-z])({'|'.join(_LABEL_WORDS)})(?![A-Za-z])")


def read_file(path: Path, selection: FileSelection) -> Contents:
    suffix = _suffix(path)
    if suffix in text.SUFFIXES:
        return read_table(path, selection)
    if suffix == ".wav":
        return read_wav(path, selection)
    if suffix in (".mat", *hdf5.SUFFIXES) or (suffix in _NAMED and selection.said):
        return contents_of(arrays_in(path), str(path), selection, from_matlab=suffix == ".mat")
    selection.allow(f"a file such as {path.name}")
    if suffix == ".npz":
        return _read_npz(path)
    if suffix in TORCH:
        return Contents(open_object(load_torch_file(path), str(path)))
    if suffix == ".bin":
        return Contents(arrays.open_cifar(path))
    if suffix == ".npy":
        return Contents(arrays.open_npy(path))
    if _is_idx(path):
        return Contents(arrays.open_idx(path))
    if suffix == ".py":
        raise DeployError(f"name the function that gives the data: {path}:function")
    raise DeployError(
        f"cannot tell what {path} holds; data is .npz, .npy, .pt, .csv, .tsv, .txt, .wav, .mat, .h5, IDX, "
        f"a CIFAR .bin batch, a folder of images or such files, or file.py:function; {AS_EVENTS}"
    )


def read_label_file(
    path: Path, selection: FileSelection, samples: Store
) -> tuple[np.ndarray, np.ndarray | None] | None:
    """As `read_labels`. None for a plain array of numbers, which can be read in step with the samples."""
    suffix = _suffix(path)
    if suffix in text.SUFFIXES:
        return read_labels(path, selection, samples)
    if suffix not in _NAMED or (suffix in TORCH and not selection.said):
        return None
    held = arrays_in(path)
    if suffix in (".npy", ".npz") and not selection.said and not any(is_text(a.dtype) for a in held.values()):
        return None
    return labels_in(held, str(path), selection, samples.count), None


def try_files(paths: Sequence[Path]) -> None:
    """One trial for all, in place of one for each as it is read."""
    try_reading([path for path in paths if path.suffix.lower() in hdf5.SUFFIXES], "HDF5")
    matlab.try_files([path for path in paths if path.suffix.lower() == ".mat"])


def labels_beside(path: Path) -> Path | None:
    """The file whose name says that it holds this one's labels, as y_test.npy does for x_test.npy."""
    if path.suffix.lower() not in (".npy", *text.SUFFIXES) and not _is_idx(path):
        return None
    beside = path.with_name(_SAMPLE_WORD.sub(lambda word: _LABEL_WORDS[word[0]], path.name))
    third_axis = path.with_name(_SAMPLE_WORD.sub(lambda word: "z" if word[0] == "x" else word[0], path.name))
    is_an_axis = third_axis != path and third_axis.is_file()  # acc_x, acc_y and acc_z
    return beside if beside != path and beside.is_file() and not is_an_axis else None


def arrays_in(path: Path) -> dict[str, StoredArray]:
    name, suffix = str(path), path.suffix.lower()
    if suffix == ".mat":
        return matlab.arrays_in(path)
    if suffix in hdf5.SUFFIXES:
        return hdf5.arrays_in(path)
    if suffix in TORCH:
        return _tensors(load_torch_file(path), name)
    if suffix == ".npy":
        return {"x": _numpy_array(name, suffix, partial(path.open, "rb"), path.stat().st_size)}
    return {key: _npz_array(path, member) for key, member in arrays.npz_members(path).items()}


def _suffix(path: Path) -> str:
    if not path.is_file() or path.stat().st_size == 0:
        raise DeployError(f"{path} is empty")
    suffix, inner = path.suffix.lower(), Path(path.stem).suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods"):
        raise DeployError(f"{path} is a workbook; save its sheet as CSV in UTF-8")
    if suffix == ".gz" and inner in (*text.SUFFIXES, *_NAMED):
        raise DeployError(f"{path} is compressed; unpack it first")
    return suffix


def _is_idx(path: Path) -> bool:
    is_other = path.suffix.lower() in (*_NAMED, ".bin", ".wav")
    return not is_other and (path.suffix.lower() == ".gz" or bool(re.search("idx|ubyte", path.name.lower())))


def _read_npz(path: Path) -> Contents:
    held = arrays.npz_members(path)
    x, y = choose_keys(held, str(path), f", or name them, as in {path}:x=NAME:label=NAME")
    samples = arrays.open_npz_member(path, held[x])
    if y is None:
        return Contents(samples)
    if is_text((labels := _npz_array(path, held[y])).dtype):
        return Contents(samples, labels.read(f"{y} in {path}"))
    return Contents(with_labels(samples, arrays.open_npz_member(path, held[y])))


def _npz_array(path: Path, member: Any) -> StoredArray:
    return _numpy_array(str(path), ".npz", partial(arrays.npz_member, path, member), member.file_size)


def _numpy_array(name: str, form: str, opener: arrays.Opener, size: int) -> StoredArray:
    with arrays.reading(name, form), opener() as file:
        header = arrays.npy_header(file)

    def whole() -> np.ndarray:
        with arrays.reading(name, form), opener() as file:
            values = arrays.read_whole(file, arrays.npy_header(file), name)
            arrays.verify_checksum(file)
        return values

    def along(axis: int) -> Store | None:
        return None if axis else arrays.array_file(name, form, opener, arrays.npy_header, size)

    return StoredArray(
        header.shape, header.dtype, partial(_refuse_objects, name) if header.dtype.hasobject else whole, along
    )


def _refuse_objects(name: str) -> np.ndarray:
    raise DeployError(
        f"{name} holds pickled objects, and loading those could run code; save text as array.astype(str)"
    )


def _tensors(loaded: Any, name: str) -> dict[str, StoredArray]:
    if isinstance(loaded, tuple | list):
        loaded = dict(zip("xy", loaded, strict=False))
    items = loaded.items() if isinstance(loaded, Mapping) else [("x", loaded)]
    kept = (
        (key, value)
        for key, value in items
        if hasattr(value, "shape") or isinstance(value, int | float | str)
    )
    return {str(key): in_memory(np.array(v) if isinstance(v, str) else as_array(v, name)) for key, v in kept}
