"""Columns whose values belie the part that their names gave them."""

import re

import numpy as np

from snn_deploy.data.selection import FileSelection
from snn_deploy.data.text import names
from snn_deploy.data.text.columns import MOST_ASKED, Columns, is_constant_in, which_labels
from snn_deploy.data.text.numbers import are_whole
from snn_deploy.data.text.sheet import Sheet
from snn_deploy.messages.errors import DeployError

MOST_CLASSES = 1000  # of a column that is asked about; any may be named

_FEWEST_TO_SHOW_A_CLOCK = 5  # rows
_FRACTION = re.compile(r"(?<![\w.,])(?<!\d:)\d+[.,]\d+(?![.:\d])")  # but no part of a date or a time


def ask_for_unnamed_labels(
    sheet: Sheet, columns: Columns, groups: list[np.ndarray] | None, selection: FileSelection
) -> None:
    """If a column with no name that we know may hold them. `groups` has the rows of each series."""
    if columns.labels or selection.get("label") or selection.labels_elsewhere:
        return
    numeric = [] if selection.get("x") or len(columns.inputs) < 2 else columns.inputs
    inner = dict(zip(numeric[:1] + numeric[-1:], numeric[1:2] + numeric[-2:-1], strict=True))
    ends = [c for c in inner if not _is_one_of_a_row(sheet, c) or _stands_out(sheet.values[:, [c, inner[c]]])]
    found = {column: sheet.values[:, column] for column in ends if _may_be_classes(sheet.values[:, column])}
    found |= {column: sheet.cells(column) for column in columns.others[:MOST_ASKED]}
    if groups is not None:
        found = {c: v[[rows[0] for rows in groups]] for c, v in found.items() if is_constant_in(groups, v)}
    kinds = {column: len(set(values.tolist())) for column, values in found.items()}
    count = len(sheet if groups is None else groups)
    asked = [c for c in found if 1 < kinds[c] < max(count, MOST_ASKED)]
    # A file may hold one class. Such a label must not be fed to a model that takes any length.
    asked = asked or [c for c in found if c in ends and kinds[c] == 1 and count > 1]
    if [names.plain(sheet.header.names[column]) for column in numeric[-2:]] == ["x", "y"] and groups is None:
        asked = list(dict.fromkeys([*asked, numeric[-1]]))
    if asked:
        raise which_labels(
            sheet, selection, asked, f"{sheet.name} has no column called label, but may hold labels"
        )


def ask_of_a_clock(
    sheet: Sheet, columns: Columns, groups: list[np.ndarray] | None, selection: FileSelection
) -> None:
    """A first input that alone rises steadily may be time or a row's number, whatever it is called."""
    first, *others = columns.inputs
    rows = np.arange(len(sheet)) if groups is None else groups[0]
    if selection.get("x") or selection.get("t") or not others or len(rows) < _FEWEST_TO_SHOW_A_CLOCK:
        return
    own, last = (_rises_steadily(sheet.values[rows, column]) for column in (first, others[-1]))
    if not own or last or _is_one_of_a_row(sheet, first):
        return
    answers = {
        "it is time": {"t": sheet.spelled(first)},
        "it numbers the rows, and is no input": {"x": _as_ranges(others)},
        "it is an input": {"x": _as_ranges(columns.inputs)},
    }
    raise selection.question(f"{sheet.words(first)} of {sheet.name} rises in even steps", answers)


def refuse_numbers_as_text(sheet: Sheet, columns: Columns, selection: FileSelection) -> None:
    """Text is left out, but not such as tensor(0.5) or ="0.5"."""
    if selection.get("x") or not columns.others:
        return
    first, last = sheet.row(0), sheet.row(min(len(sheet), MOST_ASKED) - 1)
    for column in columns.others:
        if _FRACTION.search(first[column]) and _FRACTION.search(last[column]):
            raise DeployError(
                f"{sheet.words(column)} of {sheet.name} has numbers within text, as {first[column][:40]!r}; "
                f"save plain numbers, or leave it out by {selection.spelled(x=_as_ranges(columns.inputs))}"
            )


def _may_be_classes(values: np.ndarray) -> bool:
    return are_whole(values) and values.min() >= -1 and values.max() <= MOST_CLASSES


def _stands_out(pair: np.ndarray) -> bool:
    """As labels called Var5 do beside the fractions of Var4."""
    return np.ptp(pair[:, 0]) > 0 and not are_whole(pair[:, 1])


def _rises_steadily(values: np.ndarray) -> bool:
    """A recorder's clock jitters."""
    steps = np.diff(values)
    return bool((np.abs(steps - np.median(steps)) < np.median(steps) / 2).all())


def _as_ranges(columns: list[int]) -> str:
    """As `Sheet.picked` takes them."""
    runs = np.split(np.add(columns, 1), np.flatnonzero(np.diff(columns) != 1) + 1)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _is_one_of_a_row(sheet: Sheet, column: int) -> bool:
    """As pixel0 is beside pixel1, and acc_z beside acc_y."""

    def stem(name: str) -> str:
        return re.sub(r"\d+|[xyz]$|^[xyz]", "#", names.plain(name))

    own, *beside = (
        stem(sheet.header.names[c])
        for c in (column, column - 1, column + 1)
        if 0 <= c < len(sheet.header.names)
    )
    is_numbered = sheet.header.names[column].isdecimal()  # pandas' names say nothing
    return bool(own) and own in beside and not is_numbered
