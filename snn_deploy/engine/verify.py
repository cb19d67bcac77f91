"""Decide whether a run that was recorded elsewhere is a run of this graph.

Another order of summation can flip a spike whose potential lies at the threshold, and one flip spreads.
So each layer is fed the recorded spikes, and may differ from them only within rounding of its threshold.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.engine.cells import CellRun, Fire, States, heaviside
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.ir.nodes import Parameters
from snn_deploy.words import counted

ROUNDING = 2e-5  # of the size of a potential; see `_size`
OUTPUT_ROUNDING = 1e-4  # of the size of an output
SYSTEMATIC_TIES = 8  # rounding sends some ties each way; this many, all wrong, mean the other comparison


@dataclass(frozen=True)
class Mismatch:
    """The first place where the two differ by more than rounding."""

    path: str
    detail: str

    def __str__(self) -> str:
        return f"layer {self.path} {self.detail}"


def find_mismatch(engine: SequenceEngine, batch: np.ndarray, recorded: ir.Trace) -> Mismatch | None:
    """Neurons that are missing from the record run freely."""
    graph, judge = engine.graph, _Judge(engine, recorded)
    for node in graph.spiking:
        shape = (graph.steps, len(batch), *node.shape)
        if node.name in recorded.spikes and recorded.spikes[node.name].shape != shape:
            return Mismatch(node.path, f"gives shape {recorded.spikes[node.name].shape}, not {shape}")
    with torch.no_grad():
        steps = judge.run(torch.tensor(batch)).cpu()
    verdicts = (judge.runs[node.name].verdict() for node in graph.spiking if node.name in judge.runs)
    return next(filter(None, verdicts), None) or _output_mismatch(graph, steps, recorded.output)


def require_equal(graph: ir.Graph, expected: ir.Trace, found: ir.Trace) -> Mismatch | None:
    """For integer arithmetic, where there is no rounding to allow for."""
    for node in graph.spiking:
        if node.name in expected.spikes and node.name in found.spikes:
            wrong = expected.spikes[node.name] != found.spikes[node.name]
            if wrong.any():
                step = int(np.argwhere(wrong)[0, 0])
                return _spikes_differ(node, step, int(wrong[step].sum()))
    if expected.output.shape != found.output.shape:
        return _other_shape(graph, expected.output, found.output)
    if (wrong := expected.output != found.output).any():
        return Mismatch(graph[graph.output].path, f"differs in the output{_when(graph, wrong)}")
    return None


def _output_mismatch(graph: ir.Graph, steps: Tensor, found: np.ndarray) -> Mismatch | None:
    expected = graph.read_out(steps)
    if expected.shape != found.shape:
        return _other_shape(graph, expected.numpy(), found)
    if graph.head:
        largest = torch.cat([steps.abs().amax(0).flatten(1), expected.abs().reshape(len(found), -1)], dim=1)
        size = largest.amax(1).view(-1, *[1] * (found.ndim - 1))
    else:
        size = graph.read_out(_size(steps.abs().amax(0))[None])
        size = torch.maximum(size, expected.abs())
    error = np.abs(expected.numpy() - found)
    if (wrong := ~(error <= OUTPUT_ROUNDING * size.numpy() + 1e-7)).any():
        return Mismatch(
            graph[graph.output].path, f"differs in the output by {error.max():.3g}{_when(graph, wrong)}"
        )
    return None


def _other_shape(graph: ir.Graph, expected: np.ndarray, found: np.ndarray) -> Mismatch:
    return Mismatch(graph[graph.output].path, f"gives shape {found.shape} where {expected.shape} is expected")


def _when(graph: ir.Graph, wrong: np.ndarray) -> str:
    if graph.readout is not ir.Readout.STEPS or graph.head:
        return f", after step {graph.steps - 1}"
    axis = -1 if graph.output_layout is ir.Layout.TIME_LAST else 1
    return f", first at step {np.argwhere(wrong)[:, axis].min()}"


def _spikes_differ(node: ir.Node, step: int, count: int) -> Mismatch:
    return Mismatch(node.path, f"differs first at step {step}, in {counted(count, 'spike')}")


def _size(largest: Tensor) -> Tensor:
    """What rounding is measured against, from the largest magnitudes so far, [batch, *shape].

    A small sum may have large terms, so an element borrows from its channel and from the layer's median.
    It does not borrow from an outsized channel, which would hide every fault in the others.
    """
    by_sample = largest.flatten(1)
    channels = [
        largest.amax([a for a in range(largest.ndim) if a != axis], True) for axis in (1, largest.ndim - 1)
    ]
    column = (-1, *[1] * (largest.ndim - 1))
    # A layer that is mostly silent has a median of zero, so zeros are left out.
    typical = by_sample.where(by_sample > 0, torch.nan).nanmedian(1).values.nan_to_num().view(column)
    return torch.minimum(torch.minimum(*channels) + 4 * typical, by_sample.amax(1).view(column))


class _Judge(SequenceEngine):
    def __init__(self, engine: SequenceEngine, recorded: ir.Trace) -> None:
        super().__init__(engine.graph, engine.device)
        self._recorded = recorded.spikes
        self.runs: dict[str, _JudgedRun] = {}

    def start(self, node: ir.Stateful, fire: Fire) -> CellRun:
        if node.name not in self._recorded:
            return super().start(node, fire)
        kind = _JudgedCell if isinstance(node, ir.Cell) else _JudgedNeuron
        self.runs[node.name] = kind(self.graph, node, self.parameters[node.name], self._recorded[node.name])
        return self.runs[node.name]


class _JudgedRun(CellRun):
    """Gives the recorded outputs, and notes where they cannot be its own."""

    def __init__(
        self, graph: ir.Graph, node: ir.Stateful, parameters: Parameters, recorded: np.ndarray
    ) -> None:
        super().__init__(node, parameters, heaviside)
        self._graph, self._recorded = graph, recorded
        self._largest: dict[str, Tensor] = {}
        self._first_wrong: Mismatch | None = None
        self._first_wrong_tie: Mismatch | None = None
        self._ties: Counter[int] = Counter()  # for each comparison of the formula
        self._wrong_ties: Counter[int] = Counter()

    def verdict(self) -> Mismatch | None:
        systematic = any(self._wrong_ties[key] == ties >= SYSTEMATIC_TIES for key, ties in self._ties.items())
        return self._first_wrong or (self._first_wrong_tie if systematic else None)

    def _given(self, step: int, like: Tensor) -> Tensor | None:
        if step - self.node.lag >= len(self._recorded):
            return None
        return torch.tensor(self._recorded[step - self.node.lag], device=like.device).to(like.dtype)

    def _grown(self, name: str, magnitude: Tensor) -> Tensor:
        self._largest[name] = torch.maximum(self._largest.get(name, magnitude), magnitude)
        return self._largest[name]

    def _note(self, step: int, wrong: Tensor) -> None:
        if self._first_wrong is None and wrong.any():
            self._first_wrong = _spikes_differ(self.node, step - self.node.lag, int(wrong.sum()))

    def _note_wrong_ties(self, step: int, comparison: int, wrong: Tensor) -> None:
        if count := int(wrong.sum()):
            self._wrong_ties[comparison] += count
            self._first_wrong_tie = self._first_wrong_tie or _spikes_differ(
                self.node, step - self.node.lag, count
            )


class _JudgedNeuron(_JudgedRun):
    def apply(self, step: int, function: str, operands: list[Tensor]) -> Tensor:
        own = super().apply(step, function, operands)
        if function not in ("gt", "ge") or (given := self._given(step, own)) is None:
            return own
        potential, threshold = operands
        distance = (potential - threshold).abs_()
        largest = self._grown("v", distance)
        self._ties[0] += distance.numel() - int(distance.count_nonzero())
        if not torch.equal(own, given):
            differs = own != given
            self._note(step, differs & ~(distance <= ROUNDING * (_size(largest) + threshold.abs())))
            self._note_wrong_ties(step, 0, differs & (distance == 0))
        return given


class _JudgedCell(_JudgedRun):
    """A cell may decide in several places. Where it differs, one of its real numbers is moved by rounding."""

    def __init__(
        self, graph: ir.Graph, node: ir.Stateful, parameters: Parameters, recorded: np.ndarray
    ) -> None:
        super().__init__(graph, node, parameters, recorded)
        cell = node.cell
        bounds = cell.all_bounds([graph.bounds[name] for name in cell.inputs])
        self._real = [name for name in (*cell.formula.arguments, *cell.initial) if not bounds[name].whole]
        self._spikes = bounds[cell.formula.result].whole
        self._equal: list[Tensor] = []

    def apply(self, step: int, function: str, operands: list[Tensor]) -> Tensor:
        if function in ("gt", "ge"):
            self._equal.append(operands[0] == operands[1])
        return super().apply(step, function, operands)

    def step(self, step: int, inputs: Sequence[Tensor]) -> Tensor:
        if step < self.node.lag or (given := self._given(step, inputs[0])) is None:
            return super().step(step, inputs)
        self._equal = []
        output, states = self.following(step, inputs, self.states)
        known = dict(zip(self.node.cell.formula.arguments, inputs, strict=True)) | dict(self.states)
        for name in self._real:
            self._grown(name, known[name].abs().expand_as(given))
        allowed = 0 if self._spikes else OUTPUT_ROUNDING * _size(self._grown("", output.abs().nan_to_num()))
        differs = ~((output - given).abs() <= allowed)
        for comparison, equal in enumerate(self._equal):
            self._ties[comparison] += int(equal.expand_as(given).sum())
            self._note_wrong_ties(step, comparison, equal & differs)
        for other, following in self._nudged(step, known) if differs.any() else ():
            mended = differs & ((other - given).abs() <= allowed)
            states = {name: following[name].where(mended, values) for name, values in states.items()}
            differs &= ~mended
        self._note(step, differs)
        self.states = states
        return given

    def _nudged(self, step: int, known: dict[str, Tensor]) -> Iterator[tuple[Tensor, States]]:
        cell = self.node.cell
        for name in self._real:
            nudge = ROUNDING * _size(self._largest[name])
            for moved in (known | {name: known[name] + nudge}, known | {name: known[name] - nudge}):
                inputs = [moved[argument] for argument in cell.formula.arguments]
                yield self.following(step, inputs, {state: moved[state] for state in cell.initial})
