"""Record a model from its initial state."""

from contextlib import suppress

import numpy as np

from snn_deploy.errors import DeployError
from snn_deploy.frontends.pytorch.feeding import Feeding, run_batch
from snn_deploy.frontends.pytorch.harness import Harness
from snn_deploy.frontends.pytorch.program import Program
from snn_deploy.frontends.pytorch.recorder import Recorder
from snn_deploy.frontends.pytorch.recording import Recording, count_repeats
from snn_deploy.frontends.pytorch.returns import NoSuchOutput
from snn_deploy.frontends.pytorch.stepping import first_step_flag
from snn_deploy.ir import Layout


class Crash(DeployError):
    """The model raised an exception, after the operations of `program`."""

    def __init__(self, message: str, program: Program) -> None:
        super().__init__(message)
        self.operations, self.opens_with_linear = len(program.ops), program.opens_with_linear


def record(harness: Harness, feeding: Feeding, sample: np.ndarray) -> Recording:
    """Stale state, and what else the model needs, shows only in a run. That run is then made again."""
    following, first_crash, may_learn = True, None, True
    harness.flags_first_step = False
    harness.forget_state()
    while True:
        model, x = harness.fresh(), feeding.tensor(sample)
        recorder, crash = Recorder(model, x, following), None
        try:
            with harness.isolated(), recorder, recorder.escapes:
                output = harness.call(model, x, feeding.layout, recorder.end_step)
        except NoSuchOutput:
            if not recorder.escapes.followed:
                raise
            following = False  # so that the message names what the model really returns
            continue
        except DeployError as error:
            crash = Crash(str(error), recorder.program)
        state = harness.state_of(model, recorder.is_live)
        if harness.clear_stale(state):
            may_learn = True
            continue
        if harness.squeezed_blindly and may_learn:
            may_learn = False
            with suppress(DeployError):
                run_batch(harness, feeding, sample.repeat(2, axis=0))
            continue
        if crash is None:
            result = recorder.shadows.read(output)
            ends = recorder.step_ends
            keeps = (
                _carries(recorder.program, ends[0])
                if len(ends) > 1
                else bool(state) or harness.returned_state
            )
            return Recording(recorder, result, keeps, count_repeats(recorder, result))
        first_crash, may_learn = first_crash or crash, True
        if recorder.escapes.followed:
            following = False
        elif not harness.start.try_another_way():
            harness.forget_state()
            if not _flag_first_step(harness, feeding):
                harness.flags_first_step = False
                raise first_crash


def _carries(program: Program, first_step: int) -> bool:
    """Whether a later call reads what the first computed. A model may reset itself at each call."""
    later = (op for op in program.ops[first_step:] if op.live)
    return any(
        0 < source.index < first_step and source.live for op in later for source in program.parents(op)
    )


def _flag_first_step(harness: Harness, feeding: Feeding) -> bool:
    if feeding.layout is not Layout.STEP or harness.flags_first_step:
        return False
    harness.flags_first_step = first_step_flag(harness.pristine) is not None
    return harness.flags_first_step
