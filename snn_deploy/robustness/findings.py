"""What an attack run reports."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from snn_deploy.reading import Reading
from snn_deploy.robustness.attacker import AttackOutcome, AttackSettings

SCHEMA_VERSION = 1
MASKING_WARNING = (
    "Square beat every gradient attack, which points to gradient masking: the true robust accuracy may be "
    "lower still. Raise --queries and --iterations."
)


@dataclass(frozen=True)
class Robustness:
    """Accuracies run from 0 to 1. A sample counts only if it is right both clean and under the attack.

    `attacks` takes each sample's worst case over the gradients in `by_gradient`, and `worst_case` over all
    attacks. `per_step` and `energy_j` have the keys "clean" and "attacked", the latter for each sample's
    most harmful input. `transferability[t][m]` is how far an attack on step t moves step m.
    """

    samples: int
    timesteps: int
    precision: str
    settings: dict[str, Any]
    clean: float
    worst_case: float
    clean_plus_robust: float
    attacks: dict[str, float]
    by_gradient: dict[str, dict[str, float]]
    gradient_masking: bool
    per_step: dict[str, list[float]]
    transferability: list[list[float]] | None
    energy_j: dict[str, float]
    notes: tuple[str, ...]
    warnings: tuple[str, ...] = ()
    target: str | None = None  # whose integers were judged
    model: str | None = None
    checkpoint: str | None = None
    data: str | None = None
    reading: Reading | None = None

    def to_dict(self) -> dict[str, Any]:
        return {"schema_version": SCHEMA_VERSION, **asdict(self)}


def summarise(
    outcomes: Sequence[AttackOutcome],
    settings: AttackSettings,
    target: str | None,
    energy_j: dict[str, float],
    notes: tuple[str, ...],
) -> Robustness:
    """`target` is None for a run in float."""
    clean = torch.cat([outcome.clean for outcome in outcomes])
    survived: dict[str, list[Tensor]] = {}
    by_gradient: dict[str, dict[str, float]] = {}
    for variant in outcomes[0].survived:
        correct = torch.cat([outcome.survived[variant] for outcome in outcomes])
        survived.setdefault(variant.attack, []).append(correct)
        if variant.gradient:
            by_gradient.setdefault(variant.attack, {})[variant.gradient] = _worst_case([correct])
    attacks = {name: _worst_case(runs) for name, runs in survived.items()}
    white_box = [attacks[name] for name in by_gradient]
    square_beats_gradients = "square" in attacks and attacks["square"] < min(white_box, default=0)
    accuracy = _worst_case([clean])
    worst_case = _worst_case([correct for runs in survived.values() for correct in runs])
    transfers = [outcome.transfer for outcome in outcomes if outcome.transfer is not None]
    return Robustness(
        samples=len(clean),
        timesteps=len(outcomes[0].clean_steps),
        precision="float" if target is None else "fixed",
        settings=settings.model_dump(),
        clean=accuracy,
        worst_case=worst_case,
        clean_plus_robust=accuracy + worst_case,
        attacks=attacks,
        by_gradient=by_gradient,
        gradient_masking=square_beats_gradients,
        per_step={
            "clean": _accuracy_of_each_step([outcome.clean_steps for outcome in outcomes]),
            "attacked": _accuracy_of_each_step([outcome.attacked_steps for outcome in outcomes]),
        },
        transferability=(torch.stack(transfers).sum(0) / len(clean)).tolist() if transfers else None,
        energy_j=energy_j,
        notes=notes,
        target=target,
    )


def _accuracy_of_each_step(batches: list[Tensor]) -> list[float]:
    return torch.cat(batches, dim=1).double().mean(1).tolist()


def _worst_case(survived: list[Tensor]) -> float:
    return int(torch.stack(survived).all(0).sum()) / len(survived[0])
