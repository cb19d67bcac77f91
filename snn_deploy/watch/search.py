"""Find out how a model takes its data, by trying.

1. `possible_ways` lists the ways that the data and the user's options leave open. Capture and live counting
   try no others, and work T out only for a way that does not state it.
2. A `Watcher` runs the model in one of them, as often as it takes to start it from a clean state.
3. A `Search` goes through them, and prefers those in which the model finds time where the way puts it.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Generic, Protocol, TypeVar

import numpy as np
from torch import nn

from snn_deploy.ir import Layout
from snn_deploy.messages.errors import DeployError
from snn_deploy.watch.feeding import Example, Feeding, Way
from snn_deploy.watch.harness import Harness
from snn_deploy.watch.state import state_slots

WITH_TIME = (
    Layout.TIME_BATCH,
    Layout.BATCH_TIME,
    Layout.MERGED,
    Layout.BATCH_MERGED,
    Layout.TIME_LAST,
    Layout.STEP,
)


def possible_ways(examples: Iterable[Example], steps: int | None, layout: Layout | None) -> list[Way]:
    """Each example in each layout that a model may take it in, likeliest first."""
    return [Way(example, feeding) for example in examples for feeding in _feedings(example, steps, layout)]


def _feedings(example: Example, steps: int | None, layout: Layout | None) -> list[Feeding]:
    if example.temporal:
        length = example.batch.shape[1]
        if steps not in (None, length):
            raise DeployError(f"the samples have {length} time steps on axis 1, but --steps is {steps}")
        chosen = Layout.BATCH_TIME if layout is Layout.BATCH else layout
        return [Feeding(each, True, length) for each in ([chosen] if chosen else WITH_TIME)]
    if layout not in (None, Layout.BATCH) and steps is None:
        raise DeployError(f"with --layout {layout} and static data, give --steps; for event data, --temporal")
    layouts = [layout] if layout else [Layout.BATCH, *(WITH_TIME if steps else ())]
    return [Feeding(each, False, steps) for each in layouts]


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

    @abstractmethod
    def learns(self, batch: np.ndarray, crashed: bool) -> bool:
        """Take in what the last run showed. True if that makes the next one differ."""

    def stands_back(self) -> bool:
        """True if being watched may have crashed the model, which is then watched less closely."""
        return False


class Trial(Protocol):
    """What a watcher saw of the model in one way."""

    @property
    def likely(self) -> bool:
        """Whether the model finds time where that way puts it."""


Seen = TypeVar("Seen", bound=Trial)
Failure = TypeVar("Failure", bound=DeployError)


class Search(Generic[Seen]):
    """Tries ways, and keeps what came of each. An error of the kinds `ruling_out` ends only its own way."""

    def __init__(self, try_way: Callable[[Way], Seen], ruling_out: tuple[type[DeployError], ...]) -> None:
        self._try_way, self._ruling_out = try_way, ruling_out
        self.ran: list[Seen] = []
        self.unlikely: list[Seen] = []  # those that `likely` has passed over
        self._failed: list[tuple[Way, DeployError]] = []

    def likely(self, ways: Iterable[Way]) -> Iterator[Seen]:
        """A way is tried only once the caller has rejected those before it."""
        for trial in filter(None, map(self.trial, ways)):
            if trial.likely:
                yield trial
            else:
                self.unlikely.append(trial)

    def trial(self, way: Way) -> Seen | None:
        try:
            self.ran.append(self._try_way(way))
        except self._ruling_out as error:
            self.rule_out(way, error)
            return None
        return self.ran[-1]

    def rule_out(self, way: Way, error: DeployError) -> None:
        self._failed.append((way, error))

    def failed_with(self, kind: type[Failure]) -> list[tuple[Way, Failure]]:
        return [(way, error) for way, error in self._failed if isinstance(error, kind)]
