"""A circuit in Loihi's integers, and the widths that they must keep to."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from snn_deploy.errors import DeployError
from snn_deploy.ir.graph import Graph, Trace
from snn_exporters.loihi.form import Circuit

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

    `inhibition` is the input that keeps the population silent while it is hushed.
    """

    vth: np.ndarray
    du: np.ndarray
    dv: np.ndarray
    bias_mant: np.ndarray
    bias_exp: int = 0
    inhibition: float = 0


@dataclass(frozen=True, kw_only=True, eq=False)
class FixedNetwork:
    """`circuit` has integer weights, and `neurons` the integer parameters of each of its populations.

    The input is sent as graded spikes of round(x `input_scale`), which may not pass `input_limit`.
    The output population's values are `output_scale` times the model's.
    """

    graph: Graph
    circuit: Circuit
    neurons: Mapping[str, Lif]
    input_scale: float = 1.0
    input_limit: int = MAX_INPUT
    counts_events: bool = False
    output_scale: float = 1.0

    def encode(self, batch: np.ndarray) -> np.ndarray:
        """The payloads that stand for a batch, as whole numbers in float32. Nothing is clipped."""
        check_input(self.circuit, batch)
        payloads = np.rint(batch * np.float32(self.input_scale), dtype=np.float32)
        if not (largest := float(np.abs(payloads).max())) <= self.input_limit:
            raise DeployError(
                f"an input of size {largest / self.input_scale:.4g} is past the "
                f"{self.input_limit / self.input_scale:.4g} that this fixed-point network can take; "
                "scales come from the first samples, so put samples of the full range first"
            )
        if self.counts_events and not np.array_equal(payloads, batch):
            raise DeployError(
                "the input was calibrated as event counts, but holds fractions; pass --input-kind analog"
            )
        return payloads


def check_input(circuit: Circuit, batch: np.ndarray) -> None:
    if circuit.binary_input and not np.isin(batch, (0, 1)).all():
        raise DeployError(
            "the model max-pools or multiplies its input, which LIF neurons can do for 0 and 1 only; "
            "clip the event counts to 1"
        )


def trace_of(graph: Graph, output: np.ndarray, scale: float, spikes: Mapping[str, np.ndarray]) -> Trace:
    """A run of the graph's circuit, whose populations gave [steps, batch, elements], in the model's terms."""
    result = graph.read_out(own_steps(graph, graph.output, output).astype(np.float64)) / scale
    recorded = {
        name: own_steps(graph, name, values).astype(bool, copy=False) for name, values in spikes.items()
    }
    return Trace(np.ascontiguousarray(result, np.float32), recorded)


def own_steps(graph: Graph, name: str, values: np.ndarray) -> np.ndarray:
    node = graph[name]
    return values[node.lag : node.lag + graph.steps].reshape(graph.steps, -1, *node.shape)
