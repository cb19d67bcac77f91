"""Drop per-element functions that do nothing to what can reach them, such as a ReLU of spikes."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from snn_deploy import ir
from snn_deploy.ir.functions import FUNCTIONS

MOST_VALUES_TRIED = 2**24


def drop_identities(graph: ir.Graph) -> ir.Graph:
    """A function that is a straight line on the few whole numbers that reach it becomes an `Affine`."""
    if not any(map(_as_function, graph.nodes)):
        return graph
    nodes, dropped = [], dict[str, str]()
    for node in graph.nodes:
        function = _as_function(node)
        given = graph.bounds[node.inputs[0]] if function else ir.Bounds()
        line = _straight_line(function, given) if function else None
        unchanged = line is not None and (line.scale == 1).all() and not line.offset.any()
        if function and (unchanged or _never_acts(function.formula, given)):
            dropped[node.name] = dropped.get(node.inputs[0], node.inputs[0])
        else:
            nodes.append(line or node)
    if nodes == list(graph.nodes):
        return graph
    rewired = (replace(node, inputs=tuple(dropped.get(name, name) for name in node.inputs)) for node in nodes)
    return graph.with_nodes(rewired, dropped.get(graph.output))


def _as_function(node: ir.Node) -> ir.Elementwise | None:
    if not isinstance(node, ir.Elementwise | ir.Cell) or len(node.inputs) > 1 or node.formula.per_step:
        return None
    if isinstance(node, ir.Elementwise):
        return node
    if node.initial or node.lag:
        return None
    return ir.Elementwise(
        name=node.name, path=node.path, shape=node.shape, inputs=node.inputs, formula=node.formula
    )


def _straight_line(node: ir.Elementwise, given: ir.Bounds) -> ir.Affine | None:
    """Every value that can come is tried, so this holds for any input."""
    shape = np.broadcast_shapes(
        (1,) * len(node.shape), *(c.shape[1:] for c in node.formula.constants.values())
    )
    if not given.whole or not (given.high - given.low + 2) * np.prod(shape) <= MOST_VALUES_TRIED:
        return None
    levels = torch.arange(given.low, max(given.high, given.low + 1) + 1).view(1, -1, *[1] * len(shape))
    values = replace(node, shape=shape).evaluate(node.tensors(), [levels])[0]
    scale = values[1] - values[0]
    offset = values[0] - scale * given.low
    if (
        not torch.allclose(offset + scale * levels[0], values, rtol=1e-6, atol=0)
        or not values.isfinite().all()
    ):
        return None
    return ir.Affine(
        name=node.name,
        path=node.path,
        shape=node.shape,
        inputs=node.inputs,
        lag=node.lag,
        scale=ir.per_element(scale.numpy(), node.shape)[None],
        offset=ir.per_element(offset.numpy(), node.shape)[None],
    )


class _KnownValue(NamedTuple):
    bounds: ir.Bounds
    is_input: bool = False


def _never_acts(formula: ir.Formula, given: ir.Bounds) -> bool:
    """Whether it only clamps or rounds, at limits that the input cannot pass."""

    def apply(function: str, operands: list[_KnownValue]) -> _KnownValue:
        x, other = sorted((operands[0], operands[-1]), key=lambda value: not value.is_input)
        passes = {
            "max": x.bounds.low >= other.bounds.high,
            "min": x.bounds.high <= other.bounds.low,
            "abs": x.bounds.low >= 0,
        } | dict.fromkeys(("floor", "ceil", "trunc", "round"), x.bounds.whole)
        if x.is_input and passes.get(function):
            return x
        return _KnownValue(FUNCTIONS[function].bounds(*(value.bounds for value in operands)))

    known = {name: _KnownValue(ir.Bounds.of(values)) for name, values in formula.constants.items()}
    known[formula.arguments[0]] = _KnownValue(given, True)
    return formula.run(known, apply)[formula.result].is_input
