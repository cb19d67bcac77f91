"""One time step of a lowered graph as ONNX operators. Values are [batch, *shape]."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from typing import Any

import numpy as np
from onnx import TensorProto

from snn_deploy import ir
from snn_exporters.onnx.builder import OnnxBuilder, integers, scalar
from snn_exporters.onnx.functions import FunctionBuilder


@dataclass(frozen=True)
class StatePort:
    """A value that is zero when a sample starts. A step reads `name` and gives `next_name`."""

    name: str
    next_name: str
    shape: ir.Shape


class StepBuilder:
    """Adds a graph's operators to `builder`. `values` maps each node's name to that of its ONNX value."""

    def __init__(self, graph: ir.Graph, builder: OnnxBuilder) -> None:
        self._graph, self._builder, self._op = graph, builder, builder.op
        self._functions = FunctionBuilder(builder)
        self._clock: StatePort | None = None
        self._lines: list[tuple[ir.Delay, StatePort]] = []
        self.values: dict[str, str] = {}
        self.states: list[StatePort] = []

    def feed(self, x: str) -> None:
        """Take `x` as the input. A graph with a `Valid` node relies on it being zero after the last step."""
        if reads_valid(self._graph):
            x = self._within(x, self._graph.input, 0, self._graph.steps)
        self.values[self._graph.input.name] = x

    def compute(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            if node.name not in self.values:
                self._builder.scope = node.name
                self.values[node.name] = self._value(node)
        for delay, line in self._lines:  # last, because a loop's source comes after its delay
            self._builder.scope = delay.name
            newest = self._op("Unsqueeze", self.values[delay.inputs[0]], integers(1))
            rows = [newest]
            if delay.steps > 1:
                rows.insert(0, self._op("Slice", line.name, integers(1), integers(delay.steps), integers(1)))
            self._op("Concat", *rows, axis=1, name=line.next_name)
        self._lines.clear()
        self._builder.scope = "model"

    def _value(self, node: ir.Node) -> str:
        op = self._op
        if isinstance(node, ir.Delay):
            line = self._state(f"{node.name}.line", (node.steps, *node.shape))
            self._lines.append((node, line))
            return op("Gather", line.name, np.array(0, np.int64), axis=1)
        if isinstance(node, ir.Valid):
            return self._within(np.ones(node.shape, np.float32), node, 0, self._graph.steps)
        x, *others = inputs = [self.values[name] for name in node.inputs]
        match node:
            case ir.Conv():
                parameters = [node.weight] if node.bias is None else [node.weight, node.bias]
                return op("Conv", x, *parameters, dilations=node.dilation, group=node.groups, **_window(node))
            case ir.Linear():
                product = op("MatMul", x, node.weight.T)
                return product if node.bias is None else op("Add", product, node.bias)
            case ir.MaxPool():
                return op("MaxPool", x, kernel_shape=node.kernel, **_window(node))
            case ir.AvgPool():
                return self._average(node, x)
            case ir.Affine():
                scaled = x if (node.scale == 1).all() else op("Mul", x, self._at_this_step(node.scale, node))
                return (
                    op("Add", scaled, self._at_this_step(node.offset, node)) if node.offset.any() else scaled
                )
            case ir.Add():
                return reduce(lambda total, term: op("Add", total, term), others, x)
            case ir.Product():
                return op("Mul", *inputs)
            case ir.MatMul():
                return op("MatMul", *inputs)
            case ir.Reshape():
                return self._builder.reshape(x, -1, *node.shape)
            case ir.Gather():
                return self._gather(node, inputs)
            case ir.Window():
                return self._within(x, node, node.start, node.stop)
            case ir.Dynamics() | ir.Cell():
                return self._cell(node.cell, inputs)
            case ir.Elementwise():
                [y] = self._formula(node, inputs, {}, [node.formula.result])
                return y
            case ir.Reduce(reduction=ir.Reduction.SUM):
                return op("ReduceSum", x, integers(len(node.shape)))
            case ir.Reduce():
                return op(f"Reduce{node.reduction.capitalize()}", x, axes=[len(node.shape)])
            case ir.Softmax():
                return op("LogSoftmax" if node.log else "Softmax", x, axis=len(node.shape))
            case ir.Normalise():
                return self._normalise(node, x)
        raise TypeError(f"{type(node).__name__} has no ONNX form")

    def _average(self, node: ir.AvgPool, x: str) -> str:
        if (node.divisor == prod(node.kernel)).all() and not np.any(node.padding):
            return self._op("AveragePool", x, kernel_shape=node.kernel, **_window(node))
        ones = np.ones((node.shape[0], 1, *node.kernel), np.float32)
        return self._op("Div", self._op("Conv", x, ones, group=len(ones), **_window(node)), node.divisor)

    def _gather(self, node: ir.Gather, inputs: list[str]) -> str:
        joined = self._op("Concat", *(self._op("Flatten", x, axis=1) for x in inputs), axis=1)
        size = sum(prod(self._graph[name].shape) for name in node.inputs)
        if np.array_equal(node.index.ravel(), np.arange(size)):
            return self._builder.reshape(joined, -1, *node.shape)
        with_zero = self._op("Pad", joined, integers(0, 1, 0, 0))
        return self._op("Gather", with_zero, (node.index + 1).astype(np.int32), axis=1)

    def _normalise(self, node: ir.Normalise, x: str) -> str:
        """Spelt out, because onnxruntime's LayerNormalization loses the variance under a large mean."""
        op, last = self._op, [len(node.shape)]
        centred = op("Sub", x, op("ReduceMean", x, axes=last))
        variance = op("ReduceMean", op("Mul", centred, centred), axes=last)
        return op("Div", centred, op("Sqrt", op("Add", variance, scalar(node.epsilon))))

    def _cell(self, cell: ir.Cell, inputs: Sequence[str]) -> str:
        """Ports start at zero, so up to its own first step a cell reads its initial values in their place."""
        clocked = [name for name, values in cell.initial.items() if cell.lag or values.any()]
        running = self._during(cell, cell.lag + 1, None) if clocked else ""
        ports = {name: self._state(f"{cell.name}.{name}", cell.shape) for name in cell.initial}
        states = {name: port.name for name, port in ports.items()}
        for name in clocked:
            states[name] = self._op("Where", running, states[name], cell.initial[name])
        wanted = [cell.formula.result, *(cell.updates[name] for name in ports)]
        y, *following = self._formula(cell, inputs, states, wanted)
        for port, value in zip(ports.values(), following, strict=True):
            self._op("Identity", value, name=port.next_name)
        return self._within(y, cell, cell.lag, None) if cell.lag else y

    def _formula(
        self,
        node: ir.Cell | ir.Elementwise,
        inputs: Sequence[str],
        states: Mapping[str, str],
        wanted: Sequence[str],
    ) -> list[str]:
        """The `wanted` values, each with the node's whole shape."""
        formula = node.formula
        given = dict(zip(formula.arguments, inputs, strict=True)) | dict(states)
        constants = {name: self._at_this_step(values, node) for name, values in formula.constants.items()}
        values = formula.run(given | constants, self._functions.apply)
        # A value that depends on constants alone lacks the batch axis.
        whole = formula.run(
            dict.fromkeys(given, True) | dict.fromkeys(constants, False), lambda _, operands: any(operands)
        )
        return [
            values[name] if whole[name] else self._op("Expand", values[name], self._op("Shape", inputs[0]))
            for name in wanted
        ]

    def _state(self, name: str, shape: ir.Shape) -> StatePort:
        fresh = self._builder.names.fresh
        self.states.append(StatePort(fresh(f"state.{name}"), fresh(f"next.{name}"), shape))
        return self.states[-1]

    def _time(self) -> str:
        """The steps that each sample has had, as [batch, 1]."""
        if self._clock is None:
            self._clock = self._state("step", (1,))
            self._op("Add", self._clock.name, scalar(1), name=self._clock.next_name)
        return self._clock.name

    def _during(self, node: ir.Node, start: int, stop: int | None) -> str:
        time = self._builder.reshape(self._time(), -1, *[1] * len(node.shape))
        begun = self._op("GreaterOrEqual", time, scalar(start))
        return begun if stop is None else self._op("And", begun, self._op("Less", time, scalar(stop)))

    def _within(self, x: str | np.ndarray, node: ir.Node, start: int, stop: int | None) -> str:
        """`x` in those steps, and else zero. It is no product, as `x` may be NaN outside them."""
        return self._op("Where", self._during(node, start, stop), x, scalar(0))

    def _at_this_step(self, per_step: np.ndarray, node: ir.Node) -> str:
        """The present step's row of a parameter. Beyond either end the nearest row serves."""
        if len(per_step) == 1:
            return self._builder.constant(per_step)
        step = self._op("Sub", self._builder.reshape(self._time(), -1), scalar(node.lag))
        step = self._op("Clip", step, scalar(0), scalar(len(per_step) - 1))
        return self._op("Gather", per_step, self._op("Cast", step, to=TensorProto.INT64), axis=0)


def reads_valid(graph: ir.Graph) -> bool:
    return any(isinstance(node, ir.Valid) for node in graph.nodes)


def _window(node: ir.Conv | ir.Pool) -> dict[str, Any]:
    before, after = zip(*node.padding, strict=True)
    return {"strides": list(node.stride), "pads": [*before, *after]}
