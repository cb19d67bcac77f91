"""The interpreter's two other kinds of number: the integers themselves, and intervals that bound them."""

from collections import Counter
from itertools import product

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.integers.programs.formats import QuantisationRecord, RoundingBound
from snn_deploy.ir.functions import FUNCTIONS
from snn_deploy.ir.nodes import Parameters
from snn_deploy.program import Collect, Domain, Pointwise, Program, Synapses
from snn_deploy.program.nodes import ADDED_FUNCTIONS

EXACT_IN_FLOAT32 = 2**24


class Integers(Domain):
    """What a printed program must equal bit for bit. `saturations` counts the clamped values by layer."""

    def __init__(self, program: Program, record: QuantisationRecord) -> None:
        super().__init__(torch.int64)
        assert program.widths
        self._bounds, self._formats = program.bounds, record.formats
        self._state_range = program.widths.state_range
        self.saturations: Counter[str] = Counter()

    def enter(self, node: ir.Node, values: np.ndarray) -> Tensor:
        return torch.from_numpy(self._formats[node.name].encode(values))[None]

    def parameters(self, node: ir.Node) -> dict[str, Tensor]:
        if isinstance(node, Synapses):
            return {"weight": node.tensors()["weight"].to(self._exact_float_type(node))}
        return node.tensors()

    def apply(self, node: Pointwise, result: str, function: str, operands: list[Tensor]) -> Tensor:
        if function == "clamp":
            return self._saturated(node, operands[0], int(operands[1]), int(operands[2]))
        value = (ADDED_FUNCTIONS.get(function) or FUNCTIONS[function]).evaluate(*operands)
        return self._saturated(node, value, *self._state_range) if function == "scale_clamp" else value

    def evaluate(self, node: ir.Node, parameters: Parameters, inputs: list[Tensor]) -> Tensor:
        if isinstance(node, Collect):
            return node.evaluate(parameters, inputs)
        return node.evaluate(parameters, [x.to(self._exact_float_type(node)) for x in inputs]).long()

    def _exact_float_type(self, node: ir.Node) -> torch.dtype:
        """A float type that holds every partial sum exactly; torch has no integer convolution."""
        bounds = [self._bounds[name] for name in (node.name, *node.inputs)]
        small = all(max(-each.low, each.high) <= EXACT_IN_FLOAT32 for each in bounds)
        return torch.float32 if small else torch.float64

    def _saturated(self, node: Pointwise, x: Tensor, low: int, high: int) -> Tensor:
        least, most = x.aminmax()
        if low <= least and most <= high:
            return x
        self.saturations[node.path] += int(((x < low) | (x > high)).sum())
        return x.clamp(low, high)


class Intervals(Domain):
    """For the float program: intervals, which grow wherever `record` says that the integers round.

    They follow from the step sizes alone, and not from the integer program, so a fault in that breaks them.
    An interval has the least and the greatest value on its first axis; an exact value has length 1 there.
    """

    def __init__(self, record: QuantisationRecord) -> None:
        super().__init__(torch.float64)
        self._record = record

    def enter(self, node: ir.Node, values: np.ndarray) -> Tensor:
        return _rescaled(super().enter(node, values), self._record.formats[node.name].rounding)

    def read(self, node: ir.Node, index: int, value: Tensor) -> Tensor:
        return _rescaled(value, self._record.reads.get((node.name, index), RoundingBound()))

    def apply(self, node: Pointwise, result: str, function: str, operands: list[Tensor]) -> Tensor:
        bound = self._record.results[result]
        if FUNCTIONS[function].jumps:  # the operands are rounded, and the result is exact
            return _interval(function, [_widened(x, bound) for x in operands])
        if function == "log":  # what was rounded to zero counts as one step
            operands = [_widened(operands[0], bound).clamp(min=torch.finfo(self.dtype).tiny)]
        return _widened(_interval(function, operands), bound)

    def evaluate(self, node: ir.Node, parameters: Parameters, inputs: list[Tensor]) -> Tensor:
        if not isinstance(node, Synapses | ir.MatMul):
            return node.evaluate(parameters, inputs)  # all others are monotonic
        x, spread = _centred(inputs[0])
        if isinstance(node, ir.MatMul):
            weight, error = _centred(inputs[1])
        else:
            weight, error = parameters["weight"], torch.tensor(self._record.weights[node.name].errors)

        def multiplied(a: Tensor, b: Tensor) -> Tensor:
            return a @ b if isinstance(node, ir.MatMul) else node.evaluate({"weight": b}, [a])

        centre = multiplied(x, weight)
        radius = multiplied(spread, weight.abs()) + multiplied(x.abs() + spread, error)
        return torch.cat([centre - radius, centre + radius])


def _rescaled(x: Tensor, bound: RoundingBound) -> Tensor:
    """The interval after a change of scale, which leaves zero exact."""
    return _widened(x, bound).where((x != 0).any(0, keepdim=True), 0)


def _widened(x: Tensor, bound: RoundingBound) -> Tensor:
    limit, error = (
        torch.as_tensor(np.asarray(bound.limit, float)),
        torch.as_tensor(np.asarray(bound.error, float)),
    )
    low, high = torch.minimum(x[:1], limit), torch.maximum(x[-1:], -limit)
    if bound.relative:
        low, high = low - bound.relative * low.abs(), high + bound.relative * high.abs()
    return torch.cat([low - error, high + error])


def _centred(x: Tensor) -> tuple[Tensor, Tensor]:
    """An interval's centre and radius."""
    return (x[:1] + x[-1:]) / 2, (x[-1:] - x[:1]) / 2


def _interval(function: str, operands: list[Tensor]) -> Tensor:
    evaluate = FUNCTIONS[function].evaluate
    ends = [(x[:1], x[-1:]) for x in operands]
    if function == "eq":
        (a_low, a_high), (b_low, b_high) = ends
        surely = (a_low == b_high) & (a_high == b_low)
        possibly = (a_low <= b_high) & (b_low <= a_high)
        return torch.cat([surely, possibly]).double()
    corners = [evaluate(*corner) for corner in product(*ends)]
    if function == "abs":  # its least value is nearest to zero, which need not be at an end
        corners.append(evaluate(torch.zeros_like(ends[0][0]).clamp(*ends[0])))
    return torch.cat(list(torch.stack(corners).aminmax(dim=0)))
