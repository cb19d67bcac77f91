"""The constructs of a network that Lava's simulator runs, and that a chip may not."""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from snn_exporters.lava.wiring import Entry

NOT_ON_SILICON = "Checked in Lava's CPU simulator only; nothing here has run on a chip."


def caveats(manifest: Entry) -> Iterator[str]:
    """These name no layer, so that they are safe in any document."""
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
