"""Cells and the other operations outside the LIF family, for a `Builder`.

Each entry of `CELLS` and `LAYERS` takes (net, x) and gives a node. Those not in `ROUNDED` only add, multiply
and compare small multiples of 1/8, so that float32 is exact over a few steps.
"""

import ast
from itertools import count

import numpy as np

from snn_deploy import ir
from snn_deploy.ir.windows import windowed_shape
from tests.support.graphs import Builder

OPERATORS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
OPERATORS |= {ast.Gt: "gt", ast.GtE: "ge", ast.Eq: "eq", ast.USub: "neg"}


def parsed(text, shape, arguments, constants):
    """Assignments such as "v = 0.5 * v + x; y = v > 1" as a formula for y, and each name's last value.

    A constant has the rank of `shape`, or a step axis before that.
    """
    arrays = {name: np.asarray(values, np.float32) for name, values in constants.items()}
    latest, instructions, numbers = {}, [], count()

    def value(term):
        match term:
            case ast.Name():
                return latest.get(term.id, term.id)
            case ast.Constant():
                arrays[name := f"c{next(numbers)}"] = np.float32(term.value)
                return name
            case ast.Call():
                function, operands = term.func.id, term.args
            case ast.BinOp():
                function, operands = OPERATORS[type(term.op)], [term.left, term.right]
            case ast.Compare():
                function, operands = OPERATORS[type(term.ops[0])], [term.left, *term.comparators]
            case ast.UnaryOp():
                function, operands = OPERATORS[type(term.op)], [term.operand]
        operands = tuple(map(value, operands))
        instructions.append(ir.Instruction(f"r{next(numbers)}", function, operands))
        return instructions[-1].result

    for line in ast.parse(text).body:
        latest[line.targets[0].id] = value(line.value)
    arrays = {name: np.array(values, ndmin=len(shape) + 1) for name, values in arrays.items()}
    fields = {"arguments": arguments, "constants": arrays, "instructions": tuple(instructions)}
    return ir.Formula(**fields, result=latest["y"]), latest


def cell(net, inputs, text, initial, name=None, **constants):
    """The inputs are x and z. What `text` last assigns to a name in `initial` is that state's next value."""
    shape = inputs[0].shape
    formula, latest = parsed(text, shape, ("x", "z")[: len(inputs)], constants)
    initial = {state: ir.per_element(values, shape) for state, values in initial.items()}
    updates = {state: latest.get(state, state) for state in initial}
    return net.node(ir.Cell, inputs, name=name, formula=formula, initial=initial, updates=updates)


def elementwise(net, inputs, text, **constants):
    formula, _ = parsed(f"y = {text}", inputs[0].shape, ("x", "z")[: len(inputs)], constants)
    return net.node(ir.Elementwise, inputs, formula=formula)


def by_channel(net, x, low, high):
    return net.eighths(x.shape[0], *[1] * (len(x.shape) - 1), low=low, high=high)


def adaptive(net, x, name=None):
    text = "v = v / 2 + x; y = v > 0.5 + rise * a; a = a / 2 + y; v = v * (1 - y)"
    return cell(net, [x], text, {"v": 0, "a": 0}, name, rise=by_channel(net, x, 2, 8))


def refractory(net, x, name=None):
    text = "v = where(r > 0, 0, v / 2 + x); y = v >= 0.5; r = where(y, 2, max(r - 1, 0)); v = v - y * v"
    return cell(net, [x], text, {"v": 0, "r": 0}, name)


def ternary(net, x, name=None):
    return cell(net, [x], "v = v / 2 + x; y = sign(v) * (abs(v) > 0.5); v = v * (y == 0)", {"v": 0}, name)


def integer(net, x, name=None):
    return cell(net, [x], "v = v / 2 + x; y = round(min(max(v, 0), 4)); v = v - y", {"v": 0}, name)


def started(net, x, name=None):
    """Starts away from zero, and fires before it takes its input."""
    initial = {"v": net.eighths(*x.shape, low=0, high=12), "first": 1}
    return cell(net, [x], "y = v > 0.75; v = v / 2 + x - y + first; first = 0", initial, name)


def per_step(net, x, name=None):
    limit = net.eighths(net.steps, x.shape[0], *[1] * (len(x.shape) - 1), low=1, high=8)
    return cell(net, [x], "v = v / 2 + x; y = v > limit; v = where(y, 0, v)", {"v": 0}, name, limit=limit)


def two_inputs(net, x, name=None):
    text = "d = d / 2 + z; v = v / 2 + x + d / 4; y = v > 0.5; v = v - y"
    return cell(net, [x, net.norm(x)], text, {"v": 0, "d": 0.25}, name)


def stateless(net, x, name=None):
    return cell(net, [x], "y = floor(min(max(2 * x, 0), 3))", {}, name)


