"""A record is gzipped JSON: one line for each case and probe, with what was found under flat keys."""

import base64
import gzip
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

Entry = dict[str, Any]  # a value is a number, a text, None, or an array as a dict
ABSENT = "(absent)"


@contextmanager
def record_writer(path: Path, checkout: Path) -> Iterator[Callable[[str, str, Any], None]]:
    """Messages name the files of the `checkout` that the networks came from. Its place is left out."""
    with gzip.open(path, "wt", compresslevel=3, encoding="utf-8") as file:

        def add(case: str, probe: str, found: Any) -> None:
            print(json.dumps([case, probe, dict(_flattened(found))]).replace(f"{checkout}/", ""), file=file)

        yield add


def read_record(path: Path) -> dict[tuple[str, str], Entry]:
    with gzip.open(path, "rt", encoding="utf-8") as file:
        return {(case, probe): entry for case, probe, entry in map(json.loads, file)}


def _flattened(value: Any, *place: Any) -> Iterator[tuple[str, Any]]:
    key = "/".join(map(str, place))
    if isinstance(value, Mapping | list | tuple):
        for name, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flattened(part, *place, name)
    elif isinstance(value, np.ndarray):
        content = base64.b64encode(value.tobytes()).decode()
        yield key, {"dtype": value.dtype.str, "shape": value.shape, "bytes": content}
    elif isinstance(value, np.generic):
        yield from _flattened(value.item(), *place)
    else:
        yield key, value if isinstance(value, int | float | None) else str(value)


def differences(before: Entry, after: Entry) -> dict[str, str]:
    pairs = {key: (before.get(key, ABSENT), after.get(key, ABSENT)) for key in before | after}
    # By their text, NaN equals itself and 1 is not 1.0.
    return {key: _difference(old, new) for key, (old, new) in pairs.items() if repr(old) != repr(new)}


def _difference(old: Any, new: Any) -> str:
    if isinstance(old, float) and isinstance(new, float):
        return f"{old!r} -> {new!r}, a difference of {abs(new - old):.3g}"
    if isinstance(old, dict) and _described(old) == _described(new):
        first, second = (np.frombuffer(base64.b64decode(each["bytes"]), old["dtype"]) for each in (old, new))
        largest = np.abs(first.astype(np.float64) - second).max()
        return f"{np.count_nonzero(first != second)} of {first.size} values differ, by at most {largest:.3g}"
    return f"{_described(old)} -> {_described(new)}"


def _described(value: Any) -> str:
    return f"{np.dtype(value['dtype'])}{value['shape']}" if isinstance(value, dict) else repr(value)
