"""How closely each layer of an integer network follows the float one."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from snn_deploy.integers.calibration import ReferenceRun
from snn_deploy.integers.network import IntegerNetwork, QuantisedLayer


def compare_layers(
    network: IntegerNetwork, reference: ReferenceRun, layers: Mapping[str, QuantisedLayer]
) -> tuple[QuantisedLayer, ...]:
    """`layers`, which are by the name of their node, with their agreements on the reference run's samples."""
    free, alone = (network.run(reference.samples, forced).spikes for forced in (None, reference.spikes))

    def compared(name: str, layer: QuantisedLayer) -> QuantisedLayer:
        if name not in free or not network.graph.bounds[name].whole:  # real numbers are never equal
            return layer
        expected = reference.spikes[name]
        return replace(
            layer,
            agreement=shared_spikes(free[name], expected),
            agreement_alone=shared_spikes(alone[name], expected),
        )

    return tuple(compared(name, layer) for name, layer in layers.items())


def shared_spikes(found: np.ndarray, expected: np.ndarray) -> float:
    """Of the spikes that either gives, the share that both give."""
    either = np.count_nonzero(np.logical_or(found, expected))
    return 1 - int(np.count_nonzero(found != expected)) / int(either) if either else 1.0


def unexplained(wanted: np.ndarray, found: np.ndarray) -> float:
    """The squared error over the variance between samples, which are on the first axis."""
    spread = wanted.var(0, dtype=float).mean() or np.square(wanted, dtype=float).mean() or 1
    return float(np.square(found - wanted, dtype=float).mean() / spread)
