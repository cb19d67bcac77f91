"""What an attack run reports."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from snn_deploy.robustness.attacker import Outcome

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

    def to_dict(self) -> dict[str, Any]:
        return {"schema_version": SCHEMA_VERSION, **asdict(self)}


def summarise(outcomes: Sequence[Outcome], **known: Any) -> Robustness:
    """`known` holds the fields that do not come from the batches' outcomes."""
    clean = torch.cat([outcome.clean for outcome in outcomes])
    runs = {run: torch.cat([outcome.survived[run] for outcome in outcomes]) for run in outcomes[0].survived}
    attacks: dict[str, float] = {
        name: _worst_case([kept for (attack, _), kept in runs.items() if attack == name]) for name, _ in runs
    }
    by_gradient: dict[str, dict[str, float]] = {}
    for (name, gradient), kept in runs.items():
        if gradient:
            by_gradient.setdefault(name, {})[gradient] = _worst_case([kept])
    white_box = [attacks[name] for name in by_gradient]
    accuracy, worst_case = _worst_case([clean]), _worst_case(list(runs.values()))
    per_step = torch.cat([outcome.per_step for outcome in outcomes], dim=-1).double().mean(-1).tolist()
    transfers = [outcome.transfer for outcome in outcomes if outcome.transfer is not None]
    return Robustness(
        samples=len(clean),
        timesteps=len(per_step[0]),
        clean=accuracy,
        worst_case=worst_case,
        clean_plus_robust=accuracy + worst_case,
        attacks=attacks,
        by_gradient=by_gradient,
        gradient_masking=bool(white_box) and attacks.get("square", 1) < min(white_box),
        per_step={"clean": per_step[0], "attacked": per_step[1]},
        transferability=(torch.stack(transfers).sum(0) / len(clean)).tolist() if transfers else None,
        **known,
    )


def _worst_case(survived: list[Tensor]) -> float:
    return int(torch.stack(survived).all(0).sum()) / len(survived[0])
