"""Search for the layer and the step that each operation is, and line up what the layers read."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

import numpy as np

from snn_deploy import ir
from snn_deploy.frontends.pytorch.failures import Blocked, NotRepeated
from snn_deploy.frontends.pytorch.neurons.dataflow import Dataflow
from snn_deploy.frontends.pytorch.neurons.linear import LinearExpander, LinearSum, same, times
from snn_deploy.frontends.pytorch.rolling.alignment import (
    ACROSS_TIME,
    RolledLayer,
    StepTerm,
    TapSum,
    When,
    align,
    spread_over_time,
)
from snn_deploy.frontends.pytorch.rolling.placement import Placement
from snn_deploy.frontends.pytorch.tracing.program import ELEMENTWISE, Elements, Op, OpKind, TracedProgram
from snn_deploy.messages.errors import Blocker

Wired = TypeVar("Wired")
Placements = dict[Op, Placement]
Guess = tuple[Sequence[Op], Callable[[], Placements]]
"""Operations that may be one layer, and what places them or raises `NotRepeated`."""

NEARBY = 16  # operations
MOST_WAITS = 32  # of one operation, beyond one a step; a loop that fits no guess waits exponentially often
NOT_EVERY_STEP = (
    "does not do the same at every time step; a graph holds one step, repeated. If the data has a time "
    "axis, store it as axis 1 and give --temporal. If time was misread, give --steps and --layout."
)


class _Reentered(Exception):
    """A guess led back to an operation that is itself being placed."""

    def __init__(self, op: Op) -> None:
        self.op = op


class _Nearby(LinearExpander):
    def __init__(self, program: TracedProgram, oldest: int) -> None:
        super().__init__(program)
        self._oldest = oldest

    def shortcut(self, elements: Elements) -> LinearSum | None:
        return LinearSum({elements: 1.0}) if elements.op.index < self._oldest else None


class Placer(LinearExpander, ABC):
    """Operations are placed on demand, from the output back. `given` places the input."""

    def __init__(self, flow: Dataflow, steps: int, given: Placements) -> None:
        super().__init__(flow.program)
        self.flow, self.steps, self.given = flow, steps, given
        self.blockers: list[Blocker] = []
        self._placed: dict[Op, Placement | Blocked] = dict(given)
        self._busy: set[Op] = set()
        self._waits = Counter[Op]()
        self._unwired: list[tuple[RolledLayer, Callable[[], object]]] = []

    @abstractmethod
    def guesses(self, op: Op) -> Iterator[Guess]:
        """The likeliest first."""

    def place(self, op: Op) -> Placement:
        if op in self._busy:
            raise _Reentered(op)
        if op not in self._placed:
            self._try_guesses(op)
        if isinstance(found := self._placed[op], Blocked):
            raise found.with_traceback(None)
        return found

    def _try_guesses(self, op: Op) -> None:
        cause: Blocked | None = None
        outer: _Reentered | None = None
        fewest = 0
        try:
            for members, guess in self.guesses(op):
                if busy := next((member for member in members if member in self._busy), None):
                    outer, fewest = outer or _Reentered(busy), max(fewest, len(members))
                # A lesser guess must not win just because the right one has to wait.
                if busy or len(members) < fewest or any(member in self._placed for member in members):
                    continue
                self._busy.update(members)
                try:
                    self._placed.update(guess())
                    return
                except NotRepeated as failure:
                    cause = cause or (failure if failure.blocker.reason else None)
                except _Reentered as loop:
                    outer = outer if loop.op in members else loop
                finally:
                    self._busy.difference_update(members)
        except Blocked as blocked:
            cause, outer = blocked, None
        if outer and self._waits[op] < MOST_WAITS + self.steps:
            self._waits[op] += 1
            raise outer
        # No longer a NotRepeated: no other guess by a reader can mend it.
        blocker = cause.blocker if cause else Blocker(op.site.path, NOT_EVERY_STEP)
        self._placed[op] = Blocked(blocker.path, blocker.reason)

    def wire_later(self, layer: RolledLayer, wire: Callable[[], object]) -> None:
        """A neuron is placed before its input is, which is what lets a loop close."""
        self._unwired.append((layer, wire))

    def wire_unless_looping(self, layer: RolledLayer, wire: Callable[[], Wired]) -> Wired | None:
        """Wiring tests the guess, so it is put off only to close a loop through weights."""
        try:
            return wire()
        except _Reentered:
            self.wire_later(layer, wire)
            return None

    def wire_the_rest(self) -> None:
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
        last_neuron = max((op.index for op in self.flow.ops if op.jumps), default=0)
        for op in self.flow.ops:
            fits_a_head = op.index > last_neuron and op.kind is not OpKind.UNSUPPORTED
            if op.holds_data and op.kind not in ELEMENTWISE and not fits_a_head:
                try:
                    self.place(op)
                except Blocked as blocked:
                    self.note(blocked, op.site.path)
        self.wire_the_rest()
        # A layer that merely fails to line up is, as a rule, the victim of one with a known fault.
        causes = self.blockers
        for vague in (NOT_EVERY_STEP, ACROSS_TIME):
            causes = [blocker for blocker in causes if blocker.reason != vague] or causes
        return self.program.in_call_order(causes)

    def shortcut(self, elements: Elements) -> LinearSum | None:
        """Batch norm and the meeting of two paths stay nodes if they can; other arithmetic dissolves."""
        op = elements.op
        if op in self.given:
            return LinearSum({elements: 1.0})
        may_be_a_node = op.kind is OpKind.NORM or self.program.joins(op)
        if may_be_a_node and not self.program.is_constant(op):
            if spikes := self._scaled_spikes(elements):
                return spikes
            with suppress(Blocked):
                self.place(op)
                return LinearSum({elements: 1.0})
        return None

    def _scaled_spikes(self, elements: Elements) -> LinearSum | None:
        """a s + b (1 - s) is no meeting of two paths."""
        if not self.flow.loop(elements.op):
            return None
        value = _Nearby(self.program, elements.op.index - NEARBY).expand(elements)
        return value if [each.op.kind for each in value.terms] == [OpKind.THRESHOLD] else None

    def align(self, values: Sequence[LinearSum], moved_by: str, unambiguous: bool) -> TapSum:
        """From a value at each step to one sum that holds at all."""
        resolved = [self._resolved(value) for value in values]
        terms = [self._terms(value) for value in resolved]
        if any(isinstance(term.step, int) and term.step >= self.steps for each in terms for term in each):
            raise NotRepeated
        return align(terms, [value.constant for value in resolved], moved_by, unambiguous).continued(
            self.steps
        )

    def spread(self, value: LinearSum, moved_by: str) -> tuple[When | int, TapSum]:
        """The same for a value without a time axis, and when it is taken."""
        terms = [_as_mean(term, self.steps) for term in self._terms(value)]
        when, spread = spread_over_time(terms, self.steps)
        tap_sum = align(spread, [value.constant] * self.steps, moved_by, unambiguous=True)
        if any(tap.takes_turns for tap in tap_sum.taps):  # the steps lie side by side, and are not summed
            raise NotRepeated(moved_by, ACROSS_TIME)
        return when, tap_sum

    def _terms(self, value: LinearSum) -> list[StepTerm]:
        return [
            term
            for (op, positions), weight in value.terms.items()
            for term in self.place(op).terms(op.size, positions, weight)
        ]

    def _resolved(self, value: LinearSum) -> LinearSum:
        # The fit of a neuron leaves its inputs whole, so there may be arithmetic left to look through.
        resolved = LinearSum(constant=value.constant)
        for elements, weight in value.terms.items():
            resolved += self.expand(elements) * weight
        return resolved if resolved.terms or any(map(np.any, value.terms.values())) else value


def _as_mean(term: StepTerm, steps: int) -> StepTerm:
    """The last value of a running total is a sum over time."""
    layer = term.layer
    if layer.kind is not ir.Integrator or term.step != steps - 1 or not layer.operands:
        return term
    lif = layer.lif
    if lif.synapse_decay is not None or not same(lif.decay, 1.0):
        return term
    addend = RolledLayer(layer.path, layer.order, layer.shape, operands=layer.operands)
    gain = lif.gain if isinstance(lif.gain, float) else term.index.pick(lif.gain)
    return replace(term, layer=addend, step=When.MEAN, weight=times(term.weight, gain * float(steps)))
