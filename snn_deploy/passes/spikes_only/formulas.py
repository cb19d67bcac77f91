"""A cell or a per-element function, out of scales, thresholds and one-step delays.

That covers what is linear, step functions of one value, and arithmetic on signals with few levels. The only
product of a spike and an analog value that it has is the hard reset of a LIF neuron.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from snn_deploy import ir
from snn_deploy.ir.functions import FUNCTIONS
from snn_deploy.passes.spikes_only import staircases, thermometer
from snn_deploy.passes.spikes_only.builder import Operand, ThresholdBuilder, Unbuildable
from snn_deploy.passes.spikes_only.hard_reset import HardReset, find_hard_reset
from snn_deploy.passes.spikes_only.levels import (
    BINARY,
    GraphLevels,
    Levels,
    are_whole,
    combined,
    evaluated,
    formula_bounds,
)

_MONOTONIC = {"add", "sub", "mul", "div", "neg", "min", "max", "gt", "ge", "sigmoid", "tanh", "erf", "atan"}
_MONOTONIC |= {"floor", "ceil", "trunc", "round", "sign"}
_COMMON_NAMES = {"max": "a ReLU, a clamp or a maximum", "min": "a clamp or a minimum"}


class FormulaBuilder:
    """Names become nodes only when they are read, so that a clamp may vanish into the rounding after it."""

    def __init__(
        self, builder: ThresholdBuilder, node: ir.Cell | ir.Elementwise, levels: GraphLevels
    ) -> None:
        self._builder, self._node, formula = builder, node, node.formula
        self._levels, self._bounds = partial(levels.in_formula, node), formula_bounds(builder.graph, node)
        self._zero = Operand.of(None, node.shape)
        self._rules = {rule.result: rule for rule in formula.instructions}
        self._constants = dict(formula.constants)
        for result, function, operands in formula.instructions:
            if self._constants.keys() >= set(operands):
                self._constants[result] = evaluated(function, *(self._constants[name] for name in operands))
        self._values = {name: self._zero.plus(constant) for name, constant in self._constants.items()}
        self._values |= dict(zip(formula.arguments, map(builder.given, node.inputs), strict=True))
        self._reset = find_hard_reset(node, self._constants) if isinstance(node, ir.Cell) else None
        self._updates: list[tuple[str, str]] = []  # the node that a state's delay reads, and what it gives

    def output(self) -> Operand:
        node, builder = self._node, self._builder
        result = self._value(node.formula.result)
        for name, update in self._updates:  # reading an update may add to the list
            # A cell ignores its input until its first step.
            own_steps = {"start": node.lag, "stop": node.lag + builder.graph.steps}
            builder.add(ir.Window, [self._value(update)], node.shape, name=name, **own_steps)
        return result

    def _value(self, name: str) -> Operand:
        if name not in self._values:
            if self._reset and name == self._reset.spike:
                self._values[name] = self._neuron(self._reset)
            elif name in self._rules:
                self._values[name] = self._computed(self._rules[name])
            else:
                self._values[name] = self._state(name)
        return self._values[name]

    def _state(self, name: str) -> Operand:
        cell, builder = self._node, self._builder
        assert isinstance(cell, ir.Cell)
        following = builder.names.fresh(f"{cell.name}.{name}")
        self._updates.append((following, cell.updates[name]))
        delay = builder.add(ir.Delay, [Operand.of(following, cell.shape)], cell.shape, steps=1)
        return builder.as_node(delay.plus(self._at_first_step(cell.initial[name])))

    def _neuron(self, reset: HardReset) -> Operand:
        builder = self._builder
        parts = (builder.scaled(self._value(name), weight) for name, weight in reset.inputs.items())
        current = builder.as_node(builder.sum(self._zero.plus(reset.bias), *parts))
        started = current.plus(self._at_first_step(reset.first_input))
        return builder.add(ir.Neuron, [started], started.shape, inclusive=reset.inclusive, **reset.parameters)

    def _at_first_step(self, values: np.ndarray) -> np.ndarray:
        return np.multiply.outer(np.arange(self._builder.graph.steps) == 0, values)

    def _computed(self, rule: ir.Instruction) -> Operand:
        builder, function, operands = self._builder, rule.function, rule.operands
        match function:
            case "add":
                return builder.sum(*map(self._value, operands))
            case "sub":
                return self._difference(*operands)
            case "neg":
                return builder.scaled(self._value(operands[0]), -1)
            case "div" if operands[1] in self._constants:
                return self._quotient(self._value(operands[0]), self._constants[operands[1]])
            case "mul":
                return self._product([*map(self._value, operands)], lambda: [*map(self._levels, operands)])
            case "where":
                return self._choice(*operands)
            case "max" | "min" | "abs" if self._are_counts(operands):
                return self._of_counts(function, operands[0], operands[-1])
            case _ if variable := self._only_variable(rule):
                return self._of_one_value(rule, variable)
            case "gt" | "ge" | "eq":
                return self._of_difference(rule)
            case "min" | "max":
                return builder.sum(self._value(operands[1]), self._of_difference(rule))
        raise Unbuildable(f"computes {function} of two values that change by step, which thresholds cannot.")

    def _difference(self, first: str, second: str) -> Operand:
        return self._builder.difference(self._value(first), self._value(second))

    def _levels_of_difference(self, first: str, second: str) -> Levels:
        return combined(np.subtract, self._levels(first), self._levels(second))

    def _quotient(self, value: Operand, divisor: np.ndarray) -> Operand:
        if value.source and len(divisor) > 1:
            raise Unbuildable("divides by another number at each step, which fixed weights cannot.")
        return self._builder.scaled(value, 1 / divisor)

    def _product(self, values: list[Operand], levels: Callable[[], list[Levels]]) -> Operand:
        """The factors' `levels` are asked for only if neither is a plain scale."""
        for value, factor in (values, values[::-1]):
            is_a_scale = not factor.source and (len(factor.constant) == 1 or not value.source)
            if is_a_scale:
                return self._builder.scaled(value, factor.constant)
        return thermometer.product(self._builder, values, levels())

    def _choice(self, condition: str, if_true: str, if_false: str) -> Operand:
        factors = [self._value(condition), self._difference(if_true, if_false)]
        change = self._product(factors, lambda: [BINARY, self._levels_of_difference(if_true, if_false)])
        return self._builder.sum(self._value(if_false), change)

    def _are_counts(self, names: Sequence[str]) -> bool:
        """Where only whole numbers meet thresholds, each has been built, and can be read as it is."""
        return self._builder.limits.whole_numbers and all(self._bounds[name].whole for name in names)

    def _of_counts(self, function: str, first: str, second: str) -> Operand:
        """With p(x) = max(x, 0): max(a, b) = b + p(a - b), min(a, b) = a - p(a - b), |a| = 2 p(a) - a."""
        builder, a, b = self._builder, self._value(first), self._value(second)
        if function == "abs":
            positive = thermometer.positive_part(builder, a, self._bounds[first].high)
            return builder.difference(builder.scaled(positive, 2), a)
        largest = self._bounds[first].high - self._bounds[second].low
        excess = thermometer.positive_part(builder, builder.difference(a, b), largest)
        return builder.sum(b, excess) if function == "max" else builder.difference(a, excess)

    def _of_difference(self, rule: ir.Instruction) -> Operand:
        """f(a - b, 0). That is f(a, b) for a comparison, and f(a, b) - b for a minimum or a maximum."""
        return self._staircase(
            self._difference(*rule.operands),
            self._levels_of_difference(*rule.operands),
            lambda x: evaluated(rule.function, x, self._zero.constant),
            [rule],
        )

    def _only_variable(self, rule: ir.Instruction) -> str | None:
        """The one operand that is not the same at every step, if there is just one."""
        varying = [name for name in rule.operands if len(self._constants.get(name, ())) != 1]
        return varying[0] if len(varying) == 1 and varying[0] not in self._constants else None

    def _of_one_value(self, rule: ir.Instruction, source: str) -> Operand:
        """The longest chain of monotonic functions that ends in `rule` is one staircase."""
        chain = [rule]
        while not are_whole(self._levels(source)) and (before := self._rules.get(source)):
            if not (self._is_monotonic(before) and (variable := self._only_variable(before))):
                break
            chain, source = [before, *chain], variable
        return self._staircase(self._value(source), self._levels(source), partial(self._run, chain), chain)

    def _is_monotonic(self, rule: ir.Instruction) -> bool:
        is_a_reciprocal = rule.function == "div" and rule.operands[0] in self._constants
        return rule.function in _MONOTONIC and not is_a_reciprocal

    def _run(self, chain: Sequence[ir.Instruction], x: np.ndarray) -> np.ndarray:
        for _, function, operands in chain:
            x = evaluated(function, *(self._constants.get(name, x) for name in operands))
        return x

    def _staircase(
        self,
        value: Operand,
        known: Levels,
        function: staircases.ElementFunction,
        chain: Sequence[ir.Instruction],
    ) -> Operand:
        """`function` of `value`, as a sum of thresholds. `chain` are the instructions that make it up."""
        builder, found = self._builder, None
        jumps = any(FUNCTIONS[rule.function].jumps for rule in chain)
        monotonic_steps = jumps and all(map(self._is_monotonic, chain))
        # A fractional level is known only to within rounding, which matters at a jump.
        if known is not None and (are_whole(known) or not jumps):
            found = staircases.on_levels(lambda x: function(x + self._zero.constant), known)
        elif monotonic_steps and not builder.limits.whole_numbers:
            if len(value.constant) > 1:
                value = builder.as_node(value)
            # The search adds the constant as the model does, so that ties fall as they did.
            offset, value = value.constant, Operand.of(value.source, value.shape)
            found = staircases.by_bisection(lambda x: function(x + offset))
        if found is None or not found.is_finite:
            raise Unbuildable(self._no_staircase(chain[-1].function))
        if not found.places:
            return self._zero.plus(found.base)
        thermometer.check_count(builder.limits, len(found.places))
        return builder.weighted_sum(builder.above(value, found.places), found.heights).plus(found.base)

    def _no_staircase(self, function: str) -> str:
        if self._builder.limits.whole_numbers:
            return (
                f"{self._node.words}; this target has only sums, and the functions and products of whole "
                "numbers."
            )
        return (
            f"applies {_COMMON_NAMES.get(function, function)} to an analog value. A neuron sends one bit, so "
            f"only step functions of it can be built, with up to {staircases.MAX_STAIRS} steps."
        )
