"""Check a captured graph against the model, on samples other than the recorded one."""

from collections import Counter
from contextlib import suppress
from dataclasses import replace
from math import prod

import numpy as np
from torch import nn

from snn_deploy import ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.engine.verify import Mismatch, find_mismatch
from snn_deploy.frontends.pytorch.rolling.steps import RunOverTime
from snn_deploy.frontends.pytorch.source import InBatches, TorchSource
from snn_deploy.frontends.pytorch.tracing.probe import run_batch
from snn_deploy.frontends.pytorch.tracing.run import WEIGHTS_CHANGE
from snn_deploy.ir import Layout
from snn_deploy.messages.errors import Blocker, DeployError, Refusal
from snn_deploy.watch.feeding import ASK_FOR_STEPS, Example, Way
from snn_deploy.watch.garbage import release_freed_memory
from snn_deploy.watch.harness import Harness
from snn_deploy.watch.sites import modules_as_shown

LOUDER = 4  # than the largest value of the examples
GAINS = (16, 256, 4096)  # by which the loud sample grows while neurons do not respond to it
QUIET_SHARE = 0.125  # of a sample's values stay


class GraphCheck:
    """A run of the model on a few samples: a real one, a loud one and a quiet one."""

    def __init__(self, harness: Harness, way: Way, traced: RunOverTime, steps: int) -> None:
        example, feeding = way
        self._harness, self._feeding, self._traced, self._steps = harness, feeding, traced, steps
        self._size = harness.fixed_batch.size if harness.fixed_batch else None  # on which the model is judged
        self._singly = self._size == 1
        self._weights = _sums_of_weights(harness.pristine)
        size = 4 if steps == 3 else 3  # so that the batch axis of the output is not taken for time
        try:
            self._run(_with_extremes(example, size))
        except DeployError:  # it may reject values that its data never has
            self._run(_like_the_examples(example.batch, size))

    def _run(self, batch: np.ndarray) -> None:
        self._batch, self.samples = batch, 1 if self._singly else len(batch)
        self._result = run_batch(self._harness, self._feeding, batch[: self.samples])
        self.draw = self._harness.draw
        self.returned: ir.Shape = self._result.output.shape
        opens_with_batch_or_time = self.returned[:1] in ((1,), (self._steps,))
        if self._singly and not opens_with_batch_or_time:
            self.returned = (1, *self.returned)
        if prod(self.returned) != self.samples * prod(self._traced.output.shape):
            raise DeployError(
                f"the model returns shape {self._traced.output.shape} for one sample and {self.returned} "
                f"for {self.samples}, so it has no batch axis. {ASK_FOR_STEPS}"
            )
        if not np.isfinite(self._result.output).all():
            raise DeployError("the model gives NaN or infinite values; check its weights and its input")

    def confirmed(self, graph: ir.Graph, source: TorchSource) -> ir.Graph:
        engine, candidates = SequenceEngine(graph), [(graph, source)]
        if source.output_layout is Layout.MERGED:  # one sample does not show which of the two it is
            other = Layout.BATCH_MERGED
            candidates.append((replace(graph, output_layout=other), replace(source, output_layout=other)))
            candidates = candidates[::-1] if self._feeding.layout is other else candidates
        mismatches: list[Mismatch] = []
        for graph, source in candidates:
            judge = InBatches(source, self._size) if self._size else source
            release_freed_memory()
            trace = judge.trace(self._batch)
            if not mismatches:
                self._batch, trace = _loud_enough(judge, self._batch, trace)
            padding = [(0, graph.input.empty_steps if axis == 1 else 0) for axis in range(self._batch.ndim)]
            batch = np.pad(self._batch, padding)
            release_freed_memory()
            if (mismatch := find_mismatch(engine, batch, trace)) is None:
                self._refuse_mixing()
                return replace(graph, source=judge)
            mismatches.append(mismatch)
        alone = False
        with suppress(DeployError):
            singly = InBatches(candidates[0][1], 1)
            alone = not self._size and not find_mismatch(engine, batch, singly.trace(self._batch))
        raise Refusal("be captured", [self._diagnosis(mismatches[0], alone)])

    def changed_weights(self) -> list[Blocker]:
        """A mask or a clamp has settled in the recorded run, so these change with every call."""
        now = _sums_of_weights(self._harness.pristine)
        return [
            Blocker(path, WEIGHTS_CHANGE) for path, sums in self._weights.items() if now.get(path) != sums
        ]

    def with_one_draw(self, graph: ir.Graph) -> ir.Graph:
        """Freeze what is drawn once for each sample. The same noise at every step would be another model."""
        draws, steps = self._traced.tracer.draws, self._steps
        counts = Counter(site for site, _ in draws)
        repeated = (site for site, shape in draws if counts[site] >= steps or steps in _time_axes(shape))
        each_step = list(repeated) if steps > 1 else []
        if each_step or not draws:
            path, line = (
                (each_step[0].path, each_step[0].where) if draws else (self._traced.tracer.program.root, "")
            )
            reason = (
                f"draws random numbers for each sample{line}; draw them outside, as --temporal data. "
                "If this is F.dropout, pass it training=self.training."
            )
            raise Refusal("be captured", [Blocker(path, reason)])
        self._size = 1
        paths = ", ".join(dict.fromkeys(site.path for site in counts))
        frozen = (
            f"{paths} draws random numbers for each sample, such as an initial state. Every sample gets "
            f"the draw that a single one gets with seed {self._harness.seed}."
        )
        return replace(graph, warnings=(*graph.warnings, frozen))

    def _diagnosis(self, mismatch: Mismatch, right_alone: bool) -> Blocker:
        if (draws := self._traced.tracer.draws) and not self.draw:
            site = draws[0].site
            reason = f"draws random numbers from a generator of its own{site.where}"
            return Blocker(site.path, f"{reason}; draw them outside, as --temporal data.")
        if right_alone and (reductions := self._reductions_over_the_batch()):
            path, reason = next(iter(reductions.items()))
            return Blocker(path, f"{reason} Reduce each sample alone.")
        if not right_alone:
            cause = "It may compute outside PyTorch, or with more precision than float32."
        else:
            cause = "It mixes the samples of a batch: each alone agrees."
        return Blocker(
            mismatch.path,
            f"{mismatch.detail} when the graph is checked on {len(self._batch)} samples. {cause}",
        )

    def _refuse_mixing(self) -> None:
        """That the check has held does not clear it: a batch of another size may show the difference."""
        if mixing := self._reductions_over_the_batch():
            blockers = (Blocker(path, f"{why} Reduce each sample alone.") for path, why in mixing.items())
            raise Refusal("be captured", blockers)

    def _reductions_over_the_batch(self) -> dict[str, str]:
        """By module, those whose input grew with the batch and whose result did not. No value matters."""
        tracer, needed, found = self._traced.tracer, set(self._traced.flow.ops), {}
        for number, (given, result) in tracer.reductions.items():
            several, size = self._result.reduced.get(number, (0, 0))
            if several > given and size == prod(result.shape):
                for op in needed.intersection(tracer.program.sources(result)):
                    found[op.site.path] = f"mixes the samples of a batch with {number.name}{op.site.where}."
        return found


