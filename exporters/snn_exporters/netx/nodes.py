"""NetX layers as nodes. One unit of a current or a potential is one unit of the file's weights."""

from math import prod
from typing import Any

import numpy as np

from snn_deploy import ir
from snn_exporters.loihi.fixed import DECAY_UNIT, STATE_SHIFT, Lif
from snn_exporters.netx.layers import (
    MAX_NEURONS,
    MAX_WINDOW,
    NetxLayer,
    delays_of,
    dense_weight,
    kernel_weight,
)

MAX_VALUES = 2**27  # of all the arrays that are made: delays and biases by step multiply a file's own
# A scaled input meets a whole threshold only to within float rounding, and must not fire there.
TIE_MARGIN = 1 / 3 / 2**STATE_SHIFT


class NetxNodes:
    """A chain that grows by a layer at a time. The first weights take the input times `input_scale`."""

    def __init__(self, source: ir.Input, steps: int, input_scale: float) -> None:
        self.nodes: list[ir.Node] = [source]
        self.lifs: dict[str, Lif] = {}
        self._steps, self._scale = steps, input_scale
        self._names, self._values = ir.Names([source.name]), 0

    @property
    def last(self) -> ir.Node:
        return self.nodes[-1]

    def reshape(self, path: str, shape: ir.Shape) -> None:
        if shape != self.last.shape:
            self._add(ir.Reshape, f"{path}.reshape", shape)

    def add_layer(self, layer: NetxLayer, lif: Lif, path: str, readout_gain: float | None) -> None:
        """With `readout_gain` the layer gives its potential times that, and never fires."""
        shape = layer.shape
        decay, synapse_decay = (1 - lost.item() / DECAY_UNIT for lost in (lif.dv, lif.du + 1))
        bias = ir.per_element(lif.bias_mant.reshape(shape if lif.bias_mant.size > 1 else ()), shape)
        if layer.kind == "input":
            self.reshape(path, shape)
            self._affine(f"{path}.encoding", self._scale, bias[None])
        else:
            inside = bias.any() and not synapse_decay and prod(bias.shape[1:]) == 1
            inside = inside and "delay" not in layer.group
            own = np.broadcast_to(bias.ravel(), shape[:1]).copy() if inside else None
            delayed = (self._dense if layer.kind == "dense" else self._conv)(layer, path, own)
            if delayed and bias.any():
                layer.group.warn(
                    "has a bias and a delay for each neuron or channel. As in lava-dl's loader the synapses "
                    "are delayed and the bias is not; SLAYER delays both."
                )
            if bias.any() and not inside:
                self._affine(f"{path}.bias", 1, self._bias_by_step(layer, bias, synapse_decay))
        dynamics: dict[str, Any] = {
            "decay": ir.per_element(decay, shape),
            "synapse_decay": ir.per_element(synapse_decay, shape) if synapse_decay else None,
            "gain": ir.per_element(readout_gain or 1, shape),
        }
        if readout_gain:
            self._add(ir.Integrator, path, shape, **dynamics)
        else:
            margin = 0 if self._scale == 1 else TIE_MARGIN
            threshold, rest = ir.per_element(lif.vth.item() + margin, shape), ir.per_element(0, shape)
            self._add(ir.Neuron, path, shape, threshold=threshold, reset_value=rest, **dynamics)
        self.lifs[self.last.name], self._scale = lif, 1

    def _bias_by_step(self, layer: NetxLayer, bias: np.ndarray, synapse_decay: float) -> np.ndarray:
        """Loihi adds its bias to the potential. This input holds the current at the same value."""
        if not synapse_decay:
            return bias[None]
        self._reserve(layer, self._steps * bias.size)
        return np.multiply.outer(np.where(np.arange(self._steps), 1 - synapse_decay, 1).astype("f"), bias)

    def _dense(self, layer: NetxLayer, path: str, bias: np.ndarray | None) -> bool:
        """Whether it delays each neuron's input as a whole."""
        weight, delays = dense_weight(layer), delays_of(layer)
        outputs, inputs = weight.shape
        if inputs != prod(self.last.shape):
            raise layer.group.error(f"takes {inputs:,} inputs, but is given shape {self.last.shape}")
        if delays.size > 1 and delays.shape not in ((outputs,), (inputs,), weight.shape):
            raise layer.group.error(f"has delays of shape {delays.shape} for weights of {weight.shape}")
        self.reshape(path, (inputs,))
        if delays.size > 1 and delays.ndim == 2:
            self._delayed_synapses(layer, path, weight, delays)
            return False
        by_neuron = delays.size in (1, outputs)  # the loader's choice where the matrix is square
        if not by_neuron:
            self._shift(layer, path, delays)
        self._add(ir.Linear, f"{path}.synapse", layer.shape, weight=self._scaled(layer, weight), bias=bias)
        return by_neuron and self._shift(layer, path, delays)

    def _delayed_synapses(self, layer: NetxLayer, path: str, weight: np.ndarray, delays: np.ndarray) -> None:
        source, parts = self.last, []
        used = np.unique(delays[weight != 0]).tolist() or [0]
        self._reserve(layer, (len(used) - 1) * weight.size)
        self._reserve(layer, weight.size)
        for delay in used:
            given = source
            if delay:
                given = self._add(ir.Delay, f"{path}.delay", source.shape, (source.name,), steps=delay)
            part = np.where(delays == delay, weight * np.float32(self._scale), 0).astype(np.float32)
            parts.append(self._add(ir.Linear, f"{path}.synapse", layer.shape, (given.name,), weight=part))
        if len(parts) > 1:
            self._add(ir.Add, f"{path}.sum", layer.shape, tuple(part.name for part in parts))

    def _conv(self, layer: NetxLayer, path: str, bias: np.ndarray | None) -> bool:
        weight, delays, given = kernel_weight(layer), delays_of(layer), self.last.shape
        stride, before, dilation = window_of(layer)
        if len(given) == 2:
            self.reshape(path, given := (1, *given))
        groups = groups_of(layer)
        wrong_shape = layer.group.error(
            f"cannot make shape {layer.shape} from {given} with weights of {weight.shape}"
        )
        if len(given) != 3 or given[0] != groups * weight.shape[1] or len(weight) % groups:
            raise wrong_shape
        after = before
        if layer.kind == "pool":  # SLAYER fills an incomplete last window with zeros
            lacking = np.subtract(least_plane(layer), given[1:]).clip(0, np.subtract(weight.shape[2:], 1))
            after = tuple((before + lacking).tolist())
        padding = tuple(zip(before, after, strict=True))
        if ir.windowed_shape(given[1:], weight.shape[2:], stride, padding, dilation) != layer.shape[1:]:
            raise wrong_shape
        if given[0] * prod(np.add(given[1:], np.add(before, after)).tolist()) > 2 * MAX_NEURONS:
            raise layer.group.error(f"pads its input past the limit of {2 * MAX_NEURONS:,} values")
        if delays.size > 1 and delays.shape != layer.shape[:1]:
            raise layer.group.error(f"has delays of shape {delays.shape} for {layer.shape[0]} channels")
        window: dict[str, Any] = {
            "stride": stride,
            "padding": padding,
            "dilation": dilation,
            "groups": groups,
        }
        scaled = self._scaled(layer, weight)
        self._add(ir.Conv, f"{path}.synapse", layer.shape, weight=scaled, bias=bias, **window)
        return self._shift(layer, path, delays)

    def _shift(self, layer: NetxLayer, path: str, delays: np.ndarray) -> bool:
        """`delays` has one value, or one for each place on the first axis. Gives whether any is not zero."""
        if not delays.any():
            return False
        used, shape = np.unique(delays), self.last.shape
        self._reserve(layer, len(used) * delays.size)
        picks = np.equal.outer(used, delays.ravel()).reshape(len(used), -1, *[1] * (len(shape) - 1))
        offsets = tuple((-used).tolist())
        self._add(ir.Shift, f"{path}.delay", shape, offsets=offsets, weights=picks.astype(np.float32))
        return True

    def _scaled(self, layer: NetxLayer, weight: np.ndarray) -> np.ndarray:
        self._reserve(layer, weight.size)
        return np.multiply(weight, self._scale, dtype=np.float32)

    def _affine(self, path: str, scale: float, offset: np.ndarray) -> None:
        shape = self.last.shape
        self._add(ir.Affine, path, shape, scale=ir.per_element(scale, shape)[None], offset=offset)

    def _reserve(self, layer: NetxLayer, values: int) -> None:
        self._values += values
        if self._values > MAX_VALUES:
            raise layer.group.error(f"takes the network past the limit of {MAX_VALUES:,} parameters")

    def _add(
        self, kind: type[ir.Node], path: str, shape: ir.Shape, inputs: tuple[str, ...] = (), **fields: Any
    ) -> ir.Node:
        name, inputs = self._names.fresh(path), inputs or (self.last.name,)
        self.nodes.append(kind(name=name, path=path, shape=shape, inputs=inputs, **fields))
        return self.last


def window_of(layer: NetxLayer) -> tuple[ir.Shape, ...]:
    """Its stride, padding and dilation."""
    least = {"stride": 1, "padding": 0, "dilation": 1}
    return tuple(layer.group.pair(key, low, MAX_WINDOW) for key, low in least.items())


def groups_of(layer: NetxLayer) -> int:
    channels = layer.shape[0]
    return channels if layer.kind == "pool" else layer.group.integer("groups", 1, channels, default=1)


def least_plane(layer: NetxLayer) -> ir.Shape:
    """The smallest height and width from which a conv or pool layer makes its shape."""
    axes = zip(layer.shape[1:], kernel_weight(layer).shape[2:], *window_of(layer), strict=True)
    return tuple(max((n - 1) * step + gap * (k - 1) + 1 - 2 * pad, 1) for n, k, step, pad, gap in axes)
