"""Spikes stay spikes: a weighted sum of counts reaches weights as counts, and its factors come after them.

A pool's W (c / 4) becomes (W / 4) c. A shift's W (x + alpha z) becomes W x + alpha W z, with one array W.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from snn_deploy import ir
from snn_deploy.integers.programs.weights import by_weight
from snn_deploy.program.nodes import Synapses, by_channel

MOST_ADDENDS = 32
MOST_FACTORS = 8  # different ones, in what reaches one layer
MOST_SUMS = 3  # for one layer; past this, a multiply for each weight is cheaper
MULTIPLES = (0, 1, 2)
TOLERANCE = 1e-6  # of the largest factor: 1 + alpha is rounded to float32


class Addend(NamedTuple):
    """The whole numbers of node `counts`, times a per-element `factor`."""

    factor: np.ndarray
    counts: str


def with_counts_into_weights(graph: ir.Graph, may_scale: Callable[[Synapses], bool]) -> ir.Graph:
    """`graph` has no shifts left. The weights of a layer that `may_scale` take each input's own factor."""
    rewriter = _Rewriter(graph, may_scale)
    for node in graph.nodes:
        rewriter.take(node)
    return graph.with_nodes(rewriter.nodes)


class _Rewriter:
    """Notes the addends of each node that has them. The nodes it adds vanish unless weights read them."""

    def __init__(self, graph: ir.Graph, may_scale: Callable[[Synapses], bool]) -> None:
        self._graph, self._may_scale = graph, may_scale
        self._names = ir.Names(node.name for node in graph.nodes)
        self._addends = {
            node.name: [Addend(ir.per_element(1, node.shape), node.name)]
            for node in graph.nodes
            if graph.bounds[node.name].whole
        }
        self.nodes: list[ir.Node] = []

    def take(self, node: ir.Node) -> None:
        given = [self._addends.get(name, []) for name in node.inputs]
        if given and all(given) and node.name not in self._addends:
            if not isinstance(node, Synapses):
                addends = self._through(node, given)
                self._addends[node.name] = addends if len(addends) <= MOST_ADDENDS else []
            elif not self._graph.bounds[node.inputs[0]].whole:
                node = self._on_counts(node, given[0])
        self.nodes.append(node)

    def _through(self, node: ir.Node, given: list[list[Addend]]) -> list[Addend]:
        """The addends of `node` from those of its inputs, or none."""
        first, shape = given[0], self._graph[node.inputs[0]].shape
        by_channel_only = all(factor.size == len(factor) for factor, _ in first)
        match node:
            case ir.Add():
                return [addend for addends in given for addend in addends]
            case ir.Affine() if not node.per_step and not node.offset.any():
                return [Addend(factor * node.scale[0], counts) for factor, counts in first]
            case ir.Gather():
                return [self._gathered(node, given, place) for place in range(max(map(len, given)))]
            case ir.Reshape():
                factors = (np.broadcast_to(factor, shape).reshape(node.shape) for factor, _ in first)
                return self._on_each(node, first, [ir.per_element(each, node.shape) for each in factors])
            case ir.AvgPool() if by_channel_only:
                summing = replace(node, divisor=ir.per_element(1, node.shape))
                return self._on_each(summing, first, [factor / node.divisor for factor, _ in first])
            case ir.MaxPool() if by_channel_only and len(first) == 1 and (first[0].factor >= 0).all():
                pass
            case ir.Reduce(reduction=ir.Reduction.SUM) if all(each.factor.shape[-1] == 1 for each in first):
                pass
            case ir.Delay() | ir.Window():
                pass
            case _:
                return []
        return self._on_each(node, first, [factor for factor, _ in first])

    def _on_each(self, node: ir.Node, addends: list[Addend], factors: list[np.ndarray]) -> list[Addend]:
        return [
            Addend(factor, self._added(replace(node, inputs=(counts,)), "counts"))
            for factor, (_, counts) in zip(factors, addends, strict=True)
        ]

    def _gathered(self, node: ir.Gather, given: list[list[Addend]], place: int) -> Addend:
        """Joins each input's addend number `place`. An input with fewer gives one times zero."""
        parts = [each[place] if place < len(each) else Addend(np.zeros(()), each[0].counts) for each in given]
        shapes = self._graph.given_shapes(node)
        flat = np.concatenate(
            [np.broadcast_to(f, s).ravel() for (f, _), s in zip(parts, shapes, strict=True)]
        )
        # Padding is zero already, so any factor serves there.
        counts = self._added(replace(node, inputs=tuple(counts for _, counts in parts)), "counts")
        return Addend(ir.per_element(flat[node.index], node.shape), counts)

    def _on_counts(self, node: Synapses, addends: list[Addend]) -> ir.Node:
        """What stands in the place of `node`. That is the node itself if the factors are too many."""
        source = self._graph[node.inputs[0]]
        factors, weight = np.stack(np.broadcast_arrays(*(factor for factor, _ in addends))), node.weight
        if self._may_scale(node):
            factors, weight = _largest_into_weights(node, factors, source.shape)
        if not (basis := _basis(factors)):
            return node
        sums = [
            replace(node, inputs=(self._combined(source, addends, multiples),), weight=weight)
            for multiples in basis.values()
        ]
        if len(basis) == 1:
            return replace(sums[0], weight=weight * np.float32(*basis))
        inputs = tuple(self._added(replace(each, bias=None), "sum") for each in sums)
        formula = _weighted_sum(node, list(basis))
        return ir.Elementwise(
            name=node.name, path=node.path, shape=node.shape, inputs=inputs, lag=node.lag, formula=formula
        )

    def _combined(self, like: ir.Node, addends: list[Addend], multiples: np.ndarray) -> str:
        """A node that adds up each addend's counts, times its whole per-element multiples."""
        taken = [
            (times, counts) for times, (_, counts) in zip(multiples, addends, strict=True) if times.any()
        ]
        if len(taken) == 1 and (taken[0][0] == 1).all():
            return taken[0][1]
        formula = _selection([ir.per_element(times, like.shape)[None] for times, _ in taken])
        inputs = tuple(counts for _, counts in taken)
        node = ir.Elementwise(
            name=like.name, path=like.path, shape=like.shape, inputs=inputs, lag=like.lag, formula=formula
        )
        return self._added(node, "counts")

    def _added(self, node: ir.Node, suffix: str) -> str:
        self.nodes.append(replace(node, name=self._names.fresh(f"{node.name}.{suffix}")))
        return self.nodes[-1].name


