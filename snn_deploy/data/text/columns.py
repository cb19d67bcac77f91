"""Which columns of a table are input, labels, time or the sample's name."""

from dataclasses import dataclass

import numpy as np

from snn_deploy.data.selection import EACH_ROW, NONE, WHOLE_FILE, FileSelection
from snn_deploy.data.text import names
from snn_deploy.data.text.sheet import Sheet
from snn_deploy.messages.errors import DeployError

MOST_ASKED = 6


@dataclass(frozen=True)
class Columns:
    """`others` are text, and have no part yet."""

    inputs: list[int]
    labels: list[int]
    time: int | None
    sample: list[int]
    others: list[int]


def columns_of(sheet: Sheet, selection: FileSelection) -> Columns:
    """By what the user said, or else by their names."""
    said = {key: _said(sheet, selection, key) for key in ("x", "label", "t", "sample")}
    taken = {column for columns in said.values() for column in columns or ()}

    def named(*wanted: str) -> list[int]:
        return [column for column in sheet.named(wanted) if column not in taken]

    times, series, ids = named(*names.TIME, *names.STEP), named(*names.SERIES), named(*names.ROW, *names.FILE)
    labels = named(*names.LABEL) or _y_as_label(sheet, named("y"), [*times, *series, *ids])
    unused = {*taken, *series, *ids, *row_numbers(sheet)}
    unused |= {*(times if said["t"] != [] else ()), *(labels if said["label"] != [] else ())}
    rest = [column for column in sheet.columns if column not in unused]
    inputs = said["x"] or [column for column in rest if sheet.header.numeric[column]]
    if not inputs:
        raise DeployError(f"{sheet.name} has no column of numbers to give the model")
    if said["label"] is None and len(labels) > 1 and not selection.labels_elsewhere:
        raise which_labels(sheet, selection, labels, f"{sheet.name} has several columns that may be labels")
    if len(said["t"] or ()) > 1:
        raise DeployError(f"t in {selection.spelled()} must be one column")
    times.sort(key=lambda column: not sheet.header.numeric[column])
    return Columns(
        inputs=inputs,
        labels=labels[:1] if said["label"] is None else said["label"],
        time=next(iter(times if said["t"] is None else said["t"]), None),
        sample=(series or named("id")) if said["sample"] is None else said["sample"],
        others=[column for column in rest if not sheet.header.numeric[column]],
    )


def row_numbers(sheet: Sheet) -> list[int]:
    """The first column, if it alone has no name, as pandas and R write their index."""
    first, *others = sheet.columns or [0]
    header = sheet.header.names
    return [first] if others and not header[first] and all(header[column] for column in others) else []


def which_labels(sheet: Sheet, selection: FileSelection, columns: list[int], question: str) -> DeployError:
    answers = {
        f"{sheet.words(c)} holds the labels": {"label": sheet.spelled(c)} for c in columns[:MOST_ASKED]
    }
    if selection.keyword != "labels":
        answers["it has no labels"] = {"label": NONE}
    return selection.question(question, answers)


def is_constant_in(groups: list[np.ndarray], values: np.ndarray) -> bool:
    return all((values[rows] == values[rows[0]]).all() for rows in groups)


def rows_by_sample(sheet: Sheet, columns: list[int]) -> dict[str, np.ndarray]:
    """In the order in which the samples first appear."""
    rows: dict[tuple[str, ...], list[int]] = {}
    for row, key in enumerate(zip(*map(sheet.text, columns), strict=True)):
        rows.setdefault(key, []).append(row)
    return {", ".join(key): np.array(found) for key, found in rows.items()}


def _said(sheet: Sheet, selection: FileSelection, key: str) -> list[int] | None:
    text = selection.get(key)
    if text is None or (key == "sample" and text == WHOLE_FILE):
        return None
    return [] if text == (EACH_ROW if key == "sample" else NONE) else sheet.picked(text)


def _y_as_label(sheet: Sheet, y: list[int], unused: list[int]) -> list[int]:
    """Beside x or z it may be a coordinate, and alone it is the signal."""
    is_alone = not set(sheet.columns) - {*y, *unused}
    return [] if is_alone or sheet.named(("x", "z")) else y