def _time_axes(shape: ir.Shape) -> ir.Shape:
    """The lengths of the axes that may be time, as in [T, N], [T, B, N], [B, T, N] and [B, N, T]."""
    return shape[:1] if len(shape) < 3 else (*shape[:2], shape[-1])


def _sums_of_weights(model: nn.Module) -> dict[str, list[float]]:
    return {
        path: [
            weight.detach().sum().nan_to_num().item()
            for weight in module._parameters.values()
            if weight is not None
        ]
        for path, module in modules_as_shown(model)
    }


def _loud_enough(
    judge: TorchSource | InBatches, batch: np.ndarray, trace: ir.Trace
) -> tuple[np.ndarray, ir.Trace]:
    """Behind silent neurons every graph agrees with the model, so make the loud sample wake what it can."""
    best, layers = (batch, trace), max(len(trace.spikes), 1)
    most = _responding(trace)
    for gain in GAINS:
        if most == layers:
            break
        louder = batch.copy()
        louder[-2] *= gain
        try:
            trace = judge.trace(louder)
        except DeployError:  # it may reject values that its data never has
            break
        if np.isfinite(trace.output).all() and (count := _responding(trace)) > most:
            best, most = (louder, trace), count
        elif most:
            break
    return best


def _responding(trace: ir.Trace) -> int:
    """How many layers of neurons tell the samples apart. The output stands in if none is recorded."""
    layers = [spikes.swapaxes(0, 1) for spikes in trace.spikes.values()] or [trace.output]
    return sum(any((sample != values[0]).any() for sample in values[1:]) for values in layers)


def _like_the_examples(examples: np.ndarray, size: int) -> np.ndarray:
    """Samples other than the first, made by shuffling it if the user gave too few."""
    rng = np.random.default_rng(0)
    made = [
        rng.permutation(examples[0].ravel()).reshape(examples[0].shape)
        for _ in range(size + 1 - len(examples))
    ]
    return np.array([*examples[1:], *made][:size])


def _with_extremes(example: Example, size: int) -> np.ndarray:
    batch, rng = _like_the_examples(example.batch, size), np.random.default_rng(0)
    top = LOUDER * (float(np.abs(example.batch).max()) or 1.0)
    loud = rng.uniform(-top if example.batch.min() < 0 else 0, top, batch.shape[1:])
    batch[-2] = loud.round() if example.signal is not ir.Signal.ANALOG else loud
    batch[-1] *= rng.random(batch.shape[1:]) < QUIET_SHARE
    return batch
