"""Measure how large the float network's currents get."""

from collections.abc import Iterator, Sequence
from math import prod

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_exporters.loihi.form import Circuit, Role

CHUNK_VALUES = 2**22  # of the largest layer over all steps


def chunks(graph: ir.Graph, samples: np.ndarray) -> Iterator[np.ndarray]:
    size = max(1, CHUNK_VALUES // (graph.steps * max(prod(node.shape) for node in graph.nodes)))
    return (samples[first : first + size] for first in range(0, len(samples), size))


def largest_currents(graph: ir.Graph, circuit: Circuit, samples: np.ndarray) -> dict[str, np.ndarray]:
    """By population, the largest magnitude of each element's current, and of a readout's potential."""
    engine = SequenceEngine(graph)
    peaks = {population.name: np.zeros(population.size) for population in circuit.populations}

    def note(name: str, values: Tensor) -> None:
        low, high = values.flatten(0, 1).aminmax(dim=0)
        np.maximum(peaks[name], torch.maximum(-low, high).flatten().numpy(), out=peaks[name])

    def observe(node: ir.Node, inputs: Sequence[Tensor], output: Tensor) -> None:
        if isinstance(node, ir.Dynamics):
            parameters = engine.parameters[node.name]
            currents = inputs[0] * parameters["gain"]
            if node.synapse_decay is not None:
                currents = engine.every_step(currents).clone()
                for step in range(1, len(currents)):
                    currents[step] += currents[step - 1] * parameters["synapse_decay"]
            note(node.name, currents)
        if node.name == graph.output and circuit[circuit.output].role is Role.READOUT:
            note(circuit.output, output)

    with torch.no_grad():
        for chunk in chunks(graph, samples):
            engine.run(torch.tensor(chunk), observe=observe)
    return peaks
