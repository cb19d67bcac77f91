"""Counts batches on a private copy of a model, and finds out how the model takes its data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from snn_deploy.engine.batching import LARGEST_BATCH, VALUES_AT_ONCE
from snn_deploy.engine.sequence import full_precision
from snn_deploy.ir import Layout
from snn_deploy.messages.errors import DeployError
from snn_deploy.profiler.live.hooks import ModelHooks
from snn_deploy.profiler.live.inputs import InputSpec
from snn_deploy.profiler.live.records import ModelCall
from snn_deploy.profiler.live.timing import TimedRun
from snn_deploy.watch.feeding import ASK_FOR_STEPS, CALLS_ARE_STEPS, Way
from snn_deploy.watch.harness import Harness
from snn_deploy.watch.search import Search, Watcher


class LiveRunner(Watcher):
    """Counts batches, each on a fresh copy of the model."""

    def __init__(self, harness: Harness, way: Way) -> None:
        super().__init__(harness, way)
        example, feeding = way
        self._calls: list[ModelCall] = []
        self._expect(
            InputSpec(
                layout=feeding.layout, steps=feeding.steps, temporal=feeding.temporal, signal=example.signal
            )
        )

    def _expect(self, spec: InputSpec) -> None:
        self._spec, self._hooks = spec, ModelHooks(spec, self._calls.append, private=True)

    def run(self, batch: np.ndarray, device: str | torch.device = "cpu") -> tuple[TimedRun, Tensor]:
        harness, feeding = self.harness, self.way.feeding
        self._calls.clear()
        self.model, x = harness.fresh(len(batch)), feeding.tensor(batch).to(device)
        with harness.isolated(), full_precision(), self._hooks.on(self.model):
            output = harness.call(self.model, x, feeding.layout)
        return TimedRun(list(self._calls), self._spec), output

    def first_run(self, samples: int) -> "FirstRun":
        examples = self.way.example.batch
        keeps_state = self.run_from_clean_start(examples[np.arange(samples) % len(examples)])
        return FirstRun(self, self._tried, self._output, keeps_state)

    def try_once(self, batch: np.ndarray) -> DeployError | None:
        try:
            self._tried, self._output = self.run(batch)
        except DeployError as error:
            return error
        return None

    def holds_data(self, value: object) -> bool:
        return self._hooks.tracker.tags.read(value) is not None

    def learns(self, batch: np.ndarray, crashed: bool) -> bool:
        """A model may find time in a static sample: in the rows of an image, or along its last axis."""
        example, spec = self.way.example, self._spec
        taken_as_static = spec.temporal is False and spec.layout is Layout.BATCH
        if crashed or not taken_as_static or not self._tried.steps_over_data:
            return False
        self._expect(replace(spec, temporal=None, signal=example.signal if example.signal_given else None))
        return True


@dataclass(frozen=True)
class FirstRun:
    """A run on a few samples, and what it shows of the model."""

    runner: LiveRunner
    run: TimedRun
    output: Tensor
    keeps_state: bool

    @property
    def likely(self) -> bool:
        """Whether the model keeps its samples apart, and finds time where this way puts it."""
        return self.run.axis is not None and self.run.shows_time

    @property
    def batch_size(self) -> int:
        """Samples run alone where the batch that they are in could change their counts."""
        run = self.run
        if run.axis is None or run.samples == 1 or any(call.branches for call in run.calls):
            return 1
        budget = VALUES_AT_ONCE * min(max(run.steps // 8, 1), 16)  # a long run has many small calls to spread
        return min(max(budget * run.samples // run.widest, 1), LARGEST_BATCH)

    def sample_first(self, output: Tensor, samples: int) -> np.ndarray:
        """The model's output for so many samples, with those on axis 0, and any steps on axis 1."""
        shape, tried, steps = self.output.shape, self.run.samples, self.run.steps
        layout, output = self.runner.way.feeding.layout, output.detach().float().cpu()
        if layout is Layout.STEP:
            return output.reshape(steps, samples, *shape[2:]).transpose(0, 1).numpy()
        if tried in shape and output.ndim == len(shape):
            return output.movedim(shape.index(tried), 0).numpy()
        if shape[:1] == (steps * tried,) and layout is not Layout.BATCH_MERGED:
            return output.unflatten(0, (steps, samples)).transpose(0, 1).numpy()
        return output.reshape(samples, -1, *shape[-1:]).squeeze(1).numpy()


def find_way(harness: Harness, ways: Sequence[Way]) -> FirstRun:
    """The first of `ways` in which the model runs, keeps its samples apart, and shows time.

    Failing that, it is the first in which the model runs, on several samples or else on one.
    """
    several = Search(lambda way: _on_several_samples(LiveRunner(harness, way)), ruling_out=(DeployError,))
    alone = Search(lambda way: LiveRunner(harness, way).first_run(1), ruling_out=(DeployError,))
    for search in (several, alone):
        if first := next(search.likely(ways), None):
            return first
        if search.unlikely:
            return _best_guess(search.unlikely)
    _, crash = several.failed_with(DeployError)[0]
    raise DeployError(f"{crash}\n{ASK_FOR_STEPS}")


def _on_several_samples(runner: LiveRunner) -> FirstRun:
    """Their number differs from T, so that no axis can be taken for the other."""
    first = runner.first_run(2 if runner.way.feeding.steps == 3 else 3)
    return runner.first_run(2) if first.run.steps == first.run.samples else first


def _best_guess(unlikely: Sequence[FirstRun]) -> FirstRun:
    best = min(unlikely, key=lambda first: first.run.axis is None)
    is_one_step = best.keeps_state and best.run.fires and best.run.steps == 1
    if is_one_step and best.runner.way.feeding.steps is None:
        raise DeployError(CALLS_ARE_STEPS)
    return best.runner.first_run(best.run.samples)  # again, since later ways have changed the harness
