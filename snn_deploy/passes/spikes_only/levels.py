"""The values that a signal can take, where they are few: spikes, and sums, means and functions of spikes.

Such a signal can be taken apart by thresholds; see `thermometer`. Its levels are a sorted array that holds
every value that any element can have, for any input, and may hold more. None stands for too many to list.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial, reduce
from math import prod

import numpy as np
import torch

from snn_deploy import ir
from snn_deploy.ir.functions import FUNCTIONS
from snn_deploy.ir.nodes import Wiring

Levels = np.ndarray | None
_Key = str | tuple[str, str]  # a node, or a node and a name in its formula

MAX_THRESHOLDS = 1024  # between the levels of one signal
BINARY, ZERO = np.array([0.0, 1.0]), np.zeros(1)

_ROUNDING = 1e-6  # of the largest level: closer values are one value, rounded in two ways


class GraphLevels:
    """With `whole_numbers`, only a signal whose bounds say that it is whole has levels.

    `relies_on_input` says whether any that were asked for hold only within the event counts of
    `graph.input.levels`.
    """

    def __init__(self, graph: ir.Graph, whole_numbers: bool) -> None:
        self._graph, self._whole_numbers = graph, whole_numbers
        self.relies_on_input = False

    def of(self, name: str) -> Levels:
        return self._looked_up(name)

    def in_formula(self, node: ir.Cell | ir.Elementwise, name: str) -> Levels:
        return self._looked_up((node.name, name))

    def _looked_up(self, key: _Key) -> Levels:
        known, for_any_input = self._for_the_data.get(key), self._for_any_input.get(key)
        holds_for_any_input = known is None or (
            for_any_input is not None and np.array_equal(known, for_any_input)
        )
        if not holds_for_any_input:
            self.relies_on_input = True
        return known

    @cached_property
    def _for_the_data(self) -> dict[_Key, Levels]:
        return _of_graph(self._graph, self._whole_numbers)

    @cached_property
    def _for_any_input(self) -> dict[_Key, Levels]:
        if not self._graph.input.levels:
            return self._for_the_data
        return _of_graph(self._graph.with_input(levels=None), self._whole_numbers)


def formula_bounds(graph: ir.Graph, node: ir.Cell | ir.Elementwise) -> dict[str, ir.Bounds]:
    """Of every name in the formula."""
    given = [graph.bounds[name] for name in node.inputs]
    return node.all_bounds(given) if isinstance(node, ir.Cell) else node.formula.bounds(given, {})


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


def _of_graph(graph: ir.Graph, whole_numbers: bool) -> dict[_Key, Levels]:
    found: dict[_Key, Levels] = {name: _of_bounds(bounds) for name, bounds in graph.bounds.items()}
    for node in graph.nodes:
        given = [found[name] for name in node.inputs]
        if isinstance(node, ir.Cell | ir.Elementwise):
            own = {name: _of_bounds(bounds) for name, bounds in formula_bounds(graph, node).items()}
            own = own if whole_numbers else _of_formula(node.formula, own, given)
            found.update(((node.name, name), levels) for name, levels in own.items())
            given = [own[node.formula.result]]
        if found[node.name] is None and not whole_numbers:
            found[node.name] = _of_node(node, given)
    return found


def _of_formula(
    formula: ir.Formula, by_bounds: dict[str, Levels], given: Sequence[Levels]
) -> dict[str, Levels]:
    found = by_bounds | dict(zip(formula.arguments, given, strict=True))
    found |= {name: _distinct(values) for name, values in formula.constants.items() if found[name] is None}
    for result, function, operands in formula.instructions:
        # At a jump, two roundings of one level could give different results.
        if found[result] is None and not FUNCTIONS[function].jumps:
            found[result] = combined(partial(evaluated, function), *(found[name] for name in operands))
    return found


def _of_node(node: ir.Node, given: list[Levels]) -> Levels:
    """For a node with a formula, `given` holds the levels of its result."""
    match node:
        case Wiring() | ir.Cell() | ir.Elementwise():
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
