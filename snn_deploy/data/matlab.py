"""The arrays of a MATLAB file. The fields of a struct are named as `struct/field`."""

import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from snn_deploy.data import hdf5
from snn_deploy.data.arrays import MAX_SAMPLE_BYTES, reading
from snn_deploy.data.named import StoredArray, in_memory
from snn_deploy.files.trial import try_reading
from snn_deploy.messages.errors import DeployError

MAX_NESTING = 8  # structs within structs

_VERSION_7_3 = (b"\0\2IM", b"\2\0MI")  # the end of the header, in either order of bytes


def try_files(paths: Sequence[Path]) -> None:
    """All at once, which is quicker than one by one."""
    newer = {path for path in paths if _is_hdf5(path)}
    older = [path for path in paths if path not in newer]
    if large := [path for path in older if path.stat().st_size > MAX_SAMPLE_BYTES]:
        raise DeployError(f"{large[0]} is over the limit of {MAX_SAMPLE_BYTES >> 30} GiB; save it with -v7.3")
    try_reading(newer, "MATLAB")
    try_reading(older, "MATLAB", is_hdf5=False)


def arrays_in(path: Path) -> dict[str, StoredArray]:
    from scipy.io import loadmat  # slow to import

    try_files([path])
    if _is_hdf5(path):
        return hdf5.arrays_in(path, from_matlab=True)
    # Without mat_dtype, doubles that are whole would come as the bytes that MATLAB packs them into.
    with reading(str(path), "MATLAB"), path.open("rb") as file, warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("error", np.exceptions.ComplexWarning)
        try:
            variables = loadmat(file, mat_dtype=True)
        except np.exceptions.ComplexWarning as error:
            raise DeployError(f"{path} holds complex numbers; save their parts as real arrays") from error
    found = {key: value for key, value in variables.items() if not key.startswith("__")}
    return dict(_flattened(found, "", path))


def _flattened(variables: dict[str, Any], prefix: str, path: Path) -> Iterator[tuple[str, StoredArray]]:
    from scipy.io.matlab import MatlabOpaque
    from scipy.sparse import issparse

    if prefix.count("/") > MAX_NESTING:
        raise DeployError(f"{path} nests structs over {MAX_NESTING} deep, which is the limit")
    for key, value in variables.items():
        if isinstance(value, MatlabOpaque):
            raise DeployError(
                f"{path} holds a table, a string or a categorical array, which only MATLAB can read; "
                "save it as numbers, or as cellstr(...)"
            )
        if issparse(value):
            yield prefix + key, StoredArray(value.shape, value.dtype, value.toarray)
        elif isinstance(value, np.ndarray) and value.dtype.names:
            fields = {
                name: value[name].item() if value.size == 1 else value[name] for name in value.dtype.names
            }
            yield from _flattened(fields, f"{prefix}{key}/", path)
        elif isinstance(value, np.ndarray):
            yield (
                prefix + key,
                _cells(value, f"{prefix}{key} in {path}") if value.dtype.hasobject else in_memory(value),
            )


def _cells(cells: np.ndarray, name: str) -> StoredArray:
    """A cell array, or one field of an array of structs: a sample or a label in each cell."""
    items = [np.asarray(item) for item in cells.ravel()]
    if items and cells.size == max(cells.shape):
        if all(item.size == 1 and item.dtype.kind in "Ubuif" for item in items):
            return in_memory(np.array([item.item() for item in items]))
        if all(item.shape == items[0].shape and item.dtype.kind in "buif" for item in items):
            return in_memory(np.stack(items))

    def refuse() -> np.ndarray:
        raise DeployError(
            f"the cells of {name} must be a row or a column of texts, or of arrays of one shape"
        )

    return StoredArray((cells.size, *(items[0].shape if items else ())), np.dtype(float), refuse)


def _is_hdf5(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(128).endswith(_VERSION_7_3)
