"""Convolutions and matrices that work along time, as delay lines in front of ordinary layers."""

from collections.abc import Callable, Iterator
from math import prod
from typing import TypeVar

import numpy as np

from snn_deploy import ir
from snn_deploy.frontends.pytorch.failures import Blocked, NotRepeated
from snn_deploy.frontends.pytorch.neurons.linear import Weight, simplest
from snn_deploy.frontends.pytorch.rolling.alignment import MAX_OFFSET, LayerTap, RolledLayer, TapSum
from snn_deploy.frontends.pytorch.rolling.placement import Placement, TimeSplit
from snn_deploy.frontends.pytorch.tracing.positions import Positions
from snn_deploy.frontends.pytorch.tracing.program import UNNAMED, Op, OpKind

Entry = TypeVar("Entry")
Convolution = ir.Conv | ir.Conv3d
Align = Callable[[list[Positions]], TapSum]
"""From the positions of each step in the operation's operand to what that operand is over time."""


def time_axes(op: Op) -> Iterator[int]:
    """The axes that `op` works along, any of which may be time."""
    if op.kind in (OpKind.CONV, OpKind.LINEAR):
        axes = range(2 if op.kind is OpKind.CONV else len(op.shape) - 1, len(op.shape))
        yield from (axis for axis in axes if min(op.shape[axis], op.operands[0].shape[axis]) > 1)


def along_time(op: Op, axis: int, steps: int, align: Align) -> Placement:
    [x] = op.operands
    assert x.labels is not None
    given = TimeSplit(prod(x.shape[:axis]), x.shape[axis], axis)
    filled = np.flatnonzero(x.labels.array().reshape(given.outer, given.steps, -1).any(axis=(0, 2)))
    spans_the_steps = len(filled) > 1 and filled[-1] - filled[0] < steps  # any zeros round them are padding
    if not spans_the_steps:
        raise NotRepeated
    first, shape = int(filled[0]), (*x.shape[:axis], *x.shape[axis + 1 :])
    slices = [given.step(x.labels.count, step) for step in range(first, filled[-1] + 1)]
    tap_sum = align(slices)
    node = op.attributes.node
    padded_after = isinstance(node, Convolution) and node.padding[axis - 2][1]
    if padded_after or filled[-1] + 1 < given.steps:
        tap_sum.end_at(len(slices))
    signal = RolledLayer(op.site.path, op.index, shape, operands=[tap_sum])
    if isinstance(node, Convolution):
        layer = _convolution(op, node, axis - 2, signal, first, steps)
    else:
        assert isinstance(node, ir.Linear)
        layer = _matrix(op, node, signal, first, steps)
    return Placement(layer, TimeSplit(prod(op.shape[:axis]), op.shape[axis], axis))


def _delayed(op: Op, signal: RolledLayer, weights: dict[int, Weight], bias: Weight, steps: int) -> TapSum:
    by_step = {offset: dict.fromkeys(range(steps), weight) for offset, weight in weights.items()}
    return TapSum([LayerTap(signal, Positions(0, signal.size), by_step)], [bias] * steps, op.site.path)


def _convolution(
    op: Op, conv: Convolution, axis: int, signal: RolledLayer, first: int, steps: int
) -> RolledLayer:
    """`axis` counts the spatial axes. Each tap of the kernel is a layer behind a delay."""
    path = op.site.path
    if conv.stride[axis] > 1:
        reason = "strides over time, so that later layers run at another rate; a graph has one clock."
        raise Blocked(path, f"{reason} Bin the data more coarsely, and use a stride of 1.", op.site.line)
    start = -first - conv.padding[axis][0]
    taps = {
        start + k * conv.dilation[axis]: weight
        for k, weight in enumerate(np.moveaxis(conv.weight, axis + 2, 0))
    }
    nothing = {0: np.zeros_like(taps[start])}
    taps = {k: weight for k, weight in taps.items() if weight.any() and abs(k) < steps} or nothing
    rows, inputs, *area = signal.shape
    _, outputs, *result = (*op.shape[: axis + 2], *op.shape[axis + 3 :])
    bias, kernel = conv.bias, next(iter(taps.values())).shape[2:]
    stride, padding, dilation = (
        _without(axis, conv.stride),
        _without(axis, conv.padding),
        _without(axis, conv.dilation),
    )
    pointwise = prod(kernel) == 1 and area == result and not np.any(padding)
    if pointwise and inputs == outputs == conv.groups:  # a delay for each axon

        def spread(values: np.ndarray) -> Weight:
            return simplest(np.tile(np.repeat(values.ravel().astype(float), prod(area)), rows))

        weights = {offset: spread(weight) for offset, weight in taps.items()}
        tap_sum = _delayed(op, signal, weights, 0.0 if bias is None else spread(bias), steps)
        return RolledLayer(path, op.index, signal.shape, operands=[tap_sum])
    dense = pointwise and prod(area) == 1
    if rows > 1 and not dense:
        raise NotRepeated
    lead = (rows,) if rows > 1 else ()
    shape, given = ((*lead, outputs), (*lead, inputs)) if dense else ((outputs, *result), (inputs, *area))
    layers = []
    for offset, weight in taps.items():
        node: ir.Node
        if dense:
            node = ir.Linear(**UNNAMED, weight=_block_diagonal(weight, conv.groups), bias=bias)
        else:
            node = ir.Conv(
                **UNNAMED,
                weight=weight,
                bias=bias,
                stride=stride,
                padding=padding,
                dilation=dilation,
                groups=conv.groups,
            )
        layers.append(RolledLayer.like(node, op, shape, [given]))
        layers[-1].operands = [_delayed(op, signal, {offset: 1.0}, 0.0, steps)]
        bias = None  # the first tap has it
    parts = [tap for layer in layers for tap in _delayed(op, layer, {0: 1.0}, 0.0, steps).taps]
    return RolledLayer(path, op.index, shape, operands=[TapSum(parts, [0.0] * steps, path)])


def _without(axis: int, each_axis: tuple[Entry, ...]) -> tuple[Entry, ...]:
    return (*each_axis[:axis], *each_axis[axis + 1 :])


def _block_diagonal(weight: np.ndarray, groups: int) -> np.ndarray:
    blocks = weight.reshape(groups, len(weight) // groups, 1, -1)
    return (blocks * np.eye(groups, dtype=weight.dtype)[:, None, :, None]).reshape(len(weight), -1)


def _matrix(op: Op, linear: ir.Linear, signal: RolledLayer, first: int, steps: int) -> RolledLayer:
    weight, bias = linear.weight[:, first : first + steps], linear.bias
    reads = np.argwhere(weight)
    offsets = reads[:, 1] - reads[:, 0]
    banded = len(reads) and np.abs(offsets).max() <= MAX_OFFSET
    first_reads_last = banded and steps > 2 and offsets.max() == steps - 1
    if len(weight) != steps or not banded or first_reads_last:
        reason = "mixes all time steps with a matrix, so it cannot run a step at a time."
        raise Blocked(op.site.path, f"{reason} Let each step read a few others alone.", op.site.line)
    tap = LayerTap(signal, Positions(0, signal.size))
    for step, read in reads.tolist():
        tap.weights.setdefault(read - step, {})[step] = float(weight[step, read])
    constants: list[Weight] = [0.0] * steps if bias is None else bias.tolist()
    return RolledLayer(
        op.site.path, op.index, signal.shape, operands=[TapSum([tap], constants, op.site.path)]
    )
