"""From the columns of a tally to actions and joules."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from snn_deploy.profiler.tally import BESIDE, COLUMNS, MEMORY, LayerOutline
from snn_energy import CostTable

# An AC reads a weight, and reads and writes a sum; a MAC also reads its input.
ACCESSES = {"ac": 3, "mac": 4, "neuron_updates": 2, "bias_adds": 1, "elementwise": 2, "delay_events": 2}
SPIKE_DRIVEN = ("spikes", "delay_events", "spike_memory_j")  # beside the ACs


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


def priced(counts: Mapping[str, Any], convention: str, table: CostTable) -> Any:
    """The joules of named actions. Conventions other than `events` know only ACs and MACs."""
    return table.price({action: counts.get(action, 0) for action in priced_actions(convention, table)})


def priced_actions(convention: str, table: CostTable) -> list[str]:
    everything = convention == "events" or table.sram is not None
    return [action for action in table.costs if everything or action in ("ac", "mac")]


def energy(columns: np.ndarray, convention: str, table: CostTable) -> Any:
    memory = sum(columns[COLUMNS.index(column)] for column in MEMORY)
    return priced(actions(columns, convention), convention, table) + memory


def break_even(
    by_layer: np.ndarray,
    layers: list[LayerOutline],
    firing_rate: float | None,
    rival_j: float,
    convention: str,
    table: CostTable,
) -> float | None:
    """The rate at which the network costs `rival_j`, were all traffic that neurons cause to scale with it.

    What the input's own events cause stays, however little the neurons fire.
    """
    driven = np.isin(COLUMNS, SPIKE_DRIVEN)[:, None] & np.ones(len(layers), bool)
    driven[COLUMNS.index(f"{convention}_ac")] = [convention != "paper" or not each.neurons for each in layers]
    driven &= ~np.array([each.takes_events for each in layers], bool)
    variable, fixed = (energy((by_layer * part).sum(1), convention, table) for part in (driven, ~driven))
    if not firing_rate or not variable:
        return None
    return float(max(0.0, firing_rate * (rival_j - fixed) / variable))
