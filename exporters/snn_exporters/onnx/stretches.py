"""Divides the step among the Scans of a whole sample.

A Scan runs all its layers at each of its steps, but a layer is needed for only about T of them. Behind many
shifts that look ahead, one Scan would spend most of its time filling and draining the pipeline.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from snn_deploy import ir
from snn_deploy.program import Program, Statement

LONGEST = 2  # times T: a Scan takes no further layers that would make it longer


class Stretch(NamedTuple):
    """Consecutive statements, and steps that cover those of each."""

    statements: list[Statement]
    steps: range

    @property
    def reads(self) -> list[str]:
        """The nodes outside it that it reads."""
        own = {each.node.name for each in self.statements}
        read = (name for each in self.statements for name in each.node.inputs)
        return [name for name in dict.fromkeys(read) if name not in own]


def stretches_of(program: Program, statements: Sequence[Statement]) -> list[Stretch]:
    if program.collect.steps.stop <= LONGEST * program.steps:
        return [Stretch(list(statements), range(program.collect.steps.stop))]
    found = [Stretch([], range(0))]
    for part in _inseparable(statements):
        last, own = found[-1], _hull([_steps_run(each) for each in part])
        joined = _hull([last.steps, own])
        if last.steps and len(joined) > max(LONGEST * program.steps, len(last.steps)):
            found.append(Stretch(part, own))
        else:
            last.statements.extend(part)
            found[-1] = last._replace(steps=joined)
    return found


def _inseparable(statements: Sequence[Statement]) -> Iterator[list[Statement]]:
    """One statement at a time, or all from a delay to the later node that it reads."""
    places = {each.node.name: place for place, each in enumerate(statements)}
    first = last = 0
    for place, each in enumerate(statements):
        last = max(last, place, *(places.get(name, 0) for name in each.node.inputs))
        if place == last:
            yield list(statements[first : last + 1])
            first = last + 1


def _steps_run(statement: Statement) -> range:
    """A delay's line must be filled before it is read."""
    node, _, steps = statement
    if steps and isinstance(node, ir.Delay):
        return range(max(steps.start - node.steps, 0), steps.stop)
    return steps


def _hull(ranges: Sequence[range]) -> range:
    used = [steps for steps in ranges if steps] or [range(0)]
    return range(min(steps.start for steps in used), max(steps.stop for steps in used))
