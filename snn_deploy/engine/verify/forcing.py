"""Teacher forcing: each layer is fed recorded spikes, and notes those that it could not have given itself."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby
from math import prod

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.engine.batching import VALUES_AT_ONCE
from snn_deploy.engine.cells import CellRun, Fire, States, heaviside
from snn_deploy.engine.sequence import Observe, SequenceEngine
from snn_deploy.engine.verify.mismatch import Mismatch, layer_of, spikes_differ
from snn_deploy.engine.verify.tolerances import (
    OUTPUT_ROUNDING,
    RARE_FLIPS,
    ROUNDING,
    SPARE_BITS,
    SYSTEMATIC_TIES,
    size_of,
)
from snn_deploy.ir.nodes import Parameters
from snn_deploy.messages.diagnostics import warn


class CheckingEngine(SequenceEngine):
    """It computes `forced` layers too: their states follow the record, and `runs` note where it errs."""

    def __init__(self, engine: SequenceEngine, slack: Mapping[str, Tensor]) -> None:
        """`slack` is what a neuron's potential may be off by, beyond the usual rounding."""
        super().__init__(engine.graph, engine.device)
        self._slack = slack
        self._forced: ir.Spikes = {}
        self.runs: dict[str, _ForcedRun] = {}

    def run(
        self,
        batch: Tensor,
        fire: Fire = heaviside,
        observe: Observe | None = None,
        forced: ir.Spikes | None = None,
    ) -> Tensor:
        self._forced = forced or {}
        return super().run(batch, fire, observe)

    def _stages_for(self, samples: int) -> Sequence[Sequence[ir.Node]]:
        """Large layers go a step at a time together, so that none of them is held for all steps."""
        graph = self.graph

        def is_large(stage: Sequence[ir.Node]) -> bool:
            node = stage[0]
            if not node.inputs or node.name in graph.static or isinstance(node, ir.Shift):
                return False
            sizes = (prod(shape) for each in stage for shape in (each.shape, *graph.given_shapes(each)))
            return max(sizes) * self.duration * samples > VALUES_AT_ONCE

        stages: list[Sequence[ir.Node]] = []
        for large, group in groupby(self.stages, is_large):
            run = list(group)
            stages += [[node for stage in run for node in stage]] if large else run
        return stages

    def start(self, node: ir.Stateful, fire: Fire) -> CellRun:
        if node.name not in self._forced:
            return super().start(node, fire)
        kind = _ForcedCell if isinstance(node, ir.Cell) else _ForcedNeuron
        name = node.name
        self.runs[name] = kind(
            self.graph, node, self.parameters[name], self._forced[name], self._slack.get(name, 0)
        )
        return self.runs[name]


