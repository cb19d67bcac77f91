"""What Loihi's widths can hold. Lava's simulator checks none of this, and runs on with other values."""

from collections.abc import Iterator

import numpy as np

from snn_deploy import ir
from snn_deploy.errors import Blocker
from snn_exporters.loihi import fixed
from snn_exporters.loihi.circuit import draft_circuit
from snn_exporters.loihi.form import Circuit, Kernel, Population

WAY_OUT = "Use --precision float, or --target onnx."


def fixed_point_blockers(graph: ir.Graph) -> list[Blocker]:
    """All that stands between a graph and fixed point, whatever the data."""
    circuit, blockers = draft_circuit(graph)
    return blockers + [
        Blocker(population.path, f"{reason} {WAY_OUT}")
        for population in circuit.populations
        for reason in _out_of_reach(circuit, population)
    ]


def range_faults(network: fixed.FixedNetwork) -> list[Blocker]:
    """Every integer that lies outside its width."""
    return [
        Blocker(population.path, f"has {name} outside {low:,} to {high:,}. {WAY_OUT}")
        for population in network.circuit.populations
        for name, values, low, high in _widths(population, network.neurons[population.name])
        if np.min(values, initial=0) < low or np.max(values, initial=0) > high
    ]


def _out_of_reach(circuit: Circuit, population: Population) -> Iterator[str]:
    if population.threshold.min() < 0:
        yield "has a threshold below its reset value; Loihi's thresholds have no sign."
    if any(decay.min() < 0 or decay.max() > 1 for decay in (population.decay, population.synapse_decay)):
        yield "has a decay outside 0 to 1, which Loihi cannot hold."
    if population.inclusive and population.threshold.min() == 0:
        yield "fires at a potential of zero; Loihi fires only above its threshold, which has no sign."
    delays = [circuit.delay(population, part, tap) for part in population.projections for tap in part.taps]
    if (longest := max(delays, default=0)) > fixed.MAX_DELAY:
        yield f"needs a delay of {longest} steps; Loihi's longest is {fixed.MAX_DELAY}."


def _widths(population: Population, lif: fixed.Lif) -> Iterator[tuple[str, np.ndarray | float, int, int]]:
    yield "a threshold", lif.vth, 0, fixed.MAX_THRESHOLD
    yield "a current decay", lif.du, 0, fixed.DECAY_UNIT - 1
    yield "a voltage decay", lif.dv, 0, fixed.DECAY_UNIT - 1
    yield "a bias", lif.bias_mant, -fixed.MAX_BIAS, fixed.MAX_BIAS
    yield "a bias exponent", lif.bias_exp, 0, fixed.MAX_BIAS_EXPONENT
    yield "an inhibition between samples", lif.inhibition, 0, fixed.MAX_CURRENT - 1
    for part in population.projections:
        yield "a weight", part.weights, -fixed.MAX_WEIGHT, fixed.MAX_WEIGHT
        largest = 0 if isinstance(part.synapses, Kernel) else fixed.MAX_WEIGHT_EXPONENT
        yield "a weight exponent", part.exponent, 0, largest
