"""Read what `torch.save` wrote, without running any code that the file names."""

import argparse
import pickle
import re
import types
import warnings
import zipfile
from collections import OrderedDict
from contextlib import AbstractContextManager, ExitStack, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from snn_deploy.doubts import warn
from snn_deploy.errors import DeployError

_FIRST_SAFE_TORCH = "2.10"
_MOST_RETRIES = 32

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
        with _allowing(_PLAIN_DATA), warnings.catch_warnings(action="ignore"):
            return _load(path)
    except OSError as error:
        raise DeployError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:  # a damaged pickle can raise anything
        raise DeployError(f"cannot read {path}: {_cause(error, path)}") from error


def _load(path: Path) -> Any:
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
            if not met or len(foreign) >= _MOST_RETRIES:
                raise
            foreign.append(met[1] if "." in met[1] else f"builtins.{met[1]}")


def _allowing(entries: list[Any]) -> AbstractContextManager[None]:
    """torch's own context ends by removing its entries, even those that the caller had added before."""
    present = torch.serialization.get_safe_globals()
    return torch.serialization.safe_globals([entry for entry in entries if entry not in present])


def _cause(error: Exception, path: Path) -> str:
    if "Unsupported operand" in str(error) and (protocol := _protocol(path)) > 2:
        return (
            f"it was saved with pickle protocol {protocol}, which torch's safe loader does not read. "
            "Save it again with torch.save, without pickle_protocol"
        )
    if re.search("GLOBAL|Can only|unrecognized function|TorchScript", str(error)):
        return (
            "it holds Python objects, and loading those could run code. "
            "Save only tensors, as in torch.save(model.state_dict(), path)"
        )
    return "it is damaged, or was not written by torch.save"


def _protocol(path: Path) -> int:
    with suppress(Exception), ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(path.open("rb"))
        if zipfile.is_zipfile(path):
            archive = stack.enter_context(zipfile.ZipFile(file))
            file = archive.open(next(name for name in archive.namelist() if name.endswith("/data.pkl")))
        opcode, number = file.read(2)
        return number if opcode == pickle.PROTO[0] and number <= pickle.HIGHEST_PROTOCOL else 0
    return 0
