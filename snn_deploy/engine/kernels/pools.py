"""Pooling of binary spikes, on contiguous [steps, batch, elements] with the channels last."""

from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.engine.kernels import native
from snn_deploy.engine.kernels.code import FLOAT, INT32, Array, Code, Value, Variable
from snn_deploy.ir.windows import window_sources


def pool_spikes(
    node: ir.Pool, given: ir.Shape, spikes: np.ndarray, divisor: np.ndarray | None, out: np.ndarray
) -> None:
    """Each window's spikes over the per-element `divisor` or, without one, each window's maximum."""
    before, dilation = tuple(width for width, _ in node.padding), (1,) * len(node.kernel)
    sources = window_sources(given[1:], node.shape[1:], node.kernel, node.stride, before, dilation)
    (taps, positions), averages = sources.shape, divisor is not None
    arrays = spikes, sources.T.astype(np.int64, "C"), out if divisor is None else divisor, out
    sizes = prod(given[1:]), positions, taps, given[0]
    native.Call(_pool, (averages,), len(out) * out.shape[1], *arrays, *sizes, work=out.size * taps).run()


def _pool(
    code: Code,
    averages: bool,
    frame: Value,
    spikes: Array,
    windows: Array,
    divisor: Array,
    out: Array,
    inputs: Value,
    positions: Value,
    taps: Value,
    channels: Value,
) -> None:
    with code.loop(0, positions) as position:
        for at, width in code.in_lanes(channels):
            count = Variable(code.number(0, INT32).spread(width))
            with code.loop(0, taps) as tap:
                source = windows[position * taps + tap]
                with code.when(source >= 0):
                    count.value += spikes.load((frame * inputs + source) * channels + at, width).to(INT32)
            if averages:
                result = count.value.to(FLOAT) / divisor.load(position * channels + at, width)
            else:
                result = (count.value > 0).to(out.element)
            out[(frame * positions + position) * channels + at] = result
