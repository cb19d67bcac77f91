"""From a float program to an integer one, in which no input can overflow a signed integer."""

from dataclasses import dataclass, replace
from math import isqrt, prod

import numpy as np

from snn_deploy import ir
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import Blocker
from snn_deploy.messages.words import counted
from snn_exporters.c.fixed import formulas
from snn_exporters.c.fixed.builder import IntegerFormulaBuilder
from snn_exporters.c.fixed.calibration import ProgramCalibration
from snn_exporters.c.fixed.formats import (
    HEADROOM,
    INT16_MAX,
    INT16_MIN,
    INT32_MAX,
    NARROW_HEADROOM,
    STATE_MAX,
    STATE_MIN,
    FixedPoint,
    QuantisationRecord,
    RoundingBound,
    power_scale,
    state_format,
    state_scale,
)
from snn_exporters.c.fixed.weights import rounded_weights
from snn_exporters.c.fusing import fused
from snn_exporters.c.program import Pointwise, StepProgram, Synapses, by_channel, copy_of

CURE = "Use --precision float."
HEAD_CURE = "Or return the scores before it, and leave it to the firmware."


@dataclass(frozen=True)
class QuantisedProgram:
    """`step_output` is the format of one step of the output, and `output` that of a whole sample's.

    It can be run only if there are no `blockers`.
    """

    program: StepProgram
    record: QuantisationRecord
    step_output: FixedPoint
    output: FixedPoint
    blockers: list[Blocker]


def input_format(program: StepProgram, peak: float) -> FixedPoint:
    """Any 16-bit integer is a valid input. Event counts are taken as they are."""
    name = program.input.name
    if program.bounds[name].whole and peak <= INT16_MAX:
        return FixedPoint(name, 1.0, INT16_MIN, INT16_MAX, whole=True)
    return FixedPoint(name, power_scale(peak, 2**15 / NARROW_HEADROOM), INT16_MIN, INT16_MAX)


def quantised(exact: StepProgram, calibration: ProgramCalibration, given: FixedPoint) -> QuantisedProgram:
    """`exact` and its head in integers, for an input in the format `given`."""
    body = _ProgramQuantiser(exact, calibration, given).run()
    if not (exact.head and calibration.head):
        return body
    head = quantised(exact.head, calibration.head, body.output)
    head_blockers = [replace(each, reason=f"{each.reason} {HEAD_CURE}") for each in head.blockers]
    return QuantisedProgram(
        program=replace(body.program, head=head.program),
        record=replace(body.record, head=head.record),
        step_output=body.step_output,
        output=head.output,
        blockers=body.blockers + head_blockers,
    )


