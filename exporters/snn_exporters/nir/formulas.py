"""A cell or a per-element function, out of scales, thresholds and one-step delays.

That covers what is linear, step functions of one value, and arithmetic on signals with few levels. The only
product of a spike and an analog value that NIR has is the hard reset of its own LIF.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from snn_deploy import ir
from snn_deploy.ir.functions import FUNCTIONS
from snn_exporters.nir import levels, staircases, thermometer
from snn_exporters.nir.builder import OTHER_TARGETS, Wire
from snn_exporters.nir.hard_reset import HardReset, find_hard_reset
from snn_exporters.nir.levels import Levels, evaluated
from snn_exporters.nir.neurons import translate_dynamics
from snn_exporters.nir.valid import ValidLine
from snn_exporters.synapses.maps import Inexpressible

_MONOTONIC = {"add", "sub", "mul", "div", "neg", "min", "max", "gt", "ge", "sigmoid", "tanh", "erf", "atan"}
_MONOTONIC |= {"floor", "ceil", "trunc", "round", "sign"}
_COMMON_NAMES = {"max": "a ReLU, a clamp or a maximum", "min": "a clamp or a minimum"}


class OffsetWire(NamedTuple):
    """The sum of a wire, if any, and a constant with a step axis."""

    wire: Wire | None
    constant: np.ndarray


def translate_formula(
    valid: ValidLine, node: ir.Cell | ir.Elementwise, wires: list[Wire], known: Mapping[str, Levels]
) -> Wire:
    """`known` has the levels of every name in the formula."""
    builder = valid.builder
    builder.layer = replace(node, name=f"{node.name}.part")
    if len({wire.shape for wire in wires}) > 1:
        wires = [builder.flat(wire) for wire in wires]
    output = _FormulaTranslation(valid, node, [valid.addable(wire) for wire in wires], known).output()
    builder.layer = node
    return builder.scale(output, 1, main=True)


class _FormulaTranslation:
    """Names become nodes only when they are read, so that a clamp may vanish into the rounding after it."""

    def __init__(
        self, valid: ValidLine, node: ir.Cell | ir.Elementwise, wires: list[Wire], known: Mapping[str, Levels]
    ) -> None:
        self._valid, self._builder, self._node, self._like = valid, valid.builder, node, wires[0]
        formula, self._steps = node.formula, valid.steps_of(node)
        self._zero = ir.per_element(0, (1, *node.shape))
        self._rules = {rule.result: rule for rule in formula.instructions}
        self._constants = dict(formula.constants)
        for result, function, operands in formula.instructions:
            if self._constants.keys() >= set(operands):
                self._constants[result] = evaluated(function, *(self._constants[name] for name in operands))
        self._values = {name: OffsetWire(None, constant) for name, constant in self._constants.items()}
        self._values |= {
            n: OffsetWire(wire, self._zero) for n, wire in zip(formula.arguments, wires, strict=True)
        }
        self._levels = known
        self._reset = find_hard_reset(node, self._constants) if isinstance(node, ir.Cell) else None
        self._state_delays: list[tuple[Wire, str]] = []  # each with the name that it is to be given

    def output(self) -> Wire:
        result = self._wire(self._value(self._node.formula.result))
        for delay, update in self._state_delays:  # reading an update may add to the list
            following = self._wire(self._value(update))
            if delay.terms[0] in following.terms:  # no edge may lead from a node to itself
                following = self._builder.scale(following, 1)
            self._builder.connect(following, delay.terms[0])
        return result

    def _value(self, name: str) -> OffsetWire:
        if name not in self._values:
            if self._reset and name == self._reset.spike:
                self._values[name] = self._neuron(self._reset)
            elif name in self._rules:
                self._values[name] = self._computed(self._rules[name])
            else:
                self._values[name] = self._state(name)
        return self._values[name]

    def _state(self, name: str) -> OffsetWire:
        assert isinstance(self._node, ir.Cell)
        delay = self._builder.delay(None, self._like.shape, 1)
        self._state_delays.append((delay, self._node.updates[name]))
        return OffsetWire(self._valid.plus(delay, self._node.initial[name], self._steps[:1]), self._zero)

    def _neuron(self, reset: HardReset) -> OffsetWire:
        parts = [self._scaled(self._value(name), weight) for name, weight in reset.inputs.items()]
        wire = self._wire(self._sum(*parts, OffsetWire(None, reset.bias)))
        wire = self._valid.plus(wire, reset.first_input, self._steps[:1])
        return OffsetWire(translate_dynamics(self._valid, reset.neuron, wire), self._zero)

    def _computed(self, rule: ir.Instruction) -> OffsetWire:
        function, operands = rule.function, rule.operands
        match function:
            case "add":
                return self._sum(*map(self._value, operands))
            case "sub":
                return self._difference(*operands)
            case "neg":
                return self._scaled(self._value(operands[0]), self._zero - 1)
            case "div" if operands[1] in self._constants:
                return self._scaled(self._value(operands[0]), 1 / self._constants[operands[1]])
            case "mul":
                return self._product([*map(self._value, operands)], [self._levels[name] for name in operands])
            case "where":
                return self._choice(*operands)
            case _ if variable := self._only_variable(rule):
                return self._of_one_value(rule, variable)
            case "gt" | "ge" | "eq":
                return self._of_difference(rule)
            case "min" | "max":
                return self._sum(self._value(operands[1]), self._of_difference(rule))
        raise Inexpressible(
            f"computes {function} of two values that change by step; the NIR export has no construction for "
            f"that. {OTHER_TARGETS}"
        )

    def _choice(self, condition: str, if_true: str, if_false: str) -> OffsetWire:
        change = self._difference(if_true, if_false)
        known = [levels.BINARY, self._levels_of_difference(if_true, if_false)]
        return self._sum(self._value(if_false), self._product([self._value(condition), change], known))

    def _of_difference(self, rule: ir.Instruction) -> OffsetWire:
        """f(a - b, 0). That is f(a, b) for a comparison, and f(a, b) - b for a minimum or a maximum."""
        return self._staircase(
            self._difference(*rule.operands),
            self._levels_of_difference(*rule.operands),
            lambda x: evaluated(rule.function, x, self._zero),
            [ir.Instruction(rule.result, rule.function, ("difference", "zero"))],
        )

    def _only_variable(self, rule: ir.Instruction) -> str | None:
        """The one operand that is not the same at every step, if there is just one."""
        varying = [name for name in rule.operands if len(self._constants.get(name, ())) != 1]
        return varying[0] if len(varying) == 1 and varying[0] not in self._constants else None

    def _of_one_value(self, rule: ir.Instruction, source: str) -> OffsetWire:
        """The longest chain of monotonic functions that ends in `rule` is one staircase."""
        chain = [rule]
        while not levels.are_whole(self._levels[source]) and (before := self._rules.get(source)):
            if not (self._is_monotonic(before) and (variable := self._only_variable(before))):
                break
            chain, source = [before, *chain], variable
        return self._staircase(self._value(source), self._levels[source], partial(self._run, chain), chain)

    def _is_monotonic(self, rule: ir.Instruction) -> bool:
        return rule.function in _MONOTONIC and not (
            rule.function == "div" and rule.operands[0] in self._constants
        )

    def _run(self, chain: Sequence[ir.Instruction], x: np.ndarray) -> np.ndarray:
        for _, function, operands in chain:
            x = evaluated(function, *(self._constants.get(name, x) for name in operands))
        return x

    def _staircase(
        self,
        value: OffsetWire,
        known: Levels,
        function: Callable[[np.ndarray], np.ndarray],
        chain: Sequence[ir.Instruction],
    ) -> OffsetWire:
        """`function` of `value`, as a sum of thresholds. `chain` are the instructions that make it up."""
        if len(value.constant) > 1 or value.wire is None:
            value = OffsetWire(self._wire(value), self._zero)
        wire, offset, found = value.wire or self._like, value.constant, None
        jumps = any(FUNCTIONS[rule.function].jumps for rule in chain)
        # A fractional level is known only to within rounding, which matters at a jump.
        if known is not None and (levels.are_whole(known) or not jumps):
            base, stairs = staircases.on_levels(lambda x: function(x + self._zero), known)
            found = staircases.Staircase(base, [each._replace(place=each.place - offset) for each in stairs])
        elif jumps and all(map(self._is_monotonic, chain)):
            found = staircases.by_bisection(lambda x: function(x + offset))
        if found is None or not found.is_finite:
            name = chain[-1].function
            raise Inexpressible(
                f"applies {_COMMON_NAMES.get(name, name)} to an analog value. NIR's non-linear nodes give "
                "only 0 or 1, so the export builds only step functions of it, with up to "
                f"{staircases.MAX_STAIRS} steps. {OTHER_TARGETS}"
            )
        parts = (
            self._scaled(OffsetWire(thermometer.above(self._valid, wire, place[0]), self._zero), height)
            for place, height in found.stairs
        )
        return self._sum(OffsetWire(None, found.base), *parts)

    def _product(self, values: list[OffsetWire], known: list[Levels]) -> OffsetWire:
        for value, factor in (values, values[::-1]):
            if factor.wire is None and (len(factor.constant) == 1 or value.wire is None):
                return self._scaled(value, factor.constant)
        factors = thermometer.required_levels("multiplies", OTHER_TARGETS, *known)
        wires = [self._wire(value) for value in values]
        return OffsetWire(thermometer.product(self._valid, wires, factors), self._zero)

    def _scaled(self, value: OffsetWire, factor: np.ndarray) -> OffsetWire:
        if value.wire is None or not factor.any():
            return OffsetWire(None, value.constant * factor)
        if len(factor) > 1:
            raise Inexpressible(
                f"divides by another number at each step; the NIR export has no construction for that. "
                f"{OTHER_TARGETS}"
            )
        return OffsetWire(self._builder.times(value.wire, factor[0]), value.constant * factor)

    def _sum(self, *values: OffsetWire) -> OffsetWire:
        wires = [value.wire for value in values if value.wire]
        constant = sum((value.constant for value in values), self._zero)
        return OffsetWire(self._builder.sum(wires) if wires else None, constant)

    def _difference(self, first: str, second: str) -> OffsetWire:
        return self._sum(self._value(first), self._scaled(self._value(second), self._zero - 1))

    def _levels_of_difference(self, first: str, second: str) -> Levels:
        return levels.combined(np.subtract, self._levels[first], self._levels[second])

    def _wire(self, value: OffsetWire) -> Wire:
        wire = value.wire or self._builder.scale(self._like, 0)
        return self._valid.plus_by_step(wire, value.constant, self._steps, self._steps)
