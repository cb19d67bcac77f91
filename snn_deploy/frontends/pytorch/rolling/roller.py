"""Roll the T copies of each layer into one: the ways in which an operation may stand to time."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.frontends.pytorch.failures import Blocked, NotRepeated
from snn_deploy.frontends.pytorch.neurons.dataflow import Dataflow
from snn_deploy.frontends.pytorch.neurons.formulas import CellBody
from snn_deploy.frontends.pytorch.neurons.lif import LifFit
from snn_deploy.frontends.pytorch.neurons.linear import LinearSum, same
from snn_deploy.frontends.pytorch.neurons.potentials import depends_on
from snn_deploy.frontends.pytorch.rolling.alignment import ACROSS_TIME, RolledLayer, TapSum, When
from snn_deploy.frontends.pytorch.rolling.delays import along_time, time_axes
from snn_deploy.frontends.pytorch.rolling.neurons import FormulaGuesses, LifGuesses, record
from snn_deploy.frontends.pytorch.rolling.placement import (
    Placement,
    TimeSplit,
    groups,
    layer_of,
    reduction,
    splits,
)
from snn_deploy.frontends.pytorch.rolling.placer import Guess, Placements, Placer
from snn_deploy.frontends.pytorch.tracing.positions import Positions
from snn_deploy.frontends.pytorch.tracing.program import (
    ELEMENTWISE,
    NONLINEAR,
    Elements,
    Op,
    OpKind,
    TracedTensor,
)

LINEAR_NODES = (None, ir.Conv, ir.Conv3d, ir.Linear, ir.AvgPool)
LAST_STEP_NODES = (*LINEAR_NODES, ir.MaxPool, ir.Product, ir.MatMul)  # any other is for the head
MAX_SKIPPED = 2  # first steps at which a layer may be left out, or see only a fresh state


class Roller(Placer):
    """`lengths` are those of any layers that run fewer than `steps`. A `head` has one step and no neurons."""

    def __init__(
        self, flow: Dataflow, steps: int, given: Placements, lengths: Sequence[int] = (), head: bool = False
    ) -> None:
        super().__init__(flow, steps, given)
        self._lengths, self._head = list(dict.fromkeys([steps, *lengths])), head
        self._lif, self._formulas = LifGuesses(self), FormulaGuesses(self, recorded=not head)

    def per_step(self, output: TracedTensor, split: TimeSplit) -> TapSum:
        """An output that holds every step."""
        size = prod(output.shape)
        values = [self.operand(output, output.shape, split.step(size, step)) for step in range(self.steps)]
        return self.align(values, self._moved_by(output), unambiguous=False)

    def over_time(self, output: TracedTensor) -> tuple[When | int, TapSum]:
        """An output without a time axis."""
        return self.spread(
            self.operand(output, output.shape, _whole(prod(output.shape))), self._moved_by(output)
        )

    def _moved_by(self, output: TracedTensor) -> str:
        return output.last_move.path if output.last_move else self.program.root

    def guesses(self, op: Op) -> Iterator[Guess]:
        if op.kind is OpKind.UNSUPPORTED:
            raise Blocked(op.site.path, op.attributes.reason)
        if not self._head:
            yield from self._at_each_step(op)
        calls = len(self.program.siblings(op)[0])
        late = range(1, min(MAX_SKIPPED + 1, self.steps)) if calls != self.steps else ()
        opening_late = (guess for skipped in late for guess in self._called_in_turn(op, self.steps, skipped))
        in_a_recurrence = op.kind in ELEMENTWISE and calls > 1 and self.flow.loop(op)
        if in_a_recurrence:  # more likely a neuron that skips step 0 than a layer that runs once
            yield from opening_late
        called_at_each_step = self.steps > 1 and calls == self.steps
        dissolves = op.kind is OpKind.SUM  # a sum that runs once becomes a part of what reads it
        if self._head or not (called_at_each_step or dissolves):
            yield [op], partial(self._once, op)
        yield from opening_late
        if op.kind is OpKind.CONV and op.shape[0] > 1 and not self._head:
            yield from self._at_each_step(op, several_images=True)

    def _at_each_step(self, op: Op, several_images: bool = False) -> Iterator[Guess]:
        if op.kind is OpKind.THRESHOLD:
            yield from self._lif.guesses([g for n in self._lengths for g in groups(self.program, op, n)])
        free = op.shape if op.kind in ELEMENTWISE else op.shape[: op.attributes.batch_axes]
        for length in self._lengths:
            possible = list(splits(free, length)) if op.holds_data else []
            # With the wrong split the steps may still line up, through a tangle of shifts.
            for shifts in (False, True) if len(possible) > 1 else (True,):
                for split in possible:
                    yield [op], partial(self._all_steps, op, split, several_images, shifts)
            yield from self._called_in_turn(op, length, 0, several_images)
        if op.kind is OpKind.REDUCE:
            for split in splits(op.operands[0].shape, self.steps, start=len(free)):
                yield [op], partial(self._reduces_time, op, split)
        if op.holds_data and self.steps > 1:
            for axis in time_axes(op):
                yield [op], partial(self._along_time, op, axis)

    def _called_in_turn(
        self, op: Op, length: int, skipped: int, several_images: bool = False
    ) -> Iterator[Guess]:
        candidates = list(groups(self.program, op, length - skipped))
        if op.kind in NONLINEAR or self.flow.signs_spikes(self.program.siblings(op)[0][-1]):
            yield from self._formulas.guesses(candidates, length)
            if op.kind is not OpKind.THRESHOLD:
                return
        recurring = [found for found in candidates if self._recurs(found[0])]
        yield from self._lif.guesses([] if skipped else recurring)
        late_sum = op.kind is OpKind.SUM and skipped
        for group, unambiguous in candidates:
            if (group, unambiguous) not in recurring and not late_sum:
                yield group, partial(self._step_by_step, group, skipped, unambiguous, several_images)
        yield from self._formulas.guesses(recurring, length)

    def _recurs(self, group: Sequence[Op]) -> bool:
        last = group[-1]
        return last.kind is OpKind.SUM and len(group) > 1 and depends_on(self.program, last, {group[-2]})

    def _all_steps(self, op: Op, split: TimeSplit, several_images: bool, shifts: bool) -> Placements:
        if op.kind is OpKind.THRESHOLD and (placed := self._lif.repeated_at_once(op, split)):
            return placed
        if op.kind in NONLINEAR and (placed := self._formulas.all_steps(op, split)):
            return placed
        layer = self._layer(op, split, several_images)
        by_step = [self._arguments(op, partial(split.step, step=step)) for step in range(split.steps)]
        operands = [self.align(values, op.moved_by, False) for values in zip(*by_step, strict=True)]
        if not shifts and any(any(tap.weights) for operand in operands for tap in operand.taps):
            raise NotRepeated
        order = _connect(layer, operands)
        if op.kind is OpKind.THRESHOLD:
            own = _whole(layer.size) if order is None else Positions.of(np.argsort(order.array()))
            layer.outputs = [Elements(op, split.step(op.size, t).take(own)) for t in range(split.steps)]
            layer.time_axis = split.axis
        return {op: Placement(layer, split, order=order)}

    def _step_by_step(
        self, group: Sequence[Op], skipped: int, unambiguous: bool, several_images: bool
    ) -> Placements:
        last = group[-1]
        layer = self._layer(last, None, several_images)
        weighted = last.kind in (OpKind.CONV, OpKind.LINEAR)
        unbiased = (
            isinstance(layer.parameters, ir.Conv | ir.Conv3d | ir.Linear) and layer.parameters.bias is None
        )
        layer.silent_steps = 1 if skipped == 1 and unbiased else 0

        def wire() -> Positions | None:
            by_step = [self._arguments(op, _whole) for op in group]
            by_step[:0] = [[LinearSum()] * len(by_step[0])] * skipped
            return _connect(
                layer,
                [self.align(values, last.moved_by, unambiguous) for values in zip(*by_step, strict=True)],
            )

        if last.kind is OpKind.THRESHOLD and not skipped:
            record(layer, group)
        # Every loop has a neuron or weights in it.
        order = self.wire_unless_looping(layer, wire) if weighted and unambiguous else wire()
        return {op: Placement(layer, step, order=order) for step, op in enumerate(group, skipped)}

    def _along_time(self, op: Op, axis: int) -> Placements:
        def aligned(steps: list[Positions]) -> TapSum:
            [x] = op.operands
            values = [self.operand(x, x.shape, positions) for positions in steps]
            return self.align(values, op.moved_by, unambiguous=False)

        return {op: along_time(op, axis, self.steps, aligned)}

    def _reduces_time(self, op: Op, split: TimeSplit) -> Placements:
        operand, how = op.operands[0], op.attributes.reduction
        values = [self._arguments(op, partial(split.step, step=step))[0] for step in range(self.steps)]
        tap_sum = self.align(values, op.moved_by, unambiguous=False)
        if how == "max" and not tap_sum.static:
            reason = "takes the maximum over time, and a neuron then reads the result"
            raise Blocked(op.site.path, f"{reason}; move this after the last neuron.", op.site.line)
        layer = reduction(op, op.size, split.without_time(operand.shape)[op.attributes.batch_axes :])
        order = _connect(layer, [tap_sum])
        return {op: Placement(layer, When.MEAN, float(self.steps) if how == "sum" else 1.0, order)}

    def _once(self, op: Op) -> Placements:
        """A layer that runs once: on a static input, on the last step, or on a mean over time."""
        body = self._formulas.lift([op.whole], 1) if op.kind in NONLINEAR else None
        is_neuron = op.kind is OpKind.THRESHOLD and not self._head
        if body and not body.is_product and not is_neuron:
            layer = self._formulas.layer(op, None, body)
            values = [self._formulas.read(value) for [value] in body.inputs.values()]
        else:
            layer, values = self._layer(op, None, self._head), self._arguments(op, _whole)
        spread = [self.spread(value, op.moved_by) for value in values]
        when, *others = {when for when, _ in spread} - {When.ALWAYS} or {When.ALWAYS}
        bends_a_mean = when is When.MEAN and layer.kind not in LINEAR_NODES  # f(mean(x)) is not mean(f(x))
        if others or bends_a_mean:
            raise NotRepeated(layer.path, ACROSS_TIME)
        # The last of T batch norms, one for each step, is no layer of its own.
        may_follow_the_last_step = op.kind is not OpKind.NORM and layer.kind in LAST_STEP_NODES
        if when == self.steps - 1 and not may_follow_the_last_step:
            raise NotRepeated
        if layer.kind is ir.Cell:
            layer.outputs = [op.whole] * self.steps
        return {op: Placement(layer, when, order=_connect(layer, [tap_sum for _, tap_sum in spread]))}

    def _layer(self, op: Op, split: TimeSplit | None, several_images: bool) -> RolledLayer:
        if op.kind is OpKind.THRESHOLD:
            return self._lif.layer([op], LifFit.memoryless(), split)
        layer = layer_of(op, split, several_images)
        if op.kind is OpKind.PRODUCT:
            layer.kind = ir.Product
        return layer

    def _arguments(self, op: Op, select: Callable[[int], Positions]) -> list[LinearSum]:
        """What one step of `op` reads; `select` picks that step from a tensor of a given size."""
        if op.kind not in ELEMENTWISE:
            return [self.operand(x, x.shape, select(prod(x.shape))) for x in op.operands]
        elements = Elements(op, select(op.size))
        if op.kind not in (OpKind.SUM, OpKind.NORM):
            return [self.argument(elements, which) for which in range(len(op.operands))]
        value = self.expand_once(elements)
        if op.kind is OpKind.NORM and not value.terms:  # a scale of zero, as before training
            return [LinearSum(dict.fromkeys(self.argument(elements).terms, 0.0), value.constant)]
        return [value]


def _whole(size: int) -> Positions:
    return Positions(0, size)


def _take_threshold(neuron: RolledLayer, excess: TapSum) -> None:
    [first, *others] = excess.constants
    if isinstance(first, float) and all(same(first, other) for other in others):
        neuron.lif.threshold, excess.constants = 0.0 - first, [0.0] * len(excess.constants)


def _connect(layer: RolledLayer, operands: list[TapSum]) -> Positions | None:
    """Give `layer` its operands. Element-wise, it keeps its source's order, which is then returned."""
    layer.static = all(operand.static for operand in operands)
    layer.operands = operands
    if layer.kind is ir.Neuron:
        _take_threshold(layer, operands[0])
    has_formula = isinstance(layer.parameters, CellBody)
    has_its_own_order = layer.operand_shapes or layer.outputs or has_formula
    if has_its_own_order or not operands[0].taps:
        return None
    first = operands[0].taps[0]
    if first.identity or first.layer.size != layer.size:
        return None
    inverse = np.full(layer.size, -1)
    inverse[first.index.array()] = np.arange(layer.size)
    if inverse.min() < 0:
        return None
    layer.operands = [operand.selected(inverse) for operand in operands]
    return first.index
