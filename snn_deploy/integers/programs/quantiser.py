"""From a float program to an integer one, in which no input can overflow a signed integer."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from math import isqrt, prod
from typing import NamedTuple

import numpy as np

from snn_deploy import ir
from snn_deploy.integers.programs import formulas
from snn_deploy.integers.programs.builder import IntegerFormulaBuilder
from snn_deploy.integers.programs.formats import (
    WORD_MAX,
    FixedPoint,
    QuantisationRecord,
    RoundingBound,
    headroom,
    power_scale,
    scale_for,
    state_format,
)
from snn_deploy.integers.programs.ranges import Ranges
from snn_deploy.integers.programs.weights import RoundedWeights, input_shares, rounded_weights
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import Blocker, Refusal
from snn_deploy.messages.words import counted
from snn_deploy.program import Collect, Phase, Pointwise, Program, Synapses, Widths, copy_of, fused
from snn_deploy.program.nodes import by_channel, is_copy
from snn_deploy.program.widths import SHORT, range_of

MOST_EVENTS = 64  # in a bin; larger whole numbers are a sensor's readings
STREAM_STEPS = 2**16  # for which a value that grows evenly has room, at the least
END_CURE = "Or return the scores before it, and leave it to the host."


class Plan(NamedTuple):
    """What calibration settled. `short` gives the peak of the states of each layer that stores them so.

    The values of the `growing` nodes get more room, for a stream.
    """

    ranges: Ranges
    input: FixedPoint
    short: Mapping[str, float]
    growing: Collection[str]


def quantised(exact: Program, plan: Plan, widths: Widths, cure: str) -> tuple[Program, QuantisationRecord]:
    """`exact` is fused. Raises `Refusal`, which offers `cure`, for the layers that have no integer form."""
    return _ProgramQuantiser(exact, plan, widths, cure).run()


class _ProgramQuantiser:
    """Takes the nodes in order. Where a node cannot take an input's format, a conversion goes before it."""

    def __init__(self, exact: Program, plan: Plan, widths: Widths, cure: str) -> None:
        self._exact, self._widths, self._cure = exact, widths, cure
        self._ranges, self._short, self._growing = plan.ranges, plan.short, plan.growing
        self._names = ir.Names(node.name for node in exact.nodes)
        self._nodes = {exact.input.name: exact.input}
        self._formats = {exact.input.name: plan.input}
        self._record = QuantisationRecord(formats=self._formats)
        self._blockers: list[Blocker] = []

    def run(self) -> tuple[Program, QuantisationRecord]:
        feedback: list[ir.Delay] = []
        for node in self._exact.nodes[1:]:
            if node is self._exact.output:  # every loop is complete by now
                self._close_loops(feedback)
            if isinstance(node, ir.Delay) and node.inputs[0] not in self._formats:
                feedback.append(node)
                self._add(node, self._assumed_format(node))
            else:
                self._quantise(node)
        if self._blockers:
            raise Refusal("run in integers", self._blockers)
        bounds = self._record.bounds | {name: self._formats[name].bounds for name in self._nodes}
        program = replace(self._exact, nodes=tuple(self._nodes.values()), bounds=bounds, widths=self._widths)
        return fused(program), self._record

    def _close_loops(self, feedback: list[ir.Delay]) -> None:
        """Bring each loop's source to the format that its delay was assumed to have."""
        for delay in feedback:
            source = self._converted(delay, 0, self._formats[delay.name])
            self._nodes[delay.name] = replace(delay, inputs=(source.name,))

    def _state_format(self, name: str, peak: float) -> FixedPoint:
        return state_format(name, scale_for(peak, self._widths.state), self._widths)

    def _add(self, node: ir.Node, result: FixedPoint) -> FixedPoint:
        self._nodes[node.name] = node
        self._formats[node.name] = result.with_zero(node.name)
        return self._formats[node.name]

    def _assumed_format(self, node: ir.Node) -> FixedPoint:
        """For a node whose format cannot be derived from its inputs."""
        low, high, whole = self._exact.bounds[node.name]
        if whole:
            least, most = self._widths.state_range
            return FixedPoint(node.name, 1.0, int(max(low, least)), int(min(high, most)), whole=True)
        return self._state_format(node.name, self._ranges.peak(node.name))

    def _quantise(self, node: ir.Node) -> None:
        if self._moves_mixed_units(node):
            self._with_scales_carried(node)
        elif isinstance(node, Pointwise):
            self._pointwise(node)
        elif isinstance(node, Synapses):
            self._synapses(node)
        elif isinstance(node, ir.MatMul):
            self._matrix_product(node)
        elif isinstance(node, Collect):
            self._collect(node)
        elif isinstance(node, ir.Gather):
            self._gather(node)
        elif isinstance(node, ir.Normalise):
            self._refuse(node, node.path, node.words)
        elif isinstance(node, ir.AvgPool):
            self._sum(node, prod(node.kernel))
        elif isinstance(node, ir.Reduce) and node.reduction is ir.Reduction.SUM:
            self._sum(node, self._exact[node.inputs[0]].shape[-1])
        else:  # each result is one of its input's values
            self._sum(node, 1)

    def _moves_mixed_units(self, node: ir.Node) -> bool:
        if len(node.inputs) != 1 or node.inputs[0] not in self._ranges.in_users_units:
            return False
        moves = isinstance(node, ir.Delay | ir.Reshape | ir.Gather) or (
            is_copy(node) and node is not self._exact.output
        )
        return moves and self._formats[node.inputs[0]].per_channel

    def _with_scales_carried(self, node: ir.Node) -> None:
        given = self._formats[node.inputs[0]].with_zero(node.name)
        flat = np.broadcast_to(given.scale, self._exact[node.inputs[0]].shape).ravel()
        flat = flat[node.index] if isinstance(node, ir.Gather) else flat  # padding is zero at any scale
        if isinstance(node, Pointwise):
            self._record.bounds[node.formula.result] = given.bounds
        self._add(
            node, replace(given, scale=ir.per_element(flat.reshape(node.shape), node.shape).astype(float))
        )

    def _refuse(self, node: ir.Node, path: str, words: str) -> None:
        """Go on with a made-up format, so that every blocker is found."""
        at_end = self._exact.statements[node.name].phase is Phase.END
        cure = f"{self._cure} {END_CURE}" if at_end else self._cure
        self._blockers.append(Blocker(path, f"{words}, which has no integer form. {cure}"))
        self._add(node, self._assumed_format(node))

    def _pointwise(self, node: Pointwise) -> None:
        bits = stored_bits = self._widths.state
        peak = self._ranges.formula_peak(node)
        if node.name in self._growing and bits > SHORT:
            peak *= max(STREAM_STEPS / self._exact.steps / headroom(bits), 1)
        scale = scale_for(peak, bits)
        inputs = [self._formats[name] for name in node.inputs]
        if node.name in self._short:
            scale, stored_bits = min(scale_for(self._short[node.name], SHORT), scale), SHORT
            inputs = [self._short_if_held(node, index, scale) for index in range(len(inputs))]
        scaling = formulas.FormulaScales(scale, stored_bits, self._ranges.own_units[node.name])
        try:
            self._nodes[node.name] = formulas.in_integers(node, inputs, scaling, self._widths, self._record)
        except formulas.NoIntegerForm as error:
            self._refuse(node, node.paths[error.result], error.words)

    def _short_if_held(self, reader: Pointwise, index: int, scale: float) -> FixedPoint:
        """A static current is stored through all the steps, like a state."""
        name = reader.inputs[index]
        if self._formats[name].whole or self._exact.statements[name].phase is not Phase.ONCE:
            return self._formats[name]
        scale = min(scale, scale_for(self._ranges.peak(name), SHORT))
        return self._converted(reader, index, FixedPoint(name, scale, *range_of(SHORT)))

    def _sum(self, node: ir.Node, terms: int) -> None:
        x = self._narrowed(node, 0, WORD_MAX // terms)
        self._add(replace(node, inputs=(x.name,)), x.sum_of(terms))

    def _synapses(self, node: Synapses) -> None:
        weights, shares = self._weights(node)
        self._record.weights[node.name] = weights
        rows = weights.integers.astype(np.int64).reshape(len(node.weight), -1)
        rising, falling = rows.clip(min=0).sum(1), rows.clip(max=0).sum(1)
        bound = min(WORD_MAX // max(int((rising - falling).max()), 1), 2 ** (self._widths.input - 1))
        if shares is None:
            x = self._narrowed(node, 0, bound)
            scale = x.single_scale
        else:
            peak = float((shares * self._ranges.inputs[node.name].peaks).max())
            scale = power_scale(headroom(self._widths.input) * peak, bound - 1)
            wanted = FixedPoint(node.name, by_channel(node, scale * shares), 1 - bound, bound - 1)
            x = self._converted(node, 0, wanted)
        low, high = (rising * x.low + falling * x.high).min(), (rising * x.high + falling * x.low).max()
        sums = FixedPoint(node.name, by_channel(node, scale / weights.steps), int(low), int(high))
        self._add(replace(node, inputs=(x.name,), weight=weights.integers), sums)

    def _weights(self, node: Synapses) -> tuple[RoundedWeights, np.ndarray | None]:
        """With the share of each input, if they have their own. Nodes with one array get one of integers."""
        first, *twins = (n for n in self._exact.nodes if isinstance(n, Synapses) and n.weight is node.weight)
        if first is not node:
            return self._record.weights[first.name], None
        seen = [self._ranges.inputs[n.name] for n in (first, *twins) if n.name in self._ranges.inputs]
        activity, shares = np.sum([each.activity for each in seen], axis=0) if seen else None, None
        if activity is not None and not twins:
            counts_events = self._formats[node.inputs[0]].whole and seen[0].peaks.max() <= MOST_EVENTS
            shares = None if counts_events else input_shares(node, activity, self._widths)
        weights = rounded_weights(node, activity, self._widths, shares)
        if weights.clipped:
            warn(
                f"In layer {node.path}, {counted(weights.clipped, 'outlying weight')} had to be clipped. "
                "On data that drives those inputs more than calibration did, the integers will be wrong."
            )
        return weights, shares

    def _matrix_product(self, node: ir.MatMul) -> None:
        """The operand with the smaller range gets up to half of the bits, and the other gets the rest."""
        terms = self._exact[node.inputs[0]].shape[-1]
        budget = WORD_MAX // terms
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
            common = self._state_format(node.name, max(map(self._ranges.peak, node.inputs)))
            given = [self._converted(node, index, common) for index in range(len(given))]
        low, high = min(x.low for x in given), max(x.high for x in given)
        result = FixedPoint(node.name, given[0].scale, low, high, all(x.whole for x in given))
        self._add(replace(node, inputs=tuple(x.name for x in given)), result)

    def _collect(self, node: Collect) -> None:
        """The output leaves room for a sum over the steps. A mean is that sum at a larger scale."""
        is_mean = node.how is ir.Readout.MEAN
        terms = len(node.steps) if is_mean or node.how is ir.Readout.SUM else 1
        grows_in_a_stream = node.how is ir.Readout.SUM and not self._exact.latency
        share = self._share_for_a_stream(node.inputs[0]) if grows_in_a_stream else 1
        step = self._narrowed(node, 0, int(share * (WORD_MAX // terms)))
        total = step.sum_of(terms)
        if is_mean and terms > 1:
            total = replace(total, scale=terms * step.scale, whole=False)
        elif grows_in_a_stream:  # a head is built for the range that is stated here
            total = total.sum_of(min(headroom(self._widths.state), WORD_MAX // max(total.magnitude, 1)))
        self._add(replace(node, inputs=(step.name,), how=ir.Readout.SUM if is_mean else node.how), total)

    def _share_for_a_stream(self, name: str) -> float:
        """Of its range, what a step's value may take so that its peak leaves a state's headroom.

        Weighted spikes can reach little more than their peak, and would fill a sum within a few samples.
        """
        x, wanted = self._formats[name], headroom(self._widths.state) * self._ranges.peak(name)
        possible = x.magnitude / float(np.abs(x.scale).min())
        return possible / wanted if 0 < possible < wanted and not x.whole else 1

    def _narrowed(self, reader: ir.Node, index: int, bound: int) -> FixedPoint:
        """An input of `reader`, at a single scale and in the range [-bound, bound)."""
        x = self._formats[reader.inputs[index]]
        if -bound <= x.low and x.high < bound and not x.per_channel:
            return x
        widths = self._widths
        room = headroom(widths.input if bound <= 2 ** (widths.input - 1) else widths.state)
        possible = x.magnitude / float(np.abs(x.scale).min())
        peak = self._ranges.peak(x.name)
        expected = min(room * peak, possible) if peak else possible
        largest = min(bound - 1, widths.state_range[1])
        finest = power_scale(1, float(np.abs(x.scale).max()))  # a finer scale than the input's adds nothing
        scale = min(power_scale(expected, largest), finest)
        wanted = FixedPoint(x.name, scale, -largest, largest, x.whole and scale == 1)
        return self._converted(reader, index, wanted)

    def _converted(self, reader: ir.Node, index: int, wanted: FixedPoint) -> FixedPoint:
        """An input of `reader` at the scale of `wanted`, and saturated at its ends."""
        source = self._exact[reader.inputs[index]]
        copy = copy_of(source, self._names.fresh(source.name))
        builder, [argument] = IntegerFormulaBuilder(copy, self._widths), copy.formula.arguments
        given = replace(self._formats[source.name], name=argument)
        x, error = builder.rescaled(given, wanted.scale, wanted.whole)
        result = builder.clamped(x, (wanted.low, wanted.high))
        self._record.reads[reader.name, index] = RoundingBound(error, wanted.high / wanted.scale)
        self._record.bounds |= builder.bounds | {argument: given.bounds}
        if not builder.instructions:
            return replace(result, name=source.name)
        return self._add(replace(copy, formula=builder.formula((argument,), result)), result)
