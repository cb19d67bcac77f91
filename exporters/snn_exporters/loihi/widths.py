"""What Loihi's widths can hold. Lava's simulator checks none of this, and runs on with other values."""

from collections.abc import Iterator

import numpy as np

from snn_deploy import ir
from snn_deploy.targets import Blocker
from snn_exporters.loihi import fixed
from snn_exporters.loihi.circuit import Kernel, Population, Role
from snn_exporters.loihi.lowering import outline_circuit

WAY_OUT = "Use --precision float, or --target c or onnx."


def fixed_point_blockers(graph: ir.Graph) -> list[Blocker]:
    """All that stands between a graph and fixed point, whatever the data."""
    circuit, blockers = outline_circuit(graph)
    return [*blockers] + [
        Blocker(population.path, f"{reason} {WAY_OUT}")
        for population in circuit.populations
        for reason in _out_of_reach(population)
    ]


def width_blockers(network: fixed.FixedNetwork) -> list[Blocker]:
    """Every integer that lies outside its width."""
    return [
        Blocker(population.path, f"has {name} outside {low:,} to {high:,}. {WAY_OUT}")
        for population in network.circuit.populations
        for name, values, low, high in _widths(population, network.neurons[population.name])
        if np.min(values, initial=0) < low or np.max(values, initial=0) > high
    ]


def _out_of_reach(population: Population) -> Iterator[str]:
    if any(decay.min() < 0 or decay.max() > 1 for decay in (population.decay, population.synapse_decay)):
        yield "has a decay outside 0 to 1, which Loihi cannot hold."
    if population.role is Role.LOGIC:
        largest = max((abs(part.weights).max(initial=0) for part in population.projections), default=0)
        if largest > fixed.MAX_WEIGHT:
            yield f"needs an exact weight of {largest:,.0f}; Loihi's largest is {fixed.MAX_WEIGHT}."


def _widths(population: Population, lif: fixed.Lif) -> Iterator[tuple[str, np.ndarray | float, int, int]]:
    yield "a threshold", lif.vth, 0, fixed.MAX_THRESHOLD
    yield "a current decay", lif.du, 0, fixed.DECAY_UNIT - 1
    yield "a voltage decay", lif.dv, 0, fixed.DECAY_UNIT - 1
    yield "a bias", lif.bias_mant, -fixed.MAX_BIAS, fixed.MAX_BIAS
    yield "a bias exponent", lif.bias_exp, 0, fixed.MAX_BIAS_EXPONENT
    yield "an inhibition between samples", lif.inhibition, 0, fixed.MAX_CURRENT - 1
    yield "a reset weight", lif.feedback, -fixed.MAX_WEIGHT, fixed.MAX_WEIGHT
    yield "a reset weight's exponent", lif.feedback_exp, 0, fixed.MAX_WEIGHT_EXPONENT
    for part in population.projections:
        yield "a weight", part.weights, -fixed.MAX_WEIGHT, fixed.MAX_WEIGHT
        largest = 0 if isinstance(part.synapses, Kernel) else fixed.MAX_WEIGHT_EXPONENT
        yield "a weight exponent", part.exponent, -largest, largest
