"""An engine that feeds each layer recorded spikes, and notes those that the layer could not have given."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.doubts import warn
from snn_deploy.engine.cells import CellRun, Fire, States, heaviside
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.ir.nodes import Parameters
from snn_deploy.words import counted

ROUNDING = 2e-5  # of the size of a potential; see `size_of`
OUTPUT_ROUNDING = 1e-4  # of the size of an output
SYSTEMATIC_TIES = 8  # rounding sends some ties each way; this many, all wrong, mean the other comparison
RARE_FLIPS = 1e-4  # of a layer's updates; chance alone flips about one in a million
SPARE_BITS = 2**8 - 1  # where these last bits of every float32 input are zero, sums are not rounded


@dataclass(frozen=True)
class Mismatch:
    """The first place where the two differ by more than rounding."""

    path: str
    detail: str

    def __str__(self) -> str:
        return f"layer {self.path} {self.detail}"


def layer_of(graph: ir.Graph, node: ir.Node) -> str:
    """Its path, or its name where one module holds several layers of neurons."""
    return node.name if sum(each.path == node.path for each in graph.spiking) > 1 else node.path


def spikes_differ(graph: ir.Graph, node: ir.Node, step: int, count: int) -> Mismatch:
    return Mismatch(layer_of(graph, node), f"differs first at step {step}, in {counted(count, 'spike')}")


def size_of(largest: Tensor) -> Tensor:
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


class Judge(SequenceEngine):
    def __init__(self, engine: SequenceEngine, recorded: ir.Trace, slack: Mapping[str, Tensor]) -> None:
        """`slack` is what a neuron's potential may be off by, beyond the usual rounding."""
        super().__init__(engine.graph, engine.device)
        self._recorded, self._slack = recorded.spikes, slack
        self.runs: dict[str, _JudgedRun] = {}

    def start(self, node: ir.Stateful, fire: Fire) -> CellRun:
        if node.name not in self._recorded:
            return super().start(node, fire)
        kind = _JudgedCell if isinstance(node, ir.Cell) else _JudgedNeuron
        self.runs[node.name] = kind(self.graph, node, self.parameters[node.name], self._recorded[node.name])
        self.runs[node.name].slack = self._slack.get(node.name, 0)
        return self.runs[node.name]


class _JudgedRun(CellRun):
    """Gives the recorded outputs, and notes where they cannot be its own."""

    slack: Tensor | float = 0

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
        self._tied_inputs: defaultdict[int, set[float]] = defaultdict(set)
        self._input: Tensor
        self._rounds, self._flips = False, 0

    def step(self, step: int, inputs: Sequence[Tensor]) -> Tensor:
        self._input = inputs[0].float()
        self._rounds = self._rounds or bool((self._input.view(torch.int32) & SPARE_BITS).any())
        return self._judged_step(step, inputs)

    def _judged_step(self, step: int, inputs: Sequence[Tensor]) -> Tensor:
        return super().step(step, inputs)

    def verdict(self) -> Mismatch | None:
        """Equal inputs are rounded alike, as 8-bit pixels are, so their ties are one piece of evidence."""
        systematic = any(
            self._wrong_ties[key] == ties >= SYSTEMATIC_TIES
            and (not self._rounds or len(self._tied_inputs[key]) >= SYSTEMATIC_TIES)
            for key, ties in self._ties.items()
        )
        mismatch = self._first_wrong or (self._first_wrong_tie if systematic else None)
        if not mismatch and self._flips >= max(SYSTEMATIC_TIES, RARE_FLIPS * self._recorded.size):
            warn(
                f"Many potentials of {layer_of(self._graph, self.node)} lie at its threshold, where rounding "
                "decides, so its spikes are not all the model's. Move the threshold by a hair to avoid that."
            )
        return mismatch

    def _given(self, step: int, like: Tensor) -> Tensor | None:
        if step - self.node.lag >= len(self._recorded):
            return None
        return torch.tensor(self._recorded[step - self.node.lag], device=like.device).to(like.dtype)

    def _grown(self, name: str, magnitude: Tensor) -> Tensor:
        self._largest[name] = torch.maximum(self._largest.get(name, magnitude), magnitude)
        return self._largest[name]

    def _note(self, step: int, wrong: Tensor) -> None:
        if self._first_wrong is None and wrong.any():
            self._first_wrong = spikes_differ(self._graph, self.node, step - self.node.lag, int(wrong.sum()))

    def _note_wrong_ties(self, step: int, comparison: int, wrong: Tensor) -> None:
        if count := int(wrong.sum()):
            self._wrong_ties[comparison] += count
            tied = self._input.expand_as(wrong)[wrong].unique()
            self._tied_inputs[comparison].update(tied[:SYSTEMATIC_TIES].tolist())
            self._first_wrong_tie = self._first_wrong_tie or spikes_differ(
                self._graph, self.node, step - self.node.lag, count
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
            self._flips += int(differs.sum())
            self._note(
                step, differs & ~(distance <= ROUNDING * (size_of(largest) + threshold.abs()) + self.slack)
            )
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

    def _judged_step(self, step: int, inputs: Sequence[Tensor]) -> Tensor:
        if step < self.node.lag or (given := self._given(step, inputs[0])) is None:
            return super()._judged_step(step, inputs)
        self._equal = []
        output, states = self.following(step, inputs, self.states)
        known = dict(zip(self.node.cell.formula.arguments, inputs, strict=True)) | dict(self.states)
        for name in self._real:
            self._grown(name, known[name].abs().expand_as(given))
        allowed = 0 if self._spikes else OUTPUT_ROUNDING * size_of(self._grown("", output.abs().nan_to_num()))
        differs = ~((output - given).abs() <= allowed)
        self._flips += int(differs.sum())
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
            nudge = ROUNDING * size_of(self._largest[name]) + self.slack
            for moved in (known | {name: known[name] + nudge}, known | {name: known[name] - nudge}):
                inputs = [moved[argument] for argument in cell.formula.arguments]
                yield self.following(step, inputs, {state: moved[state] for state in cell.initial})
