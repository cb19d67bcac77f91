"""Each NIR node as a short chain of our nodes. Time is discretised by forward Euler."""

from math import prod
from typing import Any

import numpy as np

from snn_deploy import ir
from snn_deploy.frontends.nir_reader.hdf5 import Tree
from snn_deploy.ir.validity import MAX_STEPS
from snn_deploy.ir.windows import windowed_shape

MAX_DISTINCT_DELAYS = 256
_STEP_TOLERANCE = 1e-4


class Unreadable(Exception):
    """The reason why a node cannot be read, continuing its name."""


class Chain:
    """The nodes made from one NIR node. `last` gives its output."""

    def __init__(self, entry: ir.Node, name: str, names: ir.Names, dt: float) -> None:
        self.nodes: list[ir.Node] = []
        self.last, self.dt = entry, dt
        self._name, self._names, self._named = name, names, False

    def add(
        self, kind: type[ir.Node], shape: ir.Shape | None = None, main: bool = True, **fields: Any
    ) -> None:
        """The first `main` node takes the NIR node's name."""
        main, self._named = main and not self._named, main or self._named
        name = self._name if main else self._names.fresh(f"{self._name}.{kind.__name__.lower()}")
        fields.setdefault("inputs", (self.last.name,))
        self.last = kind(name=name, path=self.last.path, shape=shape or self.last.shape, **fields)
        self.nodes.append(self.last)

    def reshape(self, shape: ir.Shape, main: bool = False) -> None:
        if shape != self.last.shape:
            self.add(ir.Reshape, shape, main)

    def affine(self, scale: np.ndarray | float, offset: np.ndarray | float, main: bool = False) -> None:
        self.add(ir.Affine, main=main, scale=self.each(scale)[None], offset=self.each(offset)[None])

    def each(self, values: np.ndarray | float) -> np.ndarray:
        return ir.per_element(values, self.last.shape)

    def parameter(self, values: np.ndarray | float) -> np.ndarray:
        """Stored values in float64, with length 1 on the axes of the input that they are constant on."""
        array, shape = np.asarray(values), self.last.shape
        if array.size == prod(shape):
            array = array.reshape(shape)
        elif array.size == 1 or (array.shape == shape[:1] and array.shape != shape[-1:]):
            array = array.reshape(-1, *[1] * (len(shape) - 1))
        elif np.broadcast_shapes(array.shape, shape) != shape:
            raise ValueError(f"parameters of shape {array.shape} do not fit an input of shape {shape}")
        for axis in reversed(range(array.ndim)):
            if (array == (first := array.take([0], axis))).all():
                array = first
        return array.astype(np.float64)


def convert(chain: Chain, node: Tree) -> None:
    match node["type"]:
        case "Input" | "Output" | "Identity":
            pass
        case "Affine" | "Linear":
            _linear(chain, node)
        case "Conv1d" | "Conv2d":
            _conv(chain, node)
        case "SumPool2d" | "AvgPool2d":
            _pool(chain, node)
        case "Flatten":
            _flatten(chain, node)
        case "Scale":
            chain.affine(chain.parameter(node["scale"]), 0, main=True)
        case "Delay":
            _delay(chain, node)
        case "Threshold":
            threshold, zero = chain.each(chain.parameter(node["threshold"])), chain.each(0)
            chain.add(
                ir.Neuron,
                threshold=threshold,
                reset=ir.Reset.NONE,
                reset_value=zero,
                decay=zero,
                gain=zero + 1,
            )
        case "I" | "IF" | "LI" | "LIF" | "CubaLI" | "CubaLIF":
            _dynamics(chain, node)
        case kind:
            raise Unreadable(f"is a {kind}, which is not a node of NIR 1.0.")


def _linear(chain: Chain, node: Tree) -> None:
    weight = node["weight"].astype(np.float32)
    if prod(weight.shape[:-2]) != 1:
        raise Unreadable("has a stack of weight matrices; only one matrix a node is supported.")
    weight = weight.reshape(weight.shape[-2:])
    outputs, inputs = weight.shape
    if inputs == prod(chain.last.shape):
        chain.reshape((inputs,))
    chain.add(ir.Linear, (*chain.last.shape[:-1], outputs), weight=weight, bias=_bias(node))


def _bias(node: Tree) -> np.ndarray | None:
    return node["bias"].astype(np.float32).ravel() if "bias" in node and node["bias"].any() else None


