"""Guesses at which elements of which operations are the T steps of one layer."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.frontends.pytorch.failures import NotRepeated
from snn_deploy.frontends.pytorch.neurons.linear import Weight, times
from snn_deploy.frontends.pytorch.rolling.alignment import RolledLayer, StepTerm, When
from snn_deploy.frontends.pytorch.tracing.aten.layers import pool_node
from snn_deploy.frontends.pytorch.tracing.positions import Positions
from snn_deploy.frontends.pytorch.tracing.program import ELEMENTWISE, Op, OpKind, TracedProgram


@dataclass(frozen=True)
class TimeSplit:
    """A tensor that holds all steps, seen as [outer, steps, rest]. `axis` is where time is."""

    outer: int
    steps: int
    axis: int = 0

    def step(self, size: int, step: int) -> Positions:
        inner = size // (self.outer * self.steps)
        if self.outer == 1:
            return Positions(step * inner, inner)
        return Positions.of(
            np.add.outer((np.arange(self.outer) * self.steps + step) * inner, np.arange(inner))
        )

    def without_time(self, shape: ir.Shape) -> ir.Shape:
        rest = shape[self.axis] // self.steps
        before, after = shape[: self.axis], shape[self.axis + 1 :]
        return (*before, rest, *after) if rest > 1 else (*before, *after)


@dataclass(frozen=True)
class Placement:
    """What an operation's result is: `scale` times a layer at some time, its elements taken in `order`."""

    layer: RolledLayer
    when: int | When | TimeSplit
    scale: float = 1.0
    order: Positions | None = None

    def terms(self, size: int, positions: Positions, weight: Weight) -> Iterator[StepTerm]:
        for step, index, masked in self._by_step(size, positions, times(weight, self.scale)):
            index = index if self.order is None else self.order.take(index)
            yield StepTerm(self.layer, When.ALWAYS if self.layer.static else step, index, masked)

    def _by_step(
        self, size: int, positions: Positions, weight: Weight
    ) -> Iterator[tuple[int | When, Positions, Weight]]:
        split = self.when
        if not isinstance(split, TimeSplit):
            yield split, positions, weight
            return
        inner = size // (split.outer * split.steps)
        first, last = (bound // inner for bound in positions.bounds())
        if split.outer == 1 and first == last:
            yield first, positions.moved(-first * inner), weight
            return
        block, within = np.divmod(positions.array(), inner)
        outer, steps = np.divmod(block, split.steps)
        used = np.broadcast_to(weight != 0, steps.shape)
        for step in np.flatnonzero(np.bincount(steps[used])):
            mask = used & (steps == step)
            index = Positions.completed(outer * inner + within, mask, size // split.steps)
            yield int(step), index, weight if mask.all() else weight * mask.astype(float)


def splits(shape: ir.Shape, steps: int, start: int = 0) -> Iterator[TimeSplit]:
    """An axis of length T, or the first axis, where time and batch are often merged with more."""
    axes = [axis for axis in range(start, len(shape)) if shape[axis] > 1 and steps > 1]
    yield from (TimeSplit(prod(shape[:axis]), steps, axis) for axis in axes if shape[axis] == steps)
    if axes and shape[first := axes[0]] > steps and shape[first] % steps == 0:
        yield TimeSplit(prod(shape[:first]), steps, first)
        yield TimeSplit(prod(shape[: first + 1]) // steps, steps, first)


def groups(program: TracedProgram, op: Op, length: int) -> Iterator[tuple[list[Op], bool]]:
    """Runs of `length` like calls that hold `op`, each with whether there is no other way to choose them.

    One module may serve several layers, with the loop over time inside each layer or round them all.
    """
    seen = []
    for siblings in program.siblings(op):
        layers, remainder = divmod(len(siblings), length)
        if remainder:
            continue
        place = siblings.index(op)
        block = place - place % length
        for group in (siblings[block : block + length], siblings[place % layers :: layers]):
            if group not in seen and all(_alike(op, other) for other in group):
                seen.append(group)
                yield group, layers == 1 or length == 1
        if seen and layers == 1:
            return


def _alike(op: Op, other: Op) -> bool:
    ours, theirs = (vars(each.attributes.node) if each.attributes.node else {} for each in (op, other))
    equal = all(_same_value(ours[name], theirs.get(name)) for name in ours)
    return equal and op.attributes.inclusive == other.attributes.inclusive


def _same_value(ours: object, theirs: object) -> bool:
    if isinstance(ours, np.ndarray) and isinstance(theirs, np.ndarray):
        return ours.__array_interface__ == theirs.__array_interface__ or np.array_equal(ours, theirs)
    return type(ours) is type(theirs) and ours == theirs


def without_batch(shape: Sequence[int]) -> ir.Shape:
    """The model ran on one sample, so its batch axis is the first of length 1."""
    sizes = list(shape)
    if 1 in sizes:
        sizes.remove(1)
    return tuple(sizes) or (1,)


def layer_of(op: Op, split: TimeSplit | None, several_images: bool = False) -> RolledLayer:
    """The layer that `op` is a step of, or all steps of. Its operands are still to be found."""
    path, steps = op.site.path, split.steps if split else 1
    if op.kind in ELEMENTWISE:
        shape = without_batch(split.without_time(op.shape) if split else op.shape)
        return RolledLayer(path, op.index, shape, batch_norm=op.kind is OpKind.NORM)
    free = op.attributes.batch_axes
    rows = prod(op.shape[:free]) // steps
    if op.kind is OpKind.REDUCE:
        return reduction(op, rows, op.operands[0].shape[free:])
    if op.kind is OpKind.CONV and rows > 1:
        if not several_images:
            raise NotRepeated
        return _side_by_side(op, rows)
    lead = () if rows == 1 and op.kind in (OpKind.CONV, OpKind.LINEAR) else (rows,)
    shape, given = (*lead, *op.shape[free:]), [(*lead, *x.shape[free:]) for x in op.operands]
    node = op.attributes.node
    assert node is not None
    # Torch pools in 1-D as in 2-D, over a map that is one element high.
    if isinstance(node, ir.Pool) and given[0][1] == shape[1] == node.kernel[0] == 1:
        shape, given = (rows, shape[2]), [(rows, given[0][2])]
        divisor = node.divisor[0] if isinstance(node, ir.AvgPool) else None
        node = pool_node(node.kernel[1:], node.stride[1:], node.padding[1:], divisor)
    return RolledLayer.like(node, op, shape, given)


def _side_by_side(op: Op, images: int) -> RolledLayer:
    """One convolution of several images a step, such as patches or two views, is a grouped one."""
    conv, [x] = op.attributes.node, op.operands
    assert isinstance(conv, ir.Conv | ir.Conv3d)
    bias = None if conv.bias is None else np.tile(conv.bias, images)
    grouped = replace(
        conv, weight=np.concatenate([conv.weight] * images), bias=bias, groups=conv.groups * images
    )
    shape, given = ((images * channels, *area) for _, channels, *area in (op.shape, x.shape))
    return RolledLayer.like(grouped, op, shape, [given])


def reduction(op: Op, rows: int, reduced: ir.Shape) -> RolledLayer:
    """A mean, sum or maximum over whole axes, as a pooling."""
    window = tuple(size for size in reduced if size > 1)
    if not window:
        return RolledLayer(op.site.path, op.index, (rows,))
    window = window if len(window) <= 2 else (prod(window),)
    shape, divisor = (rows, *[1] * len(window)), None
    if op.attributes.reduction != "max":
        divisor = ir.per_element(prod(window) if op.attributes.reduction == "mean" else 1, shape)
    node = pool_node(window, window, ((0, 0),) * len(window), divisor)
    return RolledLayer.like(node, op, shape, [(rows, *window)])
