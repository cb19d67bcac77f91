"""The scale of the network's input: one for all, or one for each input where their units differ."""

import numpy as np

from snn_deploy import ir
from snn_deploy.engine.fastest import fastest_engine
from snn_deploy.integers.calibration import chunks
from snn_deploy.integers.comparison import unexplained
from snn_deploy.integers.programs.formats import FixedPoint, headroom, scale_for
from snn_deploy.program import Widths

LEAST_GAIN = 16  # by which some input's scale must grow, for the trial to be made
HARMLESS = 0.01  # of the output's variance
CLEARLY_LESS = 1 / 4


def input_format(
    graph: ir.Graph, samples: np.ndarray, probes: np.ndarray, name: str, widths: Widths
) -> FixedPoint:
    """Any integer of the input's width is valid. Event counts are taken as they are.

    Firmware is simpler with one scale, so that stays unless rounding to it harms the output on `probes`.
    """
    (low, high), peak = widths.input_range, float(np.abs(samples).max())
    if graph.input.signal is ir.Signal.SPIKES and peak <= high:
        return FixedPoint(name, 1.0, low, high, whole=True)
    common = FixedPoint(name, scale_for(peak, widths.input), low, high)
    frames = samples.reshape(-1, *graph.input.shape)
    by_axis = (_scales_along(axis, frames, common.single_scale, widths) for axis in {1, frames.ndim - 1})
    scales = max(by_axis, key=lambda each: float(np.log2(each).mean()))
    if scales.max() < LEAST_GAIN * common.single_scale:
        return common
    apart, engine = FixedPoint(name, scales, low, high), fastest_engine(graph.without_head())

    def outputs(x: np.ndarray) -> np.ndarray:
        return np.concatenate([engine.trace(chunk).output for chunk in chunks(graph, x.astype(np.float32))])

    probes = probes.clip(-peak, peak)
    wanted = outputs(probes)
    with_one, with_each = (unexplained(wanted, outputs(x.encode(probes) / x.scale)) for x in (common, apart))
    return apart if with_one > HARMLESS and with_each < CLEARLY_LESS * with_one else common


def _scales_along(axis: int, frames: np.ndarray, common: float, widths: Widths) -> np.ndarray:
    """Powers of two. An input far from zero, such as air pressure, needs room for its swings and no more."""
    others = tuple(each for each in range(frames.ndim) if each != axis)
    least, most = (end(others, keepdims=True)[0].astype(float) for end in (frames.min, frames.max))
    peaks, swings, room = np.maximum(-least, most), most - least, headroom(widths.input)
    reach = np.where(swings > 0, np.minimum(room * peaks, peaks + room * swings), room * peaks)
    scales = 2 ** np.floor(np.log2(2 ** (widths.input - 1) / np.where(reach > 0, reach, 1)))
    return np.where(reach > 0, scales, common)
