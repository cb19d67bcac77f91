"""Trace a model from its initial state, as often as it takes to find that state."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from torch import nn

from snn_deploy.frontends.pytorch.tracing.probe import run_batch
from snn_deploy.frontends.pytorch.tracing.program import TracedProgram, TracedTensor
from snn_deploy.frontends.pytorch.tracing.tracer import Tracer
from snn_deploy.messages.errors import Blocker, DeployError
from snn_deploy.watch.feeding import Feeding
from snn_deploy.watch.harness import Harness
from snn_deploy.watch.outputs import NoSuchOutput
from snn_deploy.watch.sites import modules_of

WEIGHTS_CHANGE = "has weights that change as the model runs; switch off learning and decay in eval mode."


class ModelCrash(DeployError):
    """The model raised an exception, after the operations of `program`."""

    def __init__(self, message: str, program: TracedProgram) -> None:
        super().__init__(message)
        self.operations, self.opens_with_linear = len(program.ops), program.opens_with_linear


@dataclass(frozen=True)
class TracedRun:
    """`keeps_state` if a call of `forward` leaves data behind for the next."""

    tracer: Tracer
    output: TracedTensor
    keeps_state: bool

    @property
    def program(self) -> TracedProgram:
        return self.tracer.program


def trace_model(harness: Harness, feeding: Feeding, sample: np.ndarray) -> TracedRun:
    """Stale state, and whatever else the model needs, shows only in a run. That run is then made again."""
    following, first_crash, squeezes_known = True, None, False
    harness.flags_first_step = False
    harness.forget_state()
    while True:
        model, x = harness.fresh(), feeding.tensor(sample)
        tracer, crash = Tracer(model, x, following), None
        try:
            with harness.isolated(), tracer, tracer.escapes:
                output = harness.call(model, x, feeding.layout, tracer.end_step)
        except NoSuchOutput:
            if not tracer.escapes.followed:
                raise
            following = False  # so that the message names what the model really returns
            continue
        except DeployError as error:
            crash = ModelCrash(str(error), tracer.program)
        state = harness.state_of(model, tracer.holds_data)
        if harness.clear_stale(state):
            squeezes_known = False
        elif harness.squeezed_blindly and not squeezes_known:
            squeezes_known = True
            with suppress(DeployError):
                run_batch(harness, feeding, sample.repeat(2, axis=0))
        elif crash is None:
            break
        else:
            first_crash, squeezes_known = first_crash or crash, False
            if tracer.escapes.followed:  # the stand-in for an escaped value may be what it failed on
                following = False
            elif not harness.try_another_start(feeding.layout):
                raise first_crash
    tracer.blockers += _learning(model, tracer)
    if len(tracer.step_ends) > 1:
        keeps_state = _carries(tracer.program, tracer.step_ends[0])
    else:
        keeps_state = bool(state) or harness.returned_state
    return TracedRun(tracer, tracer.label_store.read(output), keeps_state)


def _learning(model: nn.Module, tracer: Tracer) -> list[Blocker]:
    """The modules in whose parameters the run has left data, as STDP does, be it by a change of zero."""
    return [
        Blocker(path or tracer.program.root, WEIGHTS_CHANGE)
        for path, module in modules_of(model).items()
        if any(map(tracer.holds_data, module._parameters.values()))
    ]


def _carries(program: TracedProgram, first_step: int) -> bool:
    """Whether a later call reads what the first computed. A model may reset itself at each call."""
    later = (op for op in program.ops[first_step:] if op.holds_data)
    sources = (source for op in later for source in program.parents(op))
    return any(0 < source.index < first_step and source.holds_data for source in sources)
