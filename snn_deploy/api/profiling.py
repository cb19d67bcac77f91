"""Count a network's operations on data, and estimate its energy: on its graph if that can be trusted."""

import os
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snn_deploy import ir
from snn_deploy.api.arguments import integer_request, refuse_idle_calibration
from snn_deploy.api.capturing import captured
from snn_deploy.api.live_profiling import count_live
from snn_deploy.api.meters import meter_for
from snn_deploy.api.pricing import Pricing, ProfileRequest, samples_to_count
from snn_deploy.api.source_models import model_on, read_with, source_of
from snn_deploy.data import Samples, distributed, open_samples
from snn_deploy.data.classes import Classes
from snn_deploy.data.feeding import checked_batches
from snn_deploy.data.scoring import Labels, OverSteps, Predict, Scoring
from snn_deploy.deployment.model_check import ModelCheck, Verify
from snn_deploy.deployment.preparation import warn_of_floats
from snn_deploy.engine.batching import default_batch_size, kernel_batch_size
from snn_deploy.engine.sequence import choose_device
from snn_deploy.engine.torch_settings import torch_defaults
from snn_deploy.messages.diagnostics import apart, collecting, warn
from snn_deploy.messages.errors import DeployError, Refusal, VerificationError
from snn_deploy.messages.keywords import public
from snn_deploy.messages.validation import described, type_checked
from snn_deploy.profiler.assumed import FiringRate
from snn_deploy.profiler.audit import GraphAudit
from snn_deploy.profiler.meter import Meter
from snn_deploy.profiler.model_size import ModelSize
from snn_deploy.profiler.result import Profile
from snn_deploy.profiler.structure import Structure
from snn_deploy.profiler.tally import COLUMNS, Tally
from snn_deploy.settling.models import Settled, settle
from snn_deploy.settling.said import Said
from snn_deploy.settling.scores import scoring_of
from snn_deploy.watch.settings import Settings
from snn_energy import DEFAULT_TABLE, CostTable


