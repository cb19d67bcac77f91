"""Compare each layer of a fixed-point network with the float one."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.integers import QuantisedLayer
from snn_exporters.loihi.engine import Activity, FixedEngine
from snn_exporters.loihi.fixed import FixedNetwork
from snn_exporters.loihi.form import Population, Role
from snn_exporters.loihi.quantise.calibrate import chunks
from snn_exporters.loihi.quantise.rounding import Rounded


def compare_layers(
    network: FixedNetwork, layers: Sequence[Rounded], samples: np.ndarray
) -> tuple[QuantisedLayer, ...]:
    reference, engine = SequenceEngine(network.graph), FixedEngine(network)
    # For each run: overflows, spikes of both, spikes of either.
    free, alone = ({layer.population.name: np.zeros(3, int) for layer in layers} for _ in range(2))
    for chunk in chunks(network.graph, samples):
        expected = _spikes(reference, chunk)
        engine.run(chunk, partial(_tally, free, expected))
        engine.run(chunk, partial(_tally, alone, expected), forced=expected)
    return tuple(
        _layer(layer, free[layer.population.name], alone[layer.population.name])
        for layer in layers
        if layer.population.role is not Role.LOGIC
    )


def _spikes(engine: SequenceEngine, batch: np.ndarray) -> dict[str, np.ndarray]:
    spikes = {}

    def keep(node: ir.Node, inputs: Sequence[Tensor], output: Tensor) -> None:
        if isinstance(node, ir.Neuron):
            spikes[node.name] = output.flatten(2).bool().numpy()

    with torch.no_grad():
        engine.run(torch.tensor(batch), observe=keep)
    return spikes


def _tally(
    counts: dict[str, np.ndarray], expected: dict[str, np.ndarray], population: Population, activity: Activity
) -> None:
    counts[population.name][0] += activity.wraps + activity.saturations
    if population.role is Role.NEURON:
        ours, theirs = activity.spikes, expected[population.name]
        counts[population.name][1:] += np.count_nonzero(ours & theirs), np.count_nonzero(ours | theirs)


def _layer(layer: Rounded, free: np.ndarray, alone: np.ndarray) -> QuantisedLayer:
    fires = layer.population.role is Role.NEURON
    shares = [float(both / either) if either else 1.0 for _, both, either in (free, alone)]
    return QuantisedLayer(
        path=layer.population.path,
        threshold=int(layer.lif.vth.max()) if fires else None,
        weight_error=layer.weight_error,
        overflows=int(free[0]),
        agreement=shares[0] if fires else None,
        agreement_alone=shares[1] if fires else None,
    )
