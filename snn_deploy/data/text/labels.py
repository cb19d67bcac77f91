"""A text file of labels: one a line, or a table that may name each sample."""

from collections.abc import Callable, Sequence
from pathlib import Path, PureWindowsPath
from unicodedata import normalize

import numpy as np

from snn_deploy.data.labels import as_classes
from snn_deploy.data.selection import EACH_ROW, FileSelection
from snn_deploy.data.store import Store
from snn_deploy.data.text import names
from snn_deploy.data.text.columns import row_numbers, which_labels
from snn_deploy.data.text.numbers import POINT, are_whole, count_up, numbers
from snn_deploy.data.text.sheet import Sheet, read_sheet
from snn_deploy.messages.errors import DeployError

# A table may name the file data/dog/007.wav so, or as dog/007.wav, 007.wav, 007 or 7.
_SPELLINGS: tuple[Callable[[PureWindowsPath], object], ...] = (
    lambda path: path.parts,
    lambda path: path.parts[-2:],
    lambda path: path.name,
    lambda path: path.stem,
    lambda path: path.stem.lstrip("0"),
)


def read_labels(path: Path, selection: FileSelection, samples: Store) -> tuple[np.ndarray, np.ndarray | None]:
    """All the labels in the file, and the row of each of the `samples` if the file names those."""
    selection.allow("a table of labels", "label", "sample", "header", "decimal")
    sheet = read_sheet(path, selection)
    if len(sheet) == 1 and len(sheet.columns) == samples.count != 1:  # all in one line
        return _in_one_line(sheet), None
    if not len(sheet):
        raise DeployError(f"{path} has a header, but no labels")
    said = sheet.picked(text) if (text := selection.get("label")) else []
    key = _key_column(sheet, selection, said)
    labels = sheet.numbers_or_text(said or _label_columns(sheet, key, selection))
    if key is not None:
        return labels, _rows_of(sheet, key, samples, selection)
    if (
        len(labels) - 1 == samples.count
        and _may_be_a_header(labels)
        and not (any(sheet.header.names) or selection.get("header"))
    ):
        raise selection.question(
            f"{path} has one line more than {samples.name} has samples",
            {f"its first line, {labels[0]}, is a header": {"header": "yes"}},
        )
    return labels, None


def _in_one_line(sheet: Sheet) -> np.ndarray:
    """Also in brackets, as Python and MATLAB print a list."""
    if not np.isnan(sheet.values[0, sheet.columns]).any():
        return sheet.numbers(sheet.columns)[0]
    cells = np.array(sheet.row(0), object)[sheet.columns]
    if cells[0].startswith("[") and not cells[0].endswith("]"):
        cells = np.array([cell.strip("[]'") for cell in cells], object)
    values = numbers(list(cells), POINT)
    return values if np.isfinite(values).all() else cells


def _may_be_a_header(labels: np.ndarray) -> bool:
    """A word that is no other label, or the 0 by which pandas names a column."""
    return labels[0] not in labels[1:] if labels.dtype.hasobject else labels.ndim == 1 and labels[0] == 0


def names_its_samples(path: Path, selection: FileSelection) -> bool:
    sheet = read_sheet(path, selection)
    said = sheet.picked(text) if (text := selection.get("label")) else []
    return len(sheet) > 1 and _key_column(sheet, selection, said) is not None


def _key_column(sheet: Sheet, selection: FileSelection, labels: list[int]) -> int | None:
    if said := selection.get("sample"):
        return None if said == EACH_ROW else sheet.one(said)
    named = sheet.named(names.FILE) + sheet.named((*names.SERIES, "id"))
    first = sheet.columns[0]
    if not named and len(sheet.columns) > 1 and not sheet.header.numeric[first]:
        named = [first] if len(set(sheet.cells(first))) == len(sheet) else []
    return next((column for column in named if column not in labels), None)


def _label_columns(sheet: Sheet, key: int | None, selection: FileSelection) -> list[int]:
    unused = {key, *row_numbers(sheet), *sheet.named((*names.ROW, *names.FILE, *names.SERIES))}
    rest = [column for column in sheet.columns if column not in unused]
    if len(rest) == 2 and len(sheet) > 2 and not any(sheet.header.names) and count_up(sheet.cells(rest[0])):
        return rest[1:]
    if len(found := sheet.named(names.LABEL) or rest) == 1:
        return found
    if not found:
        raise DeployError(f"{sheet.name} has no column of labels")
    if found == rest and all(sheet.header.numeric[column] for column in rest):
        values = sheet.numbers(rest)
        are_targets_or_steps = not are_whole(values) or not any(sheet.header.names)
        if are_targets_or_steps or as_classes(values) is not None:
            return rest
    raise which_labels(sheet, selection, found, f"{sheet.name} has several columns that may be labels")


def _rows_of(sheet: Sheet, key: int, samples: Store, selection: FileSelection) -> np.ndarray | None:
    keys, in_order = sheet.text(key).tolist(), selection.spelled(sample=EACH_ROW)
    if samples.keys is not None:
        if (rows := _matched(samples.keys, keys)) is not None:
            return rows
        stems = {_SPELLINGS[-1](PureWindowsPath(each)) for each in keys}
        lacking = [each for each in samples.keys if _SPELLINGS[-1](PureWindowsPath(each)) not in stems]
        fault = f"does not name {lacking[0]}" if lacking else "names a sample twice"
        raise DeployError(
            f"{sheet.words(key)} of {sheet.name} {fault}; "
            f"if its rows are in the samples' order, give {in_order}"
        )
    if not count_up(keys) and count_up(sorted(keys, key=lambda each: (len(each), each))):
        raise DeployError(
            f"{sheet.words(key)} of {sheet.name} numbers the samples in another order than its rows; "
            f"sort them by it or, if they are in the samples' order, give {in_order}"
        )
    return None


def _matched(wanted: Sequence[str], keys: list[str]) -> np.ndarray | None:
    if list(wanted) == keys:
        return np.arange(len(keys))
    wanted_paths, paths = (
        [PureWindowsPath(normalize("NFKC", key)) for key in each] for each in (wanted, keys)
    )  # either slash
    for spelling in _SPELLINGS:
        rows = {spelling(path): row for row, path in enumerate(paths)}
        found = [rows.get(spelling(path)) for path in wanted_paths]
        if len(rows) == len(keys) and None not in found and len(set(found)) == len(found):
            return np.array(found)
    return None