@public
@torch_defaults()
@type_checked
def profile(
    graph: ir.Graph | nn.Module,
    data: Any = None,
    *,
    convention: str | None = None,
    static_layers: str | None = None,
    tech: str | Path | CostTable = DEFAULT_TABLE,
    batch_size: int | None = None,
    device: str | torch.device = "cpu",
    live: bool = False,
    verify: Verify = None,
    step_time: str | float | None = None,
    classes: Classes = None,
    predict: Predict | str | None = None,
    firing_rate: FiringRate | None = None,
    input_shape: Sequence[int] | None = None,
    precision: str | None = None,
    target: str | None = None,
    calibration: Any = None,
    steps: int | None = None,
    layout: str | None = None,
    temporal: bool | None = None,
    input_kind: str | None = None,
    seed: int = 0,
    output: int | str | None = None,
    settings: Settings = (),
    call: Settings = (),
    divide_by: float | None = None,
    **target_options: Any,
) -> Profile:
    """Run a graph or a model once over `data`: arrays, tensors, an (x, y) pair, a DataLoader or a file.

    All conventions are counted; `convention` is the one that is broken down, by default "events".
    `static_layers`, "once" or "each-step", is for "sop" and "paper". `tech` is a built-in cost table or a
    TOML file. The model itself is counted if `live`, if it has no graph, or if the graph
    differs from it on the `verify` samples that are compared. `step_time`, in seconds or as "1ms", gives
    latency and power. `classes` and `predict` are as for `simulate`.
    From `steps` on, the options are those of `capture`, for a model. Under torchrun each
    rank takes a share, and all return the whole result.

    Before training, give a `firing_rate` and the `input_shape` of one sample in place of `data`: one rate, a
    mapping from layers to rates, or a file of them. With `precision` "fixed", the integers of `target` are
    counted: Loihi's by default. That is the default for a .net file. `calibration` and `target_options` are
    as for `export`.
    """
    if not isinstance(graph, ir.Graph | nn.Module):
        raise DeployError(f"give a torch.nn.Module or a graph, not {described(graph)}; load() opens a file")
    said = Said.among(locals())
    pricing = Pricing(convention, tech, step_time, static_layers, firing_rate)
    if precision is None:
        own_integers = isinstance(graph, ir.Graph) and graph.stores_integers and not (pricing.rates or live)
        precision = "fixed" if own_integers else "float"
    integers = integer_request(precision, target, target_options, profile)
    if integers and (live or pricing.rates or choose_device(device).type != "cpu"):
        raise DeployError(
            "--precision fixed runs the target's integers on data, on the CPU; "
            "leave out --live, --firing-rate and --device, or give --precision float"
        )
    refuse_idle_calibration(calibration, bool(integers or pricing.table.target))
    given = (
        None if data is None else open_samples(data, divide_by=divide_by, classes=classes, predict=predict)
    )
    samples = samples_to_count(graph, given, pricing, input_shape, temporal, input_kind)
    for_scales = None if calibration is None else open_samples(calibration, divide_by=divide_by)
    request = ProfileRequest(
        samples, pricing, batch_size, choose_device(device), verify, integers, for_scales
    )
    # At assumed rates the model runs only to show its layers, so it does not matter whether they fire.
    quiet = apart() if pricing.rates else nullcontext()
    with collecting(graph.warnings if isinstance(graph, ir.Graph) else ()) as warnings:
        with quiet:
            if isinstance(graph, nn.Module):
                settled = settle(graph, samples, said)
                result = count_live(settled, request) if live else _count_model(settled, request)
            elif said != Said(seed=seed, divide_by=divide_by):
                raise DeployError(
                    "steps, layout, temporal, input_kind, output, settings and call are for a model; "
                    "a graph has its own"
                )
            else:
                if not integers:
                    warn_of_floats(graph)
                graph = read_with(graph, samples)
                result = _count_source(graph, request) if live else _count_graph(graph, request)
        for each in result.unpriced if pricing.rates else ():
            warn(f"{each.path} calls {each.operation}, which has no counting rule and is in no total.")
    named = str(data) if isinstance(data, str | os.PathLike) else None
    target = integers.backend if integers else None
    return replace(result, warnings=warnings, data=named, precision=precision, target=target)


def counting_hints(graph: ir.Graph, samples: Samples) -> ir.CountingHints:
    """What only the model shows about the cost of `graph`, so that a file counts as the model does."""
    if (audit := _audit(graph, samples)) is None:
        return graph.hints
    why = audit.reason_to_count_live()
    return replace(audit.structure.hints, unlike_model=why, events_agree=bool(why) and audit.events_agree())


def _count_model(settled: Settled, request: ProfileRequest) -> Profile:
    try:
        graph = captured(settled)
    except DeployError as failure:
        if request.integers:
            raise
        return count_live(settled, request, f"it has no graph: {_cause(failure)}")
    return _count_graph(graph, request)


def _cause(failure: DeployError) -> str:
    if not isinstance(failure, Refusal):
        return str(failure).splitlines()[0].rstrip(".")
    first, others = failure.blockers[0], len({blocker.path for blocker in failure.blockers}) - 1
    cause = f"{first.path} {first.reason.rstrip('.')}"
    return f"{cause} (and {others} more; check lists them)" if others else cause


