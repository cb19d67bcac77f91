"""Arithmetic on bounded whole numbers, each of which is its least value plus one spike a level.

x = low + sum over k of [x > k + 1/2], for k from low to high - 1. A maximum is then an OR at each level,
and a product an AND for each pair of levels.
"""

from collections.abc import Callable
from math import isfinite

import numpy as np

from snn_deploy import ir
from snn_deploy.frontends.nir_reader.metadata import Role
from snn_exporters.nir.circuit import Circuit, Inexpressible, Wire
from snn_exporters.nir.valid import ValidLine

MAX_LEVELS = 1024  # thresholds that stand for one layer


def is_countable(bounds: ir.Bounds) -> bool:
    return bounds.whole and bounds.high - bounds.low <= MAX_LEVELS


def require_countable(action: str, cure: str, *operands: ir.Bounds) -> None:
    """`action` continues the layer's path, and is followed by what its operands are."""
    if not all(bounds.whole for bounds in operands):
        fault = "values that are not whole numbers; NIR's only non-linear nodes give 0 or 1"
    elif not isfinite(count := np.prod([max(bounds.high - bounds.low, 1) for bounds in operands])):
        fault = "whole numbers with no known bound, and NIR needs a threshold for each value"
    elif count > MAX_LEVELS:
        fault = f"whole numbers that need {count:,.0f} thresholds; the limit is {MAX_LEVELS:,}"
    else:
        return
    raise Inexpressible(f"{action} {fault}. {cure}")


def levels(bounds: ir.Bounds) -> np.ndarray:
    return np.arange(bounds.low, bounds.high) + 0.5


def above(valid: ValidLine, wire: Wire, threshold: np.ndarray | float) -> Wire:
    """[x > threshold], and silent while the present layer waits for its first step."""
    layer, spikes = valid.circuit.layer, valid.circuit.threshold(wire, threshold, Role.LEVEL)
    return valid.gate(spikes, valid.steps_of(layer)) if layer.lag and np.any(threshold < 0) else spikes


def during(valid: ValidLine, wire: Wire, bounds: ir.Bounds, steps: range) -> Wire:
    """The wire during `steps`, and zero at any other time, when it may be out of its bounds."""
    circuit = valid.circuit
    bits = (
        [wire] if circuit.is_bit(wire) else [circuit.threshold(wire, k, Role.LEVEL) for k in levels(bounds)]
    )
    gated = [valid.gate(bit, steps) for bit in bits]
    return valid.plus(_total(circuit, gated, wire), 0 if bits == [wire] else bounds.low, steps)


def maximum(valid: ValidLine, wire: Wire, bounds: ir.Bounds, count: Callable[[Wire], Wire]) -> Wire:
    """`count` sums each window."""
    bits = _bits(valid, wire, bounds)
    reached = [valid.circuit.threshold(count(bit), 0.5, Role.MAX, main=len(bits) == 1) for bit in bits]
    total = valid.circuit.sum(reached) if reached else valid.circuit.scale(count(wire), 0)
    return valid.plus(total, _least(bounds), valid.steps_of(valid.circuit.layer))


def product(valid: ValidLine, wires: list[Wire], bounds: list[ir.Bounds]) -> Wire:
    """(a + A)(b + B) = a (b + B) + b A + A B, where a and b are the least values."""
    circuit, (a, b) = valid.circuit, map(_least, bounds)
    left, right = (_bits(valid, *operand) for operand in zip(wires, bounds, strict=True))
    single = len(left) == len(right) == 1
    terms = [circuit.threshold(circuit.sum([x, y]), 1.5, Role.AND, single) for x in left for y in right]
    if a:
        terms.append(circuit.times(wires[1], a))
    if b and left:
        terms.append(circuit.times(circuit.sum(left), b))
    return _total(circuit, terms, wires[0])


def _least(bounds: ir.Bounds) -> float:
    return 0 if bounds.binary else bounds.low


def _bits(valid: ValidLine, wire: Wire, bounds: ir.Bounds) -> list[Wire]:
    return [wire] if bounds.binary else [above(valid, wire, level) for level in levels(bounds)]


def _total(circuit: Circuit, terms: list[Wire], like: Wire) -> Wire:
    return circuit.sum(terms) if terms else circuit.scale(like, 0)
