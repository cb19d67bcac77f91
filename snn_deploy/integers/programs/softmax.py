"""A softmax as exp(x - largest - log(total)), which integers compute by table and with no division."""

from collections.abc import Iterator
from dataclasses import replace
from math import prod

import numpy as np

from snn_deploy import ir


def without_softmax(graph: ir.Graph) -> ir.Graph:
    names = ir.Names(node.name for node in graph.nodes)
    nodes = (
        part
        for node in graph.nodes
        for part in (_parts(node, names) if isinstance(node, ir.Softmax) else [node])
    )
    return replace(graph.with_nodes(nodes), head=graph.head and without_softmax(graph.head))


def _parts(node: ir.Softmax, names: ir.Names) -> Iterator[ir.Node]:
    """The last one keeps the node's name. The limits by `min` and `max` never act, but keep bounds finite."""
    parts: list[ir.Node] = []
    rows = (*node.shape[:-1], 1)

    def part(kind: type[ir.Node], label: str, shape: ir.Shape, *inputs: str, **fields: object) -> str:
        name = names.fresh(f"{node.name}.{label}")
        parts.append(kind(name=name, path=node.path, shape=shape, inputs=inputs, lag=node.lag, **fields))
        return name

    def computed(label: str, shape: ir.Shape, inputs: list[str], *steps: tuple[str, ...]) -> str:
        """Each step is a function, and what it takes beside the last result."""
        arguments, instructions = ("x", "z")[: len(inputs)], list[ir.Instruction]()
        for function, *others in steps:
            last = instructions[-1].result if instructions else "x"
            instructions.append(ir.Instruction(function, function, (last, *others)))
        constants = {name: ir.per_element(value, (1, *shape)) for name, value in (("zero", 0), ("one", 1))}
        formula = ir.Formula(
            arguments=arguments, constants=constants, instructions=tuple(instructions), result=steps[-1][0]
        )
        return part(ir.Elementwise, label, shape, *inputs, formula=formula)

    def spread(row: str) -> str:
        index = np.arange(prod(rows), dtype=np.int32).reshape(rows).repeat(node.shape[-1], axis=-1)
        return part(ir.Gather, "spread", node.shape, row, index=index)

    [x] = node.inputs
    largest = part(ir.Reduce, "largest", rows, x, reduction=ir.Reduction.MAX)
    below = computed("below", node.shape, [x, spread(largest)], ("sub", "z"), ("min", "zero"))
    powers = computed("powers", node.shape, [below], ("exp",))
    total = part(ir.Reduce, "total", rows, powers, reduction=ir.Reduction.SUM)
    logarithm = computed("logarithm", rows, [total], ("max", "one"), ("log",))
    ending = [] if node.log else [("min", "zero"), ("exp",)]
    computed("result", node.shape, [below, spread(logarithm)], ("sub", "z"), *ending)
    yield from (*parts[:-1], replace(parts[-1], name=node.name))
