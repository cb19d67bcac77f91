"""Recognise a neuron, or a leaky integrator, from how its potential moves.

Comparing the potential after a spike with that after none gives the reset; comparing steps gives the
decays. A rule is accepted only if it leaves the same input current over at every step, whichever steps
fired. So a fit is an identity, not an estimate.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product

import numpy as np

from snn_deploy.frontends.pytorch.neurons.linear import (
    LinearSum,
    Weight,
    is_zero,
    plus,
    ratio,
    same,
    simplest,
)
from snn_deploy.frontends.pytorch.neurons.potentials import (
    NeuronCalls,
    Potentials,
    depends_on,
    membrane_of,
    rescalings,
)
from snn_deploy.frontends.pytorch.tracing.positions import Positions
from snn_deploy.frontends.pytorch.tracing.program import Op, OpKind, TracedProgram
from snn_deploy.ir import Reset

MEMORY = 2  # steps: one for the membrane and one for the synapse
OPENING = 4  # steps that are enough to choose between rules
PROBED_INPUTS = 4
GLANCE = 64  # elements

Case = tuple[dict[int, bool], dict[int, LinearSum]]  # which steps fired, and the excess at each step


@dataclass(frozen=True)
class LifRule:
    """As `ir.Neuron`, but that every subtraction counts as made at the next step."""

    decay: Weight = 0.0
    synapse_decay: Weight = 0.0
    threshold: Weight = 0.0
    reset: Reset = Reset.NONE
    reset_value: Weight = 0.0

    def current(self, step: int, case: Case) -> LinearSum:
        """The input that explains the potential at `step`."""
        inflow = self._inflow(step, case)
        if step == 0 or is_zero(self.synapse_decay):
            return inflow
        return inflow - self._inflow(step - 1, case) * self.synapse_decay

    def _inflow(self, step: int, case: Case) -> LinearSum:
        fired, excess = case
        threshold = LinearSum(constant=self.threshold)
        if step == 0:
            return excess[0] + threshold
        carried = (excess[step - 1] + threshold) * self.decay
        if fired.get(step - 1):
            value = LinearSum(constant=self.reset_value)
            carried = value * self.decay if self.reset is Reset.TO_VALUE else carried - value
        return excess[step] + threshold - carried


@dataclass(frozen=True)
class LifFit:
    rule: LifRule
    currents: list[LinearSum]

    @staticmethod
    def memoryless() -> "LifFit":
        return LifFit(LifRule(), [])

    @property
    def remembers(self) -> bool:
        return not is_zero(self.rule.decay) or self.rule.reset is not Reset.NONE

    @property
    def terms(self) -> int:
        return max(len(current.terms) for current in self.currents)

    @property
    def steady(self) -> bool:
        """Whether the inputs are weighted alike at the first steps, where nothing is left unexpanded."""
        first = self.currents[: MEMORY + 1]
        weights = [sorted(float(np.sum(w)) for w in current.terms.values()) for current in first]
        return all(len(a) == len(b) and all(map(same, a, b)) for a, b in pairwise(weights))

    @property
    def overfits(self) -> bool:
        """Over three steps, shifts of the input can mimic a second compartment, but round otherwise."""
        terms = [len(current.terms) for current in self.currents]
        return self.remembers and len(terms) == MEMORY + 1 and terms[-1] > terms[-2] > 0

    @property
    def steady_bias(self) -> bool:
        return all(same(a.constant, b.constant) for a, b in pairwise(self.currents))


def home_of(program: TracedProgram, ops: Sequence[Op]) -> str:
    """The module that holds the membrane, or else the threshold: the comparison may be in a child of it."""
    membrane = membrane_of(program, ops[-1]) if len(ops) > 1 else None
    offsets = (
        op
        for op in rescalings(program, ops[-1])
        if op.kind is OpKind.SUM
        and any(not operand.holds_data and np.any(operand.value) for operand in op.operands)
    )
    return (membrane or next(offsets, ops[-1])).site.path


def fit_dynamics(program: TracedProgram, ops: Sequence[Op]) -> LifFit | None:
    """`ops` are the thresholds of a neuron, or the sums of an integrator, one for each step."""
    size = ops[0].size
    # What fails for a few elements fails for all, and is found at a fraction of the cost.
    glances = [Positions.of(np.arange(GLANCE) * (size // GLANCE + 1) % size)] if size > GLANCE**2 else []
    for home in dict.fromkeys([home_of(program, ops), program.root]):
        with np.errstate(all="ignore"):
            if not all(_RuleSearch(NeuronCalls(program, ops[:OPENING], home, few)).fit() for few in glances):
                continue
            if fit := _RuleSearch(NeuronCalls(program, ops, home, Positions(0, size))).fit():
                return fit
    return None


class _RuleSearch:
    def __init__(self, chain: NeuronCalls) -> None:
        self._chain = chain
        self._opening = [self._cases(step) for step in range(min(OPENING, len(chain.ops)))]
        self._quiet = self._after_spike_at(None)

    def fit(self) -> LifFit | None:
        fits = []
        for fit in filter(None, map(self._open, self._rules())):
            if fit.steady:
                return self._complete(fit)
            if not fit.overfits:
                fits.append(fit)
        return self._complete(min(fits, key=lambda fit: fit.terms)) if fits else None

    def _cases(self, step: int) -> list[Case]:
        chain = self._chain
        past = range(max(step - MEMORY, 0), step)
        oldest = chain.ops[past.start - 1].index if past.start else -1
        cases, found = [], []
        for outcomes in product((False, True), repeat=len(past)) if chain.spiking else [()]:
            fired = dict(zip(past, outcomes, strict=False))
            potentials = Potentials(chain, fired, oldest)
            cases.append((fired, {t: potentials.excess(t) for t in (*past, step)}))
            found.append(potentials.outcomes)
        for elements, outcome in found[0].items():
            if all(elements in other and outcome.equals(other[elements]) for other in found):
                chain.settled[elements] = outcome
        return cases

    def _after_spike_at(self, spike: int | None) -> list[LinearSum]:
        steps = range(len(self._opening))
        potentials = Potentials(self._chain, {t: t == spike for t in steps if self._chain.spiking})
        return [potentials.excess(step) for step in steps]

    def _current(self, rule: LifRule, step: int, cases: list[Case]) -> LinearSum | None:
        first, *others = (rule.current(step, case) for case in cases)
        recent = slice(max(step - MEMORY - 2, 0), step + 1)
        own = {op for op in (*self._chain.ops[recent], *self._chain.membranes[recent]) if op}
        stateful = any(depends_on(self._chain.program, elements.op, own) for elements in first.terms)
        return None if stateful or not all(map(first.equals, others)) else first

    def _open(self, rule: LifRule) -> LifFit | None:
        fit = self._extended(LifFit(rule, []), len(self._opening))
        if fit is None or fit.steady_bias or not self._chain.spiking:
            return fit
        if len(self._opening) == 2 and not is_zero(rule.synapse_decay):
            return fit  # some resting value would always fit two steps, but only to within rounding
        # A neuron that rests away from zero is the same as one at rest at zero, with another threshold.
        first, second = (current.constant for current in fit.currents[:2])
        rest = ratio(plus(second, -first), plus(rule.decay, rule.synapse_decay))
        value = plus(rule.reset_value, rest) if rule.reset is Reset.TO_VALUE else rule.reset_value
        moved = replace(rule, threshold=plus(rule.threshold, rest), reset_value=value)
        other = self._extended(LifFit(moved, []), len(self._opening))
        return other if other and other.steady_bias else fit

    def _complete(self, fit: LifFit) -> LifFit | None:
        return self._extended(fit, len(self._chain.ops))

    def _extended(self, fit: LifFit, steps: int) -> LifFit | None:
        currents = list(fit.currents)
        for step in range(len(currents), steps):
            cases = self._opening[step] if step < len(self._opening) else self._cases(step)
            if (current := self._current(fit.rule, step, cases)) is None:
                return None
            currents.append(current)
        return LifFit(fit.rule, currents)

    def _rules(self) -> Iterator[LifRule]:
        """The likely rules, simplest first."""
        rule = self._from_a_spike()
        responses = list(self._responses())
        if rule.reset is not Reset.NONE:
            yield rule
            yield from (replace(rule, synapse_decay=plus(both, -rule.decay)) for both, _ in responses)
        if rule.reset is not Reset.TO_VALUE:
            yield from (replace(rule, decay=both) for both, _ in responses)
            for both, second in responses:
                # The second step of the response is d^2 + d a + a^2, for decays d and a.
                spread = simplest(np.sqrt(np.asarray(plus(4 * second, -3 * both * both))))
                if np.isfinite(spread).all():
                    yield replace(rule, decay=(both + spread) / 2, synapse_decay=plus(both, -spread) / 2)
            yield replace(rule, decay=0.0)

    def _from_a_spike(self) -> LifRule:
        """The threshold, the reset and, as far as a spike's after-effect shows it, the decay."""
        chain, quiet = self._chain, self._quiet
        if not chain.spiking:
            return LifRule()
        membrane = chain.membranes[-1]
        compared = Potentials(chain, {}, membrane.index if membrane else -1).excess(len(chain.ops) - 1)
        threshold = plus(0.0, -compared.constant) + 0.0
        step = next((step for step in range(len(quiet) - 1) if quiet[step].terms), None)
        if step is None:
            return LifRule(threshold=threshold)
        change, *later = (
            a - b for a, b in list(zip(self._after_spike_at(step), quiet, strict=True))[step + 1 :]
        )
        if change.terms:
            decay = self._decay_of_what_is_reset(step, change)
            value = ratio(plus(change.constant, decay * plus(quiet[step].constant, threshold)), decay)
            return LifRule(decay=decay, threshold=threshold, reset=Reset.TO_VALUE, reset_value=value)
        if is_zero(change.constant):
            return LifRule(threshold=threshold)
        decay = ratio(later[0].constant, change.constant) if later else 0.0
        return LifRule(
            decay=decay, threshold=threshold, reset=Reset.SUBTRACT_NEXT, reset_value=-change.constant
        )

    def _decay_of_what_is_reset(self, step: int, change: LinearSum) -> Weight:
        """A hard reset at `step` makes this `change` to the next. Behind a delay, input comes only later."""
        before = self._quiet[step].terms
        overlap = sum(change.terms.get(elements, 0.0) * weight for elements, weight in before.items())
        size = sum(weight * weight for weight in before.values())
        decay = ratio(-overlap, size)
        if np.all(size) or step + 2 >= len(self._quiet):
            return decay
        change = self._after_spike_at(step + 1)[step + 2] - self._quiet[step + 2]
        return simplest(np.where(size, decay, self._decay_of_what_is_reset(step + 1, change)))

    def _responses(self) -> Iterator[tuple[Weight, Weight]]:
        """What is left of an input one and two steps on, if it came once, and if it comes at each step."""
        inputs = dict.fromkeys(
            elements for excess in self._quiet[:2] for elements in list(excess.terms)[:PROBED_INPUTS]
        )
        for elements in inputs:
            weights = [excess.terms.get(elements, 0.0) for excess in self._quiet]
            once = weights if elements in self._quiet[0].terms else weights[1:]
            for response in (once, [once[0], *(plus(b, -a) for a, b in pairwise(once))]):
                if len(response) > 1:
                    first = ratio(response[1], response[0])
                    yield first, ratio(response[2], response[0]) if len(response) > 2 else first * first
