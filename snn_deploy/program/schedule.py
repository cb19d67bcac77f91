"""The steps in which each node must run: one behind a look-ahead starts late, and one before ends early."""

from collections.abc import Iterator, Mapping, Sequence

from snn_deploy import ir
from snn_deploy.program.nodes import ALWAYS, FOREVER, Pointwise

NEVER = range(0)


def needed_steps(nodes: Sequence[ir.Node], wanted: Mapping[str, range], latency: int) -> dict[str, range]:
    """For the `wanted` steps of some nodes. Without `latency`, all later steps are wanted too."""
    needed = dict.fromkeys((node.name for node in nodes), NEVER)
    needed |= {name: steps if latency else range(steps.start, FOREVER) for name, steps in wanted.items()}
    before = None
    while needed != before:  # a loop reads a later node
        before = dict(needed)
        for node in reversed(nodes):
            if isinstance(node, Pointwise) and node.updates and needed[node.name]:
                # A state depends on every earlier step.
                needed[node.name] = _hull(needed[node.name], range(node.origin, needed[node.name].stop))
            for source, steps in _reads(node, needed[node.name]):
                needed[source] = _hull(needed[source], steps)
    return needed


def is_read_early(node: Pointwise, needed: range) -> bool:
    """Whether it is a cell whose value is needed before it first runs."""
    return node.cell and bool(needed) and needed.start < node.origin


def _reads(node: ir.Node, steps: range) -> Iterator[tuple[str, range]]:
    """Each input of `node`, with the steps of it that the node reads during its own `steps`."""
    if isinstance(node, ir.Delay):
        stop = FOREVER if steps.stop == FOREVER else steps.stop - node.steps
        yield node.inputs[0], range(max(steps.start - node.steps, 0), stop)
    elif isinstance(node, Pointwise):
        if node.cell:
            steps = _overlap(steps, range(node.origin, FOREVER))
        for argument, source in node.sources():
            yield source, _overlap(steps, node.windows.get(argument, ALWAYS))
    else:
        yield from ((source, steps) for source in node.inputs)


def _overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def _hull(a: range, b: range) -> range:
    if a and b:
        return range(min(a.start, b.start), max(a.stop, b.stop))
    return a or b or NEVER
