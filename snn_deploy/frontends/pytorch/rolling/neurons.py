"""Place element-wise operations: as LIF neurons and integrators where they fit, and otherwise as formulas."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile

from snn_deploy import ir
from snn_deploy.frontends.pytorch.failures import NotRepeated
from snn_deploy.frontends.pytorch.neurons.expressions import Expression
from snn_deploy.frontends.pytorch.neurons.formulas import CellBody, lift
from snn_deploy.frontends.pytorch.neurons.lif import LifFit, fit_dynamics, home_of
from snn_deploy.frontends.pytorch.neurons.linear import LinearExpander, LinearSum, is_zero, same, times
from snn_deploy.frontends.pytorch.neurons.potentials import membrane_of
from snn_deploy.frontends.pytorch.rolling.alignment import LifParameters, RolledLayer
from snn_deploy.frontends.pytorch.rolling.placement import Placement, TimeSplit, groups, layer_of
from snn_deploy.frontends.pytorch.rolling.placer import NEARBY, Guess, Placements, Placer
from snn_deploy.frontends.pytorch.tracing.positions import Positions
from snn_deploy.frontends.pytorch.tracing.program import NONLINEAR, Elements, Op, OpKind, TracedTensor

Groups = Sequence[tuple[list[Op], bool]]


class _ToMembrane(LinearExpander):
    def shortcut(self, elements: Elements) -> LinearSum | None:
        return LinearSum({elements: 1.0}) if self.program.joins(elements.op) else None


def record(layer: RolledLayer, group: Sequence[Op]) -> None:
    layer.outputs = [op.whole for op in group]
    layer.silent_steps = len(list(takewhile(lambda op: op.value is not None and not op.value.any(), group)))


class LifGuesses:
    def __init__(self, placer: Placer) -> None:
        self._placer = placer
        self._fits: dict[tuple[Op, Op], LifFit | None] = {}

    def guesses(self, candidates: Groups) -> Iterator[Guess]:
        """For groups of thresholds, or of sums that carry themselves on."""
        fits = [(group, fit, unambiguous) for group, unambiguous in candidates if (fit := self._fit(group))]
        fits.sort(key=lambda found: (not found[1].remembers, not found[1].steady, found[1].terms))
        for group, fit, unambiguous in fits:
            yield group, partial(self._place, group, fit, unambiguous)

    def repeated_at_once(self, op: Op, split: TimeSplit) -> Placements | None:
        """Some code keeps the potentials of its loop, and tests them all against the threshold again."""
        group = [self._same_test(Elements(op, split.step(op.size, step))) for step in range(split.steps)]
        if group[0]:
            for calls, _ in groups(self._placer.program, group[0], split.steps):
                same_tests = all(call is found for call, found in zip(calls, group, strict=True))
                if same_tests and self._fit(calls):
                    return {op: Placement(self._placer.place(calls[0]).layer, split)}
        return None

    def _same_test(self, test: Elements) -> Op | None:
        program = self._placer.program
        excess = _ToMembrane(program).argument(test)
        membrane = next(iter(excess.terms)).op if len(excess.terms) == 1 else test.op
        return next(
            (
                op
                for op in program.ops[membrane.index : min(membrane.index + NEARBY, test.op.index)]
                if op.kind is OpKind.THRESHOLD
                and (op.size, op.attributes) == (test.positions.count, test.op.attributes)
                and excess.equals(_ToMembrane(program).argument(op.whole))
            ),
            None,
        )

    def _fit(self, group: Sequence[Op]) -> LifFit | None:
        if (key := (group[0], group[-1])) not in self._fits:
            fit = fit_dynamics(self._placer.program, group)
            self._fits[key] = None if fit and self._feeds_itself(group[-1], fit) else fit
        return self._fits[key]

    def _feeds_itself(self, op: Op, fit: LifFit) -> bool:
        """Over very few steps, a part of the neuron's own loop can pass for its input."""
        flow = self._placer.flow
        membrane = membrane_of(flow.program, op) or op
        own = flow.loop(membrane)
        fed_by = (each.op for each in fit.currents[-1].terms if each.op.kind in NONLINEAR)
        other_calls = (x for x in fed_by if x.call_site not in (op.call_site, membrane.call_site))
        return bool(own) and any(flow.loop(x) == own for x in other_calls)

    def _place(self, group: Sequence[Op], fit: LifFit, unambiguous: bool) -> Placements:
        layer, placer = self.layer(group, fit, None), self._placer

        def wire(unambiguous: bool) -> None:
            current = placer.align(fit.currents, group[-1].moved_by, unambiguous)
            if (gain := current.common_weight()) is not None:
                current.factor_out(gain)
                layer.lif.gain = gain
            layer.operands = [current]

        if layer.kind is ir.Neuron:
            record(layer, group)
            placer.wire_later(layer, partial(wire, True))
        else:
            placer.wire_unless_looping(layer, partial(wire, unambiguous))
        return {op: Placement(layer, step) for step, op in enumerate(group)}

    def layer(self, group: Sequence[Op], fit: LifFit, split: TimeSplit | None) -> RolledLayer:
        layer, rule = layer_of(group[-1], split), fit.rule
        layer.path, layer.order = home_of(self._placer.program, group), group[0].index
        layer.kind = ir.Neuron if group[0].kind is OpKind.THRESHOLD else ir.Integrator
        lif = layer.parameters = LifParameters(rule.decay)
        if not is_zero(rule.synapse_decay):
            lif.synapse_decay = rule.synapse_decay
        if layer.kind is ir.Neuron:
            lif.threshold, lif.inclusive = rule.threshold, group[0].attributes.inclusive
            lif.reset, lif.reset_value = rule.reset, rule.reset_value
            decayed_threshold = times(rule.decay, rule.threshold)  # decay * (v - threshold * s)
            if lif.reset is ir.Reset.SUBTRACT_NEXT and same(lif.reset_value, decayed_threshold):
                lif.reset, lif.reset_value = ir.Reset.SUBTRACT, rule.threshold
            if not fit.remembers:  # any reset is the same then, and this one suits every target
                lif.reset = ir.Reset.TO_VALUE
        return layer


