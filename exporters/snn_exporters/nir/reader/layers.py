"""Each NIR node as a few nodes of the graph. Time is discretised by forward Euler."""

from math import prod
from typing import Any

import numpy as np

from snn_deploy import ir
from snn_exporters.hdf5 import Tree
from snn_exporters.nir.reader.dialects import Assumptions
from snn_exporters.nir.reader.resets import with_firing

MAX_DISTINCT_DELAYS = 256
_STEP_TOLERANCE = 1e-4
_FLOAT32_ROUNDING = 1e-6
_DEFAULTS: Tree = {"v_leak": 0, "v_reset": 0, "w_in": 1}  # for nodes that lack these fields


class Unreadable(Exception):
    """The reason why a node cannot be read, continuing its name."""


class NodeExpansion:
    """The nodes made from one NIR node. `last` gives its output."""

    def __init__(self, entry: ir.Node, name: str, names: ir.Names, assumed: Assumptions) -> None:
        self.nodes: list[ir.Node] = []
        self.last, self.assumed, self.dt = entry, assumed, assumed.dt
        self._name, self._names, self._named = name, names, False

    def add(
        self, kind: type[ir.Node], shape: ir.Shape | None = None, main: bool = True, **fields: Any
    ) -> None:
        """The first `main` node takes the NIR node's name."""
        if main and not self._named:
            name, self._named = self._name, True
        else:
            name = self._names.fresh(f"{self._name}.{kind.__name__.lower()}")
        fields.setdefault("inputs", (self.last.name,))
        self.last = kind(name=name, path=self.last.path, shape=shape or self.last.shape, **fields)
        self.nodes.append(self.last)

    def reshape(self, shape: ir.Shape, main: bool = False) -> None:
        if shape != self.last.shape:
            self.add(ir.Reshape, shape, main)

    def affine(self, scale: np.ndarray | float, offset: np.ndarray | float, main: bool = False) -> None:
        self.add(
            ir.Affine, main=main, scale=self.per_element(scale)[None], offset=self.per_element(offset)[None]
        )

    def per_element(self, values: np.ndarray | float) -> np.ndarray:
        return ir.per_element(values, self.last.shape)

    def parameter(self, values: np.ndarray | float) -> np.ndarray:
        """Stored values in float64, with length 1 on the axes of the input that they are constant on."""
        array, shape = np.asarray(values), self.last.shape
        by_channel = (
            array.shape == shape[:1] and array.shape != shape[-1:]
        )  # (3,) on (3, 8, 8), not (3, 8, 3)
        if array.size == prod(shape):
            array = array.reshape(shape)
        elif array.size == 1 or by_channel:
            array = array.reshape(-1, *[1] * (len(shape) - 1))
        elif not ir.broadcasts((1,) * (len(shape) - array.ndim) + array.shape, shape):
            raise Unreadable(
                f"is damaged: parameters of shape {array.shape} do not fit an input of shape {shape}."
            )
        for axis in reversed(range(array.ndim)):
            if (array == (first := array.take([0], axis))).all():
                array = first
        return array.astype(np.float64)


def convert(expansion: NodeExpansion, node: Tree) -> None:
    match node["type"]:
        case "Input" | "Output" | "Identity":
            pass
        case "Affine" | "Linear":
            _linear(expansion, node)
        case "Conv1d" | "Conv2d":
            _conv(expansion, node)
        case "SumPool2d" | "AvgPool2d":
            _pool(expansion, node)
        case "Flatten":
            _flatten(expansion, node)
        case "Scale":
            expansion.affine(expansion.parameter(node["scale"]), 0, main=True)
        case "Delay":
            _delay(expansion, node)
        case "Threshold":
            threshold, zero = (
                expansion.per_element(expansion.parameter(node["threshold"])),
                expansion.per_element(0),
            )
            expansion.add(
                ir.Neuron,
                threshold=threshold,
                reset=ir.Reset.NONE,
                reset_value=zero,
                decay=zero,
                gain=zero + 1,
            )
        case "I" | "IF" | "LI" | "LIF" | "CubaLI" | "CubaLIF":
            _dynamics(expansion, node)
        case kind:
            raise Unreadable(f"is a {kind}, which is not a node of NIR 1.0.")


