"""Join the taps of a shift, which a version 1 export holds one by one."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from snn_deploy import ir

Taps = dict[tuple[str, int], np.ndarray]  # the weight on each source at each offset


def merge_taps(graph: ir.Graph) -> ir.Graph:
    """Rewrite each sum of scaled shifts with one `Shift` for each signal that it reads."""
    names = ir.Names(node.name for node in graph.nodes)
    taps: dict[str, Taps] = {}
    paths: dict[tuple[str, int], str] = {}
    nodes: list[ir.Node] = []
    for node in graph.nodes:
        taps[node.name] = own = _taps(node, taps)
        if isinstance(node, ir.Shift):
            paths |= dict.fromkeys(own, node.path)
        if isinstance(node, ir.Add) and any(offset for _, offset in own):
            terms = list(_terms(node, own, paths, names))
            nodes += [*terms, replace(node, inputs=tuple(term.name for term in terms))]
        else:
            nodes.append(node)
    return graph.with_nodes(nodes)


def _taps(node: ir.Node, known: dict[str, Taps]) -> Taps:
    match node:
        case ir.Shift():
            return {(node.inputs[0], k): weight for k, weight in zip(node.offsets, node.weights, strict=True)}
        case ir.Affine() if not node.per_step and not node.offset.any():
            return {tap: weight * node.scale[0] for tap, weight in known[node.inputs[0]].items()}
        case ir.Add():
            total: Taps = {}
            for tap, weight in (item for name in node.inputs for item in known[name].items()):
                total[tap] = total[tap] + weight if tap in total else weight
            return total
    return {(node.name, 0): ir.per_element(1, node.shape)}


def _terms(
    node: ir.Node, taps: Taps, paths: dict[tuple[str, int], str], names: ir.Names
) -> Iterator[ir.Node]:
    by_source: dict[str, dict[int, np.ndarray]] = defaultdict(dict)
    for source, offset in sorted(taps, key=lambda tap: tap[1]):
        by_source[source][offset] = taps[source, offset]
    for source, weights in by_source.items():
        name, stacked = names.fresh(f"{source}.shift"), np.stack(np.broadcast_arrays(*weights.values()))
        path = next((paths[source, offset] for offset in weights if offset), None)
        term = ir.Node(name=name, path=path or node.path, shape=node.shape, inputs=(source,))
        if path is None:
            yield ir.Affine(**vars(term), scale=stacked, offset=np.zeros_like(stacked))
        else:
            yield ir.Shift(**vars(term), offsets=tuple(weights), weights=stacked)
