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
from snn_deploy.profiler.live.batch_run import BatchRun
from snn_deploy.profiler.live.hooks import ModelHooks
from snn_deploy.profiler.live.inputs import InputSpec
from snn_deploy.profiler.live.records import ModelCall
from snn_deploy.watch.feeding import ASK_FOR_STEPS, Example, Feeding
from snn_deploy.watch.harness import Harness

Way = tuple[Example, Feeding]
"""One way to read the data, and to give it to the model."""


class LiveRunner:
    """Counts batches, each on a fresh copy of the model. `example` says what kind of data they hold."""

    def __init__(self, harness: Harness, example: Example, feeding: Feeding) -> None:
        self.harness, self.example, self.feeding = harness, example, feeding
        self._spec = InputSpec(
            layout=feeding.layout, steps=feeding.steps, temporal=feeding.temporal, signal=example.signal
        )
        self._calls: list[ModelCall] = []
        self._hooks = ModelHooks(self._spec, self._calls.append, private=True)

    def run(self, batch: np.ndarray, device: str | torch.device = "cpu") -> tuple[BatchRun, Tensor]:
        self._calls.clear()
        self._model, x = self.harness.fresh(len(batch)), self.feeding.tensor(batch).to(device)
        with self.harness.isolated(), full_precision(), self._hooks.on(self._model):
            output = self.harness.call(self._model, x, self.feeding.layout)
        return BatchRun(list(self._calls), self._spec), output

    def first_run(self, samples: int) -> "FirstRun":
        """It is made again until no state that earlier calls left in the model is stale."""
        harness, first_crash = self.harness, None
        batch = self.example.batch[np.arange(samples) % len(self.example.batch)]
        harness.forget_state()
        harness.flags_first_step &= self.feeding.layout is Layout.STEP
        while True:
            try:
                (run, output), crash = self.run(batch), None
            except DeployError as error:
                crash = error
            state = harness.state_of(self._model, lambda x: self._hooks.tracker.tags.read(x) is not None)
            if harness.clear_stale(state):
                continue
            if crash is None and self._finds_time_in_a_static_sample(run):
                signal = self.example.signal if self.example.signal_given else None
                self._spec = replace(self._spec, temporal=None, signal=signal)
                self._hooks = ModelHooks(self._spec, self._calls.append, private=True)
                continue
            if crash is None:
                return FirstRun(self, run, output, keeps_state=bool(state))
            first_crash = first_crash or crash
            if not harness.try_another_start(self.feeding.layout):
                raise first_crash

    def _finds_time_in_a_static_sample(self, run: BatchRun) -> bool:
        """As in the rows of an image, or in data that is stored with time last."""
        return self._spec.temporal is False and self._spec.layout is Layout.BATCH and run.steps_over_data


@dataclass(frozen=True)
class FirstRun:
    """A run on a few samples, and what it shows of the model."""

    runner: LiveRunner
    run: BatchRun
    output: Tensor
    keeps_state: bool

    @property
    def shows_time(self) -> bool:
        """Whether the model finds time where this way of feeding it puts time."""
        run, layout = self.run, self.runner.feeding.layout
        if layout is Layout.STEP:
            return any(call.reads_state for call in run.calls[1:]) and run.repeats <= len(run.calls)
        if layout is not Layout.BATCH:
            return run.repeats % run.steps == 0
        loops_over_axis = run.calls[0].input_shape[1:2] == (run.repeats,) and not run.calls[0].copies
        return (run.shown_steps > 1 or not run.fires) and not (loops_over_axis and run.repeats > 1)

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
        layout, output = self.runner.feeding.layout, output.detach().float().cpu()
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
    runs: list[FirstRun] = []
    crashes: list[DeployError] = []
    for alone in (False, True):
        for example, feeding in ways:
            runner = LiveRunner(harness, example, feeding)
            try:
                first = runner.first_run(1) if alone else _on_several_samples(runner)
            except DeployError as error:
                crashes.append(error)
                continue
            if first.run.axis is not None and first.shows_time:
                return first
            runs.append(first)
        if runs:
            break
    else:
        raise DeployError(f"{crashes[0]}\n{ASK_FOR_STEPS}")
    best = min(runs, key=lambda first: first.run.axis is None)
    if best.keeps_state and best.run.fires and best.run.steps == 1 and best.runner.feeding.steps is None:
        raise DeployError("the model keeps state between calls, and each call is one time step; give --steps")
    return best.runner.first_run(best.run.samples)  # again, since later ways have changed the harness


def _on_several_samples(runner: LiveRunner) -> FirstRun:
    """Their number differs from T, so that no axis can be taken for the other."""
    first = runner.first_run(2 if runner.feeding.steps == 3 else 3)
    return runner.first_run(2) if first.run.steps == first.run.samples else first
