"""Choose the reader for a source of data, and find its labels."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from snn_deploy.data import arrays
from snn_deploy.data.classes import Classes, parsed_classes
from snn_deploy.data.folders import SORTED, FileOrder
from snn_deploy.data.images import open_images
from snn_deploy.data.labels import with_labels
from snn_deploy.data.objects import open_object
from snn_deploy.data.samples import Numbers, Samples
from snn_deploy.data.scoring import Predict
from snn_deploy.data.store import AS_EVENTS, Chunk, Store
from snn_deploy.files import user_code
from snn_deploy.files.torch_files import load_torch_file
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.keywords import public

_LABEL_WORDS = {"images": "labels", "data": "labels", "inputs": "targets", "x": "y", "X": "y", "idx3": "idx1"}
_SAMPLE_WORD = re.compile(rf"(?<![A-Za-z])({'|'.join(_LABEL_WORDS)})(?![A-Za-z])")


@public
def open_samples(
    source: Any,
    *,
    labels: Any = None,
    limit: int | None = None,
    mean: Numbers | None = None,
    std: Numbers | None = None,
    divide_by: float | None = None,
    classes: Classes = None,
    predict: Predict | str | None = None,
) -> Samples:
    """Open a path, `file.py:function`, an array, a tensor, (x, y), a Dataset or a DataLoader.

    `labels`, a path or an array, takes the place of any labels in the source. `classes` and `predict` are
    as for `simulate`. The values are divided by `divide_by`, and then normalised by `mean` and `std`.
    """
    if isinstance(source, Samples):
        return source.scored_by(classes, predict).divided_by(divide_by)
    order = FileOrder(parsed_classes(classes), pairs=labels is not None)
    with file_errors():
        store = open_store(source, labels is None, order)
    return (
        Samples(relabelled(store, labels, order), limit, mean, std)
        .scored_by(classes, predict)
        .divided_by(divide_by)
    )


def relabelled(store: Store, labels: Any, order: FileOrder) -> Store:
    if labels is None:
        return store
    with file_errors():
        return with_labels(store, open_store(labels, False, order))


@contextmanager
def file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DeployError(f"cannot read {error.filename}: {error.strerror}") from error


def open_store(source: Any, find_labels: bool, order: FileOrder = SORTED) -> Store:
    if not isinstance(source, str | os.PathLike):
        return open_object(source, "the data")
    path = Path(source)
    if not path.exists() and user_code.is_spec(spec := str(source)):
        return open_object(from_code(spec), spec)
    folders, files = folders_and_files(path, order)
    if folders:
        return open_images(folders, order, str(path))
    stores = [_open_path(file, find_labels) for file in files]
    return stores[0] if path.exists() else _joined(str(path), stores)


def folders_and_files(path: Path, order: FileOrder) -> tuple[list[Path], list[Path]]:
    """What a path or a pattern names: the one or the other."""
    paths = [path] if path.exists() else order.of(matching(path), str(path))
    folders, files = [each for each in paths if each.is_dir()], [each for each in paths if not each.is_dir()]
    if folders and files:
        raise DeployError(f"{path} matches both the folder {folders[0]} and the file {files[0]}; narrow it")
    return folders, files


def from_code(spec: str) -> Any:
    found = user_code.resolve(spec)
    with user_code.running(f"call {spec}"):
        return found() if callable(found) else found


def matching(pattern: Path) -> list[Path]:
    """The paths that a glob matches. Its leading folders, as far as they exist, are taken literally."""
    base = next((parent for parent in pattern.parents if parent.is_dir()), pattern)
    parts = pattern.relative_to(base).parts
    rest = [part if part == "**" else re.sub(r"\*+", "*", part) for part in parts]
    if not rest or not (matches := sorted(base.glob("/".join(rest)))):
        raise DeployError(f"there is no file or folder {pattern}")
    return matches


def labels_beside(path: Path) -> Path | None:
    """The file whose name says that it holds this one's labels, as y_test.npy does for x_test.npy."""
    beside = path.with_name(_SAMPLE_WORD.sub(lambda word: _LABEL_WORDS[word[0]], path.name))
    return beside if beside != path and beside.is_file() else None


def _open_path(path: Path, find_labels: bool) -> Store:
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
                f"a folder of images or file.py:function; {AS_EVENTS}"
            )
    if find_labels and (beside := labels_beside(path)):
        return with_labels(read(path), read(beside))
    return read(path)


def _joined(name: str, stores: list[Store]) -> Store:
    counts = [store.count for store in stores if store.count is not None]
    total = sum(counts) if len(counts) == len(stores) else None
    warnings = tuple(text for store in stores for text in store.warnings)

    def chunks(size: int) -> Iterator[Chunk]:
        return (chunk for store in stores for chunk in store.chunks(size))

    return Store(name, total, chunks, warnings=warnings)
