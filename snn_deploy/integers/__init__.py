"""What every target's integers have in common. The widths and the arithmetic belong to the target."""

from snn_deploy.integers.calibration import Peaks, ReferenceRun, calibrate
from snn_deploy.integers.comparison import compare_layers
from snn_deploy.integers.network import IntegerNetwork, QuantisedLayer, Rounding
from snn_deploy.integers.search import CLIP_LEVELS, clip_levels, least_error, row_steps, with_input_range

__all__ = [
    "CLIP_LEVELS",
    "IntegerNetwork",
    "Peaks",
    "QuantisedLayer",
    "ReferenceRun",
    "Rounding",
    "calibrate",
    "clip_levels",
    "compare_layers",
    "least_error",
    "row_steps",
    "with_input_range",
]
