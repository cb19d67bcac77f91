"""One recording's events, and a collection of recordings."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from snn_deploy.data.classes import ClassNames
from snn_deploy.data.store import as_array
from snn_deploy.messages.errors import DeployError

MAX_EVENTS = 2**26
MAX_MICROSECONDS = 2**53  # float64 holds each whole number up to here
_CALENDAR_ERROR = 0.25  # microseconds: the spacing of float64 at today's seconds since 1970

MICROSECONDS = {"s": 10**6, "ms": 1000, "us": 1}
UNIT_RULE = "Without --time-unit, integer times are read as microseconds, and float times as seconds"

COLUMNS = {
    "x": ("x", "units"),
    "y": ("y",),
    "t": ("t", "ts", "time", "times", "timestamp", "timestamps"),
    "p": ("p", "pol", "polarity", "on"),
}


@dataclass(frozen=True)
class Recording:
    """`t` is as stored, in `unit` if the format has one. Audio has no `y`."""

    name: str
    t: np.ndarray
    x: np.ndarray
    y: np.ndarray | None = None
    p: np.ndarray | None = None
    unit: str | None = None

    def microseconds(self, unit: str | None) -> np.ndarray:
        """As float64. Where nothing gives their `unit`, integers are microseconds and floats seconds."""
        if self.unit and unit not in (None, self.unit):
            raise DeployError(
                f"the format of {self.name} has its times in {self.unit}; leave out --time-unit"
            )
        stored, are_floats = self.t, self.t.dtype.kind == "f"
        scale = MICROSECONDS[self.unit or unit or ("s" if are_floats else "us")]
        with np.errstate(over="ignore", invalid="ignore"):
            times = stored.astype(float) * scale
            if are_floats:
                times = _without_rounding_error(times, np.abs(np.spacing(stored)).astype(float) * scale)
        if not (np.abs(times) <= MAX_MICROSECONDS).all():
            raise DeployError(f"{self.name} has a time that is not finite, or is over 285 years. {UNIT_RULE}")
        return times


Labelled = tuple[Recording, Any]  # with its label or target, or None


@dataclass(frozen=True)
class Recordings:
    """`at(index)` is there if they can be read in any order.

    `labels` are there if they are stored apart from the recordings, and may be text. `keys` are as a Store's.
    """

    name: str
    count: int | None
    each: Callable[[], Iterator[Labelled]]
    at: Callable[[int], Labelled] | None = None
    warnings: tuple[str, ...] = ()
    class_names: ClassNames | None = None
    labels: np.ndarray | None = None
    keys: tuple[str, ...] | None = None


def numbered(name: str, count: int, at: Callable[[int], Labelled]) -> Recordings:
    return Recordings(name, count, lambda: map(at, range(count)), at)


def check_events(count: int, name: str) -> None:
    if count > MAX_EVENTS:
        raise DeployError(f"{name} has {count:,} events; the limit is {MAX_EVENTS:,} a recording, so cut it")


def recording_of(events: Any, name: str) -> Recording:
    """From rows with named fields, a mapping of columns, or plain rows of x, y, t and p."""
    if isinstance(events, np.ndarray) and events.dtype.names:
        events = {field: events[field] for field in events.dtype.names}
    elif not isinstance(events, Mapping):
        rows = as_array(events, name)
        if rows.shape != (0,) and rows.shape[1:] != (4,):
            raise DeployError(
                f"{name} has shape {rows.shape}, but events are rows of (x, y, t, p), or have named fields; "
                "if it holds frames already, give --temporal in place of --sensor"
            )
        events = dict(zip("xytp", rows.reshape(-1, 4).T, strict=True))
        times_are_polarities = np.isin(events["t"], (-1, 0, 1)).all()
        if times_are_polarities and len(np.unique(events["p"])) > 2:
            raise DeployError(f"{name} seems to have rows of (x, y, p, t); plain rows must be (x, y, t, p)")
    given = {str(key).lower(): key for key in events}
    keys = {column: given[key] for column, names in COLUMNS.items() for key in names[::-1] if key in given}
    if not {"x", "t"} <= keys.keys():
        raise DeployError(f"{name} holds {', '.join(given) or 'nothing'}; events need at least x and t")
    columns = {column: as_array(events[key], name) for column, key in keys.items()}
    if any(column.shape != (columns["t"].size,) for column in columns.values()):
        raise DeployError(f"{', '.join(columns)} of {name} must each hold one number an event")
    check_events(len(columns["t"]), name)
    return Recording(name, columns["t"], columns["x"], columns.get("y"), columns.get("p"))


def _without_rounding_error(times: np.ndarray, spacing: np.ndarray) -> np.ndarray:
    """Make whole the microseconds that miss it only by rounding, so that none falls into the bin before.

    `spacing` is the stored floats' precision. Times from which a calendar time was subtracted keep that
    time's larger error; they are recognised by all being nearly whole.
    """
    whole = times.round()
    errors = np.abs(times - whole)
    return np.where((errors <= spacing) | (errors <= _CALENDAR_ERROR).all(), whole, times)
