"""A NIR or NetX file as nested dictionaries. `nir.read` has no limits, and rejects some published files."""

import struct
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from snn_deploy.ir import MAX_NODES
from snn_deploy.targets import DeployError, check_heaps

MAX_NESTING = 32  # graphs within graphs
MAX_ARRAY_ELEMENTS = 2**27
MAX_BYTES = 2**32
MAX_STRINGS = 20 * MAX_NODES

Tree = dict[str, Any]


def read_tree(path: Path, kind: str) -> Tree:
    """Text comes as `str`, and numbers as arrays. All limits are checked before any array is read."""
    if not path.is_file():
        raise DeployError(f"there is no file {path}")
    try:
        check_heaps(path)
        with h5py.File(path, "r") as file:
            tree = _LimitCheck(path).visit(file, depth=0)
            return _loaded(file, tree)
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError, struct.error) as error:
        raise DeployError(f"cannot read {path}: it is truncated or damaged, or is no {kind} file") from error


class _LimitCheck:
    """Walks the file, checks what it declares against the limits, and gives references to its arrays."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._groups: set[h5py.h5g.GroupID] = set()
        self._bytes = 0

    def visit(self, group: h5py.Group, depth: int) -> Tree:
        self._require(group.id not in self._groups, "holds one group in two places")
        self._require(
            depth <= 2 * MAX_NESTING + 4, f"nests graphs over {MAX_NESTING} deep, which is the limit"
        )
        few = len(self._groups) <= 2 * MAX_NODES and len(group) <= MAX_NODES
        self._require(few, f"has over {MAX_NODES:,} nodes, which is the limit")
        self._groups.add(group.id)
        tree: Tree = {}
        for key in group:
            self._require(isinstance(group.get(key, getlink=True), h5py.HardLink), "links to other data")
            if isinstance(item := group[key], h5py.Group):
                tree[key] = self.visit(item, depth + 1)
            elif isinstance(item, h5py.Dataset) and item.shape is not None:
                tree[key] = self._checked(item).ref  # an open dataset takes tens of kilobytes
        return tree

    def _checked(self, array: h5py.Dataset) -> h5py.Dataset:
        self._require(not array.external and not array.is_virtual, "links to other data")
        limit = MAX_ARRAY_ELEMENTS if array.dtype.kind in "buif" else MAX_STRINGS
        self._require(array.size <= limit, f"declares an array of {array.size:,}; the limit is {limit:,}")
        self._bytes += array.size * array.dtype.itemsize
        self._require(self._bytes <= MAX_BYTES, f"declares over {MAX_BYTES >> 30} GiB, which is the limit")
        return array

    def _require(self, holds: bool, otherwise: str) -> None:
        if not holds:
            raise DeployError(f"{self._path} {otherwise}")


def _loaded(file: h5py.File, found: Tree | h5py.Reference) -> Any:
    if isinstance(found, dict):
        return {key: _loaded(file, value) for key, value in found.items()}
    item = file[found]
    if h5py.check_string_dtype(item.dtype):
        return item.asstr("utf-8")[()]
    return np.asarray(item[()]) if item.dtype.kind in "buif" else None
