"""The nodes that stand for one layer: sums, scales, and rows of thresholds."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from snn_deploy import ir

Numbers = np.ndarray | float


@dataclass(frozen=True, kw_only=True, eq=False)
class LogicNeuron(ir.Neuron):
    """A neuron without memory, and so a bare threshold. It helps to build the layer `part_of`."""

    part_of: str


@dataclass(frozen=True, kw_only=True, eq=False)
class CellOutput(ir.Cell):
    """Passes its input on. It ends the nodes that stand for a cell, so that a trace still records that."""

    interval: ir.Bounds

    def bounds(self, given: Sequence[ir.Bounds]) -> ir.Bounds:
        return self.interval


@dataclass(frozen=True, kw_only=True)
class Limits:
    """What a target allows.

    `most_neurons` is the number of thresholds that one maximum, product or function may take for each
    element. With `whole_numbers`, a threshold sees only whole numbers through whole weights, which integers
    hold exactly. With `stacked`, the thresholds on one signal are one layer with more channels; otherwise
    each is a layer of its own.
    """

    most_neurons: int
    whole_numbers: bool = False
    stacked: bool = False


class Unbuildable(Exception):
    """Gives the reason, as the rest of a sentence that starts with the layer."""


class Operand(NamedTuple):
    """What the node `source` gives, if there is one, plus a per-element constant with a step axis.

    The constant is kept apart, since a threshold takes it up at no cost.
    """

    source: str | None
    constant: np.ndarray
    shape: ir.Shape

    @classmethod
    def of(cls, source: str | None, shape: ir.Shape) -> "Operand":
        return cls(source, ir.per_element(0, (1, *shape)), shape)

    def plus(self, constant: Numbers) -> "Operand":
        return self._replace(constant=self.constant + constant)


class ThresholdBuilder:
    """Collects the `nodes` that replace `layer`. They have its path and its lag."""

    def __init__(self, graph: ir.Graph, layer: ir.Node, names: ir.Names, limits: Limits) -> None:
        self.graph, self.layer, self.names, self.limits = graph, layer, names, limits
        self.nodes: list[ir.Node] = []

    def given(self, name: str) -> Operand:
        return Operand.of(name, self.graph[name].shape)

    def add(self, kind: type[ir.Node], inputs: Sequence[Operand], shape: ir.Shape, **fields: Any) -> Operand:
        layer, sources = self.layer, tuple(map(self.node_of, inputs))
        name = fields.pop("name", None) or self.names.fresh(f"{layer.name}.{kind.__name__.lower()}")
        self.nodes.append(
            kind(name=name, path=layer.path, shape=shape, inputs=sources, lag=layer.lag, **fields)
        )
        return Operand.of(name, shape)

    def node_of(self, value: Operand) -> str:
        """The name of a node that gives the value, its constant included."""
        if value.source and not value.constant.any():
            return value.source
        # Only the input has no inputs, so a constant is an offset on no share of the layer's own input.
        source, scale = (value.source, 1) if value.source else (self.layer.inputs[0], 0)
        self._affine(Operand.of(source, value.shape), scale, value.constant)
        return self.nodes[-1].name

    def as_node(self, value: Operand) -> Operand:
        """The same, with no constant apart."""
        return Operand.of(self.node_of(value), value.shape)

    def sum(self, *values: Operand) -> Operand:
        shape = values[0].shape
        parts = [Operand.of(value.source, shape) for value in values if value.source]
        if len(parts) > 1:
            parts = [self.add(ir.Add, parts, shape)]
        total = parts[0] if parts else Operand.of(None, shape)
        return total.plus(sum(value.constant for value in values))

    def difference(self, first: Operand, second: Operand) -> Operand:
        return self.sum(first, self.scaled(second, -1))

    def scaled(self, value: Operand, factor: Numbers) -> Operand:
        varying = Operand.of(value.source if np.any(factor) else None, value.shape)
        if varying.source and not np.all(factor == 1):
            varying = self._affine(varying, factor, 0)
        return varying.plus(value.constant * factor)

    def above(self, value: Operand, places: Sequence[Numbers]) -> list[Operand]:
        """Bits that are 1 where the value is above each of the places: a layer for each, or one stack."""
        if value.source and len(value.constant) > 1:  # a threshold is the same at every step
            value = self.as_node(value)
        stacks = [places] if self.limits.stacked and len(places) else [[place] for place in places]
        return [
            self._fired(self.repeated(value, len(stack)), _interleaved(stack, value.shape))
            for stack in stacks
        ]

    def weighted_sum(self, bits: Sequence[Operand], heights: Sequence[Numbers]) -> Operand:
        """Of the bits that `above` gave, each times its height."""
        depth, parts = len(heights) // len(bits), []
        for index, stack in enumerate(bits):
            shape = (stack.shape[0] // depth, *stack.shape[1:])
            weighted = self.scaled(stack, _interleaved(heights[index * depth : (index + 1) * depth], shape))
            parts.append(self._summed_neighbours(weighted, shape))
        return self.sum(*parts)

    def repeated(self, value: Operand, count: int) -> Operand:
        """Each channel `count` times in a row."""
        if count == 1:
            return value
        shape = (value.shape[0] * count, *value.shape[1:])
        source = Operand.of(value.source, value.shape)
        if not value.source:
            copies = Operand.of(None, shape)
        elif _can_be_convolved(shape):
            copies = self._ones_by_channel(source, shape)
        else:
            copies = self.add(ir.Gather, [source], shape, index=_elements(value.shape).repeat(count, axis=0))
        return copies.plus(_interleaved([value.constant] * count, value.shape))

    def _summed_neighbours(self, stack: Operand, shape: ir.Shape) -> Operand:
        """The sum of each run of channels, giving `shape`."""
        count = stack.shape[0] // shape[0]
        if count == 1:
            return stack
        constant = np.broadcast_to(stack.constant, (len(stack.constant), *stack.shape))
        constant = constant.reshape(len(constant), shape[0], count, *shape[1:]).sum(axis=2)
        source = Operand.of(stack.source, stack.shape)
        if not stack.source:
            total = Operand.of(None, shape)
        elif _can_be_convolved(shape):
            total = self._ones_by_channel(source, shape)
        else:
            picks = (_elements(stack.shape)[first::count] for first in range(count))
            total = self.sum(*(self.add(ir.Gather, [source], shape, index=index) for index in picks))
        return total.plus(ir.per_element(constant, (1, *shape)))

    def _ones_by_channel(self, value: Operand, shape: ir.Shape) -> Operand:
        """A grouped 1x1 convolution that copies or sums channels, which the weights beside it can absorb."""
        groups, ones = min(value.shape[0], shape[0]), (1,) * (len(shape) - 1)
        weight = np.ones((shape[0], value.shape[0] // groups, *ones), np.float32)
        window = {"stride": ones, "padding": ((0, 0),) * len(ones), "dilation": ones}
        return self.add(ir.Conv, [value], shape, weight=weight, groups=groups, **window)

    def _fired(self, value: Operand, place: np.ndarray) -> Operand:
        if not value.source:
            return value._replace(constant=(value.constant > place).astype(np.float32))
        zero = ir.per_element(0, value.shape)
        return self.add(
            LogicNeuron,
            [Operand.of(value.source, value.shape)],
            value.shape,
            name=self.names.fresh(f"{self.layer.name}.logic"),
            part_of=self.layer.name,
            threshold=ir.per_element((place - value.constant)[0], value.shape),
            gain=zero + 1,
            decay=zero,
            reset_value=zero,
        )

    def _affine(self, value: Operand, scale: Numbers, offset: Numbers) -> Operand:
        scale, offset = (ir.per_element(each, (1, *value.shape)) for each in (scale, offset))
        return self.add(ir.Affine, [value], value.shape, scale=scale, offset=offset)


def _interleaved(constants: Sequence[Numbers], shape: ir.Shape) -> np.ndarray:
    """Constants of layers of one `shape`, as that of their stack: a, b become a[0], b[0], a[1], b[1]..."""
    by_channel = np.zeros((1, shape[0], *[1] * (len(shape) - 1)), np.float32)
    stack = np.stack(np.broadcast_arrays(*(each + by_channel for each in constants)), axis=2)
    return ir.per_element(stack.reshape(len(stack), -1, *stack.shape[3:]), (1, *shape))


def _can_be_convolved(shape: ir.Shape) -> bool:
    return len(shape) - 1 in ir.Conv.ranks


def _elements(shape: ir.Shape) -> np.ndarray:
    return np.arange(prod(shape)).reshape(shape)
