"""What an operation must state, and the table of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import ClassVar, TypeVar, dataclass_transform

import numpy as np
import torch
from torch import Tensor

from snn_deploy.ir.bounds import ANY, Bounds
from snn_deploy.ir.windows import Shape
from snn_deploy.messages.errors import Blocker, Refusal

Parameters = Mapping[str, Tensor]
ANY_NUMBER = range(1, 2**31)


class Signal(StrEnum):
    """What an edge carries."""

    SPIKES = "spikes"  # whole numbers, of which each unit is one spike
    SPIKE_SUM = "spike sum"  # a weighted sum of spike trains
    ANALOG = "analog"


def widest(*signals: Signal) -> Signal:
    return max(signals, key=list(Signal).index, default=Signal.SPIKES)


def spikes_if(incoming: Signal, whole: bool) -> Signal:
    """A maximum or a product of spikes is no longer a sum of them, but a whole number still counts spikes."""
    return Signal.SPIKES if whole and incoming is not Signal.ANALOG else Signal.ANALOG


@dataclass(frozen=True, kw_only=True, eq=False)
class Node:
    """`name` is unique; `path` is the module that the node came from. Passes keep both.

    In a lowered graph the node computes the model's step t at step t + `lag`. The methods are what an
    operation states about itself; `given` is always one item for each input.
    """

    name: str
    path: str
    shape: Shape
    inputs: tuple[str, ...] = ()
    lag: int = 0

    arity: ClassVar[range] = range(1, 2)

    @property
    def words(self) -> str:
        """What it does, to continue its path in a refusal."""
        return f"is a {type(self).__name__} node"

    @property
    def varies_in_time(self) -> bool:
        """Whether a constant input can give different values at different steps."""
        return False

    def arrays(self) -> dict[str, np.ndarray]:
        return {name: value for name, value in vars(self).items() if isinstance(value, np.ndarray)}

    def tensors(self, device: str | torch.device = "cpu") -> dict[str, Tensor]:
        return {
            name: torch.as_tensor(np.require(value, requirements=("C", "W")), device=device)
            for name, value in self.arrays().items()
        }

    def fits(self, given: Sequence[Shape]) -> bool:
        """Whether inputs of these shapes give its shape."""
        return all(shape == self.shape for shape in given)

    def holds(self, name: str, shape: Shape, steps: int) -> bool:
        """Whether its array `name` may have this shape."""
        return True

    def bounds(self, given: Sequence[Bounds]) -> Bounds:
        return ANY

    def gives(self, incoming: Signal, whole: bool) -> Signal:
        """Its signal, from the widest that comes in and from whether its own values are whole numbers."""
        return Signal.ANALOG

    def evaluate(self, parameters: Parameters, given: Sequence[Tensor], first_step: int = 0) -> Tensor:
        """A node without memory, on [steps, batch, ...] from `first_step` on. A static value has one step."""
        raise Refusal("be run", [Blocker(self.path, f"{self.words}, which snn-deploy does not know.")])

    def elementwise_operations(self, given: Sequence[Shape]) -> int:
        """The arithmetic of one step that is not synaptic."""
        return 0

    def dense_operations(self, given: Sequence[Shape]) -> int:
        """What the `paper` convention charges for one step, before any firing rate."""
        return 0

    def describe(self) -> str:
        """Its settings, for `check`."""
        return ""


OPERATIONS: list[type[Node]] = []
"""Every kind of node that the core can run and count. A subclass of one of them is not among them."""

Kind = TypeVar("Kind", bound=Node)


@dataclass_transform(frozen_default=True, kw_only_default=True, eq_default=False)
def operation(kind: type[Kind]) -> type[Kind]:
    """Make a class a frozen node, and an entry of the table."""
    OPERATIONS.append(kind)
    return dataclass(frozen=True, kw_only=True, eq=False)(kind)


def per_element(values: np.ndarray | float, shape: Shape) -> np.ndarray:
    """`values`, which broadcast to `shape`, as float32 with length 1 on each axis they are constant on."""
    array = np.asarray(values)
    array = array.reshape((1,) * (len(shape) - array.ndim) + array.shape)
    for axis in reversed(range(array.ndim)):
        first = array.take([0], axis)
        if array.shape[axis] > 1 and (array == first).all():
            array = first
    return np.array(array, dtype=np.float32)


def broadcasts(shape: Shape, full: Shape) -> bool:
    return len(shape) == len(full) and all(n in (1, m) for n, m in zip(shape, full, strict=True))


def at_steps(values: Tensor, first: int, count: int) -> Tensor:
    """A parameter with a step axis, as [1 or count, 1, ...]. Beyond either end the nearest step serves."""
    if len(values) > 1:
        values = values[torch.arange(first, first + count, device=values.device).clamp(0, len(values) - 1)]
    return values.unsqueeze(1)


def selects(weights: np.ndarray) -> bool:
    """Whether each element takes at most one of the terms along axis 0, and takes it as it is."""
    return bool(np.isin(weights, (0, 1)).all() and (weights.sum(axis=0) <= 1).all())


def by(sizes: Shape) -> str:
    return "x".join(map(str, sizes))