class _ForcedRun(CellRun):
    """Gives the recorded outputs, and notes where they cannot be its own."""

    def __init__(
        self,
        graph: ir.Graph,
        node: ir.Stateful,
        parameters: Parameters,
        recorded: np.ndarray,
        slack: Tensor | float,
    ) -> None:
        super().__init__(node, parameters, heaviside)
        self._graph, self._recorded, self._slack = graph, recorded, slack
        self._largest: dict[str, Tensor] = {}
        self._first_wrong: Mismatch | None = None
        self._first_wrong_tie: Mismatch | None = None
        self._ties: Counter[int] = Counter()  # for each comparison of the formula
        self._wrong_ties: Counter[int] = Counter()
        self._tied_inputs: defaultdict[int, set[float]] = defaultdict(set)
        self._input: Tensor
        self._input_is_rounded, self._flips = False, 0

    def step(self, step: int, inputs: Sequence[Tensor]) -> Tensor:
        self._input = inputs[0].float()
        self._input_is_rounded = self._input_is_rounded or bool(
            (self._input.view(torch.int32) & SPARE_BITS).any()
        )
        return self._forced_step(step, inputs)

    def _forced_step(self, step: int, inputs: Sequence[Tensor]) -> Tensor:
        return super().step(step, inputs)

    def mismatch(self) -> Mismatch | None:
        """The first spike that rounding cannot explain, or else ties that all fell the other way.

        Equal inputs, such as 8-bit pixels, are rounded alike, so their ties count as one piece of evidence.
        """
        systematic = any(
            self._wrong_ties[key] == ties >= SYSTEMATIC_TIES
            and (not self._input_is_rounded or len(self._tied_inputs[key]) >= SYSTEMATIC_TIES)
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
        """The recorded output of this step, unless the record has ended."""
        if step - self.node.lag >= len(self._recorded):
            return None
        return torch.tensor(self._recorded[step - self.node.lag], device=like.device).to(like.dtype)

    def _running_maximum(self, name: str, magnitude: Tensor) -> Tensor:
        if name not in self._largest:
            self._largest[name] = magnitude.clone(memory_format=torch.contiguous_format)
        return self._largest[name].clamp_(min=magnitude)

    def _note_wrong_spikes(self, step: int, wrong: Tensor) -> None:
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


class _ForcedNeuron(_ForcedRun):
    def apply(self, step: int, function: str, operands: list[Tensor]) -> Tensor:
        own = super().apply(step, function, operands)
        if function not in ("gt", "ge") or (given := self._given(step, own)) is None:
            return own
        potential, threshold = operands
        distance = (potential - threshold).abs_()
        largest = self._running_maximum("v", distance)
        self._ties[0] += distance.numel() - int(distance.count_nonzero())
        if not torch.equal(own, given):
            differs = own != given
            self._flips += int(differs.sum())
            self._note_wrong_spikes(
                step, differs & ~(distance <= ROUNDING * (size_of(largest) + threshold.abs()) + self._slack)
            )
            self._note_wrong_ties(step, 0, differs & (distance == 0))
        return given


class _ForcedCell(_ForcedRun):
    """A cell may compare in several places, so there is no one distance from a threshold.

    Where its output differs, each real input or state is moved by its rounding, to see if that explains it.
    """

    def __init__(
        self,
        graph: ir.Graph,
        node: ir.Stateful,
        parameters: Parameters,
        recorded: np.ndarray,
        slack: Tensor | float,
    ) -> None:
        super().__init__(graph, node, parameters, recorded, slack)
        cell = node.cell
        bounds = cell.all_bounds([graph.bounds[name] for name in cell.inputs])
        self._real = [name for name in (*cell.formula.arguments, *cell.initial) if not bounds[name].whole]
        self._spikes = bounds[cell.formula.result].whole
        self._equal: list[Tensor] = []

    def apply(self, step: int, function: str, operands: list[Tensor]) -> Tensor:
        if function in ("gt", "ge"):
            self._equal.append(operands[0] == operands[1])
        return super().apply(step, function, operands)

    def _forced_step(self, step: int, inputs: Sequence[Tensor]) -> Tensor:
        if step < self.node.lag or (given := self._given(step, inputs[0])) is None:
            return super()._forced_step(step, inputs)
        self._equal = []
        output, states = self.following(step, inputs, self.states)
        known = dict(zip(self.node.cell.formula.arguments, inputs, strict=True)) | dict(self.states)
        for name in self._real:
            self._running_maximum(name, known[name].abs().expand_as(given))
        allowed = (
            0
            if self._spikes
            else OUTPUT_ROUNDING * size_of(self._running_maximum("", output.abs().nan_to_num()))
        )
        differs = ~((output - given).abs() <= allowed)
        self._flips += int(differs.sum())
        for comparison, equal in enumerate(self._equal):
            self._ties[comparison] += int(equal.expand_as(given).sum())
            self._note_wrong_ties(step, comparison, equal & differs)
        if differs.any():
            for other, following in self._nudged(step, known):
                explained = differs & ((other - given).abs() <= allowed)
                states = {name: following[name].where(explained, values) for name, values in states.items()}
                differs &= ~explained
        self._note_wrong_spikes(step, differs)
        self.states = states
        return given

    def _nudged(self, step: int, known: dict[str, Tensor]) -> Iterator[tuple[Tensor, States]]:
        cell = self.node.cell
        for name in self._real:
            nudge = ROUNDING * size_of(self._largest[name]) + self._slack
            for moved in (known | {name: known[name] + nudge}, known | {name: known[name] - nudge}):
                inputs = [moved[argument] for argument in cell.formula.arguments]
                yield self.following(step, inputs, {state: moved[state] for state in cell.initial})
