"""Nodes that only pick and add elements. They need no layer: their readers read what they would have read.

A shift's channels, a shortcut's sum and a pool's window thus reach weights as the spikes that they are.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.program import ALWAYS, COPY, Pointwise
from snn_exporters.verilog.plan.frames import NOWHERE, Term

MOST_MULTIPLES = 2  # of one argument; each is read again

Multiples = dict[str, np.ndarray]  # by argument, how many times each of its elements counts


def is_selection(node: ir.Node) -> bool:
    if isinstance(node, Pointwise):
        return _multiples(node) is not None
    if isinstance(node, ir.Reduce):
        return node.reduction is ir.Reduction.SUM
    return isinstance(node, ir.Delay | ir.Reshape | ir.Gather | ir.AvgPool)


def selected(node: ir.Node, given: Sequence[list[Term]], shapes: Sequence[ir.Shape]) -> list[Term]:
    """The terms of a selection, from those of its inputs, which have `shapes`."""
    return [term for term in _terms(node, given, shapes) if not term.is_zero]


def taps(node: ir.Node, given: ir.Shape) -> np.ndarray:
    """[taps, *shape]: the flat index that each tap of a pool or a reduction reads, or `NOWHERE`."""
    if not isinstance(node, ir.MaxPool | ir.AvgPool):
        return np.moveaxis(np.arange(prod(given)).reshape(given), -1, 0)[..., None]
    before, ones = tuple(width for width, _ in node.padding), (1,) * len(node.kernel)
    positions = ir.window_sources(given[1:], node.shape[1:], node.kernel, node.stride, before, ones)[:, None]
    starts = np.arange(given[0])[:, None] * prod(given[1:])
    return np.where(positions < 0, NOWHERE, starts + positions).reshape(-1, *node.shape)


def _terms(node: ir.Node, given: Sequence[list[Term]], shapes: Sequence[ir.Shape]) -> Iterator[Term]:
    match node:
        case ir.Delay():
            yield from (term.delayed(node.steps) for term in given[0])
        case ir.Reshape():
            yield from (Term(source, places.reshape(node.shape)) for source, places in given[0])
        case ir.Gather():
            starts = accumulate(map(prod, shapes), initial=0)
            parts = zip(given, starts, strict=False)
            yield from _merged([term.picked(node.index - start) for terms, start in parts for term in terms])
        case Pointwise():
            terms = dict(zip(node.formula.arguments, given, strict=True))
            for argument, times in (_multiples(node) or {}).items():
                opened = [term.during(node.windows.get(argument, ALWAYS)) for term in terms[argument]]
                yield from (term.masked(times > done) for done in range(times.max()) for term in opened)
        case _:
            yield from (term.picked(index) for term in given[0] for index in taps(node, shapes[0]))


def _merged(terms: list[Term]) -> list[Term]:
    """Slices of one source that are joined again make one term."""
    merged: list[Term] = []
    for term in terms:
        for number, other in enumerate(merged):
            if other.source == term.source and (np.minimum(other.places, term.places) == NOWHERE).all():
                merged[number] = Term(term.source, np.maximum(other.places, term.places))
                break
        else:
            merged.append(term)
    return merged


def _multiples(node: Pointwise) -> Multiples | None:
    """None unless the formula is a sum of its arguments, each taken a fixed few times."""
    if node.cell or node.formula.per_step:
        return None
    constants = {name: values[0] for name, values in node.formula.constants.items()}
    sums: dict[str, Multiples] = {name: {name: np.ones((), int)} for name in node.formula.arguments}
    sums |= {name: {} for name, values in constants.items() if not values.any()}
    for result, function, operands in node.formula.instructions:
        parts: list[tuple[str, np.ndarray | int]]
        if function in (COPY, "add"):
            parts = [(name, 1) for name in operands]
        elif function == "where" and operands[0] in constants:
            parts = [(operands[1], constants[operands[0]] != 0), (operands[2], constants[operands[0]] == 0)]
        elif function == "mul" and operands[1] in constants:
            parts = [(operands[0], constants[operands[1]])]
        else:
            return None
        if any(name not in sums for name, _ in parts):
            return None
        total = sums[result] = {}
        for name, factor in parts:
            total |= {each: total.get(each, 0) + times * factor for each, times in sums[name].items()}
        if any(times.min() < 0 or times.max() > MOST_MULTIPLES for times in total.values()):
            return None
    return sums.get(node.formula.result)
