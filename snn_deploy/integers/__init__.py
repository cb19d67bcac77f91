"""What every target's integers have in common. The widths and the arithmetic belong to the target."""

from snn_deploy.integers.calibration import Peaks, ReferenceRun, calibrate
from snn_deploy.integers.network import IntegerNetwork, QuantisedLayer, Rounding, Spikes
from snn_deploy.integers.report import agreements

__all__ = [
    "IntegerNetwork",
    "Peaks",
    "QuantisedLayer",
    "ReferenceRun",
    "Rounding",
    "Spikes",
    "agreements",
    "calibrate",
]
