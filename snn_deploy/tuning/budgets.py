"""What the user asks for: a size, such as 250nJ, or a share of today's cost, such as 0.3x."""

import re
from dataclasses import dataclass
from enum import StrEnum
from math import isfinite

from snn_deploy.messages.errors import DeployError

Size = str | float | None


class Resource(StrEnum):
    """In the order in which weights are pruned for them: what saves flash also saves the others."""

    FLASH = "flash"
    INSTRUCTIONS = "instructions"
    ENERGY = "energy"

    def words(self, amount: float) -> str:
        if self is not Resource.ENERGY:
            return f"{amount:,.0f} {'bytes of flash' if self is Resource.FLASH else self}"
        unit, joules = next(((unit, j) for unit, j in _JOULES.items() if amount >= j), ("fJ", 1e-15))
        return f"{amount / joules:.4g} {unit}"


_JOULES = {"J": 1.0, "mJ": 1e-3, "µJ": 1e-6, "nJ": 1e-9, "pJ": 1e-12, "fJ": 1e-15}
_UNITS = {
    Resource.ENERGY: {unit.casefold(): joules for unit, joules in _JOULES.items()} | {"uj": 1e-6},
    Resource.FLASH: {"": 1, "b": 1, "k": 1e3, "kb": 1e3, "kib": 2**10, "m": 1e6, "mb": 1e6, "mib": 2**20},
    Resource.INSTRUCTIONS: {"": 1, "k": 1e3, "m": 1e6, "g": 1e9},
}
_EXAMPLES = {Resource.ENERGY: "250nJ", Resource.FLASH: "16KB", Resource.INSTRUCTIONS: "1.2M"}
_SHARES = {"x": 1.0, "\N{MULTIPLICATION SIGN}": 1.0, "%": 0.01}
_SIZE = re.compile(r"\s*((?:[1-9]\d{0,2}(?:,\d{3})+|\d+)?\.?\d*(?:[eE][-+]?\d+)?)\s*(\S*)\s*")


@dataclass(frozen=True)
class Budget:
    """`amount` is in joules, bytes or instructions, unless it `is_share` of what the model costs today."""

    amount: float
    is_share: bool

    def limit(self, today: float) -> float:
        return self.amount * today if self.is_share else self.amount


def budget_of(resource: Resource, given: str | float) -> Budget:
    """In Python, a plain number is joules, bytes or instructions."""
    found = _SIZE.fullmatch(given) if isinstance(given, str) else None
    number, unit = (found[1].replace(",", ""), found[2].casefold()) if found else (given, "")
    factor = (_UNITS[resource] | _SHARES).get(unit) if isinstance(given, str) else 1
    try:
        amount = float(number) * (factor or 0)
    except ValueError:
        amount = 0
    # Nobody means a quarter of a byte or of a joule.
    lacks_its_x = not unit and amount < 1 and (resource is not Resource.ENERGY or amount >= 0.01)
    if not (isfinite(amount) and amount > 0) or lacks_its_x:
        raise DeployError(
            f"--{resource} takes a size such as {_EXAMPLES[resource]}, "
            f"or a share of today's such as 0.3x, not {given!r}"
        )
    return Budget(amount, unit in _SHARES)
