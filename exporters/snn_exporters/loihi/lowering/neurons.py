"""A graph's neuron as Lava's LIF, which has a current u and a potential v, and sets v to zero at a spike.

Two constructions cover the rest of the LIF family:
- A potential that must outlive a spike is kept in u. A synapse from the neuron to itself subtracts.
- For a reset value other than zero, v counts from an origin: it holds the model's potential less that origin.
"""

from dataclasses import replace

import numpy as np

from snn_deploy import ir
from snn_exporters.loihi.circuit import ZERO, Population, Role, flat
from snn_exporters.synapses import maps, sums
from snn_exporters.synapses.sums import SpikeSum


def keeps_potential_in_current(node: ir.Node, steps: int) -> bool:
    """Whether a later step depends on the potential that the neuron had when it fired."""
    if not isinstance(node, ir.Neuron) or node.reset is ir.Reset.TO_VALUE or steps == 1:
        return False
    return bool(node.decay.any()) or node.reset is ir.Reset.SUBTRACT_NEXT


def filters_in_synapses(node: ir.Node, steps: int) -> bool:
    """Whether u is taken, so that a synaptic decay needs delayed copies of the synapses."""
    decays = isinstance(node, ir.Neuron) and node.synapse_decay is not None and node.synapse_decay.any()
    return bool(decays) and keeps_potential_in_current(node, steps)


def unrolled(node: ir.Integrator, given: SpikeSum, steps: int) -> SpikeSum:
    """The potential of an integrator as a sum of its delayed inputs, since only spikes travel."""
    decays = [node.decay] if node.synapse_decay is None else [node.decay, node.synapse_decay]
    return sums.filtered(_gained(node, given, steps), decays, steps)


def as_population(
    node: ir.Dynamics, blank: Population, given: SpikeSum, steps: int
) -> tuple[Population, SpikeSum]:
    """`blank` with the node's dynamics, and the input to its u."""
    current, decay = _gained(node, given, steps), flat(node.decay, node.shape)
    synapse_decay = ZERO if node.synapse_decay is None else flat(node.synapse_decay, node.shape)
    if not isinstance(node, ir.Neuron):
        return replace(blank, decay=decay, synapse_decay=synapse_decay), current
    reset_value, feedback = flat(node.reset_value, node.shape), []
    rest = reset_value if node.reset is ir.Reset.TO_VALUE else ZERO
    if keeps_potential_in_current(node, steps):
        if node.synapse_decay is not None and filters_in_synapses(node, steps):
            current = sums.filtered(current, [node.synapse_decay], steps)
        if node.reset is not ir.Reset.NONE:
            feedback = [-reset_value * decay if node.reset is ir.Reset.SUBTRACT else -reset_value]
        decay, synapse_decay = ZERO, decay
    threshold = flat(node.threshold, node.shape)
    origin = _origin(threshold, rest, node.inclusive)
    if (restored := decay * (rest - origin)).any():
        # A spike sets v to the origin. One synapse lifts it to the reset value, and a second clears u.
        feedback = [restored, -synapse_decay * restored]
    feedback = [weights for weights in feedback[: steps - 1] if weights.any()]
    population = replace(
        blank,
        role=Role.NEURON,
        decay=decay,
        synapse_decay=synapse_decay,
        bias=(decay - 1) * origin,
        threshold=flat(threshold - origin, (blank.size,)),
        inclusive=node.inclusive,
        feedback=np.stack(np.broadcast_arrays(*feedback)) if feedback else blank.feedback,
    )
    return population, _started(population, current, origin, node.lag, steps)


def _gained(node: ir.Dynamics, given: SpikeSum, steps: int) -> SpikeSum:
    """The input times the node's gain, and zero before the node's first step."""
    terms = sums.weighted(sums.within(given.terms, node.lag, steps), maps.scale(node.gain, node.shape))
    constant = given.constant * node.gain.astype(float)
    if node.lag:
        constant = np.broadcast_to(constant, (steps, *node.shape)).copy()
        constant[: node.lag] = 0
    return SpikeSum(tuple(terms), constant)


def _origin(threshold: np.ndarray, rest: np.ndarray, inclusive: bool) -> np.ndarray:
    """The reset value, unless the threshold is below that: Loihi's threshold cannot be negative."""
    gap = threshold - rest
    typical = np.median(gap[gap > 0]) if (gap > 0).any() else np.median(abs(gap)) or 1.0
    return np.where(gap <= 0 if inclusive else gap < 0, threshold - typical, rest)


def _started(population: Population, current: SpikeSum, origin: np.ndarray, lag: int, steps: int) -> SpikeSum:
    """Add what cancels the bias until step `lag`, and then starts the model's potential from zero."""
    decayed_origin = population.decay * origin
    charges_while_waiting = lag > 0 and population.bias.any()
    if not (decayed_origin.any() or charges_while_waiting):
        return current
    wanted_u = np.zeros((steps + 1, population.size))  # from the step before the first
    wanted_u[1 : lag + 1], wanted_u[lag + 1] = -population.bias, -decayed_origin
    needed = wanted_u[1:] - population.synapse_decay * wanted_u[:-1]
    return SpikeSum(current.terms, current.constant + needed.reshape(steps, *current.shape))