def _largest_into_weights(
    node: Synapses, factors: np.ndarray, shape: ir.Shape
) -> tuple[np.ndarray, np.ndarray]:
    """The factors [addends, ...] and the weights, after each input channel's largest factor has moved."""
    axis = 1 if isinstance(node, ir.Conv) else -1
    by_input = np.moveaxis(factors, axis, 0).reshape(factors.shape[axis], -1)
    largest = np.take_along_axis(by_input, np.abs(by_input).argmax(1)[:, None], 1)[:, 0]
    largest[largest == 0] = 1
    moved = by_weight(node, np.broadcast_to(largest, shape[0 if axis == 1 else -1]))
    weight = (node.weight.reshape(len(node.weight), -1) * moved).reshape(node.weight.shape)
    return np.moveaxis(np.moveaxis(factors, axis, -1) / largest, -1, axis), weight


def _basis(factors: np.ndarray) -> dict[float, np.ndarray]:
    """The fewest numbers of which every factor is a small sum, each with its multiples in the factors.

    For the factors 1, alpha and 1 + alpha these are 1 and alpha. It is empty if there are none.
    """
    values, places = np.unique(factors, return_inverse=True)
    candidates = values[values != 0].tolist()
    for size in range(1, MOST_SUMS + 1) if len(candidates) <= MOST_FACTORS else ():
        options, found = np.array(sorted(product(MULTIPLES, repeat=size), key=sum)), {}
        for basis in combinations(candidates, size):
            matches = np.abs(values[:, None] - options @ basis) <= TOLERANCE * np.abs(values).max()
            if matches.any(1).all():
                found[basis] = options[matches.argmax(1)]
        if found:
            basis = min(found, key=lambda each: found[each].sum())
            return {value: found[basis][places, k].reshape(factors.shape) for k, value in enumerate(basis)}
    return {}


def _selection(multiples: Sequence[np.ndarray]) -> ir.Formula:
    """The sum of each argument times its multiples. It picks where it can, so that spikes stay binary."""
    constants = {"nothing": np.zeros((1,) * multiples[0].ndim, np.float32)}
    arguments, instructions = tuple(f"x{index}" for index in range(len(multiples))), list[ir.Instruction]()

    def computed(function: str, *operands: str) -> str:
        instructions.append(ir.Instruction(f"y{len(instructions)}", function, operands))
        return instructions[-1].result

    total, covered = "nothing", np.zeros((), bool)
    for term, times in zip(arguments, multiples, strict=True):
        name, used = f"takes_{term}", times != 0
        constants[name] = times
        if times.max() > 1:
            total = computed("add", total, computed("mul", term, name))
        elif (covered & used).any():
            total = computed("add", total, computed("where", name, term, "nothing"))
        else:
            total = computed("where", name, term, total)
        covered = covered | used
    return ir.Formula(
        arguments=arguments, constants=constants, instructions=tuple(instructions), result=total
    )


def _weighted_sum(node: Synapses, factors: Sequence[float]) -> ir.Formula:
    """Each argument times its factor, and the bias of `node`."""
    shape, arguments = (1, *node.shape), tuple(f"sum{index}" for index in range(len(factors)))
    constants = {f"factor{index}": ir.per_element(factor, shape) for index, factor in enumerate(factors)}
    instructions = [
        ir.Instruction(f"{name} scaled", "mul", (name, factor))
        for name, factor in zip(arguments, constants, strict=True)
    ]
    total, *terms = (each.result for each in instructions)
    if node.bias is not None:
        constants["bias"] = ir.per_element(by_channel(node, node.bias), shape)
        terms.append("bias")
    for term in terms:
        instructions.append(ir.Instruction(f"with_{term}", "add", (total, term)))
        total = f"with_{term}"
    return ir.Formula(
        arguments=arguments, constants=constants, instructions=tuple(instructions), result=total
    )
