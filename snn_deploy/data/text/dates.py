"""The order of dates, in ISO 8601 or as a spreadsheet has rewritten them."""

import re
from contextlib import suppress
from datetime import datetime

import numpy as np

from snn_deploy.messages.errors import DeployError

_DAYS_AND_MONTHS = ("%d %m", "%m %d", "%d %b", "%b %d", "%d %B", "%B %d")
_DAYS = ("%Y %m %d", *(f"{start} {year}" for start in _DAYS_AND_MONTHS for year in ("%Y", "%y")))
_MARKS = re.compile(r"[-./, ]+")


def places_in_time(cells: list[str], series: list[np.ndarray], name: str) -> np.ndarray:
    """Numbers in the order of the dates. Text that is no date keeps the order of its rows."""
    with suppress(ValueError, TypeError):
        return _seconds([datetime.fromisoformat(cell) for cell in cells])
    cells, readings = [_MARKS.sub(" ", cell) for cell in cells], []
    for form in _forms(cells[0]):
        with suppress(ValueError):
            readings.append(_seconds([datetime.strptime(cell, form) for cell in cells]))
    if not readings:
        return np.arange(len(cells))
    rising = [times for times in readings if all((np.diff(times[rows]) >= 0).all() for rows in series)]
    orders = [
        np.concatenate([np.argsort(times[rows], kind="stable") for rows in series]) for times in readings
    ]
    if not rising and any((order != orders[0]).any() for order in orders):
        raise DeployError(
            f"the order of the dates in {name} depends on whether day or month comes first; "
            "write them as 2024-01-31, or sort the rows by them"
        )
    return (rising or readings)[0]


def _seconds(moments: list[datetime]) -> np.ndarray:
    return np.array([(moment - moments[0]).total_seconds() for moment in moments])


def _forms(cell: str) -> list[str]:
    """For `strptime`, with spaces for all marks but the colons."""
    if not (clock := re.search(r"\d\d?:\d\d(:\d\d)?( \d{1,6})?( [AP]M)?$", cell, re.IGNORECASE)):
        return list(_DAYS)
    seconds, fraction, half = map(bool, clock.groups())
    time = ("%I:%M" if half else "%H:%M") + ":%S" * seconds + " %f" * fraction + " %p" * half
    return [f"{day} {time}" for day in _DAYS] if clock.start() else []
