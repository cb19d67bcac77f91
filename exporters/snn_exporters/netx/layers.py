"""The layers of a NetX file, as lava-dl's loader (netx/hdf5.py) and SLAYER's writer mean them."""

from dataclasses import dataclass
from math import prod

import numpy as np

from snn_deploy import ir
from snn_deploy.targets import Blocker, Refusal
from snn_exporters.loihi.fixed import DECAY_UNIT, MAX_CURRENT, MAX_DELAY, MAX_THRESHOLD, STATE_SHIFT, Lif
from snn_exporters.netx.group import NetxGroup

MAX_LAYERS = 1000
MAX_NEURONS = 2**24  # of one layer
MAX_WEIGHT = 2**14 - 1
MAX_WINDOW = 2**10  # stride, padding and dilation
SIGNED_WEIGHTS = -256, 254
INPUT_WEIGHT = 64  # the loader's default

OTHER_LAYERS = {
    "dense_rec": "a recurrent dense layer",
    "dense_comp": "a dense layer with complex weights",
    "convT": "a transposed convolution",
    "unpool": "an unpooling layer",
    "average": "an averaging layer",
    "concat": "a concatenation",
}
OTHER_NEURONS = {"SDNN": "sigma-delta", "ALIF": "adaptive", "RF": "resonate-and-fire"}


@dataclass(frozen=True, kw_only=True, eq=False)
class NetxLayer:
    """`lif.bias_mant` has one value, or one for each neuron in PyTorch's order. `group` holds the rest."""

    name: str
    kind: str
    shape: ir.Shape
    lif: Lif | None
    group: NetxGroup

    @property
    def silent(self) -> bool:
        """Whether its threshold is out of reach, which is how NetX writes a readout."""
        return self.lif is not None and self.lif.vth.item() >= MAX_THRESHOLD


def layers_in(file: NetxGroup) -> list[NetxLayer]:
    """All but the flatten layers: a dense layer reads any map in PyTorch's order."""
    groups = file.subgroup("layer")
    if not 1 <= (count := len(groups.tree)) <= MAX_LAYERS:
        raise file.error(f"has {count:,} layers; it may have from 1 to {MAX_LAYERS:,}")
    trees = [groups.subgroup(str(index)).tree for index in range(count)]
    found = [
        NetxGroup(tree, f"Layer {index} of {file.place}", file.warnings) for index, tree in enumerate(trees)
    ]
    reasons = {f"layer{index}": _unreadable(group, index, count) for index, group in enumerate(found)}
    if blockers := [Blocker(name, reason) for name, reason in reasons.items() if reason]:
        raise Refusal(f"be read from {file.place}", blockers)
    named = zip(reasons, found, strict=True)
    return [_layer(name, group) for name, group in named if group.text("type") != "flatten"]


def _unreadable(layer: NetxGroup, index: int, count: int) -> str | None:
    kind = layer.text("type")
    if kind not in ("input", "dense", "conv", "pool", "flatten"):
        words = OTHER_LAYERS.get(kind, "of an unknown type")
        return f"is {words} ({kind[:40]!r}); only input, dense, conv, pool and flatten layers are read."
    if kind == "input" and index:
        return "is an input layer, and is not the first."
    if "neuron" not in layer:
        allowed = kind in ("input", "flatten") or (kind == "dense" and index == count - 1)
        return None if allowed else "has no neurons, which only a last dense layer may lack."
    neuron = layer.subgroup("neuron")
    if (model := neuron.text("type")) not in ("CUBA", "LOIHI"):
        words = next((words for key, words in OTHER_NEURONS.items() if key in model), "unknown")
        return f"has {words} neurons ({model[:40]!r}); only CUBA LIF neurons are read."
    if neuron.integer("gradedSpike", 0, 1, default=0):
        return "sends graded spikes, and Lava's LIF sends binary ones."
    return "has complex weights." if isinstance(layer.tree.get("weight"), dict) else None


def _layer(name: str, group: NetxGroup) -> NetxLayer:
    kind, lengths = group.text("type"), group.integers("shape", 1, MAX_NEURONS).ravel()
    if len(lengths) > 3 or prod(shape := tuple(lengths.tolist())) > MAX_NEURONS:
        raise group.error(f"is past the limit of 3 axes and {MAX_NEURONS:,} neurons")
    if kind in ("conv", "pool") and len(shape) != 3:
        raise group.error(f"has shape {shape}, which is not channels, height and width")
    shape = (prod(shape),) if kind == "dense" else shape
    has_neurons = kind != "input" or "neuron" in group
    lif = _lif(group, kind, shape) if has_neurons else None
    return NetxLayer(name=name, kind=kind, shape=shape, lif=lif, group=group)


