"""The reference engine of integer programs, which the C code must equal bit for bit."""

from collections import Counter
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from snn_deploy import ir
from snn_exporters.c.engine import ProgramEngine
from snn_exporters.c.fixed.formats import STATE_MAX, STATE_MIN
from snn_exporters.c.program import Pointwise, StepProgram

EXACT_IN_FLOAT32 = 2**24


def _scaled(x: Tensor, factor: Tensor, shift: Tensor) -> Tensor:
    return (x * factor + (1 << shift) // 2) >> shift


INTEGER_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "and": torch.bitwise_and,
    "shift": torch.bitwise_right_shift,
    "scale": _scaled,
}


class IntegerEngine(ProgramEngine):
    """`saturations` counts, by layer, the values that were clamped."""

    dtype = torch.int64

    def __init__(self, program: StepProgram) -> None:
        super().__init__(program)
        self.saturations: Counter[str] = Counter()

    def parameters(self, node: ir.Node) -> dict[str, Tensor]:
        parameters = super().parameters(node)
        if "weight" in parameters and not isinstance(node, Pointwise):
            return {"weight": parameters["weight"].to(self._exact_float_type(node))}
        return parameters

    def apply(self, node: Pointwise, result: str, function: str, operands: list[Tensor]) -> Tensor:
        if function == "clamp":
            return self._saturated(node, operands[0], int(operands[1]), int(operands[2]))
        if function == "scale_clamp":
            return self._saturated(node, _scaled(*operands), STATE_MIN, STATE_MAX)
        if function in INTEGER_FUNCTIONS:
            return INTEGER_FUNCTIONS[function](*operands)
        return super().apply(node, result, function, operands)

    def evaluate(self, node: ir.Node, parameters: Mapping[str, Tensor], inputs: list[Tensor]) -> Tensor:
        return node.evaluate(parameters, [x.to(self._exact_float_type(node)) for x in inputs]).long()

    def _exact_float_type(self, node: ir.Node) -> torch.dtype:
        """A float type that holds every partial sum exactly; torch has no integer convolution."""
        bounds = [self.program.bounds[name] for name in (node.name, *node.inputs)]
        small = all(max(-each.low, each.high) <= EXACT_IN_FLOAT32 for each in bounds)
        return torch.float32 if small else torch.float64

    def _saturated(self, node: Pointwise, x: Tensor, low: int, high: int) -> Tensor:
        least, most = x.aminmax()
        if low <= least and most <= high:
            return x
        self.saturations[node.path] += int(((x < low) | (x > high)).sum())
        return x.clamp(low, high)
