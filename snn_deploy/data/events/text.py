"""A table with an event in each row: one recording, or several if a column names them."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from snn_deploy.data.events.recording import Labelled, Recording, Recordings, check_events, numbered
from snn_deploy.data.selection import NONE, WHOLE_FILE, FileSelection
from snn_deploy.data.text import names
from snn_deploy.data.text.columns import MOST_ASKED, is_constant_in, row_numbers, rows_by_sample, which_labels
from snn_deploy.data.text.numbers import are_whole
from snn_deploy.data.text.sheet import Sheet, read_sheet
from snn_deploy.messages.errors import DeployError

_NAMES = {"t": names.TIME, "x": ("x", *names.CHANNEL), "y": ("y",), "p": names.POLARITY}
_USUAL_ORDERS = {2: ("tx", "xt"), 4: ("xytp", "txyp", "xypt")}


def read_event_table(path: Path, selection: FileSelection) -> Recordings:
    selection.allow("a table of events", *_NAMES, "label", "sample", "header", "decimal")
    sheet = read_sheet(path, selection)
    columns = _event_columns(sheet, selection)
    values = {key: sheet.numbers([column])[:, 0] for key, column in columns.items()}
    unit = sheet.header.time_unit(columns["t"])
    if unit == "ns":
        values["t"], unit = values["t"] / 1000, "us"
    sample = _columns_for(sheet, selection, "sample", (*names.SERIES, *names.FILE))
    label = _columns_for(sheet, selection, "label", names.LABEL)
    if selection.get("label") is None and len(label) > 1:
        raise which_labels(sheet, selection, label, f"{path} has several columns that may be labels")
    _ask_of_other_columns(sheet, selection, {*columns.values(), *sample, *label}, bool(sample))
    rows = rows_by_sample(sheet, sample) if sample else {"": np.arange(len(sheet))}
    keys, groups = list(rows), list(rows.values())
    check_events(max(map(len, groups), default=0), str(path))

    def at(index: int) -> Labelled:
        own = {key: column[groups[index]] for key, column in values.items()}
        name = f"recording {keys[index]} of {path}" if sample else str(path)
        return Recording(name, own["t"], own["x"], own.get("y"), own.get("p"), unit), None

    recordings = replace(numbered(str(path), len(groups), at), keys=tuple(keys) if sample else (str(path),))
    if not label or not len(sheet):
        return recordings
    labels = sheet.numbers_or_text(label)
    if not is_constant_in(groups, labels):
        raise DeployError(
            f"the label changes within a recording of {path}; "
            f"name the columns that tell recordings apart, as in {selection.spelled(sample='trial')}"
        )
    return replace(recordings, labels=labels[[each[0] for each in groups]])


def _columns_for(sheet: Sheet, selection: FileSelection, key: str, known: tuple[str, ...]) -> list[int]:
    if (said := selection.get(key)) is None:
        return sheet.named(known)
    return [] if said in (NONE, WHOLE_FILE) else sheet.picked(said)


def _event_columns(sheet: Sheet, selection: FileSelection) -> dict[str, int]:
    if not any(sheet.header.names) and not any(map(selection.get, _NAMES)):
        return _by_their_values(sheet, selection)
    found = {key: _columns_for(sheet, selection, key, known) for key, known in _NAMES.items()}
    for key, columns in found.items():
        if len(columns) > 1 or (key in "tx" and not columns):
            raise DeployError(
                f"{sheet.name} has {len(columns) or 'no'} columns for {key}, and events need one. "
                "Call them t, x, y and p, or t and channel, or give their names or numbers, "
                f"as in {selection.source}:t=1:x=2"
            )
    return {key: columns[0] for key, columns in found.items() if columns}


def _by_their_values(sheet: Sheet, selection: FileSelection) -> dict[str, int]:
    """The usual order in which places are whole, polarities have two values, and the times rise."""
    values = sheet.numbers(sheet.columns).T
    orders = [
        dict(zip(order, range(len(order)), strict=True)) for order in _USUAL_ORDERS.get(len(values), ())
    ]
    fitting = [
        order
        for order in orders
        if all(are_whole(values[place]) for key, place in order.items() if key != "t")
        and ("p" not in order or np.isin(values[order["p"]], (-1, 0, 1)).all())
    ]
    # Spikes are as often listed by neuron as by time, so of two columns the rising one may be either.
    rising = [order for order in fitting if "p" in order and _rises(values[order["t"]])]
    left = [{key: sheet.columns[place] for key, place in order.items()} for order in rising or fitting]
    if len(left) == 1:
        return left[0]
    if not left:
        raise DeployError(
            f"{sheet.name} has no header, and its columns fit no usual order; "
            f"number them, as in {selection.source}:t=1:x=2"
        )
    answers = {
        f"they are {', '.join(order)}": {key: str(c + 1) for key, c in order.items()} for order in left
    }
    raise selection.question(f"the columns of {sheet.name} have no names", answers)


def _rises(times: np.ndarray) -> bool:
    return bool((np.diff(times) >= 0).all() and times[0] < times[-1])


def _ask_of_other_columns(sheet: Sheet, selection: FileSelection, used: set[int], has_samples: bool) -> None:
    """One that tells recordings apart would else merge them in silence."""
    if has_samples or selection.get("sample"):
        return
    known = {*used, *row_numbers(sheet)}
    for column in [each for each in sheet.columns if each not in known][:MOST_ASKED]:
        if 1 < len(set(sheet.cells(column))) <= len(sheet) // 2:
            answers = {
                "it names the recordings": {"sample": sheet.spelled(column)},
                "the file is one recording, and each row one event": {"sample": WHOLE_FILE},
            }
            raise selection.question(
                f"{sheet.words(column)} of {sheet.name} sorts its events into groups", answers
            )
