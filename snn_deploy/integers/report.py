"""How closely each layer of an integer network follows the float one."""

import numpy as np

from snn_deploy.integers.calibration import Probe
from snn_deploy.integers.network import IntegerNetwork


def agreements(network: IntegerNetwork, probe: Probe) -> dict[str, tuple[float, float]]:
    """By spiking node, `agreement` and `agreement_alone` as `QuantisedLayer` defines them."""
    free, alone = (network.run(probe.samples, forced).spikes for forced in (None, probe.spikes))
    return {
        name: (_shared(free[name], spikes), _shared(alone[name], spikes))
        for name, spikes in probe.spikes.items()
        if name in free
    }


def _shared(ours: np.ndarray, theirs: np.ndarray) -> float:
    either = np.count_nonzero(np.logical_or(ours, theirs))
    return 1 - int(np.count_nonzero(ours != theirs)) / int(either) if either else 1.0
