"""From a model and an example to a verified graph, trying each way that the model may take the data."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
from torch import nn

from snn_deploy import ir
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.engine.verify import find_mismatch
from snn_deploy.errors import Blocker, DeployError, Refusal
from snn_deploy.frontends.pytorch.building import Builder
from snn_deploy.frontends.pytorch.feeding import ASK_FOR_STEPS, Example, Feeding, Run, run_batch
from snn_deploy.frontends.pytorch.harness import Harness
from snn_deploy.frontends.pytorch.recording import Recording
from snn_deploy.frontends.pytorch.running import record
from snn_deploy.frontends.pytorch.source import TorchSource
from snn_deploy.ir import Layout

MAX_RECURSION = 20_000  # Python frames; a chain of shortcuts takes about 20 for each block
WITH_TIME = (Layout.TIME_BATCH, Layout.BATCH_TIME, Layout.MERGED, Layout.TIME_LAST, Layout.STEP)
ANY_BATCH = "A model must take any batch size."


def capture_graph(
    model: nn.Module, examples: Sequence[Example], steps: int | None, layout: Layout | None, seed: int
) -> ir.Graph:
    """The first reading that verifies wins; those in which neurons repeat over the steps come first."""
    harness = Harness(model, seed)
    crashes: list[DeployError] = []
    refusals: list[DeployError] = []
    unlikely: list[_Attempt] = []

    def attempts() -> Iterator[_Attempt]:
        for example in examples:
            for feeding in _feedings(example, steps, layout):
                try:
                    attempt = _Attempt(harness, feeding, example, record(harness, feeding, example.batch[:1]))
                except DeployError as error:
                    crashes.append(error)
                    continue
                if attempt.likely or layout is not None:
                    yield attempt
                elif not unlikely:
                    unlikely.append(attempt)
        yield from () if refusals else unlikely

    with _deep_recursion():
        for attempt in attempts():
            try:
                return attempt.graph()
            except DeployError as error:
                refusals.append(error)
    if refusals:
        raise refusals[0]
    hint = f"\n{ASK_FOR_STEPS}" if steps is None and not examples[0].temporal else ""
    shape = examples[0].batch.shape[1:]
    raise DeployError(f"{crashes[0]}\nIt was given one sample of shape {shape}. {ANY_BATCH}{hint}")


def _feedings(example: Example, steps: int | None, layout: Layout | None) -> Iterator[Feeding]:
    if example.temporal:
        length = example.batch.shape[1]
        if steps not in (None, length):
            raise DeployError(f"the samples have {length} time steps on axis 1, but --steps is {steps}")
        chosen = Layout.BATCH_TIME if layout is Layout.BATCH else layout
        yield from (Feeding(each, True, length) for each in ([chosen] if chosen else WITH_TIME))
    elif layout not in (None, Layout.BATCH) and steps is None:
        raise DeployError(f"with --layout {layout} and static data, give --steps; for event data, --temporal")
    else:
        layouts = [layout] if layout else [Layout.BATCH, *(WITH_TIME if steps else ())]
        yield from (Feeding(each, False, steps) for each in layouts)


@contextmanager
def _deep_recursion() -> Iterator[None]:
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(max(limit, MAX_RECURSION))
    try:
        yield
    except RecursionError:
        raise DeployError("the model chains about 1,000 layers with no neuron between, our limit") from None
    finally:
        sys.setrecursionlimit(limit)


class _Attempt:
    def __init__(self, harness: Harness, feeding: Feeding, example: Example, recording: Recording) -> None:
        self._harness, self._feeding, self._example, self._recording = harness, feeding, example, recording
        self._program = recording.recorder.program
        self._random = harness.drew_random_numbers
        # Where the model loops over time by itself, it has the last word on how often.
        self._shown = recording.shown_steps(feeding.steps == 1) if feeding.layout is Layout.BATCH else None
        self._steps = feeding.steps or self._shown or 1

    @property
    def likely(self) -> bool:
        if self._feeding.layout is Layout.STEP:
            return self._recording.keeps_state
        if self._feeding.layout is Layout.BATCH:
            return self._shown is not None or self._feeding.steps == 1
        return self._recording.shows(self._steps)

    def graph(self) -> ir.Graph:
        if self._shown not in (None, self._steps) and (self._steps == 1 or self._shown % self._steps):
            raise self._other_steps()
        if self._feeding.steps is None and self._shown is None and self._recording.keeps_state:
            raise DeployError(
                "the model keeps state between calls, and each call is one time step; give --steps"
            )
        batch = _fresh_batch(self._example.batch, 3 if self._steps == 2 else 2)
        try:
            run = run_batch(self._harness, self._feeding, batch)
        except DeployError as error:
            raise DeployError(f"{error}\nIt was given {len(batch)} samples. {ANY_BATCH}") from error
        try:
            builder = Builder(self._harness, self._feeding, self._example, self._recording, self._steps)
            graph, source = builder.build(run.output.shape, len(batch))
        except Refusal:
            if self._shown not in (None, self._steps):
                raise self._other_steps() from None
            raise
        self._verify(graph, source, batch, run)
        # Python can branch on a number unseen, so such a model is also tried on very different data.
        for other in (
            (batch * 0, np.full_like(batch, np.abs(batch).max())) if self._recording.recorder.readers else ()
        ):
            self._verify(graph, source, other, run_batch(self._harness, self._feeding, other))
        return replace(graph, notes=(*graph.notes, *self._notes()))

    def _other_steps(self) -> DeployError:
        return DeployError(
            f"the model runs {self._shown} time steps by itself, not {self._steps}; leave out --steps, or "
            "change the model's own setting with --arg"
        )

    def _verify(self, graph: ir.Graph, source: TorchSource, batch: np.ndarray, run: Run) -> None:
        if not np.isfinite(run.output).all():
            raise DeployError("the model gives NaN or infinite values; check its weights and its input")
        if mismatch := find_mismatch(SequenceEngine(graph), batch, source.trace_of(run, len(batch))):
            cause = "It may mix the samples of a batch, or compute outside PyTorch."
            if self._random:
                cause = "The model draws random numbers for each sample; draw them outside, as data."
            elif self._feeding.steps is None and self._shown is None:
                cause = ASK_FOR_STEPS
            reason = f"{mismatch.detail} when the graph is checked on {len(batch)} samples. {cause}"
            raise Refusal("be captured", [Blocker(mismatch.path, reason)])

    def _notes(self) -> Iterator[str]:
        if self._random:
            seed = self._harness.seed
            yield f"The model draws random numbers in eval mode; the draw is frozen at that of seed {seed}."
        if cleared := [path or self._program.root for path, _, _ in self._harness.cleared]:
            yield f"State left by an earlier call was cleared in {', '.join(dict.fromkeys(cleared))}."
        if readers := self._recording.recorder.readers:
            yield (
                f"{', '.join(dict.fromkeys(readers))} turns data into a Python number; the graph holds only "
                "if that number does not steer the model."
            )
        if self._feeding.steps is None and self._shown is None:
            yield f"The model shows no repetition over time, so it is taken as one step. {ASK_FOR_STEPS}"


def _fresh_batch(examples: np.ndarray, size: int) -> np.ndarray:
    """Samples other than the one that was recorded, made by shuffling if the user gave too few."""
    rng = np.random.default_rng(0)
    made = [
        rng.permutation(examples[0].ravel()).reshape(examples[0].shape)
        for _ in range(size + 1 - len(examples))
    ]
    return np.array([*examples[1:], *made][:size])