def _linear(expansion: NodeExpansion, node: Tree) -> None:
    weight = node["weight"].astype(np.float32)
    if prod(weight.shape[:-2]) != 1:
        raise Unreadable("has a stack of weight matrices; only one matrix a node is supported.")
    weight = weight.reshape(weight.shape[-2:])
    outputs, inputs = weight.shape
    if inputs == prod(expansion.last.shape):
        expansion.reshape((inputs,))
    if inputs != expansion.last.shape[-1]:
        transposed = (
            " Its weights seem transposed, as Spyx writes them."
            if outputs == expansion.last.shape[-1]
            else ""
        )
        raise Unreadable(
            f"takes {inputs} inputs but gets {'x'.join(map(str, expansion.last.shape))}, so it cannot make "
            f"shape ({outputs},).{transposed}"
        )
    expansion.add(ir.Linear, (*expansion.last.shape[:-1], outputs), weight=weight, bias=_bias(node))


def _bias(node: Tree) -> np.ndarray | None:
    return node["bias"].astype(np.float32).ravel() if "bias" in node and node["bias"].any() else None


def _conv(expansion: NodeExpansion, node: Tree) -> None:
    rank = 1 if node["type"] == "Conv1d" else 2
    weight, (groups,) = node["weight"].astype(np.float32), _whole(node["groups"], 1)
    stride, dilation, kernel = _whole(node["stride"], rank), _whole(node["dilation"], rank), weight.shape[2:]
    _as_map(expansion, rank)
    if (channels := weight.shape[1] * groups) != expansion.last.shape[0]:
        raise Unreadable(f"takes {channels} channels but gets an input of shape {expansion.last.shape}.")
    if not isinstance(node["padding"], str):
        padding = tuple((width, width) for width in _whole(node["padding"], rank))
    elif node["padding"] == "same":
        totals = [gap * (size - 1) for size, gap in zip(kernel, dilation, strict=True)]
        padding = tuple((total // 2, total - total // 2) for total in totals)
    elif node["padding"] == "valid":
        padding = ((0, 0),) * rank
    else:
        raise Unreadable(f"is damaged: its padding is {node['padding']!r}, not a number, same or valid.")
    shape = (len(weight), *ir.windowed_shape(expansion.last.shape[1:], kernel, stride, padding, dilation))
    expansion.add(
        ir.Conv,
        shape,
        weight=weight,
        bias=_bias(node),
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
    )


def _pool(expansion: NodeExpansion, node: Tree) -> None:
    _as_map(expansion, 2)
    kernel, stride = _whole(node["kernel_size"], 2), _whole(node["stride"], 2)
    padding = tuple((width, width) for width in _whole(node["padding"], 2))
    shape = (
        expansion.last.shape[0],
        *ir.windowed_shape(expansion.last.shape[1:], kernel, stride, padding, (1, 1)),
    )
    divisor = ir.per_element(prod(kernel) if node["type"] == "AvgPool2d" else 1, shape)
    expansion.add(ir.AvgPool, shape, kernel=kernel, stride=stride, padding=padding, divisor=divisor)


def _as_map(expansion: NodeExpansion, rank: int) -> None:
    """Some exporters keep a batch axis of length 1, and some drop a channel axis of length 1."""
    shape = (1, *expansion.last.shape)
    if prod(shape[: -rank - 1]) == 1:
        expansion.reshape(shape[-rank - 1 :])
    if len(expansion.last.shape) != rank + 1:
        raise Unreadable(
            f"takes channels and {rank} more axes, but gets an input of shape {expansion.last.shape}."
        )


def _whole(values: np.ndarray, count: int) -> tuple[int, ...]:
    if (values != np.round(values)).any():
        raise Unreadable("is damaged: a size, a stride or an axis is not a whole number.")
    return tuple(map(int, np.broadcast_to(values.ravel(), count)))


def _flatten(expansion: NodeExpansion, node: Tree) -> None:
    shape = expansion.last.shape
    (start,), (end,) = _whole(node["start_dim"], 1), _whole(node["end_dim"], 1)
    start, end = (axis + len(shape) if axis < 0 else axis for axis in (start, end))
    if start < end:
        expansion.reshape((*shape[:start], prod(shape[start : end + 1]), *shape[end + 1 :]), main=True)


def _delay(expansion: NodeExpansion, node: Tree) -> None:
    """Delays that differ between elements become one masked delay line for each length."""
    exact = expansion.parameter(node["delay"]) / expansion.dt
    steps, source = np.round(exact), expansion.last
    if not ((abs(exact - steps) <= _STEP_TOLERANCE * np.maximum(steps, 1)) & (steps >= 0)).all():
        raise Unreadable(
            f"has a delay that is negative, or no whole number of steps of {expansion.dt:g} s; check --dt."
        )
    lengths = np.unique(steps)
    if len(lengths) > MAX_DISTINCT_DELAYS or lengths[-1] > ir.MAX_STEPS:
        raise Unreadable(
            f"has over {MAX_DISTINCT_DELAYS} different delays, or one over {ir.MAX_STEPS:,} steps; "
            "check --dt."
        )
    parts = []
    for length in lengths:
        expansion.last = source
        if length:
            used = expansion.per_element(steps == length) > 0 if len(lengths) > 1 else None
            expansion.add(ir.Delay, steps=int(length), used=used)
        if len(lengths) > 1:
            expansion.affine(steps == length, 0)
            parts.append(expansion.last.name)
    if parts:
        expansion.add(ir.Add, inputs=tuple(parts))


def _dynamics(expansion: NodeExpansion, node: Tree) -> None:
    """A neuron or an integrator. Potentials are counted from `v_leak`, where it starts."""
    kind, values = node["type"], _DEFAULTS | node
    r, rest = expansion.parameter(values["r"]), expansion.parameter(values["v_leak"])
    assumed = expansion.assumed
    fields: dict[str, Any]
    if kind in ("I", "IF"):
        fields = {"decay": 1, "gain": r if assumed.as_norse else r * expansion.dt}
        rest = expansion.parameter(values["v_reset"]) if assumed.as_spikingjelly else rest
    else:
        leak = _leak(expansion, node, "tau_mem" if "Cuba" in kind else "tau")
        fields = {"decay": 1 - leak, "gain": _gain(r, leak)}
    if "Cuba" in kind:
        leak = _leak(expansion, node, "tau_syn")
        fields["synapse_decay"] = 1 - leak
        if not assumed.as_norse:
            fields["gain"] = fields["gain"] * _gain(expansion.parameter(values["w_in"]), leak)
    fields = {key: expansion.per_element(value) for key, value in fields.items()}
    if not kind.endswith("IF"):
        expansion.add(ir.Integrator, **fields)
        if rest.any():
            expansion.affine(1, rest)
        return
    threshold, after = expansion.parameter(values["v_threshold"]), expansion.parameter(values["v_reset"])
    rule = assumed.reset_of(expansion.last.path, node)
    reset_value = after - rest if rule.reset is ir.Reset.TO_VALUE else threshold - after
    expansion.add(
        ir.Neuron,
        threshold=expansion.per_element(threshold - rest),
        inclusive=assumed.as_spikingjelly or rule.inclusive,
        reset=rule.reset,
        reset_value=expansion.per_element(reset_value),
        **fields,
    )
    if rule.firing:
        assert isinstance(expansion.last, ir.Neuron)
        expansion.last = expansion.nodes[-1] = with_firing(expansion.last, rule.firing)


def _leak(expansion: NodeExpansion, node: Tree, key: str) -> np.ndarray:
    """dt / tau: the share that is lost in one step."""
    tau, dt = expansion.parameter(node[key]), expansion.dt
    if not (least := tau.min()) > 0:
        fault = f"negative, {least:g} s, which is a decay above 1" if least < 0 else "NaN or zero"
        raise Unreadable(
            f"has a {key} that is {fault}; no time step runs that. Clamp the decay, and export again."
        )
    if least < dt * (1 - _FLOAT32_ROUNDING):
        raise Unreadable(
            f"has a {key} of {least:g} s, too short for steps of {dt:g} s: they give a decay of "
            f"{1 - dt / least:.3g}. {expansion.assumed.step_that_fits(least)}"
        )
    return np.minimum(dt / tau, 1)


def _gain(factor: np.ndarray, leak: np.ndarray) -> np.ndarray:
    """snnTorch writes a decay of 1 as an infinite time constant and an infinite factor."""
    return np.where(np.isposinf(factor) & (leak == 0), 1, factor * leak)
