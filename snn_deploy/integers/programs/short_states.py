"""Which layers of neurons store their states in 16 bits: those where it is measured to be harmless.

The measure uses no labels, and counts spikes, of which even a few samples give thousands.
"""

from collections.abc import Callable, Mapping
from math import prod

import numpy as np
import torch

from snn_deploy import ir
from snn_deploy.integers.calibration import ReferenceRun
from snn_deploy.integers.comparison import shared_spikes, unexplained
from snn_deploy.integers.programs.network import IntegerProgram
from snn_deploy.program import COPY, Pointwise
from snn_deploy.program.widths import SHORT

FEWEST_VALUES = 1024  # of state in all; below this there is no memory to speak of
FEWEST_SAMPLES = 16  # different ones, for their peaks to stand for the data's
FEWEST_SPIKES = 1000  # of a layer
MOST_CHANGED = 0.005  # of a layer's spikes, when it is fed the float network's
MOST_UNEXPLAINED = 0.005  # of the output's variance, when all run freely
LEAST_LEAK = 1 / 128  # in a step: rounding stops a slower decay at over 3% of the layer's peak
NUDGE = 2.0**-10


def candidates(network: IntegerProgram, samples: np.ndarray, probe: ReferenceRun) -> set[str]:
    """The layers on which there is enough evidence, if they hold enough to matter."""
    program = network.program
    assert program.widths
    sizes = {
        name: len(node.initial) * prod(node.shape)
        for name, spikes in probe.spikes.items()
        if isinstance(node := program[name], Pointwise)
        and network.graph.bounds[name].whole
        and np.count_nonzero(spikes) >= FEWEST_SPIKES
        and not _leaks_slowly(network.exact[name])
    }
    if program.widths.state <= SHORT or sum(sizes.values()) < FEWEST_VALUES:
        return set()
    varied = len({hash(sample.tobytes()) for sample in samples}) >= FEWEST_SAMPLES
    return {name for name, size in sizes.items() if size and varied}


def _leaks_slowly(node: ir.Node) -> bool:
    """Whether a state at rest loses so little in a step that 16 bits keep it. No sample shows that."""
    assert isinstance(node, Pointwise)
    formula = node.formula
    at_rest = {name: torch.tensor(x).double() for name, x in node.arrays().items()}
    at_rest |= dict.fromkeys(formula.arguments, torch.zeros((), dtype=torch.float64))

    def apply(function: str, operands: list[torch.Tensor]) -> torch.Tensor:
        return operands[0] if function == COPY else ir.FUNCTIONS[function].evaluate(*operands)

    def updated(state: str, nudge: float) -> torch.Tensor:
        return formula.run(at_rest | {state: at_rest[state] + nudge}, apply)[node.updates[state]]

    leaks = ((1 - (updated(state, NUDGE) - updated(state, 0)) / NUDGE).abs() for state in node.updates)
    return any(((leak > np.finfo(np.float32).eps) & (leak < LEAST_LEAK)).any() for leak in leaks)


def shortened(
    wide: IntegerProgram,
    layers: Mapping[str, float],
    probe: ReferenceRun,
    build: Callable[[Mapping[str, float]], IntegerProgram],
) -> IntegerProgram:
    """`wide`, with short states in those `layers` that bear it. Each comes with the peak of its states."""
    short = build(layers)
    before, after = (each.run(probe.samples, probe.spikes).spikes for each in (wide, short))
    kept = {
        name: peak
        for name, peak in layers.items()
        if shared_spikes(after[name], before[name]) >= 1 - MOST_CHANGED
    }
    if not kept:
        return wide
    short = short if kept == layers else build(kept)
    read_out = wide.graph.without_head().read_out
    wanted, found = (read_out(each.run(probe.samples).output) for each in (wide, short))
    return short if unexplained(wanted, found) <= MOST_UNEXPLAINED else wide
