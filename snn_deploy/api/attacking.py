"""Measure how robust a network is, in float or in the integers that ship."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from math import ceil, inf
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from snn_deploy import ir
from snn_deploy.api.arguments import graph_of, integer_request, refuse_idle_calibration
from snn_deploy.api.pricing import Pricing
from snn_deploy.data import Samples, distributed, open_samples
from snn_deploy.data.classes import Classes
from snn_deploy.data.feeding import as_read, checked_batches, preprocessing_for
from snn_deploy.data.scoring import Labels, OverSteps, Scoring
from snn_deploy.deployment.counting import TargetMeter
from snn_deploy.deployment.model_check import ModelCheck
from snn_deploy.deployment.preparation import job_for_counting, warn_of_floats
from snn_deploy.deployment.request import Request
from snn_deploy.engine.batching import default_batch_size, samples_to_keep
from snn_deploy.engine.fastest import fastest_engine
from snn_deploy.engine.sequence import choose_device
from snn_deploy.engine.torch_settings import torch_defaults
from snn_deploy.frontends.pytorch.source import InBatches, TorchSource
from snn_deploy.messages.diagnostics import collecting, warn
from snn_deploy.messages.errors import DeployError
from snn_deploy.messages.keywords import public
from snn_deploy.messages.progress import track
from snn_deploy.messages.validation import type_checked
from snn_deploy.profiler.meter import Meter
from snn_deploy.profiler.model_size import ModelSize
from snn_deploy.profiler.structure import Structure
from snn_deploy.robustness.attacker import Attacker, AttackSettings
from snn_deploy.robustness.attacks import Attack, Predict, kind_and_steps
from snn_deploy.robustness.deployed import fixed_output
from snn_deploy.robustness.findings import MASKING_WARNING, Robustness, summarise
from snn_deploy.settling.scores import WAYS_OUT, scoring_of
from snn_deploy.training.perturb import Threat
from snn_deploy.training.seeding import seeded
from snn_energy import DEFAULT_TABLE

MOST_STEPS_FOR_TRANSFER = 16


@public
@torch_defaults()
@type_checked
def attack(
    graph: ir.Graph | nn.Module,
    data: Any,
    *,
    eps: float = 8 / 255,
    attacks: Sequence[str] | None = None,
    gradients: Sequence[str] = ("surrogate", "rate"),
    precision: Literal["float", "fixed"] = "float",
    iterations: int = 50,
    queries: int = 1000,
    transfer: bool | None = None,
    valid_range: tuple[float, float] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    batch_size: int | None = None,
    seed: int = 0,
    device: str | torch.device = "cpu",
    target: str | None = None,
    calibration: Any = None,
    transfer_metric: Literal["kl", "l2"] = "kl",
    classes: Classes = None,
    predict: Predict | str | None = None,
    **options: Any,
) -> Robustness:
    """Attack a model or its graph on labelled `data`, within an L-infinity ball of radius `eps`.

    `attacks` are among fgsm, pgd, apgd-ce, apgd-dlr and square; all by default. A name such as pgd-10
    carries its own `iterations`. `eps` and `valid_range` ([0, 1] for images, 0 and up for event frames) are
    in the data's units; `mean` and `std` then normalise it for the graph.
    `transfer` asks for the transferability matrix; by default, up to 16 steps get one.
    With `precision` "fixed", the integers of `target` are judged: Loihi's by default. `calibration` and
    the target's `options` are as for `export`. `classes` and `predict` are as for `simulate`.
    """
    integers, device = integer_request(precision, target, options, attack), choose_device(device)
    refuse_idle_calibration(calibration, bool(integers))
    for_scales = None if calibration is None else open_samples(calibration, mean=mean, std=std)
    raw = open_samples(data, classes=classes, predict=predict)
    normalised = raw if mean is None and std is None else raw.normalised(mean, std)
    graph = _with_real_valued_input(graph_of(graph, normalised))
    if graph.stored_input or normalised is not raw:  # eps is in the units before any normalisation
        normalised = as_read(graph, normalised)
        raw = normalised.unnormalised(for_good=True)
    size = samples_to_keep(graph, default_batch_size(graph)) if batch_size is None else batch_size
    with collecting(graph.warnings) as warnings:
        warn_of_floats(graph)
        scoring = scoring_of(graph, normalised)
        _require_classes(scoring)
        asked = {
            "eps": eps,
            "attacks": _possible_attacks(scoring) if attacks is None else attacks,
            "gradients": gradients,
            "iterations": iterations,
            "queries": queries,
            "transfer": graph.steps <= MOST_STEPS_FOR_TRANSFER if transfer is None else transfer,
            "seed": seed,
            "transfer_metric": transfer_metric,
            "valid_range": (0.0, inf if graph.temporal else 1.0) if valid_range is None else valid_range,
        }
        settings = AttackSettings.checked(asked, "attack options")
        if not {kind_and_steps(name)[0] for name in settings.attacks} <= set(_possible_attacks(scoring)):
            raise DeployError("the DLR loss needs three classes or more; leave apgd-dlr out of --attacks")
        batches = partial(_batches, graph, scoring, raw, size, settings.threat, device)
        prepare = _input_map(graph, None if normalised is raw else normalised, device)

        # First, so that bad data or a faulty graph stops it before hours of work.
        model_check = ModelCheck(graph)
        for x, _ in distributed.shard(batches()):
            model_check.see(prepare(x).cpu().numpy())
        model_check.finish()

        structure = Structure(graph)
        judge, meter = _deployed(graph, structure, integers, normalised, for_scales, device)
        attacker = Attacker(graph, scoring, judge, prepare, settings, device)
        attacker.check_gradients(*next(batches()))
        clean, attacked = meter(), meter()
        outcomes = []
        total = ceil(raw.count / size) if raw.count else None
        for index, (x, y) in distributed.shard(enumerate(track(batches(), "Attacking", total))):
            with seeded(settings.seed, index, device=device):
                outcome, most_harmful = attacker.run(x, y)
            outcomes.append(outcome)
            clean.count(prepare(x).cpu().numpy())
            attacked.count(prepare(most_harmful).cpu().numpy())
        energy = {"clean": _energy(clean), "attacked": _energy(attacked)}
        target = integers.backend if integers else None
        result = summarise(distributed.unshard(outcomes), settings, target, energy, graph.notes)
        if result.gradient_masking:
            warn(MASKING_WARNING)
    named = str(data) if isinstance(data, str | os.PathLike) else None
    return replace(
        result,
        warnings=tuple(warnings),
        model=_model_name(graph),
        data=named,
        reading=scoring.within(graph.reading),
    )


def _model_name(graph: ir.Graph) -> str | None:
    source = graph.source.source if isinstance(graph.source, InBatches) else graph.source
    return type(source.harness.users_model).__name__ if isinstance(source, TorchSource) else None


def _require_classes(scoring: Scoring) -> None:
    if scoring.labels is Labels.ABSENT:
        raise DeployError("attacks need labels; store them as y, or give --labels")
    if scoring.labels is Labels.TARGETS:
        raise DeployError(
            "attacks need class labels, and these are real-valued targets, as for regression. "
            "If they are classes, store them as integers, one a sample"
        )
    if scoring.labels is Labels.UNFIT:
        raise DeployError(f"attacks need class scores, but {scoring.why}. {WAYS_OUT}")
    if scoring.over_steps is OverSteps.EACH:
        raise DeployError("attacks need one class a sample, and these labels have one for each step")
    if scoring.classes < 2:
        raise DeployError("attacks need a classifier, and this model has one output")


def _deployed(
    graph: ir.Graph,
    structure: Structure,
    integers: Request | None,
    samples: Samples,
    calibration: Samples | None,
    device: torch.device,
) -> tuple[Predict, Callable[[], Meter]]:
    """What judges the attacks, and what counts their energy. The integers are those that export writes."""
    if integers is None:
        engine = fastest_engine(structure.folded, device)
        return fastest_engine(graph, device).run, partial(Meter, structure, engine)
    job = job_for_counting(graph, integers, samples, calibration)
    assert job.fixed
    return partial(fixed_output, job.fixed), partial(TargetMeter, structure, integers, job, device)


def _with_real_valued_input(graph: ir.Graph) -> ir.Graph:
    if graph.input.signal is ir.Signal.ANALOG:
        return graph
    note = "Perturbed event counts are not whole numbers, so the input is run and priced as analog."
    return replace(graph.with_input(signal=ir.Signal.ANALOG), notes=(*graph.notes, note))


def _possible_attacks(scoring: Scoring) -> list[str]:
    return [name for name in get_args(Attack) if name != "apgd-dlr" or scoring.classes > 2]


def _input_map(graph: ir.Graph, normalised: Samples | None, device: torch.device) -> Predict:
    """From the values that an attacker controls to the graph's input, as a differentiable function."""
    mean, std = torch.zeros((), device=device), torch.ones((), device=device)
    if normalised is not None:
        applied = preprocessing_for(graph, normalised)
        step_shape = graph.sample_shape[1:] if graph.temporal else graph.sample_shape
        if applied.mean is not None:
            mean = torch.tensor(applied.mean, device=device).float().expand(applied.frame).reshape(step_shape)
        if applied.std is not None:
            std = torch.tensor(applied.std, device=device).float().expand(applied.frame).reshape(step_shape)

    def prepare(x: Tensor) -> Tensor:
        x = (x - mean) / std
        if graph.input.empty_steps:  # the model appends these itself, so they are out of an attacker's reach
            x[:, -graph.input.empty_steps :] = 0
        return x

    return prepare


def _batches(
    graph: ir.Graph, scoring: Scoring, samples: Samples, size: int, threat: Threat, device: torch.device
) -> Iterator[tuple[Tensor, Tensor]]:
    """Every rank checks every batch, so that all stop with the same error."""
    for batch in checked_batches(graph, samples, size):
        assert batch.y is not None
        if not threat.low <= batch.x.min() <= batch.x.max() <= threat.high:
            raise DeployError(
                f"the data runs from {batch.x.min():g} to {batch.x.max():g}, outside the valid range "
                f"[{threat.low:g}, {threat.high:g}]; give raw values with --mean and --std, or set --range"
            )
        yield torch.from_numpy(batch.x).to(device), torch.from_numpy(scoring.wanted(batch.y)).to(device)


def _energy(meter: Meter) -> float:
    structure = meter.structure
    pricing, size = Pricing("events", DEFAULT_TABLE), ModelSize.of_graph(structure.captured)
    return pricing.profile(structure, meter.tally.over_all_ranks(), size).per_sample.energy_j
