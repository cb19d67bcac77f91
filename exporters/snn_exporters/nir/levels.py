"""The values that a signal can take, where they are few: spikes, and sums, means and functions of spikes.

Such a signal can be taken apart by thresholds; see `thermometer`. Its levels are a sorted array that holds
every value that any element can have, for any input, and may hold more. None stands for too many to list.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import partial, reduce
from math import prod

import numpy as np
import torch

from snn_deploy import ir
from snn_deploy.ir.functions import FUNCTIONS
from snn_deploy.ir.nodes import Wiring

Levels = np.ndarray | None

MAX_THRESHOLDS = 1024  # that stand for one layer
BINARY, ZERO = np.array([0.0, 1.0]), np.zeros(1)

_ROUNDING = 1e-6  # of the largest level: closer values are one value, rounded in two ways


def of_graph(graph: ir.Graph) -> dict[str, Levels]:
    """The levels of every node of a graph without shifts."""
    found = {name: _of_bounds(bounds) for name, bounds in graph.bounds.items()}
    for node in graph.nodes:
        if found[node.name] is None:
            found[node.name] = _of_node(graph, node, [found[name] for name in node.inputs])
    return found


def of_formula(
    node: ir.Cell | ir.Elementwise, bounds: Sequence[ir.Bounds], given: Sequence[Levels]
) -> dict[str, Levels]:
    """The levels of every name in the formula, from the bounds and the levels of its inputs."""
    formula = node.formula
    all_bounds = node.all_bounds(bounds) if isinstance(node, ir.Cell) else formula.bounds(bounds, {})
    found = {name: _of_bounds(each) for name, each in all_bounds.items()}
    found |= dict(zip(formula.arguments, given, strict=True))
    found |= {name: _distinct(values) for name, values in formula.constants.items() if found[name] is None}
    for result, function, operands in formula.instructions:
        # At a jump, two roundings of one level could give different results.
        if found[result] is None and not FUNCTIONS[function].jumps:
            found[result] = combined(partial(evaluated, function), *(found[name] for name in operands))
    return found


def combined(function: Callable[..., np.ndarray], *operands: Levels) -> Levels:
    """What a per-element function gives for every combination of its operands' levels."""
    known = [each for each in operands if each is not None]
    if len(known) < len(operands) or prod(map(len, known)) > (MAX_THRESHOLDS + 1) ** 2:
        return None
    return _distinct(function(*np.ix_(*known)))


def evaluated(function: str, *operands: np.ndarray) -> np.ndarray:
    """One of `FUNCTIONS`, in float32 as the model computes it."""
    tensors = (torch.tensor(x, dtype=torch.float32) for x in np.broadcast_arrays(*operands))
    return FUNCTIONS[function].evaluate(*tensors).numpy()


def are_whole(levels: Levels) -> bool:
    return levels is not None and bool((levels == np.rint(levels)).all())


def midpoints(levels: np.ndarray) -> np.ndarray:
    """The thresholds that tell neighbouring levels apart, however those were rounded."""
    return (levels[:-1] + levels[1:]) / 2


def _of_bounds(bounds: ir.Bounds) -> Levels:
    if bounds.binary:
        return BINARY
    if bounds.whole and bounds.high - bounds.low <= MAX_THRESHOLDS:
        return np.arange(bounds.low, bounds.high + 1, dtype=np.float64)
    return None


def _of_node(graph: ir.Graph, node: ir.Node, given: list[Levels]) -> Levels:
    match node:
        case Wiring():
            return _union([*given, ZERO])
        case ir.MaxPool():
            return given[0]
        case ir.Add():
            return reduce(partial(combined, np.add), given)
        case ir.Product():
            return combined(np.multiply, *given)
        case ir.Affine():
            scaled = combined(np.multiply, given[0], _distinct(node.scale))
            return combined(np.add, scaled, _distinct(node.offset))
        case ir.AvgPool():
            sums = reduce(partial(combined, np.add), [_union([given[0], ZERO])] * prod(node.kernel))
            return combined(np.divide, sums, _distinct(node.divisor))
        case ir.Cell() | ir.Elementwise():
            bounds = [graph.bounds[name] for name in node.inputs]
            return _union([of_formula(node, bounds, given)[node.formula.result], ZERO])
    return None


def _union(parts: Iterable[Levels]) -> Levels:
    known = []
    for each in parts:
        if each is None:
            return None
        known.append(each)
    return _distinct(np.concatenate(known))


def _distinct(values: np.ndarray) -> Levels:
    levels = np.unique(values).astype(np.float64)
    if not np.isfinite(levels).all():
        return None
    if not are_whole(levels):
        levels = levels[np.diff(levels, prepend=-np.inf) > _ROUNDING * abs(levels).max()]
    return levels if len(levels) <= MAX_THRESHOLDS + 1 else None
