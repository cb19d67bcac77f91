"""The lowered network, which a back end prints and the interpreter runs, and the check of its validity."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from snn_deploy import ir
from snn_deploy.ir.signals import infer_static
from snn_deploy.ir.validity import faults_of
from snn_deploy.messages.errors import VerificationError
from snn_deploy.program.nodes import ALWAYS, Collect, Pointwise, Synapses
from snn_deploy.program.schedule import is_read_early, needed_steps
from snn_deploy.program.widths import WORD, Widths, largest_in

KINDS = (
    *(ir.Input, Pointwise, ir.Delay, Collect),
    *(ir.Conv, ir.Linear, ir.MatMul, ir.MaxPool, ir.AvgPool, ir.Reshape, ir.Gather),
    *(ir.Reduce, ir.Softmax, ir.Normalise),
)


class Phase(StrEnum):
    ONCE = "once"  # it gives the same at every step of a sample, so it need run only at the first
    STEP = "step"
    END = "end"  # after a sample's last step


class Statement(NamedTuple):
    """`node` must run in each of `steps`. In any other nothing reads it, and its states stay as they are."""

    node: ir.Node
    phase: Phase
    steps: range


@dataclass(frozen=True, kw_only=True, eq=False)
class Program:
    """A network as a clock runs it: a node reads the present step of its inputs, and only a `Delay` the past.

    The `nodes` are the input, the work of a step, the `output` of a step, a `Collect` of those outputs, and
    any work on that. All state is in the delays, which start at zero, and in the `initial` of a `Pointwise`.

    `bounds` hold for each node's values, whatever the input. `recorded` gives the steps in which each node of
    `Graph.spiking` computes the model's own. With `widths` it is in integers, and else in float32. In
    integers `bounds` also has every name in a formula, and those of a sum hold for any part of its terms.
    """

    nodes: tuple[ir.Node, ...]
    bounds: Mapping[str, ir.Bounds]
    recorded: Mapping[str, range]
    widths: Widths | None = None

    def __post_init__(self) -> None:
        for node, fault in _faults(self):
            raise VerificationError(f"the lowered program is not valid: layer {node.path} {fault}")

    def __getitem__(self, name: str) -> ir.Node:
        return self._by_name[name]

    @cached_property
    def _by_name(self) -> dict[str, ir.Node]:
        return {node.name: node for node in self.nodes}

    @property
    def input(self) -> ir.Node:
        return self.nodes[0]

    @cached_property
    def collect(self) -> Collect:
        return next(node for node in self.nodes if isinstance(node, Collect))

    @property
    def output(self) -> ir.Node:
        """Of one step. It is a `Pointwise` of its own, so that it can be written to the caller's memory."""
        return self[self.collect.inputs[0]]

    @property
    def result(self) -> ir.Node:
        """What the model returns for a sample: `collect`, or else a `Pointwise` of its own too."""
        return self.nodes[-1]

    @property
    def steps(self) -> int:
        """The model's T."""
        return len(self.collect.steps)

    @property
    def latency(self) -> int:
        return self.collect.steps.start

    @property
    def temporal(self) -> bool:
        return self.input.varies_in_time

    @property
    def integer(self) -> bool:
        return self.widths is not None

    @cached_property
    def statements(self) -> dict[str, Statement]:
        """By name, in running order. Without latency their steps have no end, so a stream may go on."""
        count = self.nodes.index(self.collect)
        stepped, last = self.nodes[:count], self.nodes[count:]
        needed = needed_steps(stepped, {**self.recorded, self.output.name: self.collect.steps}, self.latency)
        once = infer_static(stepped[:-1])  # the output is given at every step
        statements = [
            Statement(n, Phase.ONCE if n.name in once else Phase.STEP, needed[n.name]) for n in stepped
        ]
        statements += [Statement(node, Phase.END, ALWAYS) for node in last]
        return {each.node.name: each for each in statements}

    @cached_property
    def delay_lines(self) -> dict[str, int]:
        """By node, how many of its past steps must be kept: the delays of one node can share a line."""
        delays = sorted((node for node in self.nodes if isinstance(node, ir.Delay)), key=lambda n: n.steps)
        return {delay.inputs[0]: delay.steps for delay in delays}

    def during(self, *phases: Phase) -> list[Statement]:
        return [each for each in self.statements.values() if each.phase in phases]

    def with_nodes(self, nodes: Iterable[ir.Node], bounds: Mapping[str, ir.Bounds] | None = None) -> Self:
        """`bounds` are those of the nodes that are new."""
        return replace(self, nodes=tuple(nodes), bounds={**self.bounds, **(bounds or {})})


def _faults(program: Program) -> Iterator[tuple[ir.Node, str]]:
    """Each check relies on those before it."""
    yield from _faults_of_order(program)
    for node in program.nodes:
        given = [program[name].shape for name in node.inputs]
        yield from ((node, fault) for fault in faults_of(node, given, program.steps))
        if not isinstance(node, KINDS) or node.lag:
            yield node, "was not lowered"
        elif node.name not in program.bounds:
            yield node, "has no bounds"
        elif program.integer:
            yield from ((node, fault) for fault in _faults_in_integers(program, node))
    for node, phase, steps in program.statements.values():
        if phase is Phase.END and node is not program.collect and node.varies_in_time:
            yield node, "depends on the step, but runs after the last"
        if isinstance(node, Pointwise) and is_read_early(node, steps):
            yield node, f"is read at step {steps.start}, but starts at step {node.origin}"


def _faults_of_order(program: Program) -> Iterator[tuple[ir.Node, str]]:
    nodes = program.nodes
    places = [place for place, node in enumerate(nodes) if isinstance(node, Collect)]
    if len(places) != 1 or not isinstance(program.input, ir.Input):
        yield program.input, "must be the input, and one Collect must follow"
    [place] = places
    output = nodes[place - 1]
    if program.collect.inputs != (output.name,) or not isinstance(output, Pointwise):
        yield program.collect, "must read a Pointwise that stands just before it"
    for part in (nodes[:place], nodes[place:]):  # nothing but the Collect crosses from one to the other
        names, earlier = {node.name for node in part}, set[str]()
        for node in part:
            if program[node.name] is not node:
                yield node, f"shares its name, {node.name}"
            visible = names if isinstance(node, ir.Delay) else earlier
            if node is not program.collect and not visible.issuperset(node.inputs):
                yield node, "reads a node that does not come before it in its phase"
            earlier.add(node.name)


def _faults_in_integers(program: Program, node: ir.Node) -> Iterator[str]:
    low, high, whole = program.bounds[node.name]
    if not whole or max(-low, high) > largest_in(WORD):
        yield f"gives values that {WORD} bits cannot hold"
    if isinstance(node, Pointwise | Synapses):
        if any(not np.issubdtype(values.dtype, np.integer) for values in node.arrays().values()):
            yield "has constants that are no integers"
    elif isinstance(node, ir.AvgPool) and (node.divisor != 1).any():
        yield "divides its sums"
    elif isinstance(node, Collect) and node.how is ir.Readout.MEAN:
        yield "takes a mean, where integers take the sum"
