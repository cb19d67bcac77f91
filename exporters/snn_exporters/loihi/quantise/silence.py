"""The inhibition that keeps a loop from firing between samples. It must not make the current wrap."""

from math import ceil, floor

import numpy as np

from snn_exporters.loihi import fixed
from snn_exporters.loihi.form import Circuit, Host, Population


def current_limit(circuit: Circuit, population: Population) -> float:
    """What the current may reach within a sample."""
    if not population.inhibited_steps:
        return fixed.MAX_CURRENT
    if all(isinstance(part.source, Host) for part in population.projections):
        return _balanced(population)
    # Other layers go on firing in the idle steps.
    growth = _built_up(population, circuit.hardware_period) / _built_up(population, circuit.steps)
    return _balanced(population) / growth


def inhibition(circuit: Circuit, rounded: Population, lif: fixed.Lif, input_limit: int) -> tuple[int, bool]:
    """Its strength, and whether that silences the population whatever the input."""
    if not rounded.inhibited_steps:
        return 0, True
    own = lif.feedback * 2.0**lif.feedback_exp
    sums = np.array([own.clip(min=0).sum(axis=0).max(), -own.clip(max=0).sum(axis=0).min()])
    for part in rounded.projections:
        if part.source is not Host.INPUT:
            sums += np.ceil(part.largest_sums())
        elif rounded.synapse_decay.any():  # else it is over when the sample is
            sums += ceil(sum(part.largest_sums()) * input_limit)
    most, least = sums * _built_up(rounded, circuit.hardware_period)
    needed = ceil(most + abs(lif.bias_mant).max() * 2.0 ** (lif.bias_exp - fixed.STATE_SHIFT) + 1)
    if needed * _built_up(rounded, rounded.inhibited_steps) + least < fixed.MAX_CURRENT:
        return needed, True
    return floor(_balanced(rounded)), False


def _balanced(population: Population) -> float:
    """The inhibition that outweighs a current of its own size, and does not wrap the negative of that."""
    return fixed.MAX_CURRENT / (1 + _built_up(population, population.inhibited_steps))


def _built_up(population: Population, steps: int) -> float:
    """The current after a constant input of 1."""
    kept = np.rint(population.synapse_decay.max() * fixed.DECAY_UNIT) / fixed.DECAY_UNIT
    return float((kept ** np.arange(steps)).sum())
