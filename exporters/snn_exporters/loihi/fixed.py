"""A circuit in Loihi's integers, and the widths that they must keep to."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from snn_deploy.ir import Graph
from snn_deploy.targets import DeployError, warn
from snn_exporters.loihi.circuit import Circuit

MAX_WEIGHT = 2**7 - 1
MAX_WEIGHT_EXPONENT = 7
MAX_THRESHOLD = 2**17 - 1
MAX_BIAS = 2**12 - 1  # 13 bits with the sign
MAX_BIAS_EXPONENT = 7
DECAY_UNIT = 2**12
STATE_LIMIT = 2**23  # u wraps and v saturates here
STATE_SHIFT = 6  # u and v have this many bits below the unit of weights and thresholds
MAX_CURRENT = STATE_LIMIT >> STATE_SHIFT
MAX_INPUT = 2**15 - 1
MAX_DELAY = 62


@dataclass(frozen=True, kw_only=True, eq=False)
class Lif:
    """The parameters of Lava's LIF process. Arrays have one value, or one for each element.

    Two sets of synapses belong with them. `inhibition` is the size of the negative input that keeps the
    population silent before a sample. `feedback` times 2 ** `feedback_exp` is `Population.feedback`.
    """

    vth: np.ndarray
    du: np.ndarray
    dv: np.ndarray
    bias_mant: np.ndarray
    bias_exp: int = 0
    inhibition: float = 0
    feedback: np.ndarray = field(default_factory=lambda: np.zeros((0, 1), np.int32))
    feedback_exp: int = 0


@dataclass(frozen=True, kw_only=True, eq=False)
class FixedNetwork:
    """`circuit` has integer weights, and `neurons` the integer parameters of each of its populations.

    The input is sent as graded spikes of round(x `input_scale`), which may not pass `input_limit`, and are
    cut off there if `clips_input`. The output population's values are `output_scale` times the model's.

    `always_silent` says that no input can overcome the inhibition between samples. Without that proof the
    engine runs the idle steps of the hardware's period too, and warns if a neuron fires in them.
    """

    graph: Graph
    circuit: Circuit
    neurons: Mapping[str, Lif]
    input_scale: float = 1.0
    input_limit: int = MAX_INPUT
    clips_input: bool = False
    counts_events: bool = False
    output_scale: float = 1.0
    always_silent: bool = True

    def encode(self, batch: np.ndarray) -> np.ndarray:
        """The payloads that stand for a batch, as whole numbers in float32."""
        self.circuit.check_input(batch)
        payloads = np.rint(batch * np.float32(self.input_scale), dtype=np.float32)
        if self.counts_events and not np.array_equal(payloads, batch):
            raise DeployError(
                "the input was calibrated as event counts, but holds fractions; pass --input-kind analog"
            )
        largest, reach = float(np.abs(payloads).max()), self.input_limit / self.input_scale
        if largest <= self.input_limit:
            return payloads
        if not (self.clips_input and np.isfinite(largest)):
            raise DeployError(
                f"an input of size {largest / self.input_scale:.4g} is past the {reach:.4g} that this "
                "fixed-point network can take; pass --calibration with samples of the full range"
            )
        warn(
            f"The input has outliers, which are cut off at {reach:.4g} to leave the other values their bits."
        )
        return payloads.clip(-self.input_limit, self.input_limit)
