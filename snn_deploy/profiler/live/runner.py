"""Run a private copy of a model under the watcher, and find out how it takes its data."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from snn_deploy.engine.batching import LARGEST_BATCH, VALUES_AT_ONCE
from snn_deploy.engine.sequence import full_precision
from snn_deploy.errors import DeployError
from snn_deploy.frontends.pytorch.running.feeding import ASK_FOR_STEPS, Example, Feeding
from snn_deploy.frontends.pytorch.running.harness import Harness
from snn_deploy.frontends.pytorch.running.stepping import first_step_flag
from snn_deploy.ir import Layout
from snn_deploy.profiler.live.batch_run import BatchRun
from snn_deploy.profiler.live.hooks import InputSpec, ModelHooks
from snn_deploy.profiler.live.records import ModelCall


class LiveRunner:
    """Counts batches, each on a fresh copy of the model. `example` says what kind of data they hold."""

    def __init__(self, harness: Harness, example: Example, feeding: Feeding) -> None:
        self.harness, self.example, self.feeding = harness, example, feeding
        self._spec = InputSpec(
            layout=feeding.layout, steps=feeding.steps, temporal=feeding.temporal, signal=example.signal
        )
        self._calls: list[ModelCall] = []
        self._watcher = ModelHooks(self._spec, self._calls.append, fixed_weights=True)

    def run(self, batch: np.ndarray, device: str | torch.device = "cpu") -> tuple[BatchRun, Tensor]:
        self._calls.clear()
        self._model, x = self.harness.fresh(len(batch)), self.feeding.tensor(batch).to(device)
        with self.harness.isolated(), full_precision(), self._watcher.watch(self._model):
            output = self.harness.call(self._model, x, self.feeding.layout)
        return BatchRun(list(self._calls), self._spec), output

    def probe(self, samples: int) -> "FirstRun":
        """A first run, which is made again once the state that earlier calls left in the model is cleared."""
        harness, first_crash = self.harness, None
        batch = self.example.batch[np.arange(samples) % len(self.example.batch)]
        harness.forget_state()
        harness.flags_first_step &= self.feeding.layout is Layout.STEP
        while True:
            try:
                (run, output), crash = self.run(batch), None
            except DeployError as error:
                crash = error
            state = harness.state_of(self._model, lambda x: self._watcher.tracker.tags.read(x) is not None)
            if harness.clear_stale(state):
                continue
            if crash is None:
                return FirstRun(self, run, output, bool(state))
            first_crash = first_crash or crash
            if harness.start.try_another_way():
                continue
            flagged = self.feeding.layout is Layout.STEP and first_step_flag(harness.pristine) is not None
            if harness.flags_first_step or not flagged:
                raise first_crash
            harness.forget_state()
            harness.flags_first_step = True


@dataclass(frozen=True)
class FirstRun:
    runner: LiveRunner
    run: BatchRun
    output: Tensor
    keeps_state: bool

    @property
    def shows_time(self) -> bool:
        """Whether the model treats time as this way of feeding it has it."""
        run, feeding = self.run, self.runner.feeding
        if feeding.layout is Layout.STEP:
            return any(call.reads_state for call in run.calls[1:]) and run.repeats <= len(run.calls)
        if feeding.layout is not Layout.BATCH:
            return run.repeats % run.steps == 0
        loops_over_axis = run.calls[0].input_shape[1:2] == (run.repeats,) and not run.calls[0].copies
        return (run.shown_steps > 1 or not run.fires) and not (loops_over_axis and run.repeats > 1)

    @property
    def batch_size(self) -> int:
        """Samples run alone where the batch that they are in could change their counts."""
        run = self.run
        if run.axis is None or run.samples == 1 or any(call.branches for call in run.calls):
            return 1
        budget = VALUES_AT_ONCE * min(max(run.steps // 8, 1), 16)
        return min(max(budget * run.samples // run.widest, 1), LARGEST_BATCH)

    def sample_first(self, output: Tensor, samples: int) -> np.ndarray:
        """The model's output for so many samples, with any steps on axis 1."""
        shape, probed, steps = self.output.shape, self.run.samples, self.run.steps
        layout, output = self.runner.feeding.layout, output.detach().float().cpu()
        if layout is Layout.STEP:
            return output.reshape(steps, samples, *shape[2:]).transpose(0, 1).numpy()
        if probed in shape and output.ndim == len(shape):
            return output.movedim(shape.index(probed), 0).numpy()
        if shape[:1] == (steps * probed,) and layout is not Layout.BATCH_MERGED:
            return output.unflatten(0, (steps, samples)).transpose(0, 1).numpy()
        return output.reshape(samples, -1, *shape[-1:]).squeeze(1).numpy()


def find_way(harness: Harness, readings: Iterable[tuple[Example, Feeding]]) -> FirstRun:
    """The first of `readings` in which the model runs, keeps its samples apart, and shows time."""
    probes, crashes, readings = [], [], list(readings)
    for alone in (False, True):
        for example, feeding in readings:
            try:
                probe = LiveRunner(harness, example, feeding).probe(
                    1 if alone else 2 if feeding.steps == 3 else 3
                )
                if not alone and probe.run.steps == probe.run.samples:
                    probe = probe.runner.probe(2)
            except DeployError as error:
                crashes.append(error)
                continue
            if probe.run.axis is not None and probe.shows_time:
                return probe
            probes.append(probe)
        if probes:
            break
    else:
        raise DeployError(f"{crashes[0]}\n{ASK_FOR_STEPS}")
    best = min(probes, key=lambda probe: probe.run.axis is None)
    if best.keeps_state and best.run.fires and best.run.steps == 1 and best.runner.feeding.steps is None:
        raise DeployError("the model keeps state between calls, and each call is one time step; give --steps")
    return best.runner.probe(best.run.samples)  # the harness is now set up for a later way
