"""Biases and gates that act at some steps only.

NIR has no clock, so they are made from a second input, `valid`, which is 1 for a sample's steps and then 0.
"""

from collections.abc import Iterator
from itertools import pairwise

import nir
import numpy as np

from snn_deploy import ir
from snn_exporters.nir import weights
from snn_exporters.nir.builder import NirBuilder, Wire
from snn_exporters.nir.reader.metadata import VALID, NodeRole

SHAPE = (1, 1, 1)


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def runs(values: np.ndarray, own: range, within: range) -> Iterator[tuple[np.ndarray, range]]:
    """A parameter with a step axis as runs of equal values, each with those of its steps that lie `within`.

    `own` are the steps of the file at which the parameter's layer runs.
    """
    changes = np.flatnonzero((values[1:] != values[:-1]).any(axis=tuple(range(1, values.ndim)))) + 1
    for start, stop in pairwise([0, *changes.tolist(), len(own)]):
        if steps := overlap(own[start:stop], within):
            yield values[start], steps


class ValidLine:
    """Derives pulses from `valid`. Every `steps` is a range of the file's steps, no longer than a sample."""

    def __init__(self, builder: NirBuilder, sample_steps: int) -> None:
        self.builder, self._length = builder, sample_steps
        self._planes: dict[tuple[ir.Shape, range], Wire] = {}
        self._ones: dict[tuple[ir.Shape, range], Wire] = {}

    def steps_of(self, node: ir.Node) -> range:
        return range(node.lag, node.lag + self._length)

    def addable(self, wire: Wire) -> Wire:
        """The wire in a shape that a constant can be added to: no convolution makes over three axes."""
        return self.builder.flat(wire) if len(wire.shape) > len(SHAPE) else wire

    def plus(self, wire: Wire, values: np.ndarray | float, steps: range) -> Wire:
        """The wire plus, during `steps`, per-element `values` of the present layer."""
        if not (steps and np.any(values)):
            return wire
        wire = self.addable(wire)
        full = self.builder.spread(values, wire)
        compact = ir.per_element(full, wire.shape)
        if (compact == 1).all():
            constant = self.ones(wire.shape, steps)
        elif compact.size == len(compact):
            constant = self._per_channel(np.broadcast_to(compact.ravel(), len(full)), wire.shape, steps)
        else:
            constant = self.builder.scale(self.ones(wire.shape, steps), values)
        return self.builder.sum([wire, constant])

    def plus_by_step(self, wire: Wire, values: np.ndarray, own: range, within: range) -> Wire:
        for value, steps in runs(values, own, within):
            wire = self.plus(wire, value, steps)
        return wire

    def gate(self, spikes: Wire, steps: range) -> Wire:
        """Spikes of 0 or 1 during `steps`, and zero at any other time: an AND with a pulse."""
        return self.builder.threshold(self.plus(spikes, 1, steps), 1.5, NodeRole.GATE)

    def gate_levels(self, wire: Wire, levels: np.ndarray, steps: range) -> Wire:
        """The same for a wire that has these `levels` during `steps`: a gated bit for each but the lowest."""
        builder = self.builder
        bits = (builder.threshold(wire, (low + high) / 2, NodeRole.LEVEL) for low, high in pairwise(levels))
        heights = zip(bits, np.diff(levels), strict=True)
        terms = [builder.times(self.gate(bit, steps), height) for bit, height in heights]
        return self.plus(builder.sum_or_zero(terms, wire), levels[0], steps)

    def ones(self, shape: ir.Shape, steps: range) -> Wire:
        if len(shape) > len(SHAPE):
            return self.ones((int(np.prod(shape)),), steps)
        if (shape, steps) not in self._ones:
            self._ones[shape, steps] = self._per_channel(np.ones(shape[0]), shape, steps)
        return self._ones[shape, steps]

    def _per_channel(self, values: np.ndarray, shape: ir.Shape, steps: range) -> Wire:
        plane, column = self._plane(shape[1:], steps), values.reshape(-1, *[1] * len(shape))
        if len(shape) == 1:
            return weights.matrix(self.builder, plane, column, role=NodeRole.CONSTANT)
        return weights.conv(self.builder, plane, weights.ConvKernel.plain(column), role=NodeRole.CONSTANT)

    def _plane(self, size: ir.Shape, steps: range) -> Wire:
        """One channel that is 1 during `steps`."""
        if (size, steps) not in self._planes:
            self._planes[size, steps] = self._new_plane(size, steps)
        return self._planes[size, steps]

    def _new_plane(self, size: ir.Shape, steps: range) -> Wire:
        builder = self.builder
        if len(steps) < self._length:
            begun, ended = (self._plane(size, range(t, t + self._length)) for t in (steps.start, steps.stop))
            return builder.threshold(builder.sum([begun, builder.scale(ended, -1)]), 0.5, NodeRole.CONSTANT)
        if steps.start:
            return builder.delay(self._plane(size, range(self._length)), (1, *size), steps.start)
        if VALID not in builder.nodes:
            builder.add_named(VALID, nir.Input(np.array(SHAPE)), None)
        plane = builder.reshaped(Wire((VALID,), SHAPE), SHAPE[: 1 + len(size)])
        if plane.shape[1:] == size:
            return plane
        # NIR has no broadcast, so a kernel as large as the plane spreads it.
        spread = weights.ConvKernel.plain(np.ones((1, 1, *size)), tuple((n - 1, n - 1) for n in size))
        return weights.conv(builder, plane, spread, role=NodeRole.CONSTANT)
