"""Read what `torch.save` wrote, without running any code that the file names."""

import argparse
import pickle
import re
import types
import warnings
import zipfile
from collections import OrderedDict
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import DeployError

_FIRST_SAFE_TORCH = "2.10"
_PIECE_BYTES = 2**24
_MOST_CLASSES_SKIPPED = 32  # in the old container, where each costs one more read

# The functions that pickle calls to rebuild an array and a scalar. NumPy 1 and 2 name their module apart.
_NUMPY_BUILDERS = (np.zeros(1).__reduce__()[0], np.float64(0).__reduce__()[0])

_PLAIN_DATA: list[Any] = [
    argparse.Namespace,
    types.SimpleNamespace,
    TensorDataset,
    np.ndarray,
    np.dtype,
    *{type(np.dtype(code)) for code in "?bBhHiIlLqQefdU"},
    *(
        (builder, f"numpy.{core}.multiarray.{builder.__name__}")  # type: ignore[union-attr]
        for builder in _NUMPY_BUILDERS
        for core in ("core", "_core")
    ),
]


class _Skipped:
    """Stands in for a class that is not plain data, such as a trainer's settings."""

    def __new__(cls, *args: object) -> Any:
        return OrderedDict()  # which the unpickler can fill with items as well as attributes


class _SkippedSequence:
    def __new__(cls, *args: object) -> Any:
        return []  # which the unpickler can append to


def load_torch_file(path: Path) -> Any:
    """Tensors land on the CPU, and stay on disk until used where the format allows."""
    if torch.__version__ < _FIRST_SAFE_TORCH:
        warn(
            f"With torch {torch.__version__}, a crafted file can run code as it is loaded (CVE-2026-24747). "
            f"Unless you trust {path}, use torch {_FIRST_SAFE_TORCH} or later."
        )
    try:
        check_archive(path, path)
        with _allowing(_PLAIN_DATA), warnings.catch_warnings(action="ignore"):
            return _load(path)
    except DeployError:
        raise
    except OSError as error:
        raise DeployError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:  # a damaged pickle can raise anything
        raise DeployError(f"cannot read {path}: {_cause(error)}") from error


def check_archive(file: Path | IO[bytes], name: object) -> None:
    """torch stores a checksum for each tensor, unless told not to, and never tests it."""
    if not zipfile.is_zipfile(file):
        return
    with zipfile.ZipFile(file) as archive:
        for member in (each for each in archive.infolist() if each.CRC):
            try:
                with archive.open(member) as content:
                    while content.read(_PIECE_BYTES):
                        pass
            except zipfile.BadZipFile as error:
                raise DeployError(
                    f"cannot read {name}: it is damaged, as {member.filename} fails its checksum"
                ) from error


def _load(path: Path) -> Any:
    """Every class that the file names and that is not plain data is replaced by an empty container."""
    archive = zipfile.is_zipfile(path)
    foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if archive else []
    while True:
        stand_ins = [
            (_SkippedSequence if name == "collections.deque" else _Skipped, name) for name in foreign
        ]
        try:
            with _allowing(stand_ins):
                return torch.load(path, map_location="cpu", weights_only=True, mmap=archive)
        except Exception as error:
            # torch cannot list the classes in its old container, but names the first that it meets.
            met = re.search(r"Unsupported global: GLOBAL (\S+)", str(error))
            if not met and not archive and foreign:
                raise pickle.UnpicklingError(f"GLOBAL {foreign[0]}") from error  # such as a whole model
            if not met or len(foreign) >= _MOST_CLASSES_SKIPPED:
                raise
            foreign.append(met[1] if "." in met[1] else f"builtins.{met[1]}")


def _allowing(entries: list[Any]) -> AbstractContextManager[None]:
    """torch's own context ends by removing its entries, even those that the caller had added before."""
    present = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals([entry for entry in entries if entry not in present])


def _cause(error: Exception) -> str:
    if re.search(f"Unsupported operand ({pickle.FRAME[0]}|{pickle.MEMOIZE[0]})", str(error)):
        return (
            "it was saved with pickle protocol 4 or later, which torch's safe loader does not read. "
            "Save it again with torch.save, without pickle_protocol"
        )
    if re.search("GLOBAL|Can only|unrecognized function|TorchScript", str(error)):
        return (
            "it holds Python objects, and loading those could run code. "
            "Save only tensors, as in torch.save(model.state_dict(), path)"
        )
    return "it is damaged, or was not written by torch.save"
