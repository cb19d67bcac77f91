"""Files of named arrays: which array holds the samples, along which axis, and which the labels."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from snn_deploy.data.arrays import MAX_SAMPLE_BYTES
from snn_deploy.data.contents import Contents, one_sample
from snn_deploy.data.selection import NONE, WHOLE_FILE, FileSelection
from snn_deploy.data.store import AS_EVENTS, LABEL_KEYS, Store, array_store, check_numeric, choose_keys
from snn_deploy.messages.errors import DeployError

FIRST, LAST = "first", "last"
_MOST_LISTED = 8


@dataclass(frozen=True)
class StoredArray:
    """`along(axis)` reads it in parts, with axis 0 or -1 as the samples, if its file allows that."""

    shape: tuple[int, ...]
    dtype: np.dtype
    whole: Callable[[], np.ndarray]
    along: Callable[[int], Store | None] = lambda _: None

    @property
    def is_vector(self) -> bool:
        return prod(self.shape) == max(self.shape, default=1)

    def read(self, name: str) -> np.ndarray:
        if prod(self.shape) * self.dtype.itemsize > MAX_SAMPLE_BYTES:
            raise DeployError(f"{name} has shape {self.shape}; the limit is {MAX_SAMPLE_BYTES >> 30} GiB")
        return self.whole()


def in_memory(values: np.ndarray) -> StoredArray:
    return StoredArray(values.shape, values.dtype, lambda: values)


def contents_of(
    arrays: Mapping[str, StoredArray], name: str, selection: FileSelection, from_matlab: bool = False
) -> Contents:
    """MATLAB has no vectors but rows and columns, and keeps samples last as often as first."""
    selection.allow("a file of arrays", "x", "label", "sample", "length")
    if (said := selection.get("sample")) not in (None, FIRST, LAST, WHOLE_FILE):
        raise DeployError(f"sample in {selection.spelled()} must be {FIRST}, {LAST} or {WHOLE_FILE}")
    if selection.get("length") and said != WHOLE_FILE:
        raise DeployError(f"length in {selection.spelled()} is for files that are one sample each")
    x_key, y_key = _keys(arrays, name, selection)
    x, own = arrays[x_key], f"{x_key} in {name}"
    check_numeric(x.dtype, own)
    if not x.shape or 0 in x.shape:
        raise DeployError(f"{own} holds no samples: it has shape {x.shape}")
    y = None if y_key is None else arrays[y_key].read(f"{y_key} in {name}")
    if y is not None and y.ndim == 2 and from_matlab and 1 in y.shape:
        y = y.ravel()
    if said == WHOLE_FILE:
        values = x.read(own).ravel() if from_matlab and x.is_vector else x.read(own)
        return Contents(
            one_sample(values, name, selection),
            None if y is None else y.reshape(1) if y.size == 1 else y[None],
            from_matlab,
        )
    axis = _sample_axis(x.shape, y, own, selection, from_matlab)
    if y is not None and y.ndim and y.shape[axis] == x.shape[axis]:
        y = np.moveaxis(y, axis, 0)
    elif y is not None and y.ndim:
        y = np.moveaxis(y, -1 - axis, 0) if y.shape[-1 - axis] == x.shape[axis] else y
    store = x.along(axis) or array_store(np.moveaxis(x.read(own), axis, 0), name)
    now, other = (LAST, FIRST) if axis else (FIRST, LAST)
    advice = (
        f"The samples are along the {now} axis of {x_key}; if not, give {selection.spelled(sample=other)}"
    )
    return Contents(replace(store, advice=advice), None if y is None else np.atleast_1d(y), from_matlab)


def labels_in(
    arrays: Mapping[str, StoredArray], name: str, selection: FileSelection, count: int | None
) -> np.ndarray:
    selection.allow("a file of labels", "label")
    if said := selection.get("label"):
        found = [_said(arrays, said, name)]
    else:
        found = (
            [key for key in arrays if _leaf(key) in LABEL_KEYS]
            or [k for k in arrays if prod(arrays[k].shape) > 1]
            or list(arrays)
        )
    if not found:
        raise DeployError(f"{name} holds no arrays")
    if len(found) > 1:
        answers = {_words(arrays, key): {"label": key} for key in found[:_MOST_LISTED]}
        raise selection.question(f"{name} has several arrays that may be labels", answers)
    y = np.atleast_1d(arrays[found[0]].read(f"{found[0]} in {name}"))
    return np.moveaxis(y, -1, 0) if len(y) != count == y.shape[-1] else y


def _keys(arrays: Mapping[str, StoredArray], name: str, selection: FileSelection) -> tuple[str, str | None]:
    x_said, y_said = selection.get("x"), selection.get("label")
    y = None if y_said in (None, NONE) else _said(arrays, str(y_said), name)
    if x_said:
        inputs = [_said(arrays, x_said, name)]
    else:
        _refuse_events(arrays, name)
        inputs = _possible_inputs({key: array for key, array in arrays.items() if key != y}, name)
    readings: list[tuple[str, str | None]] = []
    for x in inputs[:_MOST_LISTED]:
        readings += [(x, each) for each in ([y] if y_said else _possible_labels(arrays, x, selection))]
    if len(readings) == 1:
        return readings[0]
    answers = {
        f"the samples are {_words(arrays, x)}, with {f'the labels {y}' if y else 'no labels'}": {
            "x": x,
            "label": y or NONE,
        }
        for x, y in readings[: 2 * _MOST_LISTED]
    }
    raise selection.question(f"the names in {name} do not say which arrays are samples and labels", answers)


def _possible_inputs(arrays: Mapping[str, StoredArray], name: str) -> list[str]:
    with suppress(DeployError):
        return [choose_keys(arrays, name)[0]]
    numeric = [key for key, array in arrays.items() if array.dtype.kind in "buif" and prod(array.shape) > 1]
    found = [key for key in numeric if _leaf(key) not in LABEL_KEYS] or numeric
    if not found:
        raise DeployError(f"{name} holds no array of numbers; it holds {_listed(arrays)}")
    found = [key for key in found if not arrays[key].is_vector] or found
    return sorted(found, key=lambda key: -prod(arrays[key].shape))


def _possible_labels(arrays: Mapping[str, StoredArray], x: str, selection: FileSelection) -> list[str | None]:
    """One with a usual name beside `x` is certain; others, and none, are choices."""
    group, shape = x.rpartition("/")[0], arrays[x].shape
    beside = [key for key in arrays if key != x and key.rpartition("/")[0] == group]
    usual = [key for usual in LABEL_KEYS for key in beside if _leaf(key) == usual]
    if usual and (_leaf(usual[0]) != "y_test" or _leaf(x) == "x_test"):
        return [usual[0]]
    if selection.labels_elsewhere or selection.get("sample") == WHOLE_FILE:
        return [None]

    def may_be_labels(array: StoredArray) -> bool:
        ends = {*array.shape[:1], *array.shape[-1:]} - {1}
        return (
            len(array.shape) <= 2
            and prod(array.shape) < prod(shape)
            and bool(ends & {*shape[:1], *shape[-1:]})
        )

    apart = [
        key for key in arrays if key != x and key not in beside and {*key.lower().split("/")} & {*LABEL_KEYS}
    ]
    return [*(key for key in (*beside, *apart) if may_be_labels(arrays[key])), None]


def _sample_axis(
    shape: tuple[int, ...], y: np.ndarray | None, name: str, selection: FileSelection, from_matlab: bool
) -> int:
    if said := selection.get("sample"):
        return 0 if said == FIRST else -1
    if y is None or not y.ndim:
        fitting = [0, -1] if shape[0] == shape[-1] else [0]
    else:
        fitting = [axis for axis in (0, -1) if shape[axis] in (y.shape[0], y.shape[-1])] or [0]
    if len(fitting) > 1 and from_matlab and len(shape) > 1 and prod(shape) > max(shape):
        answers = {f"its {end} axis counts the samples": {"sample": end} for end in (FIRST, LAST)}
        raise selection.question(f"{name} has shape {shape}, and MATLAB keeps samples at either end", answers)
    return fitting[0]


def _refuse_events(arrays: Mapping[str, StoredArray], name: str) -> None:
    leaves = set(map(_leaf, arrays))
    if {"times", "units"} <= leaves or ({"x", "p"} <= leaves and leaves & {"t", "ts"}):
        raise DeployError(f"{name} holds events; {AS_EVENTS}")


def _said(arrays: Mapping[str, StoredArray], key: str, name: str) -> str:
    for spelling in (key, key.strip("/"), key.replace(".", "/")):  # the last is MATLAB's, for a struct
        if spelling in arrays:
            return spelling
    raise DeployError(f"{name} has no array {key}; it holds {_listed(arrays)}")


def _leaf(key: str) -> str:
    return key.rpartition("/")[2].lower()


def _words(arrays: Mapping[str, StoredArray], key: str) -> str:
    return f"{key} {list(arrays[key].shape)}"


def _listed(arrays: Mapping[str, StoredArray]) -> str:
    return (
        ", ".join(list(arrays)[:_MOST_LISTED]) + ", ..." * (len(arrays) > _MOST_LISTED)
        or "nothing that can be read"
    )
