"""How closely each layer of an integer network follows the float one."""

from typing import NamedTuple

import numpy as np

from snn_deploy.integers.calibration import ReferenceRun
from snn_deploy.integers.network import IntegerNetwork


class Agreement(NamedTuple):
    """Of the spikes that either the integer or the float layer gives, the share that both give."""

    in_network: float
    alone: float  # with the layer fed the float network's spikes


def agreements(network: IntegerNetwork, reference: ReferenceRun) -> dict[str, Agreement]:
    """By the name of each spiking node, on the reference run's samples."""
    free, alone = (network.run(reference.samples, forced).spikes for forced in (None, reference.spikes))
    return {
        name: Agreement(_shared(free[name], spikes), _shared(alone[name], spikes))
        for name, spikes in reference.spikes.items()
        if name in free
    }


def _shared(found: np.ndarray, expected: np.ndarray) -> float:
    either = np.count_nonzero(np.logical_or(found, expected))
    return 1 - int(np.count_nonzero(found != expected)) / int(either) if either else 1.0