def _conv(chain: Chain, node: Tree) -> None:
    rank = 1 if node["type"] == "Conv1d" else 2
    weight, (groups,) = node["weight"].astype(np.float32), _whole(node["groups"], 1)
    stride, dilation, kernel = _whole(node["stride"], rank), _whole(node["dilation"], rank), weight.shape[2:]
    _as_map(chain, rank)
    if isinstance(node["padding"], str):
        same = {"same": True, "valid": False}[node["padding"]]
        totals = [gap * (size - 1) * same for size, gap in zip(kernel, dilation, strict=True)]
        padding = tuple((total // 2, total - total // 2) for total in totals)
    else:
        padding = tuple((width, width) for width in _whole(node["padding"], rank))
    shape = (len(weight), *windowed_shape(chain.last.shape[1:], kernel, stride, padding, dilation))
    window = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    chain.add(ir.Conv, shape, True, weight=weight, bias=_bias(node), **window)


def _pool(chain: Chain, node: Tree) -> None:
    _as_map(chain, 2)
    kernel, stride = _whole(node["kernel_size"], 2), _whole(node["stride"], 2)
    padding = tuple((width, width) for width in _whole(node["padding"], 2))
    shape = (chain.last.shape[0], *windowed_shape(chain.last.shape[1:], kernel, stride, padding, (1, 1)))
    divisor = ir.per_element(prod(kernel) if node["type"] == "AvgPool2d" else 1, shape)
    chain.add(ir.AvgPool, shape, kernel=kernel, stride=stride, padding=padding, divisor=divisor)


def _as_map(chain: Chain, rank: int) -> None:
    """Some exporters keep a batch axis of length 1, and some drop a channel axis of length 1."""
    shape = (1, *chain.last.shape)
    if prod(shape[: -rank - 1]) == 1:
        chain.reshape(shape[-rank - 1 :])


def _whole(values: np.ndarray, count: int) -> tuple[int, ...]:
    if (values != np.round(values)).any():
        raise ValueError(f"{values} is not whole")
    return tuple(map(int, np.broadcast_to(values.ravel(), count)))


def _flatten(chain: Chain, node: Tree) -> None:
    shape = chain.last.shape
    (start,), (end,) = _whole(node["start_dim"], 1), _whole(node["end_dim"], 1)
    start, end = (axis + len(shape) if axis < 0 else axis for axis in (start, end))
    if start < end:
        chain.reshape((*shape[:start], prod(shape[start : end + 1]), *shape[end + 1 :]), main=True)


def _delay(chain: Chain, node: Tree) -> None:
    exact = chain.parameter(node["delay"]) / chain.dt
    steps, source = np.round(exact), chain.last
    if not ((abs(exact - steps) <= _STEP_TOLERANCE * np.maximum(steps, 1)) & (steps >= 0)).all():
        raise Unreadable(
            f"has a delay that is negative, or no whole number of steps of {chain.dt:g} s; check --dt."
        )
    lengths = np.unique(steps)
    if len(lengths) > MAX_DISTINCT_DELAYS or lengths[-1] > MAX_STEPS:
        raise Unreadable(
            f"has over {MAX_DISTINCT_DELAYS} different delays, or one over {MAX_STEPS:,} steps; check --dt."
        )
    parts = []
    for length in lengths:
        chain.last = source
        if length:
            used = chain.each(steps == length) > 0 if len(lengths) > 1 else None
            chain.add(ir.Delay, steps=int(length), used=used)
        if len(lengths) > 1:
            chain.affine(steps == length, 0)
            parts.append(chain.last.name)
    if parts:
        chain.add(ir.Add, inputs=tuple(parts))


def _dynamics(chain: Chain, node: Tree) -> None:
    """Potentials are counted from `v_leak`, where a neuron starts."""
    kind = node["type"]

    def value(key: str, default: float | None = None) -> np.ndarray:
        return chain.parameter(node[key] if default is None else node.get(key, default))

    def rate(key: str) -> np.ndarray:
        if not (value(key) > chain.dt / 2).all():
            raise Unreadable(
                f"has a {key} of {value(key).min():g} s, too short for steps of {chain.dt:g} s; check --dt."
            )
        return chain.dt / value(key)

    leak = 0 if kind in ("I", "IF") else rate("tau_mem" if "Cuba" in kind else "tau")
    fields = {"decay": 1 - leak, "gain": value("r") * (chain.dt if kind in ("I", "IF") else leak)}
    if "Cuba" in kind:
        fields["synapse_decay"] = 1 - rate("tau_syn")
        fields["gain"] = fields["gain"] * value("w_in", 1) * rate("tau_syn")
    rest, fires = value("v_leak", 0), kind.endswith("IF")
    if fires:
        fields |= {"threshold": value("v_threshold") - rest, "reset_value": value("v_reset", 0) - rest}
    chain.add(
        ir.Neuron if fires else ir.Integrator, None, True, **{k: chain.each(v) for k, v in fields.items()}
    )
    if rest.any() and not fires:
        chain.affine(1, rest)
