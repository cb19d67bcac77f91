"""Find one formula with states that computes a given expression at every step.

The last step is the template, and what it reads from earlier steps are the states. Going back a step at a
time, the template's output must equal that step's expression, and each state's update what the next step
read. Equality is shown by structure, never by the data. Where a step is written differently, and neither
zero states nor x + 0 = x * 1 = x explain it, the template gets a switch for that step. So a result is proved.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from snn_deploy.frontends.pytorch.failures import NotRepeated
from snn_deploy.frontends.pytorch.neurons.expressions import (
    CONSTANT,
    INPUT,
    ONE,
    STATE,
    ZERO,
    Expression,
    evaluated,
)
from snn_deploy.frontends.pytorch.neurons.linear import Weight

MAX_SWITCHES = 16
MAX_STATES = 64
COMMUTATIVE = frozenset({"add", "mul", "min", "max", "eq"})
INVERSES = {"add": "sub", "sub": "add", "mul": "div", "div": "mul"}
NEUTRAL = {"add": ZERO, "sub": ZERO, "mul": ONE, "div": ONE}


@dataclass(eq=False)
class TemplateNode:
    """A constant, input, state or function of the formula.

    `values` says what a constant or an input is at each step where that matters, and a state at step 0.
    A `switch` is a constant that is 0 at the other steps.
    """

    function: str
    operands: list["TemplateNode"] = field(default_factory=list)
    values: dict[int, Expression] = field(default_factory=dict)
    update: "TemplateNode | None" = None
    switch: bool = False


Pairs = list[tuple[TemplateNode, Expression]]


def find_recurrence(outputs: Mapping[int, Expression], inputs_change: bool) -> TemplateNode:
    """`outputs` are by step. Those of the first steps may be missing."""
    return _Matcher(outputs, inputs_change).solve()


class _Matcher:
    def __init__(self, outputs: Mapping[int, Expression], inputs_change: bool) -> None:
        self._inputs_change = inputs_change
        self._outputs, self._first, self._step = outputs, min(outputs), max(outputs)
        self._bound: dict[TemplateNode, Expression] = {}  # at this step, in the order of binding
        self._failed: set[tuple[TemplateNode, Expression]] = set()
        self._switches = self._states = 0

    def solve(self) -> TemplateNode:
        output = self._build(self._outputs[self._step], {})
        while True:
            for variable, value in self._bound.items():
                is_initial_state = variable.function == STATE and self._step == 0
                if variable.function in (CONSTANT, INPUT) or is_initial_state:
                    variable.values[self._step] = value
            if self._switches > MAX_SWITCHES or self._states > MAX_STATES:
                raise NotRepeated
            if not self._step:
                return output
            carried = [(state, value) for state, value in self._bound.items() if state.function == STATE]
            self._step, self._bound = self._step - 1, {}
            if self._step in self._outputs:
                output = self._mended(output, self._outputs[self._step])
            for state, value in carried:
                if state.update is not None:
                    state.update = self._mended(state.update, value)
            for state, value in carried:
                if state.update is None:
                    state.update = self._build(value, self._computing(functions=True))

    def _computing(self, functions: bool) -> dict[Expression, TemplateNode]:
        """Of several that give one value, the last bound is the furthest on, and so the likeliest update."""
        return {
            value: variable
            for variable, value in self._bound.items()
            if value.function != CONSTANT and (functions or not variable.operands)
        }

    def _build(self, value: Expression, built: dict[Expression, TemplateNode]) -> TemplateNode:
        if value in built:
            return built[value]
        # An input of the step before is a state too, but not one that is the same at every step.
        passed_on = value.operands or (value.step == self._step - 1 and self._inputs_change)
        if passed_on and self._first <= value.step < self._step:
            variable = TemplateNode(STATE)
            self._states += 1
        else:
            variable = TemplateNode(
                value.function, [self._build(operand, built) for operand in value.operands]
            )
        self._bound[variable] = value
        if value.function != CONSTANT:
            built[value] = variable
        return variable

    def _mended(self, variable: TemplateNode, value: Expression) -> TemplateNode:
        """`variable`, or a switch round it, changed so that it gives `value` at this step."""
        self._failed.clear()
        if self._matches(variable, value):
            return variable
        if variable.operands and variable.function == value.function and variable not in self._bound:
            pairs = max(_pairings(variable, value), key=self._agreement)
            variable.operands = [self._mended(*pair) for pair in pairs]
        else:
            self._switches += 1
            switch = TemplateNode(CONSTANT, switch=True)
            self._bound[switch] = ONE
            other = value if value.known is None else Expression(CONSTANT, known=value.known)
            variable = TemplateNode("where", [switch, self._build(other, self._computing(False)), variable])
        self._bound[variable] = value
        return variable

    def _agreement(self, pairs: Pairs) -> int:
        mark = len(self._bound)
        self._failed.clear()
        count = sum(self._matches(*pair) or pair[0].function == pair[1].function for pair in pairs)
        self._unbind(mark)
        return count

    def _unbind(self, mark: int) -> None:
        while len(self._bound) > mark:
            self._bound.popitem()

    def _matches(self, variable: TemplateNode, value: Expression) -> bool:
        if variable in self._bound:
            return _equal(self._bound[variable], value)
        if (variable, value) in self._failed:
            return False
        mark = len(self._bound)
        for pairs in self._alternatives(variable, value):
            if all(self._matches(*pair) for pair in pairs):
                self._bound[variable] = value
                return True
            self._unbind(mark)
        if value.known is not None and (idle := self._idle(variable)) and _equal(idle, value):
            return True
        self._unbind(mark)
        if value.known is not None and variable.function in INVERSES:
            for side in (0, 1):
                if self._solves(variable, side, value):
                    self._bound[variable] = value
                    return True
                self._unbind(mark)
        self._failed.add((variable, value))
        return False

    def _alternatives(self, variable: TemplateNode, value: Expression) -> Iterator[Pairs]:
        function, operands = variable.function, variable.operands
        if not operands:
            if value.known is not None or self._can_hold(function, value):
                yield []
        elif operands[0].switch:
            yield [(operands[0], ZERO), (operands[2], value)]
            yield [(operands[0], ONE), (operands[1], value)]
        else:
            if function == value.function:
                yield from _pairings(variable, value)
            if function in NEUTRAL and value.known is None:
                if function in COMMUTATIVE:
                    yield [(operands[0], NEUTRAL[function]), (operands[1], value)]
                yield [(operands[1], NEUTRAL[function]), (operands[0], value)]

    def _solves(self, variable: TemplateNode, side: int, value: Expression) -> bool:
        """Whether some value of one operand gives exactly the constant that the model folded."""
        free, other = variable.operands[side], self._idle(variable.operands[1 - side])
        if other is None or other.known is None or value.known is None:
            return False
        if free.function in (CONSTANT, INPUT):  # only a state or a function is solved for
            return False
        if side and variable.function not in COMMUTATIVE:
            needed = evaluated(variable.function, [other.known, value.known])
        else:
            needed = evaluated(INVERSES[variable.function], [value.known, other.known])
        result = evaluated(variable.function, [other.known, needed] if side else [needed, other.known])
        return same_in_float32(result, value.known) and self._matches(
            free, Expression(CONSTANT, known=needed)
        )

    def _can_hold(self, function: str, value: Expression) -> bool:
        if function == STATE:
            from_an_earlier_step = value.step < self._step
            no_earlier_output = self._step <= self._first  # as where the model skips its first steps
            return self._step > 0 and (from_an_earlier_step or no_earlier_output)
        return function == value.function

    def _idle(self, variable: TemplateNode) -> Expression | None:
        """Its value with zero for each state and input that is still free. The model may have folded it."""
        if variable not in self._bound:
            if variable.operands:
                known = [idle.known if (idle := self._idle(each)) else None for each in variable.operands]
                given = [each for each in known if each is not None]
                if len(given) < len(known):
                    return None
                value = Expression(CONSTANT, known=evaluated(variable.function, given))
            elif variable.function == CONSTANT and not variable.switch:
                value = next(reversed(variable.values.values()), ZERO)
            else:
                value = ZERO
            self._bound[variable] = value
        return self._bound[variable]


def _pairings(variable: TemplateNode, value: Expression) -> Iterator[Pairs]:
    yield list(zip(variable.operands, value.operands, strict=True))
    if variable.function in COMMUTATIVE:
        yield list(zip(variable.operands, reversed(value.operands), strict=True))


def _equal(left: Expression, right: Expression) -> bool:
    if left is right or left.known is None or right.known is None:
        return left is right
    return same_in_float32(left.known, right.known)


def same_in_float32(left: Weight, right: Weight) -> bool:
    return left is right or bool(np.all(np.float32(left) == np.float32(right)))
