"""The true figures of a model: from `profile`, and from the target's own integers and export."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snn_deploy import ir
from snn_deploy.data import Samples
from snn_deploy.data.feeding import checked_batches
from snn_deploy.deployment.preparation import Prepared, prepare
from snn_deploy.deployment.request import Request
from snn_deploy.engine.batching import default_batch_size
from snn_deploy.frontends.pytorch.capture import capture_graph
from snn_deploy.messages import diagnostics
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.progress import log
from snn_deploy.profiler.result import Profile
from snn_deploy.settling.graphs import with_reading
from snn_deploy.settling.models import Settled
from snn_deploy.tuning.budgets import Resource
from snn_deploy.tuning.student import weights_in_use
from snn_deploy.tuning.weights import bits_needed

Count = Callable[[ir.Graph | Settled, Samples], Profile]
"""`profile`, with the user's convention and cost table. A model that has no graph is counted live."""

_IN_DETAILS = {
    Resource.FLASH: ("flash_bytes", "flash_bytes"),
    Resource.INSTRUCTIONS: ("emulated_instructions", "instructions"),
}


@dataclass(frozen=True)
class Measured:
    """`details` are those of an export. `in_use` are the weights, by path, of a model with no graph."""

    profile: Profile
    graph: ir.Graph | None
    prepared: Prepared | None = None
    details: dict[str, Any] = field(default_factory=dict)
    in_use: Sequence[tuple[str, Tensor]] = ()

    def total(self, resource: Resource) -> float | None:
        if resource is Resource.ENERGY:
            return self.profile.per_sample.energy_j
        return self.details.get(_IN_DETAILS[resource][0])

    def by_path(self, resource: Resource) -> Counter[str]:
        found: Counter[str] = Counter()
        if resource is Resource.ENERGY:
            for layer in self.profile.layers:
                found[layer.path] += layer.energy_j  # type: ignore[assignment]
        else:
            for entry in self.details.get("layers", ()):
                found[entry["path"]] += entry[_IN_DETAILS[resource][1]] or 0
        return found

    @property
    def weighted(self) -> list[ir.Conv | ir.Linear]:
        graphs = filter(None, (self.graph, self.graph and self.graph.head))
        return [node for graph in graphs for node in graph.nodes if isinstance(node, ir.Conv | ir.Linear)]

    @cached_property
    def _weights(self) -> Sequence[tuple[str, Tensor]]:
        return self.in_use or [(node.path, torch.tensor(node.weight)) for node in self.weighted]

    @cached_property
    def bits(self) -> dict[str, int]:
        """By path, what its weights need."""
        found: dict[str, int] = {}
        for path, weight in self._weights:
            found[path] = max(found.get(path, 0), bits_needed(weight))
        return found

    @property
    def unread(self) -> list[str]:
        """The layers that the profile counts, but whose weights are not known."""
        paths = (layer.path for layer in self.profile.layers if layer.kind in ("conv", "linear"))
        return [path for path in dict.fromkeys(paths) if path not in self.bits]

    def zeros(self, path: str | None = None) -> float | None:
        weights = [weight for own, weight in self._weights if path in (None, own)]
        size = sum(weight.numel() for weight in weights)
        return 1 - sum(int(weight.count_nonzero()) for weight in weights) / size if size else None

    def in_integers(self) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """The target's output for each batch of the data, with its labels."""
        prepared = self.prepared
        assert prepared and prepared.job.fixed
        graph = prepared.model
        for batch in checked_batches(graph, prepared.samples, default_batch_size(graph)):
            yield prepared.finished(prepared.job.fixed.trace(batch.x).output), batch.y


@dataclass(frozen=True)
class Gauge:
    """`request` is for a target's integers."""

    count: Count
    request: Request | None

    @property
    def target_name(self) -> str | None:
        return self.request.target_name if self.request else None

    def graph_of(self, settled: Settled) -> ir.Graph | None:
        """Only a target needs one."""
        try:
            return with_reading(capture_graph(settled), settled.samples)
        except DeployError:
            if self.request:
                raise
            return None

    def measure(self, settled: Settled, exported: bool = True) -> Measured:
        """Unless it is to be `exported`, flash and instructions are left out: they take seconds."""
        samples = settled.samples
        if not (graph := self.graph_of(settled)):
            return Measured(self.count(settled, samples), None, in_use=weights_in_use(settled))
        for doubt in graph.warnings:
            diagnostics.warn(doubt)
        profile = self.count(graph, samples)
        if not self.request:
            return Measured(profile, graph)
        with _without_notes():
            prepared, target = prepare(graph, samples, self.request, None, scored=False), self.request.runner
        if not (exported and target.savings.estimate):
            return Measured(profile, graph, prepared)
        with TemporaryDirectory(prefix="snn-deploy-") as folder:
            written = target.write(prepared.job, path := Path(folder, "network"))
            details = {**written.details, **target.measure(prepared.job, path).details}
        return Measured(profile, graph, prepared, details)


@contextmanager
def quietly() -> Iterator[None]:
    """For a network on the way, of which the user needs no note and no warning."""
    with diagnostics.apart(), _without_notes():
        yield


@contextmanager
def _without_notes() -> Iterator[None]:
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
