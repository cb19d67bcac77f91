"""Roll the T copies of each layer into one, working back from the model's output."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from snn_deploy import ir
from snn_deploy.errors import Blocker
from snn_deploy.frontends.pytorch.alignment import (
    ACROSS_TIME,
    Layer,
    NotRepeated,
    TapSum,
    Term,
    When,
    align,
    spread_over_time,
)
from snn_deploy.frontends.pytorch.dataflow import Dataflow
from snn_deploy.frontends.pytorch.delays import along_time, time_axes
from snn_deploy.frontends.pytorch.dynamics import Fit, fit_dynamics, home_of
from snn_deploy.frontends.pytorch.expressions import Expression
from snn_deploy.frontends.pytorch.forms import Combination, Expander, is_zero, same, times
from snn_deploy.frontends.pytorch.formulas import Body, lift
from snn_deploy.frontends.pytorch.positions import Positions
from snn_deploy.frontends.pytorch.potentials import depends_on, membrane_of
from snn_deploy.frontends.pytorch.program import ELEMENTWISE, Blocked, Elements, Kind, Op, Operand, Program
from snn_deploy.frontends.pytorch.series import Placement, Split, groups, layer_of, reduction, splits

Placements = dict[Op, Placement]
Guess = tuple[Sequence[Op], Callable[[], Placements]]

NONLINEAR = (Kind.STEP, Kind.FUNCTION, Kind.PRODUCT)  # a product with a constant is never placed
LINEAR_NODES = (None, ir.Conv, ir.Conv3d, ir.Linear, ir.AvgPool)
LAST_STEP_NODES = (*LINEAR_NODES, ir.MaxPool, ir.Product, ir.MatMul)

NEARBY = 16  # operations
MAX_SKIPPED = 2  # first steps at which a layer may be left out, or see only a fresh state
NOT_EVERY_STEP = (
    "does not do the same at every time step; a graph holds one step, repeated. If the number of steps or "
    "the time axis was misread, give --steps and --layout."
)


class _Reentered(Exception):
    """A guess led back to an operation that is itself being placed."""

    def __init__(self, op: Op) -> None:
        self.op = op


class _Nearby(Expander):
    def __init__(self, program: Program, oldest: int) -> None:
        super().__init__(program)
        self._oldest = oldest

    def shortcut(self, frame: Elements) -> Combination | None:
        return Combination({frame: 1.0}) if frame.op.index < self._oldest else None


class Roller(Expander):
    """`given` places the model's input. `lengths` are those of any layers that run fewer than `steps`.

    For a `head` there are no neurons: a threshold is a function like any other.
    """

    def __init__(
        self, flow: Dataflow, steps: int, given: Placements, lengths: Sequence[int] = (), head: bool = False
    ) -> None:
        super().__init__(flow.program)
        self.steps = steps
        self.blockers: list[Blocker] = []
        self._flow, self._given, self._head = flow, given, head
        self._lengths = list(dict.fromkeys([steps, *lengths]))
        self._placed: dict[Op, Placement | Blocked] = dict(given)
        self._busy: set[Op] = set()
        self._unwired: list[tuple[Layer, Callable[[], object]]] = []
        self._fits: dict[tuple[Op, Op], Fit | None] = {}

    def per_step(self, output: Operand, split: Split) -> TapSum:
        """An output that holds every step."""
        size = int(np.prod(output.shape))
        forms = [self.operand(output, output.shape, split.step(size, step)) for step in range(self.steps)]
        return self._align(forms, _mover(output.mover, self.program.root), certain=False)

    def over_time(self, output: Operand) -> tuple[When | int, TapSum]:
        """An output without a time axis."""
        form = self.operand(output, output.shape, Positions(0, int(np.prod(output.shape))))
        return self._spread(form, _mover(output.mover, self.program.root))

    def wire_neurons(self) -> None:
        """A neuron is placed before its input is, which is what lets a loop close."""
        while self._unwired:
            layer, wire = self._unwired.pop()
            try:
                wire()
            except Blocked as blocked:
                self.note(blocked, layer.path)

    def note(self, blocked: Blocked, path: str) -> None:
        self.blockers.append(blocked.blocker if blocked.blocker.reason else Blocker(path, NOT_EVERY_STEP))

    def survey(self) -> list[Blocker]:
        """Look behind the first obstacle too, so that all are reported at once."""
        for op in self._flow.ops:
            if op.live and op.kind not in ELEMENTWISE and op.kind is not Kind.INPUT:
                try:
                    self.place(op)
                except Blocked as blocked:
                    self.note(blocked, op.site.path)
        self.wire_neurons()
        # A layer that merely fails to line up is, as a rule, the victim of one with a known fault.
        causes = [blocker for blocker in self.blockers if blocker.reason != NOT_EVERY_STEP] or self.blockers
        causes = [blocker for blocker in causes if blocker.reason != ACROSS_TIME] or causes
        first_call = {op.site.path: op.index for op in reversed(self.program.ops)}
        return sorted(causes, key=lambda blocker: first_call.get(blocker.path, 0))

    def shortcut(self, frame: Elements) -> Combination | None:
        """Batch norm and the meeting of two paths stay nodes if they can; other arithmetic dissolves."""
        op = frame.op
        if op in self._given:
            return Combination({frame: 1.0})
        if (op.kind is Kind.NORM or self.program.joins(op)) and not self.program.is_constant(op):
            if spikes := self._scaled_spikes(frame):
                return spikes
            with suppress(Blocked):
                self.place(op)
                return Combination({frame: 1.0})
        return None

    def _scaled_spikes(self, frame: Elements) -> Combination | None:
        """a s + b (1 - s) is no meeting of two paths."""
        if not self._flow.loop(frame.op):
            return None
        form = _Nearby(self.program, frame.op.index - NEARBY).form(frame)
        return form if [each.op.kind for each in form.terms] == [Kind.STEP] else None

    def place(self, op: Op) -> Placement:
        if op in self._busy:
            raise _Reentered(op)
        if op not in self._placed:
            self._try_guesses(op)
        if isinstance(found := self._placed[op], Blocked):
            raise found.with_traceback(None)
        return found

    def fit(self, group: Sequence[Op]) -> Fit | None:
        if (key := (group[0], group[-1])) not in self._fits:
            fit = fit_dynamics(self.program, group)
            self._fits[key] = None if fit and self._feeds_itself(group[-1], fit) else fit
        return self._fits[key]

    def _feeds_itself(self, op: Op, fit: Fit) -> bool:
        """Over very few steps, a part of the neuron's own loop can pass for its input."""
        own = self._flow.loop(membrane_of(self.program, op) or op)
        fed_by = (each.op for each in fit.currents[-1].terms if each.op.kind in NONLINEAR)
        return bool(own) and any(self._flow.loop(x) == own and x.call_site != op.call_site for x in fed_by)

    def _try_guesses(self, op: Op) -> None:
        cause: Blocked | None = None
        outer: _Reentered | None = None
        try:
            for members, guess in self._guesses(op):
                if any(member in self._busy or member in self._placed for member in members):
                    continue
                self._busy.update(members)
                try:
                    self._placed.update(guess())
                    return
                except NotRepeated as failure:
                    cause = cause or (failure if failure.telling else None)
                except _Reentered as loop:
                    outer = outer if loop.op in members else loop
                finally:
                    self._busy.difference_update(members)
        except Blocked as blocked:
            cause, outer = blocked, None
        if outer:
            raise outer
        # No longer a NotRepeated: no other guess by a reader can mend it.
        blocker = cause.blocker if cause else Blocker(op.site.path, NOT_EVERY_STEP)
        self._placed[op] = Blocked(blocker.path, blocker.reason)

    def _guesses(self, op: Op) -> Iterator[Guess]:
        if op.kind is Kind.UNSUPPORTED:
            raise Blocked(op.site.path, op.settings["reason"])
        if self._head:
            yield [op], partial(self._once, op)
            return
        if op.kind is Kind.STEP:
            yield from self._neuron_guesses(op)
        free = op.shape[: op.settings.get("free", len(op.shape))]
        for length in self._lengths:
            for split in splits(free, length) if op.live else ():
                yield [op], partial(self._all_steps, op, split)
            yield from self._group_guesses(op, length, 0)
        if op.kind is Kind.REDUCE:
            for split in splits(op.operands[0].shape, self.steps, start=len(free)):
                yield [op], partial(self._reduces_time, op, split)
        for axis in time_axes(op) if op.live and self.steps > 1 else ():
            yield [op], partial(self._along_time, op, axis)
        calls = len(self.program.siblings(op)[0])
        recurs = op.kind in ELEMENTWISE and calls > 1 and self._flow.loop(op)
        late = [skipped for skipped in range(1, MAX_SKIPPED + 1) if skipped < self.steps]
        for skipped in late if recurs else ():
            yield from self._group_guesses(op, self.steps, skipped)
        if op.kind is not Kind.SUM and not calls == self.steps > 1:
            yield [op], partial(self._once, op)
        for skipped in late if not recurs and op.kind is not Kind.SUM else ():
            yield from self._group_guesses(op, self.steps, skipped)

    def _neuron_guesses(self, op: Op) -> Iterator[Guess]:
        candidates = (group for length in self._lengths for group, _ in groups(self.program, op, length))
        fits = [(group, fit) for group in candidates if (fit := self.fit(group))]
        for group, fit in sorted(
            fits, key=lambda pair: (not pair[1].remembers, not pair[1].steady, pair[1].terms)
        ):
            yield group, partial(self._neuron, group, fit)

    def _group_guesses(self, op: Op, length: int, skipped: int) -> Iterator[Guess]:
        """Where one module serves several layers, the true grouping has the shortest formula."""
        formulas = []
        for group, certain in groups(self.program, op, length - skipped):
            recurs = (
                op.kind is Kind.SUM and len(group) > 1 and depends_on(self.program, group[-1], {group[-2]})
            )
            if recurs and not skipped and (fit := self.fit(group)):
                yield group, partial(self._integrator, group, fit, certain)
            elif recurs or op.kind in NONLINEAR:
                with suppress(NotRepeated):
                    formulas.append((self._lift([each.whole for each in group], length), group, certain))
            elif op.kind is not Kind.SUM or not skipped:
                yield group, partial(self._step_by_step, group, skipped, certain)
        for body, group, certain in sorted(formulas, key=lambda found: found[0].size):
            yield group, partial(self._cell, group, body, skipped, certain)

    def _lift(self, outputs: Sequence[Elements], steps: int) -> Body:
        return lift(self._flow, outputs, steps, self._given)

    def _neuron(self, group: Sequence[Op], fit: Fit) -> Placements:
        layer = self._dynamics(group, fit, None)
        layer.outputs = [op.whole for op in group]
        mover = _mover_of(group[-1], layer.path)
        self._unwired.append((layer, lambda: _wire(layer, self._align(fit.currents, mover, certain=True))))
        return {op: Placement(layer, step) for step, op in enumerate(group)}

    def _cell(self, group: Sequence[Op], body: Body, skipped: int, certain: bool) -> Placements:
        layer = self._formula_layer(group[-1], None, body)
        layer.order, layer.outputs = group[0].index, [*[None] * skipped, *(op.whole for op in group)]
        wire = partial(self._wire_formula, layer, body, group[-1], certain or bool(body.initial))
        if body.initial:
            self._unwired.append((layer, wire))
        else:
            self._wire_unless_looping(layer, wire, certain)
        return {op: Placement(layer, step) for step, op in enumerate(group, skipped)}

    def _wire_unless_looping(self, layer: Layer, wire: Callable[[], object], certain: bool) -> None:
        """A loop through weights is closed later, as a neuron's is."""
        try:
            wire()
        except _Reentered:
            if not certain:
                raise
            self._unwired.append((layer, wire))
        else:
            layer.static = not _varies(layer) and all(each.static for each in layer.operands)

    def _formula_layer(self, op: Op, split: Split | None, body: Body) -> Layer:
        if not body.inputs:
            raise NotRepeated
        layer = layer_of(op, split)
        layer.path, layer.batch_norm = body.path, False
        if body.is_product:
            layer.node = ir.Product
        else:
            recorded = body.initial or (body.jumps and not self._head)
            layer.node, layer.fields = ir.Cell if recorded else ir.Elementwise, {"body": body}
        return layer

    def _wire_formula(self, layer: Layer, body: Body, op: Op, certain: bool) -> None:
        mover = _mover_of(op, layer.path)
        by_input = (list(map(self._input, steps)) for steps in body.inputs.values())
        layer.operands = [self._align(forms, mover, certain) for forms in by_input]

    def _input(self, value: Expression) -> Combination:
        if value.labels is None:
            assert value.known is not None
            return Combination(constant=value.known)
        shape = (value.labels.count,)
        return self.operand(Operand(shape, value.labels), shape, _whole(value.labels.count))

    def _dynamics(self, group: Sequence[Op], fit: Fit, split: Split | None) -> Layer:
        layer, rule = layer_of(group[-1], split), fit.rule
        layer.path, layer.order = home_of(self.program, group), group[0].index
        layer.node = ir.Neuron if group[0].kind is Kind.STEP else ir.Integrator
        layer.fields = {"decay": rule.decay, "gain": 1.0}
        if not is_zero(rule.synapse_decay):
            layer.fields["synapse_decay"] = rule.synapse_decay
        if layer.node is ir.Neuron:
            reset, value = rule.reset, rule.reset_value
            if reset is ir.Reset.SUBTRACT_NEXT and same(value, times(rule.decay, rule.threshold)):
                reset, value = ir.Reset.SUBTRACT, rule.threshold
            if not fit.remembers:  # any reset is the same then, and this one suits every target
                reset = ir.Reset.TO_VALUE
            inclusive = group[0].settings["inclusive"]
            layer.fields |= {
                "threshold": rule.threshold,
                "inclusive": inclusive,
                "reset": reset,
                "reset_value": value,
            }
        return layer

    def _all_steps(self, op: Op, split: Split) -> Placements:
        if op.kind in NONLINEAR:
            outputs = [Elements(op, split.step(op.size, step)) for step in range(split.steps)]
            body = self._lift(outputs, split.steps)
            if not body.is_product and (op.kind is not Kind.STEP or body.initial):
                layer = self._formula_layer(op, split, body)
                self._wire_formula(layer, body, op, certain=False)
                layer.static = not _varies(layer) and all(each.static for each in layer.operands)
                # Where time and batch share an axis, one sample does not show which comes first.
                layer.outputs = outputs if op.shape[split.axis] == split.steps and 1 in op.shape else ()
                return {op: Placement(layer, split)}
        layer = self._layer(op, split)
        by_step = [self._arguments(op, partial(split.step, step=step)) for step in range(split.steps)]
        mixes = [self._align(forms, _mover_of(op, layer.path), False) for forms in zip(*by_step, strict=True)]
        return {op: Placement(layer, split, order=_connect(layer, mixes))}

    def _step_by_step(self, group: Sequence[Op], skipped: int, certain: bool) -> Placements:
        last = group[-1]
        layer = self._layer(last, None)
        by_step = [self._arguments(op, _whole) for op in group]
        by_step[:0] = [[Combination()] * len(by_step[0])] * skipped
        linear = last.kind in (Kind.CONV, Kind.LINEAR)
        layer.silent_at_first = skipped == 1 and linear and layer.fields["bias"] is None
        mixes = [
            self._align(forms, _mover_of(last, layer.path), certain) for forms in zip(*by_step, strict=True)
        ]
        order = _connect(layer, mixes)
        return {op: Placement(layer, step, order=order) for step, op in enumerate(group, skipped)}

    def _integrator(self, group: Sequence[Op], fit: Fit, certain: bool) -> Placements:
        layer = self._dynamics(group, fit, None)
        mover = _mover_of(group[-1], layer.path)
        self._wire_unless_looping(
            layer, lambda: _wire(layer, self._align(fit.currents, mover, certain)), certain
        )
        return {op: Placement(layer, step) for step, op in enumerate(group)}

    def _along_time(self, op: Op, axis: int) -> Placements:
        def aligned(steps: list[Positions]) -> TapSum:
            [x] = op.operands
            forms = [self.operand(x, x.shape, positions) for positions in steps]
            found = self._align(forms, _mover_of(op, op.site.path), certain=False, continued=False)
            found.constants += [0.0] * (self.steps - len(steps))
            return found

        return {op: along_time(op, axis, self.steps, aligned)}

    def _reduces_time(self, op: Op, split: Split) -> Placements:
        operand, how = op.operands[0], op.settings["how"]
        forms = [self._arguments(op, partial(split.step, step=step))[0] for step in range(self.steps)]
        mix = self._align(forms, _mover_of(op, op.site.path), certain=False)
        if how == "max" and not mix.static:
            reason = "takes the maximum over time, and a neuron then takes the result"
            raise Blocked(op.site.path, f"{reason}; move this after the last neuron.", op.site.line)
        layer = reduction(op, op.size, split.without_time(operand.shape)[op.settings["free"] :])
        order = _connect(layer, [mix])
        return {op: Placement(layer, When.MEAN, float(self.steps) if how == "sum" else 1.0, order)}

    def _once(self, op: Op) -> Placements:
        """A layer that runs once: on a static input, on the last step, or on a mean over time."""
        body = self._lift([op.whole], 1) if op.kind in NONLINEAR else None
        if body and not body.is_product and (op.kind is not Kind.STEP or self._head):
            layer, forms = (
                self._formula_layer(op, None, body),
                [self._input(x) for [x] in body.inputs.values()],
            )
        else:
            layer, forms = self._layer(op, None), self._arguments(op, _whole)
        spread = [self._spread(form, _mover_of(op, layer.path)) for form in forms]
        times_seen = {when for when, _ in spread} - {When.ALWAYS} or {When.ALWAYS}
        if len(times_seen) > 1 or (When.MEAN in times_seen and layer.node not in LINEAR_NODES):
            raise NotRepeated(layer.path, ACROSS_TIME)
        # The last of T batch norms, one for each step, is no layer of its own.
        # Any other function of the last step alone is for the head.
        if self.steps - 1 in times_seen and (op.kind is Kind.NORM or layer.node not in LAST_STEP_NODES):
            raise NotRepeated
        if layer.node is ir.Cell:
            layer.outputs = [op.whole] * self.steps
        return {op: Placement(layer, times_seen.pop(), order=_connect(layer, [mix for _, mix in spread]))}

    def _layer(self, op: Op, split: Split | None) -> Layer:
        if op.kind is Kind.STEP:
            return self._dynamics([op], Fit.memoryless(), split)
        layer = layer_of(op, split)
        if op.kind is Kind.PRODUCT:
            layer.node = ir.Product
        return layer

    def _arguments(self, op: Op, select: Callable[[int], Positions]) -> list[Combination]:
        """What one step of `op` reads; `select` picks that step from a tensor of a given size."""
        if op.kind in (Kind.SUM, Kind.NORM):
            elements = Elements(op, select(op.size))
            form = self.expanded(elements)
            if op.kind is Kind.NORM and not form.terms:  # a scale of zero, as before training
                form = Combination(dict.fromkeys(self.argument(elements).terms, 0.0), form.constant)
            return [form]
        if op.kind in ELEMENTWISE:
            return [self.argument(Elements(op, select(op.size)), which) for which in range(len(op.operands))]
        return [self.operand(x, x.shape, select(int(np.prod(x.shape)))) for x in op.operands]

    def _terms(self, form: Combination) -> list[Term]:
        return [
            term
            for frame, weight in form.terms.items()
            for term in self.place(frame.op).terms(frame.op.size, frame.positions, weight)
        ]

    def _resolved(self, form: Combination) -> Combination:
        # The fit of a neuron leaves its inputs whole, so there may be arithmetic left to look through.
        resolved = Combination(constant=form.constant)
        for frame, weight in form.terms.items():
            resolved += self.form(frame) * weight
        return resolved if resolved.terms or any(map(np.any, form.terms.values())) else form

    def _align(
        self, forms: Sequence[Combination], mover: str, certain: bool, continued: bool = True
    ) -> TapSum:
        resolved = [self._resolved(form) for form in forms]
        terms = [self._terms(form) for form in resolved]
        if any(isinstance(term.step, int) and term.step >= self.steps for each in terms for term in each):
            raise NotRepeated
        found = align(terms, [form.constant for form in resolved], mover, certain)
        return found.continued(self.steps) if continued else found

    def _spread(self, form: Combination, mover: str) -> tuple[When | int, TapSum]:
        terms = [_as_mean(term, self.steps) for term in self._terms(form)]
        when, spread = spread_over_time(terms, self.steps)
        tap_sum = align(spread, [form.constant] * self.steps, mover, certain=True)
        if any(tap.takes_turns for tap in tap_sum.taps):  # the steps lie side by side, and are not summed
            raise NotRepeated(mover, ACROSS_TIME)
        return when, tap_sum