def _count_graph(graph: ir.Graph, request: ProfileRequest) -> Profile:
    """Falls back on the model where the graph would count otherwise."""
    model_check = ModelCheck(graph, request.verify, count=request.samples.count)
    audit = _audit(graph, request.samples)
    if audit and not request.integers and (why := audit.reason_to_count_live()):
        return _count_source(graph, request, why)
    unlike_model = None if audit or request.integers else graph.hints.unlike_model
    if unlike_model and not (graph.hints.events_agree and request.pricing.convention == "events"):
        instead = ", or use --convention events" if graph.hints.events_agree else ""
        raise DeployError(
            f"this file does not count as the model that it was made from, since {unlike_model}; "
            f"profile the model itself{instead}"
        )
    meter = meter_for(graph, audit.structure if audit else Structure(graph), request)
    structure, scoring, source = meter.structure, scoring_of(graph, request.samples), source_of(graph)
    tally = _run(graph, scoring, meter, request, model_check)
    try:
        checked = model_check.finish()
    except VerificationError as error:
        if source is None or request.integers:
            raise
        warn(f"The graph is not the model, so the model was counted live in its place: {error}")
        return _count_source(graph, request, "its graph differs from it on this data")
    if source is None or audit is None:
        for warning in graph.hints.warnings:
            warn(warning)
        if unlike_model:
            note = f"Only under events does this file count as its model, since {unlike_model}."
            outline = structure.outline
            structure = structure.with_outline(
                replace(outline, conventions=("events",), notes=(*outline.notes, note))
            )
        result = request.pricing.profile(
            structure, tally.over_all_ranks(), ModelSize.of_graph(structure.captured)
        )
        return replace(
            result,
            checked_samples=checked.samples if graph.source else 0,
            reading=scoring.within(graph.reading),
        )
    model = source.harness.users_model
    size = ModelSize.of_model(model)
    if request.integers:
        size = replace(size, connection_sparsity=ModelSize.of_graph(structure.captured).connection_sparsity)
    result = request.pricing.profile(structure, tally.over_all_ranks(), size)
    return replace(
        result,
        model=type(model).__name__,
        draw=None if source.harness.draw is None else f"seed {source.harness.seed}",
        checked_samples=checked.samples,
        reading=scoring.within(graph.reading),
        assumptions=[*result.assumptions, *audit.notes()],
    )


def _run(
    graph: ir.Graph, scoring: Scoring, meter: Meter, request: ProfileRequest, model_check: ModelCheck
) -> Tally:
    """Count and score this rank's share of the data."""
    on_kernels = request.device.type == "cpu" and not request.integers
    usual_size = kernel_batch_size if on_kernels else default_batch_size
    size = usual_size(graph) if request.batch_size is None else request.batch_size
    batches = request.tracked(checked_batches(graph, request.samples, size), size, graph.input.signal)
    tally = meter.tally
    if scoring.labels is not Labels.CLASSES or not scoring.is_plain_for(graph[graph.output].shape):
        tally.correct = tally.correct[:0]
    for batch in distributed.shard(scoring.checked(batches)):
        outputs = meter.count(batch.x)
        model_check.see(batch.x, tally.by_sample[-1][COLUMNS.index("spikes")])
        if batch.y is not None:
            tally.scorer.add(scoring, graph.read_out(outputs).cpu().numpy(), batch.y)
            if len(tally.correct):
                tally.correct += _right_answers(graph, scoring, outputs, scoring.wanted(batch.y))
    return tally


def _right_answers(graph: ir.Graph, scoring: Scoring, outputs: Tensor, labels: np.ndarray) -> np.ndarray:
    """For each step, how many samples the readout gets right from the outputs up to that step."""
    scores = outputs.flatten(2).cpu().numpy()
    if scoring.over_steps is OverSteps.MAX:
        scores = np.maximum.accumulate(scores)
    elif graph.readout is not ir.Readout.LAST and scoring.over_steps is not OverSteps.LAST:
        scores = scores.cumsum(0, dtype=np.float64)
    return (scores.argmax(2) == labels).sum(1)


def _count_source(graph: ir.Graph, request: ProfileRequest, why: str | None = None) -> Profile:
    """Count the model that `graph` was captured from."""
    if (settled := model_on(graph, request.samples)) is None:
        raise DeployError("only a PyTorch model can be counted live, and this network came from a file")
    pricing = request.pricing
    prices_an_export = pricing.table.target and pricing.convention == "events" and not pricing.rates
    if why and prices_an_export:
        raise DeployError(
            f"{pricing.table.name} prices the neurons that an export adds, but in float only the running "
            f"model can be counted, since {why}; add --precision fixed to count the export, "
            "or --live for the model's own neurons alone"
        )
    return count_live(settled, request, why)


def _audit(graph: ir.Graph, samples: Samples) -> GraphAudit | None:
    settled = model_on(graph, samples)
    return GraphAudit(graph, settled.harness, settled.way) if settled else None
