"""The temporal shift, on values laid out as [steps, batch, elements] with one weight an element and tap."""

import numpy as np

from snn_deploy.engine.kernels import native
from snn_deploy.engine.kernels.code import FLOAT, Array, Code, Value


def sum_taps(x: np.ndarray, offsets: tuple[int, ...], weights: np.ndarray, out: np.ndarray) -> None:
    """out[t] = the sum over k of weights[k] x[t + offsets[k]]. x may be static, and is zero outside."""
    x, jobs = np.ascontiguousarray(x), len(out) * out.shape[1]
    taps = len(offsets), np.array(offsets, np.int64), weights
    native.Call(_add_taps, (), jobs, x, len(x) - 1, *taps, out, *out.shape, work=out.size).run()


def _add_taps(
    code: Code,
    job: Value,
    x: Array,
    last: Value,
    taps: Value,
    offsets: Array,
    weights: Array,
    out: Array,
    steps: Value,
    samples: Value,
    size: Value,
) -> None:
    sample, step = job // steps, job % steps
    row = out + (step * samples + sample) * size
    for at, width in code.in_lanes(size):
        row[at] = code.number(0, FLOAT).spread(width)
    with code.loop(0, taps) as tap:
        read = step + offsets[tap]
        with code.when((read >= 0) & (read < steps)):
            source, weight = x + (read.at_most(last) * samples + sample) * size, weights + tap * size
            for at, width in code.in_lanes(size):
                row[at] = row.load(at, width) + weight.load(at, width) * source.load(at, width).to(FLOAT)
