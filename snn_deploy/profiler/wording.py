"""The sentences of a profile: what it assumes, and why the conventions differ."""

from collections import Counter

import numpy as np

from snn_deploy.profiler.actions import energy
from snn_deploy.profiler.tally import COLUMNS, LayerOutline, Outline
from snn_energy import CostTable

RULES = {
    "events": "an AC is one spike reaching one non-zero weight, and sums of spikes count by their addends; "
    "a MAC is one non-zero analog value meeting one. Static layers count once, and folded batch norm "
    "is free.",
    "paper": "the rule of syops and the TS-SNN paper. Dense operations, batch norm and pooling included, "
    "are ACs scaled by the firing rate where the input is binary, and MACs elsewhere. A neuron is one AC "
    "a step.",
    "neurobench": "non-zero inputs times non-zero weights, at every step. They are ACs where the input "
    "holds only -1, 0 and 1, and MACs elsewhere.",
}


def assumptions(outline: Outline, convention: str, table: CostTable) -> list[str]:
    input_kind = "spikes, a count of n being n spikes" if outline.spiking_input else "analog"
    priced = [action for action in table.costs if convention == "events" or action in ("ac", "mac")]
    lines = [
        f"Convention {convention}: {RULES[convention]}",
        f"The input is taken as {input_kind}; --input-kind changes that.",
        f"Energy is an estimate from cost table {table.name}"
        + (f" ({table.description})" if table.description else "")
        + f". It prices only: {', '.join(priced)}.",
    ]
    return [*lines, *outline.notes]


def difference(outline: Outline, by_layer: np.ndarray, table: CostTable) -> str:
    """For each other convention, its ratio to `events` and the cause that moves the most energy."""
    ours, by_cause = energy(by_layer, "events", table), dict[str, list[str]]()
    for convention in ("paper", "neurobench"):
        theirs, causes = energy(by_layer, convention, table), Counter[str]()
        macs = by_layer[COLUMNS.index(f"{convention}_mac")]
        for layer, gap, mac in zip(outline.layers, theirs - ours, macs, strict=True):
            causes[_cause(layer, outline.steps, convention, gap > 0, mac > 0)] += abs(gap)
        [(cause, size)] = causes.most_common(1) or [("", 0)]
        if ours.sum():
            ratio = f"{theirs.sum() / ours.sum():.2f}x"
        elif size:
            ratio = "more"
        else:
            ratio = "the same"
        by_cause.setdefault(f", mostly by {cause}" if size else "", []).append(f"{convention} gives {ratio}")
    return "Against events, " + "; ".join(" and ".join(who) + why for why, who in by_cause.items()) + "."


def _cause(layer: LayerOutline, steps: int, convention: str, dearer: bool, has_macs: bool) -> str:
    if not layer.weighted:
        return "charging batch norm, pooling and neurons" if dearer else "pricing arithmetic alone"
    if not dearer:
        return "pricing fewer actions in the weighted layers"
    if layer.static and steps > 1:
        return "counting the static input layers again at every step"
    if has_macs and layer.takes_spikes:
        return "charging MACs for sums of spikes"
    if convention == "paper":
        return "counting padding, zero weights and zero inputs"
    return "counting channels that batch norm switches off"
