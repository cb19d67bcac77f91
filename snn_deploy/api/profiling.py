"""Count a network's operations on data, and estimate its energy."""

import os
from collections.abc import Sequence
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snn_deploy import distributed, ir
from snn_deploy.api.capturing import capture, choice, readings
from snn_deploy.api.live_profiling import count_live
from snn_deploy.api.pricing import Pricing, checked_counts, cost_table
from snn_deploy.data import Samples, open_samples
from snn_deploy.data.feeding import checked_batches
from snn_deploy.deployment.model_check import ModelCheck, Verify
from snn_deploy.diagnostics import collecting, warn
from snn_deploy.engine.batching import default_batch_size
from snn_deploy.engine.kernels.engine import KernelEngine
from snn_deploy.engine.sequence import SequenceEngine, choose_device
from snn_deploy.errors import DeployError, Refusal, VerificationError
from snn_deploy.frontends.pytorch.attempt import Uncaptured
from snn_deploy.frontends.pytorch.running.feeding import Example, Feeding, feedings
from snn_deploy.frontends.pytorch.running.fixed_batch import InBatches
from snn_deploy.frontends.pytorch.running.harness import Harness
from snn_deploy.frontends.pytorch.source import TorchSource
from snn_deploy.profiler.live.audit import GraphAudit
from snn_deploy.profiler.live.runner import find_way
from snn_deploy.profiler.meter import Meter
from snn_deploy.profiler.result import Profile
from snn_deploy.profiler.structure import Structure
from snn_deploy.profiler.tally import COLUMNS
from snn_deploy.profiler.weights import ModelSize
from snn_deploy.progress import log, track
from snn_energy import DEFAULT_TABLE, CostTable

__all__ = ["cost_table", "profile"]

Way = tuple[Example, Feeding]


def profile(
    graph: ir.Graph | nn.Module,
    data: Any,
    *,
    convention: str = "events",
    tech: str | Path | CostTable = DEFAULT_TABLE,
    batch_size: int | None = None,
    device: str | torch.device = "cpu",
    live: bool = False,
    verify: Verify = None,
    step_time: str | float | None = None,
    steps: int | None = None,
    layout: str | None = None,
    temporal: bool | None = None,
    input_kind: str | None = None,
    seed: int = 0,
    output: int | str | None = None,
) -> Profile:
    """Run a graph or a model once over `data`: arrays, tensors, an (x, y) pair, a DataLoader or a file.

    All three conventions are counted; `convention` is the one that is broken down. `tech` is a built-in
    cost table or a TOML file. The model itself is counted if `live`, if it has no graph, or if the graph
    differs from it on the `verify` samples that are compared. `step_time`, in seconds or as "1ms", gives
    latency and power. From `steps` on, the options are those of `capture`, for a model. Under torchrun each
    rank takes a share, and all return the whole result.
    """
    pricing = Pricing(convention, tech, step_time)
    job = _Job(open_samples(data), pricing, batch_size, choose_device(device), verify)
    with collecting(graph.warnings if isinstance(graph, ir.Graph) else ()) as warnings:
        if isinstance(graph, nn.Module):
            result = job.model(graph, live, steps, layout, temporal, input_kind, seed, output)
        elif not isinstance(graph, ir.Graph):
            raise DeployError(
                f"give a torch.nn.Module or a graph, not {type(graph).__name__}; load() opens a file"
            )
        elif any(option is not None for option in (steps, layout, temporal, input_kind, output)):
            raise DeployError(
                "steps, layout, temporal, input_kind and output are for a model; a graph has its own"
            )
        else:
            result = job.source(graph, None) if live else job.graph(graph)
    return replace(result, warnings=warnings, data=str(data) if isinstance(data, str | os.PathLike) else None)


