"""From a float program to an integer one, in which no input can overflow a signed integer."""

from dataclasses import replace
from math import isqrt, prod

import numpy as np

from snn_deploy import ir
from snn_deploy.doubts import warn
from snn_deploy.errors import Blocker
from snn_deploy.words import counted
from snn_exporters.c.fixed import formulas
from snn_exporters.c.fixed.arithmetic import Arithmetic
from snn_exporters.c.fixed.calibration import Calibration
from snn_exporters.c.fixed.formats import (
    HEADROOM,
    INT16_MAX,
    INT32_MAX,
    LIMIT,
    NARROW_HEADROOM,
    Grain,
    Held,
    Ledger,
    power_scale,
)
from snn_exporters.c.fixed.weights import rounded_weights
from snn_exporters.c.fusing import fused
from snn_exporters.c.program import Pointwise, Program, Synapses, copy_of

CURE = "Use --precision float."
HEAD_CURE = "Or return the scores before it, and leave it to the firmware."


def input_format(program: Program, peak: float) -> Held:
    """Any 16-bit integer is a valid input. Event counts are taken as they are."""
    name = program.input.name
    if program.bounds[name].whole and peak <= INT16_MAX:
        return Held(name, 1.0, -INT16_MAX - 1, INT16_MAX, whole=True)
    return Held(name, power_scale(peak, (INT16_MAX + 1) / NARROW_HEADROOM), -INT16_MAX - 1, INT16_MAX)


