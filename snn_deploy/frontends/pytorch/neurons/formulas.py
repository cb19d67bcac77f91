"""From a recurrence to a short formula, with the same arithmetic."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import combinations

import numpy as np

from snn_deploy import ir
from snn_deploy.frontends.pytorch.neurons.dataflow import Dataflow
from snn_deploy.frontends.pytorch.neurons.expressions import (
    CONSTANT,
    INPUT,
    STATE,
    ZERO,
    Expression,
    ExpressionReader,
    evaluated,
)
from snn_deploy.frontends.pytorch.neurons.linear import Weight, is_zero
from snn_deploy.frontends.pytorch.neurons.recurrence import (
    NEUTRAL,
    TemplateNode,
    find_recurrence,
    same_in_float32,
)
from snn_deploy.frontends.pytorch.tracing.program import Elements, Op
from snn_deploy.ir.functions import FUNCTIONS

LARGEST = float(np.finfo(np.float32).max)  # stands for infinity, which no graph holds


@dataclass
class CellBody:
    """A formula whose elements have no shape yet. Inputs are by step, as are constants that vary."""

    path: str
    inputs: dict[str, list[Expression]] = field(default_factory=dict)
    constants: dict[str, list[Weight]] = field(default_factory=dict)
    initial: dict[str, Weight] = field(default_factory=dict)
    updates: dict[str, str] = field(default_factory=dict)
    instructions: list[ir.Instruction] = field(default_factory=list)
    result: str = ""

    @property
    def jumps(self) -> bool:
        return any(FUNCTIONS[each.function].jumps for each in self.instructions)

    @property
    def varies_by_step(self) -> bool:
        return any(len(values) > 1 for values in self.constants.values())

    @property
    def size(self) -> int:
        return len(self.inputs) + len(self.initial) + len(self.instructions)

    @property
    def is_product(self) -> bool:
        return not self.initial and [each[1:] for each in self.instructions] == [("mul", ("x", "x2"))]


def lift(flow: Dataflow, outputs: Sequence[Elements], steps: int, stops: Collection[Op] = ()) -> CellBody:
    """The cell that gives `outputs` at the last of `steps` steps. It takes `stops` as inputs."""
    ops = list(dict.fromkeys(each.op for each in outputs))
    region = flow.region(ops, outputs[-1].positions.count, stops)
    reader = ExpressionReader(flow.program, region)
    by_step = {step: reader.read(each, step) for step, each in enumerate(outputs, steps - len(outputs))}
    output = find_recurrence(by_step, reader.inputs_change)
    # The comparison may be in a child of the module that holds the state.
    path = min((op.site.path for op in region if flow.loop(op)), key=len, default=ops[-1].site.path)
    bodies = (_FormulaWriter(path, steps).write(each) for each in (_carried_ahead(output, steps), output))
    return min(bodies, key=lambda body: (body.varies_by_step, len(body.initial), len(body.instructions)))


def _by_step(constant: TemplateNode, steps: int) -> list[Weight]:
    """One value, if it is the same at all steps where it matters."""
    usual = ZERO if constant.switch else next(iter(constant.values.values()), ZERO)
    values = [_known(constant.values.get(step, usual)) for step in range(steps)]
    return values[:1] if all(same_in_float32(values[0], value) for value in values) else values


def _known(value: Expression) -> Weight:
    assert value.known is not None
    return value.known


def _carried_ahead(output: TemplateNode, steps: int) -> TemplateNode:
    """Compute a step earlier whatever needs only the states.

    What the model folded into a constant at step 0 is then an initial state, and needs no switch.
    """
    states: dict[TemplateNode, TemplateNode] = {}

    def opens(variable: TemplateNode) -> bool:
        if not variable.operands or not variable.operands[0].switch:
            return False
        switch, other, _ = variable.operands
        return other.function == CONSTANT and all(map(is_zero, _by_step(switch, steps)[1:]))

    @cache
    def early(variable: TemplateNode) -> bool:
        if variable.function == CONSTANT:
            return len(_by_step(variable, steps)) == 1
        needed = variable.operands[2:] if opens(variable) else variable.operands
        return variable.function != INPUT and all(map(early, needed))

    @cache
    def at_first(variable: TemplateNode) -> Weight:
        if variable.operands:
            return evaluated(variable.function, [at_first(each) for each in variable.operands])
        return _by_step(variable, steps if variable.function == CONSTANT else 1)[0]

    def copied(variable: TemplateNode, operand: Callable[[TemplateNode], TemplateNode]) -> TemplateNode:
        return TemplateNode(variable.function, list(map(operand, variable.operands)))

    @cache
    def now(variable: TemplateNode) -> TemplateNode:
        if variable.function in (CONSTANT, INPUT):
            return variable
        if not early(variable):
            return copied(variable, now)
        states[variable] = TemplateNode(STATE, values={0: Expression(CONSTANT, known=at_first(variable))})
        return states[variable]

    @cache
    def ahead(variable: TemplateNode) -> TemplateNode:
        if opens(variable):
            return ahead(variable.operands[2])
        return copied(variable, ahead) if variable.operands else now(variable.update or variable)

    result = now(output)
    while waiting := [variable for variable, state in states.items() if state.update is None]:
        for variable in waiting:
            states[variable].update = ahead(variable)
    return result


class _FormulaWriter:
    """Names each value once, and leaves out what changes nothing."""

    def __init__(self, path: str, steps: int) -> None:
        self._body, self._steps = CellBody(path), steps
        self._names: dict[Hashable, str] = {}
        self._counts: Counter[str] = Counter()
        self._defined: dict[str, ir.Instruction] = {}
        self._inputs: dict[str, dict[int, Expression]] = {}
        self._states: list[TemplateNode] = []

    def write(self, output: TemplateNode) -> CellBody:
        body = self._body
        body.result = self._name(output)
        for state in self._states:  # grows as it is read
            body.updates[self._name(state)] = self._name(state.update or state)
        needed = {body.result, *body.updates.values()}
        for instruction in reversed(self._defined.values()):
            if instruction.result in needed:
                needed.update(instruction.operands)
        kept = [each for each in self._defined.values() if each.result in needed]
        names = {each.result: f"t{number}" for number, each in enumerate(kept, 1)}
        names |= self._twins()
        if body.result in self._defined:
            names[body.result] = "y"
        body.result = names.get(body.result, body.result)
        body.instructions = [
            ir.Instruction(names[result], function, tuple(names.get(name, name) for name in operands))
            for result, function, operands in kept
        ]
        body.updates = {
            state: names.get(new, new) for state, new in body.updates.items() if state not in names
        }
        body.initial = {state: body.initial[state] for state in body.updates}
        body.constants = {name: values for name, values in body.constants.items() if name in needed}
        body.inputs = {
            name: [values.get(step, ZERO) for step in range(self._steps)]
            for name, values in self._inputs.items()
        }
        return body

    def _twins(self) -> dict[str, str]:
        """Each state that always equals an earlier one, with that one."""
        initial, updates = self._body.initial, self._body.updates
        return {
            state: other
            for other, state in reversed(list(combinations(updates, 2)))
            if updates[state] == updates[other] and same_in_float32(initial[state], initial[other])
        }

    def _fresh(self, letter: str) -> str:
        self._counts[letter] += 1
        return letter if self._counts[letter] == 1 else f"{letter}{self._counts[letter]}"

    def _name(self, variable: TemplateNode) -> str:
        if variable not in self._names:
            if variable.function == CONSTANT:
                name = self._constant(_by_step(variable, self._steps))
            elif variable.function == INPUT:
                name = self._input(variable.values)
            elif variable.function == STATE:
                name = self._fresh("v")
                self._body.initial[name] = _finite(_by_step(variable, 1)[0])
                self._states.append(variable)
            else:
                name = self._function(variable.function, *map(self._name, variable.operands))
            self._names[variable] = name
        return self._names[variable]

    def _constant(self, values: list[Weight]) -> str:
        for name, others in self._body.constants.items():
            if len(others) == len(values) and all(map(same_in_float32, values, others)):
                return name
        self._body.constants[name := self._fresh("c")] = list(map(_finite, values))
        return name

    def _input(self, values: dict[int, Expression]) -> str:
        """A step that is written apart reads through the same input as the rest."""
        agreeing = (
            name
            for name, others in self._inputs.items()
            if all(others.get(step, value) is value for step, value in values.items())
        )
        name = next(agreeing, None) or self._fresh("x")
        self._inputs.setdefault(name, {}).update(values)
        return name

    def _is(self, name: str, value: Expression) -> bool:
        values = self._body.constants.get(name, [])
        return len(values) == 1 and same_in_float32(values[0], _known(value))

    def _function(self, function: str, *operands: str) -> str:
        if function in NEUTRAL and self._is(operands[1], NEUTRAL[function]):
            return operands[0]
        if function in ("add", "mul") and self._is(operands[0], NEUTRAL[function]):
            return operands[1]
        difference = self._defined.get(operands[0])
        if function in ("gt", "ge") and self._is(operands[1], ZERO) and difference:
            operands = difference.operands if difference.function == "sub" else operands
        if (function, operands) not in self._names:
            self._names[function, operands] = name = self._fresh("draft")
            self._defined[name] = ir.Instruction(name, function, operands)
        return self._names[function, operands]


def _finite(value: Weight) -> Weight:
    finite = np.clip(np.nan_to_num(value), -LARGEST, LARGEST)
    return float(finite) if isinstance(value, float) else finite
