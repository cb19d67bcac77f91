"""Record a model from its initial state."""

from contextlib import suppress

import numpy as np

from snn_deploy.errors import DeployError
from snn_deploy.frontends.pytorch.rolling.steps import TracedRun, count_repeats
from snn_deploy.frontends.pytorch.running.feeding import Feeding, run_batch
from snn_deploy.frontends.pytorch.running.harness import Harness
from snn_deploy.frontends.pytorch.running.outputs import NoSuchOutput
from snn_deploy.frontends.pytorch.tracing.program import TracedProgram
from snn_deploy.frontends.pytorch.tracing.tracer import Tracer


class ModelCrash(DeployError):
    """The model raised an exception, after the operations of `program`."""

    def __init__(self, message: str, program: TracedProgram) -> None:
        super().__init__(message)
        self.operations, self.opens_with_linear = len(program.ops), program.opens_with_linear


def record(harness: Harness, feeding: Feeding, sample: np.ndarray) -> TracedRun:
    """Stale state, and what else the model needs, shows only in a run. That run is then made again."""
    following, first_crash, may_learn = True, None, True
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
            may_learn = True
            continue
        if harness.squeezed_blindly and may_learn:
            may_learn = False
            with suppress(DeployError):
                run_batch(harness, feeding, sample.repeat(2, axis=0))
            continue
        if crash is None:
            result = tracer.label_store.read(output)
            ends = tracer.step_ends
            keeps = (
                _carries(tracer.program, ends[0]) if len(ends) > 1 else bool(state) or harness.returned_state
            )
            return TracedRun(tracer, result, keeps, count_repeats(tracer, result))
        first_crash, may_learn = first_crash or crash, True
        if tracer.escapes.followed:
            following = False
        elif not harness.try_another_start(feeding.layout):
            raise first_crash


def _carries(program: TracedProgram, first_step: int) -> bool:
    """Whether a later call reads what the first computed. A model may reset itself at each call."""
    later = (op for op in program.ops[first_step:] if op.holds_data)
    return any(
        0 < source.index < first_step and source.holds_data for op in later for source in program.parents(op)
    )
