"""The network as the C code runs it. Float and integer networks share this form, and so one emitter."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from snn_deploy import ir
from snn_deploy.ir.bounds import Bounds
from snn_deploy.ir.formula import Formula
from snn_deploy.ir.signals import infer_static

COPY = "copy"  # a function that only a program's formulas have: it gives a value a second name
COMPARISONS = ("gt", "ge", "eq")
FOREVER = 2**31 - 1  # the step counter stops here
ALWAYS = range(FOREVER)

Synapses = ir.Conv | ir.Linear


@dataclass(frozen=True, kw_only=True, eq=False)
class Pointwise(ir.Node):
    """Any per-element node: a neuron, a sum, a scale, a bias.

    The names in its formula begin with that of their original node, so that formulas can be fused. An
    argument that has one of `windows` reads zero outside those steps. A `cell` is a neuron or an
    integrator: it may have states, and it waits, giving zero, until step `lag`.
    """

    formula: Formula
    initial: Mapping[str, np.ndarray] = field(default_factory=dict)
    updates: Mapping[str, str] = field(default_factory=dict)
    windows: Mapping[str, range] = field(default_factory=dict)
    cell: bool = False
    origins: Mapping[str, str] = field(default_factory=dict)  # by result, the module that computes it

    @property
    def varies_in_time(self) -> bool:
        return self.cell or bool(self.windows) or self.formula.per_step

    def sources(self) -> Iterable[tuple[str, str]]:
        """Each argument with the node that it reads."""
        return zip(self.formula.arguments, self.inputs, strict=True)


@dataclass(frozen=True, kw_only=True, eq=False)
class StepProgram:
    """One time step. The first node is the input; the last is a `Pointwise` that fills the caller's buffer.

    Synapses have no bias and average pools only add: a `Pointwise` after them does the rest. `bounds` are
    those of the numbers as they are stored. `recorded` names the nodes of `Graph.spiking`. An `integer`
    program never divides for a mean readout: it sums the steps, and the output's scale takes the factor.
    """

    nodes: tuple[ir.Node, ...]
    bounds: Mapping[str, Bounds]
    recorded: tuple[str, ...]
    steps: int
    readout: ir.Readout
    time_last: bool = False
    head: "StepProgram | None" = None
    integer: bool = False

    def __getitem__(self, name: str) -> ir.Node:
        return self._by_name[name]

    @cached_property
    def _by_name(self) -> dict[str, ir.Node]:
        return {node.name: node for node in self.nodes}

    @property
    def input(self) -> ir.Node:
        return self.nodes[0]

    @property
    def output(self) -> ir.Node:
        return self.nodes[-1]

    @property
    def latency(self) -> int:
        return self.output.lag

    @cached_property
    def static(self) -> frozenset[str]:
        """The nodes that run once a sample. The output is written at every step."""
        return infer_static(self.nodes[:-1])

    @property
    def temporal(self) -> bool:
        return self.input.name not in self.static

    @property
    def number(self) -> np.dtype:
        """The type of sums, states and outputs."""
        return np.dtype(np.int32 if self.integer else np.float32)

    def with_nodes(self, nodes: Iterable[ir.Node]) -> Self:
        return replace(self, nodes=tuple(nodes))


def copy_of(source: ir.Node, name: str, window: range | None = None) -> Pointwise:
    """A node that gives what `source` gives, or zero outside the steps of a `window`."""
    argument = f"{name}:x"
    return Pointwise(
        name=name,
        path=source.path,
        shape=source.shape,
        inputs=(source.name,),
        lag=source.lag,
        formula=Formula(arguments=(argument,), constants={}, instructions=(), result=argument),
        windows={} if window is None else {argument: window},
    )


def by_channel(node: Synapses, values: np.ndarray) -> np.ndarray:
    """One value for each output channel, shaped to broadcast against the node."""
    return values.reshape(-1, *[1] * (len(node.shape) - 1)) if isinstance(node, ir.Conv) else values


def local_name(name: str) -> str:
    """A name in a formula, without its node's prefix."""
    return name.rpartition(":")[2]
