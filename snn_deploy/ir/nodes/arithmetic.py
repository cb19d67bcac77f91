"""Per-element operations without memory."""

from collections.abc import Sequence
from functools import reduce
from math import prod

import numpy as np
import torch
from torch import Tensor

from snn_deploy.ir.bounds import Bounds
from snn_deploy.ir.formula import Formula
from snn_deploy.ir.functions import FUNCTIONS
from snn_deploy.ir.nodes.base import (
    ANY_NUMBER,
    Node,
    Parameters,
    Signal,
    at_steps,
    broadcasts,
    operation,
    selects,
    spikes_if,
    widest,
)
from snn_deploy.ir.windows import Shape


@operation
class Affine(Node):
    """y = scale[t] x + offset[t]. Both are per-element, behind a step axis of length 1 or T."""

    scale: np.ndarray
    offset: np.ndarray
    batch_norm: bool = False

    words = "scales its input"

    @property
    def per_step(self) -> bool:
        return len(self.scale) > 1 or len(self.offset) > 1

    @property
    def varies_in_time(self) -> bool:
        return self.per_step

    @property
    def formula(self) -> Formula:
        scaling = [("mul", "scale", self.scale)] if (self.scale != 1).any() else []
        return Formula.in_turn(*scaling, *([("add", "offset", self.offset)] if self.offset.any() else []))

    def holds(self, name: str, shape: Shape, steps: int) -> bool:
        return broadcasts(shape, (steps, *self.shape))

    def bounds(self, given: Sequence[Bounds]) -> Bounds:
        return given[0].times(Bounds.of(self.scale)).plus(Bounds.of(self.offset))

    def gives(self, incoming: Signal, whole: bool) -> Signal:
        if self.offset.any():
            return Signal.ANALOG
        return incoming if selects(self.scale[None]) else widest(incoming, Signal.SPIKE_SUM)

    def evaluate(self, parameters: Parameters, given: Sequence[Tensor], first_step: int = 0) -> Tensor:
        [x], first = given, first_step - self.lag
        scale, offset = (at_steps(parameters[name], first, len(x)) for name in ("scale", "offset"))
        return torch.addcmul(offset, x, scale)

    def elementwise_operations(self, given: Sequence[Shape]) -> int:
        return prod(self.shape)

    def dense_operations(self, given: Sequence[Shape]) -> int:
        return 2 * prod(self.shape) if self.batch_norm else 0

    def describe(self) -> str:
        return "differs by step" if self.per_step else ""


@operation
class Add(Node):
    """The sum of two or more inputs of one shape."""

    arity = ANY_NUMBER
    words = "adds signals"

    @property
    def formula(self) -> Formula:
        return Formula.combining("add", len(self.inputs))

    def bounds(self, given: Sequence[Bounds]) -> Bounds:
        return reduce(Bounds.plus, given)

    def gives(self, incoming: Signal, whole: bool) -> Signal:
        return widest(incoming, Signal.SPIKE_SUM)

    def evaluate(self, parameters: Parameters, given: Sequence[Tensor], first_step: int = 0) -> Tensor:
        return reduce(torch.add, given)

    def elementwise_operations(self, given: Sequence[Shape]) -> int:
        return prod(self.shape) * (len(given) - 1)


@operation
class Product(Node):
    """The element-wise product of two inputs of one shape."""

    arity = range(2, 3)
    words = "multiplies two signals"

    @property
    def formula(self) -> Formula:
        return Formula.combining("mul", 2)

    def bounds(self, given: Sequence[Bounds]) -> Bounds:
        return given[0].times(given[1])

    def gives(self, incoming: Signal, whole: bool) -> Signal:
        return spikes_if(incoming, whole)

    def evaluate(self, parameters: Parameters, given: Sequence[Tensor], first_step: int = 0) -> Tensor:
        return given[0] * given[1]

    def elementwise_operations(self, given: Sequence[Shape]) -> int:
        return prod(self.shape)


@operation
class Elementwise(Node):
    """Any per-element function of inputs of one shape.

    One that jumps on a value that was rounded on its way is a `Cell` without states, so that it is recorded.
    """

    formula: Formula

    arity = ANY_NUMBER

    @property
    def words(self) -> str:
        return f"computes {self.describe()}"

    @property
    def varies_in_time(self) -> bool:
        return self.formula.per_step

    def arrays(self) -> dict[str, np.ndarray]:
        return dict(self.formula.constants)

    def fits(self, given: Sequence[Shape]) -> bool:
        return (
            len(given) == len(self.formula.arguments)
            and self.formula.is_sound((), ())
            and super().fits(given)
        )

    def holds(self, name: str, shape: Shape, steps: int) -> bool:
        return broadcasts(shape, (steps, *self.shape))

    def bounds(self, given: Sequence[Bounds]) -> Bounds:
        return self.formula.bounds(given, {})[self.formula.result]

    def gives(self, incoming: Signal, whole: bool) -> Signal:
        return Signal.SPIKES if whole else Signal.ANALOG

    def evaluate(self, parameters: Parameters, given: Sequence[Tensor], first_step: int = 0) -> Tensor:
        formula, steps = self.formula, max(map(len, given))
        known = {name: at_steps(values, first_step - self.lag, steps) for name, values in parameters.items()}
        known |= dict(zip(formula.arguments, given, strict=True))
        values = formula.run(known, lambda function, operands: FUNCTIONS[function].evaluate(*operands))
        return values[formula.result].expand(steps, given[0].shape[1], *self.shape)

    def elementwise_operations(self, given: Sequence[Shape]) -> int:
        return prod(self.shape) * len(self.formula.instructions)

    def describe(self) -> str:
        return "; ".join(self.formula.equations({"y": self.formula.result}))
