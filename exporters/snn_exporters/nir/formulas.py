"""A cell or a per-element function, out of scales, thresholds and one-step delays.

That covers what is linear, staircases of one value, and any arithmetic on bounded whole numbers. The one
product of a spike and an analog value that NIR has is the hard reset of its own LIF.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from snn_deploy import ir
from snn_deploy.ir.functions import FUNCTIONS
from snn_exporters.nir import staircases, whole
from snn_exporters.nir.circuit import Inexpressible, Wire
from snn_exporters.nir.hard_reset import HardReset, find_hard_reset
from snn_exporters.nir.neurons import translate_dynamics
from snn_exporters.nir.valid import ValidLine

_MONOTONIC = {"add", "sub", "mul", "div", "neg", "min", "max", "gt", "ge", "sigmoid", "tanh", "erf", "atan"}
_MONOTONIC |= {"floor", "ceil", "trunc", "round", "sign"}
_CURE = "Use --target onnx."


class Value(NamedTuple):
    """The sum of a wire, if any, and a constant with a step axis."""

    wire: Wire | None
    constant: np.ndarray


def translate_formula(
    valid: ValidLine, node: ir.Cell | ir.Elementwise, wires: list[Wire], bounds: list[ir.Bounds]
) -> Wire:
    circuit = valid.circuit
    circuit.layer = replace(node, name=f"{node.name}.part")
    if len({wire.shape for wire in wires}) > 1:
        wires = [circuit.flat(wire) for wire in wires]
    output = _Formula(valid, node, [valid.reachable(wire) for wire in wires], bounds).output()
    circuit.layer = node
    return circuit.scale(output, 1, main=True)


def _evaluated(function: str, *operands: np.ndarray) -> np.ndarray:
    tensors = (torch.tensor(x, dtype=torch.float32) for x in np.broadcast_arrays(*operands))
    return FUNCTIONS[function].evaluate(*tensors).numpy()


class _Formula:
    """Names become nodes only when they are read, so that a clamp may vanish into the rounding after it."""

    def __init__(
        self, valid: ValidLine, node: ir.Cell | ir.Elementwise, wires: list[Wire], given: list[ir.Bounds]
    ) -> None:
        self._valid, self._circuit, self._node, self._like = valid, valid.circuit, node, wires[0]
        formula, self._steps = node.formula, valid.steps_of(node)
        self._zero = ir.per_element(0, (1, *node.shape))
        self._rules = {rule.result: rule for rule in formula.instructions}
        self._constants = dict(formula.constants)
        for result, function, operands in formula.instructions:
            if self._constants.keys() >= set(operands):
                self._constants[result] = _evaluated(function, *(self._constants[name] for name in operands))
        self._values = {name: Value(None, constant) for name, constant in self._constants.items()}
        self._values |= {n: Value(wire, self._zero) for n, wire in zip(formula.arguments, wires, strict=True)}
        self._bounds = node.all_bounds(given) if isinstance(node, ir.Cell) else formula.bounds(given, {})
        self._reset = find_hard_reset(node, self._constants) if isinstance(node, ir.Cell) else None
        self._lines: list[tuple[Wire, str]] = []

    def output(self) -> Wire:
        result = self._wire(self._value(self._node.formula.result))
        for line, update in self._lines:  # reading an update may add lines
            following = self._wire(self._value(update))
            following = self._circuit.scale(following, 1) if line.terms[0] in following.terms else following
            self._circuit.connect(following, line.terms[0])
        return result

    def _value(self, name: str) -> Value:
        if name not in self._values:
            if self._reset and name == self._reset.spike:
                self._values[name] = self._neuron(self._reset)
            elif name in self._rules:
                self._values[name] = self._computed(self._rules[name])
            else:
                self._values[name] = self._state(name)
        return self._values[name]

    def _state(self, name: str) -> Value:
        assert isinstance(self._node, ir.Cell)
        self._lines.append((line := self._circuit.delay(None, self._like.shape, 1), self._node.updates[name]))
        return Value(self._valid.plus(line, self._node.initial[name], self._steps[:1]), self._zero)

    def _neuron(self, reset: HardReset) -> Value:
        parts = [self._scaled(self._value(name), weight) for name, weight in reset.inputs.items()]
        wire = self._wire(self._sum(*parts, Value(None, reset.bias)))
        wire = self._valid.plus(wire, reset.first_input, self._steps[:1])
        return Value(translate_dynamics(self._valid, reset.neuron, wire), self._zero)

    def _computed(self, rule: ir.Instruction) -> Value:
        function, operands = rule.function, rule.operands
        fixed = [self._constants.get(name) for name in operands]
        if function in ("add", "sub"):
            return (
                self._difference(*operands) if function == "sub" else self._sum(*map(self._value, operands))
            )
        if function == "neg":
            return self._scaled(self._value(operands[0]), self._zero - 1)
        if function == "div" and fixed[1] is not None:
            return self._scaled(self._value(operands[0]), 1 / fixed[1])
        if function == "mul":
            return self._product(
                [self._value(name) for name in operands], [self._bounds[n] for n in operands]
            )
        if function == "where":
            condition, _, otherwise = operands
            change = self._difference(*operands[1:])
            bounds = [ir.Bounds(0, 1, True), self._bounds_of_difference(*operands[1:])]
            return self._sum(self._value(otherwise), self._product([self._value(condition), change], bounds))
        if self._only_variable(rule):
            return self._of_one_value(rule)
        if function in ("gt", "ge", "eq", "min", "max"):
            against_zero = ir.Instruction(rule.result, function, ("difference", "zero"))
            steps = self._staircase(
                self._difference(*operands),
                self._bounds_of_difference(*operands),
                lambda x: _evaluated(function, x, self._zero),
                [against_zero],
            )
            return self._sum(self._value(operands[1]), steps) if function in ("min", "max") else steps
        raise Inexpressible(f"computes {function} of two signals, which no NIR nodes make up. {_CURE}")

    def _only_variable(self, rule: ir.Instruction) -> str | None:
        """The one operand that is not the same at every step, if there is just one."""
        varying = [name for name in rule.operands if len(self._constants.get(name, ())) != 1]
        return varying[0] if len(varying) == 1 and varying[0] not in self._constants else None

    def _of_one_value(self, rule: ir.Instruction) -> Value:
        """The longest chain of monotonic functions that ends in `rule` is one staircase."""
        chain, source = [rule], str(self._only_variable(rule))
        while not whole.is_countable(self._bounds[source]) and (before := self._rules.get(source)):
            if not (self._is_monotonic(before) and (variable := self._only_variable(before))):
                break
            chain, source = [before, *chain], variable
        return self._staircase(self._value(source), self._bounds[source], partial(self._run, chain), chain)

    def _is_monotonic(self, rule: ir.Instruction) -> bool:
        return rule.function in _MONOTONIC and not (
            rule.function == "div" and rule.operands[0] in self._constants
        )

    def _run(self, chain: Sequence[ir.Instruction], x: np.ndarray) -> np.ndarray:
        for _, function, operands in chain:
            x = _evaluated(function, *(self._constants.get(name, x) for name in operands))
        return x

    def _staircase(
        self,
        value: Value,
        bounds: ir.Bounds,
        function: Callable[[np.ndarray], np.ndarray],
        chain: Sequence[ir.Instruction],
    ) -> Value:
        if len(value.constant) > 1 or value.wire is None:
            value = Value(self._wire(value), self._zero)
        wire, offset, found = value.wire or self._like, value.constant, None
        jumps = any(FUNCTIONS[rule.function].jumps for rule in chain)
        if whole.is_countable(bounds):
            base, stairs = staircases.on_whole_numbers(lambda x: function(x + self._zero), bounds)
            found = staircases.Staircase(base, [(place - offset, height) for place, height in stairs])
        elif jumps and all(map(self._is_monotonic, chain)):
            found = staircases.by_bisection(lambda x: function(x + offset))
        if found is None or not all(
            np.isfinite(x).all() for x in (found.base, *(h for _, h in found.stairs))
        ):
            raise Inexpressible(
                f"computes {chain[-1].function} of an analog value, and that is no staircase of up to "
                f"{staircases.MAX_STAIRS} steps; NIR's only non-linear nodes give 0 or 1. {_CURE}"
            )
        parts = (
            self._scaled(Value(whole.above(self._valid, wire, place[0]), self._zero), height)
            for place, height in found.stairs
        )
        return self._sum(Value(None, found.base), *parts)

    def _product(self, values: list[Value], bounds: list[ir.Bounds]) -> Value:
        for value, factor in (values, values[::-1]):
            if factor.wire is None and (len(factor.constant) == 1 or value.wire is None):
                return self._scaled(value, factor.constant)
        whole.require_countable("multiplies", _CURE, *bounds)
        return Value(whole.product(self._valid, [self._wire(value) for value in values], bounds), self._zero)

    def _scaled(self, value: Value, factor: np.ndarray) -> Value:
        if value.wire is None or not factor.any():
            return Value(None, value.constant * factor)
        if len(factor) > 1:
            raise Inexpressible(f"scales each time step differently; NIR's weights never change. {_CURE}")
        return Value(self._circuit.times(value.wire, factor[0]), value.constant * factor)

    def _sum(self, *values: Value) -> Value:
        wires = [value.wire for value in values if value.wire]
        constant = sum((value.constant for value in values), self._zero)
        return Value(self._circuit.sum(wires) if wires else None, constant)

    def _difference(self, first: str, second: str) -> Value:
        return self._sum(self._value(first), self._scaled(self._value(second), self._zero - 1))

    def _bounds_of_difference(self, first: str, second: str) -> ir.Bounds:
        return self._bounds[first].plus(self._bounds[second].negated())

    def _wire(self, value: Value) -> Wire:
        wire = value.wire or self._circuit.scale(self._like, 0)
        return self._valid.plus_by_step(wire, value.constant, self._steps, self._steps)
