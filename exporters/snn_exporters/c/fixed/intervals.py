"""Where the integers can lie, worked out from the float program and the step sizes alone.

A value here is [2, batch, *shape]: its least and its greatest.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.ir.functions import FUNCTIONS
from snn_exporters.c.engine import Engine
from snn_exporters.c.fixed.formats import Grain, Ledger
from snn_exporters.c.program import Pointwise, Program, Synapses


class ExactEngine(Engine):
    """The float program in double precision."""

    dtype = torch.float64

    def parameters(self, node: ir.Node) -> dict[str, Tensor]:
        return {name: values.double() for name, values in super().parameters(node).items()}


class IntervalEngine(ExactEngine):
    def __init__(self, program: Program, ledger: Ledger) -> None:
        super().__init__(program)
        self._ledger = ledger

    def read(self, node: ir.Node, index: int, value: Tensor) -> Tensor:
        return widened(value, self._ledger.reads.get((node.name, index), Grain()))

    def apply(self, node: Pointwise, result: str, function: str, operands: list[Tensor]) -> Tensor:
        grain = self._ledger.results[result]
        if FUNCTIONS[function].jumps:
            return _interval(function, [_loosened(x, grain) for x in operands])
        return _loosened(_interval(function, operands), grain)

    def evaluate(self, node: ir.Node, parameters: Mapping[str, Tensor], inputs: list[Tensor]) -> Tensor:
        if not isinstance(node, Synapses | ir.MatMul):
            return node.evaluate(parameters, inputs)  # all others are monotonic
        x, spread = _centred(inputs[0])
        if isinstance(node, ir.MatMul):
            weight, error = _centred(inputs[1])
        else:
            weight, error = parameters["weight"], torch.tensor(self._ledger.weights[node.name].errors)

        def product(a: Tensor, b: Tensor) -> Tensor:
            return a @ b if isinstance(node, ir.MatMul) else node.evaluate({"weight": b}, [a])

        centre, radius = product(x, weight), product(spread, weight.abs()) + product(x.abs() + spread, error)
        return torch.cat([centre - radius, centre + radius])


def widened(x: Tensor, grain: Grain) -> Tensor:
    """After a change of scale, which leaves zero exact."""
    return _loosened(x, grain).where((x != 0).any(0, keepdim=True), 0)


def _loosened(x: Tensor, grain: Grain) -> Tensor:
    return torch.cat(
        [x[:1].clamp(max=grain.reach) - grain.slack, x[-1:].clamp(min=-grain.reach) + grain.slack]
    )


def _centred(x: Tensor) -> tuple[Tensor, Tensor]:
    return (x[:1] + x[-1:]) / 2, (x[-1:] - x[:1]) / 2


def _interval(function: str, operands: list[Tensor]) -> Tensor:
    evaluate = FUNCTIONS[function].evaluate
    ends = [(x[:1], x[-1:]) for x in operands]
    if function == "eq":
        (a, b), (c, d) = ends
        return torch.cat([(a == d) & (b == c), (a <= d) & (c <= b)]).double()
    if function == "where":
        corners = [
            evaluate(condition, operands[1][end, None], operands[2][end, None])
            for condition in ends[0]
            for end in (0, -1)
        ]
    elif len(ends) == 2:
        corners = [evaluate(a, b) for a in ends[0] for b in ends[1]]
    else:
        corners = [evaluate(a) for a in ends[0]]
    if function == "abs":
        corners.append(evaluate(torch.zeros_like(ends[0][0]).clamp(*ends[0])))
    return torch.cat(list(torch.stack(corners).aminmax(dim=0)))
