"""Whether a circuit is the plain chain of layers that NetX holds."""

from collections.abc import Iterator
from math import prod

from snn_deploy.targets import Blocker
from snn_exporters.loihi.circuit import Circuit, Host, Kernel, Population

MAX_DENSE = 2**26
NO_CLOCK = "and NetX has no clock to tell steps or samples apart."


def netx_blockers(circuit: Circuit, own_biases: bool = False) -> list[Blocker]:
    """lava-dl skips what it does not know without a word, so everything else is refused.

    With `own_biases` the integers came from a NetX file, and need no clock to bring their biases.
    """
    before = [Host.INPUT, *(population.name for population in circuit.populations)]
    reasons = [
        (population, reason)
        for population, source in zip(circuit.populations, before, strict=False)
        for reason in (
            _wrong_synapses(population, source, circuit.steps, own_biases),
            _wrong_neurons(population),
        )
        if reason
    ]
    return [
        Blocker(each.path, f"{reason} Use --target loihi2.")
        for each, reason in reasons or _too_dense(circuit)
    ]


def layers_of(circuit: Circuit) -> Iterator[tuple[Population, bool]]:
    """Each population, and whether it is a conv layer. After a dense layer there is no map to convolve."""
    convolves = True
    for population in circuit.populations:
        for part in population.projections[:1]:
            given = circuit[part.source].shape if isinstance(part.source, str) else part.input_shape
            convolves &= isinstance(part.synapses, Kernel) and part.input_shape == given
        yield population, convolves


def _wrong_synapses(population: Population, before: object, steps: int, own_biases: bool) -> str | None:
    parts = [part for part in population.projections if part.source is not Host.CLOCK]
    if population.feedback.size:
        return f"resets through a synapse to itself, {NO_CLOCK}"
    if any(tap.offset or len(tap.steps) < steps for part in parts for tap in part.taps):
        return f"follows a shift, a delay, a loop or a scale that varies by step, {NO_CLOCK}"
    if any(part.source != before for part in parts):
        return "takes a shortcut or a branch; NetX holds one chain of layers."
    if len(parts) > 1:
        return "needs two sets of synapses, for two branches or for padding that follows a padded layer."
    if len(parts) < len(population.projections) and not own_biases:
        return (
            "has a bias that varies by step or must enter Lava's current; NetX's is constant, and skips it."
        )
    if not parts or not parts[0].weights.any():
        return "has no weights but zeros, which lava-dl cannot load."
    return None


def _wrong_neurons(population: Population) -> str | None:
    if population.decay.size > 1 or population.synapse_decay.size > 1 or not population.shares_threshold:
        return "has decays or thresholds that differ between its neurons; a NetX layer has one of each."
    return None


def _too_dense(circuit: Circuit) -> Iterator[tuple[Population, str]]:
    for population, convolves in layers_of(circuit):
        size = population.size * prod(population.projections[0].input_shape)
        if not convolves and size > MAX_DENSE:
            yield population, f"would be a dense layer of {size:,} weights; the limit is {MAX_DENSE:,}."
