"""Which other importers would refuse a file or, worse, run it as another network.

What each does with each feature is in importers.json, which `python -m tests.exporters.nir.trials` writes
from runs of those importers.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cache
from importlib.resources import files
from typing import Any

import networkx as nx
import nir
import numpy as np

_LEAKY = (nir.LIF, nir.CubaLIF)
_FIRING = (nir.IF, *_LEAKY)
_SNNTORCH_DT = 1e-4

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
    """An edge that closes a loop does not count."""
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
    "edges that meet at the output": lambda graph, _: [b for _, b in graph.edges].count("output") > 1,
    "a second input, `valid`": lambda graph, _: "valid" in graph.nodes,
    "a dilated convolution": _any(nir.Conv2d, lambda node, _: np.any(np.array(node.dilation) > 1)),
    "a padded pool": _any(nir.SumPool2d, lambda node, _: node.padding.any()),
    "a decay of 0": _any(nir.LIF, lambda node, dt: (node.tau == dt).any()),
    "a layer in which only some neurons leak": _any(nir.LIF, lambda node, _: (node.r != 1).any()),
    "neurons that differ within a layer": _any(_FIRING, _varies),
    "a reset to another value than 0": _any(_FIRING, lambda node, _: node.v_reset.any()),
    f"time constants for another step than {_SNNTORCH_DT:g} s": _any(
        _LEAKY, lambda _, dt: dt != _SNNTORCH_DT
    ),
    TIES: lambda *_: False,  # the nodes do not show it
}


def obstacles(graph: nir.NIRGraph, dt: float, importer: str, effect: str) -> list[str]:
    """The file's features that have this effect, "refuses" or "differs", in an importer."""
    return [
        feature
        for feature, effects in _table()["effects"].items()
        if effects.get(importer) == effect and FEATURES[feature](graph, dt)
    ]


def importer_note(graph: nir.NIRGraph, dt: float, strict: bool) -> str:
    """What to expect of each importer. `strict` says whether any neuron stays silent at its threshold."""
    table, importers_by_verdict = _table(), defaultdict(list)
    for importer in table["versions"]:
        if features := obstacles(graph, dt, importer, "refuses"):
            verdict = f"an error (on {features[0]})"
        elif features := obstacles(graph, dt, importer, "differs"):
            # Whether it raises an error depends on where in the network the feature stands.
            verdict = f"wrong results, perhaps with no error (on {features[0]})"
        elif strict and table["effects"][TIES][importer] == "differs":
            verdict = "the same results, except that it fires where a potential equals the threshold,"
        else:
            verdict = "the same results"
        importers_by_verdict[verdict].append(importer)
    verdicts = [f"{verdict} from {_listed(names)}" for verdict, names in importers_by_verdict.items()]
    note = f"In other tools, expect {'; '.join(verdicts)}."
    if any(verdict.startswith("the same") for verdict in importers_by_verdict):
        note += f" Give them dt = {dt:g}, and one sample at a time."
    return note


@cache
def _table() -> dict[str, Any]:
    return json.loads(TABLE.read_text(encoding="utf-8"))


def _listed(names: list[str]) -> str:
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else names[0]
