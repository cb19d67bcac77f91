"""Measure how robust a network is, in float or in the integers that ship."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import ceil, inf, prod
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor

from snn_deploy import distributed, ir
from snn_deploy.api.preparing import CALIBRATION_SAMPLES, in_integers
from snn_deploy.api.profiling import cost_table
from snn_deploy.data import Samples, open_samples
from snn_deploy.data.feeding import checked_batches
from snn_deploy.engine.batching import default_batch_size, samples_to_keep
from snn_deploy.engine.sequence import SequenceEngine, choose_device
from snn_deploy.errors import DeployError
from snn_deploy.profiler.meter import Meter
from snn_deploy.profiler.structure import Structure
from snn_deploy.profiler.summary import Summary
from snn_deploy.progress import log, track
from snn_deploy.robustness.attacker import Attacker, Plan
from snn_deploy.robustness.attacks import Attack, Predict
from snn_deploy.robustness.deployed import FixedJudge, FixedSpikes
from snn_deploy.robustness.findings import MASKING_WARNING, Robustness, summarise
from snn_deploy.targets import DEFAULT_INTEGERS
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
) -> Robustness:
    """Attack labelled `data` within an L-infinity ball of radius `eps`.

    `attacks` are among fgsm, pgd, apgd-ce, apgd-dlr and square; all by default. `eps` and `valid_range`
    ([0, 1] for images, 0 and up for event frames) are in the data's units; `mean` and `std` then normalise
    it for the graph. `transfer` asks for the transferability matrix; by default, up to 16 steps get one.
    """
    if precision not in ("float", "fixed"):
        raise DeployError(f"there is no precision {precision!r}; choose float or fixed")
    samples, device = open_samples(data), choose_device(device)
    graph, notes = _with_real_valued_input(graph)
    asked = {"eps": eps, "gradients": gradients, "iterations": iterations, "queries": queries, "seed": seed}
    plan = _plan(graph, attacks, transfer, asked)
    threat = Threat(plan.eps, *(valid_range or (0.0, inf if graph.temporal else 1.0)))
    prepare = _normaliser(graph, mean, std, device)
    structure = Structure(graph)
    judge, counted = _deployed(graph, structure, precision, samples, prepare, device)
    attacker = Attacker(graph, judge, prepare, plan, threat, device)
    meters = {"clean": Meter(structure, counted), "attacked": Meter(structure, counted)}

    size = samples_to_keep(graph, default_batch_size(graph)) if batch_size is None else batch_size
    outcomes = []
    total = ceil(samples.count / size) if samples.count and size > 0 else None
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
        settings=plan.model_dump(),
        energy_j={name: _energy(structure, meter) for name, meter in meters.items()},
        notes=notes,
    )
    if result.gradient_masking:
        log.warning(MASKING_WARNING)
    return result


def _deployed(
    graph: ir.Graph,
    structure: Structure,
    precision: str,
    samples: Samples,
    prepare: Predict,
    device: torch.device,
) -> tuple[Predict, SequenceEngine]:
    """What judges the attacks, and what the profiler counts. The integers are those that export writes."""
    if precision == "float":
        return SequenceEngine(graph, device).run, SequenceEngine(structure.folded, device)
    first = next(checked_batches(graph, samples, samples_to_keep(graph, CALIBRATION_SAMPLES)))
    calibration = prepare(torch.from_numpy(first.x).to(device)).cpu().numpy()
    network = in_integers(graph, DEFAULT_INTEGERS, samples, calibration)
    return FixedJudge(network), FixedSpikes(structure.folded, network)


def _with_real_valued_input(graph: ir.Graph) -> tuple[ir.Graph, tuple[str, ...]]:
    if graph.input.signal is ir.Signal.ANALOG:
        return graph, graph.notes
    analog = replace(graph.input, signal=ir.Signal.ANALOG)
    note = "Perturbed event counts are not whole numbers, so the input is run and priced as analog."
    return graph.with_nodes(analog if node is graph.input else node for node in graph.nodes), (
        *graph.notes,
        note,
    )


def _plan(
    graph: ir.Graph, attacks: Sequence[str] | None, transfer: bool | None, asked: dict[str, Any]
) -> Plan:
    classes = prod(graph[graph.output].shape)
    if classes < 2:
        raise DeployError("attacks need a classifier, and this model has one output")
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
        if batch.y is None:
            raise DeployError("attacks need labels; store them as y, or give --labels")
        if not threat.low <= batch.x.min() <= batch.x.max() <= threat.high:
            raise DeployError(
                f"the data runs from {batch.x.min():g} to {batch.x.max():g}, outside the valid range "
                f"[{threat.low:g}, {threat.high:g}]; give raw values with --mean and --std, or set --range"
            )
        yield torch.from_numpy(batch.x), torch.from_numpy(batch.y)


def _energy(structure: Structure, meter: Meter) -> float:
    summary = Summary(structure, meter.tally.over_all_ranks(), "events", cost_table(DEFAULT_TABLE))
    return summary.profile().per_sample.energy_j
