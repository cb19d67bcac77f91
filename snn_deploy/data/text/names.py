"""The names by which a column says what it holds."""

import re
import unicodedata

from snn_deploy.data.store import LABEL_KEYS

LABEL = (*(key for key in LABEL_KEYS if key != "y"), "class", "classes", "class_id", "classid", "class_name")
TIME = ("t", "ts", "time", "times", "timestamp", "timestamps", "time_stamp", "datetime", "date")
STEP = ("step", "timestep", "time_step", "frame")
SERIES = tuple(
    stem + ending
    for stem in ("sample", "series", "sequence", "trial", "recording")
    for ending in ("", "_id", "id")
)
FILE = ("file", "filename", "file_name", "fname", "path", "filepath", "file_path")
ROW = ("id", "index", "idx", "row", "row_id", "unnamed_0")
CHANNEL = ("channel", "channels", "unit", "units", "neuron", "neuron_id", "sender", "address", "addr")
POLARITY = ("p", "pol", "polarity", "on")
KNOWN = frozenset((*LABEL, *TIME, *STEP, *SERIES, *FILE, *ROW, *CHANNEL, *POLARITY, "x", "y"))

_UNITS = {
    spelling: spellings[0]
    for spellings in (
        ("s", "sec", "secs", "second", "seconds"),
        ("ms", "msec", "millis", "milliseconds"),
        ("us", "\u03bcs", "usec", "micros", "microseconds"),
        ("ns", "nsec", "nanos", "nanoseconds"),
    )
    for spelling in spellings
}


def plain(name: str) -> str:
    """`Sample ID` gives sample_id, and `Time (ms)` time."""
    return name_and_unit(name)[0]


def name_and_unit(name: str) -> tuple[str, str | None]:
    """Only a time has a unit."""
    words = _words(name)
    if words and words[-1] in _UNITS and (stem := "_".join(words[:-1])) in TIME:
        return stem, _UNITS[words[-1]]
    return "_".join(words), None


def unit_in(cell: str) -> str | None:
    """Of time, from a row of units: `ms` or `[ms]`."""
    return _UNITS.get("_".join(_words(cell)))


def _words(text: str) -> list[str]:
    return re.findall(r"[^\W_]+", unicodedata.normalize("NFKC", text).lower())
