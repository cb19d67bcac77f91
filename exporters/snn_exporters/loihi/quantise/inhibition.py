"""The inhibition that keeps a population from firing between samples.

A spike in those steps would travel round a loop into the next sample. The inhibition must outweigh all
other input, and yet not take the current below -2**23, where it wraps to a large positive value.
"""

from math import ceil, floor
from typing import NamedTuple

import numpy as np

from snn_exporters.loihi import fixed
from snn_exporters.loihi.circuit import Circuit, Host, Population


class Inhibition(NamedTuple):
    strength: int
    certain: bool  # it silences the population whatever the input, not only within the calibrated range


def current_limit(circuit: Circuit, population: Population) -> float:
    """What the current may reach within a sample, to leave room for the inhibition."""
    if not population.inhibited_steps:
        return fixed.MAX_CURRENT
    if all(isinstance(part.source, Host) for part in population.projections):
        return _strongest(population)
    # Other layers go on firing in the idle steps, so the current goes on growing.
    growth = _built_up(population, circuit.hardware_period) / _built_up(population, circuit.steps)
    return _strongest(population) / growth


def inhibition(circuit: Circuit, rounded: Population, lif: fixed.Lif, input_limit: int) -> Inhibition:
    """Enough for the worst input, if that cannot wrap; else enough for currents within `current_limit`."""
    if not rounded.inhibited_steps:
        return Inhibition(0, certain=True)
    own = lif.feedback * 2.0**lif.feedback_exp
    extremes = np.array([own.clip(min=0).sum(axis=0).max(), -own.clip(max=0).sum(axis=0).min()])
    for part in rounded.projections:
        if part.source is not Host.INPUT:
            extremes += np.ceil(part.largest_sums())
        elif rounded.synapse_decay.any():  # else the input's effect ends with the sample
            extremes += ceil(sum(part.largest_sums()) * input_limit)
    upward, downward = extremes * _built_up(rounded, circuit.hardware_period)
    needed = ceil(upward + abs(lif.bias_mant).max() * 2.0 ** (lif.bias_exp - fixed.STATE_SHIFT) + 1)
    if needed * _built_up(rounded, rounded.inhibited_steps) + downward < fixed.MAX_CURRENT:
        return Inhibition(needed, certain=True)
    return Inhibition(floor(_strongest(rounded)), certain=False)


def _strongest(population: Population) -> float:
    """The largest x that cancels a current of x, and does not wrap a current of -x."""
    return fixed.MAX_CURRENT / (1 + _built_up(population, population.inhibited_steps))


def _built_up(population: Population, steps: int) -> float:
    """The current after a constant input of 1."""
    kept = np.rint(population.synapse_decay.max() * fixed.DECAY_UNIT) / fixed.DECAY_UNIT
    return float((kept ** np.arange(steps)).sum())
