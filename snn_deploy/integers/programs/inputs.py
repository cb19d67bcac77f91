"""Inputs in mixed units: each gets a scale of its own, and loses its offset before weights read it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from snn_deploy import ir
from snn_deploy.engine.fastest import fastest_engine
from snn_deploy.integers.calibration import chunks
from snn_deploy.integers.comparison import unexplained
from snn_deploy.integers.programs.formats import FixedPoint, headroom, scale_for
from snn_deploy.integers.programs.weights import by_weight
from snn_deploy.program import Synapses, Widths

LEAST_GAIN = 16  # by which some input's scale must grow, for the trial to be made
HARMLESS = 0.01  # of the output's variance
CLEARLY_LESS = 1 / 4
FEWEST_FRAMES = 32  # for a mean and a deviation
FAR = 4  # standard deviations between zero and the mean of an input that has an offset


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


def centred(graph: ir.Graph, samples: np.ndarray, may_scale: Callable[[Synapses], bool]) -> ir.Graph:
    """W x becomes W (x - mean) + W mean, where an offset would multiply the rounding of the weights."""
    names, frames = ir.Names(node.name for node in graph.nodes), samples.reshape(-1, *graph.input.shape)
    nodes: list[ir.Node] = []
    for node in graph.nodes:
        reads_input = graph.input.signal is ir.Signal.ANALOG and node.inputs == (graph.input.name,)
        is_padded = isinstance(node, ir.Conv) and np.any(node.padding)
        if reads_input and isinstance(node, Synapses) and not is_padded:
            channels = np.moveaxis(frames, 1 if isinstance(node, ir.Conv) else -1, -1)
            others = tuple(range(channels.ndim - 1))
            mean, spread = channels.mean(others, float), channels.std(others, float)
            is_far = (np.abs(mean) > FAR * spread) & (spread > 0)
            if len(frames) >= FEWEST_FRAMES and is_far.any() and may_scale(node):
                offsets = mean.astype(np.float32)
                nodes += _on_centred_input(graph.input, node, offsets, names.fresh(f"{node.name}.centred"))
                continue
        nodes.append(node)
    return graph if len(nodes) == len(graph.nodes) else graph.with_nodes(nodes)


def _on_centred_input(given: ir.Node, node: Synapses, offsets: np.ndarray, name: str) -> list[ir.Node]:
    """Each input also takes the size of its weights, so that all are in the units of the sum."""
    rows = node.weight.reshape(len(node.weight), -1).astype(float)
    reads = np.broadcast_to(by_weight(node, np.arange(len(offsets))), rows.shape)
    sizes = np.zeros(len(offsets), np.float32)
    np.maximum.at(sizes, reads, np.abs(rows))
    weight = rows / np.where(sizes > 0, sizes, 1)[reads]
    bias = (rows * offsets[reads]).sum(1) + (0 if node.bias is None else node.bias)
    shape = (1, *given.shape)
    by_input = (-1, *[1] * (len(given.shape) - 1)) if isinstance(node, ir.Conv) else (-1,)
    formula = ir.Formula.in_turn(
        ("sub", "mean", ir.per_element(offsets.reshape(by_input), shape)),
        ("mul", "size", ir.per_element(sizes.reshape(by_input), shape)),
    )
    return [
        ir.Elementwise(name=name, path=node.path, shape=given.shape, inputs=node.inputs, formula=formula),
        replace(
            node,
            inputs=(name,),
            weight=weight.astype(np.float32).reshape(node.weight.shape),
            bias=bias.astype(np.float32),
        ),
    ]
