"""Interval arithmetic that bounds the integers, from the float program and the step sizes alone.

The bounds do not depend on the integer program, so a fault in that program breaks them. An interval is a
tensor [2, batch, *shape] of the least and the greatest value; an exact value has length 1 on that axis.
"""

from collections.abc import Mapping
from itertools import product

import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.ir.functions import FUNCTIONS
from snn_exporters.c.engine import ProgramEngine
from snn_exporters.c.fixed.formats import QuantisationRecord, RoundingBound
from snn_exporters.c.program import Pointwise, StepProgram, Synapses


class DoubleEngine(ProgramEngine):
    """The float program in double precision."""

    dtype = torch.float64

    def parameters(self, node: ir.Node) -> dict[str, Tensor]:
        return {name: values.double() for name, values in super().parameters(node).items()}


class IntervalEngine(DoubleEngine):
    """The float program on intervals, which grow wherever `record` says that the integers round."""

    def __init__(self, program: StepProgram, record: QuantisationRecord) -> None:
        super().__init__(program)
        self._record = record

    def read(self, node: ir.Node, index: int, value: Tensor) -> Tensor:
        return rescaled(value, self._record.reads.get((node.name, index), RoundingBound()))

    def apply(self, node: Pointwise, result: str, function: str, operands: list[Tensor]) -> Tensor:
        bound = self._record.results[result]
        if FUNCTIONS[function].jumps:  # the operands are rounded, and the result is exact
            return _interval(function, [_widened(x, bound) for x in operands])
        return _widened(_interval(function, operands), bound)

    def evaluate(self, node: ir.Node, parameters: Mapping[str, Tensor], inputs: list[Tensor]) -> Tensor:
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


def rescaled(x: Tensor, bound: RoundingBound) -> Tensor:
    """The interval after a change of scale, which leaves zero exact."""
    return _widened(x, bound).where((x != 0).any(0, keepdim=True), 0)


def _widened(x: Tensor, bound: RoundingBound) -> Tensor:
    return torch.cat(
        [x[:1].clamp(max=bound.limit) - bound.error, x[-1:].clamp(min=-bound.limit) + bound.error]
    )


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
