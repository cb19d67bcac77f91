"""Counts batches on a private copy of a model."""

import numpy as np
import torch
from torch import Tensor

from snn_deploy.engine.batching import LARGEST_BATCH, VALUES_AT_ONCE
from snn_deploy.profiler.live.hooks import ModelHooks
from snn_deploy.profiler.live.inputs import InputSpec
from snn_deploy.profiler.live.records import ModelCall
from snn_deploy.profiler.live.timing import TimedRun
from snn_deploy.watch.batch_size import FixedBatch
from snn_deploy.watch.devices import CPU
from snn_deploy.watch.feeding import Way
from snn_deploy.watch.harness import Harness


class LiveRunner:
    """Each batch runs on a fresh copy, in a `way` that is settled."""

    def __init__(self, harness: Harness, way: Way) -> None:
        self._harness, (self._example, self._feeding) = harness, way
        self._calls: list[ModelCall] = []
        self._spec = InputSpec(
            layout=way.feeding.layout,
            steps=way.feeding.model_steps,
            frames=way.feeding.steps,
            temporal=way.feeding.temporal,
            sliced=way.feeding.sliced,
            signal=way.example.signal,
        )
        self._hooks = ModelHooks(self._spec, self._calls.append, private=True)

    def run(self, batch: np.ndarray, device: torch.device = CPU) -> tuple[TimedRun, Tensor]:
        harness, feeding = self._harness, self._feeding
        self._calls.clear()
        model, x = harness.fresh(len(batch), device), feeding.tensor(batch).to(device)
        with harness.isolated(), self._hooks.on(model):
            output = harness.call(model, x, feeding)
        return TimedRun(list(self._calls), self._spec), output

    def first_run(self) -> tuple[TimedRun, Tensor]:
        samples = 1 if self._harness.fixed_batch == FixedBatch(1) else 2
        return self.run(self._example.batch_of(samples))


def batch_size_for(run: TimedRun) -> int:
    """Samples run alone where the batch that they are in could change their counts."""
    if run.axis is None or run.samples == 1 or any(call.branches for call in run.calls):
        return 1
    budget = VALUES_AT_ONCE * min(max(run.steps // 8, 1), 16)  # a long run has many small calls to spread
    return min(max(budget * run.samples // run.widest, 1), LARGEST_BATCH)
