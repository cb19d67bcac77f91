"""What every target's integers have in common, and the program in integers, for a target that prints it."""

from snn_deploy.integers.calibration import Peaks, ReferenceRun, calibrate
from snn_deploy.integers.comparison import compare_layers
from snn_deploy.integers.grids import Levels, levels_of, rounded
from snn_deploy.integers.network import IntegerNetwork, QuantisedLayer, Rounding, WeightGrid
from snn_deploy.integers.programs.network import IntegerProgram, Scales
from snn_deploy.integers.programs.quantise import integer_program
from snn_deploy.integers.search import CLIP_LEVELS, clip_levels, least_error, row_steps, with_input_range

__all__ = [
    "CLIP_LEVELS",
    "IntegerNetwork",
    "IntegerProgram",
    "Levels",
    "Peaks",
    "QuantisedLayer",
    "ReferenceRun",
    "Rounding",
    "Scales",
    "WeightGrid",
    "calibrate",
    "clip_levels",
    "compare_layers",
    "integer_program",
    "least_error",
    "levels_of",
    "rounded",
    "row_steps",
    "with_input_range",
]
