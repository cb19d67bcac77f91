"""The functions of a formula as ONNX operators."""

from collections.abc import Sequence

from onnx import TensorProto

from snn_deploy.program import COPY
from snn_exporters.onnx.builder import OnnxBuilder, scalar

COMPARISONS = {"gt": "Greater", "ge": "GreaterOrEqual", "eq": "Equal"}
OPERATORS = {
    name: name.capitalize()
    for name in (
        *("add", "sub", "mul", "div", "neg", "abs", "min", "max", "floor", "ceil", "round", "sign"),
        *("pow", "sqrt", "exp", "log", "sigmoid", "tanh", "erf", "sin", "cos", "atan"),
    )
}


class FunctionBuilder:
    """Formulas hold a comparison as 0 or 1. Its boolean is remembered, which saves `where` an operator."""

    def __init__(self, builder: OnnxBuilder) -> None:
        self._op = builder.op
        self._as_booleans: dict[str, str] = {}

    def apply(self, function: str, operands: Sequence[str]) -> str:
        op, (x, *others) = self._op, operands
        if function == COPY:
            return x
        if function in OPERATORS:
            return op(OPERATORS[function], *operands)
        if function == "where":
            if x in self._as_booleans:
                return op("Where", self._as_booleans[x], *others)
            return op("Where", op("Equal", x, scalar(0)), *reversed(others))
        if function == "trunc":
            return op("Where", op("Less", x, scalar(0)), op("Ceil", x), op("Floor", x))
        holds = op(COMPARISONS[function], *operands)
        number = op("Cast", holds, to=TensorProto.FLOAT)
        self._as_booleans[number] = holds
        return number
