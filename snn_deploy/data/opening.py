"""Choose the reader for a source of data, and find its labels."""

import os
import re
from pathlib import Path
from typing import Any

from snn_deploy import user_code
from snn_deploy.data import arrays
from snn_deploy.data.images import open_images
from snn_deploy.data.labels import with_labels
from snn_deploy.data.objects import open_object
from snn_deploy.data.samples import Numbers, Samples
from snn_deploy.data.store import Store
from snn_deploy.errors import DeployError
from snn_deploy.torch_files import load_torch_file

_LABEL_WORDS = {"images": "labels", "data": "labels", "inputs": "targets", "x": "y", "X": "y", "idx3": "idx1"}
_SAMPLE_WORD = re.compile(rf"(?<![A-Za-z])({'|'.join(_LABEL_WORDS)})(?![A-Za-z])")


def open_samples(
    source: Any,
    *,
    labels: Any = None,
    limit: int | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
) -> Samples:
    """Open a path, `file.py:function`, an array, a tensor, (x, y), a Dataset or a DataLoader.

    `labels`, a path or an array, takes the place of any labels in the source.
    """
    if isinstance(source, Samples):
        return source
    try:
        store = _open(source, find_labels=labels is None)
        if labels is not None:
            store = with_labels(store, _open(labels, find_labels=False))
    except OSError as error:
        raise DeployError(f"cannot read {error.filename}: {error.strerror}") from error
    return Samples(store, limit, mean, std)


def _open(source: Any, find_labels: bool) -> Store:
    if not isinstance(source, str | os.PathLike):
        return open_object(source, "the data")
    path = Path(source)
    if path.exists():
        return _open_path(path, find_labels)
    if user_code.is_spec(spec := str(source)):
        found = user_code.resolve(spec)
        with user_code.running(f"call {spec}"):
            found = found() if callable(found) else found
        return open_object(found, spec)
    if path.name and (matches := sorted(path.parent.glob(path.name))):
        return _joined(str(path), [_open_path(match, find_labels) for match in matches])
    raise DeployError(f"there is no file or folder {path}")


def _open_path(path: Path, find_labels: bool) -> Store:
    if path.is_dir():
        return open_images(path)
    if not path.is_file() or path.stat().st_size == 0:
        raise DeployError(f"{path} is empty")
    match path.suffix.lower():
        case ".npz":
            return arrays.open_npz(path)
        case ".pt" | ".pth":
            return open_object(load_torch_file(path), str(path))
        case ".bin":
            return arrays.open_cifar(path)
        case ".npy":
            read = arrays.open_npy
        case suffix if suffix == ".gz" or re.search("idx|ubyte", path.name.lower()):
            read = arrays.open_idx
        case ".py":
            raise DeployError(f"name the function that gives the data: {path}:function")
        case _:
            raise DeployError(
                f"cannot tell what {path} holds; data is .npz, .npy, .pt, IDX, a CIFAR .bin batch, "
                "a folder of images or file.py:function"
            )
    beside = path.with_name(_SAMPLE_WORD.sub(lambda word: _LABEL_WORDS[word[0]], path.name))
    if find_labels and beside != path and beside.is_file():
        return with_labels(read(path), read(beside))
    return read(path)


def _joined(name: str, stores: list[Store]) -> Store:
    counts = [store.count for store in stores if store.count is not None]
    total = sum(counts) if len(counts) == len(stores) else None
    return Store(name, total, lambda size: (chunk for store in stores for chunk in store.chunks(size)))
