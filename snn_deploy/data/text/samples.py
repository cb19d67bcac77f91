"""A table as samples: one in each row, or series with a step in each row."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from snn_deploy.data.contents import Contents, cut_or_padded
from snn_deploy.data.selection import EACH_ROW, NONE, WHOLE_FILE, FileSelection
from snn_deploy.data.store import AS_EVENTS, array_store
from snn_deploy.data.text import names
from snn_deploy.data.text.columns import Columns, columns_of, is_constant_in, rows_by_sample
from snn_deploy.data.text.dates import places_in_time
from snn_deploy.data.text.doubts import ask_for_unnamed_labels, ask_of_a_clock, refuse_numbers_as_text
from snn_deploy.data.text.sheet import Sheet, read_sheet
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.words import counted

_MOST_NAMED = 8


def read_table(path: Path, selection: FileSelection) -> Contents:
    selection.allow("a table of samples", "x", "t", "label", "sample", "length", "header", "decimal")
    sheet = read_sheet(path, selection)
    if not len(sheet):
        raise DeployError(f"{path} has a header, but no samples")
    if not selection.get("x") and _holds_events(sheet):
        raise DeployError(
            f"{path} has the columns of events; {AS_EVENTS}. If they are input, name them, as in {path}:x=2,3"
        )
    columns = columns_of(sheet, selection)
    x = sheet.numbers(columns.inputs)
    y = sheet.numbers_or_text(columns.labels) if columns.labels else None
    samples = rows_by_sample(sheet, columns.sample) if columns.sample else {}
    groups = _series(sheet, columns, list(samples.values()), y, selection)
    ask_for_unnamed_labels(sheet, columns, groups, selection)
    ask_of_a_clock(sheet, columns, groups, selection)
    refuse_numbers_as_text(sheet, columns, selection)
    if groups is None and selection.get("length"):
        raise DeployError(f"length is for series, but each row of {path} was read as a sample")
    if groups is not None:
        x = _stacked(x, groups, sheet.name, selection)
    if groups is not None and y is not None:
        y = (
            y[[rows[0] for rows in groups]]
            if is_constant_in(groups, y)
            else _step_labels(y, groups, selection)
        )
    keys = tuple(samples) if len(samples) == len(x) else None
    if selection.get("sample") == WHOLE_FILE:
        is_one_row = len(sheet) == 1 and columns.time is None and not selection.get("length")
        x, keys = (
            (x[:, 0] if is_one_row else x).astype(float),
            (sheet.name,),
        )  # other files may have fractions
    advice = _advice(sheet, columns, groups is not None, selection)
    is_named = any(sheet.header.names) and not selection.get("x")
    inputs = tuple(names.plain(sheet.header.names[column]) for column in columns.inputs) if is_named else ()
    return Contents(replace(array_store(x, sheet.name), keys=keys, columns=inputs, advice=advice), y)


def _holds_events(sheet: Sheet) -> bool:
    has_a_place = sheet.named(names.CHANNEL) and len(sheet.columns) == len(sheet.named(tuple(names.KNOWN)))
    return bool(
        sheet.named(names.TIME) and (has_a_place or (sheet.named(("x",)) and sheet.named(names.POLARITY)))
    )


def _series(
    sheet: Sheet, columns: Columns, samples: list[np.ndarray], y: np.ndarray | None, selection: FileSelection
) -> list[np.ndarray] | None:
    """The rows of each series, in the order of time. None if each row is a sample."""
    said, everything = selection.get("sample"), np.arange(len(sheet))
    if said == EACH_ROW:
        return None
    times = None if columns.time is None else _times(sheet, columns.time, samples)
    has_several = 1 < len(samples) < len(sheet)
    if said == WHOLE_FILE:
        if has_several:
            raise DeployError(
                f"{sheet.name} must be one sample, "
                f"but its {sheet.words(columns.sample[0])} names {len(samples):,}"
            )
        return [_in_time(everything, times, sheet)]
    if has_several or said is not None:
        if said is None and times is None and sheet.named(("id",)) == columns.sample:
            raise _rows_or_series(
                sheet, selection, "rows share an id", "the rows of one id are a series", "id"
            )
        return [_in_time(rows, times, sheet) for rows in samples]
    if times is None or columns.time is None:
        return None
    if (groups := _repeats(times)) is not None:
        return groups
    steps = np.diff(times)
    if not ((steps >= 0).all() or (steps < 0).all()):
        time = sheet.words(columns.time)
        answers = {
            f"each row is a sample, and {time} is no input": {"sample": EACH_ROW},
            f"each row is a sample, and {time} is an input": {"sample": EACH_ROW, "t": NONE},
            "the rows are the steps of one series, out of order": {"sample": WHOLE_FILE},
        }
        raise selection.question(f"the times of {sheet.name} neither rise nor start again", answers)
    if y is not None and not is_constant_in([everything], y):
        raise _rows_or_series(sheet, selection, "the label changes with time", "it is one series", WHOLE_FILE)
    return [_in_time(everything, times, sheet)]


def _rows_or_series(
    sheet: Sheet, selection: FileSelection, doubt: str, series: str, sample: str
) -> DeployError:
    answers = {"each row is a sample": {"sample": EACH_ROW}, series: {"sample": sample}}
    return selection.question(f"in {sheet.name} {doubt}", answers)


def _times(sheet: Sheet, column: int, samples: list[np.ndarray]) -> np.ndarray:
    """A date takes its time of day from another column of time, if there is one."""
    if sheet.header.numeric[column]:
        return sheet.numbers([column])[:, 0]
    named = [each for each in sheet.named(names.TIME) if not sheet.header.numeric[each]]
    parts = sorted(named, key=lambda each: ":" in sheet.row(0)[each]) if column in named else [column]
    cells = [" ".join(each) for each in zip(*map(sheet.text, parts), strict=True)]
    series = samples if 1 < len(samples) < len(sheet) else [np.arange(len(sheet))]
    return places_in_time(cells, series, f"{sheet.words(column)} of {sheet.name}")


def _repeats(times: np.ndarray) -> list[np.ndarray] | None:
    """As in 0, 1, 2, 0, 1, 2."""
    groups = np.split(np.arange(len(times)), np.flatnonzero(np.diff(times) < 0) + 1)
    start_alike = all(len(rows) > 1 and (times[rows[:2]] == times[:2]).all() for rows in groups)
    return groups if len(groups) > 1 and start_alike else None


def _in_time(rows: np.ndarray, times: np.ndarray | None, sheet: Sheet) -> np.ndarray:
    cure = (
        f"if further columns tell its samples apart, name them all, as in {sheet.name}:sample=subject,trial"
    )
    if times is None:
        if (np.diff(rows) > 1).any():
            raise DeployError(f"{sheet.name} has no time, and the rows of a sample lie apart; {cure}")
        return rows
    if (np.diff(times[rows]) >= 0).all():
        return rows
    if len(np.unique(times[rows])) < len(rows):
        raise DeployError(f"{sheet.name} has a sample whose time goes back and repeats; {cure}")
    return rows[np.argsort(times[rows])]


def _stacked(x: np.ndarray, groups: list[np.ndarray], name: str, selection: FileSelection) -> np.ndarray:
    series = [cut_or_padded(x[rows], selection, len(groups)) for rows in groups]
    if (shortest := min(map(len, series))) != (longest := max(map(len, series))):
        raise DeployError(
            f"the series of {name} have from {shortest:,} to {longest:,} steps; "
            f"to cut them or pad them with zeros, give {selection.spelled(length=str(longest))}"
        )
    return np.stack(series)


def _step_labels(y: np.ndarray, groups: list[np.ndarray], selection: FileSelection) -> np.ndarray:
    length = int(selection.get("length") or len(groups[0]))
    if min(map(len, groups)) < length:
        raise DeployError(
            f"{selection.spelled()} has a label for each step, so its series can be cut but not padded"
        )
    return np.stack([y[rows[:length]] for rows in groups])


def _advice(sheet: Sheet, columns: Columns, are_series: bool, selection: FileSelection) -> str:
    listed = ", ".join(map(sheet.spelled, columns.inputs[:_MOST_NAMED])) + ", ..." * (
        len(columns.inputs) > _MOST_NAMED
    )
    row, other = ("a step", EACH_ROW) if are_series else ("a sample", WHOLE_FILE)
    return (
        f"Each row was read as {row}, with {counted(len(columns.inputs), 'column')} as input ({listed}). "
        f"To change that, add :sample={other}, :x=COLUMNS or :label=COLUMN to {selection.source}"
    )