def graded(net, x, name=None):
    """Gives its potential where it fires."""
    return cell(net, [x], "v = v / 2 + x; y = v * (v > 0.5); v = v - y", {"v": 0}, name)


def gated(net, x, name=None):
    text = "g = sigmoid(x + bias); v = g * v + (1 - g / 2) * x; y = v > 0.4; v = v * (1 - y)"
    return cell(net, [x], text, {"v": 0}, name, bias=by_channel(net, x, -8, 8))


def quadratic(net, x, name=None):
    text = "v = v + (x + v * (v - 0.8)) / 3; y = v >= 0.4; v = where(y, -0.1, v)"
    return cell(net, [x], text, {"v": -0.1}, name)


CELLS = {
    build.__name__: build
    for build in (
        *(adaptive, refractory, ternary, integer, started, per_step, two_inputs, stateless, graded),
        *(gated, quadratic),
    )
}


def recurrent(net, x, kind=adaptive):
    """Cells that also read their own last output, through a linear layer."""
    name = f"loop{len(net.nodes)}"
    feedback = net.linear(net.node(ir.Delay, [name], x.shape, steps=1), x.shape[-1])
    return kind(net, net.add(x, feedback), name)


def spread(net, x, shape):
    index = np.broadcast_to(np.arange(np.prod(x.shape), dtype=np.int32).reshape(x.shape), shape)
    return net.node(ir.Gather, [x], shape, index=index.copy())


def reduced(reduction):
    def build(net, x):
        across = net.node(ir.Reduce, [x], (*x.shape[:-1], 1), reduction=reduction)
        return elementwise(net, [x, spread(net, across, x.shape)], "x - z / 8")

    return build


def conv3d(net, x):
    """Over the channels as well."""
    volume = net.node(ir.Reshape, [x], (1, *x.shape))
    window = {"stride": (1, 1, 1), "padding": ((1, 0), (1, 1), (2, 2)), "dilation": (1, 1, 2)}
    shape = (1, *windowed_shape(x.shape, (2, 3, 3), **window))
    weight, bias = net.eighths(1, 1, 2, 3, 3), net.eighths(1)
    y = net.node(ir.Conv3d, [volume], shape, weight=weight, bias=bias, **window)
    return net.node(ir.Reshape, [y], x.shape)


def per_step_function(net, x):
    gain = net.eighths(net.steps, *[1] * len(x.shape), low=2, high=12)
    return elementwise(net, [x], "abs(x) * gain", gain=gain)


LAYERS = {
    "relu": lambda net, x: elementwise(net, [x], "max(x, 0)"),
    "per_step_function": per_step_function,
    **{reduction.value: reduced(reduction) for reduction in ir.Reduction},
    "conv3d": conv3d,
    "recurrent": recurrent,
    "softmax": lambda net, x: elementwise(net, [net.node(ir.Softmax, [x])], "3 * x"),
    "log_softmax": lambda net, x: elementwise(net, [net.node(ir.Softmax, [x], log=True)], "x + 2.5"),
    "normalise": lambda net, x: net.node(ir.Normalise, [x], epsilon=1e-3),
    "gelu": lambda net, x: elementwise(net, [x], "x * (1 + erf(x / 1.4142135)) / 2"),
}
ROUNDED = {"gated", "quadratic", "softmax", "log_softmax", "normalise", "gelu"}


def cell_network(block, steps=4, late=False, events=False, seed=0, **fields):
    """An entry of `CELLS` or `LAYERS` amid convolutions and LIF neurons; behind a shift if `late`."""
    net = Builder(steps=steps, events=events, seed=seed)
    x = net.neuron(net.conv(net.input, 4))
    x = block(net, net.conv(net.shift(x) if late else x, 4))
    x = net.neuron(net.conv(x, 4), threshold=0.5)
    return net.graph(net.linear(net.flatten(net.pool(x)), 5), **fields)


def head_of(shape, kind):
    """A head for a readout of this shape: the "max" or the "softmax" along its last axis."""
    net = Builder(shape, steps=1)
    if kind == "softmax":
        return net.graph(net.node(ir.Softmax, [net.input]))
    largest = net.node(ir.Reduce, [net.input], (*shape[:-1], 1), reduction=ir.Reduction.MAX)
    return net.graph(net.node(ir.Reshape, [largest], shape[:-1]))


def with_maximum_over_time(block=adaptive, **options):
    fields = {"readout": ir.Readout.STEPS, "output_layout": ir.Layout.TIME_LAST}
    return cell_network(block, head=head_of((5, options.get("steps", 4)), "max"), **fields, **options)


def with_final_softmax(block=adaptive, **options):
    return cell_network(block, head=head_of((5,), "softmax"), **options)
