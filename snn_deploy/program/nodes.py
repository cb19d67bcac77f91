"""The two kinds of node that only a program has, and the functions of its formulas."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeGuard

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.ir.nodes import Parameters
from snn_deploy.ir.nodes.base import broadcasts
from snn_deploy.program.tables import TABLES

FOREVER = 2**31 - 1  # the clock stops here
ALWAYS = range(FOREVER)

Synapses = ir.Conv | ir.Linear


def _scaled(x: Tensor, factor: Tensor, shift: Tensor) -> Tensor:
    return (x * factor + (1 << shift) // 2) >> shift


def _look_up(name: str) -> ir.Function:
    entries = torch.tensor(TABLES[name], dtype=torch.int64)
    return ir.Function(1, f"{name}[{{}}]", lambda index: entries[index])


COPY = "copy"  # gives a value a second name
ADDED_FUNCTIONS = {
    COPY: ir.Function(1, "{}", lambda x: x),
    # The rest are for integers alone.
    "and": ir.Function(2, "({} & {})", torch.bitwise_and),
    "shift": ir.Function(2, "({} >> {})", torch.bitwise_right_shift),
    "clamp": ir.Function(3, "clamp({}, {}, {})", torch.clamp),
    "scale": ir.Function(3, "round({} * {} / 2^{})", _scaled),  # halves go up; the product takes 64 bits
    "scale_clamp": ir.Function(3, "saturate(round({} * {} / 2^{}))", _scaled),  # at the width of a state
    **{name: _look_up(name) for name in TABLES},
}


def function_named(name: str) -> ir.Function | None:
    return ADDED_FUNCTIONS.get(name) or ir.FUNCTIONS.get(name)


@dataclass(frozen=True, kw_only=True, eq=False)
class Pointwise(ir.Node):
    """Any per-element node: a neuron, a sum, a scale, a bias.

    Its formula reads the inputs and the states, which start at `initial` and then take their `updates`. An
    argument that has one of `windows` reads zero outside those steps. A constant that differs by step has
    its first row at step `origin`, and beyond either end the nearest row serves. A `cell` is a neuron or an
    integrator, and first runs at `origin`.

    The names in a formula begin with that of their original node, so that formulas can be fused.
    """

    formula: ir.Formula
    initial: Mapping[str, np.ndarray] = field(default_factory=dict)
    updates: Mapping[str, str] = field(default_factory=dict)
    windows: Mapping[str, range] = field(default_factory=dict)
    origin: int = 0
    cell: bool = False
    paths: Mapping[str, str] = field(default_factory=dict)  # by result, the module that computes it

    arity = range(2**31)

    @property
    def varies_in_time(self) -> bool:
        return self.cell or bool(self.windows) or self.formula.per_step

    def sources(self) -> Iterable[tuple[str, str]]:
        """Each argument with the node that it reads."""
        return zip(self.formula.arguments, self.inputs, strict=True)

    def arrays(self) -> dict[str, np.ndarray]:
        return {**self.formula.constants, **self.initial}

    def fits(self, given: Sequence[ir.Shape]) -> bool:
        formula = self.formula
        complete = len(given) == len(formula.arguments) and self.initial.keys() == self.updates.keys()
        sound = formula.is_sound(self.initial, self.updates.values(), function_named)
        return complete and sound and super().fits(given)

    def holds(self, name: str, shape: ir.Shape, steps: int) -> bool:
        return broadcasts(shape if name in self.initial else shape[1:], self.shape)


@dataclass(frozen=True, kw_only=True, eq=False)
class Collect(ir.Node):
    """The readout: the mean, the sum, the last or all of what its input gave in `steps`.

    All the steps stand on a new first axis, or a last one if `time_last`.
    """

    how: ir.Readout
    steps: range
    time_last: bool = False

    varies_in_time = True

    def fits(self, given: Sequence[ir.Shape]) -> bool:
        [shape], count = given, len(self.steps)
        if self.how is not ir.Readout.STEPS:
            return self.shape == shape
        return self.shape == ((*shape, count) if self.time_last else (count, *shape))

    def evaluate(self, parameters: Parameters, given: Sequence[Tensor], first_step: int = 0) -> Tensor:
        """From [1, steps, batch, ...]."""
        result = self.how.over_time(given[0].movedim(1, 0))
        return result.movedim(0, -1 if self.time_last else 2) if self.how is ir.Readout.STEPS else result


def is_copy(node: ir.Node) -> TypeGuard[Pointwise]:
    """Whether it gives its one input as it is, perhaps within a window."""
    if not isinstance(node, Pointwise) or node.cell:
        return False
    return node.formula.arguments == (node.formula.result,) and not node.formula.instructions


def copy_of(source: ir.Node, name: str, window: range | None = None) -> Pointwise:
    """A node that gives what `source` gives, or zero outside the steps of a `window`."""
    argument = f"{name}:x"
    return Pointwise(
        name=name,
        path=source.path,
        shape=source.shape,
        inputs=(source.name,),
        formula=ir.Formula(arguments=(argument,), constants={}, instructions=(), result=argument),
        windows={} if window is None else {argument: window},
        origin=source.origin if isinstance(source, Pointwise) else source.lag,
    )


def in_place_of(node: ir.Node, formula: ir.Formula, cell: ir.Cell | None = None) -> Pointwise:
    """`formula` on the inputs of `node`, with the states of `cell`. Its names get the node's before them."""

    def own(name: str) -> str:
        return f"{node.name}:{name}"

    instructions = [
        ir.Instruction(own(result), function, tuple(map(own, operands)))
        for result, function, operands in formula.instructions
    ]
    return Pointwise(
        name=node.name,
        path=node.path,
        shape=node.shape,
        inputs=node.inputs,
        formula=ir.Formula(
            arguments=tuple(map(own, formula.arguments)),
            constants={own(name): values for name, values in formula.constants.items()},
            instructions=tuple(instructions),
            result=own(formula.result),
        ),
        initial={own(name): values for name, values in cell.initial.items()} if cell else {},
        updates={own(name): own(value) for name, value in cell.updates.items()} if cell else {},
        origin=node.lag,
        cell=cell is not None,
        paths={each.result: node.path for each in instructions},
    )


def local_name(name: str) -> str:
    """A name in a formula, without its node's prefix."""
    return name.rpartition(":")[2]


def by_channel(node: Synapses, values: np.ndarray) -> np.ndarray:
    """One value for each output channel, shaped to broadcast against the node."""
    return values.reshape(-1, *[1] * (len(node.shape) - 1)) if isinstance(node, ir.Conv) else values