def _varies(layer: Layer) -> bool:
    body = layer.fields.get("body")
    return layer.node is ir.Integrator or bool(body and (body.initial or body.varies_by_step))


def _whole(size: int) -> Positions:
    return Positions(0, size)


def _mover(mover: tuple[int, str] | None, default: str) -> str:
    return mover[1] if mover else default


def _mover_of(op: Op, default: str) -> str:
    return _mover(max(filter(None, (operand.mover for operand in op.operands)), default=None), default)


def _wire(layer: Layer, mix: TapSum) -> None:
    if (gain := mix.common_weight()) is not None:
        mix.factor_out(gain)
        layer.fields["gain"] = gain
    layer.operands = [mix]


def _connect(layer: Layer, mixes: list[TapSum]) -> Positions | None:
    """Give `layer` its operands. Element-wise, it keeps its source's order, which is then returned."""
    layer.static = all(mix.static for mix in mixes)
    layer.operands = mixes
    first = mixes[0].taps[0] if mixes[0].taps else None
    if (
        layer.operand_shapes
        or "body" in layer.fields
        or first is None
        or first.identity
        or first.layer.size != layer.size
    ):
        return None
    inverse = np.full(layer.size, -1)
    inverse[first.index.array()] = np.arange(layer.size)
    if inverse.min() < 0:
        return None
    layer.operands = [mix.selected(inverse) for mix in mixes]
    return first.index


def _as_mean(term: Term, steps: int) -> Term:
    """The last value of a running total is a sum over time."""
    layer, fields = term.layer, term.layer.fields
    if layer.node is not ir.Integrator or term.step != steps - 1 or "synapse_decay" in fields:
        return term
    if not same(fields["decay"], 1.0):
        return term
    addend = Layer(layer.path, layer.order, layer.shape, operands=layer.operands)
    gain = fields["gain"] if isinstance(fields["gain"], float) else term.index.pick(fields["gain"])
    return Term(addend, When.MEAN, term.index, times(term.weight, gain * float(steps)))
