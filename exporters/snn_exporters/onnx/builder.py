"""Collects ONNX operators and constants under unique names."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from snn_deploy import ir

INPUT, OUTPUT, BATCH = "input", "output", "batch"


class OnnxBuilder:
    """Constants all go to the outermost graph, where the body of a Scan can see them."""

    def __init__(self) -> None:
        self.names = ir.Names([INPUT, OUTPUT])
        self.scope = "model"
        self.constants: list[onnx.TensorProto] = []
        self._operators: list[onnx.NodeProto] = []

    def op(self, kind: str, *inputs: str | np.ndarray, name: str | None = None, **attributes: Any) -> str:
        """Add an operator with one output, and give that output's name."""
        name = name or self.fresh(kind)
        sources = [given if isinstance(given, str) else self.constant(given) for given in inputs]
        self.add(helper.make_node(kind, sources, [name], name=name, **attributes))
        return name

    def add(self, operator: onnx.NodeProto) -> None:
        self._operators.append(operator)

    def constant(self, values: np.ndarray) -> str:
        self.constants.append(numpy_helper.from_array(values, self.fresh("constant")))
        return self.constants[-1].name

    def fresh(self, kind: str) -> str:
        return self.names.fresh(f"{self.scope}/{kind}")

    def reshape(self, x: str, *shape: int) -> str:
        return self.op("Reshape", x, integers(*shape))

    @contextmanager
    def apart(self) -> Iterator[list[onnx.NodeProto]]:
        """Collects the operators of a body."""
        outer, self._operators = self._operators, []
        yield self._operators
        self._operators = outer

    def take_operators(self) -> list[onnx.NodeProto]:
        taken, self._operators = self._operators, []
        return taken


def integers(*values: int) -> np.ndarray:
    return np.array(values, np.int64)


def scalar(value: float) -> np.ndarray:
    return np.array(value, np.float32)


def port(name: str, shape: Sequence[int | str]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)