class Quantiser:
    """`program` is valid only if there are no `blockers`. `output` is the format of one step of it."""

    def __init__(self, exact: Program, calibration: Calibration, given: Held) -> None:
        self._exact, self._calibration = exact, calibration
        self._names = ir.Names(node.name for node in exact.nodes)
        self._nodes = {exact.input.name: exact.input}
        self.ledger = Ledger(held={exact.input.name: replace(given, name=exact.input.name)})
        self._held = self.ledger.held
        self.blockers: list[Blocker] = []
        loops = []
        for node in exact.nodes[1:]:
            if isinstance(node, ir.Delay) and node.inputs[0] not in self._held:
                loops.append(node)
                self._add(node, self._assumed(node))
            else:
                self._quantise(node)
        for delay in loops:
            source = self._converted(delay, 0, self._held[delay.name])
            self._nodes[delay.name] = replace(delay, inputs=(source.name,))
        self.output = self._finished_output()
        bounds = {name: self._held[name].bounds for name in self._nodes}
        self.program = replace(
            exact, nodes=tuple(self._nodes.values()), bounds=bounds, integer=True, head=None
        )
        self.program, self.result = fused(self.program), self._readout()
        if exact.head and calibration.head:
            head = Quantiser(exact.head, calibration.head, self.result)
            self.program, self.result = replace(self.program, head=head.program), head.result
            self.ledger.head = head.ledger
            self.blockers += [replace(each, reason=f"{each.reason} {HEAD_CURE}") for each in head.blockers]

    def _add(self, node: ir.Node, held: Held) -> Held:
        self._nodes[node.name], self._held[node.name] = node, held.with_zero(node.name)
        return self._held[node.name]

    def _assumed(self, node: ir.Node) -> Held:
        """A format for a node whose inputs are not known yet."""
        low, high, whole = self._exact.bounds[node.name]
        if whole:
            return Held(node.name, 1.0, int(max(low, -LIMIT)), int(min(high, LIMIT - 1)), whole=True)
        return Held(
            node.name, power_scale(self._calibration.peak(node.name), LIMIT / HEADROOM), -LIMIT, LIMIT - 1
        )

    def _quantise(self, node: ir.Node) -> None:
        if isinstance(node, Pointwise):
            scale = power_scale(self._calibration.working_peak(node), LIMIT / HEADROOM)
            inputs = [self._held[name] for name in node.inputs]
            try:
                self._nodes[node.name] = formulas.in_integers(node, inputs, scale, self.ledger)
            except formulas.NotPiecewiseLinear as error:
                self._refuse(replace(node, path=node.origins[error.result]), error.words)
        elif isinstance(node, Synapses):
            self._synapses(node)
        elif isinstance(node, ir.MatMul):
            self._matrix_product(node)
        elif isinstance(node, ir.Softmax | ir.Normalise):
            self._refuse(node, node.words)
        elif isinstance(node, ir.Gather):
            self._gather(node)
        else:
            terms = self._terms(node)
            x = self._narrowed(node, 0, INT32_MAX // terms)
            self._add(replace(node, inputs=(x.name,)), replace(x, low=terms * x.low, high=terms * x.high))

    def _refuse(self, node: ir.Node, words: str) -> None:
        self.blockers.append(Blocker(node.path, f"{words}, which is not piecewise linear. {CURE}"))
        self._add(node, self._assumed(node))

    def _terms(self, node: ir.Node) -> int:
        """How many values of its input a node adds together."""
        if isinstance(node, ir.Reduce) and node.reduction is ir.Reduction.SUM:
            return self._exact[node.inputs[0]].shape[-1]
        return prod(node.kernel) if isinstance(node, ir.AvgPool) else 1

    def _synapses(self, node: Synapses) -> None:
        weights = rounded_weights(node, self._calibration.activity.get(node.name))
        if weights.clipped:
            warn(
                f"In layer {node.path}, {counted(weights.clipped, 'outlying weight')} had to be clipped. "
                "On data that drives those inputs more than calibration did, the integers will be wrong."
            )
        total = int(np.abs(weights.integers.astype(np.int64)).reshape(len(node.weight), -1).sum(1).max())
        x = self._narrowed(node, 0, min(INT32_MAX // max(total, 1), INT16_MAX + 1))
        trailing = len(node.shape) - 1 if isinstance(node, ir.Conv) else 0
        scale = (x.single_scale / weights.steps).reshape(-1, *[1] * trailing)
        self.ledger.weights[node.name] = weights
        sums = Held(node.name, scale, -total * x.magnitude, total * x.magnitude)
        self._add(replace(node, inputs=(x.name,), weight=weights.integers), sums)

    def _matrix_product(self, node: ir.MatMul) -> None:
        terms = self._exact[node.inputs[0]].shape[-1]
        budget = INT32_MAX // terms
        smaller, larger = sorted((0, 1), key=lambda index: self._held[node.inputs[index]].magnitude)
        a = self._narrowed(node, smaller, isqrt(budget))
        b = self._narrowed(node, larger, budget // max(a.magnitude, 1))
        low, high, _ = a.bounds.times(b.bounds)
        held = Held(node.name, a.scale * b.scale, terms * int(low), terms * int(high), a.whole and b.whole)
        self._add(replace(node, inputs=(b.name, a.name) if smaller else (a.name, b.name)), held)

    def _gather(self, node: ir.Gather) -> None:
        given = [self._held[name] for name in node.inputs]
        if any(isinstance(x.scale, np.ndarray) or x.scale != given[0].scale for x in given):
            peak = max(map(self._calibration.peak, node.inputs))
            common = Held(node.name, power_scale(peak, LIMIT / HEADROOM), -LIMIT, LIMIT - 1)
            given = [self._converted(node, index, common) for index in range(len(given))]
        low, high = min(x.low for x in given), max(x.high for x in given)
        held = Held(node.name, given[0].scale, low, high, all(x.whole for x in given))
        self._add(replace(node, inputs=tuple(x.name for x in given)), held)

    def _finished_output(self) -> Held:
        """It leaves room for the sum over the steps, and is the last node."""
        exact = self._exact
        terms = exact.steps if exact.readout in (ir.Readout.MEAN, ir.Readout.SUM) else 1
        reader = copy_of(exact.output, self._names.fresh("output"))
        x = self._narrowed(reader, 0, INT32_MAX // terms)
        self.ledger.results[exact.output.name] = self.ledger.reads.pop((reader.name, 0), Grain())
        return self._add(replace(reader, inputs=(x.name,)), x)

    def _readout(self) -> Held:
        x, steps = self.output, self._exact.steps
        total = replace(x, low=steps * x.low, high=steps * x.high)
        if self._exact.readout is ir.Readout.MEAN and steps > 1:
            return replace(total, scale=steps * x.scale, whole=False)
        return total if self._exact.readout is ir.Readout.SUM else x

    def _narrowed(self, reader: ir.Node, index: int, largest: int) -> Held:
        """An input of `reader`, at a single scale and in the range [-largest, largest)."""
        x = self._held[reader.inputs[index]]
        if -largest <= x.low and x.high < largest and not isinstance(x.scale, np.ndarray):
            return x
        headroom = NARROW_HEADROOM if largest <= INT16_MAX + 1 else HEADROOM
        possible = x.magnitude / float(np.min(x.scale))
        expected = min(headroom * self._calibration.peak(x.name) or possible, possible)
        largest = min(largest, LIMIT) - 1
        scale = min(power_scale(expected, largest), power_scale(1, float(np.max(x.scale))))
        return self._converted(reader, index, Held(x.name, scale, -largest, largest, x.whole and scale == 1))

    def _converted(self, reader: ir.Node, index: int, wanted: Held) -> Held:
        """An input of `reader` at the scale of `wanted`, and saturated at its ends."""
        source = self._exact[reader.inputs[index]]
        copy = copy_of(source, self._names.fresh(source.name))
        math, [argument] = Arithmetic(copy.name, len(copy.shape)), copy.formula.arguments
        x, slack = math.rescaled(
            replace(self._held[source.name], name=argument), wanted.single_scale, wanted.whole
        )
        result = math.clamped(x, wanted.low, wanted.high)
        self.ledger.reads[reader.name, index] = Grain(slack, wanted.high / wanted.single_scale)
        if not math.instructions:
            return replace(result, name=source.name)
        return self._add(replace(copy, formula=math.formula((argument,), result)), result)
