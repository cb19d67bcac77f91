"""Nodes with per-element state. Before step `lag` each ignores its input, keeps its state and gives zero."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from math import prod

import numpy as np

from snn_deploy.ir.bounds import BINARY, ZERO, Bounds, settled
from snn_deploy.ir.formula import Formula, Instruction, span
from snn_deploy.ir.nodes.base import ANY_NUMBER, Node, Signal, broadcasts, operation, per_element
from snn_deploy.ir.windows import Shape


class Reset(StrEnum):
    """What a neuron carries into the next step, from potential v, spike s and `reset_value` r."""

    TO_VALUE = "to value"  # decay * (r if s else v)
    SUBTRACT = "subtract"  # decay * (v - r s)
    SUBTRACT_NEXT = "subtract next step"  # decay * v - r s
    NONE = "none"  # decay * v


@operation
class Cell(Node):
    """Any neuron whose update is per-element.

    At each step `formula` reads the inputs and the states, and gives the output. Then each state takes the
    value that `updates` names for it. `initial` holds the per-element states before the first step.
    """

    formula: Formula
    initial: Mapping[str, np.ndarray]
    updates: Mapping[str, str]

    arity = ANY_NUMBER
    words = "is a neuron outside the LIF family"
    varies_in_time = True

    @property
    def cell(self) -> "Cell":
        return self

    def arrays(self) -> dict[str, np.ndarray]:
        return {**self.formula.constants, **self.initial}

    def fits(self, given: Sequence[Shape]) -> bool:
        complete = len(given) == len(self.formula.arguments) and self.initial.keys() == self.updates.keys()
        return complete and self.formula.is_sound(self.initial, self.updates.values()) and super().fits(given)

    def holds(self, name: str, shape: Shape, steps: int) -> bool:
        return broadcasts(shape, self.shape if name in self.initial else (steps, *self.shape))

    def all_bounds(self, given: Sequence[Bounds]) -> dict[str, Bounds]:
        """Those of every name in the formula, the states included, at any step."""

        def advance(states: Mapping[str, Bounds]) -> dict[str, Bounds]:
            values = self.formula.bounds(given, states)
            return {state: values[name] for state, name in self.updates.items()}

        initial = {state: Bounds.of(values) for state, values in self.initial.items()}
        return self.formula.bounds(given, settled(initial, advance))

    def bounds(self, given: Sequence[Bounds]) -> Bounds:
        return self.all_bounds(given)[self.formula.result].either(ZERO)

    def gives(self, incoming: Signal, whole: bool) -> Signal:
        return Signal.SPIKES if whole else Signal.ANALOG

    def dense_operations(self, given: Sequence[Shape]) -> int:
        return prod(self.shape)

    def describe(self) -> str:
        sides = {"y": self.formula.result} | {f"{state}'": name for state, name in self.updates.items()}
        starts = [
            f"{state} starts at {span(values)}" for state, values in self.initial.items() if values.any()
        ]
        return "; ".join([*self.formula.equations(sides), *starts])


@dataclass(frozen=True, kw_only=True, eq=False)
class Dynamics(Node):
    """i[t] = synapse_decay i[t-1] + gain x[t], and v[t] = carried[t-1] + i[t]; all per-element.

    Without `synapse_decay`, i[t] = gain x[t]. State starts at zero.
    """

    decay: np.ndarray
    gain: np.ndarray
    synapse_decay: np.ndarray | None = None

    varies_in_time = True

    @cached_property
    def cell(self) -> Cell:
        """The same update as a formula, so that an engine or a writer needs only one rule for neurons.

        The state `potential` is what the last step carried over, after its reset and decay.
        """
        steps, current, updates = [], "x", {}
        if (self.gain != 1).any():
            steps.append(Instruction("gained", "mul", ("x", "gain")))
            current = "gained"
        if self.synapse_decay is not None:
            steps.append(Instruction("kept", "mul", ("current", "synapse_decay")))
            steps.append(Instruction("i", "add", ("kept", current)))
            current = updates["current"] = "i"
        result, rest = self._from_potential()
        steps += [Instruction("v", "add", ("potential", current)), *rest]
        updates["potential"] = "carried"
        read = {name for each in steps for name in each.operands}
        constants = {name: values[None] for name, values in self.arrays().items() if name in read}
        return Cell(
            name=self.name,
            path=self.path,
            shape=self.shape,
            inputs=self.inputs,
            lag=self.lag,
            formula=Formula(arguments=("x",), constants=constants, instructions=tuple(steps), result=result),
            initial=dict.fromkeys(updates, per_element(0, self.shape)),
            updates=updates,
        )

    def _from_potential(self) -> tuple[str, list[Instruction]]:
        """The name of the output, and what leads from v to it and to `carried`."""
        return "v", [Instruction("carried", "mul", ("v", "decay"))]

    def holds(self, name: str, shape: Shape, steps: int) -> bool:
        return broadcasts(shape, self.shape)

    def dense_operations(self, given: Sequence[Shape]) -> int:
        return prod(self.shape)

    def describe(self) -> str:
        parts = [f"decay {span(self.decay)}"]
        if self.synapse_decay is not None:
            parts.append(f"synaptic decay {span(self.synapse_decay)}")
        if (self.gain != 1).any():
            parts.append(f"gain {span(self.gain)}")
        return ", ".join(parts)


@operation
class Integrator(Dynamics):
    """Gives v, and carries decay * v: a leaky readout that never fires."""

    words = "is a leaky integrator"


@operation
class Neuron(Dynamics):
    """Gives a spike where v > threshold (>= if `inclusive`), and carries what `reset` says."""

    threshold: np.ndarray
    inclusive: bool = False
    reset: Reset = Reset.TO_VALUE
    reset_value: np.ndarray

    words = "is a LIF neuron"

    def _from_potential(self) -> tuple[str, list[Instruction]]:
        fire = Instruction("s", "ge" if self.inclusive else "gt", ("v", "threshold"))
        taken = Instruction("taken", "mul", ("s", "reset_value"))
        decayed = Instruction("carried", "mul", ("after", "decay"))
        match self.reset:
            case Reset.TO_VALUE:
                return "s", [fire, Instruction("after", "where", ("s", "reset_value", "v")), decayed]
            case Reset.SUBTRACT:
                return "s", [fire, taken, Instruction("after", "sub", ("v", "taken")), decayed]
            case Reset.SUBTRACT_NEXT:
                leaked = Instruction("leaked", "mul", ("v", "decay"))
                return "s", [fire, taken, leaked, Instruction("carried", "sub", ("leaked", "taken"))]
        return "s", [fire, *super()._from_potential()[1]]

    def bounds(self, given: Sequence[Bounds]) -> Bounds:
        return BINARY

    def gives(self, incoming: Signal, whole: bool) -> Signal:
        return Signal.SPIKES

    def describe(self) -> str:
        value = span(self.reset_value)
        resets = {
            Reset.TO_VALUE: f"reset to {value}",
            Reset.SUBTRACT: f"subtracts {value}",
            Reset.SUBTRACT_NEXT: f"subtracts {value} a step later",
            Reset.NONE: "no reset",
        }
        firing = f"fires {'from' if self.inclusive else 'above'} {span(self.threshold)}"
        return f"{super().describe()}, {firing}, {resets[self.reset]}"


Stateful = Dynamics | Cell
