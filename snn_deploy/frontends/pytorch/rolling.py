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
from snn_deploy.frontends.pytorch.dynamics import Fit, fit_dynamics, home_of
from snn_deploy.frontends.pytorch.forms import Combination, Expander, is_zero, same, times
from snn_deploy.frontends.pytorch.positions import Positions
from snn_deploy.frontends.pytorch.potentials import depends_on
from snn_deploy.frontends.pytorch.program import ELEMENTWISE, Blocked, Elements, Kind, Op, Operand, Program
from snn_deploy.frontends.pytorch.series import Placement, Split, groups, layer_of, reduction, splits

Placements = dict[Op, Placement]
Guess = tuple[Sequence[Op], Callable[[], Placements]]

LINEAR_NODES = (None, ir.Conv, ir.Conv3d, ir.Linear, ir.AvgPool)

NO_RULE = (
    "is a neuron that no rule fits. Supported: a linear leak, an optional synaptic decay, a fixed threshold, "
    "and a reset to a value, by subtraction or not at all."
)
NOT_EVERY_STEP = (
    "does not do the same at every time step, or feeds back on itself with no neuron in the loop; a graph "
    "holds one step, repeated."
)


class _Reentered(Exception):
    """A guess led back to an operation that is itself being placed."""

    def __init__(self, op: Op) -> None:
        self.op = op


