"""A profile as CSV, one row for each layer."""

import csv
from dataclasses import fields
from pathlib import Path

from snn_deploy.files import atomic_output
from snn_deploy.profiler.result import SCHEMA_VERSION, Figures, Profile

_FIRING = ("firing_rate", "neurons", "silent", "saturated")
_COLUMNS = (
    "name",
    "path",
    "kind",
    *(f.name for f in fields(Figures)),
    *_FIRING,
    "non_spiking_mac",
    "non_spiking_energy_j",
)


def write_profile_csv(profile: Profile, path: str | Path) -> None:
    settings = {"convention": profile.convention, "tech": profile.tech.name, "schema_version": SCHEMA_VERSION}
    with atomic_output(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*_COLUMNS, *settings])
        for layer in profile.layers:
            writer.writerow(
                map(inert, [*(getattr(layer, column) for column in _COLUMNS), *settings.values()])
            )


def inert(cell: object) -> object:
    """Spreadsheets run a cell that opens like a formula."""
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula else cell
