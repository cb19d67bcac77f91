"""Read what `torch.save` wrote, without running any code that the file names."""

import argparse
import re
import types
import warnings
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from snn_deploy.errors import DeployError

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


def load_torch_file(path: Path) -> Any:
    """Tensors land on the CPU, and stay on disk until used where the format allows."""
    try:
        archive = zipfile.is_zipfile(path)
        with torch.serialization.safe_globals(_PLAIN_DATA), warnings.catch_warnings(action="ignore"):
            foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path) if archive else []
            with torch.serialization.safe_globals([(_Skipped, name) for name in foreign]):
                return torch.load(path, map_location="cpu", weights_only=True, mmap=archive)
    except OSError as error:
        raise DeployError(f"cannot read {path}: {error.strerror or error}") from error
    except Exception as error:  # a damaged pickle can raise anything
        raise DeployError(f"cannot read {path}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    if re.search("GLOBAL|Can only|unrecognized function|TorchScript", str(error)):
        return (
            "it holds Python objects, and loading those could run code. "
            "Save only tensors, as in torch.save(model.state_dict(), path)"
        )
    return "it is damaged, or was not written by torch.save"
