"""Puts a piecewise linear formula in integers. Counts stay as they are, and all else shares one scale."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import log2

import numpy as np
import torch

from snn_deploy.ir.functions import FUNCTIONS
from snn_exporters.c.fixed.arithmetic import MAX_SHIFT, Arithmetic
from snn_exporters.c.fixed.formats import LIMIT, Grain, Held, Ledger, Parameter
from snn_exporters.c.program import COPY, Pointwise, short

ROUNDS_BEFORE_WIDENING = 3
SLACK = 2  # steps: two operands are brought to the scale, and the result is rounded
COMPARISONS = ("gt", "ge", "eq")
ROUNDINGS = ("floor", "ceil", "trunc", "round")

Value = Held | np.ndarray  # a constant stays exact until its use shows the scale that it needs


class NotPiecewiseLinear(Exception):
    """`words` continue the path of the layer that computes `result`."""

    def __init__(self, result: str, words: str) -> None:
        super().__init__(words)
        self.result, self.words = result, words


def in_integers(node: Pointwise, inputs: Sequence[Held], scale: float, ledger: Ledger) -> Pointwise:
    """The states start in the narrowest format that holds them, and widen until their updates fit."""
    states = {name: _initial_format(name, values, scale) for name, values in node.initial.items()}
    rounds = 0
    while True:
        attempt = _Translation(node, inputs, states, scale)
        wider = dict(attempt.wider_states(saturate=(rounds := rounds + 1) > ROUNDS_BEFORE_WIDENING))
        if wider == states:
            return attempt.finished(ledger)
        states = wider


def _initial_format(name: str, values: np.ndarray, scale: float) -> Held:
    whole = _is_whole(values)
    integers = _rounded(values, 1.0 if whole else scale)
    return Held(name, 1.0 if whole else scale, int(integers.min()), int(integers.max()), whole)


def _continuous(node: Pointwise, inputs: Sequence[Held]) -> set[str]:
    """The values that follow an analog input smoothly. A factor made of spikes and constants is not one."""
    found = {name for name, x in zip(node.formula.arguments, inputs, strict=True) if not x.whole}
    count = -1
    while count < len(found):
        count = len(found)
        for result, function, operands in node.formula.instructions:
            if not found.isdisjoint(operands) and (function == COPY or not FUNCTIONS[function].jumps):
                found.add(result)
        found |= {state for state, update in node.updates.items() if update in found}
    return found


def _is_whole(value: Value) -> bool:
    return value.whole if isinstance(value, Held) else bool((value == np.rint(value)).all())


def _rounded(values: np.ndarray, scale: float) -> np.ndarray:
    return np.rint(np.clip(values.astype(np.float64) * scale, -LIMIT, LIMIT - 1)).astype(np.int64)


class _Translation:
    def __init__(
        self, node: Pointwise, inputs: Sequence[Held], states: Mapping[str, Held], scale: float
    ) -> None:
        self._node, self._inputs, self._states, self._scale = node, inputs, states, scale
        self._math, self._ledger = Arithmetic(node.name, len(node.shape)), Ledger()
        self._continuous = _continuous(node, inputs)
        self._reach = (LIMIT - 1) / max(scale, 1)
        self._values: dict[str, Value] = {**states}
        self._values |= {name: values.astype(np.float64) for name, values in node.formula.constants.items()}
        for index, (argument, given) in enumerate(zip(node.formula.arguments, inputs, strict=True)):
            value, slack = given.with_zero(argument), 0.0
            if not value.whole:
                value, slack = self._math.rescaled(value, scale)
            self._values[argument], self._ledger.reads[node.name, index] = value, Grain(slack, self._reach)
        for result, function, operands in node.formula.instructions:
            self._values[result] = self._apply(result, function, operands)

    def wider_states(self, saturate: bool) -> Iterator[tuple[str, Held]]:
        for name, old in self._states.items():
            update = self._node.updates[name]
            if old.whole and not _is_whole(self._values[update]):
                yield name, Held(name, self._scale, -LIMIT, LIMIT - 1)
                continue
            new = self._math.clamped(self._at(update, old.whole))
            low = -LIMIT if saturate and new.low < old.low else min(new.low, old.low)
            high = LIMIT - 1 if saturate and new.high > old.high else max(new.high, old.high)
            self._values[f"{name}:next"] = new
            yield name, replace(old, low=low, high=high)

    def finished(self, ledger: Ledger) -> Pointwise:
        node, values = self._node, self._values
        result = self._at(node.formula.result, _is_whole(values[node.formula.result]))
        ledger.held |= {name: value for name, value in values.items() if isinstance(value, Held)}
        ledger.held[node.name] = result.with_zero(node.name)
        ledger.reads |= self._ledger.reads
        ledger.results |= self._ledger.results
        ledger.parameters += self._ledger.parameters
        return replace(
            node,
            inputs=tuple(given.name for given in self._inputs),
            formula=self._math.formula(node.formula.arguments, result),
            initial={name: _rounded(node.initial[name], x.single_scale) for name, x in self._states.items()},
            updates={name: ledger.held[f"{name}:next"].name for name in self._states},
        )

    def _at(self, name: str, whole: bool) -> Held:
        """A value as a count, or at the formula's scale."""
        value, scale = self._values[name], 1.0 if whole else self._scale
        if isinstance(value, Held):
            return self._math.rescaled(value, scale, whole)[0]
        held = self._math.constant(short(name), _rounded(value, scale), scale, whole)
        error = np.maximum(0.5 / scale, np.abs(value) - (LIMIT - 1) / scale)
        self._ledger.parameters.append(
            Parameter(self._node.name, short(name), held.name, scale, value, error)
        )
        return held

    def _aligned(self, names: Sequence[str]) -> list[Held]:
        whole = all(_is_whole(self._values[name]) for name in names)
        return [self._at(name, whole) for name in names]

    def _apply(self, result: str, function: str, operands: tuple[str, ...]) -> Value:
        given = [self._values[name] for name in operands]
        if function == COPY:
            return given[0]
        self._ledger.results[result] = Grain()
        if not any(isinstance(value, Held) for value in given):
            return FUNCTIONS[function].evaluate(*map(torch.tensor, given)).numpy()
        exact = function != "div" and all(map(_is_whole, given))
        self._ledger.results[result] = Grain(0 if exact else SLACK / self._scale, self._reach)
        label, math = short(result), self._math
        if function in ("mul", "div"):
            return self._product(result, function, operands)
        if function == "where":
            condition, (a, b) = self._at(operands[0], _is_whole(given[0])), self._aligned(operands[1:])
            return math.emit(label, function, min(a.low, b.low), max(a.high, b.high), condition, a, b)
        a, b = (aligned := self._aligned(operands))[0], aligned[-1]
        if function in ("add", "sub"):
            return math.added(label, a, b, subtract=function == "sub")
        if function in ("min", "max"):
            pick = min if function == "min" else max
            return math.emit(label, function, pick(a.low, b.low), pick(a.high, b.high), a, b)
        if function in ("neg", "abs"):
            return math.emit(
                label, function, *((-a.high, -a.low) if function == "neg" else (0, a.magnitude)), a
            )
        if function in COMPARISONS:
            return _count(math.emit(label, function, 0, 1, a, b))
        if function == "sign":
            return _count(math.emit(label, function, int(np.sign(a.low)), int(np.sign(a.high)), a))
        if function in ROUNDINGS:
            return self._rounding(label, function, a)
        raise NotPiecewiseLinear(result, f"computes {function}")

    def _product(self, result: str, function: str, operands: tuple[str, ...]) -> Held:
        names = operands if isinstance(self._values[operands[0]], Held) else operands[::-1]
        x, other = (self._values[name] for name in names)
        assert isinstance(x, Held)
        if function == "div" and isinstance(self._values[operands[1]], Held):
            raise NotPiecewiseLinear(result, "divides by a signal")
        if isinstance(other, Held):
            in_neuron = self._node.cell and result == f"{self._node.name}:{short(result)}"
            if in_neuron and self._continuous.issuperset(operands):
                raise NotPiecewiseLinear(result, "multiplies two analog values")
            return self._product_of_signals(short(result), x, other)
        if function == "div" and not other.all():
            raise NotPiecewiseLinear(result, "divides by zero")
        exact = other if function == "mul" else 1 / other
        whole = x.whole and _is_whole(exact)
        scale = 1.0 if whole else self._scale
        ratio = scale / x.single_scale
        factor, error = self._math.factor(short(names[1]), exact * ratio, x)
        allowed = np.maximum(error, np.abs(exact * ratio) - 2 * LIMIT) / ratio
        parameter = Parameter(
            self._node.name, short(names[1]), factor.name, factor.single_scale * ratio, exact, allowed
        )
        self._ledger.parameters.append(parameter)
        if not whole:
            self._ledger.results[result] = Grain((SLACK + x.magnitude * error) / scale, self._reach)
        return replace(self._math.times(short(result), x, factor), scale=scale, whole=whole)

    def _product_of_signals(self, label: str, a: Held, b: Held) -> Held:
        whole = a.whole and b.whole
        wanted, scale = 1.0 if whole else self._scale, a.single_scale * b.single_scale
        shift = min(max(int(log2(scale / wanted)), 0), MAX_SHIFT)
        product = replace(self._math.multiplied(label, a, b, shift), scale=scale / 2**shift)
        return self._math.rescaled(product, wanted, whole)[0]

    def _rounding(self, label: str, function: str, x: Held) -> Held:
        """Each is the floor, after something is added."""
        math, bits = self._math, int(log2(x.single_scale))
        if bits <= 0:
            return math.rescaled(x, 1.0, whole=True)[0]
        bits = min(bits, 30)  # a finer scale holds only values below a half
        x, almost = math.clamped(x), (1 << bits) - 1
        if function == "ceil":
            x = math.added(label, x, math.constant("k", almost))
        elif function == "trunc":
            negative = math.emit("negative", "gt", 0, 1, 0, x)
            x = math.added(label, x, math.emit(label, "mul", 0, almost, negative, almost))
        elif function == "round":  # halves go to the even side
            odd = math.emit(
                "odd", "and", 0, 1, math.emit(label, "shift", x.low >> bits, x.high >> bits, x, bits), 1
            )
            x = math.added(label, math.added(label, x, odd), math.constant("k", almost >> 1))
        return _count(math.emit(label, "shift", x.low >> bits, x.high >> bits, x, bits))


def _count(x: Held) -> Held:
    return replace(x, scale=1.0, whole=True)
