"""The sentences of a profile: what it assumes, and why the conventions differ."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from snn_deploy.profiler.actions import energy, priced_actions
from snn_deploy.profiler.tally import COLUMNS, LayerOutline, Outline
from snn_energy import CostTable

RULES = {
    "events": "an AC is one spike reaching one non-zero weight, and sums of spikes count by their addends; "
    "a MAC is one non-zero analog value meeting one. Static layers count once, and folded batch norm "
    "is free.",
    "sop": "the formula of most papers, as in TS-SNN's Eq. 9 and 10. A layer's dense operations, padding "
    "and zero weights included, are MACs for analog input, and ACs times T and the firing rate for spikes. "
    "Shifts, norms, pools, biases and neurons are free.",
    "paper": "the rule of syops and of TS-SNN's Table 5. Dense operations, batch norm and pooling included, "
    "are ACs scaled by the firing rate where the input is binary, and MACs elsewhere. A neuron is one AC "
    "a step.",
    "neurobench": "non-zero inputs times non-zero weights, at every step. They are ACs where the input "
    "holds only -1, 0 and 1, and MACs elsewhere.",
}
WHEN_TO_CITE = {
    "events": "to compare your own designs",
    "sop": "beside most papers' energy",
    "paper": "beside figures from syops",
    "neurobench": "beside NeuroBench's results",
}


def assumptions(
    outline: Outline, convention: str, table: CostTable, static_layers: Mapping[str, str]
) -> list[str]:
    input_kind = "spikes, a count of n being n spikes" if outline.spiking_input else "analog"
    priced = priced_actions(convention, table) + (["addressing", "SRAM accesses"] if table.sram else [])
    rule = RULES[convention]
    if convention in static_layers and any(layer.static and layer.weighted for layer in outline.layers):
        rule += f" Static layers count {'once' if static_layers[convention] == 'once' else 'at each step'}."
    lines = [
        f"Convention {convention}: {rule}",
        f"The input is taken as {input_kind}; --input-kind changes that.",
        f"Energy is an estimate from cost table {table.name}"
        + (f" ({table.description})" if table.description else "")
        + f". It prices only: {', '.join(priced)}.",
        "Without spikes, the layers that take spikes are dense, and the others do the same work, once.",
    ]
    return [*lines, *outline.notes]


def difference(
    outline: Outline, by_layer: np.ndarray, table: CostTable, static_layers: Mapping[str, str]
) -> str:
    """For each other convention, its ratio to `events` and the cause that moves the most energy."""
    if "events" not in outline.conventions or len(outline.conventions) == 1:
        return ""
    ours, by_cause = energy(by_layer, "events", table), dict[str, list[str]]()
    for convention in outline.conventions[1:]:
        theirs, causes = energy(by_layer, convention, table), Counter[str]()
        repeated = outline.steps > 1 and static_layers.get(convention) != "once"
        macs = by_layer[COLUMNS.index(f"{convention}_mac")]
        for layer, gap, mac in zip(outline.layers, theirs - ours, macs, strict=True):
            causes[_cause(layer, repeated, convention, gap > 0, mac > 0)] += abs(gap)
        [(cause, size)] = causes.most_common(1) or [("", 0)]
        if ours.sum():
            ratio = f"{theirs.sum() / ours.sum():.2f}x"
        elif size:
            ratio = "more"
        else:
            ratio = "the same"
        by_cause.setdefault(f", mostly by {cause}" if size else "", []).append(f"{convention} gives {ratio}")
    return "Against events, " + "; ".join(" and ".join(who) + why for why, who in by_cause.items()) + "."


def _cause(layer: LayerOutline, repeated: bool, convention: str, dearer: bool, has_macs: bool) -> str:
    if not layer.weighted:
        return "charging batch norm, pooling and neurons" if dearer else "pricing arithmetic alone"
    if not dearer and convention == "sop" and layer.takes_spikes:
        return "charging each layer of neurons once, however its spikes are shifted or pooled"
    if not dearer:
        return "pricing fewer actions in the weighted layers"
    if layer.static and repeated:
        return "counting the static input layers again at every step"
    if has_macs and layer.takes_spikes:
        return "charging MACs for sums of spikes"
    if convention in ("sop", "paper"):
        return "counting padding, zero weights and zero inputs"
    return "counting channels that batch norm switches off"
