"""Quantises a formula. Counts stay as they are, and all other values share one scale."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from math import log2
from typing import NamedTuple

import numpy as np
import torch

from snn_deploy.integers.programs.builder import MAX_SHIFT, IntegerFormulaBuilder
from snn_deploy.integers.programs.formats import (
    WORD_MAX,
    Approximated,
    FixedPoint,
    QuantisationRecord,
    RoundedConstant,
    RoundingBound,
)
from snn_deploy.integers.programs.smooth import SMOOTH
from snn_deploy.ir.bounds import Bounds
from snn_deploy.ir.functions import COMPARISONS, FUNCTIONS
from snn_deploy.program.nodes import COPY, Pointwise, local_name
from snn_deploy.program.widths import WORD, Widths, range_of

ROUNDS_BEFORE_WIDENING = 3
ERROR_STEPS = 2  # of one instruction: two operands are brought to the scale, and the result is rounded

SignalOrConstant = FixedPoint | np.ndarray  # a constant stays exact until its use shows the scale it needs


class NoIntegerForm(Exception):
    """The instruction that gives `result` has no integer form. `words` say what it does."""

    def __init__(self, result: str, words: str) -> None:
        super().__init__(words)
        self.result, self.words = result, words


class FormulaScales(NamedTuple):
    """All values but counts and `own_units` are held at `scale`. States saturate at `stored_bits`."""

    scale: float
    stored_bits: int
    own_units: set[str]


def in_integers(
    node: Pointwise,
    inputs: Sequence[FixedPoint],
    scaling: FormulaScales,
    widths: Widths,
    record: QuantisationRecord,
) -> Pointwise:
    """Each state starts in the format of its initial value, and widens until its update fits."""
    states = {name: _initial_format(name, x, scaling.scale, widths) for name, x in node.initial.items()}
    for attempt in count():
        quantiser = _FormulaQuantiser(node, inputs, states, scaling, widths)
        to_limits = attempt >= ROUNDS_BEFORE_WIDENING
        wider = {name: quantiser.widened_state(name, to_limits) for name in states}
        if wider == states:
            break
        states = wider
    return quantiser.finished(record)


class _FormulaQuantiser:
    """Translates a node's instructions on the assumption that its states have the given formats."""

    def __init__(
        self,
        node: Pointwise,
        inputs: Sequence[FixedPoint],
        states: Mapping[str, FixedPoint],
        scaling: FormulaScales,
        widths: Widths,
    ) -> None:
        scale, stored_bits, self._own_units = scaling
        self._node, self._inputs, self._states, self._scale = node, inputs, states, scale
        self._widths, self._stored = widths, range_of(stored_bits)
        self._builder, self._record = IntegerFormulaBuilder(node, widths), QuantisationRecord()
        self._limit = widths.state_range[1] / max(scale, 1)
        self._updates: dict[str, str] = {}
        self._values: dict[str, SignalOrConstant] = {**states}
        self._values |= {name: values.astype(np.float64) for name, values in node.formula.constants.items()}
        for index, (argument, given) in enumerate(zip(node.formula.arguments, inputs, strict=True)):
            value = self._values[argument] = given.with_zero(argument)
            self._record.bounds[argument] = value.bounds
            if not value.whole and argument not in self._own_units:
                self._values[argument], error = self._builder.rescaled(value, scale)
                self._record.reads[node.name, index] = RoundingBound(error, self._limit)
        for result, function, operands in node.formula.instructions:
            self._values[result] = self._apply(result, function, operands)

    def widened_state(self, name: str, to_limits: bool) -> FixedPoint:
        """Add a state's update, and give a format that holds it as well as the old value.

        With `to_limits`, an end that still moves goes straight to where states saturate.
        """
        old, update = self._states[name], self._node.updates[name]
        if old.whole and not _is_whole(self._values[update]):
            return FixedPoint(name, self._scale, *self._stored)
        least, most = self._widths.state_range if old.whole else self._stored
        new = self._builder.clamped(self._as_integers(update, old.whole), (least, most))
        self._updates[name] = new.name
        low = least if to_limits and new.low < old.low else min(new.low, old.low)
        high = most if to_limits and new.high > old.high else max(new.high, old.high)
        return replace(old, low=low, high=high)

    def finished(self, record: QuantisationRecord) -> Pointwise:
        """The integer node. What was done to it is added to `record`."""
        node = self._node
        [result] = self._aligned([node.formula.result])
        record.formats |= {name: x for name, x in self._values.items() if isinstance(x, FixedPoint)}
        record.formats[node.name] = result.with_zero(node.name)
        for key, bound in self._record.reads.items():
            record.reads[key] = record.reads.get(key, RoundingBound()).then(bound)
        record.bounds |= self._record.bounds | self._builder.bounds
        record.bounds |= {name: x.bounds for name, x in self._states.items()}
        record.formats |= self._states
        record.approximated += self._record.approximated
        record.results |= self._record.results
        record.constants += self._record.constants
        return replace(
            node,
            inputs=tuple(given.name for given in self._inputs),
            formula=self._builder.formula(node.formula.arguments, result),
            initial={
                name: _rounded(node.initial[name], x.single_scale, self._widths)
                for name, x in self._states.items()
            },
            updates=self._updates,
        )

    def _as_integers(self, name: str, whole: bool) -> FixedPoint:
        """A value as a count if `whole`, and else at the formula's scale."""
        value, scale = self._values[name], 1.0 if whole else self._scale
        if isinstance(value, FixedPoint):
            return self._builder.rescaled(value, scale, whole)[0]
        constant = self._builder.constant(
            local_name(name), _rounded(value, scale, self._widths), scale, whole
        )
        error = np.maximum(0.5 / scale, np.abs(value) - self._widths.state_range[1] / scale)
        self._record.constants.append(
            RoundedConstant(self._node.name, local_name(name), constant.name, scale, value, error)
        )
        return constant

    def _aligned(self, names: Sequence[str]) -> list[FixedPoint]:
        """The values at one scale: as counts if they all are."""
        whole = all(_is_whole(self._values[name]) for name in names)
        return [self._as_integers(name, whole) for name in names]

    def _apply(self, result: str, function: str, operands: tuple[str, ...]) -> SignalOrConstant:
        given = [self._values[name] for name in operands]
        if function == COPY:
            return given[0]
        if not any(isinstance(value, FixedPoint) for value in given):
            self._record.results[result] = RoundingBound()
            return FUNCTIONS[function].evaluate(*map(torch.tensor, given)).numpy()
        exact = function != "div" and all(map(_is_whole, given))
        self._record.results[result] = RoundingBound(0 if exact else ERROR_STEPS / self._scale, self._limit)
        return self._instruction(result, function, operands)

    def _instruction(self, result: str, function: str, operands: tuple[str, ...]) -> FixedPoint:
        label, builder = local_name(result), self._builder
        if function in ("mul", "div"):
            return self._product(result, function, operands)
        if result in self._own_units and not all(_is_whole(self._values[name]) for name in operands):
            return self._offset(result, function, *operands)
        if function in SMOOTH:
            return self._smooth(result, function, *self._aligned(operands))
        if function == "where":
            [condition], (a, b) = self._aligned(operands[:1]), self._aligned(operands[1:])
            return builder.emit(label, function, min(a.low, b.low), max(a.high, b.high), condition, a, b)
        aligned = self._aligned(operands)
        if function in ("add", "sub"):
            return builder.added(label, aligned[0], aligned[1], subtract=function == "sub")
        if function in ("floor", "ceil", "trunc", "round"):
            return self._rounding(label, function, aligned[0])
        if function not in ("min", "max", "neg", "abs", "sign", *COMPARISONS):
            raise NoIntegerForm(result, f"computes {function}")
        low, high, _ = FUNCTIONS[function].bounds(*(x.bounds for x in aligned))
        value = builder.emit(label, function, int(low), int(high), *aligned)
        return _as_count(value) if FUNCTIONS[function].jumps else value

    def _offset(self, result: str, function: str, argument: str, name: str) -> FixedPoint:
        """Adds a constant at the finest scale that holds both, which may differ by element."""
        x, exact = self._values[argument], self._values[name]
        assert isinstance(x, FixedPoint) and isinstance(exact, np.ndarray)
        largest = np.maximum(x.magnitude / x.scale, np.abs(exact).max(0 if x.per_channel else None))
        scales = 2 ** np.floor(np.log2(self._widths.state_range[1] / np.where(largest > 0, largest, 1)))
        scale = scales if x.per_channel else float(scales)
        x, error = self._builder.rescaled(x, scale)
        constant = self._builder.constant(local_name(name), np.rint(exact * scale), scale)
        self._record.constants.append(
            RoundedConstant(self._node.name, local_name(name), constant.name, scale, exact, 0.5 / scale)
        )
        self._record.results[result] = RoundingBound(error + 0.5 / scale)
        return self._builder.added(local_name(result), x, constant, subtract=function == "sub")

    def _smooth(self, result: str, function: str, x: FixedPoint) -> FixedPoint:
        build, absolute, relative = SMOOTH[function]
        bound = RoundingBound(absolute + ERROR_STEPS / self._scale, self._limit, relative)
        self._record.results[result] = bound
        y = build(self._builder, x, self._scale)
        self._record.approximated.append(Approximated(self._node.name, function, (x,), y, bound))
        return y

    def _product(self, result: str, function: str, operands: tuple[str, ...]) -> FixedPoint:
        a, b = (self._values[name] for name in operands)
        if isinstance(b, np.ndarray):
            if function == "div" and not b.all():
                raise NoIntegerForm(result, "divides by zero")
            return self._times_constant(result, a, operands[1], 1 / b if function == "div" else b)
        if function == "div":
            raise NoIntegerForm(result, "divides by a signal")
        if isinstance(a, np.ndarray):
            return self._times_constant(result, b, operands[0], a)
        y = self._times_signal(local_name(result), a, b)
        if not (a.whole or b.whole):
            bound = self._record.results[result]
            self._record.approximated.append(Approximated(self._node.name, function, (a, b), y, bound))
        return y

    def _times_constant(self, result: str, x: SignalOrConstant, name: str, exact: np.ndarray) -> FixedPoint:
        assert isinstance(x, FixedPoint)
        whole = x.whole and _is_whole(exact)
        scale = 1.0 if whole else self._scale
        ratio, quantity = scale / x.scale, local_name(name)
        factor, error, steps_off = self._builder.factor(quantity, exact * ratio, x)
        allowed = np.maximum(error, np.abs(exact * ratio) - WORD_MAX / 2) / np.abs(
            ratio
        )  # a huge one saturates
        self._record.constants.append(
            RoundedConstant(self._node.name, quantity, factor.name, factor.scale * ratio, exact, allowed)
        )
        if not whole:
            self._record.results[result] = RoundingBound((ERROR_STEPS + steps_off) / scale, self._limit)
        return replace(self._builder.times(local_name(result), x, factor), scale=scale, whole=whole)

    def _times_signal(self, label: str, a: FixedPoint, b: FixedPoint) -> FixedPoint:
        whole = a.whole and b.whole
        wanted, scale = 1.0 if whole else self._scale, a.single_scale * b.single_scale
        shift = min(max(int(log2(scale / wanted)), 0), MAX_SHIFT)
        product = replace(self._builder.multiplied(label, a, b, shift), scale=scale / 2**shift)
        return self._builder.rescaled(product, wanted, whole)[0]

    def _rounding(self, label: str, function: str, x: FixedPoint) -> FixedPoint:
        """A shift takes the floor. The other roundings add an offset first."""
        builder, bits = self._builder, int(log2(x.single_scale))
        if bits <= 0:
            return builder.rescaled(x, 1.0, whole=True)[0]
        bits = min(bits, WORD - 2)  # a finer scale holds only values below a half
        x, almost_one = builder.clamped(x), (1 << bits) - 1
        if function == "ceil":
            x = builder.added(label, x, builder.constant("k", almost_one))
        elif function == "trunc":
            negative = builder.emit("negative", "gt", 0, 1, 0, x)
            x = builder.added(label, x, builder.emit(label, "mul", 0, almost_one, negative, almost_one))
        elif function == "round":  # halves go to the even side
            odd = builder.emit("odd", "and", 0, 1, builder.shifted(label, x, bits), 1)
            x = builder.added(label, builder.added(label, x, odd), builder.constant("k", almost_one // 2))
        return _as_count(builder.shifted(label, x, bits))


def _initial_format(name: str, values: np.ndarray, scale: float, widths: Widths) -> FixedPoint:
    whole = _is_whole(values)
    scale = 1.0 if whole else scale
    integers = _rounded(values, scale, widths)
    return FixedPoint(name, scale, int(integers.min()), int(integers.max()), whole)


def _is_whole(value: SignalOrConstant) -> bool:
    return value.whole if isinstance(value, FixedPoint) else Bounds.of(value).whole


def _rounded(values: np.ndarray, scale: float, widths: Widths) -> np.ndarray:
    return np.rint(np.clip(values.astype(np.float64) * scale, *widths.state_range)).astype(np.int64)


def _as_count(x: FixedPoint) -> FixedPoint:
    return replace(x, scale=1.0, whole=True)
