"""Measure how robust a network is, in float or in the integers that ship."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil, inf
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from snn_deploy import distributed, ir
from snn_deploy.api.calibrating import calibration_batch
from snn_deploy.api.judging import Watch
from snn_deploy.api.preparing import in_integers
from snn_deploy.api.profiling import cost_table
from snn_deploy.data import Batch, Samples, open_samples
from snn_deploy.data.feeding import checked_batches
from snn_deploy.doubts import collecting, warn
from snn_deploy.engine.batching import default_batch_size, samples_to_keep
from snn_deploy.engine.fastest import fastest_engine
from snn_deploy.engine.sequence import SequenceEngine, choose_device
from snn_deploy.errors import DeployError
from snn_deploy.profiler.meter import Meter
from snn_deploy.profiler.structure import Structure
from snn_deploy.profiler.summary import Summary
from snn_deploy.progress import track
from snn_deploy.robustness.attacker import Attacker, Plan
from snn_deploy.robustness.attacks import Attack, Predict
from snn_deploy.robustness.deployed import FixedJudge, FixedSpikes
from snn_deploy.robustness.findings import MASKING_WARNING, Robustness, summarise
from snn_deploy.targets import DEFAULT_INTEGERS, load_target
from snn_deploy.training.perturb import Threat
from snn_deploy.training.seeding import seeded
from snn_energy import DEFAULT_TABLE

MOST_STEPS_FOR_TRANSFER = 16


@torch.inference_mode(False)
def attack(
    graph: ir.Graph,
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
    transfer_metric: Literal["kl", "l2"] = "kl",
) -> Robustness:
    """Attack labelled `data` within an L-infinity ball of radius `eps`.

    `attacks` are among fgsm, pgd, apgd-ce, apgd-dlr and square; all by default. `eps` and `valid_range`
    ([0, 1] for images, 0 and up for event frames) are in the data's units; `mean` and `std` then normalise
    it for the graph. `transfer` asks for the transferability matrix; by default, up to 16 steps get one.
    With `precision` "fixed", the integers of `target` are judged: Loihi's by default.
    """
    target = _target(precision, target)
    samples, device = open_samples(data), choose_device(device)
    graph, notes = _with_real_valued_input(graph)
    asked = {"eps": eps, "gradients": gradients, "iterations": iterations, "queries": queries, "seed": seed}
    threat_range = valid_range or (0.0, inf if graph.temporal else 1.0)
    size = samples_to_keep(graph, default_batch_size(graph)) if batch_size is None else batch_size
    with collecting(graph.warnings) as warnings:
        _require_classes(graph, next(checked_batches(graph, samples, 1)))
        plan = _plan(graph, attacks, transfer, asked | {"transfer_metric": transfer_metric})
        threat, prepare = Threat(plan.eps, *threat_range), _normaliser(graph, mean, std, device)
        watch = Watch(graph)  # first, so that bad data or a faulty graph stops it before hours of work
        for x, _ in distributed.shard(_batches(graph, samples, size, threat)):
            watch.see(prepare(x.to(device)).cpu().numpy())
        watch.finish()
        structure = Structure(graph)
        judge, counted = _deployed(graph, structure, target, samples, prepare, device)
        attacker = Attacker(graph, judge, prepare, plan, threat, device)
        attacker.warn_of_flat_gradients(
            *(part.to(device) for part in next(_batches(graph, samples, size, threat)))
        )
        meters = {"clean": Meter(structure, counted), "attacked": Meter(structure, counted)}

        outcomes = []
        total = ceil(samples.count / size) if samples.count else None
        batches = track(_batches(graph, samples, size, threat), "Attacking", total)
        for index, (x, y) in distributed.shard(enumerate(batches)):
            x = x.to(device)
            with seeded(plan.seed, index, device=device):
                outcome, worst = attacker.run(x, y.to(device))
            outcomes.append(outcome)
            for meter, inputs in zip(meters.values(), (x, worst), strict=True):
                meter.count(prepare(inputs).cpu().numpy())
        result = summarise(
            distributed.unshard(outcomes),
            precision=precision,
            target=target,
            settings=plan.model_dump(),
            energy_j={name: _energy(structure, meter) for name, meter in meters.items()},
            notes=notes,
        )
        if result.gradient_masking:
            warn(MASKING_WARNING)
    return replace(result, warnings=tuple(warnings))


def _target(precision: str, name: str | None) -> str | None:
    """Whose integers are judged; None in float."""
    if precision not in ("float", "fixed"):
        raise DeployError(f"there is no precision {precision!r}; choose float or fixed")
    if name is None:
        return DEFAULT_INTEGERS if precision == "fixed" else None
    if "fixed" not in load_target(name).precisions:
        raise DeployError(f"{name} has no integers; leave out --target and --precision to attack it in float")
    if precision != "fixed":
        raise DeployError(f"--target chooses whose integers are judged; add --precision fixed for {name}'s")
    return name


def _require_classes(graph: ir.Graph, first: Batch) -> None:
    if first.y is None:
        raise DeployError("attacks need labels; store them as y, or give --labels")
    if first.y.dtype.kind == "f":
        raise DeployError(
            "attacks need class labels, and these are real-valued targets, as for regression. "
            "If they are classes, store them as integers, one a sample"
        )
    if graph.classes < 2:
        raise DeployError("attacks need a classifier, and this model has one output")


def _deployed(
    graph: ir.Graph,
    structure: Structure,
    target: str | None,
    samples: Samples,
    prepare: Predict,
    device: torch.device,
) -> tuple[Predict, SequenceEngine]:
    """What judges the attacks, and what the profiler counts. The integers are those that export writes."""
    if target is None:
        return fastest_engine(graph, device).run, fastest_engine(structure.folded, device)
    raw = torch.from_numpy(calibration_batch(graph, samples).x)
    network = in_integers(graph, target, samples, prepare(raw.to(device)).cpu().numpy())
    return FixedJudge(network), FixedSpikes(structure.folded, network)


def _with_real_valued_input(graph: ir.Graph) -> tuple[ir.Graph, tuple[str, ...]]:
    if graph.input.signal is ir.Signal.ANALOG:
        return graph, graph.notes
    note = "Perturbed event counts are not whole numbers, so the input is run and priced as analog."
    return graph.with_input(signal=ir.Signal.ANALOG), (*graph.notes, note)


def _plan(
    graph: ir.Graph, attacks: Sequence[str] | None, transfer: bool | None, asked: dict[str, Any]
) -> Plan:
    classes = graph.classes
    if attacks is None:
        attacks = [name for name in get_args(Attack) if name != "apgd-dlr" or classes > 2]
    if transfer is None:
        transfer = graph.steps <= MOST_STEPS_FOR_TRANSFER
    plan = Plan.checked({**asked, "attacks": attacks, "transfer": transfer}, "attack options")
    if "apgd-dlr" in plan.attacks and classes == 2:
        raise DeployError("the DLR loss needs three classes or more; leave apgd-dlr out of --attacks")
    return plan


def _normaliser(
    graph: ir.Graph, mean: Sequence[float] | None, std: Sequence[float] | None, device: torch.device
) -> Predict:
    """The data reader's normalisation as a differentiable function."""
    zeros = np.zeros((1, *graph.sample_shape), np.float32)

    def read(mean: Sequence[float] | None, std: Sequence[float] | None = None) -> Tensor:
        probe = open_samples(zeros, mean=mean, std=std)
        return torch.from_numpy(next(probe.batches(1, temporal=graph.temporal)).x).to(device)

    read(mean, std)  # refuses bad statistics under their own names
    # Zeros less a statistic show how the reader lays it out over a sample.
    centre, spread = -read(mean), -read([1.0] if std is None else std)
    return lambda x: (x - centre) / spread


def _batches(graph: ir.Graph, samples: Samples, size: int, threat: Threat) -> Iterator[tuple[Tensor, Tensor]]:
    """Every rank checks every batch, so that all stop with the same error."""
    for batch in checked_batches(graph, samples, size):
        assert batch.y is not None
        if not threat.low <= batch.x.min() <= batch.x.max() <= threat.high:
            raise DeployError(
                f"the data runs from {batch.x.min():g} to {batch.x.max():g}, outside the valid range "
                f"[{threat.low:g}, {threat.high:g}]; give raw values with --mean and --std, or set --range"
            )
        yield torch.from_numpy(batch.x), torch.from_numpy(batch.y)


def _energy(structure: Structure, meter: Meter) -> float:
    summary = Summary(structure, meter.tally.over_all_ranks(), "events", cost_table(DEFAULT_TABLE))
    return summary.profile().per_sample.energy_j
