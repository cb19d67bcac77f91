"""Each NIR node as a short chain of our nodes. Time is discretised by forward Euler."""

from math import prod
from typing import Any

import numpy as np

from snn_deploy import ir
from snn_deploy.frontends.nir_reader.habits import Assumptions
from snn_deploy.frontends.nir_reader.hdf5 import Tree
from snn_deploy.ir.nodes.base import broadcasts, by
from snn_deploy.ir.validity import MAX_STEPS
from snn_deploy.ir.windows import windowed_shape

MAX_DISTINCT_DELAYS = 256
_STEP_TOLERANCE = 1e-4
_FLOAT32_ROUNDING = 1e-6


class Unreadable(Exception):
    """The reason why a node cannot be read, continuing its name."""


class Chain:
    """The nodes made from one NIR node. `last` gives its output."""

    def __init__(self, entry: ir.Node, name: str, names: ir.Names, assumed: Assumptions) -> None:
        self.nodes: list[ir.Node] = []
        self.last, self.assumed, self.dt = entry, assumed, assumed.dt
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
        elif not broadcasts((1,) * (len(shape) - array.ndim) + array.shape, shape):
            raise Unreadable(
                f"is damaged: parameters of shape {array.shape} do not fit an input of shape {shape}."
            )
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
    if inputs != chain.last.shape[-1]:
        transposed = (
            " Its weights seem transposed, as Spyx writes them." if outputs == chain.last.shape[-1] else ""
        )
        raise Unreadable(
            f"takes {inputs} inputs but gets {by(chain.last.shape)}, so it cannot make shape ({outputs},)."
            f"{transposed}"
        )
    chain.add(ir.Linear, (*chain.last.shape[:-1], outputs), weight=weight, bias=_bias(node))


def _bias(node: Tree) -> np.ndarray | None:
    return node["bias"].astype(np.float32).ravel() if "bias" in node and node["bias"].any() else None


def _conv(chain: Chain, node: Tree) -> None:
    rank = 1 if node["type"] == "Conv1d" else 2
    weight, (groups,) = node["weight"].astype(np.float32), _whole(node["groups"], 1)
    stride, dilation, kernel = _whole(node["stride"], rank), _whole(node["dilation"], rank), weight.shape[2:]
    _as_map(chain, rank)
    if (channels := weight.shape[1] * groups) != chain.last.shape[0]:
        raise Unreadable(f"takes {channels} channels but gets an input of shape {chain.last.shape}.")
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
    if len(chain.last.shape) != rank + 1:
        raise Unreadable(
            f"takes channels and {rank} more axes, but gets an input of shape {chain.last.shape}."
        )


def _whole(values: np.ndarray, count: int) -> tuple[int, ...]:
    if (values != np.round(values)).any():
        raise Unreadable("is damaged: a size, a stride or an axis is not a whole number.")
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
        if not (tau := value(key).min()) > 0:
            fault = "NaN or zero" if not tau < 0 else f"negative, {tau:g} s, which is a decay above 1"
            raise Unreadable(
                f"has a {key} that is {fault}; no time step runs that. Clamp the decay, and export again."
            )
        if tau < chain.dt * (1 - _FLOAT32_ROUNDING):
            raise Unreadable(
                f"has a {key} of {tau:g} s, too short for steps of {chain.dt:g} s: they give a decay of "
                f"{1 - chain.dt / tau:.3g}. {chain.assumed.step_that_fits(tau)}"
            )
        return np.minimum(chain.dt / value(key), 1)

    def gain(key: str, factor: np.ndarray | float, default: float | None = None) -> np.ndarray:
        """snnTorch writes a decay of 1 as an infinite time constant and an infinite factor."""
        return np.where(np.isposinf(value(key, default)) & (factor == 0), 1, value(key, default) * factor)

    leak = 0 if kind in ("I", "IF") else rate("tau_mem" if "Cuba" in kind else "tau")
    fields = {"decay": 1 - leak, "gain": gain("r", chain.dt if kind in ("I", "IF") else leak)}
    if "Cuba" in kind:
        fields["synapse_decay"] = 1 - rate("tau_syn")
        fields["gain"] = fields["gain"] * gain("w_in", rate("tau_syn"), 1)
    rest, fires = value("v_leak", 0), kind.endswith("IF")
    if fires:
        reset, threshold, after = chain.assumed.reset, value("v_threshold"), value("v_reset", 0)
        fields |= {
            "threshold": threshold - rest,
            "reset_value": after - rest if reset is ir.Reset.TO_VALUE else threshold - after,
        }
    each: dict[str, Any] = {key: chain.each(values) for key, values in fields.items()}
    if fires:
        chain.add(ir.Neuron, reset=reset, **each)
    else:
        chain.add(ir.Integrator, **each)
    if rest.any() and not fires:
        chain.affine(1, rest)
