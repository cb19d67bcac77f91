"""Choose the reader for a source of data, and find its labels."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from snn_deploy.data import text
from snn_deploy.data.classes import TEXT, Classes, parsed_classes
from snn_deploy.data.contents import Contents, all_labels, joined
from snn_deploy.data.folders import FileOrder
from snn_deploy.data.labels import label_store, with_labels
from snn_deploy.data.objects import open_object, text_labels
from snn_deploy.data.readers import labels_beside, read_file, read_label_file, try_files
from snn_deploy.data.sample_files import open_folders
from snn_deploy.data.samples import Numbers, Samples
from snn_deploy.data.scoring import Predict
from snn_deploy.data.selection import FileSelection, selection_in
from snn_deploy.data.store import Store
from snn_deploy.data.text.labels import names_its_samples
from snn_deploy.files import user_code
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.keywords import public


@dataclass(frozen=True)
class FromCode:
    """What the function that `spec` names has given. It is called only once."""

    spec: str
    given: Any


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
        if labels is not None:  # they pair with files in an order that is settled as those are opened
            raise DeployError("these samples are open already; give labels to the call that opened them")
        samples = source.limited(limit)
        if mean is not None or std is not None:
            samples = samples.normalised(mean, std)
    else:
        samples = Samples(open_labelled(source, labels, classes, _open_store), limit, mean, std)
    return samples.scored_by(classes, predict).divided_by(divide_by)


def open_labelled(
    source: Any, labels: Any, classes: Classes, opener: Callable[[Any, FileOrder], Store]
) -> Store:
    """The samples that `opener` finds in `source`, with `labels` in place of their own.

    `opener` gets a path as a FileSelection, and `file.py:function` as FromCode.
    """
    order = FileOrder(parsed_classes(classes))
    with file_errors():
        source, labels = _resolved(source, "data"), _resolved(labels, "labels")
        if labels is None:
            return opener(source, order)
        is_file = isinstance(labels, FileSelection) and Path(labels.source).is_file()
        file = Path(labels.source) if is_file else None
        if isinstance(source, FileSelection):
            if file == Path(source.source) and (column := labels.get("label")):  # which is then no input
                return opener(source.saying(label=column), order)
            source = replace(source, labels_elsewhere=True, labels_file=file)
        order, store = replace(order, pairs=True), None
        if file and file.suffix.lower() in text.SUFFIXES and names_its_samples(file, labels):
            store = opener(source, replace(order, classes=TEXT))  # any order will do for samples with names
        if store is None or store.keys is None:
            store = opener(source, order)
        return with_labels(store, _open_labels(labels, store, order))


def _resolved(source: Any, keyword: str) -> Any:
    if not isinstance(source, str | os.PathLike):
        return source
    selection = selection_in(source, keyword)
    is_code = not selection.said and not Path(source).exists() and user_code.is_spec(str(source))
    return FromCode(str(source), _from_code(str(source))) if is_code else selection


def _open_labels(selection: Any, samples: Store, order: FileOrder) -> Store:
    if not isinstance(selection, FileSelection):
        given, name = with_its_name(selection)
        return text_labels(given, samples.name) or open_object(given, name)
    folders, files = folders_and_files(Path(selection.source), order)
    if folders:
        raise DeployError(f"{selection.source} is a folder; labels are a file, or a pattern of files")
    whose = samples if len(files) == 1 else replace(samples, count=None, keys=None)
    read = {str(file): found for file in files if (found := read_label_file(file, selection, whose))}
    if len(read) < len(files):
        return joined(selection.source, [read_file(file, selection) for file in files], labelled=False)
    values = all_labels({name: values for name, (values, _) in read.items()})
    _, rows = read[str(files[0])]
    return label_store(values, selection.source, files[0].suffix.lower() == ".mat", rows)


@contextmanager
def file_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise DeployError(f"cannot read {error.filename}: {error.strerror}") from error


def _open_store(selection: Any, order: FileOrder) -> Store:
    if not isinstance(selection, FileSelection):
        return open_object(*with_its_name(selection))
    folders, files = folders_and_files(Path(selection.source), order)
    if folders:
        return open_folders(folders, order, selection)
    try_files(files)
    return joined(selection.source, [_with_labels_beside(file, selection) for file in files], not order.pairs)


def with_its_name(source: Any) -> tuple[Any, str]:
    return (source.given, source.spec) if isinstance(source, FromCode) else (source, "the data")


def _with_labels_beside(path: Path, selection: FileSelection) -> Contents:
    if selection.labels_elsewhere or selection.get("label") or (beside := labels_beside(path)) is None:
        return read_file(path, selection)
    found = read_file(path, replace(selection, labels_elsewhere=True))
    if found.labels is not None:
        return found
    if read := read_label_file(beside, FileSelection(str(beside), keyword="labels"), found.samples):
        values, rows = read
        return replace(found, labels=values if rows is None else values[rows])
    return Contents(with_labels(found.samples, read_file(beside, FileSelection(str(beside))).samples))


def folders_and_files(path: Path, order: FileOrder) -> tuple[list[Path], list[Path]]:
    """What a path or a pattern names: the one or the other."""
    paths = [path] if path.exists() else order.of(matching(path), str(path))
    folders, files = [each for each in paths if each.is_dir()], [each for each in paths if not each.is_dir()]
    if folders and files:
        raise DeployError(f"{path} matches both the folder {folders[0]} and the file {files[0]}; narrow it")
    return folders, files


def _from_code(spec: str) -> Any:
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
