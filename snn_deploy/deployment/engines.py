"""The built-in back ends: targets whose artefact is an engine in memory."""

from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable
from pathlib import Path

import numpy as np
import torch

from snn_deploy import ir
from snn_deploy.engine.batching import default_batch_size, kernel_batch_size
from snn_deploy.engine.fastest import fastest_engine
from snn_deploy.program import FloatProgram, lower
from snn_deploy.targets import TO_STREAM, Blocker, Job, Target, Written

TraceBatch = Callable[[np.ndarray, bool], ir.Trace]  # a batch, and whether to record its spikes


class BuiltIn(Target):
    precisions = ("float", "fixed")

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device

    @abstractmethod
    def built(self, job: Job) -> TraceBatch: ...

    def batch_size(self, graph: ir.Graph) -> int:
        return default_batch_size(graph)

    def blockers(self, graph: ir.Graph) -> list[Blocker]:
        return []

    def write(self, job: Job, path: Path) -> Written:
        self._trace = self.built(job)
        return Written()

    def run(
        self, job: Job, path: Path, batches: Iterable[np.ndarray], record: bool
    ) -> Generator[ir.Trace, None, None]:
        return (self._trace(batch, record) for batch in batches)


class ReferenceBackend(BuiltIn):
    """The graph a layer at a time, or the integers' own engine."""

    def built(self, job: Job) -> TraceBatch:
        return (job.fixed or fastest_engine(job.graph, self.device)).trace

    def batch_size(self, graph: ir.Graph) -> int:
        return kernel_batch_size(graph) if self.device.type == "cpu" else default_batch_size(graph)


class StreamBackend(BuiltIn):
    """The program, which has delay lines and goes a step at a time."""

    passes = TO_STREAM

    def built(self, job: Job) -> TraceBatch:
        return FloatProgram(job.graph, lower(job.graph), self.device).trace


BUILT_IN = {"reference": ReferenceBackend, "stream": StreamBackend}
