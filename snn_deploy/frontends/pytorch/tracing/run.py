"""Trace a model from its initial state, as often as it takes to find that state."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from torch import nn

from snn_deploy.frontends.pytorch.tracing.probe import run_batch
from snn_deploy.frontends.pytorch.tracing.program import TracedProgram, TracedTensor
from snn_deploy.frontends.pytorch.tracing.tracer import Tracer
from snn_deploy.messages.errors import Blocker, DeployError
from snn_deploy.watch.feeding import Way
from snn_deploy.watch.harness import Harness
from snn_deploy.watch.outputs import NoSuchOutput
from snn_deploy.watch.sites import modules_as_shown
from snn_deploy.watch.watcher import Watcher

WEIGHTS_CHANGE = "has weights that change as the model runs; switch off learning and decay in eval mode."


@dataclass(frozen=True)
class TracedRun:
    tracer: Tracer
    output: TracedTensor

    @property
    def program(self) -> TracedProgram:
        return self.tracer.program


def trace_model(harness: Harness, way: Way) -> TracedRun:
    """On the first sample of the way's example."""
    harness.flags_first_step = False
    watcher = _TracingWatcher(harness, way)
    watcher.run_from_clean_start(way.example.batch[:1])
    tracer = watcher.tracer
    tracer.blockers += _learning(watcher.model, tracer)
    return TracedRun(tracer, tracer.label_store.read(watcher.output))


class _TracingWatcher(Watcher):
    """`tracer` and `output` are those of the last run."""

    def __init__(self, harness: Harness, way: Way) -> None:
        super().__init__(harness, way)
        self._following = True  # data that leaves PyTorch
        self._two_samples_ran = self._knew_squeezes = False  # since the last traced run; before it

    def try_once(self, batch: np.ndarray) -> DeployError | None:
        harness, feeding = self.harness, self.way.feeding
        self.model, x = harness.fresh(), feeding.tensor(batch)
        tracer = self.tracer = Tracer(self.model, x, self._following)
        crash = None
        try:
            with harness.isolated(), tracer, tracer.escapes:
                self.output = harness.call(self.model, x, feeding)
        except NoSuchOutput:
            if not self.stands_back():
                raise
            return self.try_once(batch)  # so that the message names what the model really returns
        except DeployError as error:
            crash = error
        self._knew_squeezes, self._two_samples_ran = self._two_samples_ran, False
        return crash

    def holds_data(self, value: object) -> bool:
        return self.tracer.holds_data(value)

    def learns(self, batch: np.ndarray, crashed: bool) -> bool:
        """Two samples show which axes a bare `squeeze()` is meant to drop. Each start gets one try."""
        if not self.harness.squeezed_blindly or self._knew_squeezes:
            return False
        self._two_samples_ran = True
        with suppress(DeployError):
            run_batch(self.harness, self.way.feeding, batch.repeat(2, axis=0))
        return True

    def stands_back(self) -> bool:
        """The stand-in for a value that left PyTorch may be what the model failed on."""
        followed = self.tracer.escapes.followed
        self._following &= not followed
        return followed


def _learning(model: nn.Module, tracer: Tracer) -> list[Blocker]:
    """The modules in whose parameters the run has left data, as STDP does, be it by a change of zero."""
    return [
        Blocker(path, WEIGHTS_CHANGE)
        for path, module in modules_as_shown(model)
        if any(map(tracer.holds_data, module._parameters.values()))
    ]
