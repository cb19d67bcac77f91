"""What the hardware does not take: functions that it has no circuit for, and networks that are too large."""

from collections.abc import Callable, Iterator
from math import prod

from snn_deploy import ir
from snn_deploy.targets import Blocker

PIECEWISE_LINEAR = {
    *("add", "sub", "mul", "div", "neg", "abs", "min", "max", "where", "gt", "ge", "eq"),
    *("floor", "ceil", "trunc", "round", "sign"),
}
MOST_NODES = 1000
MOST_CONSTANTS = 2**22  # at 8 bits, nine times the block RAM of the largest ECP5
MOST_VALUES = 2**22
MOST_OPERATIONS = 2**32  # a simulator then takes minutes a sample
CURE = "Use --target c."


def blockers(graph: ir.Graph) -> Iterator[Blocker]:
    for node in (*graph.nodes, *(graph.head.nodes if graph.head else ())):
        formula = node.formula if isinstance(node, ir.Cell | ir.Elementwise) else None
        functions = {each.function for each in formula.instructions} if formula else set()
        if others := sorted(functions - PIECEWISE_LINEAR):
            reason = f"computes {' and '.join(others)}, and this target has only piecewise linear functions."
            yield Blocker(node.path, f"{reason} {CURE}")

    def past(limit: int, what: str, count: Callable[[ir.Node], int]) -> Iterator[Blocker]:
        if (total := sum(map(count, graph.nodes))) > limit:
            reason = f"has the most of the network's {total:,} {what}, and this target takes {limit:,}."
            yield Blocker(max(graph.nodes, key=count).path, f"{reason} {CURE}")

    def operations(node: ir.Node) -> int:
        return graph.steps * node.dense_operations(graph.given_shapes(node))

    yield from past(
        MOST_CONSTANTS, "weights and constants", lambda node: sum(x.size for x in node.arrays().values())
    )
    yield from past(MOST_VALUES, "stored values", lambda node: _stored_values(graph, node))
    yield from past(MOST_OPERATIONS, "dense operations a sample", operations)
    if len(graph.nodes) > MOST_NODES:
        reason = f"is past the {MOST_NODES:,} operations that this target takes in one network."
        yield Blocker(graph.nodes[MOST_NODES].path, f"{reason} {CURE}")


def _stored_values(graph: ir.Graph, node: ir.Node) -> int:
    """One of each element, and as many more as are kept of other steps."""
    steps = 1
    if isinstance(node, ir.Delay):
        steps += node.steps
    elif isinstance(node, ir.Shift):
        steps += max(*node.offsets, 0) - min(*node.offsets, 0)
    if node.name == graph.output and graph.readout is ir.Readout.STEPS:
        steps += graph.steps
    return prod(node.shape) * steps
