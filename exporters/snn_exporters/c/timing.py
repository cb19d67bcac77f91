"""The steps in which each node must run. A layer with a lag starts late, and one without ends early."""

from collections.abc import Iterator

from snn_deploy import ir
from snn_exporters.c.program import ALWAYS, FOREVER, Pointwise, StepProgram

NEVER = range(0)


def needed_steps(program: StepProgram) -> dict[str, range]:
    """A program without latency has no last step, so that it can follow an endless stream."""
    needed = dict.fromkeys((node.name for node in program.nodes), NEVER)
    for name in (*program.recorded, program.output.name):
        lag = program[name].lag
        needed[name] = range(lag, lag + program.steps if program.latency else FOREVER)
    before = None
    while needed != before:  # a loop reads a later node
        before = dict(needed)
        for node in reversed(program.nodes):
            if isinstance(node, Pointwise) and node.updates and needed[node.name]:
                # A state depends on every earlier step.
                needed[node.name] = _hull(needed[node.name], range(node.lag, needed[node.name].stop))
            for source, steps in _reads(node, needed[node.name]):
                needed[source] = _hull(needed[source], steps)
    return needed


def _reads(node: ir.Node, steps: range) -> Iterator[tuple[str, range]]:
    """Each input of `node`, with the steps of it that the node reads during its own `steps`."""
    if isinstance(node, ir.Delay):
        stop = FOREVER if steps.stop == FOREVER else steps.stop - node.steps
        yield node.inputs[0], range(max(steps.start - node.steps, 0), stop)
    elif isinstance(node, Pointwise):
        if node.cell:
            steps = _overlap(steps, range(node.lag, FOREVER))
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
