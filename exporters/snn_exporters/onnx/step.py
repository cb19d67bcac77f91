"""The statements of a program as ONNX operators. Values are [batch, *shape]."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, TypedDict

import numpy as np
from onnx import TensorProto, ValueInfoProto

from snn_deploy import ir
from snn_deploy.program import ALWAYS, FOREVER, Pointwise, Program, Statement, local_name
from snn_exporters.onnx.builder import BATCH, OnnxBuilder, integers, port, scalar
from snn_exporters.onnx.functions import FunctionBuilder


@dataclass(frozen=True)
class StatePort:
    """A value that is `start` at first. A step reads `name` and gives `next_name`."""

    name: str
    next_name: str
    shape: ir.Shape
    start: int = 0


class SpikeValue(TypedDict):
    """The value that holds a layer's spikes, and how many steps it gives before the model's first."""

    value: str
    lag: int


class StepBuilder:
    """Adds a program's operators to `builder`. `values` maps each node's name to that of its ONNX value.

    ONNX runs every operator at every step. That does no harm, as nothing reads a value outside its steps.
    """

    def __init__(
        self, program: Program, builder: OnnxBuilder, values: dict[str, str], first_step: int = 0
    ) -> None:
        """`values` are those that are given."""
        self._first_step = first_step
        self._program, self._builder, self._op = program, builder, builder.op
        self._functions = FunctionBuilder(builder)
        self._clock: StatePort | None = None
        self._lines: list[tuple[ir.Delay, StatePort]] = []
        self.values = dict(values)
        self.states: list[StatePort] = []

    def compute(self, statements: Iterable[Statement]) -> None:
        for node, _, steps in statements:
            if node.name not in self.values:
                self._builder.scope = node.name
                value = self._pointwise(node, steps) if isinstance(node, Pointwise) else self._value(node)
                self.values[node.name] = value
        for delay, line in self._lines:  # last, because a loop's source comes after its delay
            self._builder.scope = delay.name
            newest = self._op("Unsqueeze", self.values[delay.inputs[0]], integers(1))
            # A real copy even for one step: OpenVINO overwrites a state that is a mere view of an input.
            rows = self._op("Concat", line.name, newest, axis=1)
            self._op("Slice", rows, integers(1), integers(delay.steps + 1), integers(1), name=line.next_name)
        self._lines.clear()
        self._builder.scope = "model"

    def state_ports(self) -> tuple[list[ValueInfoProto], list[ValueInfoProto]]:
        """The inputs and the outputs."""
        return (
            [port(state.name, (BATCH, *state.shape)) for state in self.states],
            [port(state.next_name, (BATCH, *state.shape)) for state in self.states],
        )

    def recorded(self, names: Iterable[str]) -> dict[str, SpikeValue]:
        """For the layers of neurons among these nodes."""
        steps = self._program.recorded
        return {
            name: SpikeValue(value=self.values[name], lag=steps[name].start - self._first_step)
            for name in names
            if name in steps
        }

    def _value(self, node: ir.Node) -> str:
        op = self._op
        if isinstance(node, ir.Delay):
            line = self._state(f"{node.name}.line", (node.steps, *node.shape))
            self._lines.append((node, line))
            return op("Gather", line.name, np.array(0, np.int64), axis=1)
        x, *_ = inputs = [self.values[name] for name in node.inputs]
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
            case ir.MatMul():
                return op("MatMul", *inputs)
            case ir.Reshape():
                return self._builder.reshape(x, -1, *node.shape)
            case ir.Gather():
                return self._gather(node, inputs)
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
        size = sum(prod(self._program[name].shape) for name in node.inputs)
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

    def _pointwise(self, node: Pointwise, steps: range) -> str:
        """Ports start at zero, so up to its first step a node reads its initial values in their place."""
        clocked = [name for name, values in node.initial.items() if steps.start or values.any()]
        running = self._during(node, range(steps.start + 1, FOREVER)) if clocked else ""
        ports = {name: self._state(f"{node.name}.{local_name(name)}", node.shape) for name in node.initial}
        given = {name: state.name for name, state in ports.items()}
        for name in clocked:
            given[name] = self._op("Where", running, given[name], node.initial[name])
        for argument, source in node.sources():
            given[argument] = self._within(self.values[source], node, node.windows.get(argument, ALWAYS))
        y, *following = self._formula(
            node, given, [node.formula.result, *(node.updates[name] for name in ports)]
        )
        for state, value in zip(ports.values(), following, strict=True):
            # As for a delay line, a state must not be a mere view of an input.
            copy = ("Max", value, value) if value in given.values() else ("Identity", value)
            self._op(*copy, name=state.next_name)
        return y

    def _formula(self, node: Pointwise, given: dict[str, str], wanted: Sequence[str]) -> list[str]:
        """The `wanted` values, each with the node's whole shape."""
        formula = node.formula
        constants = {name: self._at_this_step(values, node) for name, values in formula.constants.items()}
        values = formula.run(given | constants, self._functions.apply)
        # A value that depends on constants alone lacks the batch axis, unless they differ by step.
        whole = formula.run(
            dict.fromkeys(given, True) | dict.fromkeys(constants, False), lambda _, operands: any(operands)
        )

        def expanded(value: str) -> str:
            shape = (
                self._op("Shape", self.values[node.inputs[0]]) if node.inputs else integers(1, *node.shape)
            )
            return self._op("Expand", value, shape)

        return [values[name] if whole[name] else expanded(values[name]) for name in wanted]

    def _state(self, name: str, shape: ir.Shape, start: int = 0) -> StatePort:
        fresh = self._builder.names.fresh
        self.states.append(StatePort(fresh(f"state.{name}"), fresh(f"next.{name}"), shape, start))
        return self.states[-1]

    def _time(self) -> str:
        """The steps that each sample has had, as [batch, 1]."""
        if self._clock is None:
            self._clock = self._state("step", (1,), self._first_step)
            self._op("Add", self._clock.name, scalar(1), name=self._clock.next_name)
        return self._clock.name

    def _during(self, node: ir.Node, steps: range) -> str:
        time = self._builder.reshape(self._time(), -1, *[1] * len(node.shape))
        begun = self._op("GreaterOrEqual", time, scalar(steps.start))
        if steps.stop == FOREVER:
            return begun
        return self._op("And", begun, self._op("Less", time, scalar(steps.stop)))

    def _within(self, x: str, node: ir.Node, steps: range) -> str:
        """`x` in those steps, and else zero. It is no product, as `x` may be NaN outside them."""
        return x if steps == ALWAYS else self._op("Where", self._during(node, steps), x, scalar(0))

    def _at_this_step(self, per_step: np.ndarray, node: Pointwise) -> str:
        """The present step's row of a parameter. Beyond either end the nearest row serves."""
        if len(per_step) == 1:
            return self._builder.constant(per_step)
        step = self._op("Sub", self._builder.reshape(self._time(), -1), scalar(node.origin))
        step = self._op("Clip", step, scalar(0), scalar(len(per_step) - 1))
        return self._op("Gather", per_step, self._op("Cast", step, to=TensorProto.INT64), axis=0)


def _window(node: ir.Conv | ir.Pool) -> dict[str, Any]:
    before, after = zip(*node.padding, strict=True)
    return {"strides": list(node.stride), "pads": [*before, *after]}
