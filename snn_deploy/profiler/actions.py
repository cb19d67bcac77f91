"""From the columns of a tally to actions and joules."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from snn_deploy.profiler.tally import BESIDE, COLUMNS
from snn_energy import CostTable

# An AC reads a weight, and reads and writes a sum; a MAC also reads its input.
ACCESSES = {"ac": 3, "mac": 4, "neuron_updates": 2, "bias_adds": 1, "elementwise": 2, "delay_events": 2}
SPIKE_DRIVEN = ("events_ac", "spikes", "delay_events")


def with_memory(counts: Mapping[str, Any]) -> dict[str, Any]:
    accesses = sum(each * counts.get(action, 0) for action, each in ACCESSES.items())
    return {**counts, "memory_accesses": accesses}


def actions(columns: np.ndarray, convention: str) -> dict[str, Any]:
    """Name the counts [column, ...]. The convention decides ACs and MACs; the rest follow `events`."""
    named = dict(zip(COLUMNS, columns, strict=True))
    counts = with_memory(
        {"ac": named["events_ac"], "mac": named["events_mac"]} | {n: named[n] for n in BESIDE}
    )
    return counts | {"ac": named[f"{convention}_ac"], "mac": named[f"{convention}_mac"]}


def energy(columns: np.ndarray, convention: str, table: CostTable) -> Any:
    """The other two conventions know only ACs and MACs."""
    counts = actions(columns, convention)
    return table.price(counts if convention == "events" else {"ac": counts["ac"], "mac": counts["mac"]})


def break_even(
    by_layer: np.ndarray,
    takes_events: list[bool],
    firing_rate: float | None,
    rival_j: float,
    table: CostTable,
) -> float | None:
    """The rate at which `events` costs `rival_j`, were all traffic that neurons cause to scale with it.

    What the input's own events cause stays, however little the neurons fire.
    """
    driven = np.isin(COLUMNS, SPIKE_DRIVEN)[:, None] & ~np.array(takes_events, bool)
    variable, fixed = (energy((by_layer * part).sum(1), "events", table) for part in (driven, ~driven))
    if not firing_rate or not variable:
        return None
    return float(max(0.0, firing_rate * (rival_j - fixed) / variable))
