"""Decide whether a run that was recorded elsewhere is a run of this graph.

Another order of summation can flip a spike whose potential lies at the threshold, and one flip spreads.
So each layer is fed the recorded spikes, and may differ from them only within rounding of its threshold.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.engine.cells import heaviside
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.words import counted

ROUNDING = 2e-5  # of the largest potential that the sample has caused in the layer
OUTPUT_ROUNDING = 1e-4  # of the sample's largest output
SYSTEMATIC_TIES = 8  # rounding sends some ties each way; this many, all wrong, mean the other comparison


@dataclass(frozen=True)
class Mismatch:
    """The first place where the two differ by more than rounding."""

    path: str
    detail: str

    def __str__(self) -> str:
        return f"layer {self.path} {self.detail}"


def find_mismatch(engine: SequenceEngine, batch: np.ndarray, recorded: ir.Trace) -> Mismatch | None:
    """`engine` runs a graph whose shifts are not lowered. Neurons missing from the record run freely."""
    graph, judge = engine.graph, _Judge(recorded)
    with torch.no_grad():
        steps = engine.run(torch.tensor(batch), fire=judge.fire).cpu()
    if mismatch := judge.verdict(graph):
        return mismatch
    path, expected = graph[graph.output].path, graph.read_out(steps).numpy()
    if expected.shape != recorded.output.shape:
        return Mismatch(path, f"gives shape {recorded.output.shape} where {expected.shape} is expected")
    largest = np.maximum(steps.abs().transpose(0, 1).flatten(1).amax(1).numpy(), _per_sample_max(expected))
    error = _per_sample_max(expected - recorded.output)
    if not (error <= OUTPUT_ROUNDING * largest + 1e-7).all():
        return Mismatch(path, f"differs in the output by {error.max():.3g}")
    return None


def require_equal(graph: ir.Graph, expected: ir.Trace, found: ir.Trace) -> Mismatch | None:
    """For integer arithmetic, where there is no rounding to allow for."""
    for neuron in graph.neurons:
        if neuron.name in expected.spikes and neuron.name in found.spikes:
            wrong = expected.spikes[neuron.name] != found.spikes[neuron.name]
            if wrong.any():
                step = int(np.argwhere(wrong)[0, 0])
                return _spikes_differ(neuron, step, int(wrong[step].sum()))
    if not np.array_equal(expected.output, found.output):
        return Mismatch(graph[graph.output].path, "differs in the output")
    return None


def _per_sample_max(values: np.ndarray) -> np.ndarray:
    return np.abs(values).reshape(len(values), -1).max(axis=1)


def _spikes_differ(neuron: ir.Neuron, step: int, count: int) -> Mismatch:
    return Mismatch(neuron.path, f"differs first at step {step}, in {counted(count, 'spike')}")


@dataclass
class _Tally:
    largest: Tensor
    first_wrong: Mismatch | None = None
    first_wrong_tie: Mismatch | None = None
    ties: int = 0
    wrong_ties: int = 0


class _Judge:
    def __init__(self, recorded: ir.Trace) -> None:
        self._recorded = recorded
        self._tallies: dict[str, _Tally] = {}

    def fire(self, neuron: ir.Neuron, step: int, excess: Tensor) -> Tensor:
        own = heaviside(neuron, step, excess)
        if neuron.name not in self._recorded.spikes or step >= len(self._recorded.spikes[neuron.name]):
            return own
        given = torch.tensor(self._recorded.spikes[neuron.name][step], device=own.device).to(own.dtype)
        distance = excess.abs().flatten(1)
        largest = distance.amax(1, keepdim=True) + float(np.abs(neuron.threshold).max())
        tally = self._tallies.setdefault(neuron.name, _Tally(largest))
        tally.largest = torch.maximum(tally.largest, largest)
        tally.ties += distance.numel() - int(distance.count_nonzero())
        if not torch.equal(own, given):
            differs = (own != given).flatten(1)
            if wrong := int((differs & ~(distance <= ROUNDING * tally.largest)).sum()):
                tally.first_wrong = tally.first_wrong or _spikes_differ(neuron, step, wrong)
            if wrong_ties := int((differs & (distance == 0)).sum()):
                tally.wrong_ties += wrong_ties
                tally.first_wrong_tie = tally.first_wrong_tie or _spikes_differ(neuron, step, wrong_ties)
        return given

    def verdict(self, graph: ir.Graph) -> Mismatch | None:
        for tally in (self._tallies[n.name] for n in graph.neurons if n.name in self._tallies):
            if tally.first_wrong:
                return tally.first_wrong
            if tally.wrong_ties == tally.ties >= SYSTEMATIC_TIES:
                return tally.first_wrong_tie
        return None
