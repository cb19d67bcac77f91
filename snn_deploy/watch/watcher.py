"""Run a model under a dispatch mode, as often as it takes to start it from a clean state."""

from abc import ABC, abstractmethod

import numpy as np
from torch import nn

from snn_deploy.ir import Layout
from snn_deploy.messages.errors import DeployError
from snn_deploy.watch.feeding import Way
from snn_deploy.watch.harness import Harness
from snn_deploy.watch.state import state_slots


class Watcher(ABC):
    """Runs copies of the model in one `way`, and knows which of their values depend on the data."""

    model: nn.Module  # the copy that ran last

    def __init__(self, harness: Harness, way: Way) -> None:
        self.harness, self.way = harness, way

    def run_from_clean_start(self, batch: np.ndarray) -> bool:
        """Stale state, and whatever else the model needs, shows only in a run. That run is then made again.

        True if the last run has left data in the model.
        """
        harness, layout, first_crash = self.harness, self.way.feeding.layout, None
        harness.forget_state()
        harness.flags_first_step &= layout is Layout.STEP
        while True:
            crash = self.try_once(batch)
            state = state_slots(self.model, self.holds_data)
            if harness.clear_stale(state) or self.learns(batch, crashed=crash is not None):
                continue
            if crash is None and harness.start.drops_false_rows(self.model, len(batch)):
                continue
            if crash is None:
                return bool(state)
            first_crash = first_crash or crash
            if not (self.stands_back() or harness.try_another_start(layout)):
                raise first_crash

    @abstractmethod
    def try_once(self, batch: np.ndarray) -> DeployError | None:
        """Watch a fresh copy run, and give what it failed with."""

    @abstractmethod
    def holds_data(self, value: object) -> bool:
        """Whether the last run made `value` from its input."""

    def learns(self, batch: np.ndarray, crashed: bool) -> bool:
        """Take in what the last run showed. True if that makes the next one differ."""
        return False

    def stands_back(self) -> bool:
        """True if being watched may have crashed the model, which is then watched less closely."""
        return False