class Roller(Expander):
    def __init__(self, program: Program, steps: int, source: Placement) -> None:
        super().__init__(program)
        self.steps = steps
        self.blockers: list[Blocker] = []
        self._placed: dict[Op, Placement | Blocked] = {program.ops[0]: source}
        self._busy: set[Op] = set()
        self._unwired: list[tuple[Layer, Fit, str]] = []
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
            layer, fit, mover = self._unwired.pop()
            try:
                _wire(layer, self._align(fit.currents, mover, certain=True))
            except Blocked as blocked:
                self.note(blocked, layer.path)

    def note(self, blocked: Blocked, path: str) -> None:
        self.blockers.append(blocked.blocker if blocked.blocker.reason else Blocker(path, NOT_EVERY_STEP))

    def survey(self, output: Operand) -> list[Blocker]:
        """Look behind the first obstacle too, so that all are reported at once."""
        for op in self.program.ancestors(output):
            if op.live and op.kind not in ELEMENTWISE and "free" in op.settings:
                try:
                    self.place(op)
                except Blocked as blocked:
                    self.note(blocked, op.site.path)
        self.wire_neurons()
        # A layer that merely fails to line up is, as a rule, the victim of one with a known fault.
        causes = [blocker for blocker in self.blockers if blocker.reason != NOT_EVERY_STEP] or self.blockers
        first_call = {op.site.path: op.index for op in reversed(self.program.ops)}
        return sorted(causes, key=lambda blocker: first_call.get(blocker.path, 0))

    def shortcut(self, frame: Elements) -> Combination | None:
        """Batch norm and the meeting of two paths stay nodes if they can; other arithmetic dissolves."""
        op = frame.op
        joins = op.kind is Kind.SUM and any(
            len(o.live_operands) > 1 for o in (op, self.program.siblings(op)[0][-1])
        )
        if (joins or op.kind is Kind.NORM) and not self.program.is_constant(op):
            with suppress(Blocked):
                self.place(op)
                return Combination({frame: 1.0})
        return None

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
            self._fits[key] = fit_dynamics(self.program, group)
        return self._fits[key]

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
        if op.kind in (Kind.NONLINEAR, Kind.FUNCTION):
            function = op.settings["function"].lstrip("_")
            raise Blocked(op.site.path, f"applies {function} ({op.site.line}), which no spiking target has.")
        if op.kind is Kind.UNSUPPORTED:
            raise Blocked(op.site.path, op.settings["reason"])
        if op.kind is Kind.STEP:
            yield from self._neuron_guesses(op)
        free = op.shape[: op.settings.get("free", len(op.shape))]
        for split in splits(free, self.steps):
            yield [op], partial(self._all_steps, op, split)
        for group, certain in groups(self.program, op, self.steps) if op.kind is not Kind.STEP else ():
            yield group, partial(self._step_by_step, group, certain)
        if op.kind is Kind.REDUCE:
            for split in splits(op.operands[0].shape, self.steps, start=len(free)):
                yield [op], partial(self._reduces_time, op, split)
        if op.kind is not Kind.SUM and not len(self.program.siblings(op)[0]) == self.steps > 1:
            yield [op], partial(self._once, op)
        if op.kind in (Kind.CONV, Kind.LINEAR) and self.steps > 1:  # feedback that is skipped at step 0
            for group, certain in groups(self.program, op, self.steps - 1):
                yield group, partial(self._step_by_step, group, certain)

    def _neuron_guesses(self, op: Op) -> Iterator[Guess]:
        candidates = [group for group, _ in groups(self.program, op, self.steps)]
        fits = [(group, fit) for group in candidates if (fit := self.fit(group))]
        if candidates and not fits:
            raise Blocked(home_of(self.program, candidates[0]), NO_RULE)
        for group, fit in sorted(
            fits, key=lambda pair: (not pair[1].remembers, not pair[1].steady, pair[1].terms)
        ):
            yield group, partial(self._neuron, group, fit)

    def _neuron(self, group: Sequence[Op], fit: Fit) -> Placements:
        layer = self._dynamics(group, fit, None)
        layer.spikes = group
        self._unwired.append((layer, fit, _mover_of(group[-1], layer.path)))
        return {op: Placement(layer, step) for step, op in enumerate(group)}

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
        layer = self._layer(op, split)
        by_step = [self._arguments(op, partial(split.step, step=step)) for step in range(self.steps)]
        mixes = [self._align(forms, _mover_of(op, layer.path), False) for forms in zip(*by_step, strict=True)]
        return {op: Placement(layer, split, order=_connect(layer, mixes))}

    def _step_by_step(self, group: Sequence[Op], certain: bool) -> Placements:
        last, skipped = group[-1], self.steps - len(group)
        if last.kind is Kind.SUM and len(group) > 1 and depends_on(self.program, last, {group[-2]}):
            return self._integrator(group, certain)
        layer = self._layer(last, None)
        by_step = [[Combination()]] * skipped + [self._arguments(op, _whole) for op in group]
        layer.silent_at_first = bool(skipped) and layer.fields["bias"] is None
        mixes = [
            self._align(forms, _mover_of(last, layer.path), certain) for forms in zip(*by_step, strict=True)
        ]
        order = _connect(layer, mixes)
        return {op: Placement(layer, step, order=order) for step, op in enumerate(group, skipped)}

    def _integrator(self, group: Sequence[Op], certain: bool) -> Placements:
        if (fit := self.fit(group)) is None:
            raise NotRepeated
        layer = self._dynamics(group, fit, None)
        _wire(layer, self._align(fit.currents, _mover_of(group[-1], layer.path), certain))
        return {op: Placement(layer, step) for step, op in enumerate(group)}

    def _reduces_time(self, op: Op, split: Split) -> Placements:
        operand, how = op.operands[0], op.settings["how"]
        forms = [self._arguments(op, partial(split.step, step=step))[0] for step in range(self.steps)]
        mix = self._align(forms, _mover_of(op, op.site.path), certain=False)
        if how == "max" and not mix.static:
            raise Blocked(
                op.site.path, "takes the maximum over time; a readout is a mean, a sum or the last step."
            )
        layer = reduction(op, op.size, split.without_time(operand.shape)[op.settings["free"] :])
        order = _connect(layer, [mix])
        return {op: Placement(layer, When.MEAN, float(self.steps) if how == "sum" else 1.0, order)}

    def _once(self, op: Op) -> Placements:
        """A layer that runs once: on a static input, on the last step, or on a mean over time."""
        layer = self._layer(op, None)
        spread = [self._spread(form, _mover_of(op, layer.path)) for form in self._arguments(op, _whole)]
        times_seen = {when for when, _ in spread} - {When.ALWAYS} or {When.ALWAYS}
        if When.MEAN in times_seen and layer.node not in LINEAR_NODES:
            raise NotRepeated(layer.path, ACROSS_TIME)
        # The last of T batch norms, one for each step, is no layer of its own.
        if op.kind in (Kind.STEP, Kind.NORM) and self.steps - 1 in times_seen:
            raise NotRepeated
        return {op: Placement(layer, times_seen.pop(), order=_connect(layer, [mix for _, mix in spread]))}

    def _layer(self, op: Op, split: Split | None) -> Layer:
        if op.kind is Kind.STEP:
            return self._dynamics([op], Fit.memoryless(), split)
        return layer_of(op, split)

    def _arguments(self, op: Op, select: Callable[[int], Positions]) -> list[Combination]:
        """What one step of `op` reads; `select` picks that step from a tensor of a given size."""
        if op.kind in (Kind.SUM, Kind.NORM):
            return [self.expanded(Elements(op, select(op.size)))]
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
        return sum(
            (self.form(frame) * weight for frame, weight in form.terms.items()),
            Combination(constant=form.constant),
        )

    def _align(self, forms: Sequence[Combination], mover: str, certain: bool) -> TapSum:
        resolved = [self._resolved(form) for form in forms]
        return align(
            [self._terms(form) for form in resolved], [form.constant for form in resolved], mover, certain
        )

    def _spread(self, form: Combination, mover: str) -> tuple[When | int, TapSum]:
        terms = [_as_mean(term, self.steps) for term in self._terms(form)]
        when, spread = spread_over_time(terms, self.steps)
        return when, align(spread, [form.constant] * self.steps, mover, certain=True)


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
    if layer.operand_shapes or first is None or first.identity or first.layer.size != layer.size:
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
