"""Constants that are there for some of a sample's steps, made from the `valid` input."""

from collections.abc import Iterator
from itertools import pairwise

import nir
import numpy as np

from snn_deploy import ir
from snn_deploy.frontends.nir_reader.metadata import VALID, Role
from snn_exporters.nir import weights
from snn_exporters.nir.circuit import Circuit, Wire

SHAPE = (1, 1, 1)


def overlap(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def runs(values: np.ndarray, own: range, within: range) -> Iterator[tuple[np.ndarray, range]]:
    """A parameter with a step axis as stretches of equal values. `own` are its layer's steps in the file."""
    changes = np.flatnonzero((values[1:] != values[:-1]).any(axis=tuple(range(1, values.ndim)))) + 1
    for start, stop in pairwise([0, *changes.tolist(), len(own)]):
        if steps := overlap(own[start:stop], within):
            yield values[start], steps


class ValidLine:
    """Every `steps` here is a stretch of the file's steps, no longer than a sample."""

    def __init__(self, circuit: Circuit, sample_steps: int) -> None:
        self.circuit, self._length = circuit, sample_steps
        self._planes: dict[tuple[ir.Shape, range], Wire] = {}
        self._ones: dict[tuple[ir.Shape, range], Wire] = {}

    def steps_of(self, node: ir.Node) -> range:
        return range(node.lag, node.lag + self._length)

    def reachable(self, wire: Wire) -> Wire:
        """The wire in a shape that constants can be given."""
        return self.circuit.flat(wire) if len(wire.shape) > len(SHAPE) else wire

    def plus(self, wire: Wire, values: np.ndarray | float, steps: range) -> Wire:
        """The wire plus per-element `values` of the present layer."""
        if not (steps and np.any(values)):
            return wire
        wire = self.reachable(wire)
        full = self.circuit.spread(values, wire)
        compact = ir.per_element(full, wire.shape)
        if (compact == 1).all():
            constant = self.ones(wire.shape, steps)
        elif compact.size == len(compact):
            constant = self._per_channel(np.broadcast_to(compact.ravel(), len(full)), wire.shape, steps)
        else:
            constant = self.circuit.scale(self.ones(wire.shape, steps), values)
        return self.circuit.sum([wire, constant])

    def plus_by_step(self, wire: Wire, values: np.ndarray, own: range, within: range) -> Wire:
        for value, steps in runs(values, own, within):
            wire = self.plus(wire, value, steps)
        return wire

    def gate(self, spikes: Wire, steps: range) -> Wire:
        """Single spikes during `steps`, and zero at any other time."""
        return self.circuit.threshold(self.plus(spikes, 1, steps), 1.5, Role.GATE)

    def ones(self, shape: ir.Shape, steps: range) -> Wire:
        if len(shape) > len(SHAPE):
            return self.ones((int(np.prod(shape)),), steps)
        if (shape, steps) not in self._ones:
            self._ones[shape, steps] = self._per_channel(np.ones(shape[0]), shape, steps)
        return self._ones[shape, steps]

    def _per_channel(self, values: np.ndarray, shape: ir.Shape, steps: range) -> Wire:
        plane, column = self._plane(shape[1:], steps), values.reshape(-1, *[1] * len(shape))
        if len(shape) == 1:
            return weights.matrix(self.circuit, plane, column, role=Role.CONSTANT)
        return weights.conv(self.circuit, plane, weights.Kernel.plain(column), role=Role.CONSTANT)

    def _plane(self, size: ir.Shape, steps: range) -> Wire:
        """One channel that is 1 during `steps`."""
        if (size, steps) not in self._planes:
            self._planes[size, steps] = self._new_plane(size, steps)
        return self._planes[size, steps]

    def _new_plane(self, size: ir.Shape, steps: range) -> Wire:
        circuit = self.circuit
        if len(steps) < self._length:
            begun, ended = (self._plane(size, range(t, t + self._length)) for t in (steps.start, steps.stop))
            return circuit.threshold(circuit.sum([begun, circuit.scale(ended, -1)]), 0.5, Role.CONSTANT)
        if steps.start:
            return circuit.delay(self._plane(size, range(self._length)), (1, *size), steps.start)
        if VALID not in circuit.nodes:
            circuit.place(VALID, nir.Input(np.array(SHAPE)), None)
        plane = circuit.reshaped(Wire((VALID,), SHAPE), SHAPE[: 1 + len(size)])
        if plane.shape[1:] == size:
            return plane
        # NIR has no broadcast, so a kernel as large as the plane spreads it.
        spread = weights.Kernel.plain(np.ones((1, 1, *size)), tuple((n - 1, n - 1) for n in size))
        return weights.conv(circuit, plane, spread, role=Role.CONSTANT)
