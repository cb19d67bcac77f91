"""Which other importers would refuse a file or, worse, run it as another network.

What each does with each feature is in importers.json, which `python -m tests.exporters.nir.trials` writes
from runs of those importers.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from importlib.resources import files

import networkx as nx
import nir
import numpy as np

_LEAKY = (nir.LIF, nir.CubaLIF)
_FIRING = (nir.IF, *_LEAKY)
_SNNTORCH_DT = 1e-4
_EFFECTS = {"refuses": "raised an error in", "differs": "silently ran as another network in"}

TABLE = files(__package__) / "importers.json"
TIES = "neurons that stay silent at their threshold"

Feature = Callable[[nir.NIRGraph, float], bool]


def _any(
    kinds: type | tuple[type, ...], holds: Callable[[nir.NIRNode, float], object] | None = None
) -> Feature:
    return lambda graph, dt: any(
        isinstance(node, kinds) and (holds is None or holds(node, dt)) for node in graph.nodes.values()
    )


def _varies(neuron: nir.NIRNode, dt: float) -> bool:
    return any(value.min() != value.max() for value in vars(neuron).values() if isinstance(value, np.ndarray))


def _edges_meet(graph: nir.NIRGraph, dt: float) -> bool:
    forward = nx.condensation(nx.DiGraph(graph.edges)).graph["mapping"]
    return max(Counter(b for a, b in graph.edges if forward[a] != forward[b]).values()) > 1


_KINDS = ("LIF", "IF", "CubaLIF", "LI", "I", "CubaLI", "Linear", "Conv1d", "Conv2d", "AvgPool2d", "SumPool2d")

FEATURES: dict[str, Feature] = {
    **{
        f"{kind} nodes": _any(getattr(nir, kind))
        for kind in (*_KINDS, "Flatten", "Scale", "Delay", "Threshold")
    },
    "a loop": lambda graph, _: not nx.is_directed_acyclic_graph(nx.DiGraph(graph.edges)),
    "edges that meet": _edges_meet,
    "a second input, `valid`": lambda graph, _: "valid" in graph.nodes,
    "a dilated convolution": _any(nir.Conv2d, lambda node, _: np.any(np.array(node.dilation) > 1)),
    "a padded pool": _any(nir.SumPool2d, lambda node, _: node.padding.any()),
    "a decay of 0": _any(nir.LIF, lambda node, dt: (node.tau == dt).any()),
    "neurons that differ within a layer": _any(_FIRING, _varies),
    "a reset to another value than 0": _any(_FIRING, lambda node, _: node.v_reset.any()),
    f"time constants for another step than {_SNNTORCH_DT:g} s": _any(
        _LEAKY, lambda _, dt: dt != _SNNTORCH_DT
    ),
    TIES: lambda *_: False,  # the nodes do not show it
}


def importer_notes(graph: nir.NIRGraph, dt: float, strict: bool) -> Iterator[str]:
    """`strict` says whether any neuron of the model stays silent at its threshold."""
    table = json.loads(TABLE.read_text(encoding="utf-8"))
    present = [name for name, found in FEATURES.items() if found(graph, dt)]
    if strict and _any(_FIRING)(graph, dt):
        present.append(TIES)
    by_outcome = defaultdict(list)
    for feature in present:
        outcomes = [
            f"{words} {_listed(importers)}"
            for effect, words in _EFFECTS.items()
            if (importers := [name for name, seen in table["effects"][feature].items() if seen == effect])
        ]
        if outcomes:
            when = ", where a potential equals the threshold" if feature == TIES else ""
            by_outcome[", and ".join(outcomes) + when].append(feature)
    for outcome, features in by_outcome.items():
        yield f"The file has {_listed(features)}. In our trials such a file {outcome}."
    if _any(_FIRING)(graph, dt):
        yield f"Give other importers dt = {dt:g}, and one sample at a time."


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
