"""Write a recurrent layer as other tools do: neuron, weights and back, the step of delay left unsaid."""

from collections import defaultdict
from dataclasses import replace

import nir
import numpy as np

from snn_exporters.nir.builder import NirBuilder

_NEURONS = (nir.IF, nir.LIF, nir.CubaLIF)
_WEIGHTS = (nir.Affine, nir.Linear, nir.Conv1d, nir.Conv2d)


def drop_implied_delays(builder: NirBuilder, delays: list[str]) -> None:
    """`delays` are of one step. Each stays if readers could differ on what the loop means without it."""
    sources, readers = defaultdict(list), defaultdict(list)
    for source, reader in builder.edges:
        sources[reader].append(source)
        readers[source].append(reader)
    nodes, dropped = builder.nodes, {}
    for delay in delays:
        if len(sources[delay]) != 1 or len(readers[delay]) != 1:
            continue
        [neuron], [feedback] = sources[delay], readers[delay]
        simple = sources[feedback] == [delay] and readers[feedback] == [neuron]
        if not (simple and isinstance(nodes[neuron], _NEURONS)):
            continue
        if not isinstance(nodes[feedback], (*_WEIGHTS, nir.Scale)):
            continue
        forward = [
            name
            for name in sources[neuron]
            if isinstance(nodes[name], _WEIGHTS)
            and readers[name] == [neuron]
            and sources[name][0] not in delays
        ]
        if _move_bias(builder, feedback, forward):
            dropped[delay] = neuron
            del nodes[delay], builder.origins[delay]
    builder.edges = [(dropped.get(a, a), b) for a, b in builder.edges if b not in dropped]


def _move_bias(builder: NirBuilder, feedback: str, forward: list[str]) -> bool:
    """Readers differ on whether a bias inside a loop acts at the first step, so it moves to `forward`.

    Gives whether the loop is now without one.
    """
    nodes = builder.nodes
    bias = getattr(nodes[feedback], "bias", np.zeros(1))
    if not bias.any():
        return True
    for name in forward:
        if builder.origins[name].role is None:
            if isinstance(layer := nodes[name], nir.Linear):
                nodes[name] = nir.Affine(layer.weight, bias)
            else:
                nodes[name] = replace(layer, bias=layer.bias + bias)
            nodes[feedback] = replace(nodes[feedback], bias=np.zeros_like(bias))
            return True
    return False
