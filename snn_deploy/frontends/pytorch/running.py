"""Record a model from a fresh state."""

import numpy as np

from snn_deploy.errors import DeployError
from snn_deploy.frontends.pytorch.feeding import Feeding
from snn_deploy.frontends.pytorch.harness import EMPTY_STATES, Harness
from snn_deploy.frontends.pytorch.recorder import Recorder
from snn_deploy.frontends.pytorch.recording import Recording, count_repeats


def record(harness: Harness, feeding: Feeding, sample: np.ndarray) -> Recording:
    """State that an earlier call left behind shows only in a run, so that run is then made again."""
    empties = iter(EMPTY_STATES[1:])
    while True:
        recorder, model, x = Recorder(), harness.fresh(), feeding.tensor(sample)
        recorder.watch(model, x)
        failure = None
        try:
            with harness.isolated(), recorder:
                output = harness.call(model, x, feeding.layout)
        except DeployError as error:
            failure = error
        state = harness.state_of(model, recorder.shadows.live)
        if harness.clear_stale(state):
            continue
        if failure is None:
            result = recorder.shadows.read(output)
            return Recording(
                recorder, result, bool(state) or harness.returned_state, count_repeats(recorder, result)
            )
        if not harness.cleared or (empty := next(empties, None)) is None:
            harness.refill(EMPTY_STATES[0])
            raise failure
        harness.refill(empty)
