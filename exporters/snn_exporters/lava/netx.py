"""The NetX file of lava-dl: a chain of conv and dense layers, each with its neurons."""

import json
from pathlib import Path

import h5py
import numpy as np

from snn_exporters.lava.folder import interface
from snn_exporters.lava.netx_blockers import layers_of
from snn_exporters.lava.wiring import GRADED_BITS, Entry, layer_keys
from snn_exporters.loihi.circuit import Population
from snn_exporters.loihi.fixed import FixedNetwork, Lif
from snn_exporters.synapses import maps

VERSION = 1


def write_netx(network: FixedNetwork, for_the_host: Entry, path: Path) -> Entry:
    """Gives the arguments that the loader needs, which NetX has no place for."""
    circuit, keys = network.circuit, layer_keys(network.circuit)
    loader = {
        "reset_interval": circuit.hardware_period,
        "reset_offset": 1,
        "input_message_bits": GRADED_BITS,
    }
    neurons = {
        keys[population.name]: {"path": population.path, "role": str(population.role), "start": start}
        for start, population in enumerate(circuit.populations, start=1)
    }
    ports = interface(network) | for_the_host
    manifest = {"version": VERSION, "steps": circuit.steps, "loader": loader, "interface": ports}
    first = circuit.populations[0].projections[0]
    layers: list[Entry] = [{"type": b"input", "shape": first.input_shape}]
    for population, convolves in layers_of(circuit):
        if layers[-1]["type"] == b"conv" and not convolves:
            layers.append({"type": b"flatten"})
        layers.append(_layer(population, network.neurons[population.name], convolves))
    with h5py.File(path, "w") as file:
        file.attrs["snn_deploy"] = json.dumps(manifest | {"neurons": neurons, "output": keys[circuit.output]})
        for index, layer in enumerate(layers):
            for name, value in layer.items():
                file[f"layer/{index}/{name}"] = value
    return loader


def _layer(population: Population, lif: Lif, convolves: bool) -> Entry:
    shape = population.shape if convolves else (population.size,)
    layer = {
        "shape": shape,
        "bias": np.broadcast_to(lif.bias_mant, population.size).reshape(shape).T,
        "neuron/type": b"CUBA",
        "neuron/iDecay": lif.du.item() + 1,
        "neuron/vDecay": lif.dv.item(),
        "neuron/vThMant": lif.vth.item(),
    }
    if not convolves:
        # A file's own weights may have an exponent, and a second matrix for their low bits.
        parts = population.projections
        weight = sum(maps.matrix(part.synapses).toarray().astype(np.int16) << part.exponent for part in parts)
        return layer | {"type": b"dense", "weight": weight}
    [part] = population.projections
    settings = {
        name: getattr(part.synapses, name) for name in ("weight", "stride", "padding", "dilation", "groups")
    }
    return layer | {"type": b"conv", **settings}