class FormulaGuesses:
    """Unless `recorded`, as in a head, a formula that jumps is no cell."""

    def __init__(self, placer: Placer, recorded: bool) -> None:
        self._placer, self._recorded = placer, recorded

    def lift(self, outputs: Sequence[Elements], steps: int) -> CellBody:
        return lift(self._placer.flow, outputs, steps, self._placer.given)

    def guesses(self, candidates: Groups, steps: int) -> Iterator[Guess]:
        """Where one module serves several layers, the true grouping has the shortest formula."""
        lifted = []
        for group, unambiguous in candidates:
            with suppress(NotRepeated):
                lifted.append((self.lift([op.whole for op in group], steps), group, unambiguous))
        for body, group, unambiguous in sorted(lifted, key=lambda found: found[0].size):
            if body.initial or group[0].kind is not OpKind.THRESHOLD:  # a bare threshold is a neuron
                yield group, partial(self._step_by_step, group, body, steps - len(group), unambiguous)

    def _step_by_step(
        self, group: Sequence[Op], body: CellBody, skipped: int, unambiguous: bool
    ) -> Placements:
        layer = self.layer(group[-1], None, body)
        layer.order = group[0].index
        if not skipped:
            record(layer, group)
        if body.initial:
            self._placer.wire_later(layer, partial(self._wire, layer, body, group[-1], True))
        else:
            self._placer.wire_unless_looping(layer, partial(self._wire, layer, body, group[-1], unambiguous))
        return {op: Placement(layer, step) for step, op in enumerate(group, skipped)}

    def all_steps(self, op: Op, split: TimeSplit) -> Placements | None:
        """None for a bare threshold or product, which have nodes of their own."""
        outputs = [Elements(op, split.step(op.size, step)) for step in range(split.steps)]
        body = self.lift(outputs, split.steps)
        bare_threshold = op.kind is OpKind.THRESHOLD and not body.initial
        if body.is_product or bare_threshold:
            return None
        layer = self.layer(op, split, body)
        self._wire(layer, body, op, unambiguous=False)
        layer.outputs, layer.time_axis = outputs, split.axis
        return {op: Placement(layer, split)}

    def layer(self, op: Op, split: TimeSplit | None, body: CellBody) -> RolledLayer:
        if not body.inputs:
            raise NotRepeated
        layer = layer_of(op, split)
        layer.path, layer.batch_norm = body.path, False
        if body.is_product:
            layer.kind = ir.Product
        else:
            fires = body.jumps and self._recorded
            layer.kind = ir.Cell if body.initial or fires else ir.Elementwise
            layer.parameters = body
        return layer

    def _wire(self, layer: RolledLayer, body: CellBody, op: Op, unambiguous: bool) -> None:
        by_input = (list(map(self.read, steps)) for steps in body.inputs.values())
        layer.operands = [self._placer.align(values, op.moved_by, unambiguous) for values in by_input]
        changes_by_itself = body.initial or body.varies_by_step
        layer.static = not changes_by_itself and all(x.static for x in layer.operands)

    def read(self, value: Expression) -> LinearSum:
        """An input of a formula at one step."""
        if value.labels is None:
            assert value.known is not None
            return LinearSum(constant=value.known)
        count = value.labels.count
        return self._placer.operand(TracedTensor((count,), value.labels), (count,), Positions(0, count))
