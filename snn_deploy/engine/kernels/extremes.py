"""What the checks of the data need to know about each sample, from one look at it."""

from typing import NamedTuple

import numpy as np

from snn_deploy.engine.kernels import native
from snn_deploy.engine.kernels.code import FLOAT, LANES, Array, Code, Value, Variable


class SampleExtremes(NamedTuple):
    """Float32 [samples]."""

    low: np.ndarray
    high: np.ndarray
    total: np.ndarray  # of the magnitudes
    fraction: np.ndarray  # the largest distance from a whole number


def extremes_of(x: np.ndarray) -> SampleExtremes:
    """For finite values [samples, ...]."""
    flat = np.ascontiguousarray(x, np.float32).reshape(len(x), -1)
    lanes = np.empty((len(x), len(SampleExtremes._fields), LANES), np.float32)
    native.Call(_look, (), len(x), flat, flat.shape[1], lanes, work=flat.size).run()
    with np.errstate(over="ignore"):
        return SampleExtremes(lanes[:, 0].min(1), lanes[:, 1].max(1), lanes[:, 2].sum(1), lanes[:, 3].max(1))


def _look(code: Code, sample: Value, x: Array, size: Value, lanes: Array) -> None:
    row, zero = x + sample * size, code.number(0, FLOAT)
    low, high, total, fraction = found = [
        Variable(each.spread(LANES)) for each in (row[0], row[0], zero, zero)
    ]
    for at, width in code.in_lanes(size):
        value = row.load(at, width).spread(LANES // width)
        low.value, high.value = low.value.at_most(value), high.value.at_least(value)
        total.value += value.intrinsic("fabs") * (width / LANES)
        fraction.value = fraction.value.at_least((value - value.intrinsic("rint")).intrinsic("fabs"))
    for field, each in enumerate(found):
        lanes[(sample * len(found) + field) * LANES] = each.value
