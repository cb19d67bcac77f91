"""A graph's neuron in terms of Lava's, which has two states: u, and v, which a spike sets to zero.

A potential that must outlive a spike is kept in u, and a synapse from the neuron to itself subtracts.
"""

from dataclasses import replace

import numpy as np

from snn_deploy import ir
from snn_exporters.loihi.form import ZERO, Population, Role, flat
from snn_exporters.synapses import flows, maps
from snn_exporters.synapses.flows import Flow


def keeps_potential_in_current(node: ir.Node, steps: int) -> bool:
    if not isinstance(node, ir.Neuron) or node.reset is ir.Reset.TO_VALUE or steps == 1:
        return False
    return bool(node.decay.any()) or node.reset is ir.Reset.SUBTRACT_NEXT


def gained(node: ir.Dynamics, flow: Flow, steps: int) -> Flow:
    """What enters the node's current."""
    terms = flows.weighted(flows.within(flow.terms, node.lag, steps), maps.scale(node.gain, node.shape))
    constant = flow.constant * node.gain.astype(float)
    if node.lag:
        constant = np.multiply.outer(np.arange(steps) >= node.lag, np.ones(node.shape)) * constant
    return Flow(tuple(terms), constant)


def unrolled(node: ir.Integrator, flow: Flow, steps: int) -> Flow:
    """The potential of an integrator as a sum of its delayed inputs, since only spikes travel."""
    decays = [node.decay] if node.synapse_decay is None else [node.decay, node.synapse_decay]
    return flows.filtered(gained(node, flow, steps), decays, steps)


def as_population(node: ir.Dynamics, blank: Population, flow: Flow, steps: int) -> tuple[Population, Flow]:
    """The population, without projections, and what flows into its u."""
    flow, decay = gained(node, flow, steps), flat(node.decay, node.shape)
    synapse_decay = ZERO if node.synapse_decay is None else flat(node.synapse_decay, node.shape)
    if not isinstance(node, ir.Neuron):
        return replace(blank, decay=decay, synapse_decay=synapse_decay), flow
    value, feedback = flat(node.reset_value, node.shape), []
    rest = value if node.reset is ir.Reset.TO_VALUE else ZERO
    if keeps_potential_in_current(node, steps):
        if node.synapse_decay is not None and synapse_decay.any():  # no state is left for it
            flow = flows.filtered(flow, [node.synapse_decay], steps)
        if node.reset is not ir.Reset.NONE:
            feedback = [-value * decay if node.reset is ir.Reset.SUBTRACT else -value]
        decay, synapse_decay = ZERO, decay
    threshold = flat(node.threshold, node.shape)
    origin = _origin(threshold, rest, node.inclusive)
    if (restored := decay * (rest - origin)).any():
        # The second synapse takes back what the first leaves in u.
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
    return population, _started(population, flow, origin, node.lag, steps)


def _origin(threshold: np.ndarray, rest: np.ndarray, inclusive: bool) -> np.ndarray:
    """The potential that v counts from: the reset value, or one low enough for a threshold without a sign."""
    gap = threshold - rest
    typical = np.median(gap[gap > 0]) if (gap > 0).any() else np.median(abs(gap)) or 1.0
    return np.where(gap <= 0 if inclusive else gap < 0, threshold - typical, rest)


def _started(population: Population, flow: Flow, origin: np.ndarray, lag: int, steps: int) -> Flow:
    """The flow with what holds v at zero until step `lag`, and then starts the potential from zero."""
    kick = population.decay * origin
    if not (kick.any() or (lag and population.bias.any())):
        return flow
    direct = np.zeros((steps + 1, population.size))
    direct[1 : lag + 1], direct[lag + 1] = -population.bias, -kick
    through_u = direct[1:] - population.synapse_decay * direct[:-1]
    return Flow(flow.terms, flow.constant + through_u.reshape(steps, *flow.constant.shape[1:]))