def _lif(layer: NetxGroup, kind: str, shape: ir.Shape) -> Lif:
    if "neuron" in layer:
        neuron = layer.subgroup("neuron")
        current, voltage = (neuron.integer(key, 0, DECAY_UNIT) for key in ("iDecay", "vDecay"))
        threshold = neuron.integer("vThMant", 0, 2**18)
        for key, usual in (("refDelay", 1), ("wgtExp", 0), ("weight_exp", 0)):
            if np.any(neuron.tree.get(key, usual) != usual):
                layer.warn(f"sets {key}, which is ignored here, as in lava-dl's loader.")
    else:  # the loader's stand-in, which sums its input
        current, voltage, threshold = 0, DECAY_UNIT, MAX_THRESHOLD + 1
    if kind == "input":
        # The data arrives as a bias, and so passes no synaptic decay.
        bias = np.array([layer.integer("bias", -MAX_WEIGHT, MAX_WEIGHT, default=0) - input_weight(layer)])
        current = DECAY_UNIT
    else:
        bias = _bias(layer, shape)
    return Lif(
        vth=np.array([threshold]),
        du=np.array([current - 1]),
        dv=np.array([voltage]),
        bias_mant=bias,
        bias_exp=STATE_SHIFT,
    )


def input_weight(layer: NetxGroup) -> int:
    return layer.integer("weight", -MAX_WEIGHT, MAX_WEIGHT, default=INPUT_WEIGHT)


def _bias(layer: NetxGroup, shape: ir.Shape) -> np.ndarray:
    if "bias" not in layer:
        return np.zeros(1, np.int32)
    bias = layer.integers("bias", 1 - MAX_CURRENT, MAX_CURRENT - 1)
    if bias.size == 1 or bias.shape == shape[::-1]:  # Lava's axes are PyTorch's in reverse
        return bias.T.ravel()
    if bias.shape != shape[:1]:
        raise layer.error(f"has a bias of shape {bias.shape}, which does not fit its shape {shape}")
    return bias.repeat(prod(shape[1:]))


def dense_weight(layer: NetxLayer) -> np.ndarray:
    weight, [size] = layer.group.integers("weight", -MAX_WEIGHT, MAX_WEIGHT), layer.shape
    if weight.ndim < 2 and weight.size % size == 0:
        weight = weight.reshape(size, -1)
    if weight.ndim != 2 or len(weight) != size:
        raise layer.group.error(f"has weights of shape {weight.shape} for {size:,} neurons")
    if not weight.min() < 0 < weight.max() or -128 <= weight.min() <= weight.max() <= 127:
        return weight
    held = weight.clip(*SIGNED_WEIGHTS) & ~1
    if changed := np.count_nonzero(held != weight):
        layer.group.warn(
            f"has weights that 8 signed bits cannot hold ({changed:,} of {weight.size:,}). They are clipped "
            "to -256 and 254 and floored to even, as in lava-dl's loader."
        )
    return held


def kernel_weight(layer: NetxLayer) -> np.ndarray:
    """A pool is a convolution that uses one kernel on each channel."""
    weight = layer.group.integers("weight", -MAX_WEIGHT, MAX_WEIGHT)
    if weight.shape[4:] == (1,):  # SLAYER's time axis
        weight = weight[..., 0]
    pools = layer.kind == "pool"
    if weight.ndim != 4 or len(weight) != (1 if pools else layer.shape[0]):
        raise layer.group.error(f"has weights of shape {weight.shape}, which do not fit shape {layer.shape}")
    return np.broadcast_to(weight, (layer.shape[0], *weight.shape[1:]))


def delays_of(layer: NetxLayer) -> np.ndarray:
    if "delay" not in layer.group:
        return np.zeros(1, np.int32)
    delays = layer.group.integers("delay", 0, 2**16)
    if delays.max() > MAX_DELAY:
        layer.group.warn(
            f"has delays of up to {delays.max():,} steps. They are cut to Loihi's {MAX_DELAY}, "
            "as in lava-dl's loader."
        )
    return delays.clip(0, MAX_DELAY)
