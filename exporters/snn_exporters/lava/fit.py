"""How a network would fit a chip: its cores, and doubtful constructs. Only its compiler can be sure."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from math import ceil, prod

import numpy as np

from snn_exporters.lava.chip import DEFAULT_CHIP, Chip, load_chip
from snn_exporters.lava.packing import KernelLoad, LayerLoad, MatrixLoad, pack_in_tiles, pack_tightly
from snn_exporters.lava.wiring import Entry

__all__ = ["DEFAULT_CHIP", "Chip", "LayerFit", "caveats", "fit_problems", "layer_fits", "load_chip"]


@dataclass(frozen=True)
class LayerFit:
    """A relay has the path of the layer that it feeds. `cores` is None if one neuron overfills a core."""

    path: str
    role: str
    neurons: int
    synapses: int
    synapse_bytes: int
    longest_delay: int
    cores: int | None


def layer_fits(manifest: Entry, chip: Chip) -> list[LayerFit]:
    incoming: dict[str, list[Entry]] = {key: [] for key in manifest["neurons"]}
    for entry in manifest["synapses"]:
        incoming[entry["target"]].append(entry)
    return [_layer_fit(entry, incoming[key], chip) for key, entry in manifest["neurons"].items()]


def _layer_fit(neurons: Entry, incoming: list[Entry], chip: Chip) -> LayerFit:
    shape, size = neurons["shape"], prod(neurons["shape"])
    kernels, matrices, synapses, longest = [], [], 0, 0
    for entry in incoming:
        if conv := entry.get("conv"):
            count = _conv_synapses(conv, shape)
            if chip.shared_kernels:
                kernels.append(KernelLoad(conv["weight"][0].size, conv["groups"]))
            else:
                sources, precision = prod(conv["input_shape"]), _precision(conv["weight"])
                matrices.append(MatrixLoad(sources, count, precision, delayed=False, may_be_dense=False))
        else:
            matrix = entry["sparse"]
            count, delayed = len(matrix["weights"]), matrix["delays"] is not None
            matrices.append(MatrixLoad(matrix["shape"][1], count, _precision(matrix["weights"]), delayed))
            longest = max(longest, int(matrix["delays"].max()) if delayed else 0)
        synapses += count
    pack = pack_in_tiles if chip.packing == "tiles" else pack_tightly
    bits, cores = pack(LayerLoad(shape, kernels, matrices), chip)
    return LayerFit(neurons["path"], neurons["role"], size, synapses, ceil(bits / 8), longest, cores)


def _precision(weights: np.ndarray) -> int:
    """With the sign, and without the low bits that are zero in all, which an exponent stands for."""
    ones = int(np.bitwise_or.reduce(weights.astype(np.int32), axis=None))
    largest = max(int(weights.max(initial=0)), ~int(weights.min(initial=0)))
    return max(largest.bit_length() + 2 - (ones & -ones).bit_length(), 1)


def _conv_synapses(conv: Entry, shape: list[int]) -> int:
    """Non-zero weights times the positions at which each meets a real input."""
    uses = []
    for axis in range(2):
        places = np.arange(conv["weight"].shape[axis + 1])[::-1] * conv["dilation"][axis]
        read = np.add.outer(places, np.arange(shape[axis]) * conv["stride"][axis]) - conv["padding"][axis]
        uses.append(((read >= 0) & (read < conv["input_shape"][axis])).sum(axis=1))
    return int(uses[0] @ np.count_nonzero(conv["weight"], axis=(0, 3)) @ uses[1])


def fit_problems(layers: list[LayerFit], chip: Chip) -> list[str]:
    """What more chips would not cure."""
    too_big = [f"one neuron of {fit.path} needs more than a core's memory" for fit in layers if not fit.cores]
    return too_big + [
        f"{fit.path} needs a delay of {fit.longest_delay} steps, and {chip.name} holds {chip.longest_delay}"
        for fit in layers
        if fit.longest_delay > chip.longest_delay
    ]


def caveats(manifest: Entry) -> Iterator[str]:
    """What Lava's simulator runs, and a chip may not. They name no layer, so are safe in any document."""
    neurons, synapses = manifest["neurons"].values(), manifest["synapses"]
    convs = [entry["conv"] for entry in synapses if "conv" in entry]
    yield "The input arrives as graded spikes, whose sums may need an accumulator of 24 bits."
    if manifest["clock"] is not None:
        yield "The host sends a clock, in step with the samples, for shifts, loops and some biases."
    if any(entry["role"] == "readout" for entry in neurons):
        yield "The output is the potential of neurons that never fire, read by a probe at each step."
    if any(np.ndim(entry["lif"][name]) for entry in neurons for name in ("vth", "du", "dv")):
        yield "Thresholds or decays differ inside one LIF process, which declares one of each."
    if max(Counter(entry["target"] for entry in synapses).values()) > 1:
        yield "Several synapse processes feed one population, and their currents must add."
    if any(entry["sparse"]["weight_exp"] < -1 for entry in synapses if "sparse" in entry):
        yield "A negative weight exponent must scale the sum of the synapses, not each weight."
    if any(conv["groups"] > 1 or max(conv["dilation"]) > 1 or max(conv["stride"]) > 2 for conv in convs):
        yield "A convolution has groups, dilation or a stride above 2."
    yield f"Neurons reset every {manifest['period']} steps, each population at an offset of its own."