class _Job:
    def __init__(
        self, samples: Samples, pricing: Pricing, batch_size: int | None, device: torch.device, verify: Verify
    ) -> None:
        self._samples, self._pricing, self._batch_size = samples, pricing, batch_size
        self._device, self._verify = device, verify

    def model(
        self,
        model: nn.Module,
        live: bool,
        steps: int | None,
        layout: str | None,
        temporal: bool | None,
        input_kind: str | None,
        seed: int,
        output: int | str | None,
    ) -> Profile:
        examples, given = (
            list(readings(self._samples, steps, temporal, input_kind)),
            choice(ir.Layout, layout, "layout"),
        )
        ways = [(example, feeding) for example in examples for feeding in feedings(example, steps, given)]
        if live:
            return self._live(Harness(model, seed, output), ways, None)
        try:
            graph = capture(
                model,
                self._samples,
                steps,
                layout=layout,
                temporal=temporal,
                input_kind=input_kind,
                seed=seed,
                output=output,
            )
        except DeployError as error:
            failure = error
        else:
            reshaped = graph.sample_shape != self._samples.sample_shape
            if reshaped and (own := self._as_stored(graph, Harness(model, seed, output), ways)):
                return own
            return self.graph(graph, ways if graph.head and not graph.temporal else [])
        harness = Harness(model, seed, output)
        if isinstance(failure, Uncaptured):
            harness.fixed_batch, found = failure.harness.fixed_batch, failure.feeding
            ways.sort(key=lambda way: way[1] != found)
        try:
            run = find_way(harness, ways).run
        except DeployError:
            raise failure from None
        if not isinstance(failure, Refusal) and run.shown_steps not in (1, run.steps):
            raise failure
        return self._live(harness, ways, f"it has no graph: {_cause(failure)}")

    def _as_stored(self, graph: ir.Graph, harness: Harness, ways: Sequence[Way]) -> Profile | None:
        """A model may have a graph for samples with a further axis, and none for them as they are."""
        shapes = [example.batch.shape[1:] for example, _ in ways]
        earlier = ways[: shapes.index(graph.sample_shape)] if graph.sample_shape in shapes else []
        stored = [way for way in earlier if way[0].batch.shape[1:] == self._samples.sample_shape]
        stored = [
            way for way in stored if way[0].temporal == graph.temporal and way[1].layout is graph.layout
        ]
        try:
            if not stored or not find_way(harness, stored).shows_time:
                return None
        except DeployError:
            return None
        return self._live(harness, stored, "it has no graph for samples in the shape that they are stored in")

    def graph(self, graph: ir.Graph, ways: Sequence[Way] = ()) -> Profile:
        """`ways` are for a graph that may have misread the data, should the model be counted instead."""
        model_check, source = ModelCheck(graph, self._verify), _model_of(graph)
        trial = GraphAudit(graph, source, self._example(graph)) if source else None
        structure = Structure(graph, trial.self_weights() if trial else None)
        if trial and (why := trial.objection(structure)):
            return self._live(trial.harness, ways, why) if ways else self.source(graph, why)
        meter = Meter(
            structure, _engine(structure.folded, self._device), trial.stepped(structure) if trial else ()
        )
        size = default_batch_size(graph) if self._batch_size is None else self._batch_size
        total = ceil(self._samples.count / size) if self._samples.count and size > 0 else None
        batches = track(checked_batches(graph, self._samples, size), "Profiling", total)
        for batch in distributed.shard(checked_counts(batches, graph.input.signal)):
            outputs, tally = meter.count(batch.x), meter.tally
            model_check.see(batch.x, tally.by_sample[-1][COLUMNS.index("spikes")])
            if batch.y is not None:
                tally.scorer.add(graph.read_out(outputs).cpu().numpy(), batch.y, graph)
                if len(tally.correct) and batch.y.dtype.kind != "f":
                    tally.correct += _right_answers(graph, outputs, batch.y)
        try:
            checked = model_check.finish()
        except VerificationError as error:
            if source is None:
                raise
            warn(f"The graph is not the model, so the model was counted live in its place: {error}")
            return self.source(graph, "its graph differs from it on this data")
        model = source.harness.users_model if source else None
        weights = ModelSize.of_graph(graph) if model is None else ModelSize.of_model(model)
        result = self._pricing.profile(structure, meter.tally.over_all_ranks(), weights)
        if trial:
            trial.warn_of_differences(structure)
            result = replace(result, assumptions=[*result.assumptions, *trial.notes(structure)])
        name = None if model is None else type(model).__name__
        return replace(result, model=name, checked_samples=checked.samples if graph.source else 0)

    def source(self, graph: ir.Graph, why: str | None) -> Profile:
        """Count the model that `graph` was captured from."""
        if (source := _model_of(graph)) is None:
            raise DeployError("only a PyTorch model can be counted live, and this network came from a file")
        feeding = replace(source.feeding, steps=graph.steps)
        return self._live(source.harness, [(self._example(graph), feeding)], why)

    def _live(self, harness: Harness, ways: Sequence[Way], why: str | None) -> Profile:
        if why:
            log.warning("note: Counting on the running model, since %s.", why)
        return count_live(harness, ways, self._samples, self._pricing, self._batch_size, self._device, why)

    def _example(self, graph: ir.Graph) -> Example:
        return Example(next(checked_batches(graph, self._samples, 2)).x, graph.temporal, graph.input.signal)


def _model_of(graph: ir.Graph) -> TorchSource | None:
    source = graph.source.source if isinstance(graph.source, InBatches) else graph.source
    return source if isinstance(source, TorchSource) else None


def _engine(graph: ir.Graph, device: torch.device) -> SequenceEngine:
    return KernelEngine(graph) if device.type == "cpu" else SequenceEngine(graph, device)


def _cause(failure: DeployError) -> str:
    if not isinstance(failure, Refusal):
        return str(failure).splitlines()[0].rstrip(".")
    first, others = failure.blockers[0], len({blocker.path for blocker in failure.blockers}) - 1
    return f"{first.path} {first.reason.rstrip('.')}" + (
        f" (and {others} more; check lists them)" if others else ""
    )


def _right_answers(graph: ir.Graph, outputs: Tensor, labels: np.ndarray) -> np.ndarray:
    """For each step, how many samples the readout gets right from the outputs up to that step."""
    scores = outputs.flatten(2).cpu().numpy()
    if graph.readout is not ir.Readout.LAST:
        scores = scores.cumsum(0, dtype=np.float64)
    return (scores.argmax(2) == labels).sum(1)