class _ProgramQuantiser:
    """Takes the nodes in order. Where a node cannot take an input's format, a conversion goes before it."""

    def __init__(self, exact: StepProgram, calibration: ProgramCalibration, given: FixedPoint) -> None:
        self._exact, self._calibration = exact, calibration
        self._names = ir.Names(node.name for node in exact.nodes)
        self._nodes = {exact.input.name: exact.input}
        self._formats = {exact.input.name: replace(given, name=exact.input.name)}
        self._record = QuantisationRecord(formats=self._formats)
        self._blockers: list[Blocker] = []

    def run(self) -> QuantisedProgram:
        feedback = []
        for node in self._exact.nodes[1:]:
            if isinstance(node, ir.Delay) and node.inputs[0] not in self._formats:
                feedback.append(node)
                self._add(node, self._assumed_format(node))
            else:
                self._quantise(node)
        for delay in feedback:
            source = self._converted(delay, 0, self._formats[delay.name])
            self._nodes[delay.name] = replace(delay, inputs=(source.name,))
        step_output = self._add_output()
        bounds = {name: self._formats[name].bounds for name in self._nodes}
        nodes = tuple(self._nodes.values())
        program = fused(replace(self._exact, nodes=nodes, bounds=bounds, integer=True, head=None))
        return QuantisedProgram(
            program, self._record, step_output, self._readout(step_output), self._blockers
        )

    def _add(self, node: ir.Node, result: FixedPoint) -> FixedPoint:
        self._nodes[node.name] = node
        self._formats[node.name] = result.with_zero(node.name)
        return self._formats[node.name]

    def _assumed_format(self, node: ir.Node) -> FixedPoint:
        """For a node whose format cannot be derived from its inputs."""
        low, high, whole = self._exact.bounds[node.name]
        if whole:
            return FixedPoint(node.name, 1.0, int(max(low, STATE_MIN)), int(min(high, STATE_MAX)), whole=True)
        return state_format(node.name, state_scale(self._calibration.peak(node.name)))

    def _quantise(self, node: ir.Node) -> None:
        if isinstance(node, Pointwise):
            self._pointwise(node)
        elif isinstance(node, Synapses):
            self._synapses(node)
        elif isinstance(node, ir.MatMul):
            self._matrix_product(node)
        elif isinstance(node, ir.Gather):
            self._gather(node)
        elif isinstance(node, ir.Softmax | ir.Normalise):
            self._refuse(node, node.path, node.words)
        elif isinstance(node, ir.AvgPool):
            self._sum(node, prod(node.kernel))
        elif isinstance(node, ir.Reduce) and node.reduction is ir.Reduction.SUM:
            self._sum(node, self._exact[node.inputs[0]].shape[-1])
        else:  # each result is one of its input's values
            self._sum(node, 1)

    def _refuse(self, node: ir.Node, path: str, words: str) -> None:
        """Go on with a made-up format, so that every blocker is found."""
        self._blockers.append(Blocker(path, f"{words}, which is not piecewise linear. {CURE}"))
        self._add(node, self._assumed_format(node))

    def _pointwise(self, node: Pointwise) -> None:
        scale = state_scale(self._calibration.formula_peak(node))
        inputs = [self._formats[name] for name in node.inputs]
        try:
            self._nodes[node.name] = formulas.in_integers(node, inputs, scale, self._record)
        except formulas.NotPiecewiseLinear as error:
            self._refuse(node, node.origins[error.result], error.words)

    def _sum(self, node: ir.Node, terms: int) -> None:
        x = self._narrowed(node, 0, INT32_MAX // terms)
        self._add(replace(node, inputs=(x.name,)), x.sum_of(terms))

    def _synapses(self, node: Synapses) -> None:
        weights = rounded_weights(node, self._calibration.activity.get(node.name))
        if weights.clipped:
            warn(
                f"In layer {node.path}, {counted(weights.clipped, 'outlying weight')} had to be clipped. "
                "On data that drives those inputs more than calibration did, the integers will be wrong."
            )
        self._record.weights[node.name] = weights
        gain = int(np.abs(weights.integers.astype(np.int64)).reshape(len(node.weight), -1).sum(1).max())
        x = self._narrowed(node, 0, min(INT32_MAX // max(gain, 1), 2**15))  # an event holds 16 bits
        scale = by_channel(node, x.single_scale / weights.steps)
        sums = FixedPoint(node.name, scale, -gain * x.magnitude, gain * x.magnitude)
        self._add(replace(node, inputs=(x.name,), weight=weights.integers), sums)

    def _matrix_product(self, node: ir.MatMul) -> None:
        """The operand with the smaller range gets up to half of the bits, and the other gets the rest."""
        terms = self._exact[node.inputs[0]].shape[-1]
        budget = INT32_MAX // terms
        smaller, larger = sorted((0, 1), key=lambda index: self._formats[node.inputs[index]].magnitude)
        operands = {smaller: self._narrowed(node, smaller, isqrt(budget))}
        operands[larger] = self._narrowed(node, larger, budget // max(operands[smaller].magnitude, 1))
        a, b = operands[0], operands[1]
        low, high, _ = a.bounds.times(b.bounds)
        product = FixedPoint(node.name, a.scale * b.scale, int(low), int(high), a.whole and b.whole)
        self._add(replace(node, inputs=(a.name, b.name)), product.sum_of(terms))

    def _gather(self, node: ir.Gather) -> None:
        given = [self._formats[name] for name in node.inputs]
        if any(x.per_channel or x.scale != given[0].scale for x in given):
            common = state_format(node.name, state_scale(max(map(self._calibration.peak, node.inputs))))
            given = [self._converted(node, index, common) for index in range(len(given))]
        low, high = min(x.low for x in given), max(x.high for x in given)
        result = FixedPoint(node.name, given[0].scale, low, high, all(x.whole for x in given))
        self._add(replace(node, inputs=tuple(x.name for x in given)), result)

    def _add_output(self) -> FixedPoint:
        """A last node, whose range leaves room for the readout's sum over the steps."""
        exact = self._exact
        terms = exact.steps if exact.readout in (ir.Readout.MEAN, ir.Readout.SUM) else 1
        output = copy_of(exact.output, self._names.fresh("output"))
        x = self._narrowed(output, 0, INT32_MAX // terms)
        self._record.results[exact.output.name] = self._record.reads.pop((output.name, 0), RoundingBound())
        return self._add(replace(output, inputs=(x.name,)), x)

    def _readout(self, step: FixedPoint) -> FixedPoint:
        """A mean is the sum at a larger scale, which needs no division."""
        readout, steps = self._exact.readout, self._exact.steps
        if readout is ir.Readout.MEAN and steps > 1:
            return replace(step.sum_of(steps), scale=steps * step.scale, whole=False)
        return step.sum_of(steps) if readout is ir.Readout.SUM else step

    def _narrowed(self, reader: ir.Node, index: int, bound: int) -> FixedPoint:
        """An input of `reader`, at a single scale and in the range [-bound, bound)."""
        x = self._formats[reader.inputs[index]]
        if -bound <= x.low and x.high < bound and not x.per_channel:
            return x
        headroom = NARROW_HEADROOM if bound <= 2**15 else HEADROOM
        possible = x.magnitude / float(np.min(x.scale))
        peak = self._calibration.peak(x.name)
        expected = min(headroom * peak, possible) if peak else possible
        largest = min(bound - 1, STATE_MAX)
        finest = power_scale(1, float(np.max(x.scale)))  # a finer scale than the input's adds nothing
        scale = min(power_scale(expected, largest), finest)
        wanted = FixedPoint(x.name, scale, -largest, largest, x.whole and scale == 1)
        return self._converted(reader, index, wanted)

    def _converted(self, reader: ir.Node, index: int, wanted: FixedPoint) -> FixedPoint:
        """An input of `reader` at the scale of `wanted`, and saturated at its ends."""
        source = self._exact[reader.inputs[index]]
        copy = copy_of(source, self._names.fresh(source.name))
        builder, [argument] = IntegerFormulaBuilder(copy), copy.formula.arguments
        given = replace(self._formats[source.name], name=argument)
        x, error = builder.rescaled(given, wanted.single_scale, wanted.whole)
        result = builder.clamped(x, wanted.low, wanted.high)
        self._record.reads[reader.name, index] = RoundingBound(error, wanted.high / wanted.single_scale)
        if not builder.instructions:
            return replace(result, name=source.name)
        return self._add(replace(copy, formula=builder.formula((argument,), result)), result)
