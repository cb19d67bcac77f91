"""The first link of the chain: the graph against the model itself, on the user's own data."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import Literal

import numpy as np

from snn_deploy import ir
from snn_deploy.data import distributed
from snn_deploy.deployment.sampling import SamplePicker
from snn_deploy.engine.batching import samples_to_keep
from snn_deploy.engine.sequence import SequenceEngine
from snn_deploy.engine.verify import Mismatch, find_mismatch, layer_of
from snn_deploy.messages.diagnostics import warn
from snn_deploy.messages.errors import DeployError, VerificationError
from snn_deploy.messages.words import counted

Verify = int | Literal["all"] | None

FEWEST, MOST = 8, 64
ONE_IN = 256  # checking a sample costs several times what running it does
VALUES_HELD = 2**25
MODEL_LINK = "model -> graph"


@dataclass(frozen=True)
class Checked:
    """`against` is "the model", or "the graph" where the network came from a file and there is no model.

    `links` all held on that many `samples`. What follows a layer of `silent_layers` was barely tested.
    """

    samples: int
    against: str
    links: tuple[str, ...]
    silent_layers: tuple[str, ...]


def check_verify(verify: Verify) -> None:
    if verify not in (None, "all") and (type(verify) is not int or verify < 1):
        raise DeployError(f'verify must be a number of samples from 1 up, or "all", not {verify!r}')


def broken(link: str, mismatch: Mismatch) -> VerificationError:
    return VerificationError(f'the link "{link}" is broken: {mismatch}')


class ModelCheck:
    """Is shown every batch of a run, and compares the graph with the model on the samples that it picks.

    `verify` is their number, or "all". By default it is `fewest`, and grows with a long run.
    Knowing the `count` of samples to come saves holding more than can be chosen.
    """

    def __init__(
        self, graph: ir.Graph, verify: Verify = None, fewest: int = FEWEST, count: int | None = None
    ) -> None:
        check_verify(verify)
        self.checks_all = verify == "all"
        self._graph, self._engine = graph, SequenceEngine(graph)
        self._fewest = verify if isinstance(verify, int) else fewest
        room = min(MOST, VALUES_HELD // prod(graph.sample_shape)) if verify is None else 0
        room = room if count is None else min(room, count // ONE_IN)
        self._most = max(self._fewest, room)
        self._picker = SamplePicker(self._most)
        self._samples, self._failure = 0, ""
        self._fired: set[str] = set()
        self._rested: set[str] = set()

    def see(self, x: np.ndarray, activity: np.ndarray | None = None) -> None:
        """`activity` is the number of spikes that each sample caused, where that is known."""
        if not self.checks_all:
            self._picker.see(x, activity)
        elif not self._failure:
            try:
                self.check(x)
            except VerificationError as error:
                self.fail(error)

    def fail(self, error: VerificationError) -> None:
        """Keep it until every rank is done, so that none waits for one that has stopped."""
        self._failure = self._failure or str(error)

    def finish(self) -> Checked:
        """Raises `VerificationError` if the graph is not the model. Under torchrun, every rank calls it."""
        for batch in self.chosen():
            self.check(batch)
        return self.result()

    def chosen(self) -> Iterator[np.ndarray]:
        """The samples that are still to be checked, the same on every rank."""
        if not self.checks_all:
            seen = sum(distributed.gather(self._picker.seen))
            yield from self.split(self._picker.chosen(min(max(seen // ONE_IN, self._fewest), self._most)))

    def split(self, x: np.ndarray) -> Iterator[np.ndarray]:
        """Into batches small enough to record."""
        size = samples_to_keep(self._graph, MOST)
        return (x[first : first + size] for first in range(0, len(x), size))

    def check(self, x: np.ndarray) -> ir.Trace:
        """The model's run of these samples, which the graph must repeat."""
        source, traces = self._graph.source, []
        for batch in self.split(x):
            traces.append(source.trace(batch) if source else self._engine.trace(batch, record=True))
            if source and (mismatch := find_mismatch(self._engine, batch, traces[-1])):
                raise broken(MODEL_LINK, mismatch)
            self._fired.update(name for name, spikes in traces[-1].spikes.items() if spikes.any())
            self._rested.update(
                name for name, spikes in traces[-1].spikes.items() if spikes.dtype != bool or not spikes.all()
            )
        self._samples += len(x)
        spikes = {
            name: np.concatenate([each.spikes[name] for each in traces], 1) for name in traces[0].spikes
        }
        return ir.Trace(np.concatenate([each.output for each in traces]), spikes)

    def result(self, links: tuple[str, ...] = ()) -> Checked:
        """`links` are those that the caller checked on the same samples."""
        own = self._samples, self._failure, self._fired, self._rested
        counts, failures, firing, resting = zip(
            *(distributed.gather(own) if self.checks_all else [own]), strict=True
        )
        if any(failures):
            raise VerificationError(next(filter(None, failures)))
        fired, rested, samples = set().union(*firing), set().union(*resting), sum(counts)
        silent, saturated = self._paths(rested - fired), self._paths(fired - rested)
        checked = f"on the {counted(samples, 'sample')} checked"
        if silent:
            warn(
                f"No neuron of {', '.join(silent)} fired {checked}, so what follows is barely tested. "
                "Check the weights and the scale of the input."
            )
        if saturated:
            warn(
                f"Every neuron of {', '.join(saturated)} fired at every step {checked}. "
                "Check the scale of the input."
            )
        if self._graph.source:
            return Checked(samples, "the model", (MODEL_LINK, *links), silent)
        return Checked(samples, "the graph", links, silent)

    def _paths(self, names: set[str]) -> tuple[str, ...]:
        return tuple(layer_of(self._graph, node) for node in self._graph.spiking if node.name in names)
